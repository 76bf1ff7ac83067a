"""The summary and findings of a study of training methods."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from entrance_lens.analysis.experiments import experiments
from entrance_lens.analysis.experiments.experiment_estimates import estimates
from entrance_lens.analysis.naming import trained_coverage_name
from entrance_lens.analysis.statistics.intervals import MIN_PROBLEMS, Estimate
from entrance_lens.runs.store import Run


def summarise_experiment(run: Run) -> dict[str, Any]:
    table, budgets = estimates(run), run.table("budgets").groupby("arm")["completions"].max()
    return {
        "findings": list(_findings(run, table, budgets)),
        "arms": {
            arm: {
                "control": experiments.control(run, arm),
                "completions": int(budgets[arm]),
                "measures": own.drop(columns="arm").set_index("measure").to_dict("index"),
            }
            for arm, own in table.groupby("arm", sort=False)
        },
    }


def _findings(run: Run, table: pd.DataFrame, budgets: pd.Series) -> Iterator[str]:
    study, found, first = run.manifest["study"], table.set_index(["measure", "arm"]).sort_index(), table["arm"].iloc[0]
    spent = f"{budgets.max():,}" if budgets.nunique() == 1 else f"an unequal {budgets.min():,} to {budgets.max():,}"
    seeds = ", ".join(map(str, study["seeds"]))
    yield f"{len(budgets)} arms were trained on {spent} completions each, with the seeds {seeds}."
    if len(study["seeds"]) == 1:
        yield "With one seed, the intervals say nothing of another training run."
    names = {"pass@1": "pass@1", "coverage": trained_coverage_name(run), "vote": "the majority vote"}
    for measure, name in names.items():
        if (key := (f"{measure} against the base", first)) in found.index:
            yield f"'{first}' changes {name} by {Estimate.of(found.loc[key]):+.3f}."
    if not study["votes"]:
        names["matched coverage"] = f"{trained_coverage_name(run)} at matched pass@1"
    for measure, name in names.items():
        own = table[table["measure"] == f"{measure} against the control"]
        clear = own[own["n"] >= MIN_PROBLEMS]
        sides = {"higher": clear[clear["low"] > 0], "lower": clear[clear["high"] < 0]}
        if len(own):
            told = [f"{side} in {', '.join(map(repr, rows['arm']))}" for side, rows in sides.items() if len(rows)]
            unclear = len(own) - sum(map(len, sides.values()))
            if unclear:
                told.append(f"not clearly different in {unclear} of {len(own)} arms")
            yield f"Against its control, {name} is {'; '.join(told)}."
    if not study["votes"]:
        reached = set(table.loc[table["measure"] == "matched coverage", "arm"])
        if short := [arm for arm in experiments.arms(run) if arm not in reached]:
            yield f"In at least one seed, these never make half of their control's gain in pass@1: {', '.join(short)}."
    yield "No interval is corrected for the number of arms."
