"""The outcomes that a map can be of, each with its sampled gap and its slopes along the path."""

from functools import partial

import pandas as pd

from entrance_lens.analysis.maps import slopes
from entrance_lens.analysis.maps.slopes import CreditForFinding, Slopes, credit_for_a_mean
from entrance_lens.analysis.measures import coverage
from entrance_lens.runs.store import Run, derived

COVERAGE, PASS_AT_1, PASS_AT_K, LENGTH, CUT_OFF = "coverage", "pass_at_1", "pass_at_k", "length", "cut_off"
_MEANS = {PASS_AT_1: "correct", LENGTH: "tokens", CUT_OFF: "truncated"}
"""The outcomes that are the mean of a column."""


def of_solving(run: Run) -> dict[str, str]:
    """The outcomes of solving the problems that this task has, with the measure of each."""
    covered = {COVERAGE: run.manifest["study"]["unit"]} if coverage.enumerated(run) else {}
    return covered | ({PASS_AT_1: PASS_AT_1, PASS_AT_K: PASS_AT_K} if coverage.verified(run) else {})


def sampled_gap(run: Run, measure: str) -> pd.Series:
    """Base minus RL, from the two checkpoints' samples alone. The measure may be a unit of coverage."""
    if measure not in (LENGTH, CUT_OFF):
        return coverage.gap(coverage.sampled_outcome(run, measure))
    return coverage.gap(run.table("samples").groupby(["problem", "checkpoint"])[_MEANS[measure]].mean().unstack())


@derived
def slopes_of(run: Run, measure: str) -> Slopes:
    of_values = partial(slopes.slopes_of, run.table(slopes.TABLE), run.table("samples"))
    if measure in _MEANS:
        return of_values(lambda samples: samples[_MEANS[measure]].astype(float), credit_for_a_mean)
    if measure == PASS_AT_K:
        solved = CreditForFinding(lambda _: {"solved"})
        return of_values(lambda samples: samples["correct"].map({True: "solved", False: ""}), solved)
    listed = run.table("solutions").query(f"{measure} != ''").groupby("problem")[measure].agg(set)
    is_pooled = coverage.POOLED in run.table("solutions")
    found = CreditForFinding(lambda problem: None if is_pooled else listed.get(problem, set()))
    scale = None if coverage.is_a_count(run) else 1 / listed.map(len)
    return of_values(lambda samples: samples[measure].where(samples["correct"]).fillna(""), found, scale)


def integral_is_right(run: Run, measure: str) -> bool:
    return slopes_of(run, measure).agrees_with(sampled_gap(run, measure))
