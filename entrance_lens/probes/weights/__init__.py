"""What is the update like: how far did each tensor move, and how sparse and how low in rank is that?"""

import math
import re
from collections.abc import Iterator
from functools import partial

import pandas as pd

from entrance_lens.analysis import arms
from entrance_lens.analysis.arms import TOP, restoring_entry, restoring_in_words
from entrance_lens.analysis.groups import layers_of
from entrance_lens.analysis.naming import as_measured, outcome_name, settings_line
from entrance_lens.drawing.panels import PAIR_NAMES, Plot, dose_curves, figure, panel
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, VERIFIER, Deferred, Probe, on_request
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run
from entrance_lens.stats.intervals import share

SHARES = ("changed", "changed_in_bfloat16", "beyond_rounding")


def update_by_layer(run: Run) -> pd.DataFrame:
    table = run.table("spectrum")
    return pd.DataFrame.from_dict(
        {layer: update_of(matrices) for layer, matrices in table.groupby(layers_of(table), sort=False)}, "index"
    )


def update_of(matrices: pd.DataFrame) -> dict[str, float]:
    """Shares of all their entries, and the medians over those that moved by more than rounding. These are counts of the
    weights, so they have no interval."""
    moved = matrices[matrices["rank_90"] > 0]
    shares = {name: float(matrices[name] @ matrices["entries"] / matrices["entries"].sum()) for name in SHARES}
    return shares | {name: float(moved[name].median()) for name in ("rank_90", "full_rank")}


def _spectrum_finding(run: Run) -> Iterator[str]:
    found = update_of(run.table("spectrum"))
    rank = (
        f"In the median matrix, {found['rank_90']:.0f} of {found['full_rank']:.0f} singular directions hold 90% of "
        "the change."
    )
    rank = "No matrix changed by more than rounding." if math.isnan(found["rank_90"]) else rank
    yield (
        f"Of the weight matrices' entries, {found['changed']:.1%} differ between the checkpoints, "
        f"{found['changed_in_bfloat16']:.1%} differ in bfloat16, and {found['beyond_rounding']:.1%} by more than one "
        f"step of it. {rank}"
    )


def _ranks_finding(run: Run) -> Iterator[str]:
    yield "Ranks: " + restoring_in_words(
        run, "ranks", arms.TOP, "Removing the update's top {} singular directions from every matrix"
    )


def _weights_figure(run: Run) -> pd.DataFrame:
    table = run.table("weights").eval("estimate = 100 * relative_change")
    inside = table[table["block"] >= 0]
    outside = table[table["block"] < 0].drop_duplicates("tensor")
    names = inside["tensor"].map(lambda name: re.split(r"\.\d+\.", name)[-1].removesuffix(".weight"))
    rest = ", ".join(f"{row.tensor} {row.relative_change:.1%}" for row in outside.itertuples())
    cells = panel("cell", inside, "block", "change (% of the base's norm)", "block", y=names, scale="positive")
    return figure(cells, note=f"Outside the blocks: {rest}")


def _spectrum_figure(run: Run) -> pd.DataFrame:
    table = update_by_layer(run)
    table = table[table.index.str.isdigit()].rename(index=int).rename_axis("block").reset_index()
    labels = dict(
        zip(SHARES, ("differ at all", "differ in bfloat16", "differ by over one step of bfloat16"), strict=True)
    )
    sparse = pd.concat(table.assign(estimate=100 * table[key], series=name) for key, name in labels.items())
    ranks = {"rank_90": ("rank with 90% of the change", "stress"), "full_rank": ("full rank", "muted")}
    low = pd.concat(table.assign(estimate=table[key], series=name, look=look) for key, (name, look) in ranks.items())
    return figure(
        panel("curve", sparse, "block", "entries (%)", "block"),
        panel("curve", low, "block", "median over a block's matrices", "block"),
    )


def _ranks_figure(run: Run) -> pd.DataFrame:
    diversity = arms.diversity_outcome(run)
    column = arms.outcome_columns(run)[diversity]
    x, y = (arms.dose_levels(run, "ranks", measure) for measure in ("pass_at_1", column))
    lines = {
        (RL, arms.TOP): ("RL, top k removed", "stress"),
        (RL, arms.RANDOM): ("RL, moved as far at random", "muted"),
        (BASE, arms.TOP): ("base, top k added", ""),
        (BASE, arms.RANDOM): ("base, moved as far at random", ""),
    } | {("", label): (name, label) for label, name in PAIR_NAMES.items()}
    rows = []
    for key, (name, look) in lines.items():
        for rank in x[key]:
            across = share(x[key][rank])
            ends = {"x": across.estimate, "x_low": across.low, "x_high": across.high}
            rows.append({"series": name, "look": look, "y": f"k = {rank:g}"} | ends | vars(share(y[key][rank])))
    points = panel(
        "point",
        pd.DataFrame(rows),
        "x",
        as_measured(run, outcome_name(run, diversity)),
        as_measured(run, "pass@1"),
        scale="crowded",
    )
    removed = {method: style for (edited, method), style in lines.items() if edited == RL}
    return figure(points, *dose_curves(run, "ranks", "rank k", removed), note=settings_line(run))


WEIGHTS = Plot(
    "weights",
    "Weight change by tensor",
    "Brighter tensors moved farther from the base. That is not how much they mattered: a block that is bright here "
    "and pale in the map changed in ways that left the measure alone.",
    ("weights",),
    _weights_figure,
)


SPECTRUM = Plot(
    "spectrum",
    "How sparse and how low in rank the update is",
    "Counts of the weight matrices themselves, so they have no intervals. Where a checkpoint is stored in "
    "bfloat16, singular values that its rounding could give are left out. A block with none above that has no "
    "rank.",
    ("spectrum",),
    _spectrum_figure,
)
RANKS = Plot(
    "ranks",
    "Keeping or removing the update's top directions",
    "In every weight matrix, the top k singular directions of the update are taken from RL, or given to the base. "
    "Norms and biases stay as they are. The controls have the same singular values, in random directions.",
    ("ranks",),
    _ranks_figure,
)
MEASURE = Deferred("entrance_lens.probes.weights.weight_measure")
_of_the_update = partial(Probe, of="pair", requires=(ONE_SET_OF_LAYERS,), section="What the update is")
PROBES = [
    _of_the_update(
        "weights",
        lambda batch: MEASURE.weight_change(batch.base, batch.rl),
        tables={"weights": "part block tensor norm change relative_change scale rescaling_share"},
        settings=(),
        reads_trees=False,
        plots=[WEIGHTS],
    ),
    _of_the_update(
        "spectrum",
        MEASURE.spectrum,
        tables={
            "spectrum": "part block tensor changed beyond_rounding rank_90",
            "top_directions": "tensor top_value left right",
        },
        settings=(),
        reads_trees=False,
        by_default=on_request,
        plots=[SPECTRUM],
        finding=_spectrum_finding,
        summary=lambda run: {"changes": {"spectrum": update_of(run.table("spectrum"))}},
    ),
    _of_the_update(
        "ranks",
        MEASURE.ranks,
        tables={"ranks": "problem kind window value pass_at_1"},
        after=("spectrum",),
        requires=(ONE_SET_OF_LAYERS, VERIFIER),
        by_default=on_request,
        completions=MEASURE.rank_completions,
        plots=[RANKS],
        finding=_ranks_finding,
        summary=lambda run: restoring_entry(run, "ranks", TOP),
    ),
]
