"""When in training diversity was lost and accuracy was gained, and in which layers."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from entrance_lens.analysis.changes import doses
from entrance_lens.analysis.measures import judgement
from entrance_lens.analysis.naming import checkpoint_labels
from entrance_lens.analysis.statistics.estimators import first_reaching
from entrance_lens.analysis.statistics.intervals import Estimate, statistic
from entrance_lens.runs.store import Run, derived

MEASURES = ("diversity", "pass_at_1")


def steps(run: Run) -> dict[str, int]:
    """By label. Where the real ones are not known, checkpoints are numbered in their order."""
    labels = checkpoint_labels(run)
    return dict(zip(labels, run.manifest.get("steps") or range(len(labels)), strict=True))


def axis_name(run: Run) -> str:
    return "training step" if run.manifest.get("steps") else "checkpoint number"


@derived
def cells(run: Run, measure: str) -> pd.DataFrame:
    """[problem, (step, group of layers)]: the part of the gap, base minus that checkpoint."""
    table = run.table("when")
    table = table.assign(step=table["checkpoint"].map(steps(run)))
    order = pd.MultiIndex.from_product([sorted(table["step"].unique()), table["group"].unique()])
    return table.pivot(index="problem", columns=["step", "group"], values=measure).reindex(columns=order).dropna()


def totals(run: Run, measure: str) -> pd.DataFrame:
    """[problem, step], from the base's step on."""
    summed = cells(run, measure).T.groupby(level=0).sum().T
    return summed.reindex(columns=list(steps(run).values()), fill_value=0.0)


class Halfway(NamedTuple):
    """The steps by which half of each final change has come, by linear interpolation between checkpoints."""

    diversity: Estimate
    pass_at_1: Estimate
    lag: Estimate
    """The first minus the second."""


def halfway(run: Run) -> Halfway | None:
    """None unless both final changes are established, and a checkpoint lies between the two ends."""
    lost, gained = totals(run, "diversity").align(totals(run, "pass_at_1"), join="inner")
    if lost.shape[1] < 3 or not all(judgement.is_established(run, measure) for measure in doses.outcomes(run).values()):
        return None
    along, values = lost.columns.to_numpy(float), np.stack([lost, gained], axis=1)

    def combined(*weights: int) -> Estimate:
        with np.errstate(divide="ignore", invalid="ignore"):
            return statistic(values, lambda means: first_reaching(means / means[..., -1:], 0.5, along) @ weights)

    return Halfway(combined(1, 0), combined(0, 1), combined(1, -1))
