"""Estimates and intervals for an experiment of one's own, by the methods that a study uses."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from entrance_lens.errors import InputError
from entrance_lens.stats.estimators import found_within
from entrance_lens.stats.intervals import Estimate, mean


def pass_at_k(correct: Iterable[bool], k: int) -> float:
    """The unbiased chance that k samples hold a correct one, from whether each of one problem's samples is.

    Args:
        correct: True or False for each sample.
        k: At most their number.

    >>> pass_at_k([True, False, False, False], k=2)
    0.5
    """
    flags = list(correct)
    if not all(isinstance(flag, bool | np.bool_ | int | np.integer) and flag in (0, 1) for flag in flags):
        raise InputError("pass_at_k takes True or False for each sample, such as a judgement's `correct`.")
    return float(found_within(sum(flags), len(flags), k)[-1])


def coverage_at_k(found: Iterable[Hashable | None], solutions: Collection[Hashable], k: int) -> float:
    """The unbiased share of one problem's `solutions` that k samples find.

    Args:
        found: The name of the solution that each sample wrote, and None for a wrong one.
        solutions: The names of all of the problem's.
        k: At most the number of samples.

    >>> coverage_at_k(["a", "a", "b", None], ["a", "b", "c", "d"], k=4)
    0.5
    """
    names = list(found)
    listed = set(solutions)
    hits = Counter(name for name in names if not (name is None or name is pd.NA or name != name))
    if not listed:
        raise InputError("A problem with no solutions has no coverage. Leave it out.")
    if unlisted := hits.keys() - listed:
        raise InputError(f"A sample found {unlisted.pop()!r}, which is not among the solutions. Name both alike.")
    return float(found_within(sorted(hits[name] for name in listed), len(names), k)[:, -1].mean())


def mean_interval(values: ArrayLike) -> Estimate:
    """The mean of one value for each problem, with a 95% bootstrap interval. `n` counts those that are not NaN.

    Args:
        values: One for each problem. Average a problem's samples first.

    >>> f"{mean_interval([0.2, 0.4, 0.6, 0.8]):.1f}"
    '0.5 [0.2, 0.8]'
    """
    return mean(_by_problem(values))


def paired_difference(first: ArrayLike, second: ArrayLike) -> Estimate:
    """The mean of first minus second over the same problems, with a 95% bootstrap interval.

    Two pandas Series are paired by their index, and anything else by position.

    Args:
        first: One value for each problem.
        second: Likewise.

    >>> f"{paired_difference([0.5, 0.7, 0.9], [0.4, 0.5, 0.6]):+.2f}"
    '+0.20 [+0.10, +0.30]'
    """
    if isinstance(first, pd.Series) and isinstance(second, pd.Series):
        if not (first.index.is_unique and second.index.is_unique and set(first.index) == set(second.index)):
            raise InputError("The two Series must have the same problems in their index, each once.")
        second = second.reindex(first.index)
    ours = _by_problem(first)
    theirs = _by_problem(second)
    if len(ours) != len(theirs):
        raise InputError(f"Paired values must be of the same problems, and there are {len(ours)} and {len(theirs)}.")
    return mean(ours - theirs)


def _by_problem(values: ArrayLike) -> np.ndarray:
    one_each = InputError("Give one value for each problem. Its samples are not independent, so average them first.")
    try:
        array = np.asarray(values, dtype=float)
    except (TypeError, ValueError):  # Text, or lists of unequal lengths.
        raise one_each from None
    if array.ndim != 1:
        raise one_each
    if np.isinf(array).any():
        raise InputError("A value is infinite, so the mean has no interval.")
    return array
