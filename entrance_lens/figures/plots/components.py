"""Finer attribution: attention against MLP, heads, direct logit attribution and weights."""

import re

import pandas as pd

from entrance_lens.analysis.maps import layer_map, slopes
from entrance_lens.analysis.naming import metric_line, metric_name, outcome_name, settings_line, words
from entrance_lens.analysis.statistics.intervals import means_by
from entrance_lens.figures.drawing.cells import READING
from entrance_lens.figures.panels import Plot, figure, panel
from entrance_lens.runs.store import Run


def _by_branch(table: pd.DataFrame, quantity: str, note: str) -> pd.DataFrame:
    sums = table.groupby(["part", "block", "problem"], sort=False, as_index=False)["value"].sum()
    means = means_by(sums, ["part", "block"], "value")
    means["part"] = means["part"].map(words).replace("mlp", "MLP")
    inside, outside = means[means["block"] >= 0], means[means["block"] < 0]
    return figure(
        panel("curve", inside, "block", quantity, "block", series=inside["part"]),
        panel("bar", outside, "part", quantity, "outside the blocks", look="muted"),
        note=note,
    )


def branches(run: Run) -> pd.DataFrame:
    if slopes.TABLE not in run.tables:
        return _by_branch(run.table("attribution"), f"gap in {metric_name(run)}", metric_line(run))
    outcome = str(layer_map.leading_outcome(run))
    cells = layer_map.by_site(run, outcome)[0].stack(list(layer_map.CELL_KEYS)).dropna().rename("value").reset_index()
    return _by_branch(cells, f"gap in {outcome_name(run, outcome)}", settings_line(run))


def direct(run: Run) -> pd.DataFrame:
    return _by_branch(
        run.table("direct"), "part of the symmetrised KL at the entrance (nats)", settings_line(run, top_p=False)
    )


def heads(run: Run) -> pd.DataFrame:
    table = means_by(run.table("heads"), ["head", "block"], "effect")
    outcome = run.manifest.get("heads_of")
    name = outcome_name(run, outcome) if outcome else metric_name(run)
    cells = panel("cell", table, "block", f"change in {name}", "block", y="head " + table["head"].astype(str))
    return figure(cells, note=settings_line(run) if outcome else metric_line(run))


def weights(run: Run) -> pd.DataFrame:
    table = run.table("weights").eval("estimate = 100 * relative_change")
    inside, outside = table[table["block"] >= 0], table[table["block"] < 0].drop_duplicates("tensor")
    names = inside["tensor"].map(lambda name: re.split(r"\.\d+\.", name)[-1].removesuffix(".weight"))
    rest = ", ".join(f"{row.tensor} {row.relative_change:.1%}" for row in outside.itertuples())
    cells = panel("cell", inside, "block", "change (% of the base's norm)", "block", y=names, scale="positive")
    return figure(cells, note=f"Outside the blocks: {rest}")


PLOTS = (
    Plot(
        "branches",
        "Attention against MLP",
        "The map's cells, summed over positions and split by branch. Above zero, the base's module gives back "
        "what RL lost. Both panels together add up to the gap.",
        ("map by site",),
        branches,
    ),
    Plot(
        "heads",
        "Single heads",
        f"What one query head gives back as it becomes the base's. {READING}",
        ("heads",),
        heads,
        (
            ("heads by slopes", "These are the map's slopes for each head's weights, at all positions."),
            (
                "heads by patching",
                "Each takes the base's value at the entrance, which carries what earlier blocks did.",
            ),
        ),
    ),
    Plot(
        "direct",
        "Direct logit attribution",
        "What each branch's own output adds to the move from the base's entrance distribution to RL's. Effects through "
        "later blocks are credited to those blocks, so this leans late.",
        ("direct",),
        direct,
    ),
    Plot(
        "weights",
        "Weight change by tensor",
        "Brighter tensors moved farther from the base. That is not how much they mattered: a block that is bright here "
        "and pale in the map changed in ways that left the measure alone.",
        ("weights",),
        weights,
    ),
)
