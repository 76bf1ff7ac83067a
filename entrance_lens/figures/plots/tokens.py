"""Decisive tokens and forks."""

import numpy as np
import pandas as pd

from entrance_lens.analysis.changes import doses, names, tokens
from entrance_lens.analysis.naming import held_out_line, outcome_name, role_name, settings_line
from entrance_lens.analysis.statistics.intervals import mean, ratio, share
from entrance_lens.figures.panels import PAIR_NAMES, Plot, estimates, figure, panel
from entrance_lens.runs.store import BASE, RL, Run

WRITING = {RL: "RL writes", BASE: "the base writes"}
CONTROL_LOOKS = {names.HIGH_ENTROPY: "", names.RANDOM: "muted", names.ENTRANCE_ALONE: "apart"}
POSITION_BINS = 24


def cross_sampling(run: Run) -> pd.DataFrame:
    parts = []
    for writer, title in WRITING.items():
        for outcome in doses.outcomes(run):
            found, name = doses.response(run, tokens.TABLE, outcome, writer), outcome_name(run, outcome)
            rows = [
                {"x": 100 * size.estimate, "series": method, "look": look} | vars(found.closed(method, dose))
                for method, look in ({tokens.method(run): "stress"} | CONTROL_LOOKS).items()
                for dose, size in tokens.handed(run, writer, method).items()
            ]
            quantity = "share of the gap that is closed" if found.is_established else f"change in {name}"
            parts.append(
                panel("curve", pd.DataFrame(rows), "x", quantity, "tokens handed over (%)", panel=f"{name}: {title}")
            )
    return figure(*parts, note=held_out_line(run, tokens.TABLE))


def divergence(run: Run) -> pd.DataFrame:
    by_role, shares, by_position = [], [], []
    last = run.table("divergence")["step"].max() + 1
    width = -(-last // POSITION_BINS)
    for writer, name in PAIR_NAMES.items():
        style = {"series": f"along the samples of {name}", "look": writer}
        total, count = (tokens.along_samples(run, writer, column) for column in ("total", "tokens"))
        decisive = tokens.decisive_by_role(run, writer)
        by_role.append(estimates({role_name(run, r): ratio(total[r], count[r]) for r in total}).assign(**style))
        shares.append(
            estimates({role_name(run, r): ratio(decisive[r], decisive.sum(axis=1)) for r in decisive}).assign(**style)
        )
        steps = run.table("divergence").query("writer == @writer")
        sums = steps.groupby([steps["step"] // width * width, "problem"])[["total", "tokens"]].sum()
        by_position += [{"x": x} | style | vars(mean(own["total"] / own["tokens"])) for x, own in sums.groupby("step")]
    return figure(
        panel("row", pd.concat(by_role), "name", "divergence a token (nats)", panel="By role"),
        panel(
            "row",
            pd.concat(shares),
            "name",
            "share of the decisive tokens",
            panel="The decisive tokens",
        ),
        panel(
            "curve", pd.DataFrame(by_position), "x", "divergence a token (nats)", "tokens written", panel="By position"
        ),
        note=held_out_line(run, tokens.TABLE),
    )


def forks(run: Run) -> pd.DataFrame:
    parts = []
    for writer, whose in ((BASE, "The base's traces"), (RL, "RL's traces")):
        curves, rises = [], []
        for finisher, name in PAIR_NAMES.items():
            style = {"series": f"finished by {name}", "look": finisher}
            along, by_role = (way(run, writer, finisher) for way in (tokens.decided_along, tokens.decided_by_role))
            curves += [{"x": np.round(100 * x)} | style | vars(share(own)) for x, own in along.items()]
            rises.append(estimates({role_name(run, role): own for role, own in by_role.items()}).assign(**style))
        parts.append(
            panel(
                "curve", pd.DataFrame(curves), "x", "chance of the same outcome", "trace that is kept (%)", panel=whose
            )
        )
        parts.append(panel("row", pd.concat(rises), "name", "rise in that chance", panel=f"{whose}, by role"))
    return figure(*parts, note=settings_line(run))


PLOTS = (
    Plot(
        "cross_sampling",
        "How few tokens carry the gap?",
        "One checkpoint writes, and the other draws only some of the tokens: the decisive ones, "
        "those of the highest entropy, random ones, or the entrance alone. At 1 the writer has the other's outcome. "
        "The thresholds were set on other problems. Where a gap is not established, the plain change is shown.",
        (tokens.TABLE,),
        cross_sampling,
    ),
    Plot(
        "divergence",
        "Where the checkpoints disagree",
        "The Jensen-Shannon divergence between the two checkpoints' next tokens, after temperature and top-p. It is at "
        "most 0.69 nats. The middle panel says which roles the decisive tokens have.",
        (tokens.TABLE,),
        divergence,
    ),
    Plot(
        "forks",
        "Where a trace's outcome is decided",
        "Each problem's first trace is cut and finished again many times. The outcome is which solution it reaches, or "
        "that it fails. Where the two curves meet, it no longer matters which checkpoint goes on.",
        ("forks",),
        forks,
    ),
)
