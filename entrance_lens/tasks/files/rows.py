"""Rows from a user's file (JSON Lines, JSON, CSV, Parquet, Arrow or `.eval`) or from a hub data set, as a stream."""

import csv
import io
import itertools
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from entrance_lens.errors import InputError, hub_failure
from entrance_lens.settings import reading_file
from entrance_lens.tasks.files.columns import TextRow, column_name
from entrance_lens.tasks.files.file_lists import STANDARD_INPUT, SUFFIXES, files_of, kind_of
from entrance_lens.tasks.files.json_layouts import archive_members, rows_in, sample_row

MAX_WHOLE_BYTES = 200_000_000
"""For a JSON file, which must be read at once, and for one line of the others."""
LINES_BEFORE_HEADER = 50
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:(?::([\w.-]+))?:([\w.-]+))?")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

Rows = Iterator[tuple[str, Any]]
"""Each row, with its place for messages."""


class CutOff(InputError):
    """A file ends in the middle of a row. All rows before it have been read."""

    def __init__(self, place: str) -> None:
        super().__init__(
            f"{place}: the file is cut off here, as when its writer was killed. Remove the unfinished row, or give "
            "`score` the flag --partial to use the rows before it."
        )
        self.place = place


def read_rows(source: str, names: Collection[str]) -> Rows:
    """The rows of a file, of each file in a folder or pattern, of standard input (`-`), or of a hub data set.

    `names` are the columns that may be wanted. A CSV file's header is the first line with two of them, or one.
    """
    wanted = list(map(column_name, names))
    for name in files_of(source):
        path = Path(name).expanduser()
        if name == STANDARD_INPUT or path.is_fifo():
            yield from _stream(name, wanted)
        elif path.is_file():
            yield from _file(path, str(path), wanted)
        elif not kind_of(path) and (hub := _HUB_NAME.fullmatch(name)):
            yield from _hub(name, *hub.groups())
        else:
            raise InputError(f"The file {path} was not found. Check the path.")


def _file(path: Path, name: str, wanted: list[str]) -> Rows:
    if not (kind := kind_of(path)):
        raise InputError(f"Cannot tell how to read {name}. Its name must end in one of: {', '.join(SUFFIXES)}.")
    if kind in (".parquet", ".arrow"):
        return _table(path, name, kind)
    if kind == ".eval":
        return _inspect_archive(path, name)
    if kind in (".csv", ".tsv"):
        return _csv(path, name, wanted)
    return _json(path, name, wanted) if kind == ".json" else _json_lines(path, name)


def _stream(name: str, wanted: list[str]) -> Rows:
    """A pipe can be read only once and has no suffix, so it is copied. It holds JSON, JSON Lines or CSV."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "copy")
        piped = nullcontext(sys.stdin.buffer) if name == STANDARD_INPUT else Path(name).open("rb")  # noqa: SIM115
        with piped as source, path.open("wb") as copy:
            shutil.copyfileobj(source, copy)
        name = "standard input" if name == STANDARD_INPUT else name
        first = next(filter(None, map(str.strip, _lines(path, name))), "{")
        yield from (_json if first[0] in "[{" else _csv)(path, name, wanted)


def _lines(path: Path, name: str) -> Iterator[str]:
    """Arrow undoes any compression that the file's suffix names."""
    import pyarrow

    with reading_file(name), io.TextIOWrapper(pyarrow.input_stream(path), "utf-8-sig", newline="") as file:
        for number in itertools.count(1):
            try:
                line = file.readline(MAX_WHOLE_BYTES)
            except OSError as error:
                if "truncated" in str(error).lower():
                    raise CutOff(f"{name}, line {number}") from None
                raise
            except UnicodeDecodeError as error:
                if error.reason == "unexpected end of data":
                    raise CutOff(f"{name}, line {number}") from None
                raise
            if len(line) == MAX_WHOLE_BYTES:
                raise InputError(f"{name} has a line of over {MAX_WHOLE_BYTES // 10**6} MB. Put one row on each line.")
            if not line:
                return
            yield line


def _decode(text: str, where: str) -> Any:
    """JSON can spell half of an emoji, which no table can hold. It becomes a question mark."""
    try:
        value = json.loads(text)
        if _SURROGATE.search(text):
            return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        return value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: not valid JSON ({error}).") from None


def _json_lines(path: Path, name: str) -> Rows:
    has_rows = False
    for number, line in enumerate(_lines(path, name), 1):
        if not line.strip():
            continue
        try:
            row = _decode(line, place := f"{name}, line {number}")
        except InputError:
            if has_rows and not line.endswith("\n"):
                raise CutOff(place) from None
            raise
        has_rows = True
        yield place, row


def _json(path: Path, name: str, wanted: list[str]) -> Rows:
    if _has_a_row_a_line(path, name):
        yield from _json_lines(path, name)
        return
    whole = io.StringIO()
    for line in _lines(path, name):
        whole.write(line)
        if whole.tell() > MAX_WHOLE_BYTES:
            raise InputError(f"{name} is over {MAX_WHOLE_BYTES // 10**6} MB. Save it as JSON Lines.")
    rows = rows_in(_decode(text, name), wanted) if (text := whole.getvalue()).strip() else []
    for number, row in enumerate(rows, 1):
        yield f"{name}, item {number}", row


def _has_a_row_a_line(path: Path, name: str) -> bool:
    """A whole value on the first line, with more after it, is not one JSON document."""
    first_two = list(itertools.islice(filter(str.strip, _lines(path, name)), 2))
    try:
        return len(first_two) == 2 and isinstance(json.loads(first_two[0]), dict)
    except (ValueError, RecursionError):
        return False


def _csv(path: Path, name: str, wanted: list[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_WHOLE_BYTES))
    for needed, separator in itertools.product((2, 1), ",;\t|"):
        reader = csv.reader(_lines(path, name), delimiter=separator, skipinitialspace=True)
        header = None
        try:
            for cells in reader:
                if header is None:
                    if len(set(wanted).intersection(map(column_name, cells))) >= needed:
                        header = list(map(column_name, cells))
                    elif reader.line_num > LINES_BEFORE_HEADER:
                        break
                elif any(map(str.strip, cells[len(header) :])):
                    raise InputError(f"{name}, line {reader.line_num}: more cells than columns. Quote the cell.")
                elif any(map(str.strip, cells)):
                    yield f"{name}, line {reader.line_num}", TextRow(zip(header, cells, strict=False))
        except csv.Error as error:
            raise InputError(f"{name} is not valid CSV: {error}.") from None
        if header:
            return
    raise InputError(f"{name} has no header line with a column such as `{wanted[0]}`. Add one, or give --columns.")


def _table(path: Path, name: str, kind: str) -> Rows:
    """`datasets` saves Arrow's streaming format."""
    import pyarrow.parquet

    try:
        if kind == ".parquet":
            batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        else:
            batches = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path)))
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{name}, row {number}", row
    except (OSError, pyarrow.ArrowException):
        raise InputError(f"{name} is not a readable {kind[1:].title()} file. Save it again.") from None


def _inspect_archive(path: Path, name: str) -> Rows:
    header = None
    for member, content in archive_members(path, name):
        place = f"{name}, {member}"
        document = _decode(content.decode(errors="replace"), place)
        if header is None:
            header = document
        else:
            yield place, sample_row(document, header)


def _hub(source: str, name: str, config: str | None, split: str | None) -> Rows:
    import datasets

    try:
        splits = datasets.load_dataset(name, config)
    except Exception as error:  # The hub client raises its own errors and those of its HTTP library.
        raise hub_failure(f"The data set '{source}'", "file", error) from error
    if split not in splits and (split or len(splits) > 1):
        raise InputError(f"'{name}' has the splits {', '.join(splits)}. Name one, as in {name}:{next(iter(splits))}.")
    for number, row in enumerate(splits[split or next(iter(splits))], 1):
        yield f"{source}, row {number}", row
