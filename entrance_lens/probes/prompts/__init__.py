"""Does asking for variety bring the lost solutions back?"""

import pandas as pd

from entrance_lens.analysis import arms, conditions
from entrance_lens.analysis.arms import ARM_TABLES, best_prompt, has_kind
from entrance_lens.analysis.claim import Claim, Contrasts, Effects, means_of
from entrance_lens.analysis.conditions import Excuse, no_texts
from entrance_lens.analysis.naming import settings_line
from entrance_lens.drawing.panels import Plot, arm_quantities, figure, stressed_rows
from entrance_lens.probes.probe import LISTED_SOLUTIONS, Deferred, Probe
from entrance_lens.runs.manifest import BASE
from entrance_lens.runs.store import Run
from entrance_lens.stats.contrasts import tested
from entrance_lens.stats.intervals import MIN_PROBLEMS

LEAST_OBEYED = 0.05


def prompting_fails(run: Run) -> Contrasts:
    gains = arms.held_out_change(run, run.manifest["study"]["unit"])
    name, value = best_prompt(run)
    return {
        f"a quarter of the loss minus the best gain ({name})": gains[BASE, "", 0.0] / 4 - gains["prompt", name, value]
    }


def no_prompts(run: Run) -> Excuse:
    prompts = run.manifest["study"]["format"]["diversity_prompts"]
    return no_texts(run) or (None if prompts else "The format has no natural-language prompts to try.")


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


def _effects(run: Run) -> Effects:
    gains = arms.held_out_change(run, run.manifest["study"]["unit"])
    best = gains["prompt", *best_prompt(run)]
    return means_of({"coverage from the best prompt": best, "from the base": gains[BASE, "", 0.0]})


def _figure(run: Run) -> pd.DataFrame:
    parts = []
    for measure, label in arm_quantities(run).items():
        change = arms.change(run, measure)
        names = {name: f"{name} ({values.count()} problems)" for (name, _), values in change["prompt"].items()}
        rows = {names[name]: values for (name, _), values in change["prompt"].items()}
        rows["a quarter of the way to the base"] = change[BASE, "", 0.0] / 4
        parts.append(stressed_rows(rows, label, names[best_prompt(run)[0]]))
    return figure(*parts, note=settings_line(run))


PLOT = Plot(
    "prompts",
    "Asking for diversity",
    "The RL model with each of the format's diversity prompts in front of the question. The coloured one did best on "
    "a third of the problems; the verdict judges it on the others.",
    (),
    _figure,
    applies=has_kind("prompt"),
)


PROMPTING_FAILS = Claim(
    "prompting_fails",
    "The model follows instructions, yet the best diversity prompt, chosen on other problems, recovers under a "
    "quarter of the loss.",
    prompting_fails,
    probe="prompts",
    unless=no_prompts,
    doubt=prompts_may_go_unread,
    rests_on=("arm_samples", "kind != 'prompt'"),
    figure="prompts",
    question="Does asking for variety fail to help?",
    effects=_effects,
    caveats=conditions.caveats_on_outcomes,
)
PROBES = [
    Probe(
        "prompts",
        steps=Deferred("entrance_lens.probes.prompts.prompt_measure").steps,
        of="pair",
        tables=ARM_TABLES | {"steering": "problem obeyed"},
        unless=conditions.too_few_correct,
        settings=(),
        requires=(LISTED_SOLUTIONS,),
        section="What brings it back",
        plots=[PLOT],
        claims=[PROMPTING_FAILS],
    )
]
