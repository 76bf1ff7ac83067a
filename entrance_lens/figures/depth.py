"""What the stream holds at each depth: the logit lens, and the distance between the two checkpoints."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from entrance_lens.analysis.intervals import means_by
from entrance_lens.analysis.naming import settings_line, words
from entrance_lens.analysis.store import Run
from entrance_lens.figures import style


def _depth_axis(ax: Axes, quantity: str) -> None:
    style.whole_ticks(ax)
    ax.xaxis.set_major_formatter(FuncFormatter(lambda block, _: "embedding" if block == -1 else f"{block:.0f}"))
    ax.set(xlabel="stream after block", ylabel=quantity)
    ax.margins(x=0.02)


def lens(run: Run) -> Figure:
    table = run.table("lens").eval("block = layer - 1")
    quantities = {
        "entrance_entropy": "entrance entropy (nats)",
        "feasible_access": "feasible access (probability)",
    }
    figure, axes = style.panels(2)
    for ax, (column, quantity) in zip(axes, quantities.items(), strict=True):
        means = means_by(table, ["checkpoint", "block"], column)
        for label, look in style.checkpoint_styles(run, pair_only=True).items():
            style.band(ax, means[means["checkpoint"] == label], "block", marker="o", markersize=3, **look)
        _depth_axis(ax, quantity)
    style.shared_legend(figure, axes[0])
    return style.footer(figure, settings_line(run, top_p=False))


def residuals(run: Run) -> Figure:
    table = run.table("residuals").eval("block = layer - 1")
    quantities = {
        "cosine": "cosine of RL and base",
        "norm_ratio": "norm, RL over base",
        "distance": "distance over the base's norm",
    }
    figure, axes = style.panels(3)
    for ax, (column, quantity) in zip(axes, quantities.items(), strict=True):
        by_role = means_by(table, ["role", "block"], column).groupby("role", sort=False)
        for (role, means), color, marker in zip(
            by_role, (style.BLACK, style.GREEN, style.PINK), style.MARKERS, strict=False
        ):
            style.band(ax, means, "block", color=color, marker=marker, markersize=3, label=words(role))
        _depth_axis(ax, quantity)
    style.shared_legend(figure, axes[0])
    return style.footer(figure, f"{run.manifest['problems']['studied']} problems")


LENS = style.Plot(
    "logit_lens",
    "Logit lens at the entrance",
    "The entrance distribution that each layer would give through the final norm and unembedding. The last point "
    "is the model's own. The lens shows where a difference becomes readable, which may be later than where it is made.",
    ("lens",),
    lens,
)
RESIDUALS = style.Plot(
    "residuals",
    "Residual streams at the entrance",
    "The two checkpoints' streams on the same tokens. A difference made in one block is carried by all later ones.",
    ("residuals",),
    residuals,
)
