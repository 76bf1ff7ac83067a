"""Whether a mean over problems is clearly above or below zero, even where few problems differ.

A bootstrap cannot draw a value that no problem showed. With four problems above zero and the rest at zero, it never
draws a negative mean, although four tosses of a coin agree one time in sixteen. So a sign is clear only if the interval
and a paired sign-flip test both say so.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from entrance_lens.analysis.statistics.intervals import (
    DRAWS,
    MAX_RESAMPLED,
    MIN_PROBLEMS,
    Estimate,
    allowing_for_unseen,
    mean,
    present,
)

LEVEL = 0.025
"""On each side."""
MAX_ENUMERATED = 13
"""With so few values that are not zero, every pattern of signs is counted."""
TIE = 1e-9


@dataclass(frozen=True)
class Tested:
    estimate: Estimate
    p_value: float
    """One-sided, in the estimate's own direction."""

    @property
    def above(self) -> bool:
        return self.estimate.low > 0 and self.p_value <= LEVEL

    @property
    def below(self) -> bool:
        return self.estimate.high < 0 and self.p_value <= LEVEL

    @property
    def is_clear(self) -> bool:
        """Whether it is above or below zero, on enough problems to say so."""
        return self.estimate.n >= MIN_PROBLEMS and (self.above or self.below)

    @property
    def verb(self) -> str:
        """For a sentence that goes on "from one value to another"."""
        return "goes" if not self.is_clear else "rises" if self.above else "falls"


def tested(values: ArrayLike) -> Tested:
    """Of one value for each problem. Those with no value are left out."""
    values = present(values)
    return Tested(paired_change(values), sign_flip(values))


def paired_change(values: ArrayLike) -> Estimate:
    """The mean with the interval that a verdict gives it, which the verdict's figure must show too.

    Where most problems have one value, unseen ones may differ from it as much as the others do. If none does, Clopper
    and Pearson's bound says how many may, and each is taken to differ by 1, as a share can.
    """
    values = present(values)
    found = mean(values)
    if found.n < 2:
        return found
    apart = values - np.median(values)
    if not len(apart := apart[np.abs(apart) > TIE]):
        unseen = 1 - LEVEL ** (1 / found.n)
        return replace(found, low=found.estimate - unseen, high=found.estimate + unseen)
    if 2 * len(apart) >= found.n or found.n < MIN_PROBLEMS:
        return found
    return allowing_for_unseen(found, float(np.sqrt((apart**2).mean())))


def sign_flip(values: np.ndarray) -> float:
    """The chance of a sum this far out on this side, if each value's sign were the toss of a coin.

    >>> sign_flip(np.array([0.5, 0.1, 0.2, 0.3, 0.0, 0.0]))
    0.0625
    """
    values = values[np.abs(values) > TIE]
    if len(values) > MAX_RESAMPLED:
        values = np.bincount(np.arange(len(values)) % MAX_RESAMPLED, values)
    sums = _signs(len(values)) @ values
    return float(np.mean(sums >= abs(values.sum()) - TIE))


def _signs(count: int) -> np.ndarray:
    """[pattern, value]."""
    if count <= MAX_ENUMERATED:
        return 1.0 - 2 * (np.arange(2**count)[:, None] >> np.arange(count) & 1)
    return _random_signs()[:count].T


@lru_cache(maxsize=1)
def _random_signs() -> np.ndarray:
    """[value, pattern]. The first two patterns are all of one sign, so the observed one is always counted."""
    signs = 1 - 2 * np.random.default_rng(0).integers(2, size=(MAX_RESAMPLED, DRAWS), dtype=np.int8)
    signs[:, 0], signs[:, 1] = 1, -1
    return signs
