"""The jobs that measure arms: all of them exactly in a finite format, and by sampling in free reasoning."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import pandas as pd

from entrance_lens.analysis import arms as measured
from entrance_lens.analysis import coverage, racing
from entrance_lens.probes import metrics, protocol
from entrance_lens.probes.arms import Arm, sampled_arms, scored_arms
from entrance_lens.probes.cases import Case, Tables
from entrance_lens.progress import say
from entrance_lens.studies.runner import Job, Runner

Group = tuple[Sequence[Arm], Sequence[Case]]
Blend = tuple[str, float]


def intervention_jobs(runner: Runner) -> Iterator[Job]:
    """Where arms are sampled, rival blends and prompts get selection problems, and only the best get the others."""
    resolved, cases = runner.resolved, runner.probed()
    if coverage.loss(runner.results()).status == "barely_solved":
        say("Blends, controls and prompts are skipped: there are too few correct samples to measure coverage.")
        return
    prompts = list(_instructions(runner))
    if resolved.task.format.finite:
        yield Job("interventions", partial(_measure, runner, [_protocol, partial(_rivals, [], prompts)]))
        return
    yield Job("interventions", partial(_measure, runner, [_protocol]), cases=cases)

    select, judge = resolved.split(cases)
    blends = []
    if resolved.enumerable and "blends" in resolved.probes:
        yield from _race(runner, select)
        blends = list({measured.best_blend(runner.results())} - _sampled_blends(runner))
    if prompts:
        yield Job("prompts", partial(_measure, runner, [partial(_rivals, [], prompts)]), cases=select)
        prompts = [measured.best_prompt(runner.results())[0]]
    if blends or prompts:
        yield Job("the winners", partial(_measure, runner, [partial(_rivals, blends, prompts)]), cases=judge)


def _race(runner: Runner, cases: Sequence[Case]) -> Iterator[Job]:
    """The blends of the grid that are not sampled on every problem anyway."""
    left = [
        blend for blend in protocol.grid_blends(runner.resolved.study.alpha) if blend not in _sampled_blends(runner)
    ]
    for start, stop, survivors in racing.rounds(len(cases), len(left)):
        measure = partial(_measure, runner, [partial(_rivals, left, [])])
        yield Job(f"racing {len(left)} blends", measure, cases=cases[start:stop])
        left = measured.ranked_blends(runner.results(), left, [case.key for case in cases[:stop]])[:survivors]


def _measure(runner: Runner, makers: Sequence[Callable[..., Iterator[Group]]], cases: Sequence[Case]) -> Tables:
    study, sampling = runner.resolved.study, runner.resolved.sampling
    groups = [group for make in makers for group in make(runner, cases) if all(group)]
    if runner.resolved.task.format.finite:
        parts = [{"arms": scored_arms(*group, metrics.exact(study.samples), sampling)} for group in groups]
    else:
        parts = [sampled_arms(*group, study.samples, sampling, study.seed) for group in groups]
    return {name: pd.concat([part[name] for part in parts], ignore_index=True) for name in parts[0]}


def _protocol(runner: Runner, cases: Sequence[Case]) -> Iterator[Group]:
    resolved, (base, rl) = runner.resolved, runner.pair
    study, finite = resolved.study, resolved.task.format.finite
    arms, directions = protocol.unedited(base, rl), []
    if "blends" in resolved.probes:
        grid, sampled = protocol.blend_grid(base, rl, study.alpha), _sampled_blends(runner)
        directions = protocol.random_directions(base, rl, study.alpha, study.seed)
        arms += grid + directions if finite else [arm for arm in grid if (arm.window, arm.value) in sampled]
        if resolved.has_midway:
            arms += protocol.at_one_choice(base, rl, finite=finite)
    if "controls" in resolved.probes:
        arms += protocol.control_arms(base, rl, study.alpha, resolved.sampling.temperature, finite=finite)
    yield arms, cases
    for number, arm in enumerate(() if finite else directions):
        own = [case for case in cases if zlib.crc32(case.key.encode()) % len(directions) == number]
        yield [dataclasses.replace(arm, window="one direction a problem")], own


def _rivals(blends: Sequence[Blend], prompts: Sequence[str], runner: Runner, cases: Sequence[Case]) -> Iterator[Group]:
    base, rl = runner.pair
    grid = protocol.blend_grid(base, rl, runner.resolved.study.alpha)
    yield [arm for arm in grid if (arm.window, arm.value) in blends], cases
    for name in prompts:
        instructed = [Case(c.task, c.problem, runner.resolved.codec, _instructions(runner)[name]) for c in cases]
        yield [Arm("prompt", name, 0.0, rl)], instructed


def _sampled_blends(runner: Runner) -> set[Blend]:
    """Those that are sampled on every problem, whatever the race finds."""
    windows = ["early", "middle", "late", "paper"]
    if "controls" in runner.resolved.probes:
        windows.append("all")
    return {(window, runner.resolved.study.alpha) for window in windows}


def _instructions(runner: Runner) -> dict[str, str]:
    texts = runner.resolved.task.format.diversity_prompts if "prompts" in runner.resolved.probes else ()
    return {f"prompt {number}": text for number, text in enumerate(texts, 1)}
