"""The openings in free text: the first calculation's, which is the entrance, and each retry's.

A calculation is a number, an operator and another number on one line, in that written order. So list numbers and
bullet dashes are none, and neither is prose such as "add 3 and 4". Whether a number starts a calculation is known
only from what follows it, so openings are found in a finished text.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import dropwhile

GAP = r"(?:[ \t\u00a0\u202f]|\\[,;! ]){0,12}+"
NUMBER = r"(?:[0-9]{1,3}(?:(?:,|\{,\}|\\,)[0-9]{3}){1,9}(?![0-9])|[0-9]{1,30}+(?![0-9]))(?:\.[0-9]++)?|\.[0-9]++"
_SPELLINGS = {
    "+": r"\+|plus\b",
    "-": r"[-−–]|minus\b",
    "*": r"\\?\*(?!\*)|[×·⋅]|\\times|\\cdot(?!s)|[xX](?![A-Za-z])|times\b|multiplied by\b",
    "/": r"/(?!/)|÷|\\div|divided by\b|\}\{",
}
_OPERATOR = "|".join(_SPELLINGS.values())
BEFORE = rf"(?:(?:[(\[{{$€£`]|\\\$|\\left\(|\\[dt]?frac\{{|\*\*(?=[0-9])|[-−](?=[0-9(])){GAP}){{0,8}}"
AFTER = rf"(?:{GAP}(?:[)\]%`]|\\%|\\right\)|\}}(?!\{{)|\*\*(?![0-9(])|\$(?![0-9.]))){{0,8}}"
_WORD = r"(?!(?:plus|minus|times|divided|multiplied|[xX]|is|and|or|to|so)\b)[A-Za-z][A-Za-z'’]{0,20}+"
UNIT = rf"(?:{GAP}\\text\{{[^{{}}\n]{{0,30}}\}}|(?:[ /]{_WORD}|[a-w]{{2,4}}\b){{1,4}}?(?=[^\n.=]{{0,120}}=))"
LINK = rf"{AFTER}(?P<unit>{UNIT}{AFTER})??{GAP}(?P<operator>{_OPERATOR})"
NUMBERING = re.compile(r"\b(?:step|attempt|option|case|approach|method|day|week) #?$", re.IGNORECASE)
SECOND_THOUGHT = re.compile(r"\b(?:wait|alternatively|instead|try again|another (?:way|approach)|mistake)\b", re.I)
END_OF_REASONING = re.compile(r"</think>|<answer>")
_STEP = re.compile(rf"{LINK}{GAP}{BEFORE}(?P<number>{NUMBER})")
_EQUALS = re.compile(rf"{AFTER}{UNIT}??{GAP}[=≈]{GAP}(?:<<[^<>\n]{{0,200}}>>)?{BEFORE}(?P<number>{NUMBER})")
_OPERAND = re.compile(rf"(?<![\w^.])(?<![\^_]\{{)(?<![0-9]:)(?:{NUMBER})")
_FRACTION = re.compile(r"frac\{[^{}\n]*\Z")
_AS_QUANTITY = re.compile(r"(?:th|rd|nd)|[}$)\\]{0,4} ?(?!is\b|gives|equals|which|would|makes|=)[A-Za-z]")
_VARIABLE = re.compile(r"[xyznA-Z]\b(?! ?[0-9$(])")
NEW_ATTEMPT = re.compile(r"\b(?:try|trying|again|another|instead|different|(?:how|what) about|alternativ)", re.I)
SUMMARY = re.compile(r"\b(?:so|therefore|thus|answer|solution|final|check|verify|equation|expression)\b", re.I)
STAND_IN = {("1", " +"): "1+"}
"""A candidate for a problem whose samples have no opening. It counts for nothing."""


@lru_cache
def sign_of(operator: str) -> str:
    return next(sign for sign, spelled in _SPELLINGS.items() if re.fullmatch(spelled, operator))


def plain_number(number: str) -> str:
    """
    >>> plain_number("1,200.50"), plain_number(".5"), plain_number("20.00")
    ('1200.5', '0.5', '20')
    """
    if number.isdigit():
        return number
    whole, _, fraction = re.sub(r"[^0-9.]", "", number).partition(".")
    return f"{whole or 0}.{fraction.rstrip('0')}".rstrip(".")


@dataclass(frozen=True)
class Opening:
    """A calculation's first number and operator. Places are offsets into the text."""

    start: int
    operand_end: int
    end: int
    label: str
    """Such as `30+`."""
    calculation: str
    """With the next number, such as `30+20`."""


@dataclass(frozen=True)
class Chain:
    """One written expression, with all that it is said to equal."""

    opening: Opening
    operands: list[str]
    result: str | None
    expression_end: int
    end: int

    def leaves(self, available: Counter[str]) -> Counter[str]:
        """The numbers that are left once it has used its operands and added its result."""
        return available - Counter(self.operands) + Counter([self.result] if self.result else [])


def find_openings(text: str, question: str = "", given: Sequence[int] = (), *, retries: bool = True) -> list[Opening]:
    """The entrance, then with `retries` each retry's opening. An expression copied from the question is passed over.

    With `given` numbers, a retry is a calculation that starts again from them. Without, it is the first one after a
    second thought, such as "wait".

    >>> [o.label for o in find_openings("1. Try 30 + 7 = 37, 37 + 20 = 57\\n- 20 - 7 = 13", given=[30, 20, 7])]
    ['30+', '20-']
    """
    found: list[Opening] = []
    fresh = Counter(map(str, given))
    available = Counter[str]()
    previous = 0
    for chain in dropwhile(partial(is_copied, text, question, given), chains(text)):
        if not retries:
            return [chain.opening]
        used = Counter(chain.operands)
        between = text[previous : chain.opening.start]
        if found and END_OF_REASONING.search(between):
            break
        if not found or starts_again(between, used, available, fresh):
            found.append(chain.opening)
            available = fresh
        available = chain.leaves(available)
        previous = chain.end
    return found


def is_copied(text: str, question: str, given: Sequence[int], chain: Chain) -> bool:
    """An expression from the question still counts if it is of the given numbers or, with none, is worked out."""
    written = _bare(text[chain.opening.start : chain.expression_end])
    asked = _bare(question)
    if written not in asked:
        return False
    worked = Counter(chain.operands) <= Counter(map(str, given)) if given else chain.end > chain.expression_end
    return not worked and bool(re.search(rf"(?<![0-9]){re.escape(written)}(?![0-9])", asked))


def summarise(openings: Sequence[Opening]) -> tuple[str | None, str | None, int]:
    """The entrance, the first calculation, and the number of retries."""
    return (openings[0].label, openings[0].calculation, len(openings) - 1) if openings else (None, None, 0)


def starts_again(between: str, used: Counter[str], available: Counter[str], fresh: Counter[str]) -> bool:
    """Whether a calculation is a retry. `between` is the text since the last, and `fresh` has the given numbers."""
    if not fresh:
        return bool(SECOND_THOUGHT.search(between))
    if not used <= fresh:
        return False
    goes_on = all(count <= available[number] for number, count in used.items())
    return bool(NEW_ATTEMPT.search(between)) or not (goes_on or SUMMARY.search(between))


def chains(text: str) -> Iterator[Chain]:
    place = 0
    while first := _OPERAND.search(text, place):
        place = first.end()
        before = text[max(0, first.start() - 40) : first.start()]
        step = _STEP.match(text, place)
        if not step or NUMBERING.search(before) or (step["operator"] == "}{" and not _FRACTION.search(before)):
            continue
        steps = _steps(text, place)
        place = expression_end = steps[-1].end()
        tight = steps[0].start("operator") == first.end() and steps[0].end("operator") == steps[0].start("number")
        operator = sign_of(steps[0]["operator"])
        if tight and len(steps) == 1 and operator in "-/" and _AS_QUANTITY.match(text, place):
            continue  # A range or a fraction: "3-5 days", "3/4 of them".
        if _VARIABLE.match(text, steps[0].end()):
            continue
        result = None
        while equals := _EQUALS.match(text, place):
            more = _steps(text, equals.end())
            place, result = (more[-1].end(), None) if more else (equals.end(), plain_number(equals["number"]))
        operands = [plain_number(first[0]), *(plain_number(step["number"]) for step in steps)]
        label = operands[0] + operator
        opening = Opening(first.start(), first.end(), steps[0].end("operator"), label, label + operands[1])
        yield Chain(opening, operands, result, expression_end, place)


def _steps(text: str, place: int) -> list[re.Match[str]]:
    """Each further operator and number of an expression."""
    steps = []
    while step := _STEP.match(text, place):
        steps.append(step)
        place = step.end()
    return steps


@lru_cache(maxsize=64)
def _bare(text: str) -> str:
    return "".join(text.split()).replace("(", "").replace(")", "")
