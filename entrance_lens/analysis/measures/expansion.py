"""Whether training found new solutions or sharpened old ones, and how far the trade of entropy for accuracy can go."""

from collections import Counter
from functools import partial

import numpy as np
import pandas as pd

from entrance_lens.analysis.statistics.intervals import Estimate, statistic

MIN_LAW_POINTS = 3
MOST_KS = 512
"""With more samples, the crossover is sought on a geometric grid."""
SHARES = ("gained", "lost")
"""The columns of `gained_and_lost` that lie between 0 and 1."""


def crossover(base: pd.DataFrame, trained: pd.DataFrame) -> Estimate:
    """From [problem, k] tables of pass@k: the least k from which the base is level or ahead at every larger k.

    It is infinite where the trained model still leads at the largest k, and 1 where it never leads.
    """
    lead = (trained - base).dropna()
    if lead.shape[1] > MOST_KS:
        lead = lead[np.unique(np.geomspace(1, lead.shape[1], MOST_KS).round().astype(int))]

    def first(means: np.ndarray) -> np.ndarray:
        level_from_here = np.flip(np.logical_and.accumulate(np.flip(means <= 1e-12, -1), -1), -1)
        return np.append(lead.columns, np.inf)[(~level_from_here).sum(-1)]

    return statistic(lead.to_numpy(), first)


def gained_and_lost(base: pd.DataFrame, trained: pd.DataFrame, units: pd.Series | None = None) -> pd.DataFrame:
    """By problem, from two samples tables: whether it, or what share of its `units` families, is found by one alone.

    Two draws from one model also differ. So `gained_beyond_chance` sets the trained model's odd samples against the
    base's even ones, and takes away what the base's own odd samples gain over them; `lost_beyond_chance` likewise.
    """
    keys = ["problem"] if units is None else ["problem", "family"]
    problems = base.groupby("problem").size().index.intersection(trained["problem"].unique())

    def found_in_halves(samples: pd.DataFrame) -> list[set[tuple]]:
        right = samples.loc[samples["correct"], ["sample", *keys]].dropna()
        rows, halves = right[keys].to_numpy(object), right["sample"].to_numpy() % 2
        return [set(map(tuple, rows[halves == half])) for half in (0, 1)]

    def only(one: set[tuple], other: set[tuple]) -> pd.Series:
        counts = Counter(problem for problem, *_ in one - other)
        found = pd.Series([counts[problem] for problem in problems], problems, float)
        return found if units is None else found / units.reindex(problems)

    (even, odd), (after_even, after) = found_in_halves(base), found_in_halves(trained)
    return pd.DataFrame(
        {
            "gained": only(after_even | after, even | odd),
            "lost": only(even | odd, after_even | after),
            "gained_beyond_chance": only(after, even) - only(odd, even),
            "lost_beyond_chance": only(even, after) - only(even, odd),
        }
    )


def token_entropy(entropies: pd.DataFrame) -> pd.Series:
    """By checkpoint and problem, from the `entropy` table: the mean over all sampled tokens."""
    sums = entropies.assign(total=entropies["tokens"] * entropies["entropy"]).groupby(["checkpoint", "problem"])
    return sums["total"].sum() / sums["tokens"].sum()


def entropy_law(accuracy: pd.DataFrame, entropy: pd.DataFrame) -> dict[str, Estimate]:
    """The least-squares R = -a exp(H) + b over [problem, checkpoint] tables. The ceiling, b - a, is R at H = 0."""
    both = np.stack([accuracy.to_numpy(), entropy.loc[accuracy.index, accuracy.columns].to_numpy()], axis=1)
    return {name: statistic(both, partial(_fitted, name)) for name in ("a", "b", "ceiling", "r_squared")}


def _fitted(name: str, means: np.ndarray) -> np.ndarray:
    return fit_law(means)[name]


@np.errstate(divide="ignore", invalid="ignore")
def fit_law(means: np.ndarray) -> dict[str, np.ndarray]:
    """From [..., accuracy or entropy, checkpoint]."""
    r, x = means[..., 0, :], np.exp(means[..., 1, :])
    dr, dx = r - r.mean(-1, keepdims=True), x - x.mean(-1, keepdims=True)
    a = -(dr * dx).sum(-1) / (dx**2).sum(-1)
    b = r.mean(-1) + a * x.mean(-1)
    return {"a": a, "b": b, "ceiling": b - a, "r_squared": a**2 * (dx**2).sum(-1) / (dr**2).sum(-1)}
