"""pass@k of the base and of RL for every k, with a band for their difference that holds for all k at once.

With an interval for each k, a reader who looks along the curve finds one that excludes zero far more often than one
time in twenty. The band is as many standard errors wide as the largest error over all k, in 95% of the resamples of
the problems: a studentised sup-t bootstrap.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from entrance_lens.analysis import coverage, unknown
from entrance_lens.analysis.naming import settings_line
from entrance_lens.drawing.panels import Plot, figure, panel
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived, is_alone
from entrance_lens.stats.intervals import MIN_PROBLEMS, Estimate

LEVEL = 0.95
DRAWS = 4_000
DRAWS_AT_ONCE = 200
MOST_KS = 512
"""With more, the largest error is sought on a geometric grid. Neighbouring k then have nearly the same."""
COLUMNS = ["k", "base", "rl", "difference", "low", "high", "n"]
"""`difference` is RL minus base, `low` and `high` are its band, and `n` counts the problems."""
_NAMES = {BASE: "the base", RL: "RL"}
MOST_POINTS = 256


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


@derived
def pass_curve(run: Run) -> pd.DataFrame:
    """A row for each k. All rows are of the same problems: those with enough samples from both checkpoints.

    It is empty if there are none, or no verifier. One checkpoint alone has only `base`.
    """
    if not coverage.verified(run):
        return pd.DataFrame(columns=COLUMNS)
    base = _by_problem(run, BASE)
    if not (coverage.curves(run)["checkpoint"] == RL).any():
        alone = pd.DataFrame({"k": base.columns, "base": base.mean().to_numpy(), "n": len(base)})
        return alone.reindex(columns=COLUMNS)
    base, rl = base.align(_by_problem(run, RL), join="inner", axis="index")
    if base.empty:
        return pd.DataFrame(columns=COLUMNS)
    band = simultaneous_band((rl - base).to_numpy())
    values = [base.columns, base.mean().to_numpy(), rl.mean().to_numpy(), *band, len(base)]
    return pd.DataFrame(dict(zip(COLUMNS, values, strict=True)))


def has_band(run: Run) -> bool:
    """Whether there is one, over more than one k."""
    return bool(pass_curve(run)["low"].notna().sum() > 1)


def _by_problem(run: Run, label: str) -> pd.DataFrame:
    """[problem, k], of the problems that have a value at every k."""
    curves = coverage.curves(run)
    largest_k = run.manifest["study"]["samples"]
    rows = curves[(curves["checkpoint"] == label) & (curves["k"] <= largest_k)]
    table = rows.pivot(index="problem", columns="k", values="pass")
    return table.reindex(columns=range(1, largest_k + 1)).dropna()


def pass_curve_findings(run: Run) -> Iterator[str]:
    """Nothing if the band holds zero at every k. A lead is sure only if the unknown samples cannot undo it."""
    curve = pass_curve(run)
    if is_alone(run) or len(curve) < 2 or curve["n"].iloc[0] < MIN_PROBLEMS:
        return
    leads = []
    doubts = []
    for leader, other in ((BASE, RL), (RL, BASE)):
        ahead = _ks_ahead(curve, leader)
        if not ahead:
            continue
        surely_ahead = sorted(set(ahead) & set(_ks_ahead(pass_curve(unknown.at_best(run, other)), leader)))
        if surely_ahead:
            leads.append(f"{_NAMES[leader]} is surely ahead {_in_words(surely_ahead, len(curve))}")
        if doubtful := sorted(set(ahead) - set(surely_ahead)):
            doubts.append(_doubt(run, leader, other, _in_words(doubtful, len(curve))))
    if leads:
        yield (
            f"In pass@k, {', and '.join(leads)}. Base minus RL is {_difference(curve.iloc[0])} and "
            f"{_difference(curve.iloc[-1])} (a 95% band for all k at once, {curve['n'].iloc[0]:,} problems)."
        )
    yield from doubts


def _ks_ahead(curve: pd.DataFrame, leader: str) -> list[int]:
    is_ahead = curve["high"] < 0 if leader == BASE else curve["low"] > 0
    return curve.loc[is_ahead, "k"].tolist()


def _in_words(ks: list[int], largest_k: int) -> str:
    """
    >>> _in_words([61, 62, 63], 63), _in_words([1, 2, 5], 63), _in_words([1, 2], 2)
    ('from k = 61 up to the 63 samples drawn', 'at k = 1 to 2 and 5', 'at every k up to 2')
    """
    stretches = np.split(ks, np.flatnonzero(np.diff(ks) > 1) + 1)
    if len(ks) == largest_k:
        return f"at every k up to {largest_k}"
    if len(stretches) == 1 and ks[0] < ks[-1] == largest_k:
        return f"from k = {ks[0]} up to the {largest_k} samples drawn"
    spans = (f"{stretch[0]} to {stretch[-1]}" if len(stretch) > 1 else f"{stretch[0]}" for stretch in stretches)
    return f"at k = {' and '.join(spans)}"


def _difference(row: pd.Series) -> str:
    return f"{Estimate(-row['difference'], -row['high'], -row['low'], row['n']):+.3f} at k = {row['k']:.0f}"


def _doubt(run: Run, leader: str, other: str, where: str) -> str:
    samples = run.table("samples")
    is_unknown = unknown.flags(samples[samples["checkpoint"] == other])
    return (
        f"In pass@k, {_NAMES[leader]} is ahead {where} only if cut-off and ungraded samples count as wrong: "
        f"{_NAMES[other]} has {is_unknown.sum():,} of them in {len(is_unknown):,}."
    )


def difference_against_k(run: Run) -> pd.DataFrame:
    gain = pass_curve(run)
    curve = gain.assign(estimate=-gain["difference"], low=-gain["high"], high=-gain["low"]).drop(columns="difference")
    if len(curve) > MOST_POINTS:
        curve = curve[curve["k"].isin(np.geomspace(1, len(curve), MOST_POINTS).round())]
    difference = curve.assign(series="with a 95% band for all k at once")
    level = pd.DataFrame({"k": [1, curve["k"].max()], "estimate": 0.0, "series": "no difference", "look": "guide"})
    both = pd.concat([difference, level])
    return figure(
        panel("curve", both, "k", "pass@k, base minus RL", "k (samples)", scale="log"), note=settings_line(run)
    )


DIFFERENCE = Plot(
    "pass_at_k_difference",
    "Who is ahead in pass@k",
    "Base minus RL, on the problems that both have. The band holds for all k at once, so it may be read anywhere: "
    "the base is ahead where all of it is above zero, and RL where all of it is below. Cut-off and ungraded samples "
    "count as wrong here.",
    (),
    difference_against_k,
    applies=has_band,
)
