"""Drawing one panel of a figure's table onto axes, with its intervals and labels. The palette is Okabe and Ito's."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

SMALL = "small"
_WITH_INTERVAL = re.compile(r"[-+][0-9.]{1,12} \[[-+0-9.]{1,12}, [-+0-9.]{1,12}\]")
"""No line breaks inside it."""
BLUE, VERMILION, GREEN, ORANGE, SKY, PINK = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9", "#CC79A7"
GREY, BLACK = "#777777", "#222222"
COLOURS, MARKERS = (BLACK, GREEN, ORANGE, PINK, SKY, "#8C510A", GREY), "osD^vP*Xp<>"
LOOKS: dict[str, dict[str, Any]] = {
    "base": {"color": BLUE, "marker": "o"},
    "rl": {"color": VERMILION, "marker": "s", "linestyle": "--"},
    "between": {"linestyle": ":", "marker": "."},
    "stress": {"color": VERMILION},
    "muted": {"color": "0.7"},
    "guide": {"color": GREY, "marker": "", "linewidth": 0.8},
    "halo": {"color": "#F0E442", "marker": "", "linewidth": 7, "alpha": 0.7, "zorder": 1},
    "dots": {"color": BLACK, "marker": ".", "linestyle": "", "alpha": 0.4, "markeredgewidth": 0, "markersize": 6},
    "apart": {"linestyle": ""},
    "ring": {"color": VERMILION, "marker": "o", "linestyle": "", "markersize": 11, "markerfacecolor": "none"},
    "numbered": {"color": "0.75", "marker": ".", "linewidth": 0.7},
}
MOST_MARKERS = 20


def lettered(value: object, width: int = 0) -> str:
    """A dollar sign stays one, whatever matplotlib's settings."""
    plain = "" if pd.isna(value) else str(value)
    if width:
        joined = _WITH_INTERVAL.sub(lambda found: found[0].replace(" ", "\0"), plain)
        plain = textwrap.fill(joined, width, break_long_words=False).replace("\0", " ")
    return plain.replace("$", r"\$")


def name_length(inches: float) -> int:
    """The characters in a line of a row's name, in a figure of this width."""
    return min(int(7 * inches), 48)


def room_for_text(ax: Axes) -> tuple[float, float]:
    """The width in characters and the height in lines of small text, before any layout."""
    points = FontProperties(size=SMALL).get_size_in_points() * ax.figure.dpi / 72
    box = ax.get_window_extent()
    return box.width / (0.56 * points), box.height / (1.25 * points)


def name_ticks(ax: Axes, axis: str, names: Sequence[object]) -> None:
    """Names are wrapped, slanted or thinned out until they fit. The first and the last always stand."""
    width, height = room_for_text(ax)
    labels = [str(name) for name in names]
    count = len(names)
    options = dict[str, Any]()
    each = width / count
    longest = max(len(word) for label in labels for word in label.split() or [""])
    if axis == "y":
        labels = [lettered(label, 34) if height > 2.2 * count else lettered(label) for label in labels]
        step = count / height
        if 1 < step <= 1.5:
            step, options = 1, {"fontsize": "x-small" if step < 1.2 else "xx-small"}
    elif longest < 1.15 * each:
        labels = [lettered(label, max(int(each) - 1, longest)) for label in labels]
        step = 1
        options = {"fontsize": "x-small"} if longest > each - 1 else {}
    elif longest <= 3:
        labels = list(map(lettered, labels))
        step = (longest + 1) / each
    else:
        labels = list(map(lettered, labels))
        step = 2.6 / each
        options = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}
    step = int(np.ceil(step))
    shown = [*(place for place in range(0, count - 1, step) if count - 1 - place >= step), count - 1]
    getattr(ax, f"set_{axis}ticks")(shown, [labels[place] for place in shown], **options)


def series_of(table: pd.DataFrame, order: Sequence[str]) -> Iterator[tuple[str, pd.DataFrame, dict[str, Any]]]:
    """`order` has the series of the whole figure that have no colour of their own, so that panels agree."""
    for name, of_series in table.groupby("series", sort=False):
        place = order.index(name) if name in order else 0
        look = of_series["look"].iloc[0]
        style = {"color": COLOURS[place % len(COLOURS)], "marker": MARKERS[place % len(MARKERS)], "markersize": 4}
        if look == "between":
            style["color"] = f"{0.65 - 0.4 * place / max(len(order) - 1, 1):.2f}"
        yield name, of_series, style | LOOKS.get(look, {})


def errors(table: pd.DataFrame, middle: str = "estimate", ends: Sequence[str] = ("low", "high")) -> np.ndarray:
    """[2, row]: how far each interval reaches below and above, as matplotlib's error bars take it."""
    return np.nan_to_num([table[middle] - table[ends[0]], table[ends[1]] - table[middle]]).clip(min=0)


def with_drawn_interval(table: pd.DataFrame) -> pd.DataFrame:
    """In a crowded panel, only the two checkpoints show theirs."""
    return table[table["low"].notna() & ((table["scale"] != "crowded") | table["look"].isin(["base", "rl"]))]


def zero_line(ax: Axes, *, vertical: bool = False) -> None:
    (ax.axvline if vertical else ax.axhline)(0, color=GREY, linewidth=0.7, zorder=1)


def curves(ax: Axes, table: pd.DataFrame, order: Sequence[str]) -> None:
    """Over numbers, or over names at even steps."""
    numbers = pd.to_numeric(table["x"], errors="coerce")
    names = list(table["x"].unique())
    named = table["scale"].iloc[0] == "names"
    table = table.assign(x=table["x"].map(names.index) if named else numbers)
    for name, curve, style in series_of(table, order):
        curve = curve.sort_values("x")
        style["marker"] = style["marker"] if len(curve) <= MOST_MARKERS else ""
        ax.plot(curve["x"], curve["estimate"], label=lettered(name), **style)
        if len(curve) == 1:
            ax.errorbar(curve["x"], curve["estimate"], errors(curve), color=style["color"], linewidth=1)
        ax.fill_between(curve["x"], curve["low"], curve["high"], color=style["color"], alpha=0.16, linewidth=0)
    if named:
        name_ticks(ax, "x", names)
    elif (numbers % 1 == 0).all():
        ax.xaxis.set_major_locator(MaxNLocator(nbins="auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    if table[["low", "estimate"]].min(axis=None) < 0 < table[["high", "estimate"]].max(axis=None):
        zero_line(ax)


def bars(ax: Axes, table: pd.DataFrame, order: Sequence[str]) -> None:
    names = list(table["x"].unique())
    width = 0.8 / table["series"].nunique()
    for place, (name, of_series, style) in enumerate(series_of(table, order)):
        x = of_series["x"].map(names.index) + (place + 0.5) * width - 0.4
        colour = "0.6" if style["color"] == BLACK else style["color"]
        ax.bar(
            x,
            of_series["estimate"],
            width,
            yerr=errors(of_series),
            color=colour,
            label=lettered(name),
            error_kw={"linewidth": 1},
        )
        ax.plot(x, of_series["estimate"], ".", color=BLACK, markersize=3)  # A bar of zero still shows.
    name_ticks(ax, "x", names)
    zero_line(ax)


def rows(ax: Axes, table: pd.DataFrame, order: Sequence[str]) -> None:
    """One name a line, from the top down."""
    names = list(table["x"].unique())
    count = table["series"].nunique()
    unstressed = table.assign(look=table["look"].replace("stress", ""))
    for place, (name, of_series, style) in enumerate(series_of(unstressed, order)):
        y = of_series["x"].map(names.index) + 0.6 * ((place + 0.5) / count - 0.5)
        stressed = table.loc[of_series.index, "look"] == "stress"
        ax.hlines(
            y,
            of_series["low"],
            of_series["high"],
            np.where(stressed, VERMILION, style["color"]).tolist(),
            linewidth=1.3,
        )
        style["linestyle"] = ""
        ax.plot(of_series["estimate"], y, label=lettered(name), **style)
        ax.plot(of_series["estimate"][stressed], y[stressed], "o", color=VERMILION, markersize=4)
    ax.set_yticks(
        range(len(names)), [lettered(name, name_length(ax.figure.bbox.width / ax.figure.dpi)) for name in names]
    )
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.locator_params(axis="x", nbins=4)
    if len(table) == 1 or table["estimate"].min() < table["estimate"].max() / 2 or table["low"].min() <= 0:
        zero_line(ax, vertical=True)


def points(ax: Axes, table: pd.DataFrame, order: Sequence[str]) -> None:
    """A numbered series ends in the first word of its name, and has no entry in the legend."""
    ends = []
    for name, of_series, style in series_of(table.assign(x=pd.to_numeric(table["x"])), order):
        look = of_series["look"].iloc[0]
        numbered = look == "numbered"
        style.setdefault("linewidth", 0.8)
        if look in ("base", "rl") and len(of_series) == 1:
            style["markersize"] = 8
        ax.plot(of_series["x"], of_series["estimate"], label="" if numbered else lettered(name), **style)
        sure = with_drawn_interval(of_series)
        across = errors(sure, "x", ("x_low", "x_high"))
        ax.errorbar(sure["x"], sure["estimate"], errors(sure), across, "none", ecolor=style["color"], elinewidth=0.8)
        if numbered:
            ends.append((name.split()[0], of_series["x"].iloc[-1], of_series["estimate"].iloc[-1]))
    _label_ends(ax, ends)


def _label_ends(ax: Axes, ends: Sequence[tuple[str, float, float]]) -> None:
    """Each label goes to the nearest free place around its point, and has a line to it if that is far.

    If it can, that line also avoids other points and lines.
    """
    ax.autoscale_view()
    scale = 72 / ax.figure.dpi
    turns = np.exp(1j * np.pi * np.arange(16) / 8)
    at = np.array([complex(*ax.transData.transform(end[1:])) * scale for end in ends])
    offsets = np.concatenate([radius * turns for radius in (9, 18, 28, 40)])
    labels = lines = np.empty(0, complex)
    for (label, *point), here in zip(ends, at, strict=True):
        ways = here + offsets[:, None] * np.linspace(0.15, 1, 12)
        places = ways[:, -1:]
        others = np.append(at[at != here], labels)
        free = _apart(places, others, 13) & _apart(places, lines, 7) & _apart(ways, labels, 7)
        offset = offsets[chosen := (2 * free + _apart(ways, np.append(others, lines), 2)).argmax()]
        labels = np.append(labels, places[chosen])
        lines = np.append(lines, ways[chosen])
        ax.plot(*point, "o", color=BLACK, markersize=3.5)
        line = {"arrowstyle": "-", "linewidth": 0.4, "shrinkA": 0, "shrinkB": 1} if abs(offset) > 10 else None
        where: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "va": "center", "arrowprops": line}
        ax.annotate(lettered(label), (point[0], point[1]), (offset.real, offset.imag), fontsize="x-small", **where)


def _apart(rows: np.ndarray, others: np.ndarray, distance: float) -> np.ndarray:
    """For each row of places, as complex numbers, whether all of them are that far from all the others."""
    return (np.abs(rows[..., None] - others) > distance).all(axis=(1, 2))


def set_scale(ax: Axes, table: pd.DataFrame) -> None:
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    scale = table["scale"].iloc[0]
    if scale == "log":
        least, most = map(int, pd.to_numeric(table["x"]).agg(["min", "max"]))
        ax.set_xscale("log")
        ax.set_xticks([4**power for power in range(9) if least <= 4**power <= most / 2] + [most])
    elif scale == "log-log":
        ax.set(xscale="log", yscale="log")
        ax.yaxis.set(major_formatter=plain, minor_locator=NullLocator())
    if scale in ("log", "log-log"):
        ax.xaxis.set(major_formatter=plain, minor_locator=NullLocator())
