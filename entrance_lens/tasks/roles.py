"""Position roles. A position is named by the slot that it predicts, read from the text before it alone."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Protocol, runtime_checkable

from entrance_lens.tasks.countdown.expression import apply
from entrance_lens.tasks.countdown.parser import MAX_DIGITS


class Role(StrEnum):
    """What the next token will be. Every position has exactly one role."""

    PROMPT = "prompt"
    PREAMBLE = "preamble"
    FIRST_OPERAND = "first_operand"
    BOUNDARY = "boundary"
    """Another digit of the first operand or the first operator: after `4` when 4 and 45 are both given."""
    FIRST_OPERATOR = "first_operator"
    SECOND_OPENING = "second_opening"
    """The operand and operator that open the second calculation: the entrance's matched control."""
    RETRY = "retry"
    """The operand and operator that open a later attempt in free reasoning, where the first is the matched control."""
    LATER_CHOICE = "later_choice"
    COMPUTED = "computed"
    OTHER = "other"
    FIRST_TOKEN = "first_token"
    """Of a completion in math, or other free text with no given numbers."""
    FIRST_ATTEMPT = "first_attempt"
    """In free text, the rest of the attempt that the entrance opens."""
    RETRY_OR_STOP = "retry_or_stop"
    """Between attempts, where the model judges one and goes on or answers. In math, second thoughts."""
    LATER_ATTEMPT = "later_attempt"
    """The rest of a retry."""
    ANSWER = "answer"


ROLES = tuple(Role)
ENTRANCE = (Role.FIRST_OPERAND, Role.BOUNDARY, Role.FIRST_OPERATOR)
LATER_CHOICES = (Role.SECOND_OPENING, Role.LATER_CHOICE)
EARLY_ROLES = frozenset({Role.PROMPT, Role.FIRST_TOKEN, Role.PREAMBLE, *ENTRANCE})

_VALUE = rf"[0-9]{{1,{MAX_DIGITS}}}|\([-0-9/]*\)?"
_PARTIAL_STEP = re.compile(rf"\s*(?:({_VALUE})\s*(?:([-+*/])\s*(?:({_VALUE})\s*(?:(=)\s*(?:({_VALUE})\s*)?)?)?)?)?")


@runtime_checkable
class Reading(Protocol):
    """The start of a completion, as far as its roles depend on it."""

    @property
    def role(self) -> Role:
        """Of the position that follows."""

    @property
    def is_past_entrance(self) -> bool:
        """Whether none of `EARLY_ROLES` can come again, so that edits at them may stop."""

    def after(self, piece: str) -> "Reading":
        """With one more token's text."""


@dataclass(frozen=True, eq=False)
class WholeText:
    """A `Reading` by a function of all the text so far, which suits short completions."""

    role_after: Callable[[str], Role]
    text: str = ""

    @cached_property
    def role(self) -> Role:
        return self.role_after(self.text)

    @property
    def is_past_entrance(self) -> bool:
        return self.role not in EARLY_ROLES

    def after(self, piece: str) -> "WholeText":
        return WholeText(self.role_after, self.text + piece)


def opening_role(text: str, operands: Sequence[str]) -> Role:
    """The role after `text`, the start of an opening whose number is one of these operands."""
    number = re.search(r"[0-9.][0-9.,]*", text)
    return _entrance_role(text, number and number[0], operands)


def step_role(text: str, numbers: Sequence[int], separator: str) -> Role:
    """The role after `text` in a trace of `a op b = c` steps."""
    *done, current = text.split(separator)
    match = _PARTIAL_STEP.fullmatch(current)
    if not match or len(done) >= len(numbers) - 1:
        return Role.OTHER
    left, operator, right, equals, result = match.groups()
    if not operator:
        if not done:
            return _entrance_role(text, left, numbers)
        return Role.SECOND_OPENING if len(done) == 1 else Role.LATER_CHOICE
    if not equals:
        available = [*numbers, *(step.rpartition("=")[2].strip() for step in done)]
        return Role.LATER_CHOICE if not right or _may_grow(text, right, available) else Role.OTHER
    if not result:
        return Role.COMPUTED
    whole = left.isdigit() and right.isdigit() and (int(right) or operator != "/")
    expected = [apply(int(left), operator, int(right))] if whole else []
    return Role.COMPUTED if _may_grow(text, result, expected) else Role.OTHER


def expression_role(text: str, numbers: Sequence[int]) -> Role:
    """The role after `text` in one written expression. Opening brackets belong to the operand they precede."""
    if re.search(r"[^-+*/()0-9 ]", text):
        return Role.OTHER
    written = re.findall(r"[0-9]+", text)
    operators = len(re.findall(r"[-+*/]", text))
    if not operators:
        return _entrance_role(text, written[-1] if written else None, numbers)
    if len(written) >= len(numbers) and not _may_grow(text, written[-1], numbers):
        return Role.OTHER
    return Role.SECOND_OPENING if operators == 1 else Role.LATER_CHOICE


def _entrance_role(text: str, operand: str | None, numbers: Sequence[object]) -> Role:
    if not operand:
        return Role.FIRST_OPERAND
    if not _may_grow(text, operand, numbers):
        return Role.FIRST_OPERATOR
    return Role.BOUNDARY if operand in map(str, numbers) else Role.FIRST_OPERAND


def _may_grow(text: str, written: str, candidates: Sequence[object]) -> bool:
    """Whether the text stops inside a number that more digits would turn into one of the candidates."""
    if written.startswith("("):
        return not written.endswith(")")
    return text.endswith(written) and any(c != written and c.startswith(written) for c in map(str, candidates))
