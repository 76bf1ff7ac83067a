"""What the streams, their directions and the neurons show, in sentences and figures."""

import math
from collections.abc import Iterator
from functools import partial

import pandas as pd

from entrance_lens.analysis import arms
from entrance_lens.analysis.arms import restoring_in_words
from entrance_lens.analysis.groups import group_name
from entrance_lens.analysis.naming import held_out_line, role_name, settings_line
from entrance_lens.drawing.panels import DEPTH, Plot, by_branch, by_checkpoint, dose_curves, figure, panel
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run
from entrance_lens.stats.intervals import Estimate, means_by, ratio, share

PATCHED, STEERED, STEERED_AT_RANDOM = "patched", "steered", "steered at random"
BASE_FROM_RL = "the base's choice, from RL's stream"
READERS = {
    "the base's choice, from its own stream": (BASE, BASE, BASE),
    "RL's choice, from its own stream": (RL, RL, RL),
    BASE_FROM_RL: (RL, RL, BASE),
    "the base's reader, on RL's stream": (BASE, RL, BASE),
}
"""Whose stream each is fitted on, whose it is applied to, and whose choice it predicts."""
NEURONS_SHOWN = 10


def has_readings(run: Run) -> bool:
    return "entrance_reading" in run.tables and not run.table("entrance_reading").empty


def readings(run: Run, reader: str) -> dict[int, pd.DataFrame]:
    """By layer, a row for each problem."""
    return dict(list(run.table("entrance_reading").query("reader == @reader").groupby("layer")))


def explained(rows: pd.DataFrame) -> Estimate:
    """The share of the control's divergence that the reader removes."""
    return ratio(rows["control"] - rows["divergence"], rows["control"])


def reader_findings(run: Run) -> Iterator[str]:
    *_, rows = readings(run, BASE_FROM_RL).values()
    *_, of_the_base = readings(run, next(iter(READERS))).values()
    yield (
        f"After the last block, a linear probe explains {explained(rows):.0%} of the base's choice of entrance "
        f"from RL's stream, and {explained(of_the_base):.0%} from the base's own ({len(rows)} problems). It gives the "
        f"openings that RL gave up a probability of {share(rows['given_up']):.2f}, beside "
        f"{share(rows['given_up_control']):.2f} for a probe with no stream, {share(rows['given_up_base']):.2f} in the "
        f"base and {share(rows['given_up_rl']):.2f} in RL."
    )


def direction_findings(run: Run) -> Iterator[str]:
    if has_readings(run):
        yield from reader_findings(run)
    first = run.table("difference_directions").iloc[0]
    if math.isnan(first["share"]):
        return
    held = share(run.table("difference_shares").query("rank == 1")["share"])
    yield (
        f"After block {first['block']}, one direction holds {held:.0%} of the squared difference between the streams. "
        f"Toward the base, it raises the tokens {first['raises']} and lowers {first['lowers']}. "
        + restoring_in_words(run, "directions", PATCHED, "Patching the top {} directions")
    )
    if arms.response(run, "directions", arms.diversity_outcome(run)).is_established:
        yield restoring_in_words(run, "directions", STEERED, "Steering in the top {}", STEERED_AT_RANDOM)


def neuron_findings(run: Run) -> Iterator[str]:
    ranking = run.table("neuron_ranking")
    blocks = group_name(tuple(sorted(ranking["block"].unique().tolist())))
    subject = f"The {len(ranking):,} neurons of {blocks} are ranked. "
    yield subject + restoring_in_words(run, "neurons", arms.TOP, "Swapping the top {} for the base's")


def lens(run: Run) -> pd.DataFrame:
    quantities = {"entrance_entropy": "entrance entropy (nats)", "feasible_access": "feasible access (probability)"}
    means = {name: means_by(run.table("lens"), ["checkpoint", "layer"], key) for key, name in quantities.items()}
    parts = (panel("curve", by_checkpoint(run, table), "layer", name, DEPTH) for name, table in means.items())
    return figure(*parts, note=settings_line(run, top_p=False))


def residuals(run: Run) -> pd.DataFrame:
    quantities = {
        "cosine": "cosine of RL and base",
        "norm_ratio": "norm, RL over base",
        "distance": "distance over the base's norm",
    }
    means = {name: means_by(run.table("residuals"), ["role", "layer"], key) for key, name in quantities.items()}
    parts = (
        panel("curve", table, "layer", name, DEPTH, series=table["role"].map(partial(role_name, run)))
        for name, table in means.items()
    )
    return figure(*parts, note=f"{run.manifest['problems']['studied']} problems")


LENS = Plot(
    "logit_lens",
    "Logit lens at the entrance",
    "The entrance distribution that each layer would give through the final norm and unembedding. The last point "
    "is the model's own. The lens shows where a difference becomes readable, which may be later than where it is made.",
    ("lens",),
    lens,
)

RESIDUALS = Plot(
    "residuals",
    "Residual streams at the entrance",
    "The two checkpoints' streams on the same tokens. A difference made in one block is carried by all later ones.",
    ("residuals",),
    residuals,
)


def readers(run: Run) -> pd.DataFrame:
    fits = [
        {"x": layer, "series": reader} | vars(explained(rows))
        for reader in READERS
        for layer, rows in readings(run, reader).items()
    ]
    columns = {
        "given_up": (BASE_FROM_RL, ""),
        "given_up_base": ("the base itself", BASE),
        "given_up_rl": ("RL itself", RL),
        "given_up_control": ("a reader with no stream", "muted"),
    }
    lost = [
        {"x": layer, "series": name, "look": look} | vars(share(rows[column]))
        for column, (name, look) in columns.items()
        for layer, rows in readings(run, BASE_FROM_RL).items()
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
        PATCHED: ("patched", "stress"),
        STEERED: ("steered", ""),
        arms.RANDOM: ("patched in random directions", "muted"),
        STEERED_AT_RANDOM: ("steered at random", ""),
    }
    held = run.table("difference_shares").pivot(index="problem", columns="rank", values="share").cumsum(axis=1)
    rows = pd.DataFrame([{"x": rank} | vars(share(held_share)) for rank, held_share in held.items()])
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
        whole, *dose_curves(run, "directions", "top k directions", series), note=held_out_line(run, "directions")
    )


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
    series = {arms.TOP: ("the top neurons", "stress"), arms.RANDOM: ("random neurons", "muted")}
    return figure(ranking, *dose_curves(run, "neurons", "neurons swapped", series), note=held_out_line(run, "neurons"))


def direct(run: Run) -> pd.DataFrame:
    return by_branch(
        run.table("direct"), "part of the symmetrised KL at the entrance (nats)", settings_line(run, top_p=False)
    )


READERS_PLOT = Plot(
    "entrance_readers",
    "Does RL still represent the openings that it no longer takes?",
    "Linear probes predict the entrance's next token from the residual stream, and are judged on other problems. "
    "Left: 0 is a probe that knows only how often each token is chosen, and 1 is perfect. Right: the probability "
    "of the tokens that the base takes and RL has given up. What a probe can read, the model need not use.",
    (),
    readers,
    applies=has_readings,
)
DIRECTIONS = Plot(
    "directions",
    "Directions of the difference in the residual stream",
    "Left: how much of the difference between the checkpoints' streams its top k directions hold, on other "
    "problems than those that they come from. Then: RL takes the base's component in them at every written token "
    "(patched), or is shifted by their mean difference (steered).",
    ("directions",),
    directions,
)
NEURONS = Plot(
    "neurons",
    "Neurons of the MLPs that matter most",
    "Left: the neurons with the largest parts; they were chosen by that, so those lean high. Then, on other "
    "problems, RL's top neurons are swapped for the base's. The last point is all the neurons that were ranked.",
    ("neurons",),
    neurons,
)


DIRECT = Plot(
    "direct",
    "Direct logit attribution",
    "What each branch's own output adds to the move from the base's entrance distribution to RL's. Effects through "
    "later blocks are credited to those blocks, so this leans late.",
    ("direct",),
    direct,
)
