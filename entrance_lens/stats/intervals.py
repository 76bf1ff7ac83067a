"""95% intervals from a bootstrap over problems.

One set of resamples serves every estimate of a given size, so differences between columns are paired. The
percentiles are widened by Student's t, since a plain percentile interval is too narrow for few problems. For a
mean, the end toward which the values are skewed moves further out, as in BCa. The other end stays: BCa would pull it
in, which overstates the evidence when a few problems carry the whole effect.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

DRAWS = 10_000
MAX_RESAMPLED = 1_000
"""More problems are resampled in this many random groups, which gives the same spread in bounded memory."""
MIN_PROBLEMS = 20
"""With fewer problems, nothing is concluded from an interval."""
TIE = 1e-9
Z_95, Z_POWER_80 = 1.96, 0.84


@dataclass(frozen=True)
class Estimate:
    """A number with its 95% interval. It formats as one, as in `f"{found:+.2f}"`.

    Args:
        estimate: NaN if it is not defined.
        low: NaN if there is no interval.
        high: Likewise.
    """

    estimate: float
    low: float
    high: float
    n: int
    """The number of problems behind it."""

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Estimate":
        """From its entry in a summary, where an undefined number is null."""
        estimate, low, high = (math.nan if values[key] is None else values[key] for key in ("estimate", "low", "high"))
        return cls(estimate, low, high, values["n"])

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def __format__(self, spec: str) -> str:
        """An estimate that rounds to zero has no minus. A bound keeps it, to show on which side of zero it lies.

        >>> f"{Estimate(-0.002, -0.004, 0.05, 30):.0%}"
        '0% [-0%, 5%]'
        """
        spec = spec or ".3f"
        estimate = format(self.estimate, spec.replace(".", "z."))
        if math.isnan(self.estimate):
            return "undefined"
        if math.isnan(self.low):
            return f"{estimate} (no interval)"
        return f"{estimate} [{self.low:{spec}}, {self.high:{spec}}]"


UNDEFINED = Estimate(math.nan, math.nan, math.nan, 0)


def as_bounded(found: Estimate, most: float, spec: str) -> str:
    """As text, for a search that stopped at `most`. A value that is not finite lies somewhere beyond that.

    >>> as_bounded(Estimate(12, 5, math.inf, 100), 64, ".0f")
    '12 [5, over 64]'
    """
    estimate, low, high = (
        f"{x:{spec}}" if math.isfinite(x) else f"over {most:{spec}}" for x in (found.estimate, found.low, found.high)
    )
    return f"{estimate} [{low}, {high}]" if math.isfinite(found.low) else estimate


def mean(values: ArrayLike, scale: float = 1.0) -> Estimate:
    """The mean over problems. Those with no value are left out, and `n` says how many remain.

    A bootstrap cannot draw a value that no problem showed. So where most problems have one value, unseen ones may
    differ from it as the others do. If none differs, Clopper and Pearson's bound says how many may, each by `scale`.
    Values that all lie between -1 and 1 are taken for differences of shares, and the interval stays there too.
    """
    values = present(values)
    if not len(values):
        return UNDEFINED
    centred = values - values.mean()
    spread = (centred**2).sum() ** 1.5
    acceleration = (centred**3).sum() / (6 * spread) if spread else 0.0
    found = _interval(values.mean(), _resampled_means(values), len(values), acceleration)

    apart = values - np.median(values)
    apart = apart[np.abs(apart) > TIE * scale]
    if not len(apart):
        found = _if_all_agree(found, scale)
    elif 2 * len(apart) < found.n and found.n >= MIN_PROBLEMS:
        found = allowing_for_unseen(found, float(np.sqrt((apart**2).mean())))
    return within(found, -1, 1) if np.abs(values).max() <= 1 else found


def within(found: Estimate, least: float, most: float) -> Estimate:
    """With an interval that stays in the measure's range."""
    low, high = np.clip([found.low, found.high], min(least, found.estimate), max(most, found.estimate)).tolist()
    return replace(found, low=low, high=high)


def _if_all_agree(found: Estimate, scale: float = 1.0) -> Estimate:
    """With Clopper and Pearson's bound on the share of problems that may differ, each by `scale`."""
    if found.n < 2:
        return found
    reach = scale * (1 - 0.025 ** (1 / found.n))
    return replace(found, low=found.estimate - reach, high=found.estimate + reach)


def in_order(values: ArrayLike) -> np.ndarray:
    """Values by problem are sorted by it. Resamples go by place, and one measure must have one interval."""
    if isinstance(values, pd.Series) and values.index.name == "problem":
        return np.asarray(values.array, dtype=float)[np.argsort(values.index.to_numpy(object), kind="stable")]
    return np.asarray(values, dtype=float)


def present(values: ArrayLike) -> np.ndarray:
    """As `in_order`, without the problems that have no value."""
    values = in_order(values)
    return values[~np.isnan(values)]


def share(values: ArrayLike) -> Estimate:
    """The `mean` of values that cannot be negative, such as shares, counts and entropies."""
    return within(mean(values), 0, math.inf)


def ratio(top: ArrayLike, bottom: ArrayLike) -> Estimate:
    """The ratio of two means over the same problems. It has no interval if the lower one's includes zero."""
    both_named = all(isinstance(values, pd.Series) and values.index.name == "problem" for values in (top, bottom))
    top, bottom = (in_order(values if both_named else np.asarray(values)) for values in (top, bottom))
    known = ~np.isnan(top + bottom)
    top = top[known]
    bottom = bottom[known]
    under = mean(bottom)
    value = top.mean() / under.estimate if len(top) and under.estimate else math.nan
    if not under.excludes_zero:
        return Estimate(float(value), math.nan, math.nan, len(top))
    with np.errstate(divide="ignore", invalid="ignore"):
        found = _interval(value, _resampled_means(top) / _resampled_means(bottom), len(top))
    if found.high - found.low > TIE:
        return found
    is_a_part = bool(((top >= 0) & (top <= bottom)).all())
    return within(_if_all_agree(found), 0, 1) if is_a_part else _if_all_agree(found)


def allowing_for_unseen(found: Estimate, size: float) -> Estimate:
    """For a mean of values that are mostly zero, whose bootstrap cannot draw a value that no problem showed.

    Each end moves out by the variance of two more problems, at plus and minus `size`. Agresti and Min's interval for
    paired proportions does the like. With many problems, or few zeros, little changes.
    """
    if math.isnan(found.low) or not size:
        return found
    extra = _widened(found.n)[1] * math.sqrt(2) * size / found.n
    below, above = (math.hypot(end - found.estimate, extra) for end in (found.low, found.high))
    return replace(found, low=found.estimate - below, high=found.estimate + above)


def statistic(values: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> Estimate:
    """A function of the means of [problem, ...] values, which takes a leading axis of resamples. It may be infinite.

    Where every resample gives one value, as a search over a grid may, there is no interval.
    """
    if len(values) < 2:
        return Estimate(float(function(values[0])), math.nan, math.nan, 1) if len(values) else UNDEFINED
    columns = values.reshape(len(values), -1).T
    resampled = function(np.stack(list(map(_resampled_means, columns)), axis=1).reshape(-1, *values.shape[1:]))
    estimate = float(function(values.mean(axis=0)))
    known = resampled[~np.isnan(resampled)]
    if math.isnan(estimate):
        return Estimate(estimate, math.nan, math.nan, len(values))
    low, high = np.quantile(known, special.ndtr(_widened(len(values))), method="inverted_cdf")
    if low == high == estimate:
        return Estimate(estimate, math.nan, math.nan, len(values))
    return Estimate(estimate, float(min(low, estimate)), float(max(high, estimate)), len(values))


def crossed(values: ArrayLike) -> Estimate:
    """The mean of [seed, problem] values, with Welch's t interval for other seeds and other problems at once.

    The noise of single values counts in both variances, so it is a little wide. With one seed it is `mean`.
    """
    values = np.asarray(values, dtype=float)
    values = values[:, ~np.isnan(values).any(axis=0)]
    if min(values.shape) < 2:
        return mean(values.mean(axis=0))
    sizes = np.array(values.shape)
    variances = np.array([values.mean(axis=1).var(ddof=1), values.mean(axis=0).var(ddof=1)]) / sizes
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum() if variances.sum() > 1e-24 else 1
    reach = special.stdtrit(freedom, 0.975) * math.sqrt(variances.sum())
    found = Estimate(float(values.mean()), float(values.mean() - reach), float(values.mean() + reach), int(sizes[1]))
    found = found if reach > TIE else _if_all_agree(found)
    return within(found, -1, 1) if np.abs(values).max() <= 1 else found


def crossed_share(values: ArrayLike) -> Estimate:
    """The `crossed` mean of values from 0 to 1."""
    return within(crossed(values), 0, 1)


def crossed_ratio(top: ArrayLike, bottom: ArrayLike) -> Estimate:
    """The ratio of two `crossed` means, by the delta method. It has no interval if the lower one's includes zero."""
    top = np.asarray(top, dtype=float)
    bottom = np.asarray(bottom, dtype=float)
    over = crossed(top)
    under = crossed(bottom)
    value = over.estimate / under.estimate if under.estimate else math.nan
    if not under.excludes_zero:
        return Estimate(value, math.nan, math.nan, over.n)
    return crossed(value + (top - value * bottom) / under.estimate)


def across_seeds(values: ArrayLike) -> Estimate:
    """The mean of a few independent runs, with a Student's t interval. Here `n` counts the runs."""
    values = np.asarray(values, dtype=float)
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return mean(values)
    reach = special.stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / math.sqrt(len(values))
    reach = reach if reach > TIE else math.nan
    return Estimate(float(values.mean()), float(values.mean() - reach), float(values.mean() + reach), len(values))


def means_by(
    table: pd.DataFrame, keys: list[str], column: str, by: Callable[[ArrayLike], Estimate] = mean
) -> pd.DataFrame:
    """`keys`, then the estimate, interval and n of a column that has one row for each key and problem."""
    by_problem = "problem" in table and "problem" not in keys
    groups = (table.set_index("problem") if by_problem else table).groupby(keys, sort=False)[column]
    rows = [dict(zip(keys, key, strict=True)) | vars(by(values)) for key, values in groups]
    return pd.DataFrame(rows, columns=[*keys, "estimate", "low", "high", "n"])


def _interval(estimate: float, resampled: np.ndarray, n: int, acceleration: float = 0.0) -> Estimate:
    if n < 2:
        return Estimate(float(estimate), math.nan, math.nan, n)
    # For a mean, BCa's bias correction equals its acceleration to first order.
    outward = np.array([min(acceleration, 0), max(acceleration, 0)])
    z = outward + _widened(n)
    levels = special.ndtr(outward + z / np.maximum(1 - outward * z, 1e-9))
    low, high = np.quantile(resampled[np.isfinite(resampled)], levels)
    return Estimate(float(estimate), float(min(low, estimate)), float(max(high, estimate)), n)


def _widened(n: int) -> np.ndarray:
    """The normal scores of an interval's two ends, moved out by Student's t for n problems."""
    return math.sqrt(n / (n - 1)) * special.stdtrit(n - 1, [0.025, 0.975])


def _resampled_means(values: np.ndarray) -> np.ndarray:
    if len(values) <= MAX_RESAMPLED:
        return _counts(len(values)) @ values / len(values)
    groups = np.random.default_rng(0).permutation(len(values)) % MAX_RESAMPLED
    counts = _counts(MAX_RESAMPLED)
    return counts @ np.bincount(groups, values) / (counts @ np.bincount(groups))


@lru_cache(maxsize=3)
def _counts(n: int) -> np.ndarray:
    """[draw, problem]: how often each problem is in each resample."""
    return np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), DRAWS).astype(float)
