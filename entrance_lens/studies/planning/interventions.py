"""The probes that measure arms: all of them exactly in a finite format, and by sampling in free reasoning.

Where arms are sampled, rival prompts get selection problems, and only the best gets the others.
"""

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from entrance_lens.analysis.maps import groups, layer_map, outcomes
from entrance_lens.analysis.maps.proposals import Trade
from entrance_lens.analysis.measures import arms as measured
from entrance_lens.analysis.measures import judgement, sharpening
from entrance_lens.hooks import Temperature, WeightBlend, branches
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.behaviour import tempered
from entrance_lens.probes.behaviour.steering import steering
from entrance_lens.probes.inputs.exact import Case, Tables
from entrance_lens.probes.interventions import protocol
from entrance_lens.probes.interventions.arms import Arm
from entrance_lens.probes.probe import LISTED_SOLUTIONS, ONE_SET_OF_LAYERS, Cost, Probe, Stages
from entrance_lens.studies.running.job import Job

if TYPE_CHECKING:
    from entrance_lens.studies.planning.forecast import Sizes
    from entrance_lens.studies.running.runner import Runner

TEMPERED_PASSES = 4
"""Two checkpoints, and the readout again for each temperature."""
SAMPLED_CONTROLS = 30

_ARM_TABLES = {"arms": "kind window value problem pass_at_1 unreached", "arm_samples": "kind window value problem"}

MakeArms = Callable[[Checkpoint, Checkpoint], Sequence[Arm]]
"""From the base and the RL checkpoint, which are loaded only if there is work to do."""
Blend = tuple[str, float]


def _job(
    runner: "Runner", title: str, name: str, make: MakeArms, cases: Sequence[Case] | None = None, **depends: Any
) -> Job:
    def measure(cases: Sequence[Case]) -> Tables:
        return _measure(runner, make(*runner.pair), cases)

    return runner.job_of_pair(title, name, measure, cases=cases, samples=runner.resolved.study.samples, **depends)


def _measure(runner: "Runner", arms: Sequence[Arm], cases: Sequence[Case]) -> Tables:
    study = runner.resolved.study
    return runner.resolved.measuring.measure_arms(arms, cases, study.samples, runner.resolved.sampling, study.seed)


def _exact_blends(runner: "Runner") -> Iterator[Job]:
    study, midway = runner.resolved.study, runner.resolved.has_midway

    def arms(base: Checkpoint, rl: Checkpoint) -> list[Arm]:
        blends = protocol.blend_grid(base, rl, study.alpha)
        directions = protocol.random_directions(base, rl, study.alpha, study.seed)
        return blends + directions + (protocol.at_one_choice(base, rl, finite=True) if midway else [])

    yield _job(runner, "blends", "blends", arms, midway=midway)


def _sampled_blends(runner: "Runner") -> Iterator[Job]:
    resolved = runner.resolved
    windows = ["early", "middle", "late", "paper", "all"]
    always = [(window, resolved.study.alpha) for window in windows]
    yield from (_blend_job(runner, blend, runner.probed()) for blend in always)
    if resolved.has_midway:
        yield _job(runner, "base logits", "base_logits", partial(protocol.at_one_choice, finite=False), draws=2)
    yield _directions_job(runner)
    if {outcomes.COVERAGE, outcomes.PASS_AT_1} <= set(layer_map.mapped(runner.results())):
        yield _proposed_blend_job(runner)


def _proposed_blend_job(runner: "Runner") -> Job:
    """The run of blocks that the map proposes as a repair, on the selection problems."""
    run = runner.results()
    cells = (layer_map.by_site(run, outcome)[0] for outcome in (outcomes.COVERAGE, outcomes.PASS_AT_1))
    diversity, accuracy = (measured.split(run, values)[0].mean().groupby("block").sum().drop(-1) for values in cells)
    trade = Trade(diversity.to_numpy(), accuracy.to_numpy(), runner.resolved.study.margin)
    blocks, alpha = tuple(trade.best_run().nonzero()[0].tolist()), trade.strength(trade.best_run())
    window = groups.group_name(blocks)

    def arms(base: Checkpoint, rl: Checkpoint) -> list[Arm]:
        return [Arm("blend", window, alpha, rl, [WeightBlend(base, branches(blocks), alpha)])]

    return _job(runner, f"blend of {window} at {alpha:g}", "blend", arms, draws=1, window=window, alpha=alpha)


def _blend_job(runner: "Runner", blend: Blend, cases: Sequence[Case]) -> Job:
    def arms(base: Checkpoint, rl: Checkpoint) -> list[Arm]:
        grid = protocol.blend_grid(base, rl, runner.resolved.study.alpha)
        return [arm for arm in grid if (arm.window, arm.value) == blend]

    window, alpha = blend
    return _job(
        runner, f"blend '{window}' at {alpha:g}", "blend", arms, cases, draws=1, window=window, alpha=float(alpha)
    )


def _directions_job(runner: "Runner") -> Job:
    """Each problem is sampled along one of the random directions."""
    study = runner.resolved.study

    def measure(cases: Sequence[Case]) -> Tables:
        directions, groups = protocol.random_directions(*runner.pair, study.alpha, study.seed), []
        for number, arm in enumerate(directions):
            if own := [case for case in cases if zlib.crc32(case.key.encode()) % len(directions) == number]:
                groups.append(_measure(runner, [dataclasses.replace(arm, window="one direction a problem")], own))
        return {name: pd.concat([group[name] for group in groups], ignore_index=True) for name in groups[0]}

    return runner.job_of_pair("random directions", "random_directions", measure, draws=1, samples=study.samples)


def _controls(runner: "Runner", *, finite: bool) -> Iterator[Job]:
    alpha, temperature = runner.resolved.study.alpha, runner.resolved.sampling.temperature
    yield _job(
        runner,
        "controls",
        "controls",
        partial(protocol.control_arms, alpha=alpha, temperature=temperature, finite=finite),
        draws=SAMPLED_CONTROLS,
    )


def _exact_prompts(runner: "Runner") -> Iterator[Job]:
    yield from (_prompt_job(runner, name, runner.probed()) for name in _instructions(runner))
    if _instructions(runner):
        yield _steering_job(runner)


def _sampled_prompts(runner: "Runner") -> Iterator[Job]:
    select, judge = runner.resolved.split(runner.probed())
    yield from (_prompt_job(runner, name, select) for name in _instructions(runner))
    if _instructions(runner):
        yield _prompt_job(runner, measured.best_prompt(runner.results())[0], judge)
        yield _steering_job(runner)


def _steering_job(runner: "Runner") -> Job:
    study, sampling = runner.resolved.study, runner.resolved.sampling

    def measure(cases: Sequence[Case]) -> Tables:
        return {"steering": pd.DataFrame(steering(runner.pair[1], cases, study.samples, sampling, study.seed))}

    return runner.job_of_pair("instructions that name an opening", "steering", measure, draws=1, samples=study.samples)


def _prompt_job(runner: "Runner", name: str, cases: Sequence[Case]) -> Job:
    def measure(cases: Sequence[Case]) -> Tables:
        instructed = [
            Case(c.task, c.problem, runner.resolved.codec, _instructions(runner)[name], c.room) for c in cases
        ]
        return _measure(runner, [Arm("prompt", name, 0.0, runner.pair[1])], instructed)

    samples = runner.resolved.study.samples
    return runner.job_of_pair(name, "prompt", measure, cases=cases, draws=1, samples=samples, prompt=name)


def _instructions(runner: "Runner") -> dict[str, str]:
    texts = runner.resolved.task.format.diversity_prompts
    return {f"prompt {number}": text for number, text in enumerate(texts, 1)}


def _sharpening(runner: "Runner") -> Iterator[Job]:
    """The best temperature is fitted at the entrance, and the base is then measured at it."""

    def fit(cases: Sequence[Case]) -> Tables:
        return {sharpening.TABLE: pd.DataFrame(tempered.tempered(*runner.pair, cases, runner.resolved.sampling))}

    yield runner.job_of_pair("the base at other temperatures", "tempered", fit)
    run = runner.results()
    if not sharpening.is_measured(run):
        runner.skip("sharpening", "The RL checkpoint writes no entrance to which a temperature could be fitted.")
    elif judgement.loss(run).status != "barely_solved":
        best = sharpening.best_temperature(run)
        yield _job(runner, "unedited checkpoints", "unedited", protocol.unedited)
        yield _job(
            runner,
            f"the base at temperature {best:.2g}",
            sharpening.FITTED_ARM,
            lambda base, _: [Arm(sharpening.FITTED_ARM, "", best, base, [Temperature(best)])],
            draws=1,
            temperature=best,
        )


def _sharpening_probe(cost: Callable[["Sizes"], Cost], after: tuple[str, ...] = ()) -> Probe:
    tables = {sharpening.TABLE: tempered.COLUMNS, **_ARM_TABLES}
    return Probe(
        "sharpening",
        Stages(_sharpening),
        of="pair",
        tables=tables,
        after=after,
        requires=(ONE_SET_OF_LAYERS,),
        cost=cost,
    )


def _of_arms(name: str, jobs: Callable[["Runner"], Iterator[Job]], cost: Callable[["Sizes"], Cost]) -> Probe:
    """Every arm is read against the two unedited checkpoints, so those come first."""

    def stages(runner: "Runner") -> Iterator[Job]:
        if judgement.loss(runner.results()).status == "barely_solved":
            runner.skip("arms", "Blends, controls and prompts are skipped: too few samples are correct.")
            return
        yield _job(runner, "unedited checkpoints", "unedited", protocol.unedited)
        yield from jobs(runner)

    return Probe(
        name,
        Stages(stages),
        of="pair",
        tables=_ARM_TABLES | ({"steering": "problem obeyed"} if name == "prompts" else {}),
        after={"blends": ("sharpening",), "controls": ("blends",)}.get(name, ()),
        requires=(LISTED_SOLUTIONS,) if name == "prompts" else (ONE_SET_OF_LAYERS,),
        cost=cost,
    )


EXACT = (
    _sharpening_probe(lambda size: Cost(scored=TEMPERED_PASSES * size.entrances + 3 * size.solutions), ("access",)),
    _of_arms("blends", _exact_blends, lambda size: Cost(scored=18 * size.solutions)),
    _of_arms("controls", lambda runner: _controls(runner, finite=True), lambda size: Cost(scored=25 * size.solutions)),
    _of_arms("prompts", _exact_prompts, lambda size: Cost(size.draw, size.instructions * size.solutions)),
)
SAMPLED = (
    _sharpening_probe(lambda size: Cost(size.draw, TEMPERED_PASSES * size.entrances)),
    _of_arms("blends", _sampled_blends, lambda size: Cost((9 + size.enumerable) * size.draw)),
    _of_arms(
        "controls", lambda runner: _controls(runner, finite=False), lambda size: Cost(SAMPLED_CONTROLS * size.draw)
    ),
    _of_arms("prompts", _sampled_prompts, lambda size: Cost(3 * size.draw)),
)
