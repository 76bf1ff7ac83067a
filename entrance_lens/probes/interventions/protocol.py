"""The arms of the protocol: the paper's interventions, and the controls that it lacks."""

import itertools
import math

import numpy as np

from entrance_lens.analysis.windows import paper_windows, thirds
from entrance_lens.hooks import ENTRANCE, RandomShift, Role, Temperature, WeightBlend, branches, logit_mix
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.interventions.arms import Arm
from entrance_lens.probes.layers.weights import distance
from entrance_lens.runs.store import BASE, RL

ALPHAS = (0.25, 0.5, 0.75, 1.0)
RANDOM_DIRECTIONS = 3
LOGIT_MIXES = (0.1, 0.3, 0.5, 0.7)
HOTTER, HOTTER_AT_ENTRANCE, COLDER = (1.1, 1.25, 1.5, 1.75, 2.0), (1.25, 1.5, 2.0, 2.5, 3.0), (0.8, 0.65, 0.5, 0.35)
"""Multiples of the study's temperature."""
MAX_SPLICES = 6


def unedited(base: Checkpoint, rl: Checkpoint) -> list[Arm]:
    return [Arm.named(RL, rl), Arm.named(BASE, base)]


def grid_blends(alpha: float) -> list[tuple[str, float]]:
    """Each blend's window and strength."""
    return list(itertools.product(("early", "middle", "late", "paper", "all"), sorted({*ALPHAS, alpha})))


def blend_grid(base: Checkpoint, rl: Checkpoint, alpha: float) -> list[Arm]:
    blocks = rl.network.blocks
    sites = {name: branches(window) for name, window in thirds(blocks).items()}
    sites |= {"paper": branches(paper_windows(blocks)["paper"]), "all": tuple(rl.network.units)}
    return [
        Arm("blend", window, strength, rl, [WeightBlend(base, sites[window], strength)])
        for window, strength in grid_blends(alpha)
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
