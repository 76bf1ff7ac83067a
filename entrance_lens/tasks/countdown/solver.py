"""The exhaustive Countdown solver, and the chance that blind play finishes a start.

For each part of the numbers it finds every value that the part can make. Trees for the target are then
built from the top down: split the numbers in two, take a value of the smaller side, and look up the value
that the other side would need.

Blind play picks each operand uniformly from the numbers that are left, each operator uniformly, and in one written
expression each bracketing uniformly. It makes no arithmetic mistakes.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from entrance_lens.errors import InputError
from entrance_lens.tasks.countdown.expression import (
    OPERATORS,
    Expression,
    Node,
    Value,
    answer_opening,
    apply,
    canonical,
    distinct,
    write,
)
from entrance_lens.tasks.countdown.parser import MAX_OPERANDS
from entrance_lens.tasks.format import MAX_NUMBERS
from entrance_lens.tasks.task import TooManySolutions

MAX_TREES = 200_000
MAX_VALUE = 10**12
Numbers = tuple[int, ...]
_STEP_SYMBOL = re.compile(r"(= )?([0-9]+|\([-0-9/]+\)|[-+*/])")
_EXPRESSION_SYMBOL = re.compile(r"()([0-9]+|[-+*/])")
Choices = list[tuple[str, float]]
"""A solution's operands and operators in written order, each with the chance that blind play picks it."""


@dataclass(frozen=True)
class Solved:
    """All solutions of one problem."""

    families: tuple[str, ...]
    """First operand and operator of the final answers, such as `30+`."""
    canonical: tuple[str, ...]
    """Solutions up to the order of pure sums and pure products."""
    distinct: tuple[str, ...]
    """One way to write each algebraically different solution."""


def solve(numbers: Sequence[int], target: int, *, canonical_families: bool = False) -> Solved:
    """Solve a Countdown problem exactly.

    Args:
        numbers: Two to six, each to be used once.
        target: The number to make.
        canonical_families: Take families from the canonical strings alone, as the paper does, which misses openings
            that another written order allows.

    >>> solved = solve([30, 20, 7], 43)
    >>> solved.families, len(solved.canonical), solved.distinct
    (('20+', '20-', '30+', '30-'), 5, ('20 + 30 - 7',))
    """
    found = {tree: canonical(tree) for tree in trees(numbers, target)}
    forms = {form: tree for tree, form in found.items()}
    openings = map(canonical_opening, forms) if canonical_families else map(answer_opening, found)
    classes: dict[str, list[str]] = {}
    labels = {form: distinct(tree) for form, tree in forms.items()}
    for tree, form in found.items():
        classes.setdefault(labels[form], []).append(write(tree))
    shortest = (min(texts, key=lambda text: (len(text), text)) for texts in classes.values())
    return Solved(tuple(sorted(set(openings), key=family_order)), tuple(sorted(forms)), tuple(sorted(shortest)))


def canonical_opening(form: str) -> str:
    return re.findall(r"\d+[-+*/]", form)[0]


def family_order(family: str) -> tuple[int, int]:
    return int(family[:-1]), OPERATORS.index(family[-1])


def check_numbers(numbers: Sequence[int], target: int) -> None:
    if not 2 <= len(numbers) <= MAX_OPERANDS:
        raise InputError(f"A problem has 2 to {MAX_OPERANDS} numbers, and this one has {len(numbers)}.")
    if min(numbers) < 0:
        raise InputError(f"Countdown has no unary minus, so the number {min(numbers)} cannot be used.")
    if max(*numbers, abs(target)) > MAX_VALUE:
        raise InputError(f"Numbers and targets may be at most {MAX_VALUE:,}.")


def trees(numbers: Sequence[int], target: int) -> list[Node]:
    """Every expression tree, in every written order, that uses each number once and equals the target."""
    if not 2 <= len(numbers) <= MAX_NUMBERS:
        raise TooManySolutions(f"The solver takes 2 to {MAX_NUMBERS} numbers, and this problem has {len(numbers)}.")
    check_numbers(numbers, target)

    @cache
    def build(part: Numbers, value: Value) -> list[Expression]:
        if len(part) == 1:
            return [part[0]] if part[0] == value else []
        found: list[Expression] = []
        for left, right in _splits(part):
            for a, operator, b in _calculations(left, right, value):
                lefts = build(left, a)
                rights = build(right, b)
                if len(found) + len(lefts) * len(rights) > MAX_TREES:
                    raise TooManySolutions(
                        f"{list(numbers)} -> {target} has over {MAX_TREES:,} written solutions, "
                        "too many to list. Use fewer numbers."
                    )
                found += (Node(x, operator, y) for x in lefts for y in rights)
        return found

    return [tree for tree in build(tuple(sorted(numbers)), target) if isinstance(tree, Node)]


@lru_cache(maxsize=4096)
def _splits(part: Numbers) -> list[tuple[Numbers, Numbers]]:
    """Ordered ways to divide a sorted multiset in two."""
    splits = {
        (tuple(itertools.compress(part, side)), tuple(itertools.compress(part, (not s for s in side))))
        for side in itertools.product((False, True), repeat=len(part))
    }
    return sorted(split for split in splits if all(split))


@lru_cache(maxsize=512)
def _values(part: Numbers) -> frozenset[Value]:
    if len(part) == 1:
        return frozenset(part)
    return frozenset(
        apply(a, operator, b)
        for left, right in _splits(part)
        for operator in (OPERATORS if left <= right else "-/")
        for a in _values(left)
        for b in _values(right)
        if b or operator != "/"
    )


def _calculations(left: Numbers, right: Numbers, value: Value) -> Iterator[tuple[Value, str, Value]]:
    """Each `a operator b = value` with a made from `left` and b from `right`."""
    known_left = len(left) <= len(right)
    knowns, others = map(_values, (left, right) if known_left else (right, left))
    for known in sorted(knowns):
        for operator, inverse in zip(OPERATORS, "-+/*", strict=True):
            if operator in "*/" and not (known and value):  # A zero has no inverse: try every partner.
                candidates = sorted(others) if value == 0 else []
            elif known_left and operator in "-/":
                candidates = [apply(known, operator, value)]
            else:
                candidates = [apply(value, inverse, known)]
            for other in candidates:
                a, b = (known, other) if known_left else (other, known)
                if other in others and (b or operator != "/") and apply(a, operator, b) == value:
                    yield a, operator, b


def stairs(text: str) -> dict[str, str]:
    """Ever longer starts of a trace of steps, or of one expression.

    >>> stairs(" 2 + 3 = 5 ; 5 * 4 = 20")["calculation 1"]
    ' 2 + 3 = 5'
    """
    steps = "=" in text
    ends = [symbol.end() for symbol in (_STEP_SYMBOL if steps else _EXPRESSION_SYMBOL).finditer(text)]
    calculations = ends[3:-1:4] if steps else ends[2:-1:2]
    return {
        "first number": text[: ends[0]],
        "entrance": text[: ends[1]],
        **{f"calculation {number}": text[:end] for number, end in enumerate(calculations, 1)},
        "whole solution": text,
    }


def step_chance(prefix: str, numbers: Sequence[int], traces: Iterable[str]) -> float:
    return _finishing(_choices(_STEP_SYMBOL, prefix, numbers), (_choices(_STEP_SYMBOL, t, numbers) for t in traces))


def expression_chance(prefix: str, numbers: Sequence[int], trees: Iterable[Node]) -> float:
    """Brackets in the prefix are not held against it, except that a whole solution is taken as finished."""
    given = _choices(_EXPRESSION_SYMBOL, prefix, numbers)
    chance = _finishing(given, (_choices(_EXPRESSION_SYMBOL, write(tree), numbers) for tree in trees))
    bracketings = math.comb(2 * len(numbers) - 2, len(numbers) - 1) // len(numbers)
    return min(chance, 1.0) if len(given) == 2 * len(numbers) - 1 else chance / bracketings


def _choices(pattern: re.Pattern[str], text: str, numbers: Sequence[int]) -> Choices:
    available = list(map(str, numbers))
    choices = []
    for is_result, symbol in pattern.findall(text):
        if is_result:
            available.append(symbol)
        elif symbol in OPERATORS:
            choices.append((symbol, 1 / len(OPERATORS)))
        else:
            choices.append((symbol, available.count(symbol) / len(available)))
            available.remove(symbol)
    return choices


def _finishing(given: Choices, solutions: Iterable[Choices]) -> float:
    """The chance that blind play goes on from the `given` choices to one of the solutions."""
    rests = (choices[len(given) :] for choices in solutions if choices[: len(given)] == given)
    return float(sum(math.prod(chance for _, chance in rest) for rest in rests))
