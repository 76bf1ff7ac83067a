"""Per-block and per-window curves of each intervention."""

from functools import partial

import pandas as pd

from entrance_lens.analysis.naming import metric_line, metric_name, words
from entrance_lens.analysis.statistics.intervals import means_by
from entrance_lens.figures.panels import Plot, figure, panel
from entrance_lens.runs.store import BASE, RL, Run


def curves(run: Run, span: str) -> pd.DataFrame:
    means = means_by(
        run.table("sweeps").query("span == @span"), ["intervention", "direction", "first", "last"], "effect"
    )
    everywhere = f"alpha {run.manifest['study']['alpha']:g}, all positions"
    means = means.assign(
        series=means["direction"].map({"restore": "restore: base into RL", "induce": "induce: RL into base"}),
        look=means["direction"].map({"restore": BASE, "induce": RL}),
        panel=[
            f"{words(k)} ({everywhere if k == 'weight_blend' else 'at the entrance'})" for k in means["intervention"]
        ],
        block=means["first"],
        blocks=means["first"].astype(str) + "–" + means["last"].astype(str),
    )
    x, scale = ("block", "") if span == "block" else ("blocks", "names")
    lines = panel("curve", means, x, f"{metric_name(run)} restored or taken away", x, scale=scale)
    return figure(lines, note=metric_line(run))


BY_BLOCK = Plot(
    "sweep_blocks",
    "One block at a time",
    "Above zero, the intervention moves the recipient in the direction of the gap. A residual patch carries every "
    "earlier block with it, so its curve rises toward the last block wherever the change sits, and an output patch "
    "leans late too. Read the location from the module swap and the weight blend.",
    ("sweeps",),
    partial(curves, span="block"),
)
BY_WINDOW = Plot(
    "sweep_windows",
    "A third of the blocks at a time",
    "The same interventions on overlapping windows of equal size. A window that does much more than the sum of its "
    "blocks above holds blocks that act together.",
    ("sweeps",),
    partial(curves, span="window"),
)
