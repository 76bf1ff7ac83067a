"""All that is known of how earlier releases stored a run, so that those runs open, report and grow.

It reads manifests and tables, and knows no live probe: what a release wrote is stated here as it was.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from entrance_lens.runs.manifest import Work, work_of
from entrance_lens.user_code import file_of

JOB_LIST = 2
"""The edition of the list of jobs that a run records. One that records none may hold the tables below."""
_AGAIN = "Run the study again in a new folder"
_ACCESS_ONLY = (
    "This run measured layers by access-only coverage, a retired method that finds an effect of the entrance where "
    f"there is none. Draw no conclusion from its attribution or sweeps. {_AGAIN} for the sampled map."
)
_REWEIGHTED_MAP = (
    "This run's map over whole traces reweights samples, a retired method that credits layers for changing the "
    f"wording. Draw no conclusion from it. {_AGAIN} for the sampled map."
)
_REWEIGHTED_SCREEN = (
    "This run screened its blends by reweighting samples, a retired method that may have passed over the best one. "
    f"Its sampled blends and verdicts stand. {_AGAIN} to screen by sampling."
)
_OF_THE_METRIC = ("attribution", "attribution_gap", "cell_swaps", "sweeps", "heads", "shapley")
CHAIN, SPLIT = "map_chain", "map_split"
DIVERGENT = "most divergent"
"""The decisive tokens of a stored run that chose them without the map."""
Adopted = tuple[Work, dict[str, pd.DataFrame]]
QUICKLY_MADE = ("problems", "solutions", "families", "residual_positions")
_JOB_OF_ARM = {"base": "unedited", "rl": "unedited", "prompt": "prompt"} | dict.fromkeys(
    ("blend", "random", "base_logits"), "blends"
)


_Job = tuple[str, dict[str, Any], dict[str, pd.DataFrame]]
"""Its name, what it depends on, and its tables."""


class _FirstProbe(NamedTuple):
    is_by_checkpoint: bool = True
    reads_trees: bool = True
    depends_on_samples: bool = False
    tables: tuple[str, ...] = ()
    """By default one, with its name."""


_FIRST_PROBES = {
    "first_token": _FirstProbe(),
    "access": _FirstProbe(
        tables=("access", "unit_probabilities", "crossed_access", "forced_samples", "crossed_samples")
    ),
    "likelihood": _FirstProbe(),
    "lens": _FirstProbe(),
    "staircase": _FirstProbe(reads_trees=False),
    "confidence": _FirstProbe(reads_trees=False, depends_on_samples=True),
    "members": _FirstProbe(depends_on_samples=True),
    "residuals": _FirstProbe(is_by_checkpoint=False),
    "direct": _FirstProbe(is_by_checkpoint=False),
    "weights": _FirstProbe(is_by_checkpoint=False, reads_trees=False),
    "examples": _FirstProbe(is_by_checkpoint=False, reads_trees=False, depends_on_samples=True),
}
"""Those of the first release that were one measurement each."""


def is_first_edition(manifest: Mapping[str, Any]) -> bool:
    return "job_list" not in manifest


def retired_notes(manifest: Mapping[str, Any]) -> dict[str, str]:
    """By table, whether or not the run has it."""
    if not is_first_edition(manifest):
        return {}
    found = dict.fromkeys(_OF_THE_METRIC, _ACCESS_ONLY) if manifest.get("metric") == "access_only" else {}
    found |= dict.fromkeys(("trace_attribution", "trace_attribution_gap"), _REWEIGHTED_MAP)
    return found | {"screen": _REWEIGHTED_SCREEN}


def without_retired_settings(study: Mapping[str, Any]) -> dict[str, Any]:
    """Of a stored study or study file. The map has every block now, which `split` and `trace_attribution` asked for."""
    settings = {key: value for key, value in study.items() if key != "split"}
    probes = settings.get("probes")
    names = probes.split(",") if isinstance(probes, str) else probes if isinstance(probes, list) else []
    kept = [name for name in names if str(name).strip().lower().replace("-", "_") != "trace_attribution"]
    if kept != names:
        settings["probes"] = kept if "attribution" in kept else [*kept, "map"]
    return settings


def chain_levels(chain: pd.DataFrame, split: pd.DataFrame | None) -> pd.DataFrame:
    """Each problem's outcomes after each step of a map that gave one cell after another the base's modules.

    Where a group was split, its smaller steps stand in for it. The position `entrance` includes any preamble.
    """
    if split is not None:
        keys = ["problem", "step"]
        divided = pd.MultiIndex.from_frame(chain[keys]).isin(pd.MultiIndex.from_frame(split[keys]))
        chain = pd.concat([chain[~divided], split], ignore_index=True).sort_values(keys, kind="stable")
    return chain.assign(blocks=[tuple(map(int, blocks)) for blocks in chain["blocks"]])


def keyed_work(manifest: Mapping[str, Any], stored: Mapping[str, pd.DataFrame]) -> Iterator[Adopted]:
    """The rows of a run that has no record of its work, each under the work that would make them today."""
    study = manifest["study"]
    for label in study["weights"]:
        if tables := _rows(stored, ("samples", "entropy"), label):
            yield work_of(manifest, "samples", label, reads_trees=False, samples=study["samples"]), tables
    if study["task"] == "math":  # Its entrances were found by another rule, and all other probes rest on those.
        return
    for name, probe in _FIRST_PROBES.items():
        depends = {"samples": study["samples"]} if probe.depends_on_samples else {}
        for label in study["weights"] if probe.is_by_checkpoint else [None]:
            if tables := _rows(stored, probe.tables or [name], label):
                yield work_of(manifest, name, label, reads_trees=probe.reads_trees, **depends), tables
    if study["format"]["style"] != "free":
        for job, depends, tables in (*_of_the_metric(manifest, stored), *_of_arms(study, stored)):
            yield work_of(manifest, job, None, reads_trees=True, **depends), tables


def _of_the_metric(manifest: Mapping[str, Any], stored: Mapping[str, pd.DataFrame]) -> Iterator[_Job]:
    for job in ("attribution", "cell_swaps", "sweeps", "heads", "shapley"):
        if tables := _rows(stored, (job, f"{job}_gap"), None):
            depends = {"metric": manifest["metric"]}
            if manifest["metric"] == "coverage":
                depends["samples"] = manifest["study"]["samples"]
            if job == "cell_swaps":
                depends["cells"] = tables[job][["layer", "role"]].drop_duplicates().to_numpy().tolist()
            yield job, depends, tables


def _of_arms(study: Mapping[str, Any], stored: Mapping[str, pd.DataFrame]) -> Iterator[_Job]:
    if "arms" not in stored:
        return
    arms = stored["arms"]
    jobs = arms["kind"].map(_JOB_OF_ARM).fillna("controls")
    for (job, prompt), rows in arms.groupby([jobs, arms["window"].where(jobs == "prompt", "")]):
        by_job = {"prompt": {"prompt": prompt}, "blends": {"midway": "base_logits" in set(rows["kind"])}}
        yield job, {"samples": study["samples"], **by_job.get(job, {})}, {"arms": rows}


def _rows(stored: Mapping[str, pd.DataFrame], names: Iterable[str], label: str | None) -> dict[str, pd.DataFrame]:
    """Those of the tables that have rows for this checkpoint, or with no label for the pair."""
    tables = {name: stored[name] for name in names if name in stored}
    if label:
        tables = {name: rows[rows["checkpoint"] == label].drop(columns="checkpoint") for name, rows in tables.items()}
    return {name: rows.reset_index(drop=True) for name, rows in tables.items() if len(rows)}


def settings_that_repeat(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What was given to a comparison, with the defaults of its day where those were others."""
    study = manifest["study"]
    given = without_retired_settings(manifest["given"])
    if "length" not in manifest:
        given |= {} if study["unit"] == "entropy" else {"unit": study["unit"]}
        given |= {"min_solutions": study["min_solutions"]} if study.get("min_solutions") else {}
        given |= {"max_new_tokens": study["sampling"]["max_new_tokens"]} if study["format"]["style"] == "free" else {}
    if is_first_edition(manifest) and study["format"]["name"] == "ramble":
        given["min_solutions"] = 1
    return given


def probes_to_go_on_with(stored: Mapping[str, Any], asked: Sequence[Any]) -> tuple[Any, ...]:
    """In free text `attribution` once brought `access` with it, and such a run keeps that."""
    keeps_access = "access" in stored["probes"] and "attribution" in asked and "access" not in asked
    return (*asked, "access") if keeps_access else tuple(asked)


def without_implied_probes(
    probes: Sequence[str], stored: Sequence[str], named: Sequence[Any], *, has_control: bool
) -> list[str]:
    """A run that was finished without the probes that others now bring stays finished, until those are named."""
    implied = {"decisive", "attribution", "map", "saved_residuals"}
    if "sharpening" not in (*stored, *named) and not has_control:
        implied |= {"sharpening", "access"}
    return [name for name in probes if name not in implied or name in (*stored, *named)]


def comparable_study(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Mapping[str, Any]:
    """The stored study, with today's words for what has not changed in substance."""
    study = without_retired_settings(stored["study"])
    format = study.get("format") or {}
    if is_first_edition(stored) and format.get("name") == "math" and not format["stop"]:
        return {**study, "format": {**format, "stop": wanted["format"]["stop"]}}  # Its samples are judged again.
    return study


def task_fits_a_first_release(study: Mapping[str, Any], given: object) -> bool:
    """Those recorded a shorter `task_code`, which cannot be computed any more, and the checksum of the one file."""
    if len(study.get("task_code") or "") > 12:
        return False
    return not isinstance(given, str) or hashlib.sha256(file_of(given).read_bytes()).hexdigest()[:12] in study["task"]


def unit_of_an_unfinished_experiment(*, is_finite: bool) -> str:
    """For one that records none."""
    return "family" if is_finite else "canonical"
