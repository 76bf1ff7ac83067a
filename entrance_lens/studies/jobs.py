"""Which probes a study runs, in which order, and with what settings."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from entrance_lens.analysis import attribution as attribution_map
from entrance_lens.analysis import coverage
from entrance_lens.analysis.store import BASE, RL
from entrance_lens.hooks import Role
from entrance_lens.probes import metrics
from entrance_lens.probes.access import access_and_execution
from entrance_lens.probes.attribution import Cell, attribute, swap_cells
from entrance_lens.probes.cases import Case, Tables, solution_table
from entrance_lens.probes.first_token import first_token
from entrance_lens.probes.lens import logit_lens
from entrance_lens.probes.likelihood import likelihood
from entrance_lens.probes.residuals import compare_streams, save_streams
from entrance_lens.probes.samples import draw_samples
from entrance_lens.probes.sweeps import interventions, sweep
from entrance_lens.studies.runner import Job, Runner


def study_jobs(runner: Runner) -> Iterator[Job]:
    yield Job("problems", _problem_tables)
    for label in runner.resolved.sources:
        yield from _checkpoint_jobs(runner, label)
    if "residuals" in runner.resolved.probes:
        yield Job("residuals", lambda cases: compare_streams(*runner.pair, cases))
    if {"attribution", "sweeps"} & set(runner.resolved.probes):
        yield from _layer_jobs(runner, choose_metric(runner))


def _problem_tables(cases: Sequence[Case]) -> Tables:
    problems = pd.DataFrame([{"problem": case.key, **vars(case.problem), "prompt": case.prompt.text} for case in cases])
    return {"problems": problems, "solutions": solution_table(cases)}


def _checkpoint_jobs(runner: Runner, label: str) -> Iterator[Job]:
    """A checkpoint between the base and the last gets only what the trajectory shows."""
    study, sampling, model = runner.resolved.study, runner.resolved.sampling, runner.checkpoint
    probes = {
        "samples": lambda cases: draw_samples(model(label), cases, study.samples, sampling, study.seed),
        "access": lambda cases: access_and_execution(model(label), cases, sampling, study.seed),
    }
    if label in (BASE, RL):
        probes |= {
            "first_token": lambda cases: first_token(model(label), cases, sampling),
            "likelihood": lambda cases: likelihood(model(label), cases),
            "lens": lambda cases: logit_lens(model(label), cases, sampling),
        }
    yield from (Job(name, probe, label) for name, probe in probes.items() if name in runner.resolved.probes)

    def path_of(case: Case) -> Path:
        return runner.folder / "residuals" / label / f"{runner.cases.index(case):04}.safetensors"

    if study.save_residuals:
        yield Job("saving residuals", lambda cases: save_streams(model(label), cases, path_of), label)


def choose_metric(runner: Runner) -> metrics.Metric:
    study, results = runner.resolved.study, runner.results()
    if study.attribute == "entropy" or (study.attribute == "auto" and coverage.loss(results).status != "shown"):
        runner.note(metric="entropy")
        return metrics.ENTRANCE_ENTROPY
    if runner.resolved.task.format.finite:
        runner.note(metric="coverage")
        return metrics.coverage(runner.resolved.unit, study.samples)
    runner.note(metric="access_only")
    execution = results.table("access").set_index(["checkpoint", "problem", "family"])["execution"][RL]
    return metrics.access_only_coverage(execution.to_dict(), study.samples)


def _layer_jobs(runner: Runner, metric: metrics.Metric) -> Iterator[Job]:
    sampling = runner.resolved.sampling
    if "attribution" in runner.resolved.probes:
        yield Job("attribution", lambda cases: attribute(*runner.pair, cases, metric, sampling))
        top = attribution_map.top_cells(runner.results())
        if cells := [Cell(layer, Role(role)) for layer, role in zip(top["layer"], top["role"], strict=True)]:
            yield Job(
                "exact swaps of the top cells", lambda cases: swap_cells(*runner.pair, cases, cells, metric, sampling)
            )
    if "sweeps" in runner.resolved.probes:
        kinds = interventions(runner.resolved.study.alpha)
        yield Job("sweeps", lambda cases: sweep(*runner.pair, cases, metric, sampling, kinds))
