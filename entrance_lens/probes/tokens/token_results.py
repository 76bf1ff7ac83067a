"""Decisive tokens and forks: which tokens they are, and how many close the gap."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from entrance_lens.analysis import arms
from entrance_lens.analysis.arms import unsettled
from entrance_lens.analysis.naming import held_out_line, outcome_name, role_name, settings_line
from entrance_lens.drawing.panels import PAIR_NAMES, Plot, estimates, figure, panel
from entrance_lens.runs import migrations
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run
from entrance_lens.stats.contrasts import clear_leader
from entrance_lens.stats.intervals import Estimate, as_bounded, mean, ratio, share
from entrance_lens.tasks.roles import ENTRANCE, ROLES

DECISIVE, HIGH_ENTROPY, ENTRANCE_ALONE = "decisive", "highest entropy", "entrance alone"
TABLE = "cross_sampling"
RECOVERED = 0.9
DECISIVE_SHARE = 0.06
"""In a stored run that chose by divergence alone, the dose nearest to this share of the tokens."""
GRID = np.linspace(0, 1, 11)
WHO = {BASE: "the base", RL: "RL"}
WRITING = {RL: "RL writes", BASE: "the base writes"}
CONTROL_LOOKS = {HIGH_ENTROPY: "", arms.RANDOM: "muted", ENTRANCE_ALONE: "apart"}
POSITION_BINS = 24


def handed(run: Run, writer: str, kind: str) -> dict[float, Estimate]:
    """By dose, the share of tokens that the other checkpoint did draw."""
    drawn, tokens = (arms.dose_levels(run, TABLE, column)[writer][kind] for column in ("handed", "tokens"))
    return {dose: ratio(drawn[dose], tokens[dose]) for dose in drawn}


def chosen_by(run: Run) -> str:
    return DECISIVE if DECISIVE in set(run.table(TABLE)["kind"]) else migrations.DIVERGENT


def share_needed(run: Run, outcome: str, writer: str) -> Estimate:
    """The share of the tokens, the most decisive first, that recovers 90% of the gap."""
    sizes = [found.estimate for found in handed(run, writer, chosen_by(run)).values()]
    return arms.response(run, TABLE, outcome, writer).dose_for(chosen_by(run), RECOVERED, sizes)


def decisive_dose(run: Run) -> float:
    """That of the tokens which are called decisive. It has controls."""
    return min(arms.dose_levels(run, TABLE, "tokens")[RL][arms.RANDOM], key=lambda dose: abs(dose - DECISIVE_SHARE))


def decisive_by_role(run: Run, writer: str = RL) -> pd.DataFrame:
    """[problem, role]: how many of the writer's tokens are decisive."""
    table = run.table("decisive_roles")
    return _by_role(table[(table["writer"] == writer) & (table["dose"] == decisive_dose(run))], "tokens")


def along_samples(run: Run, writer: str, column: str) -> pd.DataFrame:
    """[problem, role]: the number of `tokens`, or the `total` of their divergence."""
    return _by_role(run.table("divergence").query("writer == @writer"), column)


def _by_role(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    table = rows.pivot_table(column, "problem", "role", "sum", fill_value=0)
    return table[[role.value for role in ROLES if role in table]]


def at_the_entrance(by_role: pd.DataFrame) -> Estimate:
    """The entrance's share of a [problem, role] table."""
    return ratio(by_role.reindex(columns=list(ENTRANCE), fill_value=0).sum(axis=1), by_role.sum(axis=1))


def _forks(run: Run, writer: str, finisher: str) -> pd.DataFrame:
    return run.table("forks").query("writer == @writer and finisher == @finisher").sort_values("step", kind="stable")


def decided_by_role(run: Run, writer: str, finisher: str) -> pd.DataFrame:
    """[problem, role]: how far tokens of that role raise the chance of ending as the trace did."""
    cuts = _forks(run, writer, finisher)
    return _by_role(cuts.assign(rise=cuts.groupby("problem")["same"].diff()).query("step > 0"), "rise")


def parting_by_role(run: Run) -> pd.DataFrame:
    """[problem, role]: how much more its tokens decide when the other checkpoint finishes a trace than its writer.

    It takes both checkpoints' traces. Along the base's alone, an RL that favours the likeliest ending would seem to
    agree with the base better than the base does. The sum estimates a squared distance between their outcomes.
    """
    of_base, of_rl = (
        decided_by_role(run, writer, other) - decided_by_role(run, writer, writer)
        for writer, other in ((BASE, RL), (RL, BASE))
    )
    return of_base.add(of_rl, fill_value=0)


def decided_along(run: Run, writer: str, finisher: str) -> pd.DataFrame:
    """[problem, share of the trace that is kept]: that chance, interpolated between cuts."""
    cuts = _forks(run, writer, finisher).groupby("problem")
    curves = {
        problem: np.interp(GRID, of_problem["step"] / of_problem["length"], of_problem["same"])
        for problem, of_problem in cuts
    }
    return pd.DataFrame.from_dict(curves, "index", columns=GRID)


def decisive_findings(run: Run) -> Iterator[str]:
    dose = decisive_dose(run)
    method = chosen_by(run)
    for writer, other in ((RL, BASE), (BASE, RL)):
        sizes = handed(run, writer, method)
        for outcome in arms.outcome_columns(run):
            found = arms.response(run, TABLE, outcome, writer)
            name = outcome_name(run, outcome)
            if not found.is_established:
                yield from [f"Decisive tokens: {unsettled(found, name)}"] if writer == RL else []
                continue
            needed = as_bounded(share_needed(run, outcome, writer), sizes[max(sizes)].estimate, ".1%")
            controls = (
                f"{words} ({handed(run, writer, kind)[size].estimate:.1%}), {found.closed(kind, size):.0%}"
                for words, kind, size in (
                    ("those of high entropy", HIGH_ENTROPY, dose),
                    ("random ones", arms.RANDOM, dose),
                    ("the entrance alone", ENTRANCE_ALONE, 0.0),
                )
            )
            yield (
                f"When {WHO[writer]} writes and {WHO[other]} draws the decisive tokens, {sizes[dose].estimate:.1%} of "
                f"all, that closes {found.closed(method, dose):.0%} of the gap in {name} ({len(found.gap)} problems). "
                f"The controls close: {'; '.join(controls)}."
                + f" To close 90% takes {needed} of the tokens."
                * (len(sizes) > 1)
            )
    decisive = decisive_by_role(run)
    if decisive.to_numpy().any():
        commonest = decisive.sum().idxmax()
        yield (
            f"In RL's samples the entrance has {at_the_entrance(decisive):.0%} of the decisive tokens, and "
            f"{at_the_entrance(along_samples(run, RL, 'tokens')):.0%} of all "
            f"tokens. Their commonest role is '{role_name(run, commonest)}', with "
            f"{ratio(decisive[commonest], decisive.sum(axis=1)):.0%}."
        )


def fork_findings(run: Run) -> Iterator[str]:
    for label, who in WHO.items():
        rises = decided_by_role(run, label, label)
        largest = rises.mean().idxmax()
        yield (
            f"Sampled again from the start, {who} ends as its first trace did in {share(1 - rises.sum(axis=1)):.0%} "
            f"of the tries. Of the way from there to certainty, {at_the_entrance(rises):.0%} is made at the "
            f"entrance. The role that decides most is '{role_name(run, largest)}', with "
            f"{ratio(rises[largest], rises.sum(axis=1)):.0%}."
        )
    if role := clear_leader(dict(parting_by_role(run).items())):
        yield f"The two checkpoints' outcomes part most at the role '{role_name(run, role)}'."


def decisive_summary(run: Run) -> dict[str, Any]:
    by_writer = {
        writer: {
            "for_90_percent": {name: vars(share_needed(run, name, writer)) for name in arms.outcome_columns(run)},
            "at_the_entrance": vars(at_the_entrance(decisive_by_role(run, writer))),
        }
        for writer in (RL, BASE)
    }
    return {"changes": {"decisive": by_writer}}


def fork_summary(run: Run) -> dict[str, Any]:
    shares = {label: at_the_entrance(decided_by_role(run, label, label)) for label in (BASE, RL)}
    return {"changes": {"forks": {label: {"decided_at_the_entrance": vars(found)} for label, found in shares.items()}}}


def cross_sampling(run: Run) -> pd.DataFrame:
    parts = []
    for writer, title in WRITING.items():
        for outcome in arms.outcome_columns(run):
            found = arms.response(run, TABLE, outcome, writer)
            name = outcome_name(run, outcome)
            rows = [
                {"x": 100 * size.estimate, "series": method, "look": look} | vars(found.closed(method, dose))
                for method, look in ({chosen_by(run): "stress"} | CONTROL_LOOKS).items()
                for dose, size in handed(run, writer, method).items()
            ]
            quantity = "share of the gap that is closed" if found.is_established else f"change in {name}"
            parts.append(
                panel("curve", pd.DataFrame(rows), "x", quantity, "tokens handed over (%)", panel=f"{name}: {title}")
            )
    return figure(*parts, note=held_out_line(run, TABLE))


def divergence(run: Run) -> pd.DataFrame:
    by_role = []
    shares = []
    by_position = []
    last = run.table("divergence")["step"].max() + 1
    width = -(-last // POSITION_BINS)
    for writer, name in PAIR_NAMES.items():
        style = {"series": f"along the samples of {name}", "look": writer}
        total, count = (along_samples(run, writer, column) for column in ("total", "tokens"))
        decisive = decisive_by_role(run, writer)
        by_role.append(estimates({role_name(run, r): ratio(total[r], count[r]) for r in total}).assign(**style))
        shares.append(
            estimates({role_name(run, r): ratio(decisive[r], decisive.sum(axis=1)) for r in decisive}).assign(**style)
        )
        steps = run.table("divergence").query("writer == @writer")
        sums = steps.groupby([steps["step"] // width * width, "problem"])[["total", "tokens"]].sum()
        by_position += [
            {"x": x} | style | vars(mean(in_bin["total"] / in_bin["tokens"])) for x, in_bin in sums.groupby("step")
        ]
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
        note=held_out_line(run, TABLE),
    )


def forks_figure(run: Run) -> pd.DataFrame:
    parts = []
    for writer, whose in ((BASE, "The base's traces"), (RL, "RL's traces")):
        curves = []
        rises = []
        for finisher, name in PAIR_NAMES.items():
            style = {"series": f"finished by {name}", "look": finisher}
            along, by_role = (way(run, writer, finisher) for way in (decided_along, decided_by_role))
            curves += [{"x": np.round(100 * x)} | style | vars(share(chance)) for x, chance in along.items()]
            rises.append(estimates({role_name(run, role): rise for role, rise in by_role.items()}).assign(**style))
        parts.append(
            panel(
                "curve", pd.DataFrame(curves), "x", "chance of the same outcome", "trace that is kept (%)", panel=whose
            )
        )
        parts.append(panel("row", pd.concat(rises), "name", "rise in that chance", panel=f"{whose}, by role"))
    return figure(*parts, note=settings_line(run))


CROSS_SAMPLING = Plot(
    "cross_sampling",
    "How few tokens carry the gap?",
    "One checkpoint writes, and the other draws only some of the tokens: the decisive ones, "
    "those of the highest entropy, random ones, or the entrance alone. At 1 the writer has the other's outcome. "
    "The thresholds were set on other problems. Where a gap is not established, the plain change is shown.",
    (TABLE,),
    cross_sampling,
)
DIVERGENCE = Plot(
    "divergence",
    "Where the checkpoints disagree",
    "The Jensen-Shannon divergence between the two checkpoints' next tokens, after temperature and top-p. It is at "
    "most 0.69 nats. The middle panel says which roles the decisive tokens have.",
    (TABLE,),
    divergence,
)
FORKS = Plot(
    "forks",
    "Where a trace's outcome is decided",
    "Each problem's first trace is cut and finished again many times. The outcome is which solution it reaches, or "
    "that it fails. Where the two curves meet, it no longer matters which checkpoint goes on.",
    ("forks",),
    forks_figure,
)
