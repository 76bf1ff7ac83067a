"""How much of RL's change a colder base explains, and RL's map beside that of a control which was only sharpened."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import pandas as pd

from entrance_lens.analysis import arms, coverage, judgement
from entrance_lens.analysis.arms import FITTED_ARM
from entrance_lens.analysis.claim import Contrasts, Effects
from entrance_lens.analysis.conditions import Excuse, no_loss, wording
from entrance_lens.analysis.coverage import COVERAGE, PASS_AT_K
from entrance_lens.analysis.groups import POSITION_NAMES, Group, group_name
from entrance_lens.analysis.naming import as_measured, diversity_name, outcome_name, settings_line
from entrance_lens.drawing.panels import Plot, estimates, figure, panel
from entrance_lens.probes.layer_map import cells
from entrance_lens.probes.layer_map.map_findings import share_excess
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, control_run, derived
from entrance_lens.stats.intervals import Estimate, mean, ratio, share

TABLE = "tempered"
NO_ENTRANCE = "The RL checkpoint writes no entrance to which a temperature could be fitted."
_EXPLAINED = {
    "entrance_explained": "share of the change at the entrance that the temperature explains",
    "loss_explained": "share of the lost {measure} that it explains",
    "pass_at_1_explained": "share of the change in pass@1 that it explains",
    "new_favourite": "share of problems where RL's favourite opening is not the base's",
    "new_favourite_by_temperature": "share where the temperature alone changes the favourite",
}
MOST_SHOWN = 1.5
"""A cold base can be very far from RL. The curve is cut where it is so many times the whole change."""


def is_measured(run: Run) -> bool:
    return TABLE in run.tables and not run.table(TABLE).empty


@derived
def by_temperature(run: Run, column: str) -> pd.DataFrame:
    """[problem, the base's temperature]."""
    return run.table(TABLE).pivot(index="problem", columns="temperature", values=column).astype(float)


def best_temperature(run: Run) -> float:
    """One for all problems: that under which RL's entrances are likeliest."""
    return float(by_temperature(run, "divergence").mean().idxmin())


def _usual_and_best(run: Run, column: str) -> tuple[pd.Series, pd.Series]:
    table = by_temperature(run, column)
    return table[run.manifest["study"]["sampling"]["temperature"]], table[best_temperature(run)]


def change(run: Run) -> pd.DataFrame:
    """[problem, part] in nats: RL's `whole` change at the entrance, and what the fit leaves `unexplained`."""
    whole, unexplained = _usual_and_best(run, "divergence")
    return pd.DataFrame({"whole": whole, "unexplained": unexplained})


def gap_explained(run: Run, measure: str) -> Estimate:
    """The share of the way from the base to RL that the best temperature goes. It can be over 1, or below 0."""
    ahead_of_rl = arms.change(run, measure)
    whole = ahead_of_rl[BASE, "", 0.0]
    return ratio(whole - ahead_of_rl[FITTED_ARM].iloc[:, 0], whole)


def explained(run: Run) -> dict[str, Estimate]:
    """The entry `sharpening` of summary.json, beside the temperature."""
    parts = change(run)
    same_in_rl, _ = _usual_and_best(run, "same_favourite")
    _, same_when_fitted = _usual_and_best(run, "keeps_favourite")
    found = {
        "entrance_explained": ratio(parts["whole"] - parts["unexplained"], parts["whole"]),
        "new_favourite": share(1 - same_in_rl),
        "new_favourite_by_temperature": share(1 - same_when_fitted),
    }
    if FITTED_ARM in arms.kinds(run):
        measures = {"loss_explained": arms.diversity_measure(run), "pass_at_1_explained": "pass_at_1"}
        found |= {name: gap_explained(run, measure) for name, measure in measures.items()}
    return found


@dataclass(frozen=True)
class Paired:
    rl: Estimate
    control: Estimate
    difference: Estimate
    """RL minus the control, on the same problems."""


@dataclass(frozen=True)
class BesideControl:
    gap: Paired
    parts: dict[str, Paired]
    """By group of layers, and then by span of positions."""
    shares: dict[str, Paired]
    """The parts as shares of each one's own gap. There are none unless both gaps are established."""


@derived
def beside_the_control(run: Run) -> dict[str, BesideControl]:
    """By outcome."""
    control = control_run(run)
    ours, theirs = (cells.maps(run), cells.maps(control)) if control else ({}, {})
    return {
        name: _beside(ours[name], theirs[name])
        for name in coverage.solving_outcomes(run)
        if name in ours and name in theirs
    }


def _beside(rl: cells.LayerMap, control: cells.LayerMap) -> BesideControl:
    parts = {}
    shares = {}
    places: list[tuple[str, Group | None, str | None]] = [
        (group_name(group), group, None) for group in rl.by_group if group in control.by_group
    ]
    places += [(POSITION_NAMES[span], None, span) for span in rl.by_positions if span in control.by_positions]
    for name, group, span in places:
        ours = rl.values(group, span)
        theirs = control.values(group, span)
        parts[name] = Paired(rl.part(group, span), control.part(group, span), mean(ours - theirs))
        if rl.is_established and control.is_established:
            excess = share_excess(ours, rl.gap, theirs, control.gap)
            shares[name] = Paired(rl.share(group, span), control.share(group, span), excess)
    return BesideControl(Paired(mean(rl.gap), mean(control.gap), mean(rl.gap - control.gap)), parts, shares)


def beyond_sharpening(run: Run) -> Contrasts:
    parts = change(run)
    contrasts = {"nats left unexplained, minus half of the change": parts["unexplained"] - parts["whole"] / 2}
    if (control := control_run(run)) and is_measured(control):
        of_control = change(control)["unexplained"]
        contrasts["nats left unexplained, RL minus the control"] = parts["unexplained"] - of_control
    return contrasts


def no_narrowing(run: Run) -> Excuse:
    """A loss of entropy is enough to ask what caused it."""
    by_entropy_alone = not coverage.enumerated(run) and judgement.loss(run).status == "shown"
    if not by_entropy_alone and (excuse := no_loss(run)):
        return excuse
    if "sharpening" in run.manifest["study"]["probes"] and not is_measured(run):
        return NO_ENTRANCE
    return None


def by_temperature_share(run: Run) -> Effects:
    return {"share that a temperature explains": explained(run)["entrance_explained"]}


def beside_the_verdict(run: Run) -> Effects:
    return {_EXPLAINED[key].format(**wording(run)): value for key, value in explained(run).items()}


def summary(run: Run) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    if is_measured(run):
        shares = {name: vars(value) for name, value in explained(run).items()}
        entries["sharpening"] = {"temperature": best_temperature(run), **shares}
    if control_run(run):
        entries["control"] = {"map": {outcome: asdict(found) for outcome, found in beside_the_control(run).items()}}
    return entries


def of_temperature(run: Run) -> str:
    found = explained(run)
    best = best_temperature(run)
    tried = by_temperature(run, "divergence").columns  # At either end, one beyond them might fit better.
    at_an_end = ", the last that was tried" if best in (tried.min(), tried.max()) else ""
    told = (
        f"The base fits RL's entrance best at temperature {best:.2g}{at_an_end}. That explains "
        f"{found['entrance_explained']:.0%} of the change there"
    )
    if "loss_explained" in found and found["loss_explained"].low <= found["loss_explained"].high:
        told += f", and {found['loss_explained']:.0%} of the lost {wording(run)['measure']}"
    return f"{told}. RL's favourite opening differs from the base's in {found['new_favourite']:.0%} of the problems."


def of_control(run: Run, control: Run) -> Iterator[str]:
    maps = beside_the_control(run)
    if outcome := next((name for name in (COVERAGE, PASS_AT_K) if name in maps), None):
        found = maps[outcome]
        told = (
            f"The gap in {outcome_name(run, outcome)}, base minus each, is {found.gap.control:+.3f} for the "
            f"reward-free control, and {found.gap.rl:+.3f} for RL."
        )
        differing = [
            f"{name}, {paired.rl.estimate:.0%} for RL against {paired.control.estimate:.0%} ({paired.difference:+.0%})"
            for name, paired in found.shares.items()
            if paired.difference.excludes_zero
        ]
        if not found.shares:
            yield f"{told} They are not both established, so their shares are not compared."
        elif differing:
            yield f"{told} Its share differs between them in: {'; '.join(differing)}."
        else:
            yield f"{told} No group of layers or span of positions has a clearly different share of it."
    else:
        yield f"The reward-free control has a gap of {judgement.loss(control).gap:+.3f}. There is no map to compare."


def temperature_fit(run: Run) -> pd.DataFrame:
    table = by_temperature(run, "divergence")
    whole = change(run)["whole"].mean()
    shown = table.loc[:, table.mean() <= MOST_SHOWN * whole + 1e-9]
    rows = [
        {"x": x, "series": "left unexplained", "look": RL} | vars(mean(divergence)) for x, divergence in shown.items()
    ]
    half = {"series": "half of RL's change", "look": "muted", "estimate": whole / 2}
    rows += [{"x": x} | half for x in (shown.columns.min(), shown.columns.max())]
    fit = panel("curve", pd.DataFrame(rows), "x", "RL's divergence at the entrance (nats)", "the base's temperature")

    found = explained(run)
    names = {
        "entrance_explained": "change at the entrance",
        "loss_explained": f"lost {diversity_name(run, arms.diversity_measure(run))}",
        "pass_at_1_explained": "change in pass@1",
    }
    shares = estimates({name: found[key] for key, name in names.items() if key in found}).dropna(subset="low")
    title = f"At the best temperature, {best_temperature(run):.2g}"
    parts = [panel("row", shares, "name", "share explained", panel=title)] if len(shares) else []
    return figure(fit.assign(panel="The fit"), *parts, note=settings_line(run))


def beside_control(run: Run, outcome: str) -> pd.DataFrame:
    found = beside_the_control(run)[outcome]
    name = as_measured(run, outcome_name(run, outcome))
    quantity = f"gap in {name}, base minus the checkpoint"
    parts = {"the whole gap": found.gap, **found.parts}
    sides = {"RL": "rl", "reward-free control": "control", "RL's gap minus the control's": "difference"}
    panels = [
        panel(
            "row",
            estimates({place: getattr(paired, side) for place, paired in parts.items()}),
            "name",
            quantity,
            panel=title,
        )
        for title, side in sides.items()
    ]
    return figure(*panels, note=settings_line(run))


def _control_plot(outcome: str, name: str) -> Plot:
    caption = (
        f"Each part of the gap in {name}, base minus the checkpoint, by layers and then by positions. The control was "
        "trained toward the base's own colder logits, with no reward. What it shares with RL says nothing about "
        "rewards. The differences are paired by problem."
    )
    title = f"RL beside mere sharpening: {name}"
    return Plot(
        f"control_{outcome}",
        title,
        caption,
        (),
        partial(beside_control, outcome=outcome),
        applies=lambda run: "control" in run.manifest and outcome in beside_the_control(run),
    )


PLOTS = (
    Plot(
        "sharpening",
        "Is RL just a colder base?",
        "Left: how far RL's entrance is from the base's at each temperature. For a merely sharpened model the curve "
        "would dip to zero; the claim is that it stays above the level line. Right: how much of the way from the base "
        "to RL the best temperature goes. A share is left out if its whole is not established.",
        (),
        temperature_fit,
        applies=is_measured,
    ),
    _control_plot(coverage.COVERAGE, "coverage"),
    _control_plot(coverage.PASS_AT_1, "pass@1"),
    _control_plot(coverage.PASS_AT_K, "pass@k"),
)
