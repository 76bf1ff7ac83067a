"""What the report's problem explorer shows: the problems by coverage lost, with their families and examples."""

from typing import Any

import pandas as pd

from entrance_lens.analysis.constants import EXAMPLES_SHOWN, GIVEN_UP, TAKEN
from entrance_lens.analysis.measures import coverage
from entrance_lens.report.examples import both_ends
from entrance_lens.runs.store import BASE, RL, Run

MAX_PROBLEMS = 500
MAX_TOKENS = 240_000
"""Over all examples, which keeps the page small. A longer example loses its middle, and says so."""
MAX_FAMILIES, MAX_PROMPT = 24, 1500
CHARACTERS_A_TOKEN = 4


def problems(run: Run) -> list[dict[str, Any]]:
    covered = coverage.sampled(run, run.manifest["study"]["unit"])[[BASE, RL]]
    order = coverage.gap(covered).sort_values(ascending=False, kind="stable").index[:MAX_PROBLEMS]
    accuracy, prompts = coverage.sampled(run, "pass", 1), run.table("problems").set_index("problem")["prompt"]
    families, examples = _families(run), _examples(run, MAX_TOKENS // (2 * EXAMPLES_SHOWN * len(order)))
    return [
        {
            "problem": key,
            "prompt": prompts[key][-MAX_PROMPT:],
            "coverage": covered.loc[key].round(3).tolist(),
            "accuracy": accuracy.loc[key, [BASE, RL]].round(3).tolist(),
            "families": families.get(key, []),
            "examples": examples.get(key, []),
        }
        for key in order
    ]


def _families(run: Run) -> dict[str, list[list[Any]]]:
    """The feasible ones first: family, feasible, given up, then access and execution in the base and in RL."""
    if "access" not in run.tables:
        return {}
    table = run.table("access").set_index(["problem", "family", "feasible", "checkpoint"])
    columns = pd.MultiIndex.from_product([["access", "execution"], [BASE, RL]])
    table = table.reindex(columns=["access", "execution"]).astype(float).unstack().reindex(columns=columns).round(4)
    table.columns = ["base", "rl", "base_execution", "rl_execution"]
    table = table.reset_index().query("feasible or base >= 0.01 or rl >= 0.01")
    table = table.sort_values(["feasible", "base"], ascending=False)
    table.insert(3, "given_up", (table["base"] >= TAKEN) & (table["rl"] <= GIVEN_UP * table["base"]))
    return {key: own.iloc[:MAX_FAMILIES, 1:].to_numpy().tolist() for key, own in table.groupby("problem")}


def _examples(run: Run, limit: int) -> dict[str, list[dict[str, Any]]]:
    """The first samples of each checkpoint, which are not selected in any way."""
    samples = run.table("samples").query(f"sample < {EXAMPLES_SHOWN} and checkpoint in {[BASE, RL]}")
    shifts = (
        run.table("examples").set_index(["checkpoint", "problem", "sample"]).sort_index()
        if "examples" in run.tables
        else None
    )
    found: dict[str, list[dict[str, Any]]] = {}
    for row in samples.itertuples():
        entry = {"checkpoint": row.checkpoint, "verdict": "correct" if row.correct else row.reason.replace("_", " ")}
        if shifts is None:
            start, cut, end = both_ends(row.completion, CHARACTERS_A_TOKEN * limit)
            entry |= {"start": start, "cut": cut and f"{cut:,} characters", "end": end}
        else:
            own = shifts.loc[row.checkpoint, row.problem, row.sample]
            start, cut, end = both_ends(list(zip(own["tokens"], own["shift"].round(2).tolist(), strict=True)), limit)
            entry |= {"start": start, "cut": cut and f"{cut:,} tokens", "end": end}
        found.setdefault(row.problem, []).append(entry)
    return found
