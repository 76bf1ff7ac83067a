"""The figures behind the verdicts on coverage, access and execution."""

import pandas as pd

from entrance_lens.analysis.measures import coverage, families
from entrance_lens.analysis.naming import as_measured, coverage_name, settings_line, unit_name
from entrance_lens.analysis.statistics.intervals import mean, means_by, share
from entrance_lens.figures.panels import Plot, by_checkpoint, checkpoint_names, estimates, figure, panel
from entrance_lens.runs.store import RL, Run


def always_solved(run: Run) -> pd.DataFrame:
    study, names = run.manifest["study"], checkpoint_names(run)
    half, parts = study["samples"] // 2, []
    quantity = f"coverage@{half} of {unit_name(run, study['unit'])}"
    groups = {"all problems": coverage.sampled(run, study["unit"], half), "always solved": coverage.always_solved(run)}
    for group, table in groups.items():
        means = estimates({names[k]: table[k] for k in names}, share)
        parts.append(panel("bar", means, "name", quantity, "checkpoint", series=f"{group} ({len(table)})"))
    return figure(*parts, note=settings_line(run))


def split(run: Run) -> pd.DataFrame:
    parts, rates = estimates(dict(families.loss_split(run).items()), mean), families.low_access(run)
    name = coverage_name(run, families.entrance_unit(run))
    panels = [panel("row", parts, "name", f"{as_measured(run, name)}, base minus RL", panel="The loss, by factor")]
    if len(rates):
        forced = estimates({name: rates[key] for key, name in families.RATE_NAMES.items()}, share)
        title = f"Low-access families ({len(rates)} problems)"
        panels.append(panel("row", forced, "name", "completion rate (probability)", panel=title))
    return figure(*panels, note=settings_line(run))


def staircase(run: Run) -> pd.DataFrame:
    table, last = run.table("staircase"), {"whole solution": 1, "infeasible entrance": 2}
    rates = table.groupby(["checkpoint", "stair", "problem"], sort=False)[["correct", "chance"]].mean().reset_index()
    rates = rates.sort_values("stair", key=lambda stairs: stairs.map(last).fillna(0), kind="stable")
    chance = means_by(rates[rates["checkpoint"] == RL], ["stair"], "chance", share)
    finished = by_checkpoint(run, means_by(rates, ["checkpoint", "stair"], "correct", share), pair_only=True)
    means = pd.concat([finished, chance.assign(series="chance", look="muted")])
    bars = panel("bar", means, "stair", "completion rate (share of samples)", "what the model is given")
    return figure(bars, note=settings_line(run, samples=int(table["sample"].max()) + 1))


ALWAYS_SOLVED = Plot(
    "always_solved",
    "Problems that every checkpoint solves",
    "A fall on these problems cannot come from problems that were lost altogether. They are chosen on half of the "
    "samples and judged on the other half.",
    ("always_solved",),
    always_solved,
)
SPLIT = Plot(
    "split",
    "Locked out, or unable?",
    "Left: the two-factor Shapley split of the gap in coverage, between starting a solution (access) and finishing "
    "it (execution). Right: the families that get under 5% of RL's access to feasible ones. Forcing raises the rate "
    "by construction, so the test is against chance, the base, and RL's own frequent families. A success that took a "
    "retry does not count.",
    ("access", "families"),
    split,
    (("free text", "Access includes the text before the entrance."),),
)
STAIRCASE = Plot(
    "staircase",
    "The prefix staircase",
    "Each problem's model is given more and more of one solution. Chance is blind play with correct arithmetic. After "
    "an infeasible entrance only a model that starts again can finish.",
    ("staircase",),
    staircase,
)
