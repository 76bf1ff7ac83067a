"""The map of free text: how fast each outcome changes as each part of the update is undone, summed along the path.

The weights at t are RL + t (base - RL). A sample's *score* for a cell is the slope of its log-probability as that site
moves toward the base at those positions. Its *credit* is what it adds to its problem's outcome, less a baseline that
does not depend on it. The sum of credit times score over a problem's samples is then an unbiased estimate of the
outcome's slope, and the mean over points of the path is the cell. So any outcome is mapped from the stored scores.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from entrance_lens.analysis import coverage
from entrance_lens.analysis.coverage import MEAN_OUTCOMES, PASS_AT_K, Outcome, sample_values, sampled_gap
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived
from entrance_lens.stats.intervals import MIN_PROBLEMS

TABLE, SCORES = "path_samples", "scores_"
"""The table of samples along the path, and the start of the names of its columns of scores."""
HEAD_SCORES = "head_scores"
TOKEN_TABLE = "path_tokens"
"""The same samples, with a score for each token. It is large, and is only read on request."""
KEYS = ["problem", "t", "sample"]
"""They name a sample in either table."""
POINTS, POINTS_A_PROBLEM = 8, 2
FIRST_OFFSETS, FINER_OFFSETS = (1 / 2,), (1 / 6, 5 / 6)
"""Where the points lie in each eighth of the path. All three together are the midpoints of 24 parts."""
MOST_STANDARD_ERRORS = 3.0
"""By which the slopes' total may miss the gap before the integral counts as wrong."""


def points(offsets: tuple[float, ...]) -> Iterator[tuple[float, slice]]:
    """Each point of the path, with the problems that are sampled there. A problem gets one in each half of the path."""
    stride = POINTS // POINTS_A_PROBLEM
    for offset in offsets:
        for part in range(POINTS):
            yield (part + offset) / POINTS, slice(part % stride, None, stride)


class Ends(NamedTuple):
    """One problem's values in the two checkpoints' own samples."""

    rl: np.ndarray
    base: np.ndarray


Credit = Callable[[str, np.ndarray, Ends, float], np.ndarray]
"""From a problem, the values of its samples at a point, those at the ends, and the point's t: each sample's credit."""


def credit_for_a_mean(problem: str, values: np.ndarray, ends: Ends, t: float) -> np.ndarray:
    """The baseline is the mean of the other samples, and of as many again from the two ends."""
    count = len(values)
    at_ends = (1 - t) * ends.rl.mean() + t * ends.base.mean()
    baseline = (values.sum() - values + count * at_ends) / (2 * count - 1)
    return (values - baseline) / count


@dataclass(frozen=True)
class CreditForFinding:
    """For the number of different labels that a problem's samples find. A wrong sample has the empty label.

    A sample has credit if it alone found its label. Its baseline is the chance of that, given the others.
    """

    labels: Callable[[str], set[str] | None]
    """All that a problem's samples could find, or None if they are not listed."""

    def __call__(self, problem: str, values: np.ndarray, ends: Ends, t: float) -> np.ndarray:
        labels = self.labels(problem)
        credits = []
        hits = Counter(label for label in values if label and (labels is None or label in labels))
        found_once = sum(count == 1 for count in hits.values())
        at_rl = Counter(ends.rl)
        at_base = Counter(ends.base)
        others = len(values) - 1

        def chance(label: str) -> float:
            """Of a label that none of the other samples has."""
            seen = 2 * ((1 - t) * at_rl[label] + t * at_base[label])
            return seen / (len(ends.rl) + len(ends.base) + others)

        of_unfound = sum(chance(label) for label in sorted(labels or ()) if label not in hits)
        for label in values:
            is_alone = hits[label] == 1
            if labels is None:  # Good and Turing's estimate, from the labels that the others found once.
                baseline = (found_once - is_alone + (hits[label] == 2)) / max(others, 1)
            else:
                baseline = of_unfound + is_alone * chance(label)
            credits.append(is_alone - baseline)
        return np.array(credits)


@dataclass(frozen=True)
class Slopes:
    """One outcome's cells, base minus RL."""

    problems: pd.Index
    positions: list[str]
    cells: Float[np.ndarray, "problem site position"]
    noise_shares: Float[np.ndarray, "site position"]
    """How much of an error in the total belongs to each cell. They sum to one."""
    credits: Float[np.ndarray, " sample"]
    """The weight of each sample's scores in its problem's cells."""
    totals: Float[np.ndarray, " sample"]
    """The sum of each sample's scores."""
    places: Int[np.ndarray, " sample"]
    """Its problem's among `problems`."""

    def errors(self, gap: pd.Series) -> pd.Series:
        """For each problem, the cells' total minus the sampled gap. Its mean is zero if the integral is right."""
        return pd.Series(self.cells.sum(axis=(1, 2)), self.problems) - gap.reindex(self.problems)

    def agrees_with(self, gap: pd.Series) -> bool:
        errors = self.errors(gap).dropna()
        return len(errors) < MIN_PROBLEMS or abs(errors.mean()) <= MOST_STANDARD_ERRORS * errors.sem()

    def pinned(self, gap: pd.Series) -> Float[np.ndarray, "problem site position"]:
        """The cells, summing to the gap. Most of their noise is shared, so the total's error is a control variate."""
        return self.cells - self.errors(gap).to_numpy()[:, None, None] * self.noise_shares

    def finer(self, scores: Float[np.ndarray, "sample part"], gap: pd.Series) -> pd.DataFrame:
        """[problem, part], from the samples' scores for parts of the cells, such as heads. They are pinned likewise."""
        terms = self.credits[:, None] * scores
        totals = self.credits * self.totals
        parts = pd.DataFrame(terms).groupby(self.places).sum().set_axis(self.problems)
        if not (totals.any() and self.agrees_with(gap)):
            return parts
        return parts - np.outer(self.errors(gap), totals @ terms / (totals @ totals))


def scores_of(path: pd.DataFrame) -> Float[np.ndarray, "sample site position"]:
    return np.stack([np.stack(path[column]) for column in path if column.startswith(SCORES)], axis=-1)


def slopes_of(
    path: pd.DataFrame,
    samples: pd.DataFrame,
    value: Callable[[pd.DataFrame], pd.Series],
    credit: Credit,
    scale: pd.Series | None = None,
) -> Slopes:
    """`value` gives each sample's in either table. `scale` multiplies each problem's outcome."""
    scores = scores_of(path)
    on_path = value(path).to_numpy()
    at_ends = value(samples).to_numpy()
    end_rows = samples.groupby(["problem", "checkpoint"]).indices
    weights = np.zeros(len(path))
    for (problem, t), rows in path.groupby(["problem", "t"]).indices.items():
        ends = Ends(at_ends[end_rows[problem, RL]], at_ends[end_rows[problem, BASE]])
        weights[rows] = credit(problem, on_path[rows], ends, t)
    weights /= path.groupby("problem")["t"].transform("nunique").to_numpy()
    if scale is not None:
        weights *= path["problem"].map(scale).fillna(0).to_numpy(float)

    places, problems = pd.factorize(path["problem"], sort=True)
    terms = weights[:, None, None] * scores
    cells = np.zeros((len(problems), *scores.shape[1:]))
    np.add.at(cells, places, terms)
    positions = [column.removeprefix(SCORES) for column in path if column.startswith(SCORES)]
    shares = _noise_shares(terms, scores)
    totals = scores.sum(axis=(1, 2))
    return Slopes(pd.Index(problems, name="problem"), positions, cells, shares, weights, totals, places)


def _noise_shares(terms: np.ndarray, scores: np.ndarray) -> Float[np.ndarray, "site position"]:
    """Each cell's regression on the total, over the samples. Where no sample has credit, their scores stand in."""
    for values in (terms, scores):
        totals = values.sum(axis=(1, 2))
        if totals.any():
            return np.tensordot(totals, values, axes=1) / (totals @ totals)
    return np.zeros(scores.shape[1:])


def sites(count: int) -> list[tuple[int, str]]:
    """The block and the part of each, in the order of the scores. Outside the blocks, the block is -1.

    >>> sites(5)
    [(-1, 'embedding'), (0, 'attention'), (0, 'mlp'), (-1, 'final_norm'), (-1, 'unembedding')]
    """
    in_blocks = [(block, part) for block in range((count - 3) // 2) for part in ("attention", "mlp")]
    return [(-1, "embedding"), *in_blocks, (-1, "final_norm"), (-1, "unembedding")]


@derived
def outcome_slopes(run: Run, measure: Outcome) -> Slopes:
    of_values = partial(slopes_of, run.table(TABLE), run.table("samples"))
    if callable(measure) or measure in MEAN_OUTCOMES:
        return of_values(partial(sample_values, run, measure), credit_for_a_mean)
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
    credits = run.table(TABLE)[KEYS].assign(credit=outcome_slopes(run, measure).credits)
    return run.table(TOKEN_TABLE).merge(credits, on=KEYS)


def integral_is_right(run: Run, measure: str) -> bool:
    return outcome_slopes(run, measure).agrees_with(sampled_gap(run, measure))
