"""A task's problems from a file or a hub data set, and which of them a row of completions refers to."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from entrance_lens.errors import InputError
from entrance_lens.settings import Settings
from entrance_lens.tasks.countdown.puzzles import Puzzle
from entrance_lens.tasks.files.columns import Columns, lookup
from entrance_lens.tasks.files.rows import read_rows
from entrance_lens.tasks.format import Question, read_question, users_words
from entrance_lens.tasks.task import Problem, Task


class ProblemFile(Settings):
    """Some of a source's rows."""

    source: str = Field(min_length=1)
    """A file, or a hub data set: `id`, `id:split` or `id:config:split`."""
    shuffle: NonNegativeInt | None = None
    """The seed of a shuffle, which gives the order that `datasets.Dataset.shuffle` does."""
    skip: NonNegativeInt = 0
    take: PositiveInt | None = None


def problem_columns(task: Task) -> dict[str, Sequence[str]]:
    return {**task.columns, "prompt": ("prompt",)}


def read_problems(
    source: ProblemFile | str | os.PathLike[str], task: Task, renamed: Mapping[str, str] = {}
) -> Iterator[Problem]:
    return (problem for problem, _ in problem_rows(source, task, renamed))


def problem_rows(
    source: ProblemFile | str | os.PathLike[str], task: Task, renamed: Mapping[str, str] = {}
) -> Iterator[tuple[Problem, Any]]:
    """Each problem with its row, in order. Rows are read only as far as they are wanted, unless they are shuffled."""
    source = source if isinstance(source, ProblemFile) else ProblemFile(source=os.fspath(source))
    columns = Columns(problem_columns(task), renamed)
    rows = read_rows(source.source, list(columns))
    if source.shuffle is not None:
        import numpy as np

        listed = list(rows)
        rows = (listed[index] for index in np.random.default_rng(source.shuffle).permutation(len(listed)))
    place = None
    for place, row in itertools.islice(rows, source.skip, source.take and source.skip + source.take):
        try:
            yield problem_in(row, task, columns), row
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    if place is None:
        raise InputError(f"{source.source} holds no problems{' after the skipped rows' if source.skip else ''}.")


def problem_in(row: Any, task: Task, columns: Columns) -> Problem:
    fields = {field: columns.get(row, field) for field in task.columns}
    if missing := [field for field, value in fields.items() if value is None]:
        raise columns.missing(row, task.columns, missing[0])
    return task.read(fields | {"prompt": read_question(columns.get(row, "prompt")), "row": row})


class UnknownPrompt(InputError):
    """It asks none of the problems."""


class ProblemIndex:
    """The problems of some rows, each with its place. `read` gives a row's."""

    def __init__(
        self, rows: Iterable[tuple[str, Any]], task: Task, columns: Columns, read: Callable[[Any], Problem]
    ) -> None:
        self.task = task
        self.columns = columns
        self._by_id: dict[str, Problem] = {}
        self._by_words: dict[str, dict[Problem, None]] = defaultdict(dict)
        self._with_prompt = lru_cache(maxsize=4096)(self._find)
        for place, row in rows:
            try:
                problem = read(row)
                key = columns.get(row, "id")
                if key is not None and self._by_id.setdefault(str(key).strip(), problem) != problem:
                    raise InputError(f"the id {str(key)[:80]!r} already names another problem.")
                self._by_words[_words(self._asked(problem, row))][problem] = None
            except InputError as error:
                raise InputError(f"{place}: {error}") from None

    def problem_of(self, row: Any) -> Problem:
        key = self.columns.get(row, "id")
        prompt = read_question(self.columns.get(row, "prompt") or lookup(row, "input"))
        if key is not None and str(key).strip() in self._by_id:
            return self._by_id[str(key).strip()]
        if prompt is None or (key is not None and self._by_id):
            raise InputError(f"the problem file has no row with the id {str(key)[:80]!r}. Add a `custom_id` column.")
        return self._with_prompt(prompt)

    def _asked(self, problem: Problem, row: Any) -> Question:
        """What must stand in a prompt of this problem: a question, or a puzzle's own prompt or the format's."""
        slots = self.task.slots(problem)
        if not isinstance(problem, Puzzle):
            return slots["problem"]
        return read_question(self.columns.get(row, "prompt")) or self.task.format.fill(slots)

    def _find(self, prompt: Question) -> Problem:
        """A logged prompt may have a template and worked examples around the question. The last question counts."""
        words = _words(prompt)
        candidates = (asked for pair in _pairs(words) for asked in self._by_rarest_pair.get(pair, ()))
        ends = {asked: (place + len(asked), len(asked)) for asked in candidates if (place := words.rfind(asked)) >= 0}
        if not ends:
            raise UnknownPrompt("no row of the problem file has this prompt. Give that file a `prompt` column.")
        problem, *others = self._by_words[max(ends, key=ends.__getitem__)]
        if others:
            raise InputError("several problems in the problem file have this prompt. Give both files an `id` column.")
        return problem

    @cached_property
    def _by_rarest_pair(self) -> dict[tuple[str, str], list[str]]:
        """Each question, under the pair of its neighbouring words that the fewest others have."""
        counts = Counter(pair for asked in self._by_words for pair in _pairs(asked))
        index = defaultdict(list)
        for asked in self._by_words:
            index[min(_pairs(asked), key=counts.__getitem__)].append(asked)
        return index


def _words(question: Question) -> str:
    """Its words and signs, each between spaces. Of a conversation, those of the user's messages."""
    return " ".join(["", *re.findall(r"\w+|\S", users_words(question)), ""])


def _pairs(words: str) -> set[tuple[str, str]]:
    return set(itertools.pairwise(words.split())) or {(words, "")}
