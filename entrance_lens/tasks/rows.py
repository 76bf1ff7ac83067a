"""Rows from a user's file (JSON Lines, JSON, CSV or Parquet) or from a data set on the hub, read as a stream."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.settings import read_text, reading_file
from entrance_lens.tasks.columns import column_name

MAX_WHOLE_BYTES = 200_000_000
"""For a JSON file, which must be read at once, and for one line of the others."""
LINES_BEFORE_HEADER = 50
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:(?::([\w.-]+))?:([\w.-]+))?")

Rows = Iterator[tuple[str, Any]]
"""Each row, with its place for messages."""


def read_rows(source: str, names: Collection[str]) -> Rows:
    """`names` are the columns that may be wanted. A CSV file's header is the first line with two of them, or one."""
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.is_file():
        if suffix not in SUFFIXES and not path.exists() and (hub := _HUB_NAME.fullmatch(source)):
            return _hub(source, *hub.groups())
        raise InputError(f"The file {path} was not found. Check the path.")
    if suffix not in SUFFIXES:
        raise InputError(f"Cannot tell how to read {path}. Its name must end in one of: {', '.join(SUFFIXES)}.")
    if suffix in (".csv", ".tsv"):
        return _csv(path, list(map(column_name, names)))
    return {".json": _json, ".parquet": _parquet}.get(suffix, _json_lines)(path)


def _decode(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: not valid JSON ({error}).") from None


def _lines(path: Path) -> Iterator[str]:
    with reading_file(path), path.open(encoding="utf-8-sig", newline="") as file:
        while line := file.readline(MAX_WHOLE_BYTES):
            if len(line) == MAX_WHOLE_BYTES:
                raise InputError(f"{path} has a line of over {MAX_WHOLE_BYTES // 10**6} MB. Put one row on each line.")
            yield line


def _json_lines(path: Path) -> Rows:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield (place := f"{path}, line {number}"), _decode(line, place)


def _json(path: Path) -> Rows:
    if path.stat().st_size > MAX_WHOLE_BYTES:
        raise InputError(f"{path} is over {MAX_WHOLE_BYTES // 10**6} MB. Save it as JSON Lines.")
    rows = _decode(read_text(path), path)
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield f"{path}, item {number}", row


def _csv(path: Path, names: list[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_WHOLE_BYTES))
    try:
        for needed, separator in itertools.product((2, 1), ",;\t|"):
            reader, header = csv.reader(_lines(path), delimiter=separator, skipinitialspace=True), None
            for cells in reader:
                if header is None:
                    if len(set(names).intersection(map(column_name, cells))) >= needed:
                        header = list(map(column_name, cells))
                    elif reader.line_num > LINES_BEFORE_HEADER:
                        break
                elif any(map(str.strip, cells[len(header) :])):
                    raise InputError(f"{path}, line {reader.line_num}: more cells than columns. Quote the cell.")
                elif any(map(str.strip, cells)):
                    yield f"{path}, line {reader.line_num}", dict(zip(header, cells, strict=False))
            if header:
                return
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}.") from None
    raise InputError(
        f"{path} has no header line with a column such as `{next(iter(names))}`. Add one, or give --columns."
    )


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", row
    except (OSError, pyarrow.ArrowException):
        raise InputError(f"{path} is not a readable Parquet file. Save it again.") from None


def _hub(source: str, name: str, config: str | None, split: str | None) -> Rows:
    import datasets

    try:
        splits = datasets.load_dataset(name, config)
    except Exception as error:  # The hub client raises its own errors and those of its HTTP library.
        raise InputError(
            f"'{source}' was not found: it is no local file, and the Hugging Face hub did not give such a data set "
            f"({type(error).__name__}). Check the name and the connection."
        ) from error
    if split not in splits and (split or len(splits) > 1):
        raise InputError(f"'{name}' has the splits {', '.join(splits)}. Name one, as in {name}:{next(iter(splits))}.")
    for number, row in enumerate(splits[split or next(iter(splits))], 1):
        yield f"{source}, row {number}", row
