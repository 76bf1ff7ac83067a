"""One study over several training seeds.

A run's own interval covers its problems and says nothing of another training run. The t interval across seeds does, and
with three seeds it is wide.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from entrance_lens import folders
from entrance_lens.analysis import arms
from entrance_lens.drawing.panels import figure, panel
from entrance_lens.errors import InputError
from entrance_lens.probes.built_in import CLAIMS
from entrance_lens.probes.layer_map import cells
from entrance_lens.report import telling
from entrance_lens.report.page import save_figure, write_page
from entrance_lens.runs.manifest import RL
from entrance_lens.runs.store import FORMAT_VERSION, Run, has_a_budget, kind_of
from entrance_lens.stats.intervals import across_seeds, within


def summarise_seeds(runs: Sequence[Run]) -> dict[str, Any]:
    """Every entry has each run's estimate in order, or null where a run has none, and `across_seeds`."""
    _check(runs)
    summaries = [telling.summary_of(run, telling.all_told(run)) for run in runs]
    claims = {}
    for name in CLAIMS:
        by_run = [summary["claims"][name] for summary in summaries]
        # Each seed chooses its own blend or prompt, which a contrast's label names in brackets.
        contrasts = [
            {label.partition(" (")[0]: value for label, value in claim["contrasts"].items()} for claim in by_run
        ]
        claims[name] = {"verdicts": [claim["verdict"] for claim in by_run], "contrasts": _across(contrasts)}
    measures = [
        {
            f"{name}, {entry['label']}": entry["measures"][name]
            for name in summary["checkpoints"][0]["measures"]
            for entry in (summary["checkpoints"][0], summary["checkpoints"][-1])
        }
        for summary in summaries
    ]
    layers = list(map(_blocks_of, runs, summaries))
    kinds = {(cells.is_sampled(run), run.manifest.get("metric")) for run in runs}
    layers = layers if all(layers) and len(kinds) == 1 else []
    return {
        "format_version": FORMAT_VERSION,
        "runs": [run.folder.resolve().name for run in runs],
        "claims": claims,
        "measures": _across(measures, is_signed=False),
        "attribution": _across(layers),
    }


def _across(estimates: Sequence[dict[str, Any]], *, is_signed: bool = True) -> dict[str, Any]:
    table = pd.DataFrame([{label: value["estimate"] for label, value in of_run.items()} for of_run in estimates])
    return {
        label: {
            "runs": [of_run.get(label) for of_run in estimates],
            "across_seeds": vars(within(across_seeds(table[label]), *_range(label, table[label], is_signed))),
        }
        for label in table
    }


def _range(label: str, estimates: pd.Series, is_signed: bool) -> tuple[float, float]:
    """Of a share, or a difference of two. Entropies and counts have no upper bound."""
    is_a_share = estimates.abs().max() <= 1 and not any(word in label for word in ("nats", "entropy", "tokens"))
    most = 1 if is_a_share else math.inf
    return -most if is_signed else 0, most


def _blocks_of(run: Run, summary: dict[str, Any]) -> dict[str, Any]:
    """Each block's part of the gap: in the sampled map of diversity if there is one, and otherwise in `attribution`."""
    if cells.is_sampled(run) and (found := summary["map"][arms.diversity_outcome(run)])["blocks"]:
        blocks = found["blocks"]
        others = {"total": found["intervals"]["total"]}
    elif found := summary["attribution"]:
        blocks = found["intervals"]["blocks"]
        others = {"outside the blocks": found["intervals"]["other"], "total": found["intervals"]["total"]}
    else:
        return {}
    return {f"block {block}": value for block, value in enumerate(blocks)} | others


def _with_its_budget(run: Run) -> dict[str, Any]:
    """Its study. A length limit that the run found for itself is no setting."""
    study = {**run.manifest["study"], "probes": sorted(run.manifest["study"]["probes"])}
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


def write_seeds_report(summary: dict[str, Any], folder: Path) -> None:
    contrasts = {
        f"{name}: {label}": entry
        for name, claim in summary["claims"].items()
        for label, entry in claim["contrasts"].items()
    }
    groups = {
        "contrasts": (contrasts, "contrast (above zero favours the claim)"),
        "layers": (summary["attribution"], "the layer's part, base minus RL"),
    }
    drawn = {
        name: save_figure(_forest(entries, summary["runs"], quantity), folder / "figures" / name)
        for name, (entries, quantity) in groups.items()
        if entries
    }
    write_page(folder / "report.html", "seeds.html", summary=summary, drawn=drawn)


def _forest(entries: dict[str, Any], runs: list[str], quantity: str) -> pd.DataFrame:
    names = [*(f"{place}. {run}" for place, run in enumerate(runs, 1)), "across seeds (t interval)"]
    rows = [
        {"name": name, "series": series, "look": "rl" if series == names[-1] else "between"} | values
        for name, entry in entries.items()
        for series, values in zip(names, [*entry["runs"], entry["across_seeds"]], strict=True)
        if values
    ]
    return figure(panel("row", pd.DataFrame(rows), "name", quantity))
