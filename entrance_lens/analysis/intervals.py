"""95% intervals from a bootstrap over problems.

One set of resamples serves every estimate of a given size, so differences between columns are paired. The
percentiles are widened by Student's t (the expanded percentile interval), since a plain percentile interval
is too narrow for few problems.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

DRAWS = 10_000
MIN_PROBLEMS = 20
"""With fewer problems, nothing is concluded from an interval."""


@dataclass(frozen=True)
class Estimate:
    estimate: float
    low: float
    high: float
    n: int
    """The number of problems behind it."""

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        if math.isnan(self.estimate):
            return "undefined"
        if math.isnan(self.low):
            return f"{self.estimate:{spec}} (no interval)"
        return f"{self.estimate:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def mean(values: ArrayLike) -> Estimate:
    """The mean over problems. Those with no value are left out, and `n` says how many remain."""
    values = np.asarray(values, dtype=float)
    values = values[~np.isnan(values)]
    if not len(values):
        return Estimate(math.nan, math.nan, math.nan, 0)
    return _interval(values.mean(), _resampled_means(values), len(values))


def ratio(top: ArrayLike, bottom: ArrayLike) -> Estimate:
    """The ratio of two means over the same problems. It has no interval if the lower one's includes zero."""
    top, bottom = np.asarray(top, dtype=float), np.asarray(bottom, dtype=float)
    known = ~np.isnan(top + bottom)
    top, bottom = top[known], bottom[known]
    under = mean(bottom)
    value = top.mean() / under.estimate if len(top) and under.estimate else math.nan
    if not (under.low > 0 or under.high < 0):
        return Estimate(float(value), math.nan, math.nan, len(top))
    with np.errstate(divide="ignore", invalid="ignore"):
        return _interval(value, _resampled_means(top) / _resampled_means(bottom), len(top))


def means_by(table: pd.DataFrame, keys: list[str], column: str) -> pd.DataFrame:
    """`keys`, then the estimate, interval and n of a column that has one row for each key and problem."""
    groups = table.groupby(keys, sort=False)[column]
    rows = [dict(zip(keys, key, strict=True)) | vars(mean(values)) for key, values in groups]
    return pd.DataFrame(rows, columns=[*keys, "estimate", "low", "high", "n"])


def _interval(estimate: float, resampled: np.ndarray, n: int) -> Estimate:
    if n < 2:
        return Estimate(float(estimate), math.nan, math.nan, n)
    tail = special.ndtr(math.sqrt(n / (n - 1)) * special.stdtrit(n - 1, 0.025))
    low, high = np.quantile(resampled[np.isfinite(resampled)], [tail, 1 - tail])
    return Estimate(float(estimate), float(min(low, estimate)), float(max(high, estimate)), n)


def _resampled_means(values: np.ndarray) -> np.ndarray:
    return _counts(len(values)) @ values / len(values)


@lru_cache(maxsize=4)
def _counts(n: int) -> np.ndarray:
    """[draw, problem]: how often each problem is in each resample."""
    return np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), DRAWS).astype(float)
