r"""The math task: a question, one gold answer, and the openings of a solution.

The openings of a math solution: its first calculation, and the first after each second thought.

A calculation is an operator between two plain numbers. A fraction of two numbers, such as `\frac{1}{2}`, is itself a
plain number, and is a division only where it is worked out. A coefficient, power, root, factorial or repeating decimal
is not plain, so algebra such as `5 + 3k` is no calculation. Nor is one that restates the problem and is not worked out.
"""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.tasks.math import grading
from entrance_lens.tasks.task import Traits
from entrance_lens.tasks.text import openings
from entrance_lens.tasks.text.openings import GAP, NUMBER, Opening, plain_number
from entrance_lens.tasks.text.text_task import QUESTION_COLUMNS, TextProblem, TextTask

_LABELLED = rf"(?:{GAP}\\(?:text|mathrm)\{{[^{{}}\n]{{0,30}}\}}|\^\{{?\\circ\}}?)?+"
_FRACTION = rf"\\[dt]?frac\{{-?(?P<top>{NUMBER}){_LABELLED}\}}\{{(?P<bottom>{NUMBER}){_LABELLED}\}}"
_ATOM = rf"(?:{_FRACTION}|(?P<number>(?>{NUMBER}))){_LABELLED}"
_UNITS = r"(?:[ckm]m|k?g|ft|oz|lbs?|[ap]m|ml|hrs?|in|min|mph)\b"
_LETTER = r"(?![xX] ?[0-9$(])[b-zB-HJ-Z](?![A-Za-z'’])"
_TIED_TO_MORE = (
    r"[\^_!]|\.?\\(?:overline|bar|dot|[lc]?dots)|\.\.\.| ?\\(?:sqrt|pi|sin|cos|tan|log|ln|[dt]?frac)"
    rf"|(?!{_UNITS}|[xX] ?[0-9$(])[A-Za-z]{{1,3}}\b| {_LETTER}"
)
_PLAIN = rf"{_ATOM}(?!{_TIED_TO_MORE})"
_APART = r"(?=\\)|(?<=\\cdot)|(?<=\\times)|(?<=\\div)|(?<![\w^.])(?<![0-9]:)"
_FIRST = re.compile(rf"(?=[0-9.\\])(?:{_APART}){_ATOM}")
_TIED = re.compile(_TIED_TO_MORE)
_OPENERS = rf"(?:(?:[(\[$€£`]|\\\$|\\left[(\[]|\*\*(?=[0-9])|[-−]){GAP}){{0,8}}"
_IMPLIED_PRODUCT = r"(?P<bracket> ?(?:\\left)?\()"
_SECOND = re.compile(rf"(?:{openings.LINK}(?<!\}}\{{)|{_IMPLIED_PRODUCT}){GAP}{_OPENERS}{_PLAIN}")
_PART_OF_A_TERM = re.compile(r"(?:[\^_]\{[^{}]*|\\(?:sin|cos|tan|log|ln) ?|[0-9] ?)\Z")
"""What stands before an exponent, a function's argument, or the fraction of a mixed number."""
_AFTER_AN_OPERATOR = re.compile(r"(?:[-+*/×÷]|\\(?:times|cdot|div)) ?\Z")
_RAISED_BRACKET = re.compile(r"(?:\\right)?\)[\^!]")
_OWN_BRACKET = re.compile(r"(?<![A-Za-z])(?:\\left)?\([-−]?\Z")
_WORD_FOLLOWS = re.compile(r" ?[A-Za-z]")
_TIMES_MORE = re.compile(rf"\(| ?(?:\\times|\\cdot) ?{_LETTER}")
_ARITHMETIC = r"(?:[-−+*/×÷·()\[\]{}0-9.,$ \t]|\\(?:times|cdot|div|[dt]?frac|left|right|[$,! ]))"
_IS = rf"{GAP}(?:[=≈]|\\approx){GAP}(?:<<[^<>\n]{{0,200}}>>|\\boxed\{{|\\?\$|-){{0,3}}{_PLAIN}"
_EQUALS_A_NUMBER = re.compile(_IS)
_WORKED_OUT = re.compile(rf"{_ARITHMETIC}{{0,200}}+{_IS}(?!{GAP}(?:[-+*/×÷]|\\(?:times|cdot|div)))")
_GOES_ON = re.compile(rf"{openings.AFTER}{GAP}(?:[-+*/×÷=≈]|x ?[0-9$]|\\(?:times|cdot|div|approx))|[^\n.,]{{0,60}}=")
_NUMBER = re.compile(r"-?(\d+|\d{1,3}(\s\d{3})+)(\.\d+)?([eE][-+]?\d{1,2})?")


def find_math_openings(text: str, question: str) -> list[Opening]:
    r"""The entrance, then each retry's opening.

    >>> [o.calculation for o in find_math_openings(r"\frac{1}{2}bh, so \frac{1}{2} \cdot 6 \cdot 4. Wait: 6 + 4", "")]
    ['1/2*6', '6+4']
    """
    found: list[Opening] = []
    asked = _calculations_of(question)
    place = 0
    end = len(text)
    while opening := next(_calculations(text, place, end, asked), None):
        if not found and (reasoning_ends := openings.END_OF_REASONING.search(text, opening.end)):
            end = reasoning_ends.start()
        found.append(opening)
        asked = frozenset()
        if not (second_thought := openings.SECOND_THOUGHT.search(text, opening.end, end)):
            break
        place = second_thought.end()
    return found


@lru_cache(maxsize=1024)
def _calculations_of(question: str) -> frozenset[str]:
    return frozenset(opening.calculation for opening in _calculations(question, 0, len(question), frozenset()))


def _calculations(text: str, start: int, end: int, asked: frozenset[str]) -> Iterator[Opening]:
    for first in _FIRST.finditer(text, start, end):
        opening = _operation(text, first) or _worked_fraction(text, first)
        if opening and (opening.calculation not in asked or _WORKED_OUT.match(text, first.end())):
            yield opening


def _operation(text: str, first: re.Match[str]) -> Opening | None:
    """The calculation that starts with this number, if an operator and a plain number follow it."""
    second = _SECOND.match(text, first.end())
    if not second or (_TIED.match(text, first.end()) and not second["unit"]):
        return None  # Nothing follows, or the number is tied to more, as in 3^2 + 4.
    before = text[max(0, first.start() - 12) : first.start()]
    link = "operator" if second["operator"] else "bracket"
    closes = text[first.end() : second.start(link)].replace(r"\right", "").strip()[:1]
    if openings.NUMBERING.search(before) or _PART_OF_A_TERM.search(before):
        return None  # It numbers a step, or is part of a longer term, such as an exponent.
    if closes in ("}", "]") or (closes == ")" and not _OWN_BRACKET.search(before)):
        return None  # The number is only the end of a root, or of a longer term.
    if "(" in second[0] and _RAISED_BRACKET.match(text, second.end()):
        return None  # The second number is in a bracket that is raised to a power.
    operator = openings.sign_of(second["operator"]) if second["operator"] else "*"
    if operator in "+-" and _TIMES_MORE.match(text, second.end()) and not _SECOND.match(text, second.end()):
        return None  # The second number multiplies something that is no number.
    if _is_prose(text, first, second):
        return None
    start, operand_end = (first.start("top"), first.end("bottom")) if first["top"] else first.span("number")
    label = _value(first) + operator
    return Opening(start, operand_end, second.end(link), label, label + _value(second))


def _is_prose(text: str, first: re.Match[str], second: re.Match[str]) -> bool:
    """A range, a fraction or a remark, with no arithmetic after it: "3-5 days", "3/4", "12 (3 each)"."""
    between = text[first.end() : second.start("number")] if second["number"] else ""
    is_range = between == "-" and bool(_WORD_FOLLOWS.match(text, second.end()))
    return (is_range or between == "/" or second["bracket"] == " (") and not _GOES_ON.match(text, second.end())


def _worked_fraction(text: str, first: re.Match[str]) -> Opening | None:
    result = _EQUALS_A_NUMBER.match(text, first.end()) if first["top"] else None
    before = text[max(0, first.start() - 12) : first.start()]
    if not result or _value(result) == _value(first) or _AFTER_AN_OPERATOR.search(before):
        return None
    label = f"{plain_number(first['top'])}/"
    return Opening(*first.span("top"), first.start("bottom"), label, _value(first))


def _value(atom: re.Match[str]) -> str:
    return "/".join(plain_number(atom[part]) for part in ("top", "bottom", "number") if atom[part])


def gold_text(value: Any) -> str:
    """A file's gold answer, which may be a list, or a worked solution that ends in GSM8K's `####` line."""
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text.rpartition("####")[2].strip()


class Math(TextTask):
    columns: Mapping[str, tuple[str, ...]] = {
        "problem": QUESTION_COLUMNS,
        "answer": (
            *("answer", "expected_answer", "final_answer", "reward_model.ground_truth", "ground_truth"),
            *("gold", "gt", "gts", "solution", "target"),
        ),
    }
    traits = Traits("math", reads_answers=True)

    def gold(self, problem: TextProblem) -> str:
        return f" \\boxed{{{problem.answer}}}"

    def _answer(self, fields: Mapping[str, Any]) -> str:
        answer = gold_text(fields["answer"])
        if answer.lower() in ("", "nan", "<na>", "null"):
            raise InputError(f"the answer is empty{answer and f' ({answer})'}. Fill it in, or remove the row.")
        if _NUMBER.fullmatch(answer):  # As LaTeX, a space would multiply and an `e` would be Euler's number.
            return f"{Decimal(''.join(answer.split())):f}"
        return answer

    def _calculations(self, text: str, question: str) -> list[Opening]:
        return find_math_openings(text, question)

    def _verify(self, problem: TextProblem, text: str) -> tuple[str | None, str | None]:
        """Why it is wrong, or None if it is right, and its answer as a vote."""
        return grading.verify(problem.answer, text, problem.question)
