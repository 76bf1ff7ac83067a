"""Runs of one study on checkpoints from several training seeds.

A run's own interval covers its problems and says nothing of another training run. The t interval across seeds does,
and with three seeds it is wide.
"""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from entrance_lens import folders
from entrance_lens.analysis.changes import doses
from entrance_lens.analysis.claims.claims import CLAIMS
from entrance_lens.analysis.maps import layer_map
from entrance_lens.analysis.statistics.intervals import across_seeds, within
from entrance_lens.errors import InputError
from entrance_lens.report.summaries.comparison import summarise
from entrance_lens.runs.store import FORMAT_VERSION, RL, Run, has_a_budget, kind_of


def summarise_seeds(runs: Sequence[Run]) -> dict[str, Any]:
    """Every entry has each run's estimate in order, or null where a run has none, and `across_seeds`."""
    _check(runs)
    summaries = [summarise(run) for run in runs]
    claims = {}
    for name in CLAIMS:
        own = [summary["claims"][name] for summary in summaries]
        # Each seed chooses its own blend or prompt, which a contrast's label names in brackets.
        contrasts = [{label.partition(" (")[0]: value for label, value in claim["contrasts"].items()} for claim in own]
        claims[name] = {"verdicts": [claim["verdict"] for claim in own], "contrasts": _across(contrasts)}
    measures = [
        {
            f"{name}, {entry['label']}": entry["measures"][name]
            for name in summary["checkpoints"][0]["measures"]
            for entry in (summary["checkpoints"][0], summary["checkpoints"][-1])
        }
        for summary in summaries
    ]
    layers = list(map(_layers, runs, summaries))
    kinds = {(layer_map.is_sampled(run), run.manifest.get("metric")) for run in runs}
    layers = layers if all(layers) and len(kinds) == 1 else []
    return {
        "format_version": FORMAT_VERSION,
        "runs": [run.folder.resolve().name for run in runs],
        "claims": claims,
        "measures": _across(measures, is_signed=False),
        "attribution": _across(layers),
    }


def _across(estimates: Sequence[dict[str, Any]], *, is_signed: bool = True) -> dict[str, Any]:
    table = pd.DataFrame([{label: value["estimate"] for label, value in own.items()} for own in estimates])
    return {
        label: {
            "runs": [own.get(label) for own in estimates],
            "across_seeds": vars(within(across_seeds(table[label]), *_range(label, table[label], is_signed))),
        }
        for label in table
    }


def _range(label: str, estimates: pd.Series, is_signed: bool) -> tuple[float, float]:
    """Of a share, or a difference of two. Entropies and counts have no upper bound."""
    is_a_share = estimates.abs().max() <= 1 and not any(word in label for word in ("nats", "entropy", "tokens"))
    most = 1 if is_a_share else math.inf
    return -most if is_signed else 0, most


def _layers(run: Run, summary: dict[str, Any]) -> dict[str, Any]:
    """Each block's part of the gap: in the sampled map of diversity if there is one, and otherwise in `attribution`."""
    if layer_map.is_sampled(run) and (found := summary["map"][doses.diversity(run)])["blocks"]:
        blocks, others = found["blocks"], {"total": found["intervals"]["total"]}
    elif found := summary["attribution"]:
        blocks = found["intervals"]["blocks"]
        others = {"outside the blocks": found["intervals"]["other"], "total": found["intervals"]["total"]}
    else:
        return {}
    return {f"block {block}": value for block, value in enumerate(blocks)} | others


def _with_its_budget(run: Run) -> dict[str, Any]:
    """Its study. A length limit that the run found for itself is no setting."""
    study = dict(run.manifest["study"])
    if has_a_budget(run.manifest):
        return study
    return study | {"sampling": run.manifest["study"]["sampling"] | {"max_new_tokens": None}}


def _check(runs: Sequence[Run]) -> None:
    if other := [run.folder for run in runs if kind_of(run) != "comparison"]:
        raise InputError(f"{other[0]} holds scored completions or a study of training. Give runs of `compare`.")
    if len({run.manifest["study"]["weights"].get(RL) for run in runs} - {None}) < max(len(runs), 2):
        raise InputError("Give two or more runs, each with an RL checkpoint from another training seed.")
    may_differ = dict.fromkeys(("weights", "seed", "problems", "task_code", "samples_from"))
    first, *others = (_with_its_budget(run) | may_differ for run in runs)
    for run, settings in zip(runs[1:], others, strict=True):
        if difference := folders.first_difference(settings, first):
            raise InputError(f"{run.folder} is not the same study as {runs[0].folder}: {difference}.")
