"""Fitting text to the room that axes have."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties

SMALL = "small"
_WITH_INTERVAL = re.compile(r"[-+][0-9.]{1,12} \[[-+0-9.]{1,12}, [-+0-9.]{1,12}\]")
"""No line breaks inside it."""


def text(value: object, width: int = 0) -> str:
    """A dollar sign stays one, whatever matplotlib's settings."""
    plain = "" if pd.isna(value) else str(value)
    if width:
        joined = _WITH_INTERVAL.sub(lambda found: found[0].replace(" ", "\0"), plain)
        plain = textwrap.fill(joined, width, break_long_words=False).replace("\0", " ")
    return plain.replace("$", r"\$")


def name_length(inches: float) -> int:
    """The characters in a line of a row's name, in a figure of this width."""
    return min(int(7 * inches), 48)


def room(ax: Axes) -> tuple[float, float]:
    """The width in characters and the height in lines of small text, before any layout."""
    points, box = FontProperties(size=SMALL).get_size_in_points() * ax.figure.dpi / 72, ax.get_window_extent()
    return box.width / (0.56 * points), box.height / (1.25 * points)


def name_ticks(ax: Axes, axis: str, names: Sequence[object]) -> None:
    """Names are wrapped, slanted or thinned out until they fit. The first and the last always stand."""
    width, height = room(ax)
    labels, count, options = [str(name) for name in names], len(names), dict[str, Any]()
    each, longest = width / count, max(len(word) for label in labels for word in label.split() or [""])
    if axis == "y":
        labels, step = [text(label, 34) if height > 2.2 * count else text(label) for label in labels], count / height
        if 1 < step <= 1.5:
            step, options = 1, {"fontsize": "x-small" if step < 1.2 else "xx-small"}
    elif longest < 1.15 * each:
        labels, step = [text(label, max(int(each) - 1, longest)) for label in labels], 1
        options = {"fontsize": "x-small"} if longest > each - 1 else {}
    elif longest <= 3:
        labels, step = list(map(text, labels)), (longest + 1) / each
    else:
        labels, step = list(map(text, labels)), 2.6 / each
        options = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}
    step = int(np.ceil(step))
    shown = [*(place for place in range(0, count - 1, step) if count - 1 - place >= step), count - 1]
    getattr(ax, f"set_{axis}ticks")(shown, [labels[place] for place in shown], **options)
