"""From any cell of the map to the text behind it: the problems that carry it, their samples, and the tokens that recur.

A sample's part is known for each site and kind of position. A token's is known only summed over the sites, since the
run stores one score a token.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from entrance_lens.analysis import coverage, groups
from entrance_lens.analysis.groups import OUTSIDE, POSITION_NAMES, Group
from entrance_lens.analysis.naming import metric_name, outcome_name, role_name, words
from entrance_lens.analysis.unknown import both_ends
from entrance_lens.probes.layer_map import cells, credit, map_checks
from entrance_lens.probes.layer_map.cells import LayerMap
from entrance_lens.runs import migrations
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived
from entrance_lens.stats.intervals import Estimate, mean
from entrance_lens.tasks.roles import ROLES

CHOICES = "path_choices"
"""For the samples that carry most: the likeliest tokens of each checkpoint at each step."""
CHOICES_KEPT = 3
MOST_WITH_CHOICES = 256
SHARE_WITH_CHOICES = 1 / 6
"""Of the path's samples. Each costs two forward passes."""
WHOLE = "all"
BRANCHES = ("attention", "mlp")
PROBLEMS_SHOWN = 6
SAMPLES_SHOWN = 2
TOKENS_LISTED = 6
LEAST_PROBLEMS = 3
"""A token recurs if it has a part in so many."""
MOST_TOKENS = 200_000
"""In the page, over all samples."""
SHORTEST_EXCERPT = 200
CHOICES_A_SAMPLE = 64
"""In the page. Tokens that are all but certain do not count."""
BEFORE, AFTER = 16, 8
"""The tokens around one that an excerpt is made for."""
SWAP_CHARACTERS = 600_000
"""In the page, over all problems."""
ALL_BUT_CERTAIN = 0.99
POSITIONS = list(dict.fromkeys(map(groups.position_of, ROLES)))
_POSITION_OF_ROLE = np.array([POSITIONS.index(groups.position_of(role)) for role in ROLES])

Place = tuple[Group | None, str | None]
"""A cell. With None for its layers it is a column, and with None for its positions a row."""


class Carrier(NamedTuple):
    """A problem with a large part of a place."""

    problem: str
    part: float
    samples: list[tuple[int, float]]
    """The rows of the path's samples that have most of it, each with its own part."""


def places(found: LayerMap) -> Iterator[tuple[Place, pd.Series]]:
    """Each with every problem's part."""
    yield from found.cells.items()
    yield from (((group, None), values) for group, values in found.by_group.items())
    yield from (((None, position), values) for position, values in found.by_positions.items())


def _of_branch(values: pd.DataFrame, whole: LayerMap, run: Run, branch: str) -> LayerMap:
    in_branch = values.loc[:, values.columns.get_level_values("part") == branch]
    grouped = cells.in_groups(in_branch, run.manifest["study"].get("groups") or groups.EACH_BLOCK)
    return LayerMap({cell: parts for cell, parts in grouped.items() if cell[0] != OUTSIDE}, whole.gap)


@derived
def _sampled_map(run: Run, outcome: str, branch: str) -> LayerMap:
    whole = cells.of_outcome(run, outcome)
    return whole if branch == WHOLE else _of_branch(cells.by_site(run, outcome)[0], whole, run, branch)


def _exact_map(run: Run, table: str, branch: str) -> LayerMap:
    whole = cells.of_table(run, table, True)
    return whole if branch == WHOLE else _of_branch(cells.exact_cells(run, table)[0], whole, run, branch)


def _slopes(run: Run, outcome: str) -> credit.Slopes:
    return credit.outcome_slopes(run, cells.measure_of(run, outcome))


@derived
def _scores_of(run: Run, group: Group | None, branch: str) -> Float[np.ndarray, "sample position"]:
    scores = _all_scores(run)
    is_inside = [
        (group is None or groups.holds(group, None if block < 0 else block)) and branch in (WHOLE, part)
        for block, part in credit.sites(scores.shape[1])
    ]
    return scores[:, is_inside].sum(axis=1)


@derived
def _all_scores(run: Run) -> Float[np.ndarray, "sample site position"]:
    return credit.scores_of(run.table(credit.TABLE))


def _ranked(parts: pd.Series) -> pd.Series:
    """Those that lie in the direction of the mean, the largest first."""
    ranked = parts[parts * parts.mean() > 0]
    return ranked.iloc[np.argsort(-ranked.abs().to_numpy(), kind="stable")]


def _exact_carriers(found: LayerMap) -> dict[Place, list[Carrier]]:
    return {
        place: [Carrier(problem, part, []) for problem, part in _ranked(parts).head(PROBLEMS_SHOWN).items()]
        for place, parts in places(found)
    }


@derived
def sampled_carriers(run: Run, outcome: str, branch: str) -> dict[Place, list[Carrier]]:
    """A problem is passed over if its part comes from pinning alone, with no samples to show for it."""
    slopes = _slopes(run, outcome)
    rows_of = run.table(credit.TABLE).groupby("problem").indices
    carriers: dict[Place, list[Carrier]] = {}
    for (group, position), parts in places(_sampled_map(run, outcome, branch)):
        scores = _scores_of(run, group, branch)
        scores = scores.sum(axis=1) if position is None else scores[:, slopes.positions.index(position)]
        of_samples = slopes.credits * scores
        found = carriers[group, position] = []
        for problem, part in _ranked(parts).items():
            rows = rows_of[problem]
            along = of_samples[rows] * np.sign(part)
            if along.sum() > 0:
                leading = [rows[at] for at in np.argsort(-along, kind="stable")[:SAMPLES_SHOWN] if along[at] > 0]
                found.append(Carrier(problem, part, [(int(row), float(of_samples[row])) for row in leading]))
            if len(found) == PROBLEMS_SHOWN:
                break
    return carriers


def leading_samples(run: Run, branches: tuple[str, ...] = (WHOLE,)) -> list[int]:
    """Rows of the path's samples, in the order in which a reader who starts at the largest cells would meet them."""
    urgency = defaultdict[int, float](float)
    for outcome in cells.mapped(run):
        sizes = [abs(parts.mean()) for parts in cells.of_outcome(run, outcome).cells.values()]
        largest = np.nanmax([0.0, *sizes]) or 1.0
        for branch in branches:
            for place, carriers in sampled_carriers(run, outcome, branch).items():
                size = min(1.0, abs(_sampled_map(run, outcome, branch).values(*place).mean()) / largest)
                for rank, carrier in enumerate(carriers):
                    for within, (row, _) in enumerate(carrier.samples):
                        urgency[row] = max(urgency[row], size / (2 + rank) / (1 + within))
    return sorted(urgency, key=lambda row: (-urgency[row], row))


def samples_for_choices(run: Run) -> pd.DataFrame:
    """Their `credit.KEYS`."""
    path = run.table(credit.TABLE)
    count = min(MOST_WITH_CHOICES, int(np.ceil(SHARE_WITH_CHOICES * len(path))))
    return path.iloc[sorted(leading_samples(run)[:count])][credit.KEYS]


@derived
def path_with_tokens(run: Run) -> pd.DataFrame:
    """The path's samples in their order, each with its tokens."""
    samples = run.table(credit.TABLE)[[*credit.KEYS, "correct", "reason"]]
    return samples.merge(run.table(credit.TOKEN_TABLE), on=credit.KEYS, how="left")


def _by_token_and_problem(run: Run) -> pd.DataFrame:
    """Keyed by position, token and problem: the summed `score`, and the summed part of each outcome."""
    path = path_with_tokens(run)
    credits = {outcome: _slopes(run, outcome).credits for outcome in cells.mapped(run)}
    tables = []
    for problem, rows in path.groupby("problem").indices.items():
        samples = path.iloc[rows]
        lengths = samples["scores"].map(len).to_numpy()
        # The prompt's tokens have no stored ids, so their places stand in.
        ids = [
            np.r_[len(written) - length : 0, written] for written, length in zip(samples["ids"], lengths, strict=True)
        ]
        positions = _POSITION_OF_ROLE[np.concatenate(samples["roles"].tolist())]
        kinds = np.concatenate(ids).astype(np.int64) * len(POSITIONS) + positions
        _, firsts, kind_of = np.unique(kinds, return_index=True, return_inverse=True)

        text = "".join(samples["text"])
        edges = np.append(0, np.concatenate(samples["widths"].tolist()).cumsum(dtype=np.int64))
        tokens = [
            text[start:end] for start, end in zip(edges[firsts].tolist(), edges[firsts + 1].tolist(), strict=True)
        ]
        scores = np.concatenate(samples["scores"].tolist())
        sums = {
            outcome: np.bincount(kind_of, scores * np.repeat(weights[rows], lengths))
            for outcome, weights in credits.items()
        }
        keys = {"position": positions[firsts], "token": tokens, "problem": problem}
        tables.append(pd.DataFrame(keys | sums | {"score": np.bincount(kind_of, scores)}))
    return pd.concat(tables).groupby(["position", "token", "problem"], sort=False).sum()


@derived
def recurring_tokens(run: Run) -> pd.DataFrame:
    """For each `outcome` and `position`, the tokens with the largest part over all layers and problems.

    They are ranked by the size of the mean less its standard error, so that one problem's noise does not lead. `in_rl`
    says whether RL's weights clearly make the samples `less` or `more` likely there, and `agreeing` counts the problems
    whose part has the sign of the mean.
    """
    table = _by_token_and_problem(run)
    problems = pd.Index(sorted(run.table(credit.TABLE)["problem"].unique()), name="problem")
    kind_of = table.groupby(["position", "token"], sort=False).ngroup().to_numpy()
    kinds = table.index.droplevel("problem")[np.unique(kind_of, return_index=True)[1]].to_frame(index=False)
    rows = []
    for outcome in cells.mapped(run):
        parts = table[outcome].to_numpy()
        means = np.bincount(kind_of, parts) / len(problems)
        variances = (np.bincount(kind_of, parts**2) / len(problems) - means**2).clip(min=0)
        sureness = np.abs(means) - np.sqrt(variances / len(problems))
        recurs = np.bincount(kind_of, parts != 0) >= min(LEAST_PROBLEMS, len(problems))
        ranked = kinds.assign(sureness=sureness)[recurs].sort_values("sureness", ascending=False, kind="stable")
        for kind in ranked.groupby("position").head(TOKENS_LISTED).itertuples():
            of_kind = table[kind_of == kind.Index].droplevel(["position", "token"])
            by_problem = of_kind[outcome].reindex(problems, fill_value=0.0)
            slope = mean(of_kind["score"].reindex(problems, fill_value=0.0))
            in_rl = "" if not slope.excludes_zero else "less" if slope.estimate > 0 else "more"
            rows.append(
                {"outcome": outcome, "position": POSITIONS[kind.position], "token": kind.token}
                | vars(mean(by_problem))
                | {"agreeing": int((by_problem * by_problem.mean() > 0).sum()), "in_rl": in_rl}
            )
    columns = ["outcome", "position", "token", "estimate", "low", "high", "n", "agreeing", "in_rl"]
    return pd.DataFrame(rows, columns=columns)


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


def pieces(sample: Any) -> list[str]:
    """The text of each token of a row of the path's tokens."""
    ends = np.cumsum(sample.widths).tolist()
    return [sample.text[start:end] for start, end in zip([0, *ends], ends, strict=False)]


@derived
def _stored_choices(run: Run) -> dict[tuple[Any, ...], Any]:
    rows = run.table(CHOICES).itertuples() if CHOICES in run.tables else ()
    return {(row.problem, row.t, row.sample, row.kind): row for row in rows}


def choices_at(run: Run, sample: Any, steps: list[int]) -> list[list[Any] | None] | None:
    """For each step and then each checkpoint: the written token's chance, and its likeliest tokens with theirs.

    A step has None in the prompt, and nothing where both are all but certain. All is None if they are not stored.
    """
    stored = [_stored_choices(run).get((sample.problem, sample.t, sample.sample, label)) for label in (BASE, RL)]
    if any(row is None for row in stored):
        return None

    def of_checkpoint(row: Any, step: int) -> list[Any]:
        kept = slice(step * CHOICES_KEPT, (step + 1) * CHOICES_KEPT)
        likeliest = zip(row.tokens[kept], row.chances[kept].tolist(), strict=True)
        return [round(float(row.written[step]), 2), [[token, round(p, 2)] for token, p in likeliest if p >= 0.005]]

    def of_step(step: int) -> list[Any]:
        is_certain = all(row.written[step] >= ALL_BUT_CERTAIN for row in stored if row)
        return [] if is_certain else [of_checkpoint(row, step) for row in stored]

    return [of_step(step) if step >= 0 else None for step in steps]


def _at_the_largest(choices: list[list[Any] | None] | None, scores: np.ndarray) -> list[list[Any] | None] | None:
    """With None for the others."""
    if choices is None:
        return None
    uncertain = [index for index in np.argsort(-np.abs(scores), kind="stable").tolist() if choices[index]]
    left_out = set(uncertain[CHOICES_A_SAMPLE:])
    return [None if index in left_out else at_step for index, at_step in enumerate(choices)]


def verdict_of(sample: Any) -> str:
    return "correct" if sample.correct else words(sample.reason)


def _held_samples(run: Run) -> dict[int, dict[str, Any]]:
    """By their rows. `skipped` counts the tokens that are left out before each one."""
    rows = leading_samples(run, (WHOLE, *BRANCHES))[: MOST_TOKENS // SHORTEST_EXCERPT]
    path = path_with_tokens(run).iloc[rows]
    prompts = run.table("problems").set_index("problem")["prompt"]
    credits = {outcome: _slopes(run, outcome).credits for outcome in cells.mapped(run)}
    held: dict[int, dict[str, Any]] = {}
    room = MOST_TOKENS
    for row, sample in zip(rows, path.itertuples(), strict=True):
        tokens = pieces(sample)
        in_prompt = len(tokens) - len(sample.ids)
        positions = _POSITION_OF_ROLE[sample.roles]
        kept = np.flatnonzero(excerpt(sample.scores, positions, room // (len(rows) - len(held))))
        room -= len(kept)
        start, is_there, _ = prompts[sample.problem].rpartition("".join(tokens[:in_prompt]) or "\0")
        held[row] = {
            "problem": sample.problem,
            "t": sample.t,
            "sample": sample.sample,
            "verdict": verdict_of(sample),
            "credits": {outcome: _rounded(weights[row]) for outcome, weights in credits.items()},
            "start": start if is_there else "",
            "firstStep": -in_prompt,
            "skipped": (np.diff(kept, prepend=-1) - 1).tolist(),
            "tokens": [tokens[index] for index in kept],
            "positions": positions[kept].tolist(),
            "scores": sample.scores[kept].astype(float).round(2).tolist(),
            "choices": _at_the_largest(choices_at(run, sample, (kept - in_prompt).tolist()), sample.scores[kept]),
        }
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
                {"verdict": verdict_of(sample), "text": both_ends(sample["completion"], limit)}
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


def _sampled_entry(run: Run, outcome: str) -> dict[str, Any]:
    found = cells.of_outcome(run, outcome)
    tokens = recurring_tokens(run).query("outcome == @outcome") if credit.TOKEN_TABLE in run.tables else pd.DataFrame()
    why = "it may be chance, or rest on samples that are cut off"
    doubt = "" if found.is_established else f"This gap is not established: {why}. Its cells divide it as it stands."
    return _layout(run, found, POSITION_NAMES.__getitem__) | {
        "key": outcome,
        "name": outcome_name(run, outcome),
        "figure": f"map_{outcome}",
        "doubt": doubt if found.adds_up else "The slopes do not add up to this gap, so the map cannot be trusted.",
        "grids": {
            branch: _grid(_sampled_map(run, outcome, branch), sampled_carriers(run, outcome, branch))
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
    by_branch = {branch: _exact_map(run, table, branch) for branch in (WHOLE, *BRANCHES)}
    return _layout(run, by_branch[WHOLE], partial(role_name, run)) | {
        "key": table,
        "name": metric_name(run, table),
        "figure": table,
        "doubt": run.retired.get(table, ""),
        "grids": {branch: _grid(found, _exact_carriers(found)) for branch, found in by_branch.items()},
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
        "samples": _held_samples(run) if credit.TOKEN_TABLE in run.tables else {},
        "swap": _swap(run),
    }
