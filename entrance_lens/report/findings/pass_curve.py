"""At which k the base, or RL, is surely ahead in pass@k."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from entrance_lens.analysis.measures import unknown
from entrance_lens.analysis.measures.pass_curve import pass_curve
from entrance_lens.analysis.statistics.intervals import MIN_PROBLEMS, Estimate
from entrance_lens.runs.store import BASE, RL, Run, is_alone

_NAMES = {BASE: "the base", RL: "RL"}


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
