"""The arms of the protocol: the paper's interventions, and the controls that it lacks.

Edits at a role need a format whose roles are known as a sample is written, so free reasoning gets none of them.
"""

import math

import numpy as np

from entrance_lens.hooks import ENTRANCE, RandomShift, Role, Temperature, WeightBlend, branches, logit_mix
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.arms import Arm
from entrance_lens.probes.weights import distance
from entrance_lens.probes.windows import paper_windows, thirds

ALPHAS = (0.25, 0.5, 0.75, 1.0)
RANDOM_DIRECTIONS = 3
LOGIT_MIXES = (0.1, 0.3, 0.5, 0.7)
HOTTER, HOTTER_AT_ENTRANCE, COLDER = (1.1, 1.25, 1.5, 1.75, 2.0), (1.25, 1.5, 2.0, 2.5, 3.0), (0.8, 0.65, 0.5, 0.35)
"""Multiples of the study's temperature."""
MAX_SPLICES = 6


def unedited(base: Checkpoint, rl: Checkpoint) -> list[Arm]:
    return [Arm("rl", "", 0.0, rl), Arm("base", "", 0.0, base)]


def verdict_arms(base: Checkpoint, rl: Checkpoint, alpha: float, seed: int, *, at_roles: bool) -> list[Arm]:
    """What the verdicts rest on: the window-by-alpha grid, random directions, and the base's logits at one choice."""
    blocks = rl.network.blocks
    sites = {name: branches(window) for name, window in thirds(blocks).items()}
    sites |= {"paper": branches(paper_windows(blocks)["paper"]), "all": tuple(rl.network.units)}
    arms = [
        Arm("blend", window, strength, rl, [WeightBlend(base, own, strength)])
        for window, own in sites.items()
        for strength in sorted({*ALPHAS, alpha})
    ]
    for draw in range(RANDOM_DIRECTIONS):
        edit = RandomShift(base, sites["late"], alpha, seed=RANDOM_DIRECTIONS * seed + draw)
        arms.append(Arm("random", f"direction {draw + 1}", alpha, rl, [edit]))
    if at_roles:
        choices = {"entrance": ENTRANCE, "second opening": (Role.SECOND_OPENING,)}
        arms += [Arm("base_logits", name, 1.0, rl, [logit_mix(base, 1.0, roles)]) for name, roles in choices.items()]
    return arms


def control_arms(base: Checkpoint, rl: Checkpoint, alpha: float, temperature: float, *, at_roles: bool) -> list[Arm]:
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
    if at_roles:
        arms += [Arm("entrance_hotter", "", t, rl, [Temperature(t, ENTRANCE)]) for t in scaled(HOTTER_AT_ENTRANCE)]
    return arms
