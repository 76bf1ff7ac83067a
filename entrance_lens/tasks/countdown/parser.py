"""From a model's text to an expression tree, and whether that is a solution. The text is never evaluated as code."""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from entrance_lens.tasks.countdown.expression import (
    Expression,
    Node,
    answer_opening,
    apply,
    canonical,
    distinct,
    evaluate,
    operands,
)
from entrance_lens.tasks.format import MAX_NUMBERS
from entrance_lens.tasks.text.answers import ANSWER_PHRASE, boxed, line_end, tagged

MAX_ANSWER_CHARACTERS = 2000
MAX_DIGITS = 30
MAX_NESTING = 50
MAX_OPERANDS = 100
MARKS_READ = 20
"""An answer is looked for in so many of the last boxes, and after so many of the last `Answer:`."""
_OPERATOR_SPELLINGS = {"*": r"[×·⋅]|\\times|\\cdot|(?<=[\d)\s])[xX](?=[\d(\s])", "/": r"÷|\\div", "-": r"[−–]"}
_DECORATION = re.compile(
    r"\\(?:left|right|[bB]igg?[lr]?|boxed|text|displaystyle|[()\[\],;! ])|[$`]|<\|\w+\|>|</s>|</answer>"
)
_FRACTION = re.compile(r"\\[dt]?frac\s*\{([^{}]*)\}\s*\{([^{}]*)\}")
_CALCULATION = re.compile(r"[0-9)] *[-+*/(]|frac")
_NEXT_SENTENCE = re.compile(r"\. +(?=[A-Z])")
_ABSTENTION = re.compile(r"\W*(none|no[ _]solution|impossible)\b", re.IGNORECASE)
_NUMBER = rf"\s*([0-9]{{1,{MAX_DIGITS}}})\s*"
_STEP = re.compile(rf"{_NUMBER}([-+*/]){_NUMBER}={_NUMBER}")


class Reason(StrEnum):
    """Why a completion is not a solution."""

    NO_ANSWER = "no_answer"
    ABSTAINED = "abstained"
    TOO_LARGE = "too_large"
    SYNTAX = "syntax"
    ILLEGAL_OPERATOR = "illegal_operator"
    UNARY_SIGN = "unary_sign"
    WRONG_NUMBERS = "wrong_numbers"
    DIVISION_BY_ZERO = "division_by_zero"
    WRONG_ARITHMETIC = "wrong_arithmetic"
    WRONG_VALUE = "wrong_value"
    TRUNCATED = "truncated"
    OUT_OF_CONTEXT = "out_of_context"
    TIMEOUT = "timeout"
    GRADER_ERROR = "grader_error"
    NOT_VERIFIED = "not_verified"


UNGRADED = (Reason.TIMEOUT.value, Reason.GRADER_ERROR.value)
"""The grader failed, so it is not known whether the answer is right."""

UNKNOWN = (Reason.TRUNCATED.value, *UNGRADED)
"""Such a sample is not counted as correct, and no conclusion may rest on its being wrong."""


class Rejected(Exception):
    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


def plain_operators(text: str) -> str:
    """The text with every spelling of an operator replaced by + - * or /."""
    for operator, spellings in _OPERATOR_SPELLINGS.items():
        text = re.sub(spellings, operator, text)
    return text


def final_answer(completion: str) -> str:
    """What stands in the last tags, or else in the last box or after the last `Answer:`, or else the last line.

    A remark such as "so the answer is 43" does not displace an expression that was marked before it.
    """
    tags = [tag.text for tag in tagged(completion) if tag.text.strip()]
    text = tags[-1] if tags else completion
    marked = [(box.end, box.text) for box in boxed(text)[-MARKS_READ:]]
    for phrase in list(ANSWER_PHRASE.finditer(text))[-MARKS_READ:]:
        line = text[phrase.end() : line_end(text, phrase, MAX_ANSWER_CHARACTERS)]
        marked += [] if "\\boxed" in line and marked else [(phrase.end(), line)]
    candidates = [lines[0] for _, text_marked in sorted(marked) if (lines := _lines(text_marked))]
    whole = [line for line in candidates if _CALCULATION.search(plain_operators(line)) or _ABSTENTION.match(line)]
    if not (lines := whole or candidates or ([] if marked else _lines(text))):
        raise Rejected(Reason.NO_ANSWER)
    if _ABSTENTION.match(answer := lines[0] if tags and not marked else lines[-1]):
        raise Rejected(Reason.ABSTAINED)
    if not (marked or tags) and re.search(r"[^\W\d_]{3}", re.sub(r"\\[a-z]+", "", answer)):
        raise Rejected(Reason.NO_ANSWER)
    return _NEXT_SENTENCE.split(answer, maxsplit=1)[0]


def _lines(text: str) -> list[str]:
    return [line for line in _DECORATION.sub(" ", text).splitlines() if line.strip(" \t*")]


def parse_answer(answer: str) -> Expression:
    """The expression in an answer. Of the sides of an equation, the first with the most numbers counts.

    >>> parse_answer(r"**9 = 2 \\times 3 + 3**")
    Node(left=Node(left=2, operator='*', right=3), operator='+', right=3)
    """
    if len(answer) > MAX_ANSWER_CHARACTERS:
        raise Rejected(Reason.TOO_LARGE)
    text = plain_operators(_DECORATION.sub(" ", answer)).strip().removesuffix(".")
    text = re.sub(r"^\*\*|\*\*(?= *=|$)", "", text).removesuffix(".")
    while (plain := _FRACTION.sub(r"((\1)/(\2))", text)) != text:
        text = plain
    side = max(text.split("="), key=lambda side: len(re.findall(r"\d+", side)))
    return _Parser(side.translate(str.maketrans("[]{}", "()()"))).parse()


class _Parser:
    """Recursive descent over: sum = product {(+|-) product}; product = atom {(*|/) atom}.

    A product may leave out its sign beside a bracket, as in `5(7 - 3)`.
    """

    def __init__(self, text: str) -> None:
        if re.search(r"\*\*|//|[\^%!]|\\sqrt", text):
            raise Rejected(Reason.ILLEGAL_OPERATOR)
        numbers = re.findall(r"[0-9]+", text)
        if len(numbers) > MAX_OPERANDS or any(len(number) > MAX_DIGITS for number in numbers):
            raise Rejected(Reason.TOO_LARGE)
        self.tokens = ["", *reversed(re.findall(r"[0-9]+|\S", re.sub(r"\)(?=[0-9])", ")*", text)))]

    def parse(self) -> Expression:
        expression = self._sum(0)
        if self.tokens[-1]:
            raise Rejected(Reason.SYNTAX)
        return expression

    def _sum(self, depth: int) -> Expression:
        expression = self._product(depth)
        while self.tokens[-1] in ("+", "-"):
            expression = Node(expression, self.tokens.pop(), self._product(depth))
        return expression

    def _product(self, depth: int) -> Expression:
        expression = self._atom(depth)
        while self.tokens[-1] in ("*", "/", "("):
            operator = "*" if self.tokens[-1] == "(" else self.tokens.pop()
            expression = Node(expression, operator, self._atom(depth))
        return expression

    def _atom(self, depth: int) -> Expression:
        if depth > MAX_NESTING:
            raise Rejected(Reason.TOO_LARGE)
        token = self.tokens.pop()
        if token.isascii() and token.isdigit():
            return int(token)
        if token in ("+", "-"):
            raise Rejected(Reason.UNARY_SIGN)
        if token == "(":
            expression = self._sum(depth + 1)
            if self.tokens.pop() == ")":
                return expression
        raise Rejected(Reason.SYNTAX)


class Answer(NamedTuple):
    reason: str | None
    """Why it is no solution."""
    tree: Expression | None = None
    opening: str | None = None
    canonical: str | None = None
    """Of any expression that can be read."""
    distinct: str | None = None
    """Of a solution to a problem that is small enough to list."""


def read_answer(text: str, numbers: Sequence[int], target: int, step_separator: str | None) -> Answer:
    """One expression, or with a separator a trace of steps."""
    tree = reason = None
    try:
        tree = read_steps(text, numbers, step_separator) if step_separator else parse_answer(text)
        check(tree, numbers, target)
    except Rejected as rejection:
        reason = rejection.reason.value
    if not isinstance(tree, Node):
        return Answer(reason, tree)
    label = distinct(tree) if reason is None and len(numbers) <= MAX_NUMBERS else None
    return Answer(reason, tree, answer_opening(tree), canonical(tree), label)


def check(expression: Expression, numbers: Sequence[int], target: int) -> None:
    """Reject the expression unless it uses each number exactly once and equals the target."""
    if not isinstance(expression, Node) or sorted(operands(expression)) != sorted(numbers):
        raise Rejected(Reason.WRONG_NUMBERS)
    try:
        value = evaluate(expression)
    except ZeroDivisionError:
        raise Rejected(Reason.DIVISION_BY_ZERO) from None
    if value != target:
        raise Rejected(Reason.WRONG_VALUE)


def read_steps(trace: str, numbers: Sequence[int], separator: str) -> Expression:
    """The tree that a trace of `a op b = c` steps builds.

    Where two available numbers are equal, the newer one is taken, so each trace has one reading.
    """
    if not trace.strip():
        raise Rejected(Reason.NO_ANSWER)
    available: list[tuple[int, Expression]] = [(number, number) for number in numbers]

    def take(value: int) -> Expression:
        for index in reversed(range(len(available))):
            if available[index][0] == value:
                return available.pop(index)[1]
        raise Rejected(Reason.WRONG_NUMBERS)

    for step in plain_operators(trace).split(separator):
        if not (match := _STEP.fullmatch(step)):
            raise Rejected(Reason.SYNTAX)
        left = int(match[1])
        operator = match[2]
        right = int(match[3])
        result = int(match[4])
        node = Node(take(left), operator, take(right))
        if operator == "/" and right == 0:
            raise Rejected(Reason.DIVISION_BY_ZERO)
        if apply(left, operator, right) != result:
            raise Rejected(Reason.WRONG_ARITHMETIC)
        available.append((result, node))
    return available[-1][1]
