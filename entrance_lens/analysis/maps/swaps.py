"""Real swaps judge the map. A run of blocks is chosen on the selection problems, and swapped on the others.

RL with the base's run of blocks *is* the base with RL's other layers. So two edited models give both directions, for
the run and for all else.
"""

import math
from dataclasses import dataclass

import pandas as pd

from entrance_lens.analysis.maps import layer_map, outcomes
from entrance_lens.analysis.maps.groups import EACH_BLOCK, OUTSIDE, Group
from entrance_lens.analysis.measures import arms, coverage
from entrance_lens.analysis.statistics.contrasts import tested
from entrance_lens.analysis.statistics.intervals import mean
from entrance_lens.runs.store import BASE, RL, Run

TABLE = "swaps"
LEADING, OTHERS = "leading", "others"
"""The `kind` of a row: which layers RL took from the base. The unedited checkpoints have their labels."""
ENOUGH = 0.9
"""The run is the shortest with this share of what the best third of the blocks has."""


def leading_blocks(run: Run, outcome: str) -> Group:
    found = layer_map.of_outcome(run, outcome, EACH_BLOCK)
    by_block = pd.DataFrame({group[0]: values for group, values in found.by_group.items() if group != OUTSIDE})
    parts = arms.split(run, by_block)[0].mean() * math.copysign(1, found.gap.mean())
    sums = {width: parts.rolling(width).sum() for width in range(1, math.ceil(len(parts) / 3) + 1)}
    most = max(by_last_block.max() for by_last_block in sums.values())
    width = next(width for width, by_last_block in sums.items() if by_last_block.max() >= min(most, ENOUGH * most))
    last = int(sums[width].idxmax())
    return tuple(range(last - width + 1, last + 1))


@dataclass(frozen=True)
class Swapped:
    """One outcome on the judging problems. Each effect is the model with the base's layers minus that without."""

    blocks: Group
    gap: pd.Series
    in_rl: pd.Series
    """What the base's blocks give back to RL."""
    in_base: pd.Series
    """What RL's blocks take from the base."""
    by_the_map: pd.Series

    @property
    def both_ways(self) -> pd.Series:
        return (self.in_rl + self.in_base) / 2

    @property
    def agreement(self) -> str:
        """`agree` takes a clear effect of the swaps in the gap's direction, and no clear difference from the map."""
        if mean(self.both_ways - self.by_the_map).excludes_zero:
            return "disagree"
        effect = tested(self.both_ways * math.copysign(1, self.gap.mean()))
        return "agree" if effect.is_clear and effect.above else "unclear"


def judged_outcomes(run: Run) -> list[str]:
    mapped = layer_map.mapped(run) if TABLE in run.tables else []
    return [outcome for outcome in mapped if outcome in outcomes.of_solving(run)]


def swapped(run: Run, outcome: str) -> Swapped:
    table, measure = coverage.in_its_units(run, run.table(TABLE)), outcomes.of_solving(run)[outcome]
    levels = table.pivot(index="problem", columns="kind", values=measure).dropna()
    blocks = tuple(map(int, table["blocks"].iloc[0]))
    by_group = layer_map.of_outcome(run, outcome, EACH_BLOCK).by_group
    by_the_map = pd.concat([by_group[block,] for block in blocks], axis=1).sum(axis=1).reindex(levels.index)
    return Swapped(
        blocks, coverage.gap(levels), levels[LEADING] - levels[RL], levels[BASE] - levels[OTHERS], by_the_map
    )
