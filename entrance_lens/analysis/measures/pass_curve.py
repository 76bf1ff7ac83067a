"""pass@k of the base and of RL for every k, with a band for RL minus base that holds for all k at once."""

from typing import Any

import pandas as pd

from entrance_lens.analysis.measures import coverage
from entrance_lens.analysis.statistics.bands import simultaneous_band
from entrance_lens.runs.store import BASE, RL, Run, derived

COLUMNS = ["k", "base", "rl", "difference", "low", "high", "n"]
"""`difference` is RL minus base, `low` and `high` are its band, and `n` counts the problems."""


@derived
def pass_curve(run: Run) -> pd.DataFrame:
    """A row for each k. All rows are of the same problems: those with enough samples from both checkpoints.

    It is empty if there are none, or no verifier. One checkpoint alone has only `base`.
    """
    if not coverage.verified(run):
        return pd.DataFrame(columns=COLUMNS)
    return _compared(coverage.curves(run), run.manifest["study"]["samples"])


def has_band(run: Run) -> bool:
    """Whether there is one, over more than one k."""
    return bool(pass_curve(run)["low"].notna().sum() > 1)


def curve_entries(run: Run) -> list[dict[str, Any]]:
    """The summary's `pass_at_k_curve`."""
    return pass_curve(run).to_dict("records")


def _compared(curves: pd.DataFrame, largest_k: int) -> pd.DataFrame:
    base = _by_problem(curves, BASE, largest_k)
    if not (curves["checkpoint"] == RL).any():
        alone = pd.DataFrame({"k": base.columns, "base": base.mean().to_numpy(), "n": len(base)})
        return alone.reindex(columns=COLUMNS)
    base, rl = base.align(_by_problem(curves, RL, largest_k), join="inner", axis="index")
    if base.empty:
        return pd.DataFrame(columns=COLUMNS)
    band = simultaneous_band((rl - base).to_numpy())
    values = [base.columns, base.mean().to_numpy(), rl.mean().to_numpy(), *band, len(base)]
    return pd.DataFrame(dict(zip(COLUMNS, values, strict=True)))


def _by_problem(curves: pd.DataFrame, label: str, largest_k: int) -> pd.DataFrame:
    """[problem, k], of the problems that have a value at every k."""
    rows = curves[(curves["checkpoint"] == label) & (curves["k"] <= largest_k)]
    table = rows.pivot(index="problem", columns="k", values="pass")
    return table.reindex(columns=range(1, largest_k + 1)).dropna()
