"""A problem as the engine sees it: token ids, and the role of every position that can follow them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint, Model, find
from entrance_lens.models.codec import Codec
from entrance_lens.tasks.files.columns import is_conversation
from entrance_lens.tasks.format import Format, read_question
from entrance_lens.tasks.roles import ROLES, Reading, Role, WholeText
from entrance_lens.tasks.task import Problem, Task
from entrance_lens.tasks.text.text_task import TextProblem, TextTask

ROLE_INDEX = {role: index for index, role in enumerate(ROLES)}
NO_ROLES = WholeText(lambda _: Role.OTHER)
_AS_IT_IS = TextTask(Format(name="plain", style="free", prompt="{problem}", chat=True))


def role_indices(roles: Sequence[Role]) -> list[int]:
    if isinstance(roles, str) or not set(roles) <= set(ROLES):
        raise InputError(f"Roles are a list drawn from: {', '.join(ROLES)}. Got {roles!r}.")
    return [ROLE_INDEX[role] for role in roles]


def has_role(token_roles: Int[Tensor, " token"], roles: Sequence[Role]) -> Bool[Tensor, " token"]:
    return _role_table(tuple(roles), token_roles.device)[token_roles]


@cache
def _role_table(roles: tuple[Role, ...], device: torch.device) -> Tensor:
    return torch.tensor([role in roles for role in ROLES], device=device)


@dataclass(frozen=True, eq=False)
class Prompt:
    key: str
    text: str
    ids: tuple[int, ...]
    stop: str | tuple[str, ...]
    codec: Codec = field(repr=False)
    reading: Reading = field(repr=False)
    """Of the empty completion. It tells the role of each position as the completion grows."""
    ahead: str = ""
    """Text like that which follows the start of a solution, for splitting that start into tokens."""

    @cached_property
    def stops(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop])) if isinstance(self.stop, str) else self.stop

    def encode(self, texts: Sequence[str], *, ahead: str = "") -> list[tuple[int, ...]]:
        """The tokens of each text as the start of a completion, where `ahead` is expected to follow it."""
        return self.codec.continuations(self.text, texts, ahead)

    def encode_exactly(self, text: str) -> tuple[int, ...]:
        """The tokens of the user's own text after the prompt, with its spaces as they are."""
        (ids,) = self.codec.continuations(self.text, [text], exact=True)
        if not ids or not self.codec.can_write(ids):
            raise InputError(f"The tokenizer cannot write the continuation {text!r}.")
        return ids

    def encode_whole(self, texts: Sequence[str]) -> list[tuple[int, ...]]:
        """The tokens of each text as a whole completion, with what ends it."""
        if self.stop:
            return self.encode([text + self.stops[0] for text in texts])
        if not self.codec.end_ids:
            raise InputError("The tokenizer has no end-of-sequence token. Give the format a `stop` text.")
        return [(*ids, self.codec.end_ids[0]) for ids in self.encode(texts)]


def make_prompt(task: Task, problem: Problem, codec: Codec | Model, instruction: str = "") -> Prompt:
    """Render and tokenize a problem, after a line of instruction if any. Give the same prompt to both checkpoints.

    Args:
        task: From `load_task`.
        problem: One of the task's.
        codec: A checkpoint or model, for its tokenizer.
        instruction: A line to put before the question.
    """
    codec = _codec_of(codec)
    text, ids = codec.prompt(task, problem, instruction)
    format = task.format if codec.uses_chat(task.format) else task.format.without_template()
    return Prompt(problem.key, text, ids, format.stop, codec, task.reading(problem), task.traits.ahead)


Question = Prompt | str | Sequence[Mapping[str, Any]]


def as_prompt(question: Question, model: Codec | Model, *, stop: str | Sequence[str] = "") -> Prompt:
    """Plain text as it stands, or chat messages through the model's template. A completion ends at a `stop` text.

    With no task there is no entrance, so every position from the last token on has the role `other`.

    Args:
        question: Text, or a list of messages that each have `role` and `content`.
        model: A checkpoint or model, for its tokenizer.
        stop: One text or several. Without any, the end-of-sequence token ends a completion.

    Example:
        as_prompt([{"role": "user", "content": "What is 6 * 7?"}], model, stop="\\n\\n")
    """
    if isinstance(question, Prompt):
        return question
    codec = _codec_of(model)
    if not (isinstance(question, str) or is_conversation(question)) or not (given := read_question(question)):
        raise InputError("A prompt is a Prompt, some text, or a list of messages that each have `role` and `content`.")
    if not isinstance(question, str) and not codec.uses_chat(_AS_IT_IS.format):
        raise InputError("This checkpoint has no chat template, so it takes no messages. Give the prompt as text.")
    problem = TextProblem(str(question), prompt=question if isinstance(question, str) else given)
    text, ids = codec.prompt(_AS_IT_IS, problem)
    return Prompt(problem.key, text, ids, stop if isinstance(stop, str) else tuple(stop), codec, NO_ROLES)


def _codec_of(model: Codec | Model) -> Codec:
    if isinstance(model, Checkpoint):
        return model.codec
    return model if isinstance(model, Codec) else Codec.for_sources([find(model)])
