"""What judges the map: whether its cells add up, exact swaps and Shapley values, and real swaps of blocks."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from entrance_lens.analysis import arms, coverage
from entrance_lens.analysis.groups import EACH_BLOCK, OUTSIDE, Group, layers_of
from entrance_lens.probes.layer_map import cells
from entrance_lens.probes.layer_map.cells import MAP, NEGLIGIBLE
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived
from entrance_lens.stats.contrasts import tested
from entrance_lens.stats.intervals import Estimate, mean, means_by

TOP_CELLS = 8
TOO_SMALL = 1e-3
"""Problems whose mean absolute gap is below this have nothing to attribute."""
ROUNDING = {"bfloat16": 2**-7, "float16": 2**-10}
"""The step between neighbouring numbers, as a share of their size."""
SWAPS = "swaps"
SWAP_SAMPLES = "swap_samples"
"""In free text, what the two edited models wrote, on the random numbers of the checkpoints' own samples."""
LEADING, OTHERS = "leading", "others"
"""The `kind` of a row: which layers RL took from the base. The unedited checkpoints have their labels."""
ENOUGH = 0.9
"""Of the part of the gap that the best span of blocks has."""


def allowed_error(ends: np.ndarray, dtype: str | None) -> float:
    """How far a problem's cells may miss its gap, on average. `ends` has the base's values, and then RL's.

    In half precision the two ends are themselves off by rounding, and no finer integral would come nearer.
    """
    by_rounding = ROUNDING.get(dtype or "", 0) * np.abs(ends).mean()
    return max(0.02 * np.abs(ends[0] - ends[1]).mean(), by_rounding, NEGLIGIBLE)


@derived
def table_cells(run: Run, name: str = MAP) -> pd.DataFrame:
    """Keyed by problem, layer and role."""
    table = run.table(name).assign(layer=layers_of)
    return table.groupby(["problem", "layer", "role"], sort=False, as_index=False)["value"].sum()


@derived
def by_problem(run: Run, margin: str, name: str = MAP) -> pd.DataFrame:
    """[problem, layer] or [problem, role], in the model's or the trace's order."""
    return table_cells(run, name).pivot_table("value", "problem", margin, "sum", sort=False)


@derived
def cell_means(run: Run, name: str = MAP) -> pd.DataFrame:
    return means_by(table_cells(run, name), ["layer", "role"], "value", lambda values: part(run, values, name))


def part(run: Run, values: ArrayLike, name: str = MAP) -> Estimate:
    """The mean over problems of a cell, or of a sum of cells.

    If it is zero in every problem, its interval still allows for unseen problems in which it has a typical cell's size.
    """
    return mean(values, _typical(run, name))


@derived
def _typical(run: Run, name: str) -> float:
    return float((table_cells(run, name)["value"] ** 2).mean() ** 0.5) or 1.0


def top_cells(run: Run) -> pd.DataFrame:
    """The cells of the largest size, largest first."""
    table = cell_means(run).query("estimate != 0")
    return table.sort_values("estimate", key=abs, ascending=False, kind="stable").head(TOP_CELLS)


def swap_check(run: Run) -> pd.DataFrame:
    """For each swapped cell: the exact swap's estimate, and the map's in columns that end in `_map`."""
    exact = means_by(run.table("cell_swaps"), ["layer", "role"], "effect")
    return exact.merge(cell_means(run), on=["layer", "role"], suffixes=("", "_map"))


@dataclass(frozen=True)
class Completeness:
    gap: Estimate
    """Base minus RL, measured on the two plain models."""
    relative_error: float
    """The mean absolute error per problem, over the mean absolute gap."""
    converged: bool
    most_steps: int
    too_small: bool


def completeness(run: Run, name: str = MAP) -> Completeness:
    table = run.table(f"{name}_gap").sort_values("problem")  # As elsewhere, so that one gap has one interval.
    gap = table["base"] - table["rl"]
    error = (table["attributed"] - gap).abs().mean()
    size = gap.abs().mean()
    return Completeness(
        mean(gap),
        float(error / size) if size else 0.0,
        bool(error <= allowed_error(table[["base", "rl"]].to_numpy().T, run.manifest["study"].get("dtype"))),
        int(table["steps"].max()),
        bool(size < TOO_SMALL),
    )


def shapley_check(run: Run) -> pd.DataFrame:
    """For each group: its Shapley value, the map's sum over it (`_map`), and whether they disagree.

    They disagree if the interval of their difference excludes zero and the difference is over 5% of the gap.
    """
    table = run.table("attribution")
    gap = completeness(run).gap.estimate
    rows = []
    for (first, last), of_group in run.table("shapley").groupby(["first", "last"], sort=False):
        exact = of_group.set_index("problem")["value"]
        summed = table[table["block"].between(first, last)].groupby("problem")["value"].sum()
        difference = mean(exact - summed)
        blocks = f"blocks {first}–{last}" if last > first else f"block {first}"
        rows.append(
            {"group": "outside the blocks" if first < 0 else blocks}
            | vars(mean(exact))
            | {f"{key}_map": value for key, value in vars(mean(summed)).items()}
            | {"disagree": difference.excludes_zero and abs(difference.estimate) > max(0.05 * abs(gap), NEGLIGIBLE)}
        )
    return pd.DataFrame(rows)


def rescaled_unembedding(run: Run) -> float | None:
    """The factor, if the unembedding carries most of the gap and nine tenths of its change is a plain rescaling."""
    layers = by_problem(run, "layer").mean()
    tensor = run.table("weights").query("part == 'unembedding'").iloc[0]
    dominant = completeness(run).gap.low > 0 and layers["unembedding"] > layers.sum() / 2
    return float(tensor["scale"]) if dominant and tensor["rescaling_share"] > 0.9 and tensor["scale"] > 1 else None


def leading_blocks(run: Run, outcome: str) -> Group:
    """The shortest span of blocks whose part of the gap is `ENOUGH`. No span is longer than a third of the model.

    They are chosen on the selection problems. The gap's direction is that of all problems, on which it is established.
    """
    found = cells.of_outcome(run, outcome, EACH_BLOCK)
    by_block = pd.DataFrame({group[0]: values for group, values in found.by_group.items() if group != OUTSIDE})
    of_selection, _ = arms.split(run, by_block)
    parts = of_selection.mean() * math.copysign(1, found.gap.mean())
    sums = {width: parts.rolling(width).sum() for width in range(1, math.ceil(len(parts) / 3) + 1)}
    most = max(by_last_block.max() for by_last_block in sums.values())
    width = next(width for width, by_last_block in sums.items() if by_last_block.max() >= min(most, ENOUGH * most))
    last = int(sums[width].idxmax())
    return tuple(range(last - width + 1, last + 1))


@dataclass(frozen=True)
class Swapped:
    """One outcome on the judging problems. Each effect is the model with the base's layers minus that without.

    Real swaps judge the map. A span of blocks is chosen on the selection problems, and swapped on the others.

    RL with the base's span of blocks *is* the base with RL's other layers. So two edited models give both directions,
    for the span and for all else.
    """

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
    mapped = cells.mapped(run) if SWAPS in run.tables else []
    return [outcome for outcome in mapped if outcome in coverage.solving_outcomes(run)]


def swapped(run: Run, outcome: str) -> Swapped:
    """What the run's one swap did to this outcome, in the map's units. The leading outcome chose its blocks."""
    table = coverage.in_its_units(run, run.table(SWAPS))
    measure = coverage.solving_outcomes(run)[outcome]
    levels = table.pivot(index="problem", columns="kind", values=measure).dropna()
    blocks = tuple(map(int, table["blocks"].iloc[0]))
    by_group = cells.of_outcome(run, outcome, EACH_BLOCK).by_group
    by_the_map = pd.concat([by_group[block,] for block in blocks], axis=1).sum(axis=1).reindex(levels.index)
    return Swapped(
        blocks, coverage.gap(levels), levels[LEADING] - levels[RL], levels[BASE] - levels[OTHERS], by_the_map
    )
