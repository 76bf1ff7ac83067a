"""The problems and samples that carry each cell, row and column of a map."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from entrance_lens.analysis import groups
from entrance_lens.analysis.groups import OUTSIDE, Group
from entrance_lens.probes.layer_map import cells, credit
from entrance_lens.probes.layer_map.cells import LayerMap, slopes_for
from entrance_lens.runs.store import Run, derived

MOST_READ_AGAIN = 256
SHARE_READ_AGAIN = 1 / 6
"""Of the path's samples. Each costs three forward passes and a backward one."""
WHOLE = "all"
BRANCHES = ("attention", "mlp")
PROBLEMS_SHOWN = 6
SAMPLES_SHOWN = 2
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
def sampled_map(run: Run, outcome: str, branch: str) -> LayerMap:
    whole = cells.of_outcome(run, outcome)
    return whole if branch == WHOLE else _of_branch(cells.by_site(run, outcome)[0], whole, run, branch)


def exact_map(run: Run, table: str, branch: str) -> LayerMap:
    whole = cells.of_table(run, table, True)
    return whole if branch == WHOLE else _of_branch(cells.exact_cells(run, table)[0], whole, run, branch)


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


def _ranked(parts: pd.Series) -> list[tuple[str, float]]:
    """The problems whose part lies in the direction of the mean, each with that part, the largest first."""
    values = parts.to_numpy()
    agreeing = np.flatnonzero(values * parts.mean() > 0)
    order = agreeing[np.argsort(-np.abs(values[agreeing]), kind="stable")]
    return list(zip(parts.index.to_numpy()[order], values[order].tolist(), strict=True))


def exact_carriers(found: LayerMap) -> dict[Place, list[Carrier]]:
    return {
        place: [Carrier(problem, part, []) for problem, part in _ranked(parts)[:PROBLEMS_SHOWN]]
        for place, parts in places(found)
    }


@derived
def sampled_carriers(run: Run, outcome: str, branch: str) -> dict[Place, list[Carrier]]:
    """A problem is passed over if its part comes from pinning alone, with no samples to show for it."""
    slopes = slopes_for(run, outcome)
    rows_of = run.table(credit.TABLE).groupby("problem").indices
    carriers: dict[Place, list[Carrier]] = {}
    for (group, position), parts in places(sampled_map(run, outcome, branch)):
        scores = _scores_of(run, group, branch)
        scores = scores.sum(axis=1) if position is None else scores[:, slopes.positions.index(position)]
        of_samples = slopes.credits * scores
        found = carriers[group, position] = []
        for problem, part in _ranked(parts):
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
                size = min(1.0, abs(sampled_map(run, outcome, branch).values(*place).mean()) / largest)
                for rank, carrier in enumerate(carriers):
                    for within, (row, _) in enumerate(carrier.samples):
                        urgency[row] = max(urgency[row], size / (2 + rank) / (1 + within))
    return sorted(urgency, key=lambda row: (-urgency[row], row))


def samples_to_read_again(run: Run) -> pd.DataFrame:
    """The `credit.KEYS` of those that get both checkpoints' choices, and each token's score at each site."""
    path = run.table(credit.TABLE)
    count = min(MOST_READ_AGAIN, int(np.ceil(SHARE_READ_AGAIN * len(path))))
    return path.iloc[sorted(leading_samples(run)[:count])][credit.KEYS]
