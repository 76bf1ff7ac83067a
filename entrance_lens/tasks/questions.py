"""A question as a model is given it: text, or a conversation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from entrance_lens.errors import InputError


class Message(NamedTuple):
    role: str
    content: str


Question = str | tuple[Message, ...]
"""A whole prompt as the model reads it, or a conversation. A last message by the assistant is a prefill."""


def read_question(value: Any) -> Question | None:
    """From a file: text, or a list of messages that each have a role and a content."""
    if value is None or isinstance(value, str):
        return value if value and value.strip() else None
    turns: Any = value if isinstance(value, list | tuple) else [None]
    if not all(
        isinstance(turn, Mapping) and all(isinstance(turn.get(k), str) for k in Message._fields) for turn in turns
    ):
        raise InputError("a prompt is text, or a list of messages that each have a `role` and a `content`.")
    return tuple(Message(turn["role"], turn["content"]) for turn in turns) or None
