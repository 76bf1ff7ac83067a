"""The figures behind the verdicts on blends, and what each remedy costs."""

from functools import partial

import pandas as pd

from entrance_lens.analysis import arms
from entrance_lens.analysis.arms import has_kind
from entrance_lens.analysis.naming import as_measured, coverage_name, is_free, settings_line
from entrance_lens.drawing.panels import (
    PAIR_NAMES,
    READING,
    Plot,
    arm_quantities,
    estimates,
    figure,
    panel,
    stressed_rows,
)
from entrance_lens.probes.blends import blend_results
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run
from entrance_lens.stats.intervals import mean, share
from entrance_lens.tasks.task import UNITS

WINDOWS = {
    "early": "early third",
    "middle": "middle third",
    "late": "late third",
    "paper": "paper's window",
    "all": "all layers",
}
LINES = {
    "splice": "splice",
    "logit_mix": "logit mix",
    "pooled": "pooled samples",
    "rl_hotter": "RL hotter",
    "entrance_hotter": "RL hotter at the entrance",
    "base_colder": "base colder",
}
JOINED = {("blend", "late"): "blend, late third", ("blend", "all"): "blend, all layers"} | {
    (kind, ""): LINES[kind] for kind in ("pooled", "logit_mix")
}
"""On the frontier these are lines. All else is points, in three groups, so that each colour has one meaning."""
GROUPS = {
    "other blends": ("blend", "splice", "equal_distance", "paper_control"),
    "temperatures": ("rl_hotter", "entrance_hotter", "base_colder", "base_fitted"),
    "other controls": ("base_logits", "prompt", "random", "induce"),
}
LEAST_ACCURACY = 0.75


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

    parts = [
        stressed_rows(rows(arms.change(run, measure)), label, "late third")
        for measure, label in arm_quantities(run).items()
    ]
    return figure(*parts, note=f"alpha {alpha:g}, {settings_line(run)}")


def grid(run: Run) -> pd.DataFrame:
    best = blend_results.best_blend(run)
    parts = []
    places = {window: place for place, window in enumerate(WINDOWS)}
    for measure, label in arm_quantities(run).items():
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
        table = estimates(rows | {"everywhere (the base)": change[BASE, "", 0.0]})
        parts.append(panel("row", table, "name", "change", panel=as_measured(run, coverage_name(run, unit))))
    return figure(*parts, note=settings_line(run))


LATE_LAYERS = Plot(
    "late_layers",
    "Late layers against their controls",
    "Some of RL's blocks are moved part of the way back to the base's weights. As a control, the late third is moved "
    "as far in random directions.",
    (),
    late_layers,
    (
        (
            has_kind("equal_distance"),
            "Late layers may simply have moved more, so the earlier thirds are also moved as far as they are.",
        ),
        (has_kind("induce"), "Induce blends RL into the base, and is measured from the base."),
    ),
    applies=has_kind("blend"),
)

GRID = Plot(
    "blend_grid",
    "Blends by window and alpha",
    "Alpha 1 splices the base's blocks in whole. The outlined blend was chosen on a third of the problems; the verdict "
    f"on a free repair judges it on the others. {READING}",
    ("solutions",),
    grid,
    applies=has_kind("blend"),
)

ENTRANCE_OR_MIDWAY = Plot(
    "entrance_or_midway",
    "The base's logits at one choice alone",
    "Every other distribution is the RL model's own. Family coverage favours the entrance by construction, so the "
    "verdict rests on whole solutions.",
    (),
    entrance_or_midway,
    ((is_free, "A sample is rewound to the opening, which is drawn again."),),
    applies=has_kind("base_logits"),
)


def against_strength(run: Run, kinds: tuple[str, ...], strength: str) -> pd.DataFrame:
    parts = []
    for measure, label in {run.manifest["study"]["unit"]: coverage_name(run), "pass_at_1": "pass@1"}.items():
        table = arms.measured(run, measure)
        rows = [
            {"x": x, "series": LINES[kind]} | vars(share(values))
            for (kind, _, x), values in table.items()
            if kind in kinds
        ]
        span = min(row["x"] for row in rows), max(row["x"] for row in rows)
        rows += [
            {"x": x, "series": PAIR_NAMES[k], "look": k, "estimate": table[k, "", 0.0].mean()}
            for k in PAIR_NAMES
            for x in span
        ]
        parts.append(panel("curve", pd.DataFrame(rows), "x", as_measured(run, label), strength))
    return figure(*parts, note=settings_line(run))


def frontier(run: Run) -> pd.DataFrame:
    x, y = (arms.complete(run, arms.measured(run, measure)) for measure in ("pass_at_1", run.manifest["study"]["unit"]))
    across, up = (pd.DataFrame([vars(share(levels[arm])) for arm in x], x.columns) for levels in (x, y))
    points = up.assign(x=across["estimate"], x_low=across["low"], x_high=across["high"])
    points["y"] = [f"{kind} {window} {value:g}".replace("  ", " ") for kind, window, value in points.index]
    points = points[points["x"] >= LEAST_ACCURACY * points.loc[[BASE, RL], "x"].min()]
    best = points[blend_results.on_the_frontier(points["x"].to_numpy(), points["estimate"].to_numpy())].sort_values("x")
    parts = [best.assign(series="frontier", look="halo")]
    keys = points.index.droplevel("value")
    parts += [points[keys.isin([key])].assign(series=name) for key, name in JOINED.items()]
    rest = points[~keys.isin(JOINED)]
    parts += [rest[rest.index.isin(kinds, "kind")].assign(series=name, look="apart") for name, kinds in GROUPS.items()]
    parts += [points.loc[[label]].assign(series=name, look=label) for label, name in PAIR_NAMES.items()]
    x_name, y_name = (as_measured(run, name) for name in ("pass@1", coverage_name(run)))
    marks = panel("point", pd.concat(parts), "x", y_name, x_name, scale="crowded")
    return figure(marks, note=settings_line(run))


def _sweep(name: str, title: str, caption: str, strength: str, *kinds: str) -> Plot:
    return Plot(
        name, title, caption, (), partial(against_strength, kinds=kinds, strength=strength), applies=has_kind(kinds[0])
    )


FRONTIER = Plot(
    "frontier",
    "Every intervention: coverage against pass@1",
    "Up and to the right is better. The frontier joins the means that no other beats on both; it is chosen on these "
    "same problems, so it leans high. Intervals are drawn for the two checkpoints, and the data has them for every "
    "point. A point is left out if its pass@1 is under three quarters of the less accurate checkpoint's. Differences "
    "between points are paired, and much surer than these intervals suggest.",
    (),
    frontier,
    applies=has_kind("blend"),
)

SWEEPS = (
    _sweep(
        "temperature",
        "Temperature",
        "Baselines that need no second set of weights. If they match a blend, the blend shows no more than that "
        "RL sharpened the model.",
        "temperature",
        "rl_hotter",
        "entrance_hotter",
        "base_colder",
    ),
    _sweep(
        "logit_mix",
        "Mixing logits",
        "RL's logits are mixed with the base's at every position. The level lines are the two checkpoints. A mix is of "
        "use where coverage has risen and pass@1 is still near RL's line.",
        "the base's share of the logits",
        "logit_mix",
    ),
    _sweep(
        "splices",
        "Splicing blocks",
        "The blocks below this one are RL's, and the others the base's; the embeddings and the final norm stay RL's. "
        "The level lines are the two checkpoints. If the loss is late, coverage stays high toward the right.",
        "first block from the base",
        "splice",
    ),
    _sweep(
        "pooled",
        "Pooling samples",
        "Some of a problem's samples come from the base and the rest from RL, with the same number in all. This needs "
        "no new model, so a blend has to beat it. The level lines are the two checkpoints.",
        "share of samples from the base",
        "pooled",
    ),
)
