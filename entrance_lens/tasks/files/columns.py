"""Which of a row's columns holds each of a task's fields, and the lists and objects that a cell holds as text."""

import ast
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, TypeGuard

from pydantic import BeforeValidator

from entrance_lens.errors import InputError

_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_ITEM_END = re.compile(rf"""({_STRING}|[}}\]\w])(\s+(?=['"{{\[\w]))?""")


class TextRow(dict[str, Any]):
    """A row of a CSV file, in which every value is text."""


def structure_in(text: str) -> list[Any] | dict[Any, Any] | None:
    """The list or object that the text spells, if it spells one. Only literals are read, and nothing is run.

    >>> structure_in("['a b' 'c']"), structure_in('{"a": true}'), structure_in("[1, 2) is an interval")
    (['a b', 'c'], {'a': True}, None)
    """
    if (text := text.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return None
    for read in (json.loads, _python_literal):
        try:
            return value if isinstance(value := read(text), list | dict) else None
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return None


def is_conversation(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and bool(value) and all(isinstance(t, dict) and "role" in t for t in value)


def conversation_or(value: Any) -> Any:
    """The messages that a text spells, or else the value as it is."""
    if isinstance(value, str) and value.lstrip().startswith("[{") and is_conversation(spelled := structure_in(value)):
        return spelled
    return value


def _python_literal(text: str) -> Any:
    """NumPy prints no commas between items, and Python would join such strings into one."""
    with_commas = _ITEM_END.sub(lambda item: f"{item[1]}, " if item[2] else item[1], text)
    return ast.literal_eval(_WithoutArrays().visit(ast.parse(with_commas, mode="eval")))


class _WithoutArrays(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        """`array([1, 2])` and `np.int64(3)` stand for what they hold."""
        is_numpys = node.args and re.fullmatch(r"array|np\.\w+", ast.unparse(node.func))
        return self.visit(node.args[0]) if is_numpys else node


class Columns:
    """Where a row holds each field: under the name that the user gave, or else under one of the usual ones."""

    def __init__(self, usual: Mapping[str, Sequence[str]], renamed: Mapping[str, str]) -> None:
        if unknown := [field for field in renamed if field not in usual]:
            raise InputError(f"No field is called '{unknown[0]}'. Columns can be named for: {', '.join(usual)}.")
        self.names = {field: [renamed[field]] if field in renamed else names for field, names in usual.items()}
        self.renamed = renamed
        self._paths = lru_cache(maxsize=256)(self._find_paths)

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(*self.names.values())

    def get(self, row: Any, field: str) -> Any:
        for key, inner in self._paths(tuple(row))[field] if isinstance(row, dict) else ():
            if (value := lookup(row[key], inner) if inner else row[key]) is not None:
                return value
        return None

    def has(self, row: Any, field: str) -> bool:
        """Whether the row has such a column, even with nothing in it."""
        return isinstance(row, dict) and any(not inner for _, inner in self._paths(tuple(row))[field])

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
            + (" A trainer's log of prompts needs --problems FILE." if {"prompt", "completion"} <= set(filled) else "")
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


def column_name(column: object) -> str:
    return str(column).strip().lower().replace(" ", "_")


def lookup(row: Any, name: str) -> Any:
    """A column's value in any letter case, or None. A dot reaches inside: `reward_model.ground_truth`."""
    row = structure_in(row) if isinstance(row, str) and row.startswith("{") else row
    if not isinstance(row, Mapping):
        return None
    if name in row:
        return row[name]
    outer, dot, inner = column_name(name).partition(".")
    for key, value in row.items():
        if column_name(key) == outer + dot + inner:
            return value
        if dot and column_name(key) == outer:
            return lookup(value, inner)
    return None
