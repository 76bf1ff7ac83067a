"""Whether a mean over problems is clearly above or below zero, even where few problems differ.

A bootstrap cannot draw a value that no problem showed. With four problems above zero and the rest at zero, it never
draws a negative mean, although four tosses of a coin agree one time in sixteen. So a sign is clear only if the interval
and a paired sign-flip test both say so.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from entrance_lens.stats.intervals import (
    DRAWS,
    MAX_RESAMPLED,
    MIN_PROBLEMS,
    TIE,
    Z_95,
    Z_POWER_80,
    Estimate,
    allowing_for_unseen,
    mean,
    present,
)

Key = TypeVar("Key")
LEVEL = 0.025
"""On each side."""
MAX_ENUMERATED = 13
"""With so few values that are not zero, every pattern of signs is counted."""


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


def tested(values: ArrayLike) -> Tested:
    """Of one value for each problem. Those with no value are left out."""
    values = present(values)
    return Tested(mean(values), sign_flip(values))


def clear_leader(parts: Mapping[Key, Any], step_size: float = 0.0) -> Key | None:
    """The largest part, in the direction of their sum, if the interval of its lead over each other excludes zero.

    Each part has a value for each problem. Without that lead it may be largest by chance, and would be overstated.
    """
    direction = np.sign(sum(np.nanmean(values) for values in parts.values()))
    first, *others = sorted(parts, key=lambda key: -direction * np.nanmean(parts[key]))
    leads = (allowing_for_unseen(mean(parts[first] - parts[other]), step_size) for other in others)
    return first if all(lead.n >= MIN_PROBLEMS and lead.excludes_zero for lead in leads) else None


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


def projected_low(changes: np.ndarray, judges: int) -> float:
    """A value that the lower end of the interval on `judges` new problems will exceed four times in five."""
    if len(changes) < 2:
        return -math.inf
    noise = Z_95 / math.sqrt(max(judges, 1)) + Z_POWER_80 * math.sqrt(1 / max(judges, 1) + 1 / len(changes))
    return float(changes.mean() - noise * changes.std(ddof=1))


def ranked(gains: pd.DataFrame, costs: pd.DataFrame, margin: float, judges: int) -> list[Any]:
    """The blends likely to stay inside the margin, by gain; then the others, the closest first.

    Both tables are [problem, blend] changes against RL: in diversity, and in pass@1.
    """
    room = {blend: projected_low(changes.to_numpy(), judges) + margin for blend, changes in costs.items()}
    gain = dict(gains.mean().items())

    def place(blend: Hashable) -> tuple[int, float]:
        return (0, -gain[blend]) if room[blend] > 0 else (1, -room[blend])

    return sorted(room, key=place)
