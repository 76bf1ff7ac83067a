"""The rows inside one JSON document: a list of them, a table as pandas writes it, or an evaluator's log."""

import struct
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.tasks.files.columns import column_name
from entrance_lens.tasks.files.completion_rows import evalchemy_examples
from entrance_lens.tasks.math.grading import ANY_OF

MAX_MEMBER_BYTES = 200_000_000
MAX_ARCHIVE_BYTES = 20_000_000_000
"""Both are sizes after unpacking."""
ZSTANDARD = 93
"""The number of this method in a zip file. Inspect uses it, and `zipfile` reads it only from Python 3.14."""
_HEADERS = ("header.json", "_journal/start.json")
"""The log of an unfinished evaluation has only the second."""
_LOCAL_HEADER = struct.Struct("<26xHH")
_ATTACHMENT = "attachment://"
_GRADES = {"C": 1, "P": 0.5, "I": 0, "N": 0, "yes": 1, "no": 0}


def archive_members(path: Path, name: str) -> Iterator[tuple[str, bytes]]:
    """The header, and then each sample, by its name. Of a sample that was written twice the last counts."""
    import pyarrow

    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename: member for member in archive.infolist()}
            header = next(members[known] for known in _HEADERS if known in members)
            samples = [member for known, member in members.items() if known.startswith("samples/") and member.file_size]
            _require_a_bounded_size([header, *samples], name)
            for member in (header, *samples):
                yield member.filename, _unpacked(archive, member, path)
    except (
        zipfile.BadZipFile,
        StopIteration,
        OSError,
        EOFError,
        RuntimeError,
        zlib.error,
        struct.error,
        pyarrow.ArrowException,
    ):
        raise InputError(f"{name} is not a whole log of Inspect's. Let the evaluation end, or copy it again.") from None


def _require_a_bounded_size(members: list[zipfile.ZipInfo], name: str) -> None:
    sizes = [member.file_size for member in members]
    if max(sizes) > MAX_MEMBER_BYTES or sum(sizes) > MAX_ARCHIVE_BYTES:
        raise InputError(
            f"{name} unpacks to over {MAX_MEMBER_BYTES // 10**6} MB for one sample, or over "
            f"{MAX_ARCHIVE_BYTES // 10**9} GB in all. Save its completions as JSON Lines."
        )


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> bytes:
    """Never more than the size that the archive states."""
    import pyarrow

    if member.compress_type != ZSTANDARD:
        with archive.open(member) as packed:
            return packed.read(member.file_size)
    with path.open("rb") as file:
        file.seek(member.header_offset)
        name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        file.seek(name_length + extra_length, 1)
        frames = file.read(min(member.compress_size, MAX_MEMBER_BYTES))
    return pyarrow.decompress(frames, member.file_size, "zstd", asbytes=True)


def sample_row(sample: Any, header: Any) -> Any:
    """One sample and epoch. Long texts may be kept apart, as attachments."""
    if not isinstance(sample, dict):
        return sample
    attachments = _table(sample, "attachments")
    choices = _attached(_table(sample, "output").get("choices"), attachments)
    if not choices:
        return {"custom_id": sample.get("id"), "error": sample.get("error")}
    target = sample.get("target")
    fields = {
        "id": sample.get("id"),
        "prompt": _attached(sample.get("input"), attachments),
        "answer": ANY_OF.join(map(str, target)) if isinstance(target, list) else target,
        "completions": choices,
        "evaluated_model": _model(_table(header, "eval")),
    }
    return {"target": target} | _table(sample, "metadata") | fields | _label(_table(sample, "scores"), len(choices))


def _model(evaluation: Mapping[str, Any]) -> Any:
    """A checkpoint on disk is the model `hf/local`, with its path among the arguments."""
    return _table(evaluation, "model_args").get("model_path") or evaluation.get("model")


def _label(scores: Mapping[str, Any], choices: int) -> dict[str, Any]:
    """From the first scorer that grades between wrong and right. It saw only the first choice."""
    for scorer in scores:
        value = _table(scores, scorer).get("value")
        grade = _GRADES.get(value) if isinstance(value, str) else value
        if isinstance(grade, int | float) and 0 <= grade <= 1:
            labels = [grade == 1] + [None] * (choices - 1)
            return {"recorded_correct": labels, "recorded_by": f"Inspect's scorer '{scorer}'"}
    return {}


def _table(holder: Any, key: str) -> dict[str, Any]:
    value = holder.get(key) if isinstance(holder, Mapping) else None
    return value if isinstance(value, dict) else {}


def _attached(value: Any, attachments: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _attached(item, attachments) for key, item in value.items()}
    if isinstance(value, list):
        return [_attached(item, attachments) for item in value]
    if isinstance(value, str) and value.startswith(_ATTACHMENT):
        return attachments.get(value.removeprefix(_ATTACHMENT), value)
    return value


def rows_in(document: Any, wanted: Collection[str]) -> Iterable[Any]:
    """`wanted` has the names of the columns that a row may have."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if "eval" in document and isinstance(document.get("samples"), list):
        return (sample_row(sample, document) for sample in document["samples"])
    if examples := evalchemy_examples(document):
        return examples
    if isinstance(data := document.get("data"), list):
        if isinstance(columns := document.get("columns"), list):
            return (dict(zip(columns, row, strict=False)) if isinstance(row, list) else row for row in data)
        if "schema" in document:
            return data
    if not document or not all(isinstance(value, dict) for value in document.values()):
        return [document]
    if not any(column_name(key) in wanted for key in document):
        return document.values()
    indices = dict.fromkeys(index for column in document.values() for index in column)
    return ({name: column.get(index) for name, column in document.items()} for index in indices)
