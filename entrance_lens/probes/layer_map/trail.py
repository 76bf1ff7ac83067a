"""What the page needs to lead from any cell of a map to the text behind it, cut to a size that a browser takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from entrance_lens.analysis import coverage, groups, judgement
from entrance_lens.analysis.groups import OUTSIDE, POSITION_NAMES, Group
from entrance_lens.analysis.naming import metric_name, outcome_name, role_name
from entrance_lens.analysis.unknown import both_ends
from entrance_lens.probes.layer_map import cells, credit, map_checks, token_parts
from entrance_lens.probes.layer_map.carriers import (
    BRANCHES,
    WHOLE,
    Carrier,
    Place,
    exact_carriers,
    exact_map,
    leading_samples,
    places,
    sampled_carriers,
    sampled_map,
)
from entrance_lens.probes.layer_map.cells import LayerMap
from entrance_lens.probes.layer_map.token_parts import POSITION_OF_ROLE, POSITIONS
from entrance_lens.runs import migrations
from entrance_lens.runs.manifest import RL
from entrance_lens.runs.store import Run
from entrance_lens.stats.intervals import Estimate

MOST_TOKENS = 200_000
"""In the page, over all samples."""
SHORTEST_EXCERPT = 200
MOST_SITE_SCORES = 500_000
"""In the page. The leading samples get them first. Zeros do not count, since they take next to no room."""
CHOICES_A_SAMPLE = 64
"""In the page. Tokens that are all but certain do not count."""
BEFORE, AFTER = 16, 8
"""The tokens around one that an excerpt is made for."""
SWAP_CHARACTERS = 600_000
"""In the page, over all problems."""


def excerpt(scores: np.ndarray, positions: np.ndarray, limit: int) -> Bool[np.ndarray, " token"]:
    """Which tokens of a long sample to show: its end, and the text around each position's largest scores in turn.

    >>> np.flatnonzero(excerpt(np.eye(100)[30], np.zeros(100, int), 50))[[0, 24, 25, -1]].tolist()
    [14, 38, 84, 99]
    """
    is_kept = np.full(len(scores), len(scores) <= limit)
    if is_kept.all():
        return is_kept
    is_kept[-BEFORE:] = True
    by_size = np.argsort(-np.abs(scores), kind="stable")
    ranks = np.empty(len(scores), int)
    for position in np.unique(positions):
        is_here = positions[by_size] == position
        ranks[is_here] = np.arange(is_here.sum())
    for token in by_size[np.argsort(ranks, kind="stable")]:
        if is_kept.sum() + BEFORE + AFTER >= limit:
            break
        is_kept[max(0, token - BEFORE) : token + AFTER + 1] = True
    return is_kept


def _at_the_largest(choices: list[list[Any] | None] | None, scores: np.ndarray) -> list[list[Any] | None] | None:
    """With None for the others."""
    if choices is None:
        return None
    uncertain = [index for index in np.argsort(-np.abs(scores), kind="stable").tolist() if choices[index]]
    left_out = set(uncertain[CHOICES_A_SAMPLE:])
    return [None if index in left_out else at_step for index, at_step in enumerate(choices)]


def _held_samples(run: Run) -> dict[int, dict[str, Any]]:
    """By their rows. `skipped` counts the tokens that are left out before each one."""
    rows = leading_samples(run, (WHOLE, *BRANCHES))[: MOST_TOKENS // SHORTEST_EXCERPT]
    path = token_parts.path_with_tokens(run).iloc[rows]
    prompts = run.table("problems").set_index("problem")["prompt"]
    credits = {outcome: cells.slopes_for(run, outcome).credits for outcome in cells.mapped(run)}
    held: dict[int, dict[str, Any]] = {}
    room = MOST_TOKENS
    room_for_sites = MOST_SITE_SCORES
    for row, sample in zip(rows, path.itertuples(), strict=True):
        tokens = token_parts.pieces(sample)
        in_prompt = len(tokens) - len(sample.ids)
        positions = POSITION_OF_ROLE[sample.roles]
        kept = np.flatnonzero(excerpt(sample.scores, positions, room // (len(rows) - len(held))))
        room -= len(kept)
        start, is_there, _ = prompts[sample.problem].rpartition("".join(tokens[:in_prompt]) or "\0")
        held[row] = {
            "problem": sample.problem,
            "t": sample.t,
            "sample": sample.sample,
            "verdict": token_parts.verdict_of(sample),
            "credits": {outcome: _rounded(weights[row]) for outcome, weights in credits.items()},
            "start": start if is_there else "",
            "firstStep": -in_prompt,
            "skipped": (np.diff(kept, prepend=-1) - 1).tolist(),
            "tokens": [tokens[index] for index in kept],
            "positions": positions[kept].tolist(),
            "scores": sample.scores[kept].astype(float).round(2).tolist(),
            "choices": _at_the_largest(
                token_parts.choices_at(run, sample, (kept - in_prompt).tolist()), sample.scores[kept]
            ),
        }
        if by_site := token_parts.site_scores(run, sample):
            scale, scores = by_site
            room_for_sites -= int(np.count_nonzero(scores[kept]))
            if room_for_sites >= 0:
                held[row]["bySite"] = {"scale": _rounded(scale), "scores": scores[kept].T.tolist()}
    return held


def _swap(run: Run) -> dict[str, Any] | None:
    """For each problem, a sample of RL and the one that the same random numbers give with the base's blocks."""
    if map_checks.SWAP_SAMPLES not in run.tables:
        return None
    unit = run.manifest["study"]["unit"] if coverage.enumerated(run) else "correct"
    before = run.table("samples").query("checkpoint == @RL")
    after = run.table(map_checks.SWAP_SAMPLES).query("kind == @map_checks.LEADING")
    limit = SWAP_CHARACTERS // (2 * after["problem"].nunique())
    rows_before = before.groupby("problem").indices
    pairs = {}
    for problem, swapped in after.groupby("problem"):
        plain = before.iloc[rows_before[problem]].set_index("sample").loc[swapped["sample"]].reset_index()
        is_new = (swapped["correct"] & ~swapped[unit].isin(plain.loc[plain["correct"], unit])).to_numpy(bool)
        has_turned = swapped["correct"].to_numpy() != plain["correct"].to_numpy()
        differs = swapped["completion"].to_numpy() != plain["completion"].to_numpy()
        shown = int(np.argmax(4 * is_new + 2 * has_turned + differs))
        pairs[problem] = {
            "correct": [int(table["correct"].sum()) for table in (plain, swapped)],
            "changed": int(differs.sum()),
            "isNew": bool(is_new[shown]),
            "samples": [
                {"verdict": token_parts.verdict_of(sample), "text": both_ends(sample["completion"], limit)}
                for sample in (plain.iloc[shown], swapped.iloc[shown])
            ],
        }
    blocks = tuple(map(int, run.table(map_checks.SWAPS)["blocks"].iloc[0]))
    is_paired = RL not in (run.manifest["study"].get("samples_from") or ())
    return {"blocks": groups.group_name(blocks), "isPaired": is_paired, "problems": pairs}


def _rounded(value: float) -> float | None:
    return float(f"{value:.3g}") if np.isfinite(value) else None


def _interval(found: Estimate) -> list[float | None]:
    """With the digits of a figure's CSV."""
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in vars(found).values()]


def _layers_key(group: Group | None) -> str:
    return WHOLE if group is None else "outside" if group == OUTSIDE else "-".join(map(str, group))


def _grid(found: LayerMap, carriers: dict[Place, list[Carrier]]) -> dict[str, Any]:
    """By the keys of its layers and positions, with a space between."""
    return {
        f"{_layers_key(group)} {position or WHOLE}": {
            "interval": _interval(found.part(group, position)),
            "agreeing": int((parts * parts.mean() > 0).sum()),
            "carriers": [
                [problem, _rounded(part), [[row, _rounded(of_sample)] for row, of_sample in samples]]
                for problem, part, samples in carriers[group, position]
            ],
        }
        for (group, position), parts in places(found)
    }


def _layout(run: Run, found: LayerMap, column_name: Callable[[str], str]) -> dict[str, Any]:
    """The rows from the top of the model down, and the columns."""
    return {
        "total": _interval(found.total),
        "rows": [{"key": _layers_key(group), "name": groups.group_name(group)} for group in reversed(found.by_group)],
        "columns": [
            {
                "key": position,
                "name": column_name(position),
                "meaning": groups.POSITION_MEANINGS[position],
                "isEntrance": groups.position_of(position) == groups.ENTRANCE,
            }
            for position in found.by_positions
        ],
    }


def _doubt(run: Run, outcome: str, found: LayerMap) -> str:
    """Why this map should not be taken at its word, if there is a reason."""
    if not found.adds_up:
        return "The slopes do not add up to this gap, so the map cannot be trusted."
    if found.is_established:
        return ""
    why = None
    if measure := coverage.solving_outcomes(run).get(outcome):
        judged = judgement.loss(run, measure) if outcome == coverage.COVERAGE else judgement.change(run, measure)
        why = judged.doubt
    why = why or "It may be chance, or rest on too few solved problems."
    return f"This gap is not established. {why} The cells divide it as it stands."


def _sampled_entry(run: Run, outcome: str) -> dict[str, Any]:
    found = cells.of_outcome(run, outcome)
    tokens = (
        token_parts.recurring_tokens(run).query("outcome == @outcome")
        if credit.TOKEN_TABLE in run.tables
        else pd.DataFrame()
    )
    return _layout(run, found, POSITION_NAMES.__getitem__) | {
        "key": outcome,
        "name": outcome_name(run, outcome),
        "figure": f"map_{outcome}",
        "doubt": _doubt(run, outcome, found),
        "grids": {
            branch: _grid(sampled_map(run, outcome, branch), sampled_carriers(run, outcome, branch))
            for branch in (WHOLE, *BRANCHES)
        },
        "tokens": [
            {
                "position": row.position,
                "token": row.token,
                "interval": _interval(Estimate(row.estimate, row.low, row.high, row.n)),
                "agreeing": row.agreeing,
                "inRl": row.in_rl,
            }
            for row in tokens.itertuples()
        ],
    }


def _exact_entry(run: Run, table: str) -> dict[str, Any]:
    by_branch = {branch: exact_map(run, table, branch) for branch in (WHOLE, *BRANCHES)}
    return _layout(run, by_branch[WHOLE], partial(role_name, run)) | {
        "key": table,
        "name": metric_name(run, table),
        "figure": table,
        "doubt": run.retired.get(table, ""),
        "grids": {branch: _grid(found, exact_carriers(found)) for branch, found in by_branch.items()},
        "tokens": None,
    }


def for_the_page(run: Run) -> dict[str, Any] | None:
    """None if there is no map, or only a stored chain, which has no values by site."""
    if migrations.CHAIN in run.tables:
        return None
    maps = [_sampled_entry(run, outcome) for outcome in cells.mapped(run) if credit.TABLE in run.tables]
    maps += [_exact_entry(run, table) for table in (cells.MAP, cells.ACCURACY_MAP) if table in run.tables]
    if not maps:
        return None
    return {
        "maps": maps,
        "positions": POSITIONS,
        "sites": credit.sites(2 * run.manifest["model"]["blocks"] + 3),
        "samples": _held_samples(run) if credit.TOKEN_TABLE in run.tables else {},
        "swap": _swap(run),
    }
