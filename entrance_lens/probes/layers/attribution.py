"""Attribution that adds up: integrated gradients over gates on every (site, role).

All gates go from 0 (the RL model) to 1 (the base) together. A cell is the integral of the metric's gradient
for its gate, so the cells sum to the gap. The integral uses Clenshaw-Curtis nodes, which keep every earlier
node when the steps double. Cells are never rescaled.

That the cells add up checks the integration only. Where sites interact, a cell differs from what swapping it
alone would do, and `swap_cells` measures that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from jaxtyping import Float

from entrance_lens.analysis.maps.attribution import TOO_SMALL, allowed_error
from entrance_lens.engine.budget import Budget
from entrance_lens.engine.roles import ROLE_INDEX
from entrance_lens.hooks import ROLES, Gates, Role, Sampling, Site, branches, score
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.network.sites import Part
from entrance_lens.probes.inputs.exact import Case, Tables, stack, without_top_p
from entrance_lens.probes.layers.metrics import Metric, measure

FIRST_STEPS, MAX_STEPS = 4, 128
GRADIENT_PASSES = 22
"""Five nodes, each forward and backward through both checkpoints' modules, and the two ends."""
BACKWARD_PASSES = 12
"""What a second metric on the same trees adds."""


def attribute(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], metric: Metric, sampling: Sampling) -> Tables:
    """`attribution`, keyed by problem, part, block and role, and `attribution_gap`, keyed by problem.

    Top-p has no gradient, so it is left out. Parts outside the blocks have block -1. Gaps that are too small to
    attribute get the first steps only.
    """
    return attribute_each(base, rl, cases, [metric], sampling)[0]


def attribute_each(
    base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], metrics: Sequence[Metric], sampling: Sampling
) -> list[Tables]:
    """As `attribute`, for metrics that read the same trees. Their first steps share the forward passes."""
    sampling, shares = without_top_p(sampling), list(_rule(FIRST_STEPS))
    # Level by level, so that whole batches are at 0 or 1, where half of the backward pass is idle.
    levels = np.repeat(shares, len(cases))[:, None]
    found = gate_gradients(base, rl, [*cases] * len(shares), levels, metrics, sampling)
    trees = list(map(metrics[0].tree, cases))
    with torch.no_grad():
        at_ends = [score(checkpoint, trees, sampling) for checkpoint in (base, rl)]
        ends = np.array([[list(map(float, map(metric.value, cases, own))) for own in at_ends] for metric in metrics])
    tables = []
    for metric, own, own_ends in zip(metrics, found, ends, strict=True):
        first = [dict(zip(shares, own[index :: len(cases)], strict=True)) for index in range(len(cases))]
        tables.append(_integrate(base, rl, cases, metric, sampling, first, own_ends))
    return tables


def _integrate(
    base: Checkpoint,
    rl: Checkpoint,
    cases: Sequence[Case],
    metric: Metric,
    sampling: Sampling,
    gradients: list[dict[float, np.ndarray]],
    ends: Float[np.ndarray, "2 case"],
) -> Tables:
    """`gradients` has each case's at the first steps, by the level of the gates. Any further ones are added to it.

    `ends` has the metric of the base and of RL, each scored without gates.
    """
    sites, (at_base, at_rl) = list(rl.network.units), ends
    gap = at_base - at_rl
    size = np.abs(gap).mean()
    allowed = allowed_error(size) if size >= TOO_SMALL else np.inf

    steps = np.full(len(cases), FIRST_STEPS)

    def integral(index: int) -> np.ndarray:
        return np.sum([weight * gradients[index][share] for share, weight in _rule(int(steps[index])).items()], axis=0)

    while True:
        cells = np.stack([integral(index) for index in range(len(cases))])
        error = np.abs(cells.sum(axis=(1, 2)) - gap)
        # Only the problems that miss the target get more steps, and only while the mean misses it.
        pending = np.flatnonzero((error > allowed) & (steps < MAX_STEPS) & (error.mean() > allowed))
        if not len(pending):
            break
        steps[pending] *= 2
        jobs = [(i, share) for i in pending.tolist() for share in _rule(int(steps[i])) if share not in gradients[i]]
        levels = np.array([[share] for _, share in jobs])
        (found,) = gate_gradients(base, rl, [cases[i] for i, _ in jobs], levels, [metric], sampling)
        for (index, share), gradient in zip(jobs, found, strict=True):
            gradients[index][share] = gradient

    rows = [
        [
            {"part": site.part, "block": site.table_block, "role": role.value, "value": value}
            for site, by_role in zip(sites, own, strict=True)
            for role, value in zip(ROLES, by_role, strict=True)
        ]
        for own in cells
    ]
    totals = [
        [{"base": at_base[i], "rl": at_rl[i], "attributed": cells[i].sum(), "steps": steps[i]}]
        for i in range(len(cases))
    ]
    return {"attribution": stack(cases, rows), "attribution_gap": stack(cases, totals)}


def _rule(steps: int) -> dict[float, float]:
    """Clenshaw-Curtis nodes on [0, 1] with their weights, for an even number of steps."""
    angles = np.pi * (np.arange(steps + 1) / steps)
    harmonics = np.arange(1, steps // 2 + 1)
    terms = np.where(harmonics == steps // 2, 1, 2) / (4 * harmonics**2 - 1)
    weights = (1 - np.cos(2 * np.outer(angles, harmonics)) @ terms) / steps
    weights[[0, -1]] /= 2
    return dict(zip(((1 - np.cos(angles)) / 2).round(12).tolist(), weights.tolist(), strict=True))


@torch.enable_grad()
def gate_gradients(
    base: Checkpoint,
    rl: Checkpoint,
    cases: Sequence[Case],
    levels: Float[np.ndarray, "#case #site"],
    metrics: Sequence[Metric],
    sampling: Sampling,
) -> Float[np.ndarray, "metric case site role"]:
    """Each metric's gradient with the gates at these levels. The metrics must read the same trees."""
    sites, trees, budget = list(rl.network.units), [metrics[0].tree(case) for case in cases], Budget(rl)
    gates = torch.tensor(levels, dtype=torch.float32)[..., None].expand(len(cases), len(sites), len(ROLES))

    def limit() -> int:
        """Activations are kept if the largest tree's fit, since making them again costs a third more."""
        return budget.fit(budget.costs.gradient_token(recomputed=budget.recomputes(max(map(len, trees)))))

    def work(batch: range) -> list[np.ndarray]:
        values = gates[batch.start : batch.stop].clone().requires_grad_()
        edits = [Gates(base, sites, values)]
        with budget.shared():
            results = list(zip(batch, score(rl, [trees[i] for i in batch], sampling, edits=edits), strict=True))
        totals = ([metric.value(cases[index], scored) for index, scored in results] for metric in metrics)
        return [torch.autograd.grad(total, values, retain_graph=True)[0].double().numpy() for total in totals]

    return np.concatenate(list(budget.run(list(map(len, trees)), limit, work)), axis=1)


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
        variants.append([Gates(base, cell.sites, values)])
    plain, *swapped = measure(rl, cases, metric, without_top_p(sampling), [[], *variants])
    rows = [
        [
            {
                "layer": cell.layer,
                "role": cell.role.value,
                "effect": values[index] - plain[index],
                "reached": ROLE_INDEX[cell.role] in metric.tree(case).roles,
            }
            for cell, values in zip(cells, swapped, strict=True)
        ]
        for index, case in enumerate(cases)
    ]
    return {"cell_swaps": stack(cases, rows)}
