"""Which probes a study runs, in which order, and with what settings."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from entrance_lens.analysis import attribution as attribution_map
from entrance_lens.analysis import coverage
from entrance_lens.analysis.store import BASE, RL
from entrance_lens.hooks import Role
from entrance_lens.probes import metrics, protocol
from entrance_lens.probes.access import access_and_execution
from entrance_lens.probes.arms import Arm, measure_arms
from entrance_lens.probes.attribution import Cell, attribute, swap_cells
from entrance_lens.probes.cases import Case, Tables, solution_table, stack
from entrance_lens.probes.direct import direct_attribution
from entrance_lens.probes.first_token import first_token
from entrance_lens.probes.lens import logit_lens
from entrance_lens.probes.likelihood import likelihood
from entrance_lens.probes.residuals import compare_streams, save_streams
from entrance_lens.probes.samples import draw_samples
from entrance_lens.probes.shapley import shapley
from entrance_lens.probes.staircase import staircase
from entrance_lens.probes.sweeps import interventions, sweep, sweep_heads
from entrance_lens.probes.weights import weight_change
from entrance_lens.progress import say
from entrance_lens.studies.runner import Job, Runner


def study_jobs(runner: Runner) -> Iterator[Job]:
    probes, sampling = runner.resolved.probes, runner.resolved.sampling
    yield Job("problems", partial(_problem_tables, runner.resolved.selection))
    for label in runner.resolved.sources:
        yield from _checkpoint_jobs(runner, label)
    if "residuals" in probes:
        yield Job("residuals", lambda cases: compare_streams(*runner.pair, cases))
    if "weights" in probes:
        yield Job("weights", lambda _: weight_change(*runner.pair), cases=runner.cases[:1])
    if "direct" in probes:
        yield Job("direct logit attribution", lambda cases: direct_attribution(*runner.pair, cases, sampling))
    if {"attribution", "sweeps", "heads", "shapley"} & set(probes):
        yield from _layer_jobs(runner, choose_metric(runner))
    if {"blends", "prompts"} & set(probes):
        if coverage.loss(runner.results()).status == "barely_solved":
            say("Blends, controls and prompts are skipped: there are too few correct samples to measure coverage.")
        else:
            yield Job("interventions", partial(_arms, runner))


def _problem_tables(selection: set[str], cases: Sequence[Case]) -> Tables:
    problems = [
        {"problem": case.key, **vars(case.problem), "prompt": case.prompt.text, "selection": case.key in selection}
        for case in cases
    ]
    families = [
        [
            {"family": family, "chance": case.task.chance(case.problem, case.task.entrances(case.problem)[family][0])}
            for family in case.units["family"].labels
        ]
        for case in cases
    ]
    return {"problems": pd.DataFrame(problems), "solutions": solution_table(cases), "families": stack(cases, families)}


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
            "staircase": lambda cases: staircase(model(label), cases, sampling, study.seed),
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
    if "heads" in runner.resolved.probes:
        yield Job("heads", lambda cases: sweep_heads(*runner.pair, cases, metric, sampling))
    if "shapley" in runner.resolved.probes:
        yield Job("Shapley values", lambda cases: shapley(*runner.pair, cases, metric, sampling))


def _arms(runner: Runner, cases: Sequence[Case]) -> Tables:
    resolved, (base, rl) = runner.resolved, runner.pair
    study, format = resolved.study, resolved.task.format
    at_roles = format.finite and all(len(problem.numbers) > 2 for problem in resolved.problems)
    arms = protocol.unedited(base, rl)
    if "blends" in resolved.probes:
        arms += protocol.verdict_arms(base, rl, study.alpha, study.seed, at_roles=at_roles)
    if "controls" in resolved.probes:
        arms += protocol.control_arms(base, rl, study.alpha, resolved.sampling.temperature, at_roles=at_roles)
    groups = [(arms, cases)]
    for number, instruction in enumerate(format.diversity_prompts if "prompts" in resolved.probes else (), 1):
        instructed = [Case(case.task, case.problem, resolved.codec, instruction) for case in cases]
        groups.append(([Arm("prompt", f"prompt {number}", 0.0, rl)], instructed))
    parts = [measure_arms(*group, study.samples, resolved.sampling, study.seed) for group in groups]
    return {name: pd.concat([part[name] for part in parts], ignore_index=True) for name in parts[0]}
