"""How much of a gap an intervention closes at each dose, and the dose that closes a given share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from entrance_lens.analysis.changes.names import RANDOM
from entrance_lens.analysis.measures import coverage, judgement
from entrance_lens.analysis.statistics.contrasts import tested
from entrance_lens.analysis.statistics.estimators import first_reaching
from entrance_lens.analysis.statistics.intervals import Estimate, mean, ratio, statistic
from entrance_lens.runs.store import BASE, RL, Run, derived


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


def diversity(run: Run) -> str:
    """The outcome that stands for it: coverage, or pass@k where that is not defined."""
    return "coverage" if coverage.enumerated(run) else "pass_at_k"


def outcomes(run: Run) -> dict[str, str]:
    """The columns of `diversity` and of pass@1."""
    unit = run.manifest["study"]["unit"]
    return {outcome: unit if outcome == "coverage" else outcome for outcome in (diversity(run), "pass_at_1")}


@derived
def levels(run: Run, table: str, column: str) -> pd.DataFrame:
    """[problem, (edited checkpoint, method, dose)]. The unedited checkpoints are methods under the empty label."""
    found = coverage.in_its_units(run, run.table(table)).pivot(
        index="problem", columns=["window", "kind", "value"], values=column
    )
    return found.dropna().sort_index(axis=1)


def response(run: Run, table: str, outcome: str, edited: str = RL) -> Response:
    found = levels(run, table, outcomes(run)[outcome])
    own, other = (found["", label, 0.0] for label in (edited, BASE if edited == RL else RL))
    return Response(
        found[edited].sub(own, axis=0), other - own, not judgement.is_established(run, outcomes(run)[outcome])
    )
