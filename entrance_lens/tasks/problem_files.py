"""Countdown problems from a user's file: JSON Lines, JSON, CSV or Parquet."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.settings import read_text
from entrance_lens.tasks.countdown import Puzzle
from entrance_lens.tasks.solver import check_numbers

MAX_BYTES = 200_000_000
_NUMBER_COLUMNS = ("numbers", "nums")
_WHOLE = re.compile(r"[-+]?[0-9]{1,30}(\.0{1,2})?")

Rows = Iterator[tuple[str, Any]]
"""Each row, with its place in the file for messages."""


def read_problems(path: Path) -> list[Puzzle]:
    """Every row's problem, in order. Columns are `numbers` (or `nums`) and `target`, in any letter case."""
    readers = {
        ".jsonl": _json_lines,
        ".ndjson": _json_lines,
        ".json": _json,
        ".csv": _csv,
        ".tsv": _csv,
        ".parquet": _parquet,
    }
    if not path.is_file():
        raise InputError(f"The problem file {path} was not found. Give a number of problems, or a file's path.")
    if path.suffix.lower() not in readers:
        raise InputError(f"Cannot tell how to read {path}. Its name must end in one of: {', '.join(readers)}.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB. Save the problems to study in a smaller file.")
    problems = []
    for place, row in readers[path.suffix.lower()](path):
        try:
            problems.append(_problem(row))
        except InputError as error:
            raise InputError(f"{path}, {place}: {error}") from None
    if not problems:
        raise InputError(f"{path} holds no problems. Each row needs `numbers` and `target`.")
    return problems


def _problem(row: Any) -> Puzzle:
    fields = {_name(key): value for key, value in row.items()} if isinstance(row, dict) else {}
    numbers = next((fields[name] for name in _NUMBER_COLUMNS if name in fields), None)
    if numbers is None or fields.get("target") is None:
        raise InputError('a row needs `numbers` and `target`, as in {"numbers": [30, 20, 7], "target": 43}.')
    if not isinstance(numbers, list):
        numbers = re.findall(r"[^\s,;|\[\]()]+", str(numbers))
    problem = Puzzle(tuple(map(_whole, numbers)), _whole(fields["target"]))
    check_numbers(problem.numbers, problem.target)
    return problem


def _name(column: object) -> str:
    return str(column).strip().lower()


def _whole(value: Any) -> int:
    if not _WHOLE.fullmatch(text := str(value).strip()):
        raise InputError(f"{text[:40]!r} is not a whole number. Write digits only, as in 1250.")
    return int(text.partition(".")[0])


def _decode(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: not valid JSON ({error}).") from None


def _json_lines(path: Path) -> Rows:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield f"line {number}", _decode(line, f"{path}, line {number}")


def _json(path: Path) -> Rows:
    rows = _decode(read_text(path), path)
    return ((f"item {number}", row) for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1))


def _csv(path: Path) -> Rows:
    """The header is the first line that names both columns under one of the usual separators."""
    text = read_text(path)
    try:
        for separator in ",;\t|":
            reader, header = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), None
            for cells in reader:
                names = list(map(_name, cells))
                if "target" in names and set(names) & set(_NUMBER_COLUMNS):
                    header = names
                elif header and any(names[len(header) :]):
                    raise InputError(f"{path}, line {reader.line_num}: more cells than columns. Quote the numbers.")
                elif header and any(names):
                    yield f"line {reader.line_num}", dict(zip(header, cells, strict=False))
            if header:
                return
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}.") from None
    raise InputError(f"{path} has no header line with the columns `numbers` and `target`. Add one.")


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (OSError, pyarrow.ArrowException):
        raise InputError(f"{path} is not a readable Parquet file. Save it again.") from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
