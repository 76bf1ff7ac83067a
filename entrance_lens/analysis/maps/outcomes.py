"""The outcomes that a map can be of, each with its sampled gap and its slopes along the path."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from entrance_lens.analysis.maps import slopes
from entrance_lens.analysis.maps.slopes import CreditForFinding, Slopes, credit_for_a_mean
from entrance_lens.analysis.measures import coverage
from entrance_lens.errors import InputError
from entrance_lens.runs.store import Run, derived

COVERAGE, PASS_AT_1, PASS_AT_K, LENGTH, CUT_OFF = "coverage", "pass_at_1", "pass_at_k", "length", "cut_off"
_MEANS = {PASS_AT_1: "correct", LENGTH: "tokens", CUT_OFF: "truncated"}
"""The outcomes that are the mean of a column."""


Outcome = str | Callable[[Any, str], float]
"""A name, or the user's function of a problem and a completion's text."""


def of_solving(run: Run) -> dict[str, str]:
    """The outcomes of solving the problems that this task has, with the measure of each."""
    covered = {COVERAGE: run.manifest["study"]["unit"]} if coverage.enumerated(run) else {}
    return covered | ({PASS_AT_1: PASS_AT_1, PASS_AT_K: PASS_AT_K} if coverage.verified(run) else {})


def sampled_gap(run: Run, measure: Outcome) -> pd.Series:
    """Base minus RL, from the two checkpoints' samples alone. The measure may be a unit of coverage."""
    if isinstance(measure, str) and measure not in (LENGTH, CUT_OFF):
        return coverage.gap(coverage.sampled_outcome(run, measure))
    samples = run.table("samples")
    return coverage.gap(coverage.by_problem(samples, _values(run, measure, samples)))


def _values(run: Run, measure: Outcome, samples: pd.DataFrame) -> pd.Series:
    """Each sample's, for an outcome that is their mean. A user's function gets the problem's row, as attributes."""
    if isinstance(measure, str):
        return samples[_MEANS[measure]].astype(float)
    problems = {}
    for row in run.table("problems").to_dict("records"):
        fields = {
            name: tuple(value.tolist()) if isinstance(value, np.ndarray) else value for name, value in row.items()
        }
        problems[row["problem"]] = SimpleNamespace(key=row["problem"], **fields)
    values = [measure(problems[key], text) for key, text in zip(samples["problem"], samples["completion"], strict=True)]
    for value in values:
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            raise InputError(f"An outcome must give each sample a finite number, and it gave {value!r}.")
    return pd.Series(values, samples.index, float)


@derived
def slopes_of(run: Run, measure: Outcome) -> Slopes:
    of_values = partial(slopes.slopes_of, run.table(slopes.TABLE), run.table("samples"))
    if callable(measure) or measure in _MEANS:
        return of_values(partial(_values, run, measure), credit_for_a_mean)
    if measure == PASS_AT_K:
        solved = CreditForFinding(lambda _: {"solved"})
        return of_values(lambda samples: samples["correct"].map({True: "solved", False: ""}), solved)
    listed = run.table("solutions").query(f"{measure} != ''").groupby("problem")[measure].agg(set)
    is_pooled = coverage.POOLED in run.table("solutions")
    found = CreditForFinding(lambda problem: None if is_pooled else listed.get(problem, set()))
    scale = None if coverage.is_a_count(run) else 1 / listed.map(len)
    return of_values(lambda samples: samples[measure].where(samples["correct"]).fillna(""), found, scale)


def credited_tokens(run: Run, measure: Outcome) -> pd.DataFrame:
    """The table of the path's tokens, with each sample's `credit`."""
    keys = ["problem", "t", "sample"]
    credits = run.table(slopes.TABLE)[keys].assign(credit=slopes_of(run, measure).credits)
    return run.table(slopes.TOKEN_TABLE).merge(credits, on=keys)


def integral_is_right(run: Run, measure: str) -> bool:
    return slopes_of(run, measure).agrees_with(sampled_gap(run, measure))
