"""A 95% band for the difference of two pass@k curves, which holds for all k at once.

With an interval for each k, a reader who looks along the curve finds one that excludes zero far more often than one
time in twenty. The band is as many standard errors wide as the largest error over all k, in 95% of the resamples of
the problems: a studentised sup-t bootstrap.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

LEVEL = 0.95
DRAWS = 4_000
DRAWS_AT_ONCE = 200
MOST_KS = 512
"""With more, the largest error is sought on a geometric grid. Neighbouring k then have nearly the same."""


class Band(NamedTuple):
    """Each has a value for each k."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


def simultaneous_band(differences: np.ndarray) -> Band:
    """From each problem's difference in pass@k, as [problem, k] for k from 1 up. One problem gives no band."""
    problems, largest_k = differences.shape
    estimate = differences.mean(axis=0)
    if problems < 2:
        return Band(estimate, np.full(largest_k, np.nan), np.full(largest_k, np.nan))
    residuals = differences - estimate
    # At a large k few problems differ, or none, and no resample can show one that was not seen. So the variance gets
    # that of one more problem, with a single correct sample in one checkpoint: k samples hold it with this chance.
    unseen = np.arange(1, largest_k + 1) / largest_k
    standard_error = _standard_error((residuals**2).sum(axis=0) + unseen, problems)
    reach = _critical_value(residuals, unseen) * standard_error
    return Band(estimate, (estimate - reach).clip(min=-1), (estimate + reach).clip(max=1))


def _critical_value(residuals: np.ndarray, unseen: np.ndarray) -> float:
    """Never less than that of Student's interval for a single k."""
    problems, largest_k = residuals.shape
    if largest_k > MOST_KS:
        grid = np.unique(np.geomspace(1, largest_k, MOST_KS).round().astype(int)) - 1
        residuals = residuals[:, grid]
        unseen = unseen[grid]
    squares = residuals**2
    generator = np.random.default_rng(0)
    largest_errors = []
    for _ in range(DRAWS // DRAWS_AT_ONCE):
        times_drawn = generator.multinomial(problems, np.full(problems, 1 / problems), DRAWS_AT_ONCE).astype(float)
        errors = times_drawn @ residuals / problems
        sums_of_squares = times_drawn @ squares - problems * errors**2
        standard_errors = _standard_error(sums_of_squares + unseen, problems)
        largest_errors.append((np.abs(errors) / standard_errors).max(axis=1))
    for_one_k = special.stdtrit(problems - 1, (1 + LEVEL) / 2)
    return float(max(np.quantile(largest_errors, LEVEL), for_one_k))


def _standard_error(sum_of_squares: np.ndarray, problems: int) -> np.ndarray:
    return np.sqrt(sum_of_squares / (problems * (problems - 1)))
