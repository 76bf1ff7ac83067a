"""Interventions that are measured one at a time: on each block, window, head or cell, and on each set of thirds.

A residual patch carries every earlier block with it, so its curve rises toward the last block wherever the
change sits, and a patch of a block's own output leans late too. Module swaps and weight blends do not.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import pandas as pd
import torch

from entrance_lens.analysis.groups import divided, sliding_windows
from entrance_lens.engine.edits import Edit
from entrance_lens.engine.prompts import ROLE_INDEX
from entrance_lens.hooks import (
    ENTRANCE,
    ROLES,
    ActivationPatch,
    Gates,
    ModuleSwap,
    Role,
    Sampling,
    Site,
    WeightBlend,
    branches,
)
from entrance_lens.measuring.cases import Case, Tables, stack
from entrance_lens.measuring.metrics import Metric, measure
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.sites import Part
from entrance_lens.stats.estimators import shapley_weights

Intervention = Callable[[Checkpoint, range], Edit]
BLOCK_GROUPS = 3


def interventions(alpha: float) -> dict[str, Intervention]:
    """Patches and swaps act at the entrance. A blend acts at every position."""
    return {
        "residual_patch": lambda donor, blocks: ActivationPatch(donor, [Site("residual", b) for b in blocks], ENTRANCE),
        "output_patch": lambda donor, blocks: ActivationPatch(donor, branches(blocks), ENTRANCE),
        "module_swap": lambda donor, blocks: ModuleSwap(donor, branches(blocks), ENTRANCE),
        "weight_blend": lambda donor, blocks: WeightBlend(donor, branches(blocks), alpha),
    }


def single_effects(
    recipient: Checkpoint,
    cases: Sequence[Case],
    metric: Metric,
    sampling: Sampling,
    variants: Sequence[tuple[dict[str, Any], Edit]],
) -> pd.DataFrame:
    """A row for each problem and edit, under that edit's keys: the `unedited` metric, and the edit's `effect` on it."""
    edits = [[edit] for _, edit in variants]
    values = measure(recipient, cases, metric, metric.under(sampling), [[], *edits])
    keys = pd.DataFrame([keys for keys, _ in variants])
    return stack(cases, [keys.assign(unedited=of_case[0], effect=of_case[1:] - of_case[0]) for of_case in values.T])


def sweep(
    base: Checkpoint,
    rl: Checkpoint,
    cases: Sequence[Case],
    metric: Metric,
    sampling: Sampling,
    kinds: dict[str, Intervention],
) -> Tables:
    """`sweeps`, keyed by problem, direction, intervention, span and first block.

    An effect is in the direction of the gap, base minus RL: what `restore` (base into RL) gives back, or what
    `induce` (RL into base) takes away.
    """
    count = rl.network.blocks
    spans = [("block", range(block, block + 1)) for block in range(count)]
    spans += [("window", window) for window in sliding_windows(count)]
    tables = []
    for direction, recipient, donor, sign in (("restore", rl, base, 1), ("induce", base, rl, -1)):
        variants = [
            (
                {"direction": direction, "intervention": kind, "span": span, "first": blocks[0], "last": blocks[-1]},
                make_edit(donor, blocks),
            )
            for kind, make_edit in kinds.items()
            for span, blocks in spans
        ]
        table = single_effects(recipient, cases, metric, sampling, variants)
        tables.append(table.assign(effect=sign * table["effect"]))
    return {"sweeps": pd.concat(tables, ignore_index=True)}


def sweep_heads(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], metric: Metric, sampling: Sampling) -> Tables:
    """`heads`, keyed by problem, block and head: what the base's value of one query head restores."""
    variants = [
        ({"block": block, "head": head}, ActivationPatch(base, [Site("head", block, head)], ENTRANCE))
        for block in range(rl.network.blocks)
        for head in range(rl.network.heads)
    ]
    return {"heads": single_effects(rl, cases, metric, sampling, variants).drop(columns="unedited")}


def shapley(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], metric: Metric, sampling: Sampling) -> Tables:
    """`shapley`, keyed by problem and the group's first and last block, which are -1 for the parts outside them.

    Exact Shapley values over a few groups of sites, from every combination of swapped groups.

    The gradient map follows one path from RL to the base, with all gates moving together. Shapley values average over
    the paths that swap one whole group at a time. Both sum to the gap; they differ where groups interact.
    """
    blocks = divided(tuple(range(rl.network.blocks)), BLOCK_GROUPS)
    groups = [*map(branches, blocks), [site for site in rl.network.units if site.block is None]]
    coalitions = list(itertools.product((False, True), repeat=len(groups)))
    variants = [[ModuleSwap(base, sites) for sites in itertools.compress(groups, chosen)] for chosen in coalitions]
    values = shapley_weights(coalitions) @ measure(rl, cases, metric, metric.under(sampling), variants)
    keys = {"first": [*(part[0] for part in blocks), -1], "last": [*(part[-1] for part in blocks), -1]}
    return {"shapley": stack(cases, [keys | {"value": of_case} for of_case in values.T])}


@dataclass(frozen=True)
class Cell:
    """One cell of the layer-by-position map: a whole block, or a part outside the blocks, at one role."""

    layer: str
    role: Role

    @property
    def sites(self) -> Sequence[Site]:
        return layer_sites(self.layer)


def layer_sites(layer: str) -> Sequence[Site]:
    """A layer is a block's number as text, or a part outside the blocks."""
    return branches([int(layer)]) if layer.isdigit() else [Site(cast(Part, layer))]


def swap_cells(
    base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], cells: Sequence[Cell], metric: Metric, sampling: Sampling
) -> Tables:
    """`cell_swaps`, keyed by problem, layer and role: the change when that cell alone takes the base's modules."""
    variants = []
    for cell in cells:  # Gates, unlike a ModuleSwap, may meet problems that lack the role; the effect is then 0.
        values = torch.zeros(len(cases), len(cell.sites), len(ROLES))
        values[..., ROLE_INDEX[cell.role]] = 1
        variants.append(({"layer": cell.layer, "role": cell.role.value}, Gates(base, cell.sites, values)))
    table = single_effects(rl, cases, metric, sampling, variants).drop(columns="unedited")
    reached = [ROLE_INDEX[cell.role] in metric.tree(case).roles for case in cases for cell in cells]
    return {"cell_swaps": table.assign(reached=reached)}
