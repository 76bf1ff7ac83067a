"""Decisive tokens and forks: which tokens they are, and how many close the gap."""

import numpy as np
import pandas as pd

from entrance_lens.analysis.changes import doses, names
from entrance_lens.analysis.statistics.intervals import Estimate, ratio
from entrance_lens.runs.store import BASE, RL, Run
from entrance_lens.tasks.roles import ENTRANCE, ROLES

TABLE = "cross_sampling"
RECOVERED = 0.9
DECISIVE = 0.06
"""In a stored run that chose by divergence alone, the dose nearest to this share of the tokens."""
GRID = np.linspace(0, 1, 11)


def handed(run: Run, writer: str, kind: str) -> dict[float, Estimate]:
    """By dose, the share of tokens that the other checkpoint did draw."""
    drawn, tokens = (doses.levels(run, TABLE, column)[writer][kind] for column in ("handed", "tokens"))
    return {dose: ratio(drawn[dose], tokens[dose]) for dose in drawn}


def method(run: Run) -> str:
    return names.DECISIVE if names.DECISIVE in set(run.table(TABLE)["kind"]) else names.DIVERGENT


def share_needed(run: Run, outcome: str, writer: str) -> Estimate:
    """The share of the tokens, the most decisive first, that recovers 90% of the gap."""
    sizes = [found.estimate for found in handed(run, writer, method(run)).values()]
    return doses.response(run, TABLE, outcome, writer).dose_for(method(run), RECOVERED, sizes)


def decisive_dose(run: Run) -> float:
    """That of the tokens which are called decisive. It has controls."""
    return min(doses.levels(run, TABLE, "tokens")[RL][names.RANDOM], key=lambda dose: abs(dose - DECISIVE))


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
    curves = {problem: np.interp(GRID, own["step"] / own["length"], own["same"]) for problem, own in cuts}
    return pd.DataFrame.from_dict(curves, "index", columns=GRID)
