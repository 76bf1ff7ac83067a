"""Figures for papers. `figure_table` gives the numbers behind one of a run's figures, and `plot` draws such a table."""

import pandas as pd

from entrance_lens.drawing.layout import plot
from entrance_lens.errors import InputError
from entrance_lens.report.telling import plots_of
from entrance_lens.runs.store import Run

__all__ = ["figure_names", "figure_table", "plot"]


def figure_names(run: Run) -> list[str]:
    """The names that `figure_table` takes for this run.

    Args:
        run: A finished run.
    """
    return list(plots_of(run))


def figure_table(run: Run, name: str) -> pd.DataFrame:
    """A row for each mark of the figure, with its estimate, interval and number of problems.

    Args:
        run: A finished run.
        name: One of `figure_names(run)`.
    """
    plots = plots_of(run)
    if name in plots:
        return plots[name].table(run)
    raise InputError(f"This run has no figure '{name}'. It has: {', '.join(figure_names(run))}.")
