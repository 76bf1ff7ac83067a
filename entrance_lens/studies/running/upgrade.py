"""Going on in a folder whose work has no record of what it is: its parts are numbered, or it has tables alone.

Such a run's rows are given to the work that would make them today. What retired methods made is made again.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from entrance_lens.probes.behaviour.samples import judged_again
from entrance_lens.probes.probe import Stages
from entrance_lens.progress import say
from entrance_lens.runs import parts
from entrance_lens.runs.store import Run
from entrance_lens.runs.work import LEDGER, Work
from entrance_lens.studies.planning.built_in import BUILT_IN
from entrance_lens.studies.planning.layer_jobs import metric_depends
from entrance_lens.studies.running.manifest import work_of
from entrance_lens.tasks.catalogue import was_read_otherwise

if TYPE_CHECKING:
    from entrance_lens.studies.running.runner import Runner

Adopted = tuple[Work, dict[str, pd.DataFrame]]

_QUICKLY_MADE = ("problems", "solutions", "families", "residual_positions")
_JOB_OF_ARM = {"base": "unedited", "rl": "unedited", "prompt": "prompt"} | dict.fromkeys(
    ("blend", "random", "base_logits"), "blends"
)


def has_unkeyed_work(folder: Path, manifest: Mapping[str, Any]) -> bool:
    return not (folder / LEDGER).exists() if "tables" in manifest else bool(_numbered(folder))


def _numbered(folder: Path) -> list[Path]:
    return [part for part in parts.listed(folder) if not parts.record_of(part)]


def adopt(run: Run, runner: "Runner") -> None:
    """Put the run's work on the runner's shelf. A finished run's other tables are kept there too, unused."""
    left = set(run.tables) - set(_QUICKLY_MADE)
    for work, tables in _adopted(run, runner):
        first, left = next(iter(tables.values())), left - tables.keys()
        keys = first["problem"].unique() if "problem" in first else [runner.cases[0].key]
        runner.shelf.put(work, (runner.fingerprints[key] for key in keys), tables)
    if left:
        say(f"This run was begun with retired methods, so these tables are made again: {', '.join(sorted(left))}.")
    if left and "tables" in run.manifest:
        runner.shelf.put(Work("retired", {}), runner.fingerprints.values(), {name: run.table(name) for name in left})
    for part in _numbered(run.folder):
        parts.remove(part)


def _adopted(run: Run, runner: "Runner") -> Iterator[Adopted]:

    study, measuring = run.manifest["study"], runner.resolved.measuring
    for label in study["weights"]:
        if tables := _rows(run, ("samples", "entropy"), label):
            tables["samples"] = judged_again(tables["samples"], runner.cases)  # Or two graders would be mixed.
            yield work_of(run.manifest, "samples", label, reads_trees=False, samples=study["samples"]), tables
    if was_read_otherwise(study):  # All other probes rest on the entrance.
        return
    for probe in (probe for probe in BUILT_IN[measuring].values() if not isinstance(probe.measure, Stages)):
        depends = {key: study.get(key) for key in probe.settings}
        for of in probe.labels(list(study["weights"])):
            if tables := _rows(run, probe.tables, of):
                yield work_of(run.manifest, probe.name, of, reads_trees=probe.reads_trees, **depends), tables
    if measuring.is_exact:
        for job, depends, tables in (*_of_the_metric(run), *_of_arms(run)):
            yield work_of(run.manifest, job, None, reads_trees=True, **depends), tables


def _of_the_metric(run: Run) -> Iterator[tuple[str, dict[str, object], dict[str, pd.DataFrame]]]:

    for job in ("attribution", "cell_swaps", "sweeps", "heads", "shapley"):
        if tables := _rows(run, (job, f"{job}_gap"), None):
            depends = metric_depends(run.manifest["metric"], run.manifest["study"]["samples"])
            if job == "cell_swaps":
                depends["cells"] = tables[job][["layer", "role"]].drop_duplicates().to_numpy().tolist()
            yield job, depends, tables


def _of_arms(run: Run) -> Iterator[tuple[str, dict[str, object], dict[str, pd.DataFrame]]]:
    if "arms" not in run.tables:
        return
    arms = run.table("arms")
    jobs = arms["kind"].map(_JOB_OF_ARM).fillna("controls")
    for (job, prompt), rows in arms.groupby([jobs, arms["window"].where(jobs == "prompt", "")]):
        own = {"prompt": {"prompt": prompt}, "blends": {"midway": "base_logits" in set(rows["kind"])}}.get(job, {})
        yield job, {"samples": run.manifest["study"]["samples"], **own}, {"arms": rows}


def _rows(run: Run, names: Iterable[str], label: str | None) -> dict[str, pd.DataFrame]:
    """Those of the tables that have rows for this checkpoint, or with no label for the pair."""
    tables = {name: run.table(name) for name in names if name in run.tables}
    if label:
        tables = {name: own[own["checkpoint"] == label].drop(columns="checkpoint") for name, own in tables.items()}
    return {name: table.reset_index(drop=True) for name, table in tables.items() if len(table)}
