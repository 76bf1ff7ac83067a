"""Samples as the page shows them: problem by problem, and those that count as wrong."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from entrance_lens.analysis import coverage
from entrance_lens.analysis.attempts import EXAMPLES_SHOWN
from entrance_lens.analysis.unknown import CHARACTERS, EACH_REASON, WRONG_EXAMPLES, both_ends
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, lacks_texts
from entrance_lens.tasks.countdown.parser import Reason

MAX_PROBLEMS = 500
MAX_TOKENS = 240_000
"""Over all examples, which keeps the page small. A longer example loses its middle, and says so."""
CHARACTERS_A_TOKEN = 4
REASONS: dict[str, str] = {
    Reason.NO_ANSWER: "No final answer was found where the format expects one.",
    Reason.ABSTAINED: "It says that there is no solution, or declines to give one.",
    Reason.TOO_LARGE: "The answer is longer, or nested more deeply, than the verifier reads.",
    Reason.SYNTAX: "The answer is not a well-formed expression or list of steps.",
    Reason.ILLEGAL_OPERATOR: "It uses an operator other than + - * /.",
    Reason.UNARY_SIGN: "It puts a sign in front of a number, which the game does not allow.",
    Reason.WRONG_NUMBERS: "It does not use each given number exactly once.",
    Reason.DIVISION_BY_ZERO: "It divides by zero.",
    Reason.WRONG_ARITHMETIC: "A step's stated result is not its true one.",
    Reason.WRONG_VALUE: "The answer was read, and is not the right one.",
    Reason.TRUNCATED: "The length limit cut it off before an answer. It is not known to be wrong.",
    Reason.OUT_OF_CONTEXT: "It ran to the end of the model's context with no answer.",
    Reason.TIMEOUT: "The grader ran out of time. It is not known to be wrong.",
    Reason.GRADER_ERROR: "The grader failed. It is not known to be wrong.",
    Reason.NOT_VERIFIED: "The task has no verifier.",
}
MAX_PROMPT = 1500
LOST_SHOWN = 3
LOST_CHARACTERS = 800_000
"""Over all samples of lost solutions."""


def problems(run: Run, details: Sequence[dict[str, Any]], shifts: pd.DataFrame | None) -> list[dict[str, Any]]:
    """`details` and `shifts` are what the probes tell."""
    covered = coverage.sampled(run, run.manifest["study"]["unit"])[[BASE, RL]]
    order = coverage.gap(covered).sort_values(ascending=False, kind="stable").index[:MAX_PROBLEMS]
    accuracy = coverage.sampled(run, "pass", 1)
    prompts = run.table("problems").set_index("problem")["prompt"]
    examples = _examples(run, shifts, MAX_TOKENS // (2 * EXAMPLES_SHOWN * len(order)))
    lost = _lost_solutions(run, order)
    return [
        {
            "problem": key,
            "prompt": prompts[key][-MAX_PROMPT:],
            "coverage": covered.loc[key].round(3).tolist(),
            "accuracy": accuracy.loc[key, [BASE, RL]].round(3).tolist(),
            "details": [detail | {"rows": detail["rows"][key]} for detail in details if key in detail["rows"]],
            "examples": examples.get(key, []),
            "lost": lost.get(key, {"count": 0, "solutions": []}) if coverage.verified(run) else None,
        }
        for key in order
    ]


def _examples(run: Run, shifts: pd.DataFrame | None, limit: int) -> dict[str, list[dict[str, Any]]]:
    """The first samples of each checkpoint, which are not selected in any way."""
    samples = run.table("samples").query(f"sample < {EXAMPLES_SHOWN} and checkpoint in {[BASE, RL]}")
    if shifts is not None:
        shifts = shifts.set_index(["checkpoint", "problem", "sample"]).sort_index()
    found: dict[str, list[dict[str, Any]]] = {}
    for row in samples.itertuples():
        entry = {"checkpoint": row.checkpoint, "verdict": "correct" if row.correct else row.reason.replace("_", " ")}
        if shifts is None:
            entry["text"] = both_ends(row.completion, CHARACTERS_A_TOKEN * limit)
        else:
            scored = shifts.loc[row.checkpoint, row.problem, row.sample]
            shifted = zip(scored["tokens"], scored["shift"].astype(float).round(2).tolist(), strict=True)
            entry["text"] = both_ends(list(shifted), limit)
        found.setdefault(row.problem, []).append(entry)
    return found


def _lost_solutions(run: Run, problems: pd.Index) -> dict[str, dict[str, Any]]:
    """Those that the base's samples found and RL's did not, the most often found first, with the shortest sample.

    Where solutions cannot be told apart, a problem has one.
    """
    samples = run.table("samples")
    right = samples[samples["correct"] & samples["problem"].isin(problems)]
    unit = run.manifest["study"]["unit"]
    right = right.assign(solution=right[unit] if coverage.enumerated(run) else "").dropna(subset="solution")
    keys = ["problem", "solution"]
    is_kept = pd.MultiIndex.from_frame(right[keys]).isin(
        pd.MultiIndex.from_frame(right.query("checkpoint == @RL")[keys])
    )
    lost = right[~is_kept & (right["checkpoint"] == BASE)]
    lost = lost.assign(times=lost.groupby(keys)["sample"].transform("size"), length=lost["completion"].str.len())
    lost = lost.sort_values(["times", "length"], ascending=[False, True], kind="stable").drop_duplicates(keys)
    limit = LOST_CHARACTERS // max(1, len(lost.groupby("problem").head(LOST_SHOWN)))
    name = "canonical" if unit == "distinct" else "solution"  # A distinct solution's own label is a hash.
    return {
        problem: {
            "count": len(rows),
            "solutions": [
                {"name": row[name], "times": row["times"], "text": both_ends(row["completion"], limit)}
                for row in rows.head(LOST_SHOWN).to_dict("records")
            ],
        }
        for problem, rows in lost.groupby("problem")
    }


def wrong_samples(run: Run) -> list[dict[str, Any]]:
    """For each reason, the commonest first: the first few problems' samples, from the checkpoints in turn."""
    if lacks_texts(run):
        return []
    samples = run.table("samples")
    names = {entry["label"]: entry["name"] for entry in run.manifest["checkpoints"]}
    found = []
    texts = run.table(WRONG_EXAMPLES) if WRONG_EXAMPLES in run.tables else samples
    texts = texts if "completion" in texts else texts.iloc[:0]
    for reason, count in samples["reason"].value_counts().items():
        shown = texts[texts["reason"] == reason].drop_duplicates(["checkpoint", "problem"])
        shown = shown.iloc[shown.groupby("checkpoint").cumcount().argsort(kind="stable")].head(EACH_REASON)
        examples = [
            {"checkpoint": names[row["checkpoint"]], "problem": row["problem"], "place": row.get("place")}
            | {"answer": row.get("answer") if isinstance(row.get("answer"), str) else None}
            | {"text": both_ends(row["completion"], CHARACTERS)}
            for row in shown.to_dict("records")
        ]
        found.append({"reason": reason, "count": count, "explanation": REASONS.get(reason, ""), "examples": examples})
    return found
