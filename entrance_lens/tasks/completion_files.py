"""Completions that were sampled elsewhere: one a row, a list a row, or OpenAI-style batch output."""

import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from entrance_lens.errors import InputError
from entrance_lens.tasks.columns import Columns
from entrance_lens.tasks.problem_files import problem_columns, problem_in
from entrance_lens.tasks.rows import read_rows
from entrance_lens.tasks.task import Problem, Task

COLUMNS = {
    "completion": ("completion", "response", "output", "generation", "text"),
    "completions": ("response.body.choices", "choices", "completions", "responses", "outputs", "generations"),
    "checkpoint": ("checkpoint", "step", "global_step"),
    "member": ("member", "adapter"),
    "correct": ("recorded_correct", "correct", "is_correct"),
    "finish_reason": ("finish_reason", "finish_reasons"),
    "id": ("custom_id", "id", "problem_id"),
}
_TRUTH = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


class Completion(NamedTuple):
    checkpoint: str
    problem: Problem
    text: str
    truncated: bool
    recorded: bool | None
    """The file's own label, if it has one."""
    place: str
    member: str | None
    """Which of a thicket's adapters wrote it."""


class CompletionFiles:
    """Iterates over the completions of some files. Rows of one problem get one object, however they spell it."""

    def __init__(self, files: Sequence[str], task: Task, renamed: Mapping[str, str], problems: str | None) -> None:
        self.files, self.task = files, task
        self.columns = Columns(problem_columns(task) | COLUMNS, renamed)
        self.problems: dict[object, Problem] = {}
        self.failed_requests = 0
        self._names: dict[str, str] = {}
        self._spelled: dict[str, Problem] = {}
        self._by_id = self._read_ids(problems) if problems else None

    def __iter__(self) -> Iterator[Completion]:
        stems = [Path(file).stem for file in self.files]
        for file, stem in zip(self.files, stems, strict=True):
            name, place = stem if stems.count(stem) == 1 else file, None
            for place, row in read_rows(file, list(self.columns)):
                try:
                    yield from self._in_row(row, name, place)
                except InputError as error:
                    raise InputError(f"{place}: {error}") from None
            if place is None:
                raise InputError(f"{file} holds no completions.")

    def _in_row(self, row: Any, file_name: str, place: str) -> Iterator[Completion]:
        get = self.columns.get
        if (written := _texts(get(row, "completions"), get(row, "completion"))) is None:
            if isinstance(row, Mapping) and "custom_id" in row and ("error" in row or "response" in row):
                self.failed_requests += 1
                return
            raise self.columns.missing(row, ["completion"], "completion")
        problem, checkpoint = self._problem(row), get(row, "checkpoint")
        name = self._checkpoint("" if checkpoint is None else str(checkpoint)) or file_name
        beside = (_for_each(get(row, field), len(written), field) for field in ("correct", "finish_reason", "member"))
        for (text, ending), label, rows_ending, member in zip(written, *beside, strict=True):
            recorded = None if label is None else _TRUTH.get(str(label).strip().lower())
            if recorded is None and label not in (None, ""):
                raise InputError(f"the label {str(label)[:40]!r} is neither true nor false.")
            cut, member = str(ending or rows_ending).lower() == "length", None if member is None else str(member)
            yield Completion(name, problem, text, cut, recorded, place, member and self._checkpoint(member))

    def _checkpoint(self, written: str) -> str:
        """Names that differ only in letter case, character forms or a last full stop are one, as first written."""
        name = written.strip().removesuffix(".0")
        return self._names.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)

    def _problem(self, row: Any) -> Problem:
        if self._by_id is not None:
            if (key := str(self.columns.get(row, "id")).strip()) not in self._by_id:
                raise InputError(f"the problem file has no row with the id {key[:80]!r}. Give it a `custom_id` column.")
            return self._by_id[key]
        if isinstance(row, Mapping) and row.keys() >= {"custom_id", "response"} and len(row) <= 4:
            raise InputError("batch output does not hold its problems. Add --problems FILE, with a `custom_id` column.")
        spelled = repr([self.columns.get(row, field) for field in self.task.columns])
        if spelled not in self._spelled:
            self._spelled[spelled] = self._one_object(row)
        return self._spelled[spelled]

    def _one_object(self, row: Any) -> Problem:
        problem = problem_in(row, self.task, self.columns)
        return self.problems.setdefault(self.task.identity(problem), problem)

    def _read_ids(self, source: str) -> dict[str, Problem]:
        found: dict[str, Problem] = {}
        for place, row in read_rows(source, list(self.columns)):
            try:
                if (key := self.columns.get(row, "id")) is None:
                    raise self.columns.missing(row, ["id"], "id")
                if found.setdefault(str(key).strip(), problem := self._one_object(row)) is not problem:
                    raise InputError(f"the id {str(key)[:80]!r} already names another problem.")
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
        return found


def _texts(several: Any, one: Any) -> list[tuple[str, Any]] | None:
    """Each completion's text, and its finish reason if it carries one."""
    if isinstance(several, str):
        try:
            several = json.loads(several)
        except (ValueError, RecursionError):
            several = {}
        if not isinstance(several, list):
            raise InputError('a list of completions in one cell must be JSON, as in ["first", "second"].')
    given = one if several is None else several
    if isinstance(given, str | int | float):
        return [(str(given), None)]
    if not isinstance(given, list):
        return None
    return list(map(_text, [given] if _is_conversation(given) else given))


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(t, Mapping) and "role" in t for t in value)


def _text(item: Any) -> tuple[str, Any]:
    if isinstance(item, str):
        return item, None
    if _is_conversation(item):
        return "\n".join(_said(turn) for turn in item if turn["role"] == "assistant"), None
    if isinstance(item, Mapping) and isinstance(item.get("message"), Mapping):
        return _said(item["message"]), item.get("finish_reason")
    if isinstance(item, Mapping) and isinstance(item.get("text"), str):
        return item["text"], item.get("finish_reason")
    raise InputError(f"a completion must be text, a conversation, or an object with `text`, not {str(item)[:40]!r}.")


def _said(message: Mapping[str, Any]) -> str:
    """A server may return the reasoning apart from the answer, and the entrance is in the reasoning."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return (f"{reasoning}\n</think>\n" if reasoning else "") + str(message.get("content") or "")


def _for_each(value: Any, count: int, field: str) -> list[Any]:
    if isinstance(value, list) and len(value) != count:
        raise InputError(f"there are {count} completions and {len(value)} values of `{field}`.")
    return value if isinstance(value, list) else [value] * count
