"""The layer-by-position map, and its check against exact swaps."""

import numpy as np
from matplotlib.figure import Figure

from entrance_lens.analysis import attribution
from entrance_lens.analysis.intervals import means_by
from entrance_lens.analysis.naming import layer_name, metric_name, settings_line, words
from entrance_lens.analysis.store import Run
from entrance_lens.figures import style
from entrance_lens.tasks.roles import ENTRANCE, ROLES, Role


def heatmap(run: Run) -> Figure:
    cells = attribution.cell_means(run)
    layers = list(cells["layer"].unique())
    used = set(cells.query("estimate != 0")["role"]) | {Role.FIRST_OPERAND}
    roles = [role.value for role in ROLES if role in used]
    value, low, high = (
        cells.pivot(index="layer", columns="role", values=column).loc[layers, roles].to_numpy()
        for column in ("estimate", "low", "high")
    )
    body = max(3.0, 0.19 * len(layers))
    figure, (top, corner, ax, side) = style.panels(
        2, 2, body + 2.3, sharex="col", sharey="row", width_ratios=[4, 1], height_ratios=[1, body]
    )
    corner.remove()

    limit = np.abs(value).max() or 1.0
    edges = (np.arange(size + 1) - 0.5 for size in (len(roles), len(layers)))
    mesh = ax.pcolormesh(*edges, value, cmap=style.DIVERGING, vmin=-limit, vmax=limit, edgecolor="white", linewidth=0.5)
    digits = max(2, 1 - int(np.floor(np.log10(limit))))
    for row, column in np.argwhere((low > 0) | (high < 0)):
        if number := round(value[row, column], digits):
            color = "white" if abs(number) > 0.6 * limit else style.BLACK
            ax.text(column, row, f"{number:+.{digits}f}", ha="center", va="center", fontsize=8, color=color)
    ax.set_xticks(range(len(roles)), [role.replace("_", "\n") for role in roles])
    ax.set_yticks(range(len(layers)), list(map(layer_name, layers)))
    ax.set_xlabel("position, by the role that it predicts (bold: the entrance)")
    for tick, role in zip(ax.get_xticklabels(), roles, strict=True):
        tick.set_fontweight("bold" if role in ENTRANCE else "normal")

    margins = {
        name: means_by(attribution.by_problem(run, name).melt(), [name], "value").set_index(name)
        for name in ("role", "layer")
    }
    by_role, by_layer = margins["role"].loc[roles], margins["layer"].loc[layers]
    top.bar(range(len(roles)), by_role["estimate"], 0.6, yerr=style.error_range(by_role), color="0.7")
    side.barh(range(len(layers)), by_layer["estimate"], 0.6, xerr=style.error_range(by_layer), color="0.7")
    top.set_ylabel("sum over layers")
    side.set_xlabel("sum over positions")
    side.locator_params(axis="x", nbins=3)
    style.zero_line(top)
    style.zero_line(side, vertical=True)
    figure.colorbar(mesh, ax=side, label="part of the gap", aspect=8 * body, fraction=0.15)
    figure.suptitle(f"Gap in {metric_name(run)}, base minus RL: {attribution.completeness(run).gap:+.3f}")
    return style.footer(figure, settings_line(run, top_p=False))


def swap_check(run: Run) -> Figure:
    table = attribution.swap_check(run)
    figure, (ax,) = style.panels(height=1.3 + 0.28 * len(table))
    rows = np.arange(len(table))
    for suffix, shift, label, marker, color in (
        ("_map", -0.14, "the map's cell", "o", style.BLACK),
        ("", 0.14, "exact swap of that cell alone", "s", style.ORANGE),
    ):
        error = style.error_range(table, suffix)
        ax.errorbar(
            table[f"estimate{suffix}"], rows + shift, xerr=error, fmt=marker, color=color, label=label, markersize=4
        )
    ax.set_yticks(rows, [f"{layer_name(row.layer)}, {words(row.role)}" for row in table.itertuples()])
    ax.set_xlabel(f"change in {metric_name(run)}")
    ax.invert_yaxis()
    style.zero_line(ax, vertical=True)
    style.shared_legend(figure, ax)
    return style.footer(figure, settings_line(run, top_p=False))


HEATMAP = style.Plot(
    "attribution",
    "Where the gap sits",
    "Each cell is the part of the gap that comes back as that layer takes the base's modules at positions of that "
    "role. Orange gives back what RL lost, and purple goes the other way. The cells add up to the gap. A number is "
    "printed where the cell's interval excludes zero, with no correction for the number of cells. "
    "Families are defined by their entrance, so family coverage favours the entrance's positions.",
    ("attribution",),
    heatmap,
)
SWAP_CHECK = style.Plot(
    "cell_swaps",
    "The largest cells, checked by exact swaps",
    "The map moves all cells together, and a swap moves one alone. They agree unless cells interact or the metric "
    "bends between the two checkpoints. The cells were chosen on these same problems, so their sizes lean high.",
    ("cell_swaps",),
    swap_check,
)
