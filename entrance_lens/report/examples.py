"""Samples as a page shows them: cut to a budget in the middle, so that the start and the answer both stay."""

from collections.abc import Sequence
from typing import Any

from entrance_lens.report.terms import REASONS
from entrance_lens.runs.store import Run, lacks_texts

EACH_REASON, CHARACTERS = 3, 3000
WRONG_EXAMPLES = "wrong_examples"
"""A scored run's samples have no text, so it keeps these in a table of their own."""


def both_ends(items: Sequence[Any], limit: int) -> tuple[Sequence[Any], int, Sequence[Any]]:
    """The start, how many items are left out, and the end.

    >>> both_ends("abcdefg", 4), both_ends("abc", 4)
    (('ab', 3, 'fg'), ('abc', 0, ''))
    """
    if len(items) <= limit:
        return items, 0, items[:0]
    return items[: limit // 2], len(items) - limit, items[len(items) - (limit - limit // 2) :]


def wrong_samples(run: Run) -> list[dict[str, Any]]:
    """For each reason, the commonest first: the first few problems' samples, from the checkpoints in turn."""
    if lacks_texts(run):
        return []
    samples, names = run.table("samples"), {entry["label"]: entry["name"] for entry in run.manifest["checkpoints"]}
    found, texts = [], run.table(WRONG_EXAMPLES) if WRONG_EXAMPLES in run.tables else samples
    texts = texts if "completion" in texts else texts.iloc[:0]
    for reason, count in samples["reason"].value_counts().items():
        own = texts[texts["reason"] == reason].drop_duplicates(["checkpoint", "problem"])
        own = own.iloc[own.groupby("checkpoint").cumcount().argsort(kind="stable")].head(EACH_REASON)
        examples = [
            {"checkpoint": names[row["checkpoint"]], "problem": row["problem"], "place": row.get("place")}
            | {"answer": row.get("answer") if isinstance(row.get("answer"), str) else None}
            | {"text": both_ends(row["completion"], CHARACTERS)}
            for row in own.to_dict("records")
        ]
        found.append({"reason": reason, "count": count, "explanation": REASONS.get(reason, ""), "examples": examples})
    return found
