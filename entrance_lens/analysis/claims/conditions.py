"""When a built-in claim does not apply to a run, and when its contrasts would hold for the wrong reason."""

import pandas as pd

from entrance_lens.analysis.claims.verdicts import Outcome, Verdict
from entrance_lens.analysis.measures import arms, coverage, families, judgement, sharpening
from entrance_lens.analysis.naming import diversity_name, unit_name
from entrance_lens.analysis.statistics.contrasts import tested
from entrance_lens.analysis.statistics.intervals import MIN_PROBLEMS
from entrance_lens.runs.store import Run
from entrance_lens.tasks.task import UNITS

Excuse = str | Verdict | None

LEAST_REACH = 0.25
"""The midway control must reach so many samples for each one that the edit at the entrance reaches."""
LEAST_OBEYED = 0.05


def barely_solved(run: Run, outcome: Outcome) -> Verdict | None:
    barely = judgement.loss(run).status == "barely_solved"
    return Verdict(outcome, reason="There are too few correct samples to measure coverage.") if barely else None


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
    return no_texts(run) or no_loss(run, families.entrance_unit(run))


def no_prompts(run: Run) -> Excuse:
    prompts = run.manifest["study"]["format"]["diversity_prompts"]
    return no_texts(run) or (None if prompts else "The format has no natural-language prompts to try.")


def no_midway(run: Run) -> Excuse:
    if (excuse := no_texts(run)) or "blends" not in run.manifest["study"]["probes"]:
        return excuse
    if "base_logits" not in arms.kinds(run):
        return "Some problems have no later choice to set against it."
    never = "arm_samples" in run.tables and not reached(run)["first retry"].any()
    return "No sample of RL retries, so there is no later opening to set against it." if never else None


def no_narrowing(run: Run) -> Excuse:
    """A loss of entropy is enough to ask what caused it."""
    by_entropy_alone = not coverage.enumerated(run) and judgement.loss(run).status == "shown"
    if not by_entropy_alone and (excuse := no_loss(run)):
        return excuse
    if "sharpening" in run.manifest["study"]["probes"] and not sharpening.is_measured(run):
        return "The RL checkpoint writes no entrance to which a temperature could be fitted."
    return None


def reached(run: Run) -> pd.DataFrame:
    """[problem, opening]: the share of RL's samples that were rewound to it."""
    unreached = arms.measured(run, "unreached")["base_logits"].droplevel("value", axis=1)
    return 1 - unreached / run.manifest["study"]["samples"]


def prompts_may_go_unread(run: Run) -> str | None:
    if "steering" not in run.tables:
        return "This run has no test of whether the model reads instructions. Grow it with the probe 'sharpening'."
    if run.table("steering").empty:
        return "The prompts fail, but the model may not read them: it could not be told to use an opening."
    obeyed = tested(run.table("steering")["obeyed"] - LEAST_OBEYED)
    if obeyed.above and obeyed.estimate.n >= MIN_PROBLEMS:
        return None
    shift = tested(run.table("steering")["obeyed"]).estimate
    return (
        f"The prompts fail, but the model may not read them: naming an opening changes how often it is written by "
        f"{shift:+.0%} on {shift.n} problems, which is not clearly over {LEAST_OBEYED:.0%}."
    )


def midway_is_seldom_reached(run: Run) -> str | None:
    if "arm_samples" not in run.tables:
        return None
    entrance, retry = reached(run)[["entrance", "first retry"]].mean()
    if retry >= LEAST_REACH * entrance:
        return None
    return f"The control is too weak to lose: it reaches {retry:.0%} of the samples, and the entrance {entrance:.0%}."


def damage_may_explain_it(run: Run) -> str | None:
    by_entropy = arms.diversity_measure(run) == "entropy"
    return "Only entropy could be measured, and damage to the model raises that too." if by_entropy else None
