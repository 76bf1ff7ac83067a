"""The figures behind the verdicts on blends, on the entrance's logits, and on prompts."""

import numpy as np
import pandas as pd

from entrance_lens.analysis.measures import arms
from entrance_lens.analysis.naming import as_measured, coverage_name, settings_line
from entrance_lens.analysis.statistics.intervals import mean
from entrance_lens.figures.drawing.cells import READING
from entrance_lens.figures.panels import Plot, estimates, figure, panel
from entrance_lens.runs.store import BASE, Run
from entrance_lens.tasks.task import UNITS

WINDOWS = {
    "early": "early third",
    "middle": "middle third",
    "late": "late third",
    "paper": "paper's window",
    "all": "all layers",
}


def _measures(run: Run) -> dict[str, str]:
    measure = arms.diversity_measure(run)
    names = {measure: coverage_name(run, measure), "pass_at_1": "pass@1"}
    return {key: f"change in {as_measured(run, name)}" for key, name in names.items()}


def late_layers(run: Run) -> pd.DataFrame:
    alpha = run.manifest["study"]["alpha"]

    def rows(change: pd.DataFrame) -> dict[str, pd.Series]:
        blends = arms.complete(run, change)["blend"].xs(alpha, axis=1, level="value")
        found = {name: blends[window] for window, name in WINDOWS.items() if window in blends}
        found["random direction in the late third"] = change["random"].mean(axis=1)
        for kind, window, value in change:
            if kind == "equal_distance":
                found[f"{window} third, equal distance (alpha {value:.2f})"] = change[kind, window, value]
            elif kind == "base_fitted":
                found[f"the base at temperature {value:.2g}"] = change[kind, window, value]
            elif kind == "paper_control":
                found[f"{window} window of the paper's size"] = change[kind, window, value]
        if "induce" in change:
            for window in ("early", "middle", "late"):
                found[f"induce in the base: {window} third"] = change["induce", window, alpha] - change[BASE, "", 0.0]
        return found

    parts = [_rows(rows(arms.change(run, measure)), label, "late third") for measure, label in _measures(run).items()]
    return figure(*parts, note=f"alpha {alpha:g}, {settings_line(run)}")


def _rows(values: dict[str, pd.Series], quantity: str, stressed: str) -> pd.DataFrame:
    table = estimates(values, mean)
    return panel("row", table, "name", quantity, look=np.where(table["name"] == stressed, "stress", ""))


def grid(run: Run) -> pd.DataFrame:
    best, parts, places = arms.best_blend(run), [], {window: place for place, window in enumerate(WINDOWS)}
    for measure, label in _measures(run).items():
        change = arms.change(run, measure)["blend"]
        rows = [
            {
                "y": WINDOWS.get(window, f"the map's {window}"),
                "alpha": f"{alpha:g}",
                "look": "stress" if (window, alpha) == best else "",
            }
            | vars(mean(change[window, alpha]))
            for window, alpha in sorted(change, key=lambda blend: (blend[1], places.get(blend[0], len(places))))
        ]
        parts.append(panel("cell", pd.DataFrame(rows), "alpha", label, "alpha (share of the way to the base)"))
    fewest = change.count().min()
    partial = f"some blends have as few as {fewest} of " if fewest < len(change) else ""
    return figure(*parts, note=partial + settings_line(run))


def entrance_or_midway(run: Run) -> pd.DataFrame:
    parts = []
    for unit in UNITS:
        change = arms.change(run, unit)
        rows = {f"at the {place}": values for (place, _), values in change["base_logits"].items()}
        table = estimates(rows | {"everywhere (the base)": change[BASE, "", 0.0]}, mean)
        parts.append(panel("row", table, "name", "change", panel=as_measured(run, coverage_name(run, unit))))
    return figure(*parts, note=settings_line(run))


def prompts(run: Run) -> pd.DataFrame:
    parts = []
    for measure, label in _measures(run).items():
        change = arms.change(run, measure)
        names = {name: f"{name} ({values.count()} problems)" for (name, _), values in change["prompt"].items()}
        rows = {names[name]: values for (name, _), values in change["prompt"].items()}
        rows["a quarter of the way to the base"] = change[BASE, "", 0.0] / 4
        parts.append(_rows(rows, label, names[arms.best_prompt(run)[0]]))
    return figure(*parts, note=settings_line(run))


LATE_LAYERS = Plot(
    "late_layers",
    "Late layers against their controls",
    "Some of RL's blocks are moved part of the way back to the base's weights. As a control, the late third is moved "
    "as far in random directions.",
    ("blend",),
    late_layers,
    (
        (
            "equal_distance",
            "Late layers may simply have moved more, so the earlier thirds are also moved as far as they are.",
        ),
        ("induce", "Induce blends RL into the base, and is measured from the base."),
    ),
)
GRID = Plot(
    "blend_grid",
    "Blends by window and alpha",
    "Alpha 1 splices the base's blocks in whole. The outlined blend was chosen on a third of the problems; the verdict "
    f"on a free repair judges it on the others. {READING}",
    ("blend", "solutions"),
    grid,
)
ENTRANCE_OR_MIDWAY = Plot(
    "entrance_or_midway",
    "The base's logits at one choice alone",
    "Every other distribution is the RL model's own. Family coverage favours the entrance by construction, so the "
    "verdict rests on whole solutions.",
    ("base_logits",),
    entrance_or_midway,
    (("free text", "A sample is rewound to the opening, which is drawn again."),),
)
PROMPTS = Plot(
    "prompts",
    "Asking for diversity",
    "The RL model with each of the format's diversity prompts in front of the question. The coloured one did best on "
    "a third of the problems; the verdict judges it on the others.",
    ("prompt",),
    prompts,
)
