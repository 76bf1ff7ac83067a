"""A figure is a table: a row for each mark, with all that is needed to draw it. This file builds such tables."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from entrance_lens.analysis import arms
from entrance_lens.analysis.naming import as_measured, coverage_name, is_one_training, outcome_name, role_name, words
from entrance_lens.errors import InputError
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, kind_of
from entrance_lens.stats.intervals import Estimate, mean, means_by
from entrance_lens.tasks.roles import ROLES

Mark = Literal["curve", "bar", "row", "cell", "point"]
PAIR_NAMES = {BASE: "base", RL: "RL"}
VALUES = ["estimate", "low", "high", "n"]
COLUMNS = ["panel", "series", "x", "y", *VALUES, "x_low", "x_high", "quantity", "over", "mark", "look", "scale"]
"""`quantity` names the estimate and `over` names x. `y` is a cell's row or a point's name.

`look` is a key of `marks.LOOKS`.
"""
MAX_STEPS = 40
LONGEST_NAME = 28
DEPTH = "blocks passed (0: the embedding)"
Legend = Mapping[str, tuple[str, str]]
"""For each method, its name in the legend and its look."""
COLUMN_SUM, ROW_SUM = "column sum", "row sum"
ENTRANCE_LOOK = "entrance"
"""The look of the cells whose columns are framed and named as the entrance."""
READING = "A grey corner marks a cell whose interval includes zero, with no correction for the number of cells."


@dataclass(frozen=True)
class Plot:
    """One figure of the report. `Plot.of_means` makes the usual one, and docs/report.md describes the table of any.

    Args:
        name: That of its files.
        title: Its heading.
        caption: How to read it.
        table: From a finished run, a row for each mark.
    """

    name: str
    title: str
    caption: str
    needs: tuple[str, ...]
    """It is drawn if the run has all of these tables."""
    table: Callable[[Run], pd.DataFrame]
    notes: tuple[tuple[str | Callable[[Run], bool], str], ...] = ()
    """Sentences that join the caption only where they apply, each after the table that it needs, or a test of a run."""
    applies: Callable[[Run], bool] = lambda run: True
    """Whether it is drawn for a run that has those tables."""

    @classmethod
    def of_means(cls, table: str, value: str, over: str, title: str, *, mark: Mark = "curve", name: str = "") -> "Plot":
        """The column `value` against the column `over`, with a series for each checkpoint and 95% intervals.

        A problem's rows are averaged first, so that the intervals resample problems. The figure has the table's name,
        unless it is given one.

        Args:
            table: One of the run's.
            value: The column to average.
            over: The column along the x axis.
            title: The figure's heading.
            mark: `curve`, `bar` or `row`.
            name: That of the figure's files.

        Example:
            Plot.of_means("lens", "entrance_entropy", "layer", "The entrance's entropy at each layer", name="my_lens")
        """

        def means(run: Run) -> pd.DataFrame:
            rows = run.table(table)
            if missing := [column for column in (value, over) if column not in rows]:
                raise InputError(f"The table '{table}' has no column '{missing[0]}'. It has: {', '.join(rows)}.")
            keys = list(dict.fromkeys(key for key in ("checkpoint", over) if key in rows))
            by_problem = rows.groupby([*keys, "problem"], as_index=False, sort=False)[value].mean()
            found = means_by(by_problem, keys, value)
            found = found.sort_values(over, kind="stable") if mark == "curve" else found
            found = by_checkpoint(run, found) if "checkpoint" in keys else found
            return figure(panel(mark, found, over, words(value), words(over)))

        return cls(name or table, title, "Means over problems, with 95% intervals.", (table,), means)


def panel(mark: Mark, table: pd.DataFrame, x: str, quantity: str, over: str = "", **columns: Any) -> pd.DataFrame:
    """From a table of estimates whose column `x` says where each goes. `columns` adds others, such as the `panel`."""
    return table.assign(x=table[x].astype(object), mark=mark, quantity=quantity, over=over, **columns)


def estimates(values: Mapping[str, ArrayLike | Estimate], by: Callable[[ArrayLike], Estimate] = mean) -> pd.DataFrame:
    """A row for each `name`, with the mean over problems of its values."""
    found = {name: given if isinstance(given, Estimate) else by(given) for name, given in values.items()}
    return pd.DataFrame(
        [{"name": name} | vars(estimate) for name, estimate in found.items()], columns=["name", *VALUES]
    )


def figure(*panels: pd.DataFrame, note: str = "") -> pd.DataFrame:
    table = pd.concat(panels, ignore_index=True)
    table = table[[name for name in COLUMNS if name in table]]
    table.attrs["note"] = note
    return table


def _short_name(name: str) -> str:
    """The last telling part of a checkpoint's path, cut to fit a legend."""
    last = re.sub(r"(/actor|/huggingface|/)+$", "", name).rpartition("/")[2].removeprefix("organism:")
    return last if len(last) <= LONGEST_NAME else f"…{last[1 - LONGEST_NAME :]}"


def checkpoint_names(run: Run) -> dict[str, str]:
    """By label, in training order. A name that two checkpoints share gets their labels."""
    names = {entry["label"]: _short_name(entry["name"]) for entry in run.manifest["checkpoints"]}
    return {
        label: name if list(names.values()).count(name) == 1 else f"{name} ({label})" for label, name in names.items()
    }


def by_checkpoint(run: Run, table: pd.DataFrame, *, pair_only: bool = False) -> pd.DataFrame:
    """With a series for each checkpoint: the base in blue, the last in vermilion, and those between in greys.

    Unrelated models have no order, so they get colours.
    """
    names = checkpoint_names(run) | ({} if kind_of(run) == "scored" else PAIR_NAMES)
    others = "between" if is_one_training(run) else ""
    parts = (
        table[table["checkpoint"] == label].assign(series=name, look=label if label in (BASE, RL) else others)
        for label, name in names.items()
        if label in (BASE, RL) or not pair_only
    )
    return pd.concat(parts)


def by_role_and_step(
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


def dose_curves(
    run: Run, table: str, over: str, series: Legend, edited: str = RL, title: str = "{}"
) -> Iterator[pd.DataFrame]:
    """A panel for each outcome: how much of its gap each method closes, against the dose."""
    for outcome in arms.outcome_columns(run):
        found = arms.response(run, table, outcome, edited)
        name = as_measured(run, outcome_name(run, outcome))
        rows = [
            {"x": dose, "series": label, "look": look} | vars(found.closed(method, dose))
            for method, (label, look) in series.items()
            for dose in found.doses(method)
        ]
        quantity = "share of the gap that is closed" if found.is_established else f"change in {name}"
        yield panel("curve", pd.DataFrame(rows), "x", quantity, over, panel=title.format(name), scale="log")


def by_branch(table: pd.DataFrame, quantity: str, note: str) -> pd.DataFrame:
    """A figure of each part's `value`: curves over the blocks, and bars for the parts outside them."""
    sums = table.groupby(["part", "block", "problem"], sort=False, as_index=False)["value"].sum()
    means = means_by(sums, ["part", "block"], "value")
    means["part"] = means["part"].map(words).replace("mlp", "MLP")
    inside = means[means["block"] >= 0]
    outside = means[means["block"] < 0]
    return figure(
        panel("curve", inside, "block", quantity, "block", series=inside["part"]),
        panel("bar", outside, "part", quantity, "outside the blocks", look="muted"),
        note=note,
    )


def arm_quantities(run: Run) -> dict[str, str]:
    """The two measures that a figure of interventions shows, with the name of each one's axis."""
    measure = arms.diversity_measure(run)
    names = {measure: coverage_name(run, measure), "pass_at_1": "pass@1"}
    return {key: f"change in {as_measured(run, name)}" for key, name in names.items()}


def stressed_rows(values: dict[str, pd.Series], quantity: str, stressed: str) -> pd.DataFrame:
    table = estimates(values)
    return panel("row", table, "name", quantity, look=np.where(table["name"] == stressed, "stress", ""))
