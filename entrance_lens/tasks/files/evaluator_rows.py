"""The rows of lm-evaluation-harness, Qwen2.5-Math and evalchemy, each put into the usual columns."""

from collections.abc import Iterator, Mapping
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.tasks.files.completion_rows import COLUMNS

_NOT_OF_A_PROBLEM = {name for field in ("checkpoint", "correct", "reward", "reasoning") for name in COLUMNS[field]}
"""A benchmark's own columns of these names say nothing of a completion."""
_HARNESS_METRICS = ("math_verify", "exact_match", "acc")


def in_usual_columns(rows: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """One file's rows. The harness writes them again for each filter, and the first filter's are read."""
    first_filter = None
    for place, row in rows:
        if is_qwens(row):
            yield place, row | {"answer": row["gt"], "completions": row["code"]}
        elif isinstance(row, dict) and isinstance(row.get("doc"), dict) and isinstance(row.get("resps"), list):
            first_filter = first_filter or row.get("filter")
            if row.get("filter") == first_filter:
                yield place, _harness_row(row, place)
        else:
            yield place, row


def is_qwens(row: Any) -> bool:
    """Its `code` holds the completions, and its `answer` is the benchmark's, which may be an option's place."""
    return isinstance(row, dict) and row.keys() >= {"idx", "gt", "code"} and isinstance(row["code"], list)


def evalchemy_examples(document: Mapping[str, Any]) -> list[Any]:
    """Those of all its benchmarks, of which some write one text where the others write a list."""
    results = document.get("results")
    benchmarks = [one for one in results.values() if isinstance(one, dict)] if isinstance(results, dict) else []
    examples = [example for one in benchmarks if isinstance(one.get("examples"), list) for example in one["examples"]]
    for example in examples:
        if isinstance(example, dict) and isinstance(example.get("model_outputs"), str):
            example["model_outputs"] = [example["model_outputs"]]
    return examples


def _harness_row(row: dict[str, Any], place: str) -> dict[str, Any]:
    responses = row["resps"][0] if len(row["resps"]) == 1 else None
    if not isinstance(responses, list) or not all(isinstance(text, str) for text in responses):
        raise InputError(f"{place}: `resps` holds log-likelihoods, not text. Run a generate_until task.")
    problem = {key: value for key, value in row["doc"].items() if key not in _NOT_OF_A_PROBLEM}
    if "choices" in problem and isinstance(problem.get("answer"), int):  # The place of the right choice.
        problem["answer"] = row.get("target")
    label = _harness_label(row) if len(responses) == 1 else {}  # Of several, it scores only one, or their vote.
    return {"doc": row["doc"], "target": row.get("target")} | problem | {"completions": responses} | label


def _harness_label(row: dict[str, Any]) -> dict[str, Any]:
    for metric in _HARNESS_METRICS:
        if row.get(metric) in (0, 1):
            source = f"lm-evaluation-harness's '{metric}' under the filter '{row.get('filter', 'none')}'"
            return {"recorded_correct": row[metric], "recorded_by": source}
    return {}
