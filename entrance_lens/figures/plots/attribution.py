"""The exact map's checks against exact swaps and Shapley values."""

from functools import partial

import pandas as pd

from entrance_lens.analysis.maps import attribution
from entrance_lens.analysis.naming import layer_name, metric_line, metric_name, role_name
from entrance_lens.figures.panels import VALUES, Plot, figure, panel
from entrance_lens.runs.store import Run


def _against_exact(run: Run, table: pd.DataFrame, exact: str, quantity: str) -> pd.DataFrame:
    """Each `name` has an exact estimate, and the map's in columns that end in `_map`."""
    mapped = table[["name"]].assign(**{key: table[f"{key}_map"] for key in VALUES})
    parts = (panel("row", own, "name", quantity, series=name) for name, own in (("the map", mapped), (exact, table)))
    return figure(*parts, note=metric_line(run))


def swap_check(run: Run) -> pd.DataFrame:
    table = attribution.swap_check(run)
    table["name"] = table["layer"].map(layer_name) + ", " + table["role"].map(partial(role_name, run))
    return _against_exact(run, table, "exact swap of that cell alone", f"change in {metric_name(run)}")


def shapley(run: Run) -> pd.DataFrame:
    table = attribution.shapley_check(run)
    table["name"] = table["group"].mask(table["disagree"], table["group"] + " (disagree)")
    return _against_exact(run, table, "exact Shapley value", f"part of the gap in {metric_name(run)}")


SWAP_CHECK = Plot(
    "cell_swaps",
    "The largest cells, checked by exact swaps",
    "The map moves all cells together, and a swap moves one alone. They agree unless cells interact or the metric "
    "bends between the two checkpoints. The cells were chosen on these same problems, so their sizes lean high.",
    ("cell_swaps",),
    swap_check,
)
SHAPLEY = Plot(
    "shapley",
    "The map, checked by exact Shapley values",
    "Both sum to the gap. A group is marked where the two differ by over 5% of the gap and the interval of their "
    "difference excludes zero: that group interacts with the others, and its share depends on the method.",
    ("shapley", "attribution"),
    shapley,
)
