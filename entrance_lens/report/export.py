"""Tables as CSV, and as LaTeX for the packages booktabs and graphicx. Users' and models' text stays text."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from entrance_lens import folders
from entrance_lens.drawing.layout import panels_of
from entrance_lens.drawing.marks import with_drawn_interval
from entrance_lens.drawing.panels import COLUMN_SUM, ROW_SUM, VALUES
from entrance_lens.report.telling import plots_of, table_of
from entrance_lens.runs.store import Run

_FORMULA = re.compile(r"^(?=\s*[-=+@]|[\t\r])(?!-[0-9.]+$)")
_DRAWING = ["mark", "look", "scale"]
_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "\n": " ", "\r": " "}
)
_DRAWN_ONLY = ("guide", "halo", "ring", "dots")
"""Marks that are no estimates, or too many for a table."""
_BREAK = r" \\[-3pt] "
MOST_COLUMNS_UNSTACKED = 2


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def safe(value: object) -> object:
        return _FORMULA.sub("'", value) if isinstance(value, str) else value

    texts = {name: table[name].map(safe) for name in table.select_dtypes(exclude=["number", "bool"])}
    return table.assign(**texts).to_csv(index=False, float_format="%.6g", lineterminator="\r\n")


def export(run: Run) -> None:
    """Write export/: the verdicts, measures and figures' tables in both forms, and the run's own tables as CSV."""

    def write(name: str, table: pd.DataFrame, tex: str = "") -> None:
        if len(table):
            folders.write_text(run.folder / "export" / f"{name}.csv", as_csv(table))
        if len(table) and tex:
            folders.write_text(run.folder / "export" / f"{name}.tex", tex)

    write("claims", run.claims.reset_index(), claims_table(run.claims))
    write("measures", run.measures.reset_index(), measures_table(run.measures))
    write("intervals", pd.DataFrame(_intervals(run.summary)))
    for name, plot in plots_of(run).items():
        table = table_of(run, plot)
        write(name, table.drop(columns=_DRAWING, errors="ignore"), figure_tables(table))
    for name in run.tables:
        table = run.table(name)
        arrays = [key for key in table if len(table) and isinstance(table[key].iloc[0], np.ndarray)]
        write(
            f"tables/{name}", table.assign(**{key: table[key].map(lambda array: str(array.tolist())) for key in arrays})
        )


def _intervals(entry: Any, path: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    """Every estimate within an entry of the summary, with the keys that lead to it."""
    if isinstance(entry, dict) and entry.keys() >= set(VALUES):
        yield {"path": "/".join(path)} | {key: entry[key] for key in VALUES}
    inner = entry.items() if isinstance(entry, dict) else enumerate(entry) if isinstance(entry, list) else ()
    for key, value in inner:
        yield from _intervals(value, (*path, str(key)))


def claims_table(claims: pd.DataFrame) -> str:
    rows = (
        [
            _text(row.Index),
            _text(row.verdict.replace("_", " ")),
            _estimate(row),
            _text(row.n or ""),
            _text(row.contrast),
        ]
        for row in claims.itertuples()
    )
    return _tabular(["claim", "verdict", "effect", "problems", "contrast"], rows)


def measures_table(measures: pd.DataFrame) -> str:
    """Checkpoints side by side. Arms are too many for that, and get a table each."""
    table = measures.reset_index().rename(columns={"measure": "x"})
    if "arm" in table:
        return "\n".join(
            _grid(of_arm.assign(series=arm), "x", "series") for arm, of_arm in table.groupby("arm", sort=False)
        )
    return _grid(table.assign(x=table["x"].str.replace("_", " ")), "x", "checkpoint")


def figure_tables(table: pd.DataFrame) -> str:
    """One for each panel. It is empty if the figure has no estimates."""
    panels = (panel[~panel["look"].isin(_DRAWN_ONLY)].dropna(subset="estimate") for panel in panels_of(table))
    return "\n".join(_panel(panel) for panel in panels if len(panel))


def _panel(table: pd.DataFrame) -> str:
    """Where some marks have an interval, those without are lines of reference, and are left out."""
    table = with_drawn_interval(table) if table["low"].notna().any() else table
    first = table.iloc[0]
    title = ": ".join(filter(None, dict.fromkeys(first[["panel", "quantity"]])))
    if first["mark"] == "cell":
        sums = {"x": table["x"].mask(table["series"] == ROW_SUM, "sum"), "y": table["y"].astype(object)}
        sums["y"] = sums["y"].mask(table["series"] == COLUMN_SUM, "sum")
        return _grid(table.assign(**sums), "y", "x", title)
    if first["mark"] == "point":
        rows = ([_text(row.series), f"${row.x:.3f}$", _estimate(row)] for row in table.itertuples())
        return _tabular(["", _text(first["over"]), _text(first["quantity"])], rows)
    return _grid(table, "x", "series", title, corner=first["over"])


def _grid(table: pd.DataFrame, down: str, across: str, title: str = "", corner: str = "") -> str:
    """The usual number of problems stands in the title, and any other beside its estimate."""
    columns = list(table[across].unique())
    usual = table["n"].mode().max()
    cells: dict[object, dict[object, str]] = {}
    for row in table.itertuples():
        cell = _estimate(row, stacked=len(columns) > MOST_COLUMNS_UNSTACKED, n=row.n if row.n != usual else math.nan)
        cells.setdefault(getattr(row, down), {})[getattr(row, across)] = cell
    rows = ([_text(name), *(by_column.get(column, "") for column in columns)] for name, by_column in cells.items())
    count = "" if pd.isna(usual) else f"{usual:.0f} problems"
    return _tabular([_text(corner), *map(_text, columns)], rows, ", ".join(filter(None, (_text(title), count))))


def _estimate(row: Any, *, stacked: bool = False, n: float = math.nan) -> str:
    if pd.isna(row.estimate):
        return ""
    parts = [f"${_number(row.estimate)}$"]
    if pd.notna(row.low):
        parts.append(rf"{{\scriptsize $[{_number(row.low)}, {_number(row.high)}]$}}")
    if pd.notna(n):
        parts.append(rf"{{\scriptsize $n = {n:.0f}$}}")
    return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{_BREAK.join(parts)}\end{{tabular}}" if stacked else " ".join(parts)


def _number(value: float) -> str:
    return f"{value:z.3f}".replace("inf", r"\infty")


def _text(value: object) -> str:
    return (f"{value:.4g}" if isinstance(value, float) else str(value)).translate(_ESCAPES)


def _tabular(header: list[str], rows: Iterable[list[str]], title: str = "") -> str:
    """It shrinks to the width of the line if it must."""
    head = [[rf"\multicolumn{{{len(header)}}}{{l}}{{{title}}}"]] if title else []
    head += [header] if any(header) else []
    above, below = ([" & ".join(cells) + r" \\" for cells in part] for part in (head, rows))
    lines = [
        r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * len(header)}}}",
        *(r"\toprule", *above, r"\midrule", *below, r"\bottomrule"),
        r"\end{tabular}}\par",
    ]
    return "\n".join(lines) + "\n"
