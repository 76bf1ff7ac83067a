"""Formats: how a problem is put to a model and how a solution is written. The built-in ones are TOML files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from entrance_lens.errors import InputError
from entrance_lens.settings import Settings, extended, find_toml, read_toml
from entrance_lens.tasks.files.columns import conversation_or
from entrance_lens.tasks.text.answers import CLOSING_TAG, END_TOKENS, AnswerRule, through_first_answer

BUILT_IN = Path(__file__).parent / "formats"
MAX_NUMBERS = 6
"""In a Countdown problem."""
FIRST_LIMIT, MAX_NEW_TOKENS = 256, 65_536
MIN_TEMPERATURE = 1e-30
"""Dividing logits by less would overflow float32. Sampling is greedy long before it."""
_CONFIDENCE = re.compile(r"[^-0-9.]{0,40}([0-9]{1,3}(?:\.[0-9]{1,6})?|\.[0-9]{1,6})(\s*%)?")


class Message(NamedTuple):
    role: str
    content: str


Question = str | tuple[Message, ...]
"""A whole prompt as the model reads it, or a conversation. A last message by the assistant is a prefill."""


def read_question(value: Any) -> Question | None:
    """From a file: text, or a list of messages that each have a role and a content."""
    value = conversation_or(value)
    if value is None or isinstance(value, str):
        return value if value and value.strip() else None
    turns: Any = value if isinstance(value, list | tuple) else [None]
    if not all(
        isinstance(turn, Mapping) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str | list)
        for turn in turns
    ):
        raise InputError("a prompt is text, or a list of messages that each have a `role` and a `content`.")
    return tuple(Message(turn["role"], text_of(turn["content"])) for turn in turns) or None


def text_of(content: Any) -> str:
    """A message's content, which may come in parts. Those with no text, such as images, are passed over."""
    if not isinstance(content, list):
        return "" if content is None else str(content)
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in content)
    return "".join(text for text in texts if isinstance(text, str))


def users_words(question: Question) -> str:
    """A text as it is, or the user's messages in a conversation."""
    return question if isinstance(question, str) else "\n".join(t.content for t in question if t.role == "user")


class Turn(Settings):
    role: Literal["system", "user", "assistant"]
    content: str


class Sampling(Settings):
    """How completions are drawn. A checkpoint's own generation config is never read for these.

    Args:
        temperature: Divides the logits.
        top_p: Only the fewest likeliest tokens whose probability reaches this can be drawn.
        max_new_tokens: The length limit.
    """

    temperature: float = Field(default=1.0, ge=MIN_TEMPERATURE)
    top_p: float = Field(default=1.0, gt=0, le=1)
    max_new_tokens: int = Field(default=FIRST_LIMIT, ge=1, le=MAX_NEW_TOKENS)
    top_k: int | None = Field(default=None, ge=1)
    """Only so many of the likeliest tokens can be drawn. Top-p is then taken among them."""

    @property
    def cuts(self) -> bool:
        """Whether some tokens cannot be drawn."""
        return self.top_p < 1 or self.top_k is not None


class ProblemSpace(Settings):
    """What the generator draws from. Ranges include both ends."""

    sizes: tuple[Annotated[int, Field(ge=2, le=MAX_NUMBERS)], ...] = Field(default=(3, 4), min_length=1)
    numbers: tuple[int, int] = (1, 99)
    targets: tuple[int, int] = (10, 100)
    ascending: bool = False

    @model_validator(mode="after")
    def _ranges_are_ordered(self) -> Self:
        if not (0 <= self.numbers[0] <= self.numbers[1] and self.targets[0] <= self.targets[1]):
            raise ValueError("A range is [low, high], and numbers cannot be negative")
        return self


class StudySize(Settings):
    """What a study takes where it does not say."""

    problems: int | None = Field(default=None, ge=1)
    samples: int | None = Field(default=None, ge=1)
    min_solutions: int = Field(default=1, ge=1, le=100)
    """Generated problems have so many solutions, or as many as still leaves enough problems."""


class Format(Settings):
    name: str
    style: Literal["steps", "expression", "listed", "free"]
    """Steps of `a op b = c`, one expression, one of the task's own texts, or free reasoning that ends in an answer."""
    prompt: str = ""
    """With the task's slots to be filled in: `{numbers}` and `{target}`, or `{problem}`."""
    messages: tuple[Turn, ...] = ()
    """Chat messages. They come before the prompt, or stand in for it if they hold the slots."""
    number_separator: str = ", "
    chat: bool = False
    """Send the prompt as a user message, if the RL checkpoint has a chat template."""
    prefill: str = ""
    """The start of the model's turn, given in every sample."""
    plain_prompt: str = "{prompt}"
    """What wraps the prompt where no chat template does."""
    plain_stop: str | None = Field(default=None, min_length=1)
    """One more stop text, where no chat template is used."""
    lead_in: str = ""
    """Free reasoning only: the retry cue of the staircase, after which a solution's start is forced."""
    expressions: bool = False
    """Free reasoning only: an attempt may be one whole expression, and its opening then counts as a family."""
    answer: Literal["expression", "steps"] = "expression"
    """Free reasoning only: whether the verifier reads a final expression, or the whole text as steps."""
    step_separator: str = Field(default=" ;", pattern=r"^\s*[^\s\w+*/=()-]+$")
    stop: str | tuple[Annotated[str, Field(min_length=1)], ...] = ""
    """Text that ends a completion, or a list of such texts. End-of-sequence tokens always do."""
    answer_rule: AnswerRule | None = None
    """Free reasoning only: whether the `first` or the `last` answer counts. By default, the last before the stop."""
    confidence: bool = False
    """Whether the stop text is followed by the chance that the answer is right, from 0 to 1 or as a percentage."""
    critique: str = ""
    """For training: what follows a failed attempt to ask for another. `{reason}` is the verifier's, and the
    prompt's slots may stand in it too."""
    whole_intermediates: tuple[int, int] | None = None
    """If set, the format can write only solutions whose intermediates are whole and in this range."""
    diversity_prompts: tuple[str, ...] = ()
    """Instructions that ask for varied solutions. Each is tried in front of the prompt."""
    problems: ProblemSpace = ProblemSpace()
    sampling: Sampling = Sampling()
    size: StudySize = StudySize()
    first_limit: int | None = Field(default=None, ge=1, le=MAX_NEW_TOKENS, exclude=True)
    """The length limit where `sampling` gives none. A study starts from it, and goes on with cut-off samples."""

    @model_validator(mode="before")
    @classmethod
    def _one_limit(cls, values: Any) -> Any:
        """Once loaded, a format has a `first_limit` only if its limit is no budget. `sampling` has it either way."""
        if not isinstance(values, Mapping):
            return values
        sampling = values.get("sampling", {})
        if not isinstance(sampling, Mapping) or "max_new_tokens" in sampling:
            return {**values, "first_limit": None}
        first = values.get("first_limit", FIRST_LIMIT)
        return {**values, "first_limit": first, "sampling": {**sampling, "max_new_tokens": first}}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.lead_in and self.finite:
            raise ValueError("Only the style 'free' takes a lead_in; the others take a prefill")
        if self.confidence and len(self.stops) != 1:
            raise ValueError("A confidence follows the stop text, so give one `stop`")
        if self.answer_rule and not self.marks_answers:
            raise ValueError("Only free reasoning that ends in an answer can have several to choose from")
        if self.style == "steps" and (self.whole_intermediates or (-1,))[0] < 0:
            raise ValueError("The style 'steps' needs whole_intermediates, starting at 0 or above")
        return self

    def require_slots(self, *slots: str) -> None:
        text = "".join(turn.content for turn in self._turns(slots))
        if not all(f"{{{slot}}}" in text for slot in slots):
            needed = " and ".join(f"{{{slot}}}" for slot in slots)
            raise InputError(f"The prompt of the format '{self.name}' needs {needed}. Add that, or change --task.")

    def fill(self, slots: Mapping[str, str]) -> tuple[Message, ...]:
        """The conversation for one problem, without the prefill. Other braces stay as they are."""
        return tuple(Message(turn.role, _filled(turn.content, slots)) for turn in self._turns(tuple(slots)))

    def _turns(self, slots: tuple[str, ...]) -> tuple[Turn, ...]:
        if any(f"{{{slot}}}" in turn.content for slot in slots for turn in self.messages):
            return self.messages
        return (*self.messages, Turn(role="user", content=self.prompt))

    @property
    def stops(self) -> tuple[str, ...]:
        """The first is the one with which a finished solution is written."""
        return tuple(filter(None, [self.stop])) if isinstance(self.stop, str) else self.stop

    def until_stop(self, completion: str) -> str:
        """All of a completion that counts: nothing after a stop text, an end token, or a first answer that is final."""
        ends = (completion.find(end) for end in (*self.stops, *END_TOKENS))
        text = completion[: min((end for end in ends if end >= 0), default=None)]
        return through_first_answer(text) if self.answer_rule == "first" else text

    def has_ended(self, completion: str) -> bool:
        """Whether a completion that ran on to the length limit had stopped, by this format's rules, before it."""
        return len(self.until_stop(completion)) < len(completion)

    def without_template(self) -> Self:
        """This format as a checkpoint with no chat template gets it."""
        adds_one = self.plain_stop and self.plain_stop not in self.stops
        return self.model_copy(update={"stop": (*self.stops, self.plain_stop)}) if adds_one else self

    @property
    def marks_answers(self) -> bool:
        return not (self.finite or self.verifies_steps or self.confidence)

    @property
    def counted_answer(self) -> AnswerRule:
        return self.answer_rule or ("first" if CLOSING_TAG in self.stops else "last")

    def counting(self, rule: AnswerRule | None) -> Self:
        """This format with that answer as the one that counts. To reach a last one, a closing tag must not stop."""
        if rule is None or rule == self.counted_answer:
            return self
        if not self.marks_answers:
            raise InputError(f"A completion in the format '{self.name}' has only one answer. Drop --answer.")
        stops = tuple(stop for stop in self.stops if stop != CLOSING_TAG)
        return self.model_copy(update={"stop": stops, "answer_rule": rule})

    def stated_confidence(self, completion: str) -> float | None:
        if not (found := _CONFIDENCE.match(completion.partition(self.stops[0])[2] if self.stops else "")):
            return None
        value = float(found[1]) / (100 if found[2] else 1)
        return value if value <= 1 else None

    def critique_of(self, reason: str, slots: Mapping[str, str]) -> str:
        return _filled(self.critique, {**slots, "reason": reason.replace("_", " ")})

    @property
    def opening(self) -> Literal["trace", "answer"]:
        """Which opening defines the families: the one that the model writes first, and that can be forced."""
        return "answer" if self.style == "expression" else "trace"

    @property
    def step_ends(self) -> tuple[str, ...]:
        """A token with one of these texts in it ends a step. In a listed solution, every word does."""
        of_the_style = {"expression": ("+", "-", "*", "/"), "listed": (" ",)}.get(self.style, ())
        return "\n", self.step_separator.strip(), *of_the_style

    @property
    def verifies_steps(self) -> bool:
        return "steps" in (self.style, self.answer)

    @property
    def finite(self) -> bool:
        """Whether the correct completions can be listed, so that their probability is an exact sum."""
        return self.style != "free"

    @property
    def sets_a_budget(self) -> bool:
        """Whether a study keeps to its length limit. A finite format's solutions have known lengths."""
        return self.finite or self.first_limit is None


def _filled(text: str, slots: Mapping[str, str]) -> str:
    return re.sub(r"\{(\w+)\}", lambda slot: slots.get(slot[1], slot[0]), text)


def load_format(name: str) -> Format:
    """A built-in format, such as `load_format("think")`, or a TOML file. A file may start from another: `extends`.

    Args:
        name: A built-in name, or a path.
    """
    path = find_toml(name, BUILT_IN, "format")
    return Format.parse({"name": path.stem} | extended(read_toml(path), path.parent, _parent), path)


def _parent(name: str, folder: Path) -> Path:
    return find_toml(str(folder / name) if name.endswith(".toml") else name, BUILT_IN, "format")
