"""The layer-by-position map from the attribution tables, its margins, and its check against exact swaps."""

from dataclasses import dataclass

import pandas as pd
from numpy.typing import ArrayLike

from entrance_lens.analysis.statistics.intervals import Estimate, mean, means_by
from entrance_lens.runs.store import Run, derived

MAP, ACCURACY_MAP, TRACE_MAP = "attribution", "accuracy_attribution", "trace_attribution"
"""Tables of one layout: the map of coverage or entropy, the exact one of pass@1, and the sampled one by block."""
TOP_CELLS = 8
NEGLIGIBLE = 1e-4
TOO_SMALL = 1e-3
"""Problems whose mean absolute gap is below this have nothing to attribute."""


def allowed_error(mean_absolute_gap: float) -> float:
    """How far a problem's cells may miss its gap, on average."""
    return max(0.02 * mean_absolute_gap, NEGLIGIBLE)


def layers_of(table: pd.DataFrame) -> pd.Series:
    """From the columns `part` and `block`. A layer is a block's number as text, or a part outside the blocks."""
    return table["block"].astype(str).where(table["block"] >= 0, table["part"])


@derived
def cells(run: Run, name: str = MAP) -> pd.DataFrame:
    """Keyed by problem, layer and role."""
    table = run.table(name).assign(layer=layers_of)
    return table.groupby(["problem", "layer", "role"], sort=False, as_index=False)["value"].sum()


@derived
def by_problem(run: Run, margin: str, name: str = MAP) -> pd.DataFrame:
    """[problem, layer] or [problem, role], in the model's or the trace's order."""
    return cells(run, name).pivot_table("value", "problem", margin, "sum", sort=False)


@derived
def cell_means(run: Run, name: str = MAP) -> pd.DataFrame:
    return means_by(cells(run, name), ["layer", "role"], "value", lambda values: part(run, values, name))


def part(run: Run, values: ArrayLike, name: str = MAP) -> Estimate:
    """The mean of a cell or a sum of cells. Where it is zero throughout, another problem's may be a typical cell's."""
    return mean(values, _typical(run, name))


@derived
def _typical(run: Run, name: str) -> float:
    return float((cells(run, name)["value"] ** 2).mean() ** 0.5) or 1.0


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
    error, size = (table["attributed"] - gap).abs().mean(), gap.abs().mean()
    return Completeness(
        mean(gap),
        float(error / size) if size else 0.0,
        bool(error <= allowed_error(size)),
        int(table["steps"].max()),
        bool(size < TOO_SMALL),
    )


def shapley_check(run: Run) -> pd.DataFrame:
    """For each group: its Shapley value, the map's sum over it (`_map`), and whether they disagree.

    They disagree if the interval of their difference excludes zero and the difference is over 5% of the gap.
    """
    table, gap, rows = run.table("attribution"), completeness(run).gap.estimate, []
    for (first, last), own in run.table("shapley").groupby(["first", "last"], sort=False):
        exact = own.set_index("problem")["value"]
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


def sharpening(run: Run) -> float | None:
    """The factor, if the unembedding carries most of the gap and nine tenths of its change is a plain rescaling."""
    layers = by_problem(run, "layer").mean()
    tensor = run.table("weights").query("part == 'unembedding'").iloc[0]
    dominant = completeness(run).gap.low > 0 and layers["unembedding"] > layers.sum() / 2
    return float(tensor["scale"]) if dominant and tensor["rescaling_share"] > 0.9 and tensor["scale"] > 1 else None
