"""Rows with no text: a problem's counts of samples and of correct ones, or a label for each sample."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from entrance_lens.errors import InputError
from entrance_lens.tasks.files.columns import Columns, lookup, structure_in
from entrance_lens.tasks.files.completion_files import CompletionFiles, FileRow
from entrance_lens.tasks.files.completion_rows import cut_off_flags, has_completions
from entrance_lens.tasks.text.text_task import QUESTION_COLUMNS, TextProblem

MAX_SAMPLES_A_PROBLEM = 100_000
MAX_SAMPLES = 5_000_000
_LABELS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "-1": False}
_OTHER_IDS = ("task_id", "question_id", "prompt_id", "doc_id", "unique_id", "idx")


class Labelled(NamedTuple):
    checkpoint: str
    problem: str
    place: str
    correct: np.ndarray
    truncated: np.ndarray
    """Both have a value for each sample."""


def has_only_labels(row: Any, columns: Columns) -> bool:
    has_text = has_completions(row, columns) or columns.has(row, "completion")
    expects_text = columns.renamed.keys() & {"completion", "completions"}
    return not (has_text or expects_text) and any(columns.has(row, field) for field in ("c", "correct", "reward"))


def labelled_rows(files: CompletionFiles) -> Iterator[Labelled]:
    """Counts say nothing of order, so their correct samples get random places, as they would have had."""
    generator = np.random.default_rng(0)
    counted: set[tuple[str, str, str]] = set()
    total = 0
    for found in files.rows:
        try:
            labelled = _labelled(found, files, generator)
            if files.columns.has(found.row, "c"):
                key = found.file, labelled.checkpoint, labelled.problem
                if key in counted:
                    raise InputError(f"'{labelled.problem}' has counts already. Give each problem an id of its own.")
                counted.add(key)
            total += len(labelled.correct)
            if total > MAX_SAMPLES:
                raise InputError(f"the files have over {MAX_SAMPLES:,} samples. Score fewer problems or checkpoints.")
        except InputError as error:
            raise InputError(f"{found.place}: {error}") from None
        yield labelled


def _labelled(found: FileRow, files: CompletionFiles, generator: np.random.Generator) -> Labelled:
    row = found.row
    columns = files.columns
    if not has_only_labels(row, columns):
        raise InputError(
            "the first row has counts or a label and no text, and this one does not. Give rows of one kind."
        )
    if columns.has(row, "c"):
        samples, hits = _counts(row, columns)
        correct = generator.permutation(samples) < hits
        truncated = np.zeros(samples, bool)
    else:
        correct = np.array(_labels(row, columns), bool)
        truncated = np.array(cut_off_flags(row, columns, len(correct)), bool)
    return Labelled(files.checkpoint_of(found), _problem(row, files), found.place, correct, truncated)


def _counts(row: Any, columns: Columns) -> tuple[int, int]:
    samples = _whole_number(row, columns, "n")
    hits = _whole_number(row, columns, "c")
    if not 1 <= samples <= MAX_SAMPLES_A_PROBLEM:
        raise InputError(f"`n` is {samples:,}, and must be from 1 to {MAX_SAMPLES_A_PROBLEM:,}. Check the row.")
    if hits > samples:
        raise InputError(f"`c` is {hits:,}, and `n` only {samples:,}. `c` counts the correct ones among `n` samples.")
    return samples, hits


def _whole_number(row: Any, columns: Columns, field: str) -> int:
    value = columns.get(row, field)
    if value is None:
        raise columns.missing(row, ["n", "c"], field)
    digits = str(value).strip().removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 20):
        raise InputError(f"`{field}` is {str(value)[:40]!r}. Write it as a whole number, from 0 up, in digits alone.")
    return int(digits)


def _labels(row: Any, columns: Columns) -> list[bool]:
    """With no text to verify, a label decides, so one that is neither true nor false is refused."""
    given = columns.get(row, "correct" if columns.has(row, "correct") else "reward")
    if isinstance(given, str):
        given = structure_in(given) or given
    if columns.has(row, "n") and not isinstance(given, list | bool):
        raise InputError("the row has `n` and no `c`. Name the count of correct samples with --columns c=NAME.")
    values = given if isinstance(given, list) and given else [given]
    spelled = [str(value).strip().lower().removesuffix(".0") for value in values]
    if unclear := [label for label in spelled if label not in _LABELS]:
        raise InputError(
            f"the label {unclear[0][:40]!r} is neither true nor false, and the row has no completion to verify. "
            "Name the right column with --columns completion=NAME or correct=NAME."
        )
    return [_LABELS[label] for label in spelled]


def _problem(row: Any, files: CompletionFiles) -> str:
    """An `id` beside a label may be the sample's own, so there the question comes first."""
    columns = files.columns
    ids = [columns.get(row, "id")]
    if "id" not in columns.renamed:
        ids += [lookup(row, name) for name in _OTHER_IDS]
    questions = [columns.get(row, "problem")] if "problem" in columns.names else []
    questions += [lookup(row, name) for name in QUESTION_COLUMNS]
    by_id = [str(name).strip().removesuffix(".0") for name in ids if name is not None]
    by_question = [TextProblem(str(question)).key for question in questions if question]
    id_first = columns.has(row, "c") or "id" in columns.renamed
    names = by_id + by_question if id_first else by_question + by_id
    if name := next(filter(None, names), None):
        return name
    raise InputError("a row with no text needs an `id` that names its problem. Name another with --columns id=NAME.")
