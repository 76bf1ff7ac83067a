"""Finer attribution: attention against MLP, heads, direct logit attribution and weights."""

import re

import pandas as pd

from entrance_lens.analysis.naming import metric_name, settings_line, words
from entrance_lens.analysis.statistics.intervals import means_by
from entrance_lens.figures.drawing.cells import READING
from entrance_lens.figures.panels import Plot, figure, panel
from entrance_lens.runs.store import Run


def _by_branch(run: Run, table: pd.DataFrame, quantity: str) -> pd.DataFrame:
    sums = table.groupby(["part", "block", "problem"], sort=False, as_index=False)["value"].sum()
    means = means_by(sums, ["part", "block"], "value")
    means["part"] = means["part"].map(words).replace("mlp", "MLP")
    inside, outside = means[means["block"] >= 0], means[means["block"] < 0]
    return figure(
        panel("curve", inside, "block", quantity, "block", series=inside["part"]),
        panel("bar", outside, "part", quantity, "outside the blocks", look="muted"),
        note=settings_line(run, top_p=False),
    )


def branches(run: Run) -> pd.DataFrame:
    return _by_branch(run, run.table("attribution"), f"gap in {metric_name(run)}")


def direct(run: Run) -> pd.DataFrame:
    return _by_branch(run, run.table("direct"), "part of the symmetrised KL at the entrance (nats)")


def heads(run: Run) -> pd.DataFrame:
    table = means_by(run.table("heads"), ["head", "block"], "effect")
    cells = panel(
        "cell", table, "block", f"change in {metric_name(run)}", "block", y="head " + table["head"].astype(str)
    )
    return figure(cells, note=settings_line(run, top_p=False))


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
        ("attribution",),
        branches,
    ),
    Plot(
        "heads",
        "Single heads",
        "One query head takes the base's value at the entrance. Like every activation patch, it carries what earlier "
        "blocks did. " + READING,
        ("heads",),
        heads,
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
