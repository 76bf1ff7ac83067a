"""What each remedy costs: coverage and pass@1 against its strength, and all of them on one plot."""

from functools import partial

import pandas as pd

from entrance_lens.analysis.measures import arms
from entrance_lens.analysis.naming import as_measured, coverage_name, settings_line
from entrance_lens.analysis.statistics.intervals import share
from entrance_lens.figures.panels import PAIR_NAMES, Plot, figure, panel
from entrance_lens.runs.store import BASE, RL, Run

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


def against_strength(run: Run, kinds: tuple[str, ...], strength: str) -> pd.DataFrame:
    parts = []
    for measure, label in {run.manifest["study"]["unit"]: coverage_name(run), "pass_at_1": "pass@1"}.items():
        table = arms.measured(run, measure)
        rows = [
            {"x": x, "series": LINES[kind]} | vars(share(own)) for (kind, _, x), own in table.items() if kind in kinds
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
    across, up = (pd.DataFrame([vars(share(own[arm])) for arm in x], x.columns) for own in (x, y))
    points = up.assign(x=across["estimate"], x_low=across["low"], x_high=across["high"])
    points["y"] = [f"{kind} {window} {value:g}".replace("  ", " ") for kind, window, value in points.index]
    points = points[points["x"] >= LEAST_ACCURACY * points.loc[[BASE, RL], "x"].min()]
    best = points[arms.frontier(points["x"].to_numpy(), points["estimate"].to_numpy())].sort_values("x")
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
    return Plot(name, title, caption, kinds[:1], partial(against_strength, kinds=kinds, strength=strength))


FRONTIER = Plot(
    "frontier",
    "Every intervention: coverage against pass@1",
    "Up and to the right is better. The frontier joins the means that no other beats on both; it is chosen on these "
    "same problems, so it leans high. Intervals are drawn for the two checkpoints, and the data has them for every "
    "point. A point is left out if its pass@1 is under three quarters of the less accurate checkpoint's. Differences "
    "between points are paired, and much surer than these intervals suggest.",
    ("blend",),
    frontier,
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
