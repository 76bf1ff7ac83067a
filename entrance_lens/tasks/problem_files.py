"""A task's problems from a file or a hub data set."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from entrance_lens.errors import InputError
from entrance_lens.settings import Settings
from entrance_lens.tasks.format import read_question
from entrance_lens.tasks.rows import column_name, lookup, read_rows
from entrance_lens.tasks.task import Problem, Task


class ProblemFile(Settings):
    """Some of a source's rows."""

    source: str = Field(min_length=1)
    """A file, or a hub data set: `id`, `id:split` or `id:config:split`."""
    shuffle: NonNegativeInt | None = None
    """The seed of a shuffle, which gives the order that `datasets.Dataset.shuffle` does."""
    skip: NonNegativeInt = 0
    take: PositiveInt | None = None


class Columns:
    """Where a row holds each field: under the name that the user gave, or else under one of the usual ones."""

    def __init__(self, usual: Mapping[str, Sequence[str]], renamed: Mapping[str, str]) -> None:
        if unknown := [field for field in renamed if field not in usual]:
            raise InputError(f"No field is called '{unknown[0]}'. Columns can be named for: {', '.join(usual)}.")
        self.names = {field: [renamed[field]] if field in renamed else names for field, names in usual.items()}
        self._paths = lru_cache(maxsize=256)(self._find_paths)

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(*self.names.values())

    def get(self, row: Any, field: str) -> Any:
        for key, inner in self._paths(tuple(row))[field] if isinstance(row, dict) else ():
            if (value := lookup(row[key], inner) if inner else row[key]) is not None:
                return value
        return None

    def _find_paths(self, keys: tuple[Any, ...]) -> dict[str, list[tuple[Any, str]]]:
        """For rows with these keys: each field's candidates, as a key and a dotted path inside its value."""
        known = {column_name(key): key for key in reversed(keys)}
        splits = {
            field: [way for name in map(column_name, names) for way in ((name, ""), name.partition(".")[::2])]
            for field, names in self.names.items()
        }
        return {
            field: [(known[outer], inner) for outer, inner in dict.fromkeys(ways) if outer in known]
            for field, ways in splits.items()
        }

    def missing(self, row: Any, needed: Iterable[str], field: str) -> InputError:
        names = " and ".join(f"`{self.names[name][0]}`" for name in needed)
        filled = [str(key) for key, value in row.items() if value is not None] if isinstance(row, dict) else []
        return InputError(
            f"a row needs {names}, and this one has {', '.join(filled)[:200] or 'no columns'}. "
            f"Name another column with --columns {field}=NAME, or choose another --task."
        )


def column_pairs(text: str) -> dict[str, str]:
    """
    >>> column_pairs("numbers=Puzzles, target=goal")
    {'numbers': 'Puzzles', 'target': 'goal'}
    """
    pairs = [pair.partition("=") for pair in text.split(",") if pair.strip()]
    if not all(field.strip() and name.strip() for field, _, name in pairs):
        raise InputError(f"Columns are written FIELD=NAME, with commas between, not as '{text}'.")
    return {field.strip().lower(): name.strip() for field, _, name in pairs}


ColumnNames = Annotated[dict[str, str], BeforeValidator(lambda v: column_pairs(v) if isinstance(v, str) else v)]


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
