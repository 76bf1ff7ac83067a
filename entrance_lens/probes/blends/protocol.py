"""The arms of the protocol: the paper's interventions, and the controls that it lacks."""

import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from entrance_lens.analysis.arms import split
from entrance_lens.analysis.conditions import no_coverage, no_loss
from entrance_lens.analysis.coverage import COVERAGE, PASS_AT_1
from entrance_lens.analysis.groups import group_name, paper_windows, thirds
from entrance_lens.hooks import ENTRANCE, RandomShift, Role, Temperature, WeightBlend, branches, logit_mix
from entrance_lens.measuring.batch import Batch, Step, arms_step, unedited_step
from entrance_lens.measuring.cases import Tables, joined_tables
from entrance_lens.measuring.interventions import Arm, distance
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.layer_map import cells
from entrance_lens.probes.layer_map.cells import Trade
from entrance_lens.runs.store import Run

WINDOWS = ("early", "middle", "late", "paper", "all")
ALPHAS = (0.25, 0.5, 0.75, 1.0)
RANDOM_DIRECTIONS = 3
LOGIT_MIXES = (0.1, 0.3, 0.5, 0.7)
HOTTER, HOTTER_AT_ENTRANCE, COLDER = (1.1, 1.25, 1.5, 1.75, 2.0), (1.25, 1.5, 2.0, 2.5, 3.0), (0.8, 0.65, 0.5, 0.35)
"""Multiples of the study's temperature."""
MAX_SPLICES = 6
SAMPLED_CONTROLS = 30


def blend_grid(base: Checkpoint, rl: Checkpoint, alpha: float) -> list[Arm]:
    blocks = rl.network.blocks
    sites = {name: branches(window) for name, window in thirds(blocks).items()}
    sites |= {"paper": branches(paper_windows(blocks)["paper"]), "all": tuple(rl.network.units)}
    return [
        Arm("blend", window, strength, rl, [WeightBlend(base, sites[window], strength)])
        for window, strength in itertools.product(WINDOWS, sorted({*ALPHAS, alpha}))
    ]


def random_directions(base: Checkpoint, rl: Checkpoint, alpha: float, seed: int) -> list[Arm]:
    late = branches(thirds(rl.network.blocks)["late"])
    shifts = [RandomShift(base, late, alpha, seed=RANDOM_DIRECTIONS * seed + n) for n in range(RANDOM_DIRECTIONS)]
    return [Arm("random", f"direction {number}", alpha, rl, [shift]) for number, shift in enumerate(shifts, 1)]


def at_one_choice(base: Checkpoint, rl: Checkpoint, *, finite: bool) -> list[Arm]:
    """The base's logits at the entrance alone, and at its matched control."""
    entrance = logit_mix(base, 1.0, ENTRANCE)
    if finite:
        return [
            Arm("base_logits", "entrance", 1.0, rl, [entrance]),
            Arm("base_logits", "second opening", 1.0, rl, [logit_mix(base, 1.0, [Role.SECOND_OPENING])]),
        ]
    return [
        Arm("base_logits", "entrance", 1.0, rl, [entrance], rewind_to="entrance"),
        Arm("base_logits", "first retry", 1.0, rl, [logit_mix(base, 1.0, [Role.RETRY])], rewind_to="retry"),
    ]


def control_arms(base: Checkpoint, rl: Checkpoint, alpha: float, temperature: float, *, finite: bool) -> list[Arm]:
    blocks = rl.network.blocks
    windows = {name: branches(window) for name, window in thirds(blocks).items()}
    arms = [Arm("induce", name, alpha, base, [WeightBlend(rl, sites, alpha)]) for name, sites in windows.items()]
    for name, window in paper_windows(blocks).items():
        if name != "paper":
            arms.append(Arm("paper_control", name, alpha, rl, [WeightBlend(base, branches(window), alpha)]))
    for name in ("early", "middle"):  # An alpha above 1 goes past the base. It is kept, and shown.
        if moved := distance(base, rl, windows[name]):
            matched = alpha * distance(base, rl, windows["late"]) / moved
            arms.append(Arm("equal_distance", name, round(matched, 4), rl, [WeightBlend(base, windows[name], matched)]))
    for first in range(0, blocks, math.ceil(blocks / MAX_SPLICES)):
        arms.append(Arm("splice", "", float(first), rl, [WeightBlend(base, branches(range(first, blocks)))]))
    arms += [Arm("logit_mix", "", share, rl, [logit_mix(base, share)]) for share in LOGIT_MIXES]

    def scaled(factors: tuple[float, ...]) -> list[float]:
        return np.round(temperature * np.array(factors), 4).tolist()

    arms += [Arm("rl_hotter", "", value, rl, [Temperature(value)]) for value in scaled(HOTTER)]
    arms += [Arm("base_colder", "", value, base, [Temperature(value)]) for value in scaled(COLDER)]
    return arms + [
        Arm("entrance_hotter", "", value, rl, [Temperature(value, ENTRANCE)], None if finite else "entrance")
        for value in scaled(HOTTER_AT_ENTRANCE)
    ]


def blend_steps(batch: Batch) -> Iterator[Step]:
    """All are summed exactly in a finite format. In free text each is sampled, so there are fewer."""
    alpha = batch.settings["alpha"]
    has_midway = all(case.solutions and case.enumerable.has_later_choice(case.problem) for case in batch.cases)

    def every_arm(base: Checkpoint, rl: Checkpoint) -> list[Arm]:
        arms = blend_grid(base, rl, alpha) + random_directions(base, rl, alpha, batch.seed)
        return arms + (at_one_choice(base, rl, finite=True) if has_midway else [])

    wants_all = batch.is_exact or bool({"windows", "controls"} & set(batch.settings["probes"]))
    if not wants_all and no_loss(batch.results):
        batch.skip("blends", "No loss is shown, so no blend is sampled. The probe 'windows' samples them anyway.")
        return
    yield unedited_step(batch)
    if batch.is_exact:
        yield arms_step(batch, "blends", "blends", every_arm, midway=has_midway)
        return
    run = batch.results
    # The other two windows are candidates for `free_repair`, which needs coverage.
    windows = WINDOWS if wants_all or not no_coverage(run) else thirds(run.manifest["model"]["blocks"])
    yield from (_window_step(batch, window, alpha) for window in windows)
    if has_midway:
        yield arms_step(batch, "base_logits", "base logits", partial(at_one_choice, finite=False), draws=2)
    yield Step(
        "random_directions",
        _along_random_directions,
        depends={"samples": batch.samples},
        title="random directions",
        completions=batch.samples,
    )
    if {COVERAGE, PASS_AT_1} <= set(cells.mapped(run)):
        yield _proposed_step(batch, run)


def _window_step(batch: Batch, window: str, alpha: float) -> Step:
    def arms(base: Checkpoint, rl: Checkpoint) -> list[Arm]:
        return [arm for arm in blend_grid(base, rl, alpha) if (arm.window, arm.value) == (window, alpha)]

    title = f"blend '{window}' at {alpha:g}"
    return arms_step(batch, "blend", title, arms, draws=1, window=window, alpha=float(alpha))


def _proposed_step(batch: Batch, run: Run) -> Step:
    """The run of blocks that the map proposes as a repair, on the selection problems."""

    def by_block(outcome: str) -> np.ndarray:
        on_selection, _ = split(run, cells.by_site(run, outcome)[0])
        return on_selection.mean().groupby("block").sum().drop(-1).to_numpy()

    trade = Trade(by_block(COVERAGE), by_block(PASS_AT_1), batch.settings["margin"])
    blocks = tuple(trade.best_run().nonzero()[0].tolist())
    alpha = trade.strength(trade.best_run())
    window = group_name(blocks)

    def arms(base: Checkpoint, rl: Checkpoint) -> list[Arm]:
        return [Arm("blend", window, alpha, rl, [WeightBlend(base, branches(blocks), alpha)])]

    return arms_step(batch, "blend", f"blend of {window} at {alpha:g}", arms, draws=1, window=window, alpha=alpha)


def _along_random_directions(batch: Batch) -> Tables:
    """Each problem is sampled along one of them."""
    directions = random_directions(batch.base, batch.rl, batch.settings["alpha"], batch.seed)
    groups = []
    for number, arm in enumerate(directions):
        if cases := [case for case in batch.cases if zlib.crc32(case.key.encode()) % len(directions) == number]:
            groups.append(replace(batch, cases=cases).measure_arms([replace(arm, window="one direction a problem")]))
    return joined_tables(groups)


def control_steps(batch: Batch) -> Iterator[Step]:
    alpha = batch.settings["alpha"]
    temperature = batch.sampling.temperature
    arms = partial(control_arms, alpha=alpha, temperature=temperature, finite=batch.is_exact)
    yield arms_step(batch, "controls", "controls", arms, draws=SAMPLED_CONTROLS)
