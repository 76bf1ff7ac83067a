"""Interventions, called arms: what each changes against RL, and how much of a gap each dose of one closes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from entrance_lens.analysis import coverage, judgement
from entrance_lens.analysis.naming import as_measured, outcome_name
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, as_it_is, derived
from entrance_lens.stats.contrasts import tested
from entrance_lens.stats.estimators import first_reaching
from entrance_lens.stats.intervals import Estimate, as_bounded, mean, ratio, statistic

ALPHA = 0.5
"""The strength of the paper's blend."""
MARGIN = 0.02
"""How much pass@1 a repair may cost."""
FITTED_ARM = "base_fitted"
"""The base at the temperature that fits RL best."""
ARM_TABLES = {"arms": "kind window value problem pass_at_1 unreached", "arm_samples": "kind window value problem"}
TOP, RANDOM = "top", "random"
KEYS = ["kind", "window", "value"]
POOLED_SHARES = (0.25, 0.5, 0.75)
RESTORED = 0.8


@derived
def measured(run: Run, measure: str) -> pd.DataFrame:
    """[problem, (kind, window, value)]: `pass_at_1`, or coverage in a unit."""
    table = run.table("arms")
    if "logit_mix" in set(table["kind"]):
        pooled = (_pooled(run, share) for share in POOLED_SHARES)
        table = pd.concat([table, *pooled]).drop_duplicates([*KEYS, "problem"])
    return coverage.in_its_units(run, table).pivot(index="problem", columns=KEYS, values=measure).sort_index(axis=1)


@derived
def change(run: Run, measure: str) -> pd.DataFrame:
    """As `measured`, less the unedited RL model's value."""
    table = measured(run, measure)
    return table.sub(table[RL, "", 0.0], axis=0)


def complete(run: Run, table: pd.DataFrame) -> pd.DataFrame:
    """The arms that were measured on every problem. A sampled rival that lost had selection problems only."""
    return table.loc[:, measured(run, "pass_at_1").notna().all()]


def diversity_measure(run: Run) -> str:
    """What a blend must restore. With no coverage it is pass@k if that can be had, since damage raises entropy too."""
    lacks_it = "arms" in run.tables and "pass_at_k" not in run.table("arms")
    by_pass_at_k = not coverage.enumerated(run) and coverage.verified(run) and not lacks_it
    return "pass_at_k" if by_pass_at_k else run.manifest["study"]["unit"]


def kinds(run: Run) -> set[str]:
    return set(measured(run, "pass_at_1").columns.get_level_values("kind")) if "arms" in run.tables else set()


def has_kind(kind: str) -> Callable[[Run], bool]:
    """Whether a run has arms of this kind, for a figure."""
    return lambda run: kind in kinds(run)


def _pooled(run: Run, share: float) -> pd.DataFrame:
    """A fixed share of each problem's samples from the base, and the rest from RL."""
    count = run.manifest["study"]["samples"]
    from_base = round(share * count)
    if "unit_probabilities" in run.tables:
        chances = run.table("unit_probabilities")
        p = chances.pivot(index=["problem", "unit", "label"], columns="checkpoint", values="probability")
        missed = (1 - p[BASE]).clip(lower=0) ** from_base * (1 - p[RL]).clip(lower=0) ** (count - from_base)
        table = (1 - missed).groupby(["problem", "unit"]).mean().unstack()
        solved = p.xs("canonical", level="unit").groupby("problem").sum()
        table["pass_at_1"] = (from_base * solved[BASE] + (count - from_base) * solved[RL]) / count
    else:
        samples = run.table("samples")
        samples = samples[samples["checkpoint"] == np.where(samples["sample"] < from_base, BASE, RL)]
        table = coverage.at_all_samples(samples, coverage.solutions(run))
    return table.reset_index().assign(kind="pooled", window="", value=from_base / count)


def split(run: Run, table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows of the selection problems, on which things are chosen, and of the others, which judge them."""
    selects = run.table("problems").set_index("problem")["selection"].reindex(table.index)
    return table[selects], table[~selects]


def held_out_change(run: Run, measure: str) -> pd.DataFrame:
    """As `change`, on the problems that chose nothing."""
    return split(run, change(run, measure))[1]


@dataclass(frozen=True)
class Response:
    """One outcome of one checkpoint, under interventions that bring it toward the other."""

    changes: pd.DataFrame
    """[problem, (method, dose)]: the outcome, less the unedited checkpoint's."""
    gap: pd.Series
    """The other checkpoint's, less this one's."""
    is_in_doubt: bool = False
    """Whether the study as a whole does not establish this change."""

    @property
    def is_established(self) -> bool:
        """Whether the gap is, so that shares of it mean something."""
        return tested(self.gap).is_clear and not self.is_in_doubt

    def doses(self, method: str) -> list[float]:
        return self.changes[method].columns.tolist()

    def closed(self, method: str, dose: float) -> Estimate:
        """As a share of the gap if that is established, and otherwise as a change in the outcome."""
        change = self.changes[method, dose]
        return ratio(change, self.gap) if self.is_established else mean(change)

    def beats(self, method: str, dose: float, control: str = RANDOM) -> bool:
        """Whether it clearly closes more of the gap than the control of the same size."""
        return tested((self.changes[method, dose] - self.changes[control, dose]) * np.sign(self.gap.mean())).above

    def dose_for(self, method: str, share: float, sizes: Sequence[float] | None = None) -> Estimate:
        """The least dose that closes this share of the gap. It is infinite if none that was tried does.

        With the doses' measured `sizes`, it is such a size, by linear interpolation.
        """
        if not self.is_established:
            return Estimate(math.nan, math.nan, math.nan, len(self.gap))
        along = np.array([0, *(self.doses(method) if sizes is None else sizes)])

        def crossing(means: np.ndarray) -> np.ndarray:
            with np.errstate(divide="ignore", invalid="ignore"):
                closed = means[..., 1:] / means[..., :1]
            return first_reaching(closed, share, along, interpolate=sizes is not None)

        return statistic(np.column_stack([self.gap, 0 * self.gap, self.changes[method]]), crossing)


def diversity_outcome(run: Run) -> str:
    """The outcome that stands for it: coverage, or pass@k where that is not defined."""
    return "coverage" if coverage.enumerated(run) else "pass_at_k"


def outcome_columns(run: Run) -> dict[str, str]:
    """The columns of `diversity` and of pass@1."""
    unit = run.manifest["study"]["unit"]
    return {outcome: unit if outcome == "coverage" else outcome for outcome in (diversity_outcome(run), "pass_at_1")}


@derived
def dose_levels(run: Run, table: str, column: str) -> pd.DataFrame:
    """[problem, (edited checkpoint, method, dose)]. The unedited checkpoints are methods under the empty label."""
    found = coverage.in_its_units(run, run.table(table)).pivot(
        index="problem", columns=["window", "kind", "value"], values=column
    )
    return found.dropna().sort_index(axis=1)


def response(run: Run, table: str, outcome: str, edited: str = RL) -> Response:
    """From a table of doses, for the edits of one checkpoint."""
    found = dose_levels(run, table, outcome_columns(run)[outcome])
    unedited, other = (found["", label, 0.0] for label in (edited, BASE if edited == RL else RL))
    return Response(
        found[edited].sub(unedited, axis=0),
        other - unedited,
        not judgement.is_established(run, outcome_columns(run)[outcome]),
    )


def unsettled(found: Response, name: str) -> str:
    return (
        f"On these {len(found.gap)} problems the gap in {name}, base minus RL, of {mean(found.gap):+.3f} is not "
        "established, so no share of it is given."
    )


def restoring_in_words(run: Run, table: str, method: str, doing: str, control: str = RANDOM) -> str:
    """A middling dose beside its control, and the dose that closes 80% of the gap. `doing` has a slot for the dose."""
    outcome = diversity_outcome(run)
    found = response(run, table, outcome)
    name = as_measured(run, outcome_name(run, outcome))
    if not found.is_established:
        return unsettled(found, name)
    tried = found.doses(control)
    most = max(found.doses(method))
    middle = tried[len(tried) // 2]
    needed = found.dose_for(method, RESTORED)
    clearly = "clearly" if found.beats(method, middle, control) else "not clearly"
    enough = f"The least number tried that closes 80% is {as_bounded(needed, most, '.0f')}."
    if math.isinf(needed.estimate):
        enough = f"The most that were tried, {most:.0f}, close {found.closed(method, most):.0%}."
    return (
        f"{doing.format(f'{middle:.0f}')} closes {found.closed(method, middle):.0%} of the gap in {name}, {clearly} "
        f"more than a random control's {found.closed(control, middle):.0%} ({len(found.gap)} problems). {enough}"
    )


def best_prompt(run: Run) -> tuple[str, float]:
    """The name and value of the prompt's arm that gains most on the selection problems."""
    run = as_it_is(run)
    return split(run, change(run, run.manifest["study"]["unit"])["prompt"])[0].mean().idxmax()


def restoring_entry(run: Run, table: str, method: str) -> dict[str, Any]:
    """For summary.json: the gap, and the dose that closes 80% of it."""
    found = response(run, table, diversity_outcome(run))
    return {
        "changes": {table: {"gap": vars(mean(found.gap)), "for_80_percent": vars(found.dose_for(method, RESTORED))}}
    }
