"""Diversity with accuracy held equal. A checkpoint that is right less often finds fewer solutions for that alone."""

import numpy as np
import pandas as pd

from entrance_lens.analysis.measures import coverage
from entrance_lens.analysis.statistics.estimators import found_within, predicted_found
from entrance_lens.runs.store import BASE, RL, Run, derived


@derived
def labels_found(run: Run, column: str) -> pd.DataFrame:
    """[problem, checkpoint]: how many labels are expected among as many correct samples as the weaker one has."""
    samples = run.table("samples").query("checkpoint in (@BASE, @RL)")
    right = samples.groupby(["problem", "checkpoint"])["correct"].sum().unstack().dropna().astype(int)
    hits = samples[samples["correct"]].groupby(["problem", "checkpoint", column]).size()
    found, fewer = 0.0 * right, right.min(axis=1)
    for (problem, label), counts in hits.groupby(["problem", "checkpoint"]):
        if fewer.get(problem):
            found.at[problem, label] = found_within(counts, right.at[problem, label], fewer[problem])[:, -1].sum()
    return found


@derived
def coverage_gap(run: Run, unit: str) -> pd.Series:
    """Base minus RL. It is zero where one of them never solves the problem."""
    if coverage.is_exact(run):
        return coverage.gap(_predicted(run, unit))
    solutions = run.table("solutions")
    units = solutions[solutions[unit] != ""].groupby("problem")[unit].nunique()
    return (
        coverage.gap(labels_found(run, unit)) / (units.clip(upper=1) if coverage.is_a_count(run) else units)
    ).dropna()


def _predicted(run: Run, unit: str) -> pd.DataFrame:
    """The more accurate checkpoint's probabilities are scaled down to the other's pass@1 on that problem."""
    table = run.table("unit_probabilities")
    chances = table.pivot(index=["unit", "problem", "label"], columns="checkpoint", values="probability")[[BASE, RL]]
    accuracy = chances.loc["canonical"].groupby("problem").sum()
    scale = accuracy.rdiv(accuracy.min(axis=1), axis=0).replace(np.nan, 0.0)
    scaled = chances.loc[unit].mul(scale, level="problem")
    return predicted_found(scaled, run.manifest["study"]["samples"]).groupby("problem").mean()
