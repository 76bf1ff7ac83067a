"""Tables as CSV and LaTeX, in which users' and models' text stays text."""

import re

import numpy as np
import pandas as pd

from entrance_lens import folders
from entrance_lens.figures.catalogue import figure_names, figure_table
from entrance_lens.report import latex
from entrance_lens.runs.store import Run

_FORMULA = re.compile(r"^(?=\s*[-=+@]|[\t\r])(?!-[0-9.]+$)")
_DRAWING = ["mark", "look", "scale"]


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

    write("claims", run.claims.reset_index(), latex.claims_table(run.claims))
    write("measures", run.measures.reset_index(), latex.measures_table(run.measures))
    for name in figure_names(run):
        table = figure_table(run, name)
        write(name, table.drop(columns=_DRAWING, errors="ignore"), latex.figure_tables(table))
    for name in run.tables:
        table = run.table(name)
        arrays = [key for key in table if len(table) and isinstance(table[key].iloc[0], np.ndarray)]
        write(f"tables/{name}", table.assign(**{key: table[key].map(lambda own: str(own.tolist())) for key in arrays}))
