"""The arms table: changes against the unedited RL model, pooled samples, and choices made on other problems."""

import math

import numpy as np
import pandas as pd

from entrance_lens.analysis import coverage
from entrance_lens.analysis.constants import Z_95, Z_POWER_80
from entrance_lens.analysis.store import BASE, RL, Run, derived

KEYS = ["kind", "window", "value"]
POOLED_SHARES = (0.25, 0.5, 0.75)
FINALISTS = 2


@derived
def measured(run: Run, measure: str) -> pd.DataFrame:
    """[problem, (kind, window, value)]: `pass_at_1`, or coverage in a unit."""
    table = run.table("arms")
    if "logit_mix" in set(table["kind"]):
        pooled = (_pooled(run, share) for share in POOLED_SHARES)
        table = pd.concat([table, *pooled]).drop_duplicates([*KEYS, "problem"])
    return table.pivot(index="problem", columns=KEYS, values=measure).sort_index(axis=1)


@derived
def change(run: Run, measure: str) -> pd.DataFrame:
    """As `measured`, less the unedited RL model's value."""
    return _less_rl(measured(run, measure))


def _less_rl(table: pd.DataFrame) -> pd.DataFrame:
    return table.sub(table[RL, "", 0.0], axis=0)


def complete(run: Run, table: pd.DataFrame) -> pd.DataFrame:
    """The arms that were measured on every problem. A sampled rival that lost had only the selection problems."""
    return table.loc[:, measured(run, "pass_at_1").notna().all()]


def kinds(run: Run) -> set[str]:
    return set(measured(run, "pass_at_1").columns.get_level_values("kind")) if "arms" in run.tables else set()


def _pooled(run: Run, share: float) -> pd.DataFrame:
    """A fixed share of each problem's samples from the base, and the rest from RL."""
    count = run.manifest["study"]["samples"]
    from_base = round(share * count)
    if "unit_probabilities" in run.tables:
        chances = run.table("unit_probabilities")
        p = chances.pivot(index=["problem", "unit", "label"], columns="checkpoint", values="probability")
        missed = (1 - p[BASE]).clip(lower=0) ** from_base * (1 - p[RL]).clip(lower=0) ** (count - from_base)
        table = (1 - missed).groupby(["problem", "unit"]).mean().unstack()
        solved = p.xs("canonical", level="unit").groupby("problem").sum()
        table["pass_at_1"] = (from_base * solved[BASE] + (count - from_base) * solved[RL]) / count
    else:
        samples = run.table("samples")
        samples = samples[samples["checkpoint"] == np.where(samples["sample"] < from_base, BASE, RL)]
        table = coverage.at_all_samples(samples, coverage.solutions(run))
    return table.reset_index().assign(kind="pooled", window="", value=from_base / count)


def split(run: Run, table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows of the selection problems, on which things are chosen, and of the others, which judge them."""
    selects = run.table("problems").set_index("problem")["selection"].reindex(table.index)
    return table[selects], table[~selects]


def projected_low(changes: np.ndarray, judges: int) -> float:
    """A value that the lower end of the interval on `judges` new problems will exceed four times in five."""
    if len(changes) < 2:
        return -math.inf
    noise = Z_95 / math.sqrt(max(judges, 1)) + Z_POWER_80 * math.sqrt(1 / max(judges, 1) + 1 / len(changes))
    return float(changes.mean() - noise * changes.std(ddof=1))


@derived
def best_blend(run: Run) -> tuple[str, float]:
    gains, _ = split(run, change(run, run.manifest["study"]["unit"])["blend"])
    return _ranked(run, gains, split(run, change(run, "pass_at_1")["blend"])[0])[0]


def screened(run: Run, measure: str) -> pd.DataFrame:
    """As `change`, from teacher forcing on the selection problems."""
    return _less_rl(run.table("screen").pivot(index="problem", columns=KEYS, values=measure).sort_index(axis=1))


def finalists(run: Run) -> list[tuple[str, float]]:
    """The blends of the screen that are worth sampling."""
    gains, costs = (screened(run, measure)["blend"] for measure in (run.manifest["study"]["unit"], "pass_at_1"))
    return _ranked(run, gains, costs)[:FINALISTS]


def _ranked(run: Run, gains: pd.DataFrame, costs: pd.DataFrame) -> list[tuple[str, float]]:
    """The blends likely to stay inside the pass@1 margin, by coverage; then the others, the closest first."""
    judges, margin = int((~run.table("problems")["selection"]).sum()), run.manifest["study"]["margin"]
    room = {blend: projected_low(own.to_numpy(), judges) + margin for blend, own in costs.items()}
    gain = gains.mean()
    return sorted(room, key=lambda blend: (0, -gain[blend]) if room[blend] > 0 else (1, -room[blend]))


def best_prompt(run: Run) -> tuple[str, float]:
    return split(run, change(run, run.manifest["study"]["unit"])["prompt"])[0].mean().idxmax()


def matched(run: Run, candidates: list[tuple[str, str, float]]) -> tuple[str, str, float]:
    """The candidate whose pass@1 on the selection problems is closest to the late blend's."""
    accuracy = split(run, measured(run, "pass_at_1"))[0].mean()
    return (accuracy[candidates] - accuracy["blend", "late", run.manifest["study"]["alpha"]]).abs().idxmin()


def frontier(accuracy: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """Which points no other point beats on both measures."""
    at_least = (accuracy[:, None] <= accuracy) & (covered[:, None] <= covered)
    better = (accuracy[:, None] < accuracy) | (covered[:, None] < covered)
    return np.logical_not((at_least & better).any(axis=1))
