"""The eight claims. Each is a rule and its contrasts: per-problem values that are positive if the claim is true."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from entrance_lens.analysis import arms, coverage, entrances, families
from entrance_lens.analysis.constants import ALPHA, MARGIN
from entrance_lens.analysis.intervals import MIN_PROBLEMS
from entrance_lens.analysis.naming import entropy_name
from entrance_lens.analysis.store import BASE, Run, derived, kind_of
from entrance_lens.analysis.verdicts import Outcome, Verdict, decide

Contrasts = dict[str, pd.Series]


@dataclass(frozen=True)
class Claim:
    contrasts: Callable[[Run], Contrasts]
    rule: str
    """With the slots of `wording` to be filled in."""
    probe: str
    figure: str


def wording(run: Run) -> dict[str, object]:
    study = run.manifest["study"]
    return {
        "alpha": study.get("alpha", ALPHA),
        "margin": study.get("margin", MARGIN),
        "measure": "coverage" if coverage.enumerated(run) else entropy_name(run),
        "midway": "first retry" if study.get("format", {}).get("style") == "free" else "second opening",
    }


def coverage_falls(run: Run) -> Contrasts:
    return {"coverage, base minus RL": coverage.gap(coverage.sampled(run, run.manifest["study"]["unit"]))}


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
    }


def prompting_fails(run: Run) -> Contrasts:
    _, gains = arms.split(run, arms.change(run, run.manifest["study"]["unit"]))
    name, value = arms.best_prompt(run)
    return {
        f"a quarter of the loss minus the best gain ({name})": gains[BASE, "", 0.0] / 4 - gains["prompt", name, value]
    }


def late_layers(run: Run) -> Contrasts:
    study = run.manifest["study"]
    gains = arms.change(run, study["unit"])
    blends = gains["blend"].xs(study["alpha"], axis=1, level="value")
    return {
        f"{wording(run)['measure']} restored by the late third": blends["late"],
        "late minus early third": blends["late"] - blends["early"],
        "late minus middle third": blends["late"] - blends["middle"],
        "late minus random direction": blends["late"] - gains["random"].mean(axis=1),
    }


def paper_window(run: Run) -> Contrasts:
    """`late_layers` for the paper's own window. It is shown beside the claim, and is not one of the eight."""
    study = run.manifest["study"]
    gains = arms.change(run, study["unit"])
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


CLAIMS = {
    "coverage_falls": Claim(coverage_falls, "RL's sampled coverage is below the base's.", "samples", "coverage"),
    "access_not_execution": Claim(
        access_not_execution, "Access carries more of the lost coverage than execution.", "access", "split"
    ),
    "entrance_shift": Claim(
        entrance_shift,
        "The likelihood shift per token is larger at the entrance than at later choices.",
        "likelihood",
        "shift",
    ),
    "open_inside": Claim(
        open_inside,
        "In low-access families, RL's forced execution is above chance and above half the base's.",
        "access",
        "split",
    ),
    "prompting_fails": Claim(
        prompting_fails,
        "The best diversity prompt, chosen on other problems, recovers under a quarter of the loss.",
        "prompts",
        "prompts",
    ),
    "late_layers": Claim(
        late_layers,
        "Blending the last third of the blocks at alpha {alpha:g} restores {measure}, and more than the first third, "
        "the middle third or a random direction of the same norm.",
        "blends",
        "late_layers",
    ),
    "entrance_beats_midway": Claim(
        entrance_beats_midway,
        "The base's logits restore more coverage of whole solutions at the entrance alone than at the {midway}.",
        "blends",
        "entrance_or_midway",
    ),
    "free_repair": Claim(
        free_repair,
        "A blend, chosen on other problems, raises coverage and costs less than {margin:g} of pass@1.",
        "blends",
        "blend_grid",
    ),
}


@derived
def verdicts(run: Run) -> dict[str, Verdict]:
    studied = run.manifest["problems"]["studied"]
    return {name: _excuse(run, name) or decide(claim.contrasts(run), studied) for name, claim in CLAIMS.items()}


def _excuse(run: Run, name: str) -> Verdict | None:
    """Why a claim is not put to its contrasts, if it is not."""
    status, study = coverage.loss(run).status, run.manifest["study"]
    if kind_of(run) == "scored" and CLAIMS[name].probe != "samples":
        return Verdict("not_applicable", reason="It needs the checkpoints' weights.")
    if not coverage.enumerated(run) and name != "late_layers":
        return Verdict("not_applicable", reason="The task's solutions cannot be listed, so coverage is not defined.")
    if status == "barely_solved":
        outcome: Outcome = "inconclusive" if name == "coverage_falls" else "not_applicable"
        return Verdict(outcome, reason="There are too few correct samples to measure coverage.")
    if name != "coverage_falls" and status in ("gain", "not_shown"):
        return Verdict("not_applicable", reason=f"No loss of {wording(run)['measure']} is shown.")
    if name == "prompting_fails" and not study["format"]["diversity_prompts"]:
        return Verdict("not_applicable", reason="The format has no natural-language prompts to try.")
    if CLAIMS[name].probe not in study["probes"]:
        return Verdict("inconclusive", reason=f"Not measured: it needs the probe '{CLAIMS[name].probe}'.")
    if name == "entrance_beats_midway" and "base_logits" not in arms.kinds(run):
        return Verdict("not_applicable", reason="Some problems have no second calculation.")
    return None
