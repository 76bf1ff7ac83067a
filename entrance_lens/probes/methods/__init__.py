"""Which way of training keeps coverage, or the vote? A study with `arms` asks it."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from entrance_lens.analysis.naming import sampling_words, trained_coverage_name
from entrance_lens.probes.methods import method_estimates, method_plots
from entrance_lens.probes.methods.method_estimates import estimates
from entrance_lens.probes.probe import Probe
from entrance_lens.runs.store import Run
from entrance_lens.stats.intervals import MIN_PROBLEMS, Estimate


def _summary(run: Run) -> dict[str, Any]:
    table = estimates(run)
    budgets = _budgets(run)
    return {
        "arms": {
            arm: {
                "control": method_estimates.control(run, arm),
                "completions": int(budgets[arm]),
                "measures": of_arm.drop(columns="arm").set_index("measure").to_dict("index"),
            }
            for arm, of_arm in table.groupby("arm", sort=False)
        },
    }


def _budgets(run: Run) -> pd.Series:
    return run.table("budgets").groupby("arm")["completions"].max()


def _findings(run: Run) -> Iterator[str]:
    table = estimates(run)
    budgets = _budgets(run)
    study = run.manifest["study"]
    found = table.set_index(["measure", "arm"]).sort_index()
    first = table["arm"].iloc[0]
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
        against_control = table[table["measure"] == f"{measure} against the control"]
        clear = against_control[against_control["n"] >= MIN_PROBLEMS]
        sides = {"higher": clear[clear["low"] > 0], "lower": clear[clear["high"] < 0]}
        if len(against_control):
            told = [f"{side} in {', '.join(map(repr, rows['arm']))}" for side, rows in sides.items() if len(rows)]
            unclear = len(against_control) - sum(map(len, sides.values()))
            if unclear:
                told.append(f"not clearly different in {unclear} of {len(against_control)} arms")
            yield f"Against its control, {name} is {'; '.join(told)}."
    if not study["votes"]:
        reached = set(table.loc[table["measure"] == "matched coverage", "arm"])
        if short := [arm for arm in method_estimates.arms(run) if arm not in reached]:
            yield f"In at least one seed, these never make half of their control's gain in pass@1: {', '.join(short)}."
    yield "No interval is corrected for the number of arms."


def _methods(run: Run) -> list[str]:
    study = run.manifest["study"]
    found = run.manifest["experiment"]
    how = "exact sums over the listed solutions, except for thickets" if found["exact"] else "estimated from samples"
    return [
        f"Each of {len(study['arms'])} arms was trained with the seeds {', '.join(map(str, study['seeds']))}.",
        f"Its kept checkpoints were measured on {run.manifest['problems']['studied']} held-out problems at "
        f"{sampling_words(found['sampling'])}, with "
        f"{study['samples']} samples a problem.",
        f"Coverage, pass@1 and entrance entropy are {how}.",
        "Intervals are Welch's t intervals from the variance between seeds and that between problems; the crossover "
        "and the calibration measures pool the seeds and resample the problems.",
    ]


PROBES = [
    Probe(
        "methods",
        tables={"checkpoints": "arm seed step checkpoint", "budgets": "arm seed completions"},
        section="Accuracy and coverage",
        plots=method_plots.PLOTS,
        finding=_findings,
        summary=_summary,
        methods=_methods,
    ),
    Probe("method_votes", section="The vote", plots=method_plots.VOTE_PLOTS),
]
