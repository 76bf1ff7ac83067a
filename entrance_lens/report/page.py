"""Writing figures, and the HTML pages that embed them."""

import base64
import json
import re
import warnings
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from entrance_lens import folders
from entrance_lens.analysis.naming import words
from entrance_lens.drawing.heatmaps import grid_of
from entrance_lens.drawing.layout import panels_of, plot
from entrance_lens.report.export import as_csv
from entrance_lens.runs.store import finite
from entrance_lens.stats.intervals import Estimate

MAX_HOVER_CELLS = 6000
_FIRST_SENTENCE = re.compile(r"(?<=\.) ")
_UNDATED = {"pdf": {"CreationDate": None}}
"""So that the same tables give the same page."""


@dataclass(frozen=True)
class Drawn:
    png: str
    csv: str
    cells: list[tuple[str, str]]
    """Each heatmap cell's place on the image, as CSS, and its value in words."""
    pdf: str = ""
    """The three files are in base64."""


def write_page(path: Path, template: str, **content: Any) -> None:
    folders.write_text(path, _templates().get_template(template).render(content))


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["words"] = words
    templates.filters["interval"] = lambda values, spec="": format(Estimate.of(values), spec)
    templates.filters["packed"] = _packed
    templates.filters["first_sentence_and_rest"] = lambda text: _FIRST_SENTENCE.split(text, maxsplit=1)
    return templates


def _packed(value: Any) -> str:
    """Deflated JSON in base64, which `unpack` in common.js reads. No text in it can end its tag."""
    text = json.dumps(finite(value), separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode())).decode()


def save_figure(table: pd.DataFrame, stem: Path) -> Drawn:
    """Write a PNG, a vector PDF whose text stays text, and the table."""
    with matplotlib.style.context(["default", {"font.size": 11, "pdf.fonttype": 42}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        axes = np.ravel(plot(table)).tolist()
        for kind in ("png", "pdf"):
            with folders.atomic(stem.with_suffix(f".{kind}")) as partial:
                axes[0].figure.savefig(partial, format=kind, dpi=150, metadata=_UNDATED.get(kind))
            axes[0].figure.set_layout_engine("none")  # The first save has laid it out.
    folders.write_text(stem.with_suffix(".csv"), as_csv(table))
    cells = [
        cell
        for ax, panel in zip(axes, panels_of(table), strict=True)
        if panel["mark"].iloc[0] == "cell"
        for cell in _cells(ax, panel)
    ]
    png, csv, pdf = (
        base64.b64encode(stem.with_suffix(kind).read_bytes()).decode() for kind in (".png", ".csv", ".pdf")
    )
    return Drawn(png, csv, cells[:MAX_HOVER_CELLS], pdf)


def _cells(ax: Axes, panel: pd.DataFrame) -> list[tuple[str, str]]:
    found = []
    to_percent = ax.transData + ax.figure.transFigure.inverted()
    for cell in grid_of(panel)[0].itertuples():
        corners = 100 * to_percent.transform([(cell.left, cell.row - 0.5), (cell.right, cell.row + 0.5)])
        (left, bottom) = corners.min(axis=0)
        (right, top) = corners.max(axis=0)
        value = (
            f"{cell.estimate:.3g}"
            if pd.isna(cell.n)
            else f"{Estimate(cell.estimate, cell.low, cell.high, cell.n):+.4f}, n = {cell.n:.0f}"
        )
        found.append((f"{100 - top:.2f}% {100 - right:.2f}% {bottom:.2f}% {left:.2f}%", f"{cell.y}, {cell.x}: {value}"))
    return found
