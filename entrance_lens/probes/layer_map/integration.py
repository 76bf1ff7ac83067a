"""Integrating the slopes along the path from RL's weights to the base's: exactly in a finite format, or from samples.

A cell is the integral of an outcome's slope for one site at one role, so the cells sum to the gap. The exact integral
uses Clenshaw-Curtis nodes, which keep every earlier node when the steps double.

That the cells add up checks the integration only. Where sites interact, a cell differs from what swapping it
alone would do, and `swap_cells` measures that.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from entrance_lens.analysis import coverage, groups
from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.distribution import softened
from entrance_lens.engine.slopes import PointOnPath, Slopes, Written
from entrance_lens.hooks import ROLES, Role, Sampling, Site, sample, score
from entrance_lens.measuring import metrics
from entrance_lens.measuring.cases import Case, Tables, solution_table, stack
from entrance_lens.measuring.completions import draw_samples, judge_samples
from entrance_lens.measuring.metrics import Metric
from entrance_lens.models.checkpoint import Checkpoint, dtype_name
from entrance_lens.models.parts import neuron_count
from entrance_lens.probes.layer_map import credit
from entrance_lens.probes.layer_map.cells import CELL_KEYS, sampled_cells
from entrance_lens.probes.layer_map.map_checks import TOO_SMALL, allowed_error
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run
from entrance_lens.tasks.task import DEFAULT_UNIT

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
        cells, steps = _integrate(base, rl, cases, metric, sampling, known, soft_ends[index])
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
    ends: Float[np.ndarray, "2 case"],
) -> tuple[Float[np.ndarray, "case site role"], np.ndarray]:
    """The cells, and each case's steps. `slopes` has each case's by t, at the first steps. More are added to it."""
    gap = ends[0] - ends[1]
    dtype = dtype_name(rl.network.dtype)
    allowed = allowed_error(ends, dtype) if np.abs(gap).mean() >= TOO_SMALL else np.inf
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


def path_samples(
    base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], t: float, count: int, sampling: Sampling, seed: int
) -> Tables:
    """`count` judged samples of each problem from the weights RL + t (base - RL), under a soft top-p and top-k.

    Each has a column of scores for each kind of position, with one score for each site in the model's order, and one
    for the heads, block by block. Their random numbers are their own, so that the two checkpoints' samples can serve
    as a baseline.
    """
    point = PointOnPath(rl, base, t)
    soft = softened(sampling)
    prompts = [replace(case.prompt, key=f"{case.key} at {t:.6f}") for case in cases]
    drawn = sample(rl, prompts, count, soft, seed=seed, edits=point.edits(len(prompts)))
    written = [
        Written(prompt, one.ids, one.logprobs) for prompt, group in zip(prompts, drawn, strict=True) for one in group
    ]
    found = point.slopes_of_samples(written, soft)
    by_role = np.stack([one.by_role for one in found])
    scores = {}
    for position in dict.fromkeys(map(groups.position_of, ROLES)):
        is_here = [groups.position_of(role) == position for role in ROLES]
        scores[credit.SCORES + position] = list(by_role[:, :, is_here].sum(-1).astype(np.float32))
    scores[credit.HEAD_SCORES] = [one.by_head.ravel().astype(np.float32) for one in found]
    samples = [one for group in drawn for one in group]
    table = judge_samples(cases, drawn).assign(t=t)
    by_token = pd.DataFrame(map(_by_token, written, samples, found))
    return {credit.TABLE: table.assign(**scores), credit.TOKEN_TABLE: table[credit.KEYS].join(by_token)}


def _by_token(written: Written, drawn: Sample, found: Slopes) -> dict[str, object]:
    """A position is named by the token that it predicts, so the prompt's first token has none."""
    prompt = written.prompt
    predicted = (*prompt.ids[1:], *written.ids)
    pieces = list(map(prompt.codec.piece, predicted))
    return {
        "ids": written.ids,
        "text": "".join(pieces),
        "widths": np.array(list(map(len, pieces)), np.int16),
        "roles": np.append([ROLES.index(Role.PROMPT)] * (len(prompt.ids) - 1), drawn.roles).astype(np.int8),
        "scores": np.pad(found.by_token, (0, len(predicted) - len(found.by_token))).astype(np.float32),
    }


def sampled_maps(
    base: Checkpoint,
    rl: Checkpoint,
    cases: Sequence[Case],
    measures: Sequence[str],
    count: int,
    sampling: Sampling,
    seed: int,
    stored: Run | None = None,
) -> list[Tables]:
    """For each measure, the tables that `attribute` gives in a finite format. A `role` is a kind of position.

    A `stored` run has the two checkpoints' samples already, and the problems in the order that spreads the points.
    """
    by_key = {case.key: case for case in cases}
    run = stored or with_samples(base, rl, cases, count, sampling, seed)
    in_order = run.table("problems")["problem"]
    path = []
    for t, problems in credit.points(credit.FIRST_OFFSETS):
        if here := [by_key[key] for key in in_order[problems] if key in by_key]:
            path.append(path_samples(base, rl, here, t, count, sampling, seed)[credit.TABLE])
    samples = run.table("samples")
    run = run.with_tables(
        {"samples": samples[samples["problem"].isin(by_key)], credit.TABLE: pd.concat(path, ignore_index=True)}
    )
    return [_sampled_tables(run, measure) for measure in measures]


def with_samples(
    base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], count: int, sampling: Sampling, seed: int
) -> Run:
    samples = [
        draw_samples(model, cases, count, sampling, seed)["samples"].assign(checkpoint=label)
        for label, model in ((BASE, base), (RL, rl))
    ]
    tables = {"samples": pd.concat(samples, ignore_index=True), "solutions": solution_table(cases)}
    tables["problems"] = pd.DataFrame({"problem": [case.key for case in cases]})
    unit = DEFAULT_UNIT if len(tables["solutions"]) else "entropy"
    return Run(Path(), {"study": {"samples": count, "unit": unit}, "tables": []}, tables)


def _sampled_tables(run: Run, measure: str) -> Tables:
    values, _, _ = sampled_cells(run, measure)
    cells = values.stack(list(CELL_KEYS)).rename("value").reset_index().rename(columns={"position": "role"})
    ends = coverage.sampled_outcome(run, measure)[[BASE, RL]].assign(attributed=values.sum(axis=1))
    return {"attribution": cells, "attribution_gap": ends.rename_axis(columns=None).reset_index()}


def neuron_slopes(
    base: Checkpoint,
    rl: Checkpoint,
    cases: Sequence[Case],
    run: Run,
    measure: str,
    blocks: Sequence[int],
    sampling: Sampling,
) -> Float[np.ndarray, "case block neuron"]:
    """The stored samples of the path are scored again, since a score for every neuron of each would take gigabytes."""
    place = {case.key: index for index, case in enumerate(cases)}
    path = credit.credited_tokens(run, measure)
    widest = max(neuron_count(rl.network.units[Site("mlp", block)]) for block in blocks)
    parts = np.zeros((len(cases), len(blocks), widest))
    for t, rows in path[path["problem"].isin(place) & (path["credit"] != 0)].groupby("t"):
        places = rows["problem"].map(place)
        written = [Written(cases[i].prompt, tuple(map(int, ids))) for i, ids in zip(places, rows["ids"], strict=True)]
        found = PointOnPath(rl, base, t, blocks).slopes_of_samples(written, softened(sampling))
        np.add.at(parts, places, [credit * one.by_neuron for credit, one in zip(rows["credit"], found, strict=True)])
    return parts


def maps_of(
    base: Checkpoint,
    rl: Checkpoint,
    cases: Sequence[Case],
    measures: Sequence[str],
    samples: int,
    sampling: Sampling,
    seed: int,
    stored: Run | None = None,
) -> list[Tables]:
    """For each measure, `attribution` and `attribution_gap`, outside a study's steps. `stored` may have the samples."""
    if cases[0].task.format.finite:
        return attribute_each(base, rl, cases, [metrics.of_outcome(name, samples) for name in measures], sampling)
    return sampled_maps(base, rl, cases, measures, samples, sampling, seed, stored)
