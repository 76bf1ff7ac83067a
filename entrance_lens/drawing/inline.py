"""A map and a sample as HTML for a notebook, with no script and no style sheet. All text stays text."""

from collections.abc import Iterable
from html import escape

import pandas as pd

from entrance_lens.drawing.heatmaps import grid_of
from entrance_lens.drawing.layout import panels_of
from entrance_lens.drawing.panels import COLUMN_SUM, ROW_SUM
from entrance_lens.stats.intervals import Estimate

_PAPER = "background:#fff;color:#222;padding:.5em"
"""A dark theme would hide the colours."""


def colour(share: float) -> str:
    """As in the report: orange above zero and purple below, strongest at 1 and -1."""
    strength = 0.0 if pd.isna(share) else 0.85 * min(1.0, abs(share)) ** 0.7
    return f"rgba({'230,130,20' if share > 0 else '128,115,190'},{strength:.2f})"


def heat_table(table: pd.DataFrame, caption: str) -> str:
    """From the table of a heatmap with sums. The last row comes on top, as in its figure."""
    (table,) = panels_of(table)
    cells, rows, columns = grid_of(table)
    scale = cells["estimate"].abs().max() or 1.0
    table = table.assign(
        x=table["x"].mask(table["series"] == ROW_SUM, "sum"), y=table["y"].mask(table["series"] == COLUMN_SUM, "sum")
    )
    estimates = {(cell.y, cell.x): Estimate(cell.estimate, cell.low, cell.high, cell.n) for cell in table.itertuples()}

    def cell(row: str, column: str) -> str:
        if (found := estimates.get((row, column))) is None:
            return "<td></td>"
        style = f"background:{colour(found.estimate / scale)};font-weight:{'bold' if found.excludes_zero else 'normal'}"
        return f'<td style="{style};padding:0 .5em" title="{found:+.4f}">{found.estimate:+z.3f}</td>'

    columns = [*columns, "sum"]
    head = "".join(f"<th>{escape(column)}</th>" for column in ["", *columns])
    body = "".join(
        f'<tr style="background:#fff"><th>{escape(row)}</th>{"".join(cell(row, column) for column in columns)}</tr>'
        for row in ["sum", *reversed(rows)]
    )
    return _with_caption(f'<table style="color:#222"><tr>{head}</tr>{body}</table>', caption)


def coloured_text(tokens: Iterable[str], parts: pd.Series, tips: Iterable[str], caption: str) -> str:
    scale = parts.abs().max() or 1.0
    spans = "".join(
        f'<span style="background:{colour(part / scale)}" title="{escape(tip)}">{escape(token)}</span>'
        for token, part, tip in zip(tokens, parts, tips, strict=True)
    )
    return _with_caption(f'<pre style="white-space:pre-wrap;{_PAPER}">{spans}</pre>', caption)


def _with_caption(html: str, caption: str) -> str:
    """The classes keep a notebook from reading dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{_PAPER}"><p>{escape(caption)}</p>{html}</div>'
