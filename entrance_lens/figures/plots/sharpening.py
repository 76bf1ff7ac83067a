"""The figures that set RL beside mere sharpening."""

from functools import partial

import pandas as pd

from entrance_lens.analysis.maps import against_control, outcomes
from entrance_lens.analysis.measures import arms, sharpening
from entrance_lens.analysis.naming import as_measured, diversity_name, outcome_name, settings_line
from entrance_lens.analysis.statistics.intervals import mean
from entrance_lens.figures.panels import Plot, estimates, figure, panel
from entrance_lens.runs.store import RL, Run

MOST_SHOWN = 1.5
"""A cold base can be very far from RL. The curve is cut where it is so many times the whole change."""


def temperature_fit(run: Run) -> pd.DataFrame:
    table, whole = sharpening.by_temperature(run, "divergence"), sharpening.change(run)["whole"].mean()
    shown = table.loc[:, table.mean() <= MOST_SHOWN * whole + 1e-9]
    rows = [{"x": x, "series": "left unexplained", "look": RL} | vars(mean(own)) for x, own in shown.items()]
    half = {"series": "half of RL's change", "look": "muted", "estimate": whole / 2}
    rows += [{"x": x} | half for x in (shown.columns.min(), shown.columns.max())]
    fit = panel("curve", pd.DataFrame(rows), "x", "RL's divergence at the entrance (nats)", "the base's temperature")

    found = sharpening.explained(run)
    names = {
        "entrance_explained": "change at the entrance",
        "loss_explained": f"lost {diversity_name(run, arms.diversity_measure(run))}",
        "pass_at_1_explained": "change in pass@1",
    }
    shares = estimates({name: found[key] for key, name in names.items() if key in found}).dropna(subset="low")
    title = f"At the best temperature, {sharpening.best_temperature(run):.2g}"
    parts = [panel("row", shares, "name", "share explained", panel=title)] if len(shares) else []
    return figure(fit.assign(panel="The fit"), *parts, note=settings_line(run))


def beside_control(run: Run, outcome: str) -> pd.DataFrame:
    found, name = against_control.maps(run)[outcome], as_measured(run, outcome_name(run, outcome))
    quantity = f"gap in {name}, base minus the checkpoint"
    parts = {"the whole gap": found.gap, **found.parts}
    sides = {"RL": "rl", "reward-free control": "control", "RL's gap minus the control's": "difference"}
    panels = [
        panel(
            "row", estimates({place: getattr(own, side) for place, own in parts.items()}), "name", quantity, panel=title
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
    return Plot(f"control_{outcome}", title, caption, (f"control {outcome}",), partial(beside_control, outcome=outcome))


PLOTS = (
    Plot(
        "sharpening",
        "Is RL just a colder base?",
        "Left: how far RL's entrance is from the base's at each temperature. For a merely sharpened model the curve "
        "would dip to zero; the claim is that it stays above the level line. Right: how much of the way from the base "
        "to RL the best temperature goes. A share is left out if its whole is not established.",
        ("fitted temperature",),
        temperature_fit,
    ),
    _control_plot(outcomes.COVERAGE, "coverage"),
    _control_plot(outcomes.PASS_AT_1, "pass@1"),
    _control_plot(outcomes.PASS_AT_K, "pass@k"),
)
