"""Samples along the path from RL's weights to the base's, each with the slopes of its log-probability."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from entrance_lens.analysis import coverage, groups
from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.distribution import softened
from entrance_lens.engine.slopes import PointOnPath, Slopes, Written
from entrance_lens.hooks import ROLES, Role, Sampling, Site, sample
from entrance_lens.measuring.cases import Case, Tables, solution_table
from entrance_lens.measuring.completions import draw_samples, judge_samples
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.parts import neuron_count
from entrance_lens.probes.layer_map import credit
from entrance_lens.probes.layer_map.cells import CELL_KEYS, sampled_cells
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run
from entrance_lens.tasks.task import DEFAULT_UNIT


def path_samples(
    base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], t: float, count: int, sampling: Sampling, seed: int
) -> Tables:
    """`count` judged samples of each problem from the weights RL + t (base - RL), under a soft top-p and top-k.

    Each has a column of scores for each kind of position, with one score for each site in the model's order, and one
    for the heads, block by block. Their random numbers are their own, so that the two checkpoints' samples can serve
    as a baseline.
    """
    point, soft = PointOnPath(rl, base, t), softened(sampling)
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
    table, by_token = judge_samples(cases, drawn).assign(t=t), pd.DataFrame(map(_by_token, written, samples, found))
    return {credit.TABLE: table.assign(**scores), credit.TOKEN_TABLE: table[["problem", "t", "sample"]].join(by_token)}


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
    in_order, path = run.table("problems")["problem"], []
    for t, problems in credit.points(credit.FIRST_OFFSETS):
        if here := [by_key[key] for key in in_order[problems] if key in by_key]:
            path.append(path_samples(base, rl, here, t, count, sampling, seed)[credit.TABLE])
    samples = run.table("samples")
    run = run.with_tables(
        {"samples": samples[samples["problem"].isin(by_key)], credit.TABLE: pd.concat(path, ignore_index=True)}
    )
    return [_as_tables(run, measure) for measure in measures]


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


def _as_tables(run: Run, measure: str) -> Tables:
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
