"""Whether training found new solutions or sharpened old ones, and how far the trade of entropy for accuracy can go."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from entrance_lens.analysis import coverage, judgement
from entrance_lens.analysis.naming import checkpoint_labels, settings_line
from entrance_lens.drawing.panels import Plot, checkpoint_names, figure, panel
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived
from entrance_lens.stats.intervals import Estimate, mean, share, statistic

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
        rows = right[keys].to_numpy(object)
        halves = right["sample"].to_numpy() % 2
        return [set(map(tuple, rows[halves == half])) for half in (0, 1)]

    def only(one: set[tuple], other: set[tuple]) -> pd.Series:
        counts = Counter(problem for problem, *_ in one - other)
        found = pd.Series([counts[problem] for problem in problems], problems, float)
        return found if units is None else found / units.reindex(problems)

    even, odd = found_in_halves(base)
    after_even, after = found_in_halves(trained)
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
    r = means[..., 0, :]
    x = np.exp(means[..., 1, :])
    dr = r - r.mean(-1, keepdims=True)
    dx = x - x.mean(-1, keepdims=True)
    a = -(dr * dx).sum(-1) / (dx**2).sum(-1)
    b = r.mean(-1) + a * x.mean(-1)
    return {"a": a, "b": b, "ceiling": b - a, "r_squared": a**2 * (dx**2).sum(-1) / (dr**2).sum(-1)}


@derived
def entries(run: Run) -> dict[str, Any]:
    """The summary's `crossover`, `problems_found`, `families_found` and `entropy_law`, where each applies."""
    found: dict[str, Any] = {}
    labels = checkpoint_labels(run)
    samples = run.table("samples")
    if coverage.verified(run) and RL in labels:
        curves = coverage.curves(run).query(f"k <= {run.manifest['study']['samples']}")
        passes = (
            curves[curves["checkpoint"] == x].pivot(index="problem", columns="k", values="pass") for x in (BASE, RL)
        )
        found["crossover"] = vars(crossover(*passes))
        base, rl = (samples[samples["checkpoint"] == label] for label in (BASE, RL))
        found["problems_found"] = _means_of(gained_and_lost(base, rl))
        if coverage.enumerated(run) and not coverage.is_a_count(run):
            families = coverage.solutions(run).query("family != ''").groupby("problem")["family"].nunique()
            found["families_found"] = _means_of(gained_and_lost(base, rl, families))
    if coverage.verified(run) and "entropy" in run.tables and len(labels) >= MIN_LAW_POINTS:
        law = entropy_law(coverage.sampled(run, "pass", 1), token_entropy_of(run))
        found["entropy_law"] = {name: vars(value) for name, value in law.items()}
    return found


def token_entropy_of(run: Run) -> pd.DataFrame:
    return token_entropy(run.table("entropy")).unstack("checkpoint")


def sentences(run: Run) -> Iterator[str]:
    found = entries(run)
    if "crossover" in found and judgement.loss(run).status not in ("barely_solved", "unknown", "too_few_problems"):
        for kind in (kind for kind in ("problems", "families") if f"{kind}_found" in found):
            gained, lost, net_gain, net_loss = map(Estimate.of, found[f"{kind}_found"].values())
            if not (gained.estimate or lost.estimate):
                continue
            yield (
                f"The samples of RL alone find {gained:.1%} of the {kind}, and those of the base alone {lost:.1%}. Two "
                f"draws from one model differ too. Beyond that, RL {_beyond_chance(net_gain, 'finds new ones')}, and "
                f"{_beyond_chance(net_loss, 'misses some that the base finds')}."
            )
    if "entropy_law" in found:
        law = {name: Estimate.of(entry) for name, entry in found["entropy_law"].items()}
        yield (
            f"The entropy law, fitted to {len(checkpoint_labels(run))} checkpoints (R squared "
            f"{law['r_squared']:.2f}), puts the ceiling of pass@1 at {law['ceiling']}."
        )


def _beyond_chance(found: Estimate, does: str) -> str:
    return f"{does} ({found:.1%})" if found.low > 0 else f"shows no sign that it {does}"


def _means_of(table: pd.DataFrame) -> dict[str, dict[str, float]]:
    return {name: vars((share if name in SHARES else mean)(table[name])) for name in table}


def entropy_law_figure(run: Run) -> pd.DataFrame:
    accuracy = coverage.sampled(run, "pass", 1)
    entropy = token_entropy_of(run)
    law = {k: v["estimate"] for k, v in entries(run)["entropy_law"].items()}
    rows = []
    for label in checkpoint_names(run):
        x = mean(entropy[label])
        rows.append({"x": x.estimate, "x_low": x.low, "x_high": x.high} | vars(share(accuracy[label])))
    grid = np.linspace(0, entropy.mean().max(), 24)
    fit = pd.DataFrame(
        {"x": grid, "estimate": law["b"] - law["a"] * np.exp(grid), "series": "the fit", "look": "guide"}
    )
    table = pd.concat([fit, pd.DataFrame(rows).assign(series="checkpoints", look="apart")])
    return figure(panel("point", table, "x", "pass@1", "entropy a token (nats)"), note=settings_line(run))


ENTROPY_LAW = Plot(
    "entropy_law",
    "Accuracy against entropy",
    "The line is R = -a exp(H) + b, fitted to the checkpoints. Its value at zero entropy is the ceiling that more of "
    "the same training would reach, if the law held beyond the points.",
    (),
    entropy_law_figure,
    applies=lambda run: "entropy_law" in entries(run),
)
