"""What the change is: directions in the stream and in the weights, and neurons."""

from collections.abc import Iterator, Mapping

import pandas as pd

from entrance_lens.analysis.changes import doses, inside, names
from entrance_lens.analysis.naming import as_measured, held_out_line, outcome_name, settings_line
from entrance_lens.analysis.statistics.intervals import share
from entrance_lens.figures.panels import PAIR_NAMES, Plot, figure, panel
from entrance_lens.figures.plots.depth import DEPTH
from entrance_lens.runs.store import BASE, RL, Run

NEURONS_SHOWN = 10
Series = Mapping[str, tuple[str, str]]
"""For each method, its name in the legend and its look."""


def _responses(
    run: Run, table: str, over: str, series: Series, edited: str = RL, title: str = "{}"
) -> Iterator[pd.DataFrame]:
    for outcome in doses.outcomes(run):
        found, name = doses.response(run, table, outcome, edited), as_measured(run, outcome_name(run, outcome))
        rows = [
            {"x": dose, "series": label, "look": look} | vars(found.closed(method, dose))
            for method, (label, look) in series.items()
            for dose in found.doses(method)
        ]
        quantity = "share of the gap that is closed" if found.is_established else f"change in {name}"
        yield panel("curve", pd.DataFrame(rows), "x", quantity, over, panel=title.format(name), scale="log")


def readers(run: Run) -> pd.DataFrame:
    fits = [
        {"x": layer, "series": reader} | vars(inside.explained(rows))
        for reader in names.READERS
        for layer, rows in inside.readings(run, reader).items()
    ]
    columns = {
        "given_up": (names.BASE_FROM_RL, ""),
        "given_up_base": ("the base itself", BASE),
        "given_up_rl": ("RL itself", RL),
        "given_up_control": ("a reader with no stream", "muted"),
    }
    lost = [
        {"x": layer, "series": name, "look": look} | vars(share(rows[column]))
        for column, (name, look) in columns.items()
        for layer, rows in inside.readings(run, names.BASE_FROM_RL).items()
    ]
    return figure(
        panel(
            "curve", pd.DataFrame(fits), "x", "share of the choice that is explained", DEPTH, panel="Reading the choice"
        ),
        panel("curve", pd.DataFrame(lost), "x", "probability", DEPTH, panel="The openings that RL gave up"),
        note=held_out_line(run, "entrance_reading"),
    )


def directions(run: Run) -> pd.DataFrame:
    series = {
        names.PATCHED: ("patched", "stress"),
        names.STEERED: ("steered", ""),
        names.RANDOM: ("patched in random directions", "muted"),
        names.STEERED_AT_RANDOM: ("steered at random", ""),
    }
    held = run.table("difference_shares").pivot(index="problem", columns="rank", values="share").cumsum(axis=1)
    rows = pd.DataFrame([{"x": rank} | vars(share(own)) for rank, own in held.items()])
    block = run.table("difference_directions")["block"].iloc[0]
    whole = panel(
        "curve",
        rows,
        "x",
        "share of the squared difference",
        "top k directions",
        panel=f"After block {block}",
        scale="log",
        look="base",
    )
    return figure(
        whole, *_responses(run, "directions", "top k directions", series), note=held_out_line(run, "directions")
    )


def spectrum(run: Run) -> pd.DataFrame:
    table = inside.update_by_layer(run)
    table = table[table.index.str.isdigit()].rename(index=int).rename_axis("block").reset_index()
    labels = dict(
        zip(inside.SHARES, ("differ at all", "differ in bfloat16", "differ by over one step of bfloat16"), strict=True)
    )
    sparse = pd.concat(table.assign(estimate=100 * table[key], series=name) for key, name in labels.items())
    ranks = {"rank_90": ("rank with 90% of the change", "stress"), "full_rank": ("full rank", "muted")}
    low = pd.concat(table.assign(estimate=table[key], series=name, look=look) for key, (name, look) in ranks.items())
    return figure(
        panel("curve", sparse, "block", "entries (%)", "block"),
        panel("curve", low, "block", "median over a block's matrices", "block"),
    )


def ranks(run: Run) -> pd.DataFrame:
    diversity = doses.diversity(run)
    column = doses.outcomes(run)[diversity]
    x, y = (doses.levels(run, "ranks", own) for own in ("pass_at_1", column))
    lines = {
        (RL, names.TOP): ("RL, top k removed", "stress"),
        (RL, names.RANDOM): ("RL, moved as far at random", "muted"),
        (BASE, names.TOP): ("base, top k added", ""),
        (BASE, names.RANDOM): ("base, moved as far at random", ""),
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
    return figure(points, *_responses(run, "ranks", "rank k", removed), note=settings_line(run))


def neurons(run: Run) -> pd.DataFrame:
    top = run.table("neuron_ranking").head(NEURONS_SHOWN)
    title = f"On the {top['n'].iloc[0]} problems that rank them"
    ranking = panel(
        "row",
        top.assign(name=[f"block {b}, neuron {n}" for b, n in top[["block", "neuron"]].to_numpy()]),
        "name",
        "part of the gap",
        panel=title,
    )
    series = {names.TOP: ("the top neurons", "stress"), names.RANDOM: ("random neurons", "muted")}
    return figure(ranking, *_responses(run, "neurons", "neurons swapped", series), note=held_out_line(run, "neurons"))


PLOTS = (
    Plot(
        "entrance_readers",
        "Does RL still represent the openings that it no longer takes?",
        "Linear probes predict the entrance's next token from the residual stream, and are judged on other problems. "
        "Left: 0 is a probe that knows only how often each token is chosen, and 1 is perfect. Right: the probability "
        "of the tokens that the base takes and RL has given up. What a probe can read, the model need not use.",
        ("entrance readers",),
        readers,
    ),
    Plot(
        "directions",
        "Directions of the difference in the residual stream",
        "Left: how much of the difference between the checkpoints' streams its top k directions hold, on other "
        "problems than those that they come from. Then: RL takes the base's component in them at every written token "
        "(patched), or is shifted by their mean difference (steered).",
        ("directions",),
        directions,
    ),
    Plot(
        "spectrum",
        "How sparse and how low in rank the update is",
        "Counts of the weight matrices themselves, so they have no intervals. Where a checkpoint is stored in "
        "bfloat16, singular values that its rounding could give are left out. A block with none above that has no "
        "rank.",
        ("spectrum",),
        spectrum,
    ),
    Plot(
        "ranks",
        "Keeping or removing the update's top directions",
        "In every weight matrix, the top k singular directions of the update are taken from RL, or given to the base. "
        "Norms and biases stay as they are. The controls have the same singular values, in random directions.",
        ("ranks",),
        ranks,
    ),
    Plot(
        "neurons",
        "Neurons of the MLPs that matter most",
        "Left: the neurons with the largest parts; they were chosen by that, so those lean high. Then, on other "
        "problems, RL's top neurons are swapped for the base's. The last point is all the neurons that were ranked.",
        ("neurons",),
        neurons,
    ),
)
