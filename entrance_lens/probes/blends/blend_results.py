"""What blends bring back: the contrasts of three claims, and the late blend against simpler remedies.

Each remedy has a strength, and traces a curve of coverage against pass@1 as that grows. The curve is read at the late
blend's pass@1, by interpolating between its measured points. The bootstrap does this anew in each resample.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from entrance_lens.analysis import arms
from entrance_lens.analysis.claim import Contrasts, Effects, Verdict, means_of
from entrance_lens.analysis.conditions import Excuse, no_texts, wording
from entrance_lens.analysis.coverage import PASS_AT_K
from entrance_lens.analysis.naming import diversity_name, window_names
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, as_it_is, derived
from entrance_lens.stats.contrasts import ranked
from entrance_lens.stats.intervals import MIN_PROBLEMS, UNDEFINED, Estimate, statistic

LEAST_REACH = 0.25
"""The midway control must reach so many samples for each one that the edit at the entrance reaches."""
Key = tuple[str, str, float]
"""An arm's kind, window and strength."""
PAPER = '"Locked at the Entrance, Open Inside" (arXiv 2608.29188)'
SMALL = 0.05
"""A smaller effect gets a third decimal."""
_THE_TEST = {
    "supported": "Yes, the late layers restore more than the others{guard}.",
    "contradicted": "No, the late layers fail the test of restoring more than the others{guard}.",
    "inconclusive": "It is unclear whether the late layers restore more than the others{guard}.",
}


def _window_gains(run: Run) -> pd.DataFrame:
    """[problem, window]: the diversity that each blend at the study's alpha gains over RL."""
    blends = arms.change(run, arms.diversity_measure(run))["blend"]
    return blends.xs(run.manifest["study"]["alpha"], axis=1, level="value")


def late_layers(run: Run) -> Contrasts:
    study = run.manifest["study"]
    measure = arms.diversity_measure(run)
    blends = _window_gains(run)
    contrasts = {
        f"{wording(run)['measure']} restored by the late third": blends["late"],
        "late minus early third": blends["late"] - blends["early"],
        "late minus middle third": blends["late"] - blends["middle"],
        "late minus random direction": blends["late"] - arms.change(run, measure)["random"].mean(axis=1),
    }
    if measure == "pass_at_k":
        cost = arms.change(run, "pass_at_1")["blend", "late", study["alpha"]]
        contrasts["pass@1 change plus the margin"] = cost + study["margin"]
    return contrasts


def entrance_beats_midway(run: Run) -> Contrasts:
    """By problem: the coverage gained when the base makes the first choice, minus that when it makes a later one."""
    gains = _gains_at_one_choice(run)
    _, control = gains.columns
    return {f"entrance minus {control}": gains["entrance"] - gains[control]}


def _gains_at_one_choice(run: Run) -> pd.DataFrame:
    """[problem, choice], in whole solutions. Ways to begin would favour the entrance by construction."""
    unit = "distinct" if run.manifest["study"]["unit"] == "distinct" else "canonical"
    return arms.change(run, unit)["base_logits"].droplevel("value", axis=1)


def free_repair(run: Run) -> Contrasts:
    """On the problems that did not choose the best blend: its gain in coverage, and the margin that its cost leaves."""
    study = run.manifest["study"]
    window, alpha = best_blend(run)
    gain = arms.held_out_change(run, study["unit"])["blend", window, alpha]
    cost = arms.held_out_change(run, "pass_at_1")["blend", window, alpha]
    blend = f"blend '{window}' at {alpha:g}"
    return {f"coverage gained ({blend})": gain, f"pass@1 change plus the margin ({blend})": cost + study["margin"]}


def no_midway(run: Run) -> Excuse:
    """Why the entrance cannot be set against a later choice, or None if it can."""
    if (excuse := no_texts(run)) or "blends" not in run.manifest["study"]["probes"]:
        return excuse
    if "base_logits" not in arms.kinds(run):
        return "Some problems have no later choice to set against it."
    never = "arm_samples" in run.tables and not reached(run)["first retry"].any()
    return "No sample of RL retries, so there is no later opening to set against it." if never else None


def reached(run: Run) -> pd.DataFrame:
    """[problem, opening]: the share of RL's samples that were rewound to it."""
    unreached = arms.measured(run, "unreached")["base_logits"].droplevel("value", axis=1)
    return 1 - unreached / run.manifest["study"]["samples"]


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


def window_effects(run: Run) -> Effects:
    alpha = run.manifest["study"]["alpha"]
    names = window_names(run)
    gains = _window_gains(run)
    found = {f"{wording(run)['measure']} from {names['late']}": gains["late"]}
    found |= {f"from the {window} third": gains[window] for window in ("middle", "early")}
    found |= {f"from the paper's window, {names['paper']}": gains["paper"]} if "paper" in gains else {}
    return means_of(found | {"pass@1 gained by the late blend": arms.change(run, "pass_at_1")["blend", "late", alpha]})


def one_choice_effects(run: Run) -> Effects:
    """The coverage gained from the base's logits at the entrance, and from those at the later choice."""
    gains = _gains_at_one_choice(run)
    _, control = gains.columns
    return means_of({"coverage from the entrance": gains["entrance"], f"from the {control}": gains[control]})


def repair_effects(run: Run) -> Effects:
    """What the best blend gains, on the problems that did not choose it."""
    measures = {"coverage gained over RL": run.manifest["study"]["unit"], "pass@1 gained over RL": "pass_at_1"}
    chosen = ("blend", *best_blend(run))
    return means_of({name: arms.held_out_change(run, measure)[chosen] for name, measure in measures.items()})


@derived
def leads(run: Run) -> dict[str, Estimate]:
    """By remedy, the late blend's lead in coverage. It is undefined if the remedy is never that accurate."""
    late = ("blend", "late", run.manifest["study"]["alpha"])
    accuracy, covered = (arms.measured(run, measure) for measure in ("pass_at_1", arms.diversity_measure(run)))
    found = {}
    for name, curve in _curves(run, list(arms.complete(run, accuracy))).items():
        values = np.stack([table[[late, *curve]].to_numpy(float) for table in (accuracy, covered)], axis=1)
        values = values[~np.isnan(values).any(axis=(1, 2))]
        means = pd.DataFrame(values[:, 0]).mean().to_numpy()
        found[name] = statistic(values, _lead) if means[1:].max() >= means[0] else UNDEFINED
    return found


def _curves(run: Run, measured: list[Key]) -> dict[str, list[Key]]:
    """Each remedy's arms in order, with the unedited checkpoints that it starts and ends at."""
    base = (BASE, "", 0.0)
    rl = (RL, "", 0.0)

    def of(*kinds: str, window: str = "") -> list[Key]:
        return sorted((key for key in measured if key[0] in kinds and key[1] == window), key=lambda key: key[2])

    curves = {}
    if blends := of("blend", window="all"):
        curves["the all-layers blend"] = [rl, *blends, base]
    if hotter := of("rl_hotter"):
        curves["a hotter RL"] = [rl, *hotter]
    if hotter := of("entrance_hotter"):
        curves["RL with a hotter entrance"] = [rl, *hotter]
    if tempered := of("base_colder", arms.FITTED_ARM):
        usual = run.manifest["study"]["sampling"]["temperature"]
        curves["the base at another temperature"] = sorted([*tempered, base], key=lambda key: key[2] or usual)
    return curves


def _lead(means: np.ndarray) -> np.ndarray:
    """From [..., pass@1 or coverage, the late blend and then the curve's points]."""
    accuracy = means[..., 0, :]
    covered = means[..., 1, :]
    return covered[..., 0] - best_at(accuracy[..., :1], accuracy[..., 1:], covered[..., 1:])


def best_at(wanted: np.ndarray, accuracy: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """The most coverage along a curve at the wanted pass@1 or above. A curve that never gets there has none.

    >>> float(best_at(np.array([0.45]), np.array([0.5, 0.3]), np.array([0.2, 0.6])).round(6))
    0.3
    """
    excess = accuracy - wanted
    crosses = excess[..., :-1] * excess[..., 1:] < 0
    along = excess[..., :-1] / np.where(crosses, -np.diff(excess), 1)
    crossings = np.where(crosses, covered[..., :-1] + along * np.diff(covered), 0)
    return np.concatenate([crossings, np.where(excess >= 0, covered, 0)], axis=-1).max(axis=-1)


def _simpler_remedies(run: Run) -> dict[str, pd.Series]:
    """As they were measured, whatever their accuracy."""
    alpha = run.manifest["study"]["alpha"]
    rows = {}
    measures = {arms.diversity_measure(run): wording(run)["measure"], "pass_at_1": "pass@1"}
    for measure, label in measures.items():
        change = arms.complete(run, arms.change(run, measure))
        for kind, window, value in change:
            lead = change["blend", "late", alpha] - change[kind, window, value]
            if (kind, window, value) == ("blend", "all", alpha):
                rows[f"late minus the all-layers blend at the same alpha: {label}"] = lead
            elif kind == arms.FITTED_ARM:
                rows[f"late minus the base at its best-fitting temperature: {label}"] = lead
    return rows


def _other_windows(run: Run) -> dict[str, pd.Series]:
    """`late_layers` for the paper's own window, which is shown beside the claim and gets no verdict.

    Then the late third's lead over others at equal weight distance, and when RL's layers are put into the base.
    """
    gains = arms.change(run, arms.diversity_measure(run))
    blends = _window_gains(run)
    rows = {f"{wording(run)['measure']} restored by the paper's window": blends["paper"]}
    for (name, _), rival in gains["paper_control"].items():
        rows[f"paper's window minus the {name} window"] = blends["paper"] - rival
    for (window, alpha), rival in gains.get("equal_distance", pd.DataFrame()).items():
        rows[f"late minus {window} third at equal weight distance (alpha {alpha:.2f})"] = blends["late"] - rival
    lost = gains["induce"].droplevel("value", axis=1).rsub(gains[BASE, "", 0.0], axis=0)
    return rows | {f"induce: late minus {name} third": lost["late"] - lost[name] for name in ("early", "middle")}


def remedies_ahead(run: Run) -> dict[str, Estimate]:
    """By remedy, its lead over the late blend, where that is clear."""
    behind = {name: lead for name, lead in leads(run).items() if lead.n >= MIN_PROBLEMS and lead.high < 0}
    return {name: Estimate(-lead.estimate, -lead.high, -lead.low, lead.n) for name, lead in behind.items()}


def better_remedies(run: Run) -> Iterator[str]:
    """A supported `late_layers` says that late blocks beat other blocks. Something simpler may beat them all."""
    for name, ahead in remedies_ahead(run).items():
        yield f"At the late blend's pass@1 or above, {name} has more {wording(run)['measure']}: {ahead:+.3f}."


def on_the_papers_claim(run: Run, verdict: Verdict) -> str:
    claim = f"{PAPER} says that blending the late layers with the earlier checkpoint undoes the loss."
    if not verdict.contrasts:
        return "" if verdict.verdict == "not_applicable" else f"It is not judged here. {verdict.reason} {claim}"
    late, middle, early, *_ = window_effects(run).values()
    from_late, from_middle, from_early = (
        format(effect, "+.3f" if abs(late.estimate) < SMALL else "+.2f") for effect in (late, middle, early)
    )
    measure = arms.diversity_measure(run)
    whole = arms.change(run, measure)[BASE, "", 0.0].mean()
    guard = " while keeping accuracy" * (measure == PASS_AT_K)
    return (
        f"{_THE_TEST[verdict.verdict].format(guard=guard)} That test asks less than the paper. {claim} "
        f"Of a gap of {whole:.2f} in {diversity_name(run, measure)}, moving the last "
        f"third ({window_names(run)['late']}) {run.manifest['study']['alpha']:.0%} of the way back gives {from_late}, "
        f"the middle third {from_middle} and the first {from_early}."
    )


@derived
def best_blend(run: Run) -> tuple[str, float]:
    """The window and alpha that gain most coverage within the margin, on the selection problems.

    Only blends that were measured on every problem count.
    """
    run = as_it_is(run)
    study = run.manifest["study"]
    n_held_out = int((~run.table("problems")["selection"]).sum())
    gains, _ = arms.split(run, arms.complete(run, arms.change(run, study["unit"]))["blend"])
    costs, _ = arms.split(run, arms.complete(run, arms.change(run, "pass_at_1"))["blend"])
    return ranked(gains, costs, study["margin"], n_held_out)[0]


def on_the_frontier(accuracy: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """Which points no other point beats on both measures."""
    at_least = (accuracy[:, None] <= accuracy) & (covered[:, None] <= covered)
    better = (accuracy[:, None] < accuracy) | (covered[:, None] < covered)
    return np.logical_not((at_least & better).any(axis=1))


def beside_the_late_blend(run: Run) -> Effects:
    rivals = _simpler_remedies(run) | (_other_windows(run) if "induce" in arms.kinds(run) else {})
    measure = wording(run)["measure"]
    at_one_accuracy = {f"late minus {name}, at the same pass@1: {measure}": lead for name, lead in leads(run).items()}
    return {**means_of(rivals), **at_one_accuracy}


def shares_rewound(run: Run) -> Effects:
    if "arm_samples" not in run.tables:
        return {}
    return means_of({f"share of samples rewound to the {opening}": share for opening, share in reached(run).items()})
