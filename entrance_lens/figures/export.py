"""Tables as CSV and LaTeX, in which users' and models' text stays text."""

import re
from collections.abc import Iterable

import pandas as pd

from entrance_lens import folders
from entrance_lens.analysis.intervals import Estimate
from entrance_lens.analysis.store import Run
from entrance_lens.figures.catalogue import figure_names, figure_table
from entrance_lens.figures.panels import VALUES

_FORMULA = re.compile(r"^(?=\s*[-=+@]|[\t\r])(?!-[0-9.]+$)")
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "\n": " ", "\r": " "}
)
_DRAWING = ["mark", "look", "scale", "over", "x_low", "x_high"]


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def safe(value: object) -> object:
        return _FORMULA.sub("'", value) if isinstance(value, str) else value

    texts = {name: table[name].map(safe) for name in table.select_dtypes(exclude=["number", "bool"])}
    return table.assign(**texts).to_csv(index=False, float_format="%.6g", lineterminator="\r\n")


def as_latex(table: pd.DataFrame) -> str:
    """A tabular for the booktabs package, with each estimate and its interval in one cell."""
    if set(VALUES) <= set(table):
        estimates = [format(Estimate(*row)) for row in table[VALUES].astype(float).to_numpy()]
        table = table.assign(estimate=estimates, n=table["n"].astype("Int64")).drop(columns=["low", "high"])

    def line(values: Iterable[object]) -> str:
        cells = ("" if pd.isna(v) else f"{v:.4g}" if isinstance(v, float) else str(v) for v in values)
        return " & ".join(cell.translate(_LATEX) for cell in cells) + r" \\"

    body = [line(table.columns), r"\midrule", *map(line, table.itertuples(index=False))]
    return "\n".join(
        [rf"\begin{{tabular}}{{{'l' * table.shape[1]}}}", r"\toprule", *body, r"\bottomrule", "\\end{tabular}\n"]
    )


def export(run: Run) -> None:
    """Write export/: the verdicts, measures and figures' tables in both forms, and the run's own tables as CSV."""
    small = {"claims": run.claims.reset_index(), "measures": run.measures.reset_index()}
    small |= {name: figure_table(run, name).drop(columns=_DRAWING, errors="ignore") for name in figure_names(run)}
    for name, table in small.items():
        if len(table):
            folders.write_text(run.folder / "export" / f"{name}.csv", as_csv(table))
            folders.write_text(run.folder / "export" / f"{name}.tex", as_latex(table))
    for name in run.tables:
        table = run.table(name)
        lists = {
            key: table[key].map(lambda own: str(own.tolist()))
            for key in ("ids", "tokens", "shift")
            if key in table and table[key].dtype == object
        }
        folders.write_text(run.folder / "export" / "tables" / f"{name}.csv", as_csv(table.assign(**lists)))
