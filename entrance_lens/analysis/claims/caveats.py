"""What in the checkpoints' samples may confound a verdict. It is flagged there, and decides nothing."""

from collections.abc import Iterator

import pandas as pd

from entrance_lens.analysis.measures import coverage, plausibility, sharpening
from entrance_lens.analysis.statistics.intervals import mean
from entrance_lens.runs.store import BASE, RL, Run, derived
from entrance_lens.tasks.countdown.parser import Reason

NOTABLE = 0.05
"""As a share of the samples."""
_ON_OUTCOMES = (
    *("coverage_falls", "access_not_execution", "open_inside", "prompting_fails", "late_layers"),
    *("entrance_beats_midway", "free_repair"),
)
_ON_ENTRANCES = ("access_not_execution", "entrance_shift", "beyond_sharpening", "entrance_beats_midway")


@derived
def caveats(run: Run) -> dict[str, tuple[str, ...]]:
    """Each sentence, with the claims that it bears on."""
    return dict(_caveats(run))


def _caveats(run: Run) -> Iterator[tuple[str, tuple[str, ...]]]:
    samples = run.table("samples")
    by_family = _ON_OUTCOMES if run.manifest["study"]["unit"] == "family" else ()
    if any(plausibility.warnings(run)):
        yield "Some samples are unlikely to be their checkpoint's.", tuple(dict.fromkeys(_ON_OUTCOMES + _ON_ENTRANCES))
    if shares := _if_unequal(samples, samples["reason"] == Reason.OUT_OF_CONTEXT):
        yield f"{shares} run to the end of the context with no answer, and count as wrong.", _ON_OUTCOMES
    if shares := _if_unequal(samples, samples["entrance"].isna()):
        yield f"{shares} have no entrance.", (*_ON_ENTRANCES, *by_family)
    if coverage.has_texts(run) and (outside := in_no_family(run)):
        yield outside, ("access_not_execution", "open_inside", *by_family)
    if sharpening.TABLE not in run.tables:
        yield "Mere sharpening looks late too, and this run has no test of it.", ("late_layers",)


def in_no_family(run: Run) -> str | None:
    """A sentence on the correct samples whose first calculation was only exploratory, if they are notable."""
    samples = run.table("samples")
    right = samples[samples["correct"] & samples["problem"].isin(run.table("solutions")["problem"].unique())]
    outside = right["family"].isna().groupby(right["checkpoint"]).mean().reindex([BASE, RL]).fillna(0)
    if outside.max() < NOTABLE:
        return None
    return (
        f"{outside[BASE]:.0%} of the base's correct samples and {outside[RL]:.0%} of RL's are in no family, since "
        "their solution does not start with their entrance."
    )


def _if_unequal(samples: pd.DataFrame, flags: pd.Series) -> str | None:
    """Both shares in words, if they clearly and notably differ."""
    shares = coverage.paired(coverage.by_problem(samples, flags.fillna(False).astype(float)))
    difference = mean(coverage.gap(shares))
    if not (difference.excludes_zero and abs(difference.estimate) >= NOTABLE):
        return None
    return f"{shares[BASE].mean():.0%} of the base's samples and {shares[RL].mean():.0%} of RL's"
