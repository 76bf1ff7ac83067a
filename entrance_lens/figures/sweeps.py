"""Per-block and per-window curves of each intervention."""

from functools import partial

from matplotlib.figure import Figure

from entrance_lens.analysis.intervals import means_by
from entrance_lens.analysis.naming import metric_name, settings_line, words
from entrance_lens.analysis.store import Run
from entrance_lens.figures import style

_DIRECTIONS = {
    "restore": {"label": "restore: base into RL", "color": style.BLUE, "marker": "o"},
    "induce": {"label": "induce: RL into base", "color": style.VERMILION, "marker": "s", "linestyle": "--"},
}


def curves(run: Run, span: str) -> Figure:
    table = run.table("sweeps").query("span == @span")
    means = means_by(table, ["intervention", "direction", "first", "last"], "effect")
    kinds = list(means["intervention"].unique())
    figure, axes = style.panels(len(kinds), height=3.4, sharey=True)
    for ax, kind in zip(axes, kinds, strict=True):
        own = means[means["intervention"] == kind]
        for direction, look in _DIRECTIONS.items():
            style.band(ax, own[own["direction"] == direction], "first", markersize=3, **look)
        where = (
            f"alpha {run.manifest['study']['alpha']:g}, all positions" if kind == "weight_blend" else "at the entrance"
        )
        ax.set_title(f"{words(kind)}\n({where})")
        style.zero_line(ax)
        if span == "window":
            windows = own.drop_duplicates("first")
            ax.set_xticks(windows["first"], [f"{w.first}–{w.last}" for w in windows.itertuples()], fontsize=7.5)
        else:
            style.whole_ticks(ax)
        ax.set_xlabel("block" if span == "block" else "blocks")
    axes[0].set_ylabel(f"{metric_name(run)}\nrestored or taken away")
    style.shared_legend(figure, axes[0])
    return style.footer(figure, settings_line(run, top_p=False))


BY_BLOCK = style.Plot(
    "sweep_blocks",
    "One block at a time",
    "Above zero, the intervention moves the recipient in the direction of the gap. A residual patch carries every "
    "earlier block with it, so its curve rises toward the last block wherever the change sits, and an output patch "
    "leans late too. Read the location from the module swap and the weight blend.",
    ("sweeps",),
    partial(curves, span="block"),
)
BY_WINDOW = style.Plot(
    "sweep_windows",
    "A third of the blocks at a time",
    "The same interventions on windows of equal size.",
    ("sweeps",),
    partial(curves, span="window"),
)
