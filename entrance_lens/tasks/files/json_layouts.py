"""The rows inside one JSON document: a list of them, a table as pandas writes it, or an evaluator's log."""

from collections.abc import Collection, Iterable
from typing import Any

from entrance_lens.tasks.files.columns import column_name
from entrance_lens.tasks.files.evaluator_rows import evalchemy_examples
from entrance_lens.tasks.files.inspect_logs import sample_row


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
