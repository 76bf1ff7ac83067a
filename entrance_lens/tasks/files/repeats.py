"""Rows that a file has twice, as after appending a resumed job's output. They would count as independent samples."""

from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.tasks.files.columns import lookup


class Repeats:
    """Two samples may well have one text, so only a server's id for a response can show that one is repeated."""

    def __init__(self) -> None:
        self._first_places: dict[tuple[str, str, str, str], str] = {}

    def refuse(self, row: Any, checkpoint: str, place: str) -> None:
        response = lookup(row, "response.body") or row
        identity, choices = lookup(response, "id"), lookup(response, "choices")
        if identity is None or not isinstance(choices, list):
            return
        for choice in choices:
            if (index := lookup(choice, "index")) is None:
                continue
            key = (checkpoint, str(identity), str(index), str(hash(repr(choice))))
            if key in self._first_places:
                raise InputError(
                    f"sample {index} of the response '{identity}' is repeated from {self._first_places[key]}. A "
                    "repeated sample would lower coverage and narrow the intervals. Remove the repeated rows."
                )
            self._first_places[key] = place
