"""Entropy and likelihood shift along a completion."""

from collections.abc import Callable

import pandas as pd

from entrance_lens.analysis.measures import entrances
from entrance_lens.analysis.naming import role_name, settings_line
from entrance_lens.analysis.statistics.intervals import Estimate, mean, means_by, share
from entrance_lens.figures.panels import Plot, by_checkpoint, figure, panel
from entrance_lens.runs.store import Run
from entrance_lens.tasks.roles import ROLES, Role

MAX_STEPS = 40


def _by_role_and_step(
    run: Run,
    table: pd.DataFrame,
    quantity: str,
    dressed: Callable[[pd.DataFrame], pd.DataFrame],
    note: str,
    estimator: Callable[..., Estimate] = mean,
) -> pd.DataFrame:
    """Each problem's mean `total` per token, then the mean over the problems that have such a token."""

    def per_token(rows: pd.DataFrame, by: str) -> pd.DataFrame:
        sums = rows.groupby(["checkpoint", by, "problem"])[["total", "tokens"]].sum().eval("value = total / tokens")
        return means_by(sums.reset_index(), ["checkpoint", by], "value", estimator)

    roles = dressed(per_token(table, "role")).sort_values(
        "role", key=lambda names: names.map(ROLES.index), kind="stable"
    )
    reached = roles.groupby("role")["n"].transform("min")
    roles["role"] = [f"{role_name(run, role)} ({count})" for role, count in zip(roles["role"], reached, strict=True)]
    steps = dressed(per_token(table[table["step"].between(0, MAX_STEPS - 1)], "step"))
    bars = panel("bar", roles, "role", quantity, "role of the token (problems that reach it)")
    return figure(bars, panel("curve", steps, "step", quantity, "token of the completion"), note=note)


def entropy(run: Run) -> pd.DataFrame:
    table, quantity = run.table("entropy").eval("total = entropy * tokens"), "next-token entropy (nats)"
    return _by_role_and_step(
        run, table, quantity, lambda own: by_checkpoint(run, own, pair_only=True), settings_line(run), share
    )


def shift(run: Run) -> pd.DataFrame:
    table = entrances.shift(run).rename(columns={"shift": "total"}).assign(checkpoint="")
    table["step"] = table["step"].mask(table["role"] == Role.RETRY, -1)  # A retry is no step of a solution.
    note = f"{run.manifest['problems']['studied']} problems, all enumerated solutions, temperature 1"
    return _by_role_and_step(run, table, "log-probability, base minus RL (nats a token)", lambda own: own, note)


ENTROPY = Plot(
    "entropy",
    "Entropy by position",
    f"The entropy that each token was drawn from, along each checkpoint's own samples (the first {MAX_STEPS} tokens on "
    "the right). A role or step is averaged over the problems that reach it.",
    ("entropy",),
    entropy,
)
SHIFT = Plot(
    "shift",
    "Likelihood shift by position",
    "Above zero, RL finds the enumerated solutions less likely than the base does. Computed and other tokens "
    "are forced and can hardly shift, so the fair comparison for the entrance is with the later choices.",
    ("likelihood",),
    shift,
)
