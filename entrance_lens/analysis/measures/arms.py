"""The arms table: changes against the unedited RL model, pooled samples, and choices made on other problems."""

import numpy as np
import pandas as pd

from entrance_lens.analysis.measures import coverage
from entrance_lens.analysis.statistics import margin
from entrance_lens.runs.store import BASE, RL, Run, as_it_is, derived

KEYS = ["kind", "window", "value"]
POOLED_SHARES = (0.25, 0.5, 0.75)


@derived
def measured(run: Run, measure: str) -> pd.DataFrame:
    """[problem, (kind, window, value)]: `pass_at_1`, or coverage in a unit."""
    table = run.table("arms")
    if "logit_mix" in set(table["kind"]):
        pooled = (_pooled(run, share) for share in POOLED_SHARES)
        table = pd.concat([table, *pooled]).drop_duplicates([*KEYS, "problem"])
    return coverage.in_its_units(run, table).pivot(index="problem", columns=KEYS, values=measure).sort_index(axis=1)


@derived
def change(run: Run, measure: str) -> pd.DataFrame:
    """As `measured`, less the unedited RL model's value."""
    table = measured(run, measure)
    return table.sub(table[RL, "", 0.0], axis=0)


def complete(run: Run, table: pd.DataFrame) -> pd.DataFrame:
    """The arms that were measured on every problem. A sampled rival that lost had selection problems only."""
    return table.loc[:, measured(run, "pass_at_1").notna().all()]


def diversity_measure(run: Run) -> str:
    """What a blend must restore. With no coverage it is pass@k if that can be had, since damage raises entropy too."""
    lacks_it = "arms" in run.tables and "pass_at_k" not in run.table("arms")
    by_pass_at_k = not coverage.enumerated(run) and coverage.verified(run) and not lacks_it
    return "pass_at_k" if by_pass_at_k else run.manifest["study"]["unit"]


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


@derived
def best_blend(run: Run) -> tuple[str, float]:
    """Among those that were measured on every problem."""
    run = as_it_is(run)
    study, judges = run.manifest["study"], int((~run.table("problems")["selection"]).sum())
    gains, costs = (split(run, complete(run, change(run, name))["blend"])[0] for name in (study["unit"], "pass_at_1"))
    return margin.ranked(gains, costs, study["margin"], judges)[0]


def best_prompt(run: Run) -> tuple[str, float]:
    run = as_it_is(run)
    return split(run, change(run, run.manifest["study"]["unit"])["prompt"])[0].mean().idxmax()


def frontier(accuracy: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """Which points no other point beats on both measures."""
    at_least = (accuracy[:, None] <= accuracy) & (covered[:, None] <= covered)
    better = (accuracy[:, None] < accuracy) | (covered[:, None] < covered)
    return np.logical_not((at_least & better).any(axis=1))
