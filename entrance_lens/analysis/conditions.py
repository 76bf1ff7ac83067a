"""What many claims share: when they do not apply, and what in the samples may confound them."""

from collections.abc import Callable, Iterator

import pandas as pd

from entrance_lens.analysis import arms, attempts, coverage, judgement
from entrance_lens.analysis.arms import ALPHA, MARGIN
from entrance_lens.analysis.claim import Answer, Verdict
from entrance_lens.analysis.naming import diversity_name, unit_name
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run
from entrance_lens.stats.intervals import mean, ratio
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.task import UNITS

Excuse = str | Verdict | None
NOTABLE = 0.05
"""As a share of the samples."""
LEAST_ACCURACY = 0.25
PLAUSIBILITY = "plausibility"
MOST_IMPOSSIBLE = 0.01
"""The share of tokens outside top-p or top-k that rounding, or tokenizing a text again, may account for."""
MOST_EXCESS = 0.01
"""In nats a token, either way."""


def wording(run: Run) -> dict[str, object]:
    study = run.manifest["study"]
    measure = arms.diversity_measure(run)
    unit = unit_name(run, study["unit"]) if coverage.enumerated(run) else "solutions"
    return {
        "source": "exact" if coverage.has_exact_sums(run) else "sampled",
        "guard": f", and costs less than {study.get('margin', MARGIN):g} of pass@1" if measure == "pass_at_k" else "",
        "unit": unit,
        "solutions": unit.removeprefix("distinct "),
        "entrance_unit": unit_name(run, attempts.entrance_unit(run)),
        "alpha": study.get("alpha", ALPHA),
        "margin": study.get("margin", MARGIN),
        "measure": diversity_name(run, measure),
        "midway": "first retry" if study.get("format", {}).get("style") == "free" else "second opening",
    }


def worded(template: str) -> Callable[[Run], str]:
    """A claim's rule or question, whose slots `wording` fills."""
    return lambda run: template.format(**wording(run))


def barely_solved(run: Run, outcome: Answer) -> Verdict | None:
    barely = judgement.loss(run).status == "barely_solved"
    return Verdict(outcome, reason=why_coverage_is_unmeasured(run)) if barely else None


def is_weak(run: Run) -> bool:
    """Whether both checkpoints are seldom right."""
    return bool(coverage.sampled(run, "pass", 1)[[BASE, RL]].mean().max() < LEAST_ACCURACY)


def why_coverage_is_unmeasured(run: Run) -> str:
    """Where most problems are not solved twice. For an accurate model, that is for want of samples."""
    if is_weak(run):
        return "There are too few correct samples to measure coverage."
    return "Coverage takes two correct samples of a problem, and too few samples were drawn for that."


def no_coverage(run: Run) -> str | None:
    return None if coverage.enumerated(run) else "The task's solutions cannot be listed, so coverage is not defined."


def no_loss(run: Run, measure: str | None = None) -> Excuse:
    """Of coverage, or of what stands in for it. What the first verdict does not establish, no later claim explains."""
    measure = measure or arms.diversity_measure(run)
    found = judgement.loss(run, measure)
    if found.status in ("shown", "too_few_problems", "barely_solved"):
        return barely_solved(run, "not_applicable")
    lost = unit_name(run, measure) if measure in UNITS else diversity_name(run, measure)
    return f"No loss of {lost} is shown. {found.doubt or ''}".strip()


def no_lost_coverage(run: Run) -> Excuse:
    return no_coverage(run) or no_loss(run)


def no_texts(run: Run) -> Excuse:
    named = "The task names its solutions, and lists no texts to force or score."
    return no_lost_coverage(run) or (None if coverage.has_texts(run) else named)


def no_lost_entrances(run: Run) -> Excuse:
    return no_texts(run) or no_loss(run, attempts.entrance_unit(run))


def caveats_on_outcomes(run: Run) -> Iterator[str]:
    """For a claim about coverage or accuracy. Ways to begin are counted by the entrance, and share its caveats."""
    samples = run.table("samples")
    yield from _if_implausible(run)
    if shares := _if_unequal(samples, samples["reason"] == Reason.OUT_OF_CONTEXT):
        yield f"{shares} run to the end of the context with no answer, and count as wrong."
    if run.manifest["study"]["unit"] == "family":
        yield from caveats_on_entrances(run)
        yield from caveats_on_families(run)


def caveats_on_entrances(run: Run) -> Iterator[str]:
    samples = run.table("samples")
    yield from _if_implausible(run)
    if shares := _if_unequal(samples, samples["entrance"].isna()):
        yield f"{shares} have no entrance."


def caveats_on_families(run: Run) -> Iterator[str]:
    if coverage.has_texts(run) and (outside := in_no_family(run)):
        yield outside


def _if_implausible(run: Run) -> Iterator[str]:
    if any(implausible_samples(run)):
        yield "Some samples are unlikely to be their checkpoint's."


def without_slopes(part: str, run: Run) -> str | None:
    """Why the model's `heads` or `neurons` are not ranked."""
    if part not in run.manifest.get("parts_without_slopes", []):
        return None
    why = "runs its own attention" if part == "heads" else "has blocks with no dense MLP"
    return f"No {part} are ranked, since this model {why}."


def too_few_correct(run: Run) -> str | None:
    """Why no intervention is measured."""
    if judgement.loss(run).status != "barely_solved":
        return None
    return "Blends, controls and prompts are skipped: too few samples are correct."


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


def implausible_samples(run: Run, only: str | None = None) -> Iterator[str]:
    """A sentence for each checkpoint, or `only` this one, whose samples are clearly beyond those limits."""
    if PLAUSIBILITY not in run.tables:
        return
    for label, rows in run.table(PLAUSIBILITY).groupby("checkpoint", sort=False):
        impossible, excess = (ratio(rows[name], rows["tokens"]) for name in ("impossible", "excess"))
        faults = []
        if impossible.low > MOST_IMPOSSIBLE:
            faults.append(f"{impossible:.1%} of their tokens lie outside its top-p or top-k")
        if excess.low > MOST_EXCESS or excess.high < -MOST_EXCESS:
            faults.append(f"a token is {excess:+.3f} nats more surprising than its own would be")
        if faults and only in (None, label):
            yield (
                f"The checkpoint '{label}' is unlikely to have written its samples: {', and '.join(faults)} "
                f"({len(rows):,} samples). Check their model, prompt, temperature and top-p. As it is, maps and blends "
                "take that difference for an effect of their edits."
            )
