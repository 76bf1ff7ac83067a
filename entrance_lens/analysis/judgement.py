"""Whether an outcome changed, and whether solutions were lost. Every verb, verdict and map rests on this."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from entrance_lens.analysis import coverage, unknown
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived
from entrance_lens.stats.contrasts import tested
from entrance_lens.stats.estimators import found_within, predicted_found
from entrance_lens.stats.intervals import MIN_PROBLEMS, Estimate
from entrance_lens.tasks.task import UNITS

Direction = Literal["falls", "rises"]
NARROWING_SHARE = 0.25
"""Where accuracy falls, a loss is damage unless clearly over this share of it is left at equal accuracy."""


@dataclass(frozen=True)
class Change:
    """One outcome, from the base to RL."""

    levels: pd.DataFrame
    """[problem, checkpoint], on the problems that both have."""
    gap: Estimate
    """Base minus RL, with unknown samples counted as not correct."""
    direction: Direction | None
    doubt: str | None = None
    """Why a change that looks clear cannot be told from these samples."""
    supposed: Estimate | None = None
    """The gap that the doubt quotes."""

    @property
    def verb(self) -> str:
        """For a sentence that goes on "from one value to another"."""
        return self.direction or "goes"


def as_it_stands(levels: pd.DataFrame) -> Change:
    """For a measure that does not depend on how samples end."""
    levels = coverage.paired(levels)
    test = tested(coverage.gap(levels))
    return Change(levels, test.estimate, None if not test.is_clear else "falls" if test.above else "rises")


@derived
def change(run: Run, measure: str) -> Change:
    """Of `pass_at_1`, `pass_at_k`, `entropy`, or coverage in a unit."""
    found = as_it_stands(coverage.judged(run, measure))
    if not found.direction or measure == "entropy":
        return found
    return _if_unknown_decide(run, measure, found) or _if_the_rule_decides(run, measure, found) or found


def _if_unknown_decide(run: Run, measure: str, found: Change) -> Change | None:
    behind = RL if found.direction == "falls" else BASE
    supposed = as_it_stands(coverage.judged(unknown.at_best(run, behind), measure))
    if supposed.direction == found.direction:
        return None
    doubt = f"{unknown.in_words(run)}, and if {unknown.WHO[behind]} ended well the gap would be {supposed.gap:+.2f}."
    return Change(found.levels, found.gap, None, doubt, supposed.gap)


def _if_the_rule_decides(run: Run, measure: str, found: Change) -> Change | None:
    if not (other := unknown.under_other_rule(run)):
        return None
    supposed = as_it_stands(coverage.judged(other, measure))
    if supposed.direction == found.direction:
        return None
    doubt = (
        f"Many samples give several answers, and by the {unknown.other_rule(run)} one the gap would be "
        f"{supposed.gap:+.2f}. A stop text that ends each sample at its answer would settle it."
    )
    return Change(found.levels, found.gap, None, doubt, supposed.gap)


@dataclass(frozen=True)
class Loss:
    """Whether diversity was lost."""

    gap: Estimate
    status: Literal["barely_solved", "too_few_problems", "shown", "gain", "not_shown", "unknown", "damage"]
    solved_twice: int
    """Problems with two or more correct samples, in the checkpoint that has more of them."""
    doubt: str | None = None
    """Why a gap that looks clear is not taken for a loss or a gain."""


@derived
def loss(run: Run, measure: str | None = None) -> Loss:
    """In the study's unit, or in another measure.

    One correct sample has no diversity to lose, so half of the problems must have two in some checkpoint.
    """
    measure = measure or run.manifest["study"]["unit"]
    found = change(run, measure)
    right = run.table("samples").groupby(["problem", "checkpoint"])["correct"].sum().unstack()
    twice = int((coverage.paired(right) > 1).sum().max())
    if coverage.enumerated(run) and twice < found.gap.n / 2:
        return Loss(found.gap, "barely_solved", twice)
    if found.gap.n < MIN_PROBLEMS:
        return Loss(found.gap, "too_few_problems", twice)
    if found.doubt:
        return Loss(found.gap, "unknown", twice, found.doubt)
    if found.direction != "falls":
        return Loss(found.gap, "gain" if found.direction else "not_shown", twice)
    if damage := _if_damage(run, measure):
        return Loss(found.gap, "damage", twice, damage)
    doubt = _if_accuracy_may_explain_it(run, measure) if measure in UNITS else None
    return Loss(found.gap, "not_shown" if doubt else "shown", twice, doubt)


def _if_damage(run: Run, measure: str) -> str | None:
    """A model that is right less often finds fewer solutions for that alone."""
    if not coverage.verified(run) or (accuracy := change(run, coverage.PASS_AT_1)).direction != "falls":
        return None
    before, after = accuracy.levels.mean()
    told = f"This is damage, and no narrowing is shown beyond it: pass@1 falls from {before:.2f} to {after:.2f}"
    if measure not in UNITS:
        return f"{told}."
    at_equal_accuracy = gap_at_equal_accuracy(run, measure)
    if tested(at_equal_accuracy - coverage.gap(coverage.judged(run, measure)) * NARROWING_SHARE).above:
        return None
    return f"{told}, and at equal numbers of correct samples the gap is {tested(at_equal_accuracy).estimate:+.3f}."


def _if_accuracy_may_explain_it(run: Run, unit: str) -> str | None:
    """Unknown samples would lower this gap most by being RL's rarest solutions, or the base's commonest."""
    for supposed in dict.fromkeys([run, unknown.at_best(run, RL), unknown.at_best(run, BASE, False)]):
        if not (lost := tested(gap_at_equal_accuracy(supposed, unit))).above:
            is_or_may_be = "is" if supposed is run else "could, with the unknown samples, be"
            return (
                f"At equal numbers of correct samples the gap in coverage {is_or_may_be} {lost.estimate:+.3f}, so it "
                "may come only from problems that RL solves less often."
            )
    return None


def is_established(run: Run, measure: str) -> bool:
    """Whether a change may be explained: divided among layers, tokens or steps of training."""
    if measure in UNITS:
        return loss(run, measure).status in ("shown", "gain")
    return change(run, measure).direction is not None


@derived
def labels_found(run: Run, column: str) -> pd.DataFrame:
    """[problem, checkpoint]: how many labels are expected among as many correct samples as the weaker one has."""
    samples = run.table("samples").query("checkpoint in (@BASE, @RL)")
    right = samples.groupby(["problem", "checkpoint"])["correct"].sum().unstack().dropna().astype(int)
    hits = samples[samples["correct"]].groupby(["problem", "checkpoint", column]).size()
    found = 0.0 * right
    fewer = right.min(axis=1)
    for (problem, label), counts in hits.groupby(["problem", "checkpoint"]):
        if fewer.get(problem):
            found.at[problem, label] = found_within(counts, right.at[problem, label], fewer[problem])[:, -1].sum()
    return found


@derived
def gap_at_equal_accuracy(run: Run, unit: str) -> pd.Series:
    """Base minus RL. It is zero where one of them never solves the problem."""
    if coverage.has_exact_sums(run):
        return coverage.gap(_predicted_at_equal_accuracy(run, unit))
    solutions = run.table("solutions")
    units = solutions[solutions[unit] != ""].groupby("problem")[unit].nunique()
    return (
        coverage.gap(labels_found(run, unit)) / (units.clip(upper=1) if coverage.is_a_count(run) else units)
    ).dropna()


def _predicted_at_equal_accuracy(run: Run, unit: str) -> pd.DataFrame:
    """The more accurate checkpoint's probabilities are scaled down to the other's pass@1 on that problem."""
    table = run.table("unit_probabilities")
    chances = table.pivot(index=["unit", "problem", "label"], columns="checkpoint", values="probability")[[BASE, RL]]
    accuracy = chances.loc["canonical"].groupby("problem").sum()
    scale = accuracy.rdiv(accuracy.min(axis=1), axis=0).replace(np.nan, 0.0)
    scaled = chances.loc[unit].mul(scale, level="problem")
    return predicted_found(scaled, run.manifest["study"]["samples"]).groupby("problem").mean()


def change_in_words(name: str, found: Change) -> str:
    name = name if name.startswith("pass@") else name[0].upper() + name[1:]
    if not found.gap.n:
        return f"{name} is not defined: no problem has a value in both checkpoints."
    before, after = found.levels.mean()
    values = f"from {before:.3f} in the base to {after:.3f} after RL, a gap (base minus RL) of {found.gap:+.3f}"
    if found.doubt:
        return f"{name} goes {values}, but whether it changed cannot be told. {found.doubt}"
    return f"{name} {found.verb} {values}{'' if found.direction else ', which these problems do not establish'}."
