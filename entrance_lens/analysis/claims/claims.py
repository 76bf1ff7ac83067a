"""The claims that every study judges. A contrast is a value for each problem, positive if the claim is true."""

from dataclasses import replace

import pandas as pd

from entrance_lens.analysis.claims import conditions
from entrance_lens.analysis.claims.claim import Claim
from entrance_lens.analysis.claims.verdicts import Verdict, decide
from entrance_lens.analysis.constants import ALPHA, MARGIN
from entrance_lens.analysis.measures import arms, coverage, entrances, families, judgement, sharpening, unknown
from entrance_lens.analysis.naming import diversity_name, unit_name
from entrance_lens.analysis.statistics.intervals import MIN_PROBLEMS
from entrance_lens.runs.control import control_run
from entrance_lens.runs.store import BASE, Run, derived

Contrasts = dict[str, pd.Series]


def wording(run: Run) -> dict[str, object]:
    study, measure = run.manifest["study"], arms.diversity_measure(run)
    return {
        "source": "exact" if coverage.is_exact(run) else "sampled",
        "guard": f", and costs less than {study.get('margin', MARGIN):g} of pass@1" if measure == "pass_at_k" else "",
        "unit": unit_name(run, study["unit"]) if coverage.enumerated(run) else "solutions",
        "entrance_unit": unit_name(run, families.entrance_unit(run)),
        "alpha": study.get("alpha", ALPHA),
        "margin": study.get("margin", MARGIN),
        "measure": diversity_name(run, measure),
        "midway": "first retry" if study.get("format", {}).get("style") == "free" else "second opening",
    }


def coverage_falls(run: Run) -> Contrasts:
    return {"coverage, base minus RL": coverage.gap(coverage.judged(run, run.manifest["study"]["unit"]))}


def access_not_execution(run: Run) -> Contrasts:
    parts = families.loss_split(run)
    return {"access's part minus execution's": parts["access"] - parts["execution"]}


def entrance_shift(run: Run) -> Contrasts:
    shift = entrances.shift_by_group(run)["per_token"]
    controls = {"later choices": shift["later_choices"]}
    if shift["first_retry"].count() >= MIN_PROBLEMS:
        controls["first retry"] = shift["first_retry"]
    return {f"nats a token, entrance minus {name}": shift["entrance"] - later for name, later in controls.items()}


def open_inside(run: Run) -> Contrasts:
    rates = families.low_access(run)
    return {
        "forced execution minus chance": rates["rl_forced"] - rates["chance"],
        "forced execution minus half the base's": rates["rl_forced"] - rates["base_forced"] / 2,
        "forced execution minus half that of RL's frequent families": rates["rl_forced"] - rates["rl_frequent"] / 2,
    }


def prompting_fails(run: Run) -> Contrasts:
    _, gains = arms.split(run, arms.change(run, run.manifest["study"]["unit"]))
    name, value = arms.best_prompt(run)
    return {
        f"a quarter of the loss minus the best gain ({name})": gains[BASE, "", 0.0] / 4 - gains["prompt", name, value]
    }


def late_layers(run: Run) -> Contrasts:
    study, measure = run.manifest["study"], arms.diversity_measure(run)
    gains = arms.change(run, measure)
    blends = gains["blend"].xs(study["alpha"], axis=1, level="value")
    contrasts = {
        f"{wording(run)['measure']} restored by the late third": blends["late"],
        "late minus early third": blends["late"] - blends["early"],
        "late minus middle third": blends["late"] - blends["middle"],
        "late minus random direction": blends["late"] - gains["random"].mean(axis=1),
    }
    if measure == "pass_at_k":
        cost = arms.change(run, "pass_at_1")["blend", "late", study["alpha"]]
        contrasts["pass@1 change plus the margin"] = cost + study["margin"]
    return contrasts


def beyond_sharpening(run: Run) -> Contrasts:
    parts = sharpening.change(run)
    contrasts = {"nats left unexplained, minus half of the change": parts["unexplained"] - parts["whole"] / 2}
    if (control := control_run(run)) and sharpening.is_measured(control):
        of_control = sharpening.change(control)["unexplained"]
        contrasts["nats left unexplained, RL minus the control"] = parts["unexplained"] - of_control
    return contrasts


def paper_window(run: Run) -> Contrasts:
    """`late_layers` for the paper's own window. It is shown beside the claim, and gets no verdict."""
    study = run.manifest["study"]
    gains = arms.change(run, arms.diversity_measure(run))
    own = gains["blend", "paper", study["alpha"]]
    others = {
        f"paper's window minus the {name} window": own - rival for (name, _), rival in gains["paper_control"].items()
    }
    return {f"{wording(run)['measure']} restored by the paper's window": own, **others}


def entrance_beats_midway(run: Run) -> Contrasts:
    gains = arms.change(run, whole_solution_unit(run))["base_logits"]
    _, control = gains.columns.get_level_values("window")
    return {f"entrance minus {control}": gains["entrance", 1.0] - gains[control, 1.0]}


def whole_solution_unit(run: Run) -> str:
    """Family coverage would favour the entrance by construction."""
    return "distinct" if run.manifest["study"]["unit"] == "distinct" else "canonical"


def free_repair(run: Run) -> Contrasts:
    study = run.manifest["study"]
    window, alpha = arms.best_blend(run)
    gain, cost = (
        arms.split(run, arms.change(run, name))[1]["blend", window, alpha] for name in (study["unit"], "pass_at_1")
    )
    blend = f"blend '{window}' at {alpha:g}"
    return {f"coverage gained ({blend})": gain, f"pass@1 change plus the margin ({blend})": cost + study["margin"]}


_BUILT_IN = (
    Claim(
        "coverage_falls",
        "RL's {source} coverage of {unit} is below the base's, also at equal numbers of correct samples.",
        coverage_falls,
        unless=lambda run: conditions.no_coverage(run) or conditions.barely_solved(run, "inconclusive"),
        figure="coverage",
    ),
    Claim(
        "access_not_execution",
        "Access carries more of the lost coverage of {entrance_unit} than execution.",
        access_not_execution,
        probe="access",
        unless=conditions.no_lost_entrances,
        figure="split",
    ),
    Claim(
        "entrance_shift",
        "Where {entrance_unit} are lost, the likelihood shift per token is larger at the entrance than at later choices.",
        entrance_shift,
        probe="likelihood",
        unless=conditions.no_lost_entrances,
        figure="shift",
    ),
    Claim(
        "open_inside",
        "In the ways to begin that RL seldom takes, its forced first attempts succeed more often than chance, and over half as often as "
        "the base's, or its own in frequent ones.",
        open_inside,
        probe="access",
        unless=conditions.no_lost_entrances,
        figure="split",
    ),
    Claim(
        "prompting_fails",
        "The model follows instructions, yet the best diversity prompt, chosen on other problems, recovers under a "
        "quarter of the loss.",
        prompting_fails,
        probe="prompts",
        unless=conditions.no_prompts,
        doubt=conditions.prompts_may_go_unread,
        figure="prompts",
    ),
    Claim(
        "late_layers",
        "Blending the last third of the blocks at alpha {alpha:g} restores {measure}, and more than the first third, "
        "the middle third or a random direction of the same norm{guard}.",
        late_layers,
        probe="blends",
        unless=conditions.no_loss,
        doubt=conditions.damage_may_explain_it,
        figure="late_layers",
    ),
    Claim(
        "beyond_sharpening",
        "The base, at the temperature that fits best, explains under half of RL's change at the entrance.",
        beyond_sharpening,
        probe="sharpening",
        unless=conditions.no_narrowing,
        figure="sharpening",
    ),
    Claim(
        "entrance_beats_midway",
        "The base's logits restore more coverage of whole solutions at the entrance alone than at the {midway}.",
        entrance_beats_midway,
        probe="blends",
        unless=conditions.no_midway,
        doubt=conditions.midway_is_seldom_reached,
        figure="entrance_or_midway",
    ),
    Claim(
        "free_repair",
        "A blend, chosen on other problems, raises coverage and costs less than {margin:g} of pass@1.",
        free_repair,
        probe="blends",
        unless=conditions.no_lost_coverage,
        figure="blend_grid",
    ),
)
CLAIMS = {claim.name: claim for claim in _BUILT_IN}
"""Their rules have slots, which `wording` fills."""


_FAVOURED_BY = {
    "access_not_execution": ("crossed_samples", "checkpoint == 'rl'"),
    "open_inside": ("forced_samples", "checkpoint == 'rl'"),
    "prompting_fails": ("arm_samples", "kind != 'prompt'"),
    "late_layers": ("arm_samples", "kind == 'blend' and window == 'late'"),
    "entrance_beats_midway": ("arm_samples", "window == 'entrance'"),
    "free_repair": ("arm_samples", "kind == 'blend'"),
}
"""For each claim that rests on samples of its own: their table, and those of them whose success speaks for it."""


@derived
def verdicts(run: Run) -> dict[str, Verdict]:
    found = {name: claim.judge(run) for name, claim in CLAIMS.items()}
    for name, verdict in found.items():
        if verdict.verdict in ("supported", "contradicted") and (doubt := _doubt(run, name, verdict)):
            found[name] = replace(verdict, verdict="inconclusive", reason=doubt)
    return found


def _doubt(run: Run, name: str, verdict: Verdict) -> str | None:
    """A yes or a no must hold however the samples that are cut off or not graded would end."""
    if name == "coverage_falls":
        return judgement.loss(run).doubt
    for supposed in unknown.extremes(run, *_FAVOURED_BY[name]) if name in _FAVOURED_BY else ():
        if decide(CLAIMS[name].contrasts(supposed), run.manifest["problems"]["studied"]).verdict != verdict.verdict:
            share = unknown.flags(run.table(_FAVOURED_BY[name][0])).mean()
            return f"{share:.1%} of the samples behind it are cut off or not graded, and how they end could change it."
    return None
