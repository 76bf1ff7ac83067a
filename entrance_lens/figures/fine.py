"""Finer attribution: attention against MLP, heads, direct logit attribution, weights and Shapley values."""

import re

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from entrance_lens.analysis import attribution
from entrance_lens.analysis.intervals import means_by
from entrance_lens.analysis.naming import metric_name, settings_line, words
from entrance_lens.analysis.store import Run
from entrance_lens.figures import style


def _by_branch(run: Run, table: pd.DataFrame, quantity: str) -> Figure:
    sums = table.groupby(["part", "block", "problem"], sort=False, as_index=False)["value"].sum()
    means = means_by(sums, ["part", "block"], "value")
    figure, (blocks, outside) = style.panels(2, width_ratios=[3, 1], sharey=True)
    for part, label, color, marker in (("attention", "attention", style.GREEN, "o"), ("mlp", "MLP", style.BLACK, "s")):
        style.band(blocks, means[means["part"] == part], "block", color=color, marker=marker, markersize=3, label=label)
    blocks.set(xlabel="block", ylabel=quantity)
    style.whole_ticks(blocks)
    style.zero_line(blocks)
    others = means[means["block"] < 0]
    style.grouped_bars(outside, list(map(words, others["part"])), {"": (others, "0.7")})
    outside.tick_params(axis="x", labelrotation=20, labelsize=8)
    style.shared_legend(figure, blocks)
    return style.footer(figure, settings_line(run, top_p=False))


def branches(run: Run) -> Figure:
    return _by_branch(run, run.table("attribution"), f"part of the gap in\n{metric_name(run)}")


def direct(run: Run) -> Figure:
    return _by_branch(run, run.table("direct"), "part of the symmetrised KL\nat the entrance (nats)")


def _block_axis(ax: Axes) -> None:
    style.whole_ticks(ax)
    ax.set_xlabel("block")


def heads(run: Run) -> Figure:
    table = means_by(run.table("heads"), ["head", "block"], "effect").set_index(["head", "block"])
    values, clear = table["estimate"].unstack(), ((table["low"] > 0) | (table["high"] < 0)).unstack()
    figure, (ax,) = style.panels(height=1.6 + 0.22 * len(values))
    mesh = style.signed_grid(ax, values.to_numpy(), clear.to_numpy())
    figure.colorbar(mesh, ax=ax, label=f"change in\n{metric_name(run)}")
    ax.set_yticks(range(len(values)))
    ax.set_ylabel("query head")
    _block_axis(ax)
    return style.footer(figure, settings_line(run, top_p=False))


def weights(run: Run) -> Figure:
    table = run.table("weights")
    inside, outside = table[table["block"] >= 0], table[table["block"] < 0].drop_duplicates("tensor")
    names = inside["tensor"].map(lambda name: re.split(r"\.\d+\.", name)[-1])
    values = 100 * inside.assign(name=names).pivot(index="name", columns="block", values="relative_change")
    figure, (ax,) = style.panels(height=1.7 + 0.22 * len(values))
    edges = (np.arange(size + 1) - 0.5 for size in values.shape[::-1])
    mesh = ax.pcolormesh(*edges, values.to_numpy(), cmap="cividis", vmin=0, vmax=values.max(axis=None) or 1)
    figure.colorbar(mesh, ax=ax, label="change (% of the base's norm)")
    ax.set_yticks(range(len(values)), values.index)
    _block_axis(ax)
    rest = ", ".join(f"{row.tensor} {row.relative_change:.1%}" for row in outside.itertuples())
    return style.footer(figure, f"Outside the blocks: {rest}")


def shapley(run: Run) -> Figure:
    table = attribution.shapley_check(run)
    names = [f"{row.group} (disagree)" if row.disagree else row.group for row in table.itertuples()]
    figure = style.map_against_exact(table, names, "exact Shapley value", f"part of the gap in {metric_name(run)}")
    return style.footer(figure, settings_line(run, top_p=False))


PLOTS = (
    style.Plot(
        "shapley",
        "The map, checked by exact Shapley values",
        "Both sum to the gap. A group is marked where the two differ by over 5% of the gap and the interval of their "
        "difference excludes zero: that group interacts with the others, and its share depends on the method.",
        ("shapley", "attribution"),
        shapley,
    ),
    style.Plot(
        "branches", "Attention against MLP", "The map's cells, summed over positions.", ("attribution",), branches
    ),
    style.Plot(
        "heads",
        "Single heads",
        "One query head takes the base's value at the entrance. Like every activation patch, it carries what earlier "
        "blocks did. Cells are marked where the interval excludes zero, with no correction for their number.",
        ("heads",),
        heads,
    ),
    style.Plot(
        "direct",
        "Direct logit attribution",
        "What each branch's own output adds to the move from the base's entrance distribution to RL's. Effects through "
        "later blocks are credited to those blocks, so this leans late.",
        ("direct",),
        direct,
    ),
    style.Plot(
        "weights",
        "Weight change by tensor",
        "How far each tensor moved, which is not how much it mattered.",
        ("weights",),
        weights,
    ),
)
