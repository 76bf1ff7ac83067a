"""Entrance distributions, access and execution, base beside RL."""

import pandas as pd

from entrance_lens.analysis.measures import entrances, first_tokens
from entrance_lens.analysis.naming import settings_line
from entrance_lens.analysis.statistics.intervals import means_by
from entrance_lens.figures.panels import Plot, by_checkpoint, figure, panel
from entrance_lens.runs.store import BASE, RL, Run

RANKS = 8
ACCESS_FLOOR = 1e-4


def distributions(run: Run) -> pd.DataFrame:
    access, mass = run.table("access"), entrances.entrance_mass(run).melt(["checkpoint", "problem"], var_name="kind")
    access["rank"] = (
        access.groupby(["checkpoint", "problem"])["access"].rank(method="first", ascending=False).astype(int)
    )
    names = {"feasible": "feasible", "infeasible": "infeasible", "other_text": "other text"}
    names = names if "solutions" in run.tables else {"infeasible": "an entrance", "other_text": "none"}
    means = {
        "rank": means_by(access[access["rank"] <= RANKS].sort_values("rank"), ["checkpoint", "rank"], "access"),
        "kind": means_by(mass.assign(kind=mass["kind"].map(names)), ["checkpoint", "kind"], "value"),
    }
    over = {"rank": "entrance, by its rank in each checkpoint and problem", "kind": "kind of opening"}
    parts = (
        panel("bar", by_checkpoint(run, means[x], pair_only=True), x, "access (probability)", over[x]) for x in over
    )
    return figure(*parts, note=settings_line(run))


def access_and_execution(run: Run) -> pd.DataFrame:
    table, parts = run.table("access").query("feasible"), []
    for column, floor in (("access", ACCESS_FLOOR), ("execution", 0)):
        values = table.pivot(index=["problem", "family"], columns="checkpoint", values=column).clip(lower=floor)
        dots = pd.DataFrame({"x": values[BASE], "estimate": values[RL], "series": "a family", "look": "dots"})
        line = pd.DataFrame({"x": [floor, 1], "estimate": [floor, 1], "series": "no change", "look": "guide"})
        labels = (f"{column} after RL (probability)", f"{column} in the base (probability)")
        title = f"{column} of {len(values)} feasible families"
        parts.append(
            panel("point", pd.concat([dots, line]), "x", *labels, panel=title, scale="log-log" if floor else "")
        )
    return figure(*parts, note=settings_line(run))


def first_token(run: Run) -> pd.DataFrame:
    table = first_tokens.by_rank(run).query(f"rank <= {RANKS}").sort_values("rank")
    quantities, parts = {"logit": "logit, less the problem's mean", "probability": "probability"}, []
    for column, quantity in quantities.items():
        means = by_checkpoint(run, means_by(table, ["checkpoint", "rank"], column))
        parts.append(panel("bar", means, "rank", quantity, "token, by its rank in the base"))
    return figure(*parts, note=settings_line(run, top_p=False))


FIRST_TOKEN = Plot(
    "first_token",
    "The first token's logits",
    "The tokens that can begin an entrance, in the base's order in each problem. If RL had only grown surer, its "
    "logits would be the base's, stretched. Where it prefers other tokens, its bars are flatter.",
    ("first tokens",),
    first_token,
)
DISTRIBUTIONS = Plot(
    "entrances",
    "Entrance distributions",
    "Teacher-forced probabilities of each way to open. Left: the likeliest entrance, the "
    "next, and so on, as means over problems. Right: where the probability goes.",
    ("access",),
    distributions,
)
ACCESS_AND_EXECUTION = Plot(
    "access_execution",
    "Access and execution",
    "One dot is one family of one problem. Access is the chance that the checkpoint opens with the family; execution "
    "is the chance that it then finishes correctly when the opening is forced. Dots under the line fell during RL. "
    "Access under 0.0001 is drawn there.",
    ("access", "families"),
    access_and_execution,
)
