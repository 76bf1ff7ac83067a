"""From a study's probes to its jobs, and the probes that every study has."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from entrance_lens.analysis.measures import plausibility
from entrance_lens.analysis.measures.coverage import POOLED
from entrance_lens.probes.inputs.exact import Case, Tables, solution_table, stack
from entrance_lens.probes.layers.residuals import save_streams
from entrance_lens.probes.probe import Batch, Cost, Probe, Stages
from entrance_lens.runs.work import Work, digest
from entrance_lens.studies.planning import sample_jobs
from entrance_lens.studies.running.job import Job
from entrance_lens.studies.running.manifest import pair_labels, work_of
from entrance_lens.tasks.task import UNITS

if TYPE_CHECKING:
    from entrance_lens.studies.running.runner import Runner


_METHODS = dict.fromkeys(("when", "decisive", "directions", "neurons"), "slopes")
_METHODS_IN_FREE_TEXT = _METHODS | {"forks": "roles told beforehand"}
"""They key these probes' work, so that a stored run which grows does not mix in that of another method."""


def study_jobs(runner: "Runner") -> Iterator[tuple[Probe, Job]]:
    """A checkpoint between the base and the last is probed while it is loaded, for the trajectory alone."""
    resolved, pair = runner.resolved, pair_labels(runner.manifest)
    probes = [probe for probe in resolved.probes.values() if probe is not SAMPLES]
    yield PROBLEMS, Job("problems", Work("problems", {}), partial(_problem_tables, resolved.selection), runner.cases)
    yield from ((SAMPLES, job) for job in sample_jobs.to_settle_the_limit(runner))
    for label in resolved.sources:
        yield from ((SAMPLES, job) for job in sample_jobs.of_checkpoint(runner, label))
        if label not in pair:
            for probe in (probe for probe in probes if probe.of == "every_checkpoint"):
                yield from _jobs(runner, probe, label)
        if label not in pair and resolved.study.save_residuals:
            yield SAVED_RESIDUALS, _saving_job(runner, label, runner.probed(label))
    if runner.manifest["study"]["pooled"]:
        yield PROBLEMS, runner.job_of_pair("pooled solutions", "pooled", lambda own: {"solutions": _pooled_table(own)})
    for label in pair if resolved.study.save_residuals else ():
        yield SAVED_RESIDUALS, _saving_job(runner, label, runner.probed())
    for probe in probes:
        if isinstance(probe.measure, Stages):
            yield from ((probe, job) for job in probe.measure.jobs(runner))
        else:
            for subject in probe.labels(list(resolved.sources) if probe.of == "against_base" else pair):
                yield from _jobs(runner, probe, subject)


def _jobs(runner: "Runner", probe: Probe, label: str | None) -> Iterator[tuple[Probe, Job]]:
    """A probe's fit, if it has one, and then its measurement."""
    resolved, measure, weights = runner.resolved, probe.measure, runner.manifest["study"]["weights"]
    assert not isinstance(measure, Stages)
    if reason := probe.unless(runner.results()):
        runner.skip(probe.name, reason)
        return
    depends = {key: runner.manifest["study"][key] for key in probe.settings}
    if probe.name in resolved.own_probes:
        depends["code"] = resolved.own_probes[probe.name]
        depends["after"] = sorted(runner.keys_of(probe.after))
    if method := (_METHODS if resolved.measuring.is_exact else _METHODS_IN_FREE_TEXT).get(probe.name):
        depends["method"] = method
    alone = label
    if probe.of == "against_base":
        alone, depends["against"] = None, weights[label]

    cases: Sequence[Case] = runner.cases
    if probe.reads_trees:
        cases = runner.probed(alone) if alone and alone not in pair_labels(runner.manifest) else runner.probed()
    if not any("problem" in columns.split() for columns in probe.tables.values()):
        cases = cases[:1]  # It is of the weights alone, so it runs once.

    def work(name: str) -> Work:
        return work_of(runner.manifest, name, alone, reads_trees=probe.reads_trees, **depends)

    if probe.fit:
        selection, cases = resolved.split(cases)
        depends["fitted_on"] = digest([runner.fingerprints[case.key] for case in selection])
        whole = _batch(runner, probe, label, selection)
        yield (
            probe,
            Job(
                f"fitting {probe.name}", work(f"{probe.name}_fit"), lambda _: probe.fitted(whole), selection[:1], label
            ),
        )
    batch = _batch(runner, probe, label, ())
    each = probe.completions(batch) if probe.completions else None
    yield probe, Job(probe.name, work(probe.name), lambda own: measure(replace(batch, cases=own)), cases, label, each)


def _batch(runner: "Runner", probe: Probe, label: str | None, cases: Sequence[Case]) -> Batch:
    resolved, study = runner.resolved, runner.resolved.study
    return Batch(
        cases,
        resolved.sampling,
        study.samples,
        study.seed,
        resolved.unit,
        label,
        runner.results(),
        study.traces,
        resolved.measuring.is_exact,
        probe.of,
        runner.checkpoint,
        resolved.measuring.measure_arms,
    )


def _saving_job(runner: "Runner", label: str, cases: Sequence[Case]) -> Job:
    """The files are named by label, so the work depends on that."""

    def path_of(case: Case) -> Path:
        return runner.folder / "residuals" / label / f"{cases.index(case):04}.safetensors"

    work = work_of(runner.manifest, "saved_residuals", label, reads_trees=True, folder=label)
    return Job("saving residuals", work, lambda own: save_streams(runner.checkpoint(label), own, path_of), cases, label)


def _problem_tables(selection: set[str], cases: Sequence[Case]) -> Tables:
    problems = [
        {"problem": case.key, **_fields(case.problem), "prompt": case.prompt.text, "selection": case.key in selection}
        for case in cases
    ]
    if not cases[0].solutions:
        return {"problems": pd.DataFrame(problems)}
    families = [
        [
            {"family": family, "chance": case.enumerable.chance(case.problem, spellings[0])}
            for family, spellings in case.task.entrances(case.problem).items()
            if family in case.units["family"].labels
        ]
        for case in cases
    ]
    return {"problems": pd.DataFrame(problems), "solutions": solution_table(cases), "families": stack(cases, families)}


def _pooled_table(cases: Sequence[Case]) -> pd.DataFrame:
    return solution_table(cases).reindex(columns=["problem", "text", *UNITS, POOLED])


def _fields(problem: object) -> dict[str, object]:
    return {name: value for name, value in vars(problem).items() if name not in ("row", "twin")}


_FIRST = Stages(lambda _: iter(()))
"""Their jobs come before those of all other probes."""

PROBLEMS = Probe(
    "problems",
    _FIRST,
    tables={
        "problems": "problem prompt selection",
        "solutions": "problem text family canonical distinct",
        "families": "problem family chance",
    },
)
SAMPLES = Probe(
    "samples",
    _FIRST,
    tables={
        "samples": "problem sample completion tokens truncated correct reason entrance family canonical distinct ids",
        "entropy": "problem step role tokens entropy",
        plausibility.TABLE: "problem sample tokens impossible excess",
    },
    cost=lambda size: Cost(size.checkpoints * size.draw, size.checkpoints * size.prompt),
)
SAVED_RESIDUALS = Probe("saved_residuals", _FIRST, tables={"residual_positions": "problem file position role after"})
