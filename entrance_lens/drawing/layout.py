"""From a figure's table to matplotlib axes. Text sizes follow the caller's settings, and no setting is changed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Polygon

from entrance_lens.drawing import heatmaps, marks
from entrance_lens.drawing.panels import COLUMNS, ENTRANCE_LOOK, ROW_SUM
from entrance_lens.errors import InputError

WIDTH, NARROWEST_PANEL = 9.0, 2.2
CHARACTER = 0.075
"""All in inches."""
_TEXT = ["panel", "series", "quantity", "over", "mark", "look", "scale"]
_LEGEND: dict[str, Any] = {"frameon": False, "fontsize": "x-small"}
_DRAW = {"curve": marks.curves, "bar": marks.bars, "row": marks.rows, "point": marks.points, "cell": heatmaps.cells}


def plot(table: pd.DataFrame, ax: Axes | Sequence[Axes] | None = None, *, width: float = WIDTH) -> Any:
    """Draw a table from `figure_table`, some of its rows, or its CSV as read. Returns the axes, or a list of several.

    Args:
        table: A row for each mark.
        ax: One axes for each panel, or a single one, whose place they share. Without it a figure is made.
        width: That figure's, in inches. Its panels go one under another if they must.
    """
    panels = panels_of(table)
    if ax is not None:
        _draw_all(axes := _given_axes(ax, len(panels)), panels)
        if any(map(_has_sums, panels)):
            _draw_again(axes, panels)
        if entries := _legend_entries(axes):
            fullest = max(axes, key=lambda one_axes: len(_legend_entries([one_axes])))
            fullest.legend(list(entries.values()), list(entries), **_LEGEND)
        return axes[0] if len(axes) == 1 else axes

    title = panels[0]["panel"].iloc[0] if len(panels) == 1 and panels[0]["mark"].iloc[0] == "cell" else ""
    panels = [panels[0].assign(panel="")] if title else panels
    _draw_all(axes := _new_axes(panels, width), panels)
    figure: Any = axes[0].figure
    if entries := _legend_entries(axes):
        columns = max(1, min(len(entries), int(width / (0.55 + 0.058 * max(map(len, entries))))))
        figure.legend(list(entries.values()), list(entries), loc="outside upper center", ncols=columns, **_LEGEND)
        figure.set_figheight(figure.get_figheight() + 0.17 * (math.ceil(len(entries) / columns) - 1))
    if title:
        figure.suptitle(marks.lettered(title, int(13 * width)), fontsize=marks.SMALL)
    has_corners = any(isinstance(patch, Polygon) for one_axes in axes for patch in one_axes.patches)
    if note := "; ".join(filter(None, [table.attrs.get("note"), heatmaps.KEY * has_corners])):
        figure.supxlabel(marks.lettered(note, int(15 * width)), fontsize="x-small", color=marks.GREY)
    if width < WIDTH or any(
        (panel["look"] == "numbered").any() or (panel["scale"] == "steps").any() for panel in panels
    ):
        _draw_again(axes, panels)
    return axes[0] if len(axes) == 1 else axes


def _draw_again(axes: Sequence[Axes], panels: Sequence[pd.DataFrame]) -> None:
    """With labels that fit the room which the figure's layout leaves, if it has one."""
    figure: Any = axes[0].get_figure(root=True)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        for one_axes in axes:
            one_axes.clear()
        _draw_all(axes, panels)


def _draw_all(axes: Sequence[Axes], panels: Sequence[pd.DataFrame]) -> None:
    whole = pd.concat(panels)
    order = list(whole.loc[whole["look"].isin(["", "between", "apart", "stress"]), "series"].unique())
    for place, (one_axes, panel) in enumerate(zip(axes, panels, strict=True)):
        _draw(one_axes, panel, order)
        if place and math.isclose(one_axes.get_position().y0, axes[place - 1].get_position().y0):
            _share_axes(one_axes, panel, axes[place - 1], panels[place - 1])


def panels_of(table: pd.DataFrame) -> list[pd.DataFrame]:
    """The rows of each panel, with every column that drawing reads."""
    if not len(table) or not {"mark", "x", "estimate"} <= set(table) or not set(table["mark"]) <= _DRAW.keys():
        raise InputError("This is no figure's table, or it has no rows. Get one with figure_table(run, name).")
    table = table.reindex(columns=COLUMNS).reset_index(drop=True)
    table[_TEXT] = table[_TEXT].astype(object).fillna("").astype(str)
    return [rows for _, rows in table.groupby(["panel", "mark", "quantity", "over"], sort=False)]


def _has_sums(panel: pd.DataFrame) -> bool:
    return bool((panel["series"] == ROW_SUM).any())


def _new_axes(panels: Sequence[pd.DataFrame], width: float) -> list[Axes]:
    most = max(1, min(int(width / NARROWEST_PANEL), 3 if len(panels) > 4 else 4))
    rows = math.ceil(len(panels) / most)
    columns = math.ceil(len(panels) / rows)
    heights = [
        max(_inches_high(panel, width, columns) for panel in panels[row * columns :][:columns]) for row in range(rows)
    ]
    figure = Figure(figsize=(width, sum(heights) + 0.6), layout="constrained")
    margins = any(map(_has_sums, panels))
    named = any(panel["mark"].iloc[0] in ("row", "cell") for panel in panels)
    first_guess = {
        "left": (0.9 if named else 0.6) / width,
        "right": 0.68 if margins else 0.96,
        "top": 0.8 if margins else 0.92,
    }
    grid = figure.add_gridspec(rows, columns, height_ratios=heights)
    figure.subplotpars.update(**first_guess)  # Until the layout runs, so that labels are fitted to about the real size.
    return [figure.add_subplot(grid[place]) for place in range(len(panels))]


def _inches_high(panel: pd.DataFrame, width: float, columns: int) -> float:
    mark = panel["mark"].iloc[0]
    if mark == "row":
        wraps = panel["x"].astype(str).str.len().max() > marks.name_length(width)
        return 1.0 + panel["x"].nunique() * (0.16 + 0.06 * panel["series"].nunique() + 0.08 * wraps)
    if mark == "cell":
        margins = 1.2 * _has_sums(panel)
        tall = margins + 1.2 + min(max(0.24 * panel["y"].nunique(), 1.4 + margins), 6.5, 1.3 * width / columns)
        return min(tall, max(0.9 * width, 0.05 * panel["y"].nunique() + 1.6)) if margins else tall
    return min(0.9 * width / columns, 4.6) if mark == "point" else 2.7 + _slanted_names(panel, width / columns)


def _slanted_names(panel: pd.DataFrame, width: float) -> float:
    """The inches that names under the axes take, if they are too long to stand upright."""
    names = panel["x"].astype(str).drop_duplicates()
    named = panel["mark"].iloc[0] == "bar" or panel["scale"].iloc[0] == "names"
    longest_word = names.str.split().explode().str.len().max()
    upright = not named or longest_word * len(names) * CHARACTER < width - 0.8
    return 0.0 if upright else 0.77 * CHARACTER * names.str.len().max()


def _given_axes(ax: Axes | Sequence[Axes], count: int) -> list[Axes]:
    axes = list(np.ravel(np.array(ax, dtype=object)))
    if len(axes) == 1 < count and (place := axes[0].get_subplotspec()):
        figure = axes[0].figure
        axes[0].remove()
        return [figure.add_subplot(part) for part in place.subgridspec(1, count)]
    if len(axes) != count:
        raise InputError(f"The table has {count} panels, and {len(axes)} axes were given. Select its rows by `panel`.")
    return axes


def _draw(ax: Axes, panel: pd.DataFrame, order: Sequence[str]) -> None:
    first = panel.iloc[0]
    width, height = marks.room_for_text(ax)
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=marks.SMALL)
    _DRAW[first["mark"]](ax, panel, order)
    marks.set_scale(ax, panel)
    across, up = {"row": (first["quantity"], ""), "cell": (first["over"], "")}.get(
        first["mark"], first[["over", "quantity"]]
    )
    ax.set_xlabel(marks.lettered(across, max(int(width), 18)), fontsize=marks.SMALL)
    ax.set_ylabel(marks.lettered(up, max(int(1.7 * height), 18)), fontsize=marks.SMALL)
    title = marks.lettered(first["panel"], max(int((1.6 if _has_sums(panel) else 1.1) * width), 18))
    ax.set_title(title, fontsize=marks.SMALL, pad=14 if (panel["look"] == ENTRANCE_LOOK).any() and title else None)


def _share_axes(ax: Axes, panel: pd.DataFrame, left: Axes, before: pd.DataFrame) -> None:
    """Neighbours of one quantity get one scale, and neighbours of the same rows one set of names."""
    mine = panel.iloc[0]
    theirs = before.iloc[0]
    if mine["mark"] == theirs["mark"] == "row":
        if list(panel["x"].unique()) == list(before["x"].unique()):
            ax.tick_params(labelleft=False)
    elif mine["quantity"] == theirs["quantity"] and {mine["mark"], theirs["mark"]} <= {"bar", "curve"}:
        ax.sharey(left)
        ax.set_ylabel("")
        ax.autoscale(axis="y")


def _legend_entries(axes: Sequence[Axes]) -> dict[str, Any]:
    """Unlike matplotlib's own search, this keeps a name that starts with an underscore."""
    artists: list[Any] = [artist for ax in axes for artist in (*ax.lines, *ax.containers)]
    named = {str(artist.get_label()): artist for artist in artists}
    return {name: artist for name, artist in named.items() if name and not name.startswith(("_child", "_no", "_con"))}
