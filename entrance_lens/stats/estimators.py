"""Estimators for one problem's samples."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from entrance_lens.errors import InputError


def found_within(hits: ArrayLike, samples: int, k: int) -> np.ndarray:
    """[..., k]: the unbiased chance that 1, 2, ... k samples hold a hit, from `hits` among `samples`.

    With correct samples as hits it is pass@k. Its mean over a problem's units is coverage@k.

    >>> found_within(1, samples=4, k=4).tolist()
    [0.25, 0.5, 0.75, 1.0]
    """
    if not 1 <= k <= samples:
        raise InputError(f"pass@{k} and coverage@{k} cannot be estimated from {samples} samples. Draw more.")
    left = samples - np.arange(k)
    misses = (left - np.asarray(hits)[..., None]).clip(min=0)
    return 1 - np.cumprod(misses / left, axis=-1)


def predicted_found(chance: Any, samples: int) -> Any:
    """The chance that so many samples hold a hit, from an array or a series of chances for one sample."""
    return 1 - (1 - chance.clip(0, 1)) ** samples


def found_within_strata(hits: ArrayLike, each: int) -> np.ndarray:
    """[..., k] for every k, from [..., member] hits among `each` samples a member, with equal shares of the k.

    Where the members do not divide k, a random subset of them gives one sample more.

    >>> found_within_strata([2, 0], each=2).tolist()
    [0.5, 1.0, 1.0, 1.0]
    """
    found = np.moveaxis(found_within(hits, each, each), -2, 0)
    if (members := len(found)) == 1:
        return found[0]
    misses = np.concatenate([np.ones_like(found[..., :1]), 1 - found], axis=-1)
    sums = np.zeros((*found.shape[1:], members + 1))  # [..., whole rounds, members with one more], over all subsets
    sums[..., 0] = 1
    for of_member in misses:
        sums = sums * of_member[..., :-1, None] + np.roll(sums, 1, axis=-1) * of_member[..., 1:, None]
    subsets = [float(math.comb(members, more)) for more in range(1, members + 1)]
    return (1 - sums[..., 1:] / subsets).reshape(*found.shape[1:-1], -1)


def member_of(samples: pd.DataFrame) -> pd.Series:
    """The thicket member that wrote each sample. It is empty for any other model."""
    return samples["member"].fillna("") if "member" in samples else pd.Series("", samples.index)


def strata(samples: pd.DataFrame) -> Callable[[np.ndarray], np.ndarray]:
    """A function from one problem's rows to [member, row]. They are one stratum unless all members have as many."""
    codes = pd.factorize(samples["member"])[0] if "member" in samples else None

    def arranged(rows: np.ndarray) -> np.ndarray:
        if codes is None or np.ptp(sizes := np.unique(codes[rows], return_counts=True)[1]):
            return rows[None]
        return rows[np.argsort(codes[rows], kind="stable")].reshape(len(sizes), -1)

    return arranged


def plug_in_entropy(weights: ArrayLike) -> float:
    """In nats, of counts or unnormalised probabilities. Undefined if there are none."""
    weights = np.asarray(weights, dtype=float)
    shares = weights[weights > 0] / weights.sum()
    return float(-(shares * np.log(shares)).sum()) + 0.0 if len(shares) else math.nan


def label_entropies(samples: pd.DataFrame, keys: list[str], label: str) -> pd.DataFrame:
    """By `keys`, the entropy of a column of labels: `plug_in`, which is biased low, and `corrected` by Miller-Madow.

    Rows with no label are passed over, and a group with none has no entropy.
    """
    counts = samples.groupby([*keys, label], sort=False).size()
    groups = counts.groupby(keys, sort=False)
    shares = counts / groups.transform("sum")
    plug_in = (-shares * np.log(shares)).groupby(keys, sort=False).sum() + 0.0
    table = pd.DataFrame({"plug_in": plug_in, "corrected": plug_in + (groups.size() - 1) / (2 * groups.sum())})
    return table.reindex(samples.groupby(keys).size().index).astype(float)


def shapley_weights(coalitions: Sequence[tuple[bool, ...]]) -> np.ndarray:
    """[player, coalition]: what each coalition's value counts for in each player's Shapley value."""
    players = len(coalitions[0])

    def weight(chosen: tuple[bool, ...], player: int) -> float:
        return (1 if chosen[player] else -1) / (players * math.comb(players - 1, sum(chosen) - chosen[player]))

    return np.array([[weight(chosen, player) for chosen in coalitions] for player in range(players)])


def first_reaching(curves: np.ndarray, level: float, along: np.ndarray, *, interpolate: bool = True) -> np.ndarray:
    """Where each of these [..., point] curves, which start below the level, first reaches it. Infinite if never.

    >>> first_reaching(np.array([[0, 0.4, 0.8], [0, 0.1, 0.2]]), 0.6, along=np.array([0, 10, 20])).round(6).tolist()
    [15.0, inf]
    """
    first = (curves >= level).argmax(-1).clip(min=1)
    before, after = (np.take_along_axis(curves, (first - back)[..., None], -1)[..., 0] for back in (1, 0))
    with np.errstate(divide="ignore", invalid="ignore"):
        short = (after - level) / (after - before) * (along[first] - along[first - 1]) if interpolate else 0
    return np.where(after >= level, along[first] - short, np.inf)
