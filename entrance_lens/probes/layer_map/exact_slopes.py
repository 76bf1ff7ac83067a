"""The map of a finite format: the exact slopes of a metric, integrated along the path from RL's weights to the base's.

A cell is the integral of the metric's slope for one site at one role, so the cells sum to the gap. The integral uses
Clenshaw-Curtis nodes, which keep every earlier node when the steps double.

That the cells add up checks the integration only. Where sites interact, a cell differs from what swapping it
alone would do, and `swap_cells` measures that.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from entrance_lens.engine.distribution import softened
from entrance_lens.engine.slopes import PointOnPath, Slopes
from entrance_lens.hooks import ROLES, Sampling, Site, score
from entrance_lens.measuring.cases import Case, Tables, stack
from entrance_lens.measuring.metrics import Metric
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.layer_map.map_checks import TOO_SMALL, allowed_error

FIRST_STEPS, MAX_STEPS = 4, 128


def attribute(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], metric: Metric, sampling: Sampling) -> Tables:
    """`attribution`, keyed by problem, part, block and role, and `attribution_gap`, keyed by problem.

    Parts outside the blocks have block -1. Gaps that are too small to attribute get the first steps only.
    """
    return attribute_each(base, rl, cases, [metric], sampling)[0]


def attribute_each(
    base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], metrics: Sequence[Metric], sampling: Sampling
) -> list[Tables]:
    """As `attribute`, for metrics that read the same trees. Their first steps share the forward passes."""
    sampling = metrics[0].under(sampling)
    first = {t: _slopes(PointOnPath(rl, base, t), cases, metrics, sampling) for t in _rule(FIRST_STEPS)}
    ends = _at_the_ends(base, rl, cases, metrics, sampling)
    soft_ends = _at_the_ends(base, rl, cases, metrics, softened(sampling)) if sampling.cuts else ends
    tables = []
    for index, metric in enumerate(metrics):
        known = [{t: found[place][index].by_role for t, found in first.items()} for place in range(len(cases))]
        soft_gap = np.subtract(*soft_ends[index])
        cells, steps = _integrate(base, rl, cases, metric, sampling, known, soft_gap)
        cells = _with_the_edge(cells, np.subtract(*ends[index]) - soft_gap)
        tables.append(_as_tables(list(rl.network.units), cases, cells, ends[index], steps))
    return tables


def neuron_parts(
    base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], metric: Metric, blocks: Sequence[int], sampling: Sampling
) -> Float[np.ndarray, "case block neuron"]:
    """By the integral's first steps, which is enough to rank them."""
    parts = []
    for t, weight in _rule(FIRST_STEPS).items():
        found = _slopes(PointOnPath(rl, base, t, blocks), cases, [metric], metric.under(sampling))
        parts.append([weight * slopes.by_neuron for (slopes,) in found])
    return np.sum(parts, axis=0)


def _slopes(
    point: PointOnPath, cases: Sequence[Case], metrics: Sequence[Metric], sampling: Sampling
) -> list[tuple[Slopes, ...]]:
    values = [lambda index, scored, metric=metric: metric.value(cases[index], scored) for metric in metrics]
    return point.slopes_of_values(list(map(metrics[0].tree, cases)), values, softened(sampling))


@torch.no_grad()
def _at_the_ends(
    base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], metrics: Sequence[Metric], sampling: Sampling
) -> Float[np.ndarray, "metric 2 case"]:
    scores = [score(checkpoint, list(map(metrics[0].tree, cases)), sampling) for checkpoint in (base, rl)]
    return np.array([[list(map(float, map(metric.value, cases, scored))) for scored in scores] for metric in metrics])


def _integrate(
    base: Checkpoint,
    rl: Checkpoint,
    cases: Sequence[Case],
    metric: Metric,
    sampling: Sampling,
    slopes: list[dict[float, np.ndarray]],
    gap: Float[np.ndarray, " case"],
) -> tuple[Float[np.ndarray, "case site role"], np.ndarray]:
    """The cells, and each case's steps. `slopes` has each case's by t, at the first steps. More are added to it."""
    size = np.abs(gap).mean()
    allowed = allowed_error(size) if size >= TOO_SMALL else np.inf
    steps = np.full(len(cases), FIRST_STEPS)

    def integral(index: int) -> np.ndarray:
        return np.sum([weight * slopes[index][t] for t, weight in _rule(int(steps[index])).items()], axis=0)

    while True:
        cells = np.stack([integral(index) for index in range(len(cases))])
        error = np.abs(cells.sum(axis=(1, 2)) - gap)
        # Only the problems that miss the target get more steps, and only while the mean misses it.
        pending = np.flatnonzero((error > allowed) & (steps < MAX_STEPS) & (error.mean() > allowed))
        if not len(pending):
            return cells, steps
        steps[pending] *= 2
        for t in _rule(int(steps.max())):
            if lacking := [i for i in pending.tolist() if t in _rule(int(steps[i])) and t not in slopes[i]]:
                found = _slopes(PointOnPath(rl, base, t), [cases[i] for i in lacking], [metric], sampling)
                for index, (of_case,) in zip(lacking, found, strict=True):
                    slopes[index][t] = of_case.by_role


def _with_the_edge(cells: np.ndarray, rest: Float[np.ndarray, " case"]) -> Float[np.ndarray, "case site role"]:
    """The path has a soft top-p. What the hard one adds to a gap is shared among the cells by their size."""
    sizes = np.abs(cells).sum(axis=(1, 2))
    return cells + np.abs(cells) * np.divide(rest, sizes, out=np.zeros_like(rest), where=sizes > 0)[:, None, None]


def _as_tables(
    sites: Sequence[Site], cases: Sequence[Case], cells: np.ndarray, ends: np.ndarray, steps: np.ndarray
) -> Tables:
    keys = {
        "part": [site.part for site in sites for _ in ROLES],
        "block": [site.table_block for site in sites for _ in ROLES],
        "role": [role.value for _ in sites for role in ROLES],
    }
    totals = pd.DataFrame({"problem": [case.key for case in cases], "base": ends[0], "rl": ends[1]})
    return {
        "attribution": stack(cases, [keys | {"value": of_case.ravel()} for of_case in cells]),
        "attribution_gap": totals.assign(attributed=cells.sum(axis=(1, 2)), steps=steps),
    }


@cache
def _rule(steps: int) -> dict[float, float]:
    """Clenshaw-Curtis nodes on [0, 1] with their weights, for an even number of steps."""
    angles = np.pi * (np.arange(steps + 1) / steps)
    harmonics = np.arange(1, steps // 2 + 1)
    terms = np.where(harmonics == steps // 2, 1, 2) / (4 * harmonics**2 - 1)
    weights = (1 - np.cos(2 * np.outer(angles, harmonics)) @ terms) / steps
    weights[[0, -1]] /= 2
    return dict(zip(((1 - np.cos(angles)) / 2).round(12).tolist(), weights.tolist(), strict=True))
