"""Heatmaps. Rows of the series `column sum` and `row sum` become bars along the top and the right."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Polygon, Rectangle

from entrance_lens.drawing import marks
from entrance_lens.drawing.panels import COLUMN_SUM, ENTRANCE_LOOK, ROW_SUM

KEY = "grey corner: the interval includes zero"
VISIBLE = 0.1
"""A cell with no number is not marked either, if it is paler than this share of the darkest."""
CROWDED = 1.1
"""Lines of small text. In lower rows, only a cell whose interval excludes zero shows its value."""
NARROW = 46
"""Characters of small text. In narrower axes, names are shortened."""
_SHORT = {
    "embedding": "embed",
    "final norm": "norm",
    "unembedding": "unembed",
    "embedding and readout": "embed, readout",
    "the prompt": "prompt",
    "the first token": "1st token",
    "the preamble": "preamble",
    "the entrance": "entrance",
    "rest of the first attempt": "1st attempt",
    "the choice to retry or stop": "retry or stop",
    "a retry's opening": "retry",
    "rest of the retries": "later attempts",
    "the answer": "answer",
    "after the entrance": "after",
}


def grid_of(table: pd.DataFrame) -> tuple[pd.DataFrame, list[Any], list[Any]]:
    """The cells with their `row`, `column`, `left` and `right`, and the names of the rows and columns.

    On a scale of steps, a column ends at its `x`, and the first begins at `x_low`.
    """
    grid = table[~table["series"].isin([COLUMN_SUM, ROW_SUM])]
    rows = list(grid["y"].unique())
    columns = list(grid["x"].unique())
    grid = grid.assign(row=grid["y"].map(rows.index), column=grid["x"].map(columns.index))
    edges = np.arange(len(columns) + 1) - 0.5
    if table["scale"].iloc[0] == "steps":
        edges = np.array([grid["x_low"].iloc[0], *columns], dtype=float)
    return grid.assign(left=edges[grid["column"]], right=edges[grid["column"] + 1]), rows, columns


def cells(ax: Axes, table: pd.DataFrame, order: Sequence[str]) -> None:
    """Draw a heatmap with its labels, sums and colour bar."""
    grid, rows, columns = grid_of(table)
    scale = table["scale"].iloc[0]
    values = np.full((len(rows), len(columns)), np.nan)
    values[grid["row"], grid["column"]] = grid["estimate"]
    limit = float(np.nan_to_num(grid["estimate"].abs().max())) or 1.0
    width, height = marks.room_for_text(ax)
    edges = np.unique(grid[["left", "right"]]), np.arange(len(rows) + 1) - 0.5
    lines = 0.5 * (min(width / len(columns) / 2, height / len(rows)) > 0.6)
    colours: dict[str, Any] = (
        {"cmap": "cividis", "vmin": 0} if scale == "positive" else {"cmap": "PuOr_r", "vmin": -limit}
    )
    mesh = ax.pcolormesh(*edges, values, vmax=limit, edgecolor="white" if lines else "face", linewidth=lines, **colours)
    _write_values(ax, grid, limit, width / np.ptp(edges[0]), height / len(rows))
    for cell in grid[grid["look"] == "stress"].itertuples():
        ax.add_patch(Rectangle((cell.column - 0.46, cell.row - 0.46), 0.92, 0.92, fill=False, linewidth=1.5))
    if scale == "steps":
        ax.set_xticks(edges[0][:: -(-len(edges[0]) * 6 // max(int(width), 1))])
    else:
        marks.name_ticks(ax, "x", [_SHORT.get(name, name) for name in columns] if width < NARROW else columns)
    marks.name_ticks(ax, "y", [_SHORT.get(name, name) for name in rows] if width < NARROW else rows)
    if scale == "downward":
        ax.set_ylim(len(rows) - 0.5, -0.5)
    left = 1.04 + _draw_sums(ax, table, rows, columns)
    bar = ax.figure.colorbar(mesh, cax=ax.inset_axes((left, 0, 0.035, 1)))
    bar.set_label(marks.lettered(table["quantity"].iloc[0], max(int(2.4 * height), 24)), fontsize=marks.SMALL)
    bar.ax.tick_params(labelsize="x-small", pad=1.5, length=2)


def _write_values(ax: Axes, cells: pd.DataFrame, limit: float, characters: float, lines: float) -> None:
    """Write each cell's value where it fits, and mark those whose interval holds zero.

    One unit of x has so many characters of small text, and a row so many lines.
    """
    digits = max(2, 1 - int(np.floor(np.log10(limit))))
    each = characters * (cells["right"] - cells["left"]).min()
    roomy = each > digits + 3 and lines > 0.85
    digits = digits if roomy else max(2, -int(np.floor(np.log10(limit))))
    for cell in cells.dropna(subset="estimate").itertuples():
        is_dark = (abs(cell.estimate) > 0.55 * limit) != (cell.scale == "positive")
        colour = "white" if is_dark else marks.BLACK
        number = round(cell.estimate, digits) if 1.4 * each > digits + 1 and lines > 0.6 else 0
        includes_zero = cell.low <= 0 <= cell.high
        if includes_zero and lines < CROWDED:
            number = 0
        if includes_zero and (number or abs(cell.estimate) > VISIBLE * limit):
            corner = min(0.3 * (cell.right - cell.left), 1.6 / characters), min(0.4, 0.7 / lines)
            left = cell.right - corner[0]
            top = cell.row + 0.5
            ax.add_patch(
                Polygon([(left, top), (cell.right, top), (cell.right, top - corner[1])], color="0.45", linewidth=0)
            )
        if number:
            shown = f"{number:+.{digits}f}" if roomy else f"{number:.{digits}f}".replace("0.", ".", abs(number) < 1)
            size = "x-small" if roomy else "xx-small"
            ax.text(
                (cell.left + cell.right) / 2,
                cell.row,
                shown,
                ha="center",
                va="center_baseline",
                fontsize=size,
                color=colour,
            )


def _draw_sums(ax: Axes, table: pd.DataFrame, rows: list[Any], columns: list[Any]) -> float:
    """Draw the sums of rows and columns as bars. Returns the share of the width that they take on the right."""
    top, side = (table[table["series"] == name] for name in (COLUMN_SUM, ROW_SUM))
    if not len(top):
        return 0.0
    width, height = marks.room_for_text(ax)
    above = ax.inset_axes((0, 1.03, 1, min(0.22, 5 / height)), sharex=ax)
    beside = ax.inset_axes((1.03, 0, 0.2, 1), sharey=ax)
    above.bar(
        top["x"].map(columns.index), top["estimate"], 0.6, yerr=marks.errors(top), color="0.7", error_kw={"lw": 1}
    )
    beside.barh(
        side["y"].map(rows.index), side["estimate"], 0.6, xerr=marks.errors(side), color="0.7", error_kw={"lw": 0.8}
    )
    above.set_ylabel("sum", fontsize=marks.SMALL)
    beside.set_xlabel("sum", fontsize=marks.SMALL)
    above.tick_params(labelbottom=False, bottom=False, labelsize="x-small")
    beside.tick_params(labelleft=False, left=False, labelsize="x-small")
    beside.locator_params(axis="x", nbins=2)
    if width < 50:
        for axis, sums in ((beside.xaxis, side), (above.yaxis, top)):
            axis.set_ticks([float(f"{np.nan_to_num(sums['estimate'].loc[sums['estimate'].abs().idxmax()]):.1g}")])
            axis.set_major_formatter("{x:g}")
    for inset in (above, beside):
        inset.spines[["top", "right"]].set_visible(False)
        marks.zero_line(inset, vertical=inset is beside)
    if len(entrance := table.loc[table["look"] == ENTRANCE_LOOK, "x"].map(columns.index)):
        _frame_the_entrance(ax, above, entrance.min() - 0.5, entrance.max() + 0.5, len(rows))
    return 0.24


def _frame_the_entrance(ax: Axes, above: Axes, left: float, right: float, rows: int) -> None:
    ax.add_patch(
        Rectangle((left, -0.5), right - left, rows, fill=False, color=marks.BLUE, linewidth=1.2, clip_on=False)
    )
    above.axvspan(left, right, color=marks.BLUE, alpha=0.12, linewidth=0, zorder=0)
    at = (left + right) / 2, 1.02
    above.text(
        *at,
        ENTRANCE_LOOK,
        transform=above.get_xaxis_transform(),
        ha="center",
        va="bottom",
        color=marks.BLUE,
        fontsize=marks.SMALL,
    )
