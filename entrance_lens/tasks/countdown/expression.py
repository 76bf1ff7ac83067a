"""Arithmetic expression trees: exact value, written forms, and the two notions of "the same solution"."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

OPERATORS = "+-*/"
Value = int | Fraction


class Node(NamedTuple):
    left: Expression
    operator: str
    right: Expression


Expression = int | Node

_PRIME = 2**61 - 1


def apply(left: Value, operator: str, right: Value) -> Value:
    """One exact calculation. Division by zero raises ZeroDivisionError."""
    if operator == "+":
        return left + right
    if operator == "-":
        return left - right
    if operator == "*":
        return left * right
    return left // right if left % right == 0 else Fraction(left, right)


def evaluate(expression: Expression) -> Value:
    if isinstance(expression, int):
        return expression
    return apply(evaluate(expression.left), expression.operator, evaluate(expression.right))


def operands(expression: Expression) -> list[int]:
    """The numbers in written order."""
    if isinstance(expression, int):
        return [expression]
    return operands(expression.left) + operands(expression.right)


def answer_opening(expression: Node) -> str:
    """The leftmost number and the operator after it, such as `30+`."""
    if isinstance(expression.left, int):
        return f"{expression.left}{expression.operator}"
    return answer_opening(expression.left)


def openings(expression: Node) -> set[str]:
    """Every way to open it: as one written expression, or with a calculation that can be done first."""
    found = {answer_opening(expression)}
    inner = [expression]
    for node in inner:
        children = [child for child in (node.left, node.right) if isinstance(child, Node)]
        inner += children
        if not children:
            found.add(answer_opening(node))
    return found


def calculation_orders(expression: Expression) -> Iterator[tuple[Node, ...]]:
    """Every order in which the calculations can be done, the left-to-right one first."""
    if isinstance(expression, int):
        yield ()
        return
    for left in calculation_orders(expression.left):
        for right in calculation_orders(expression.right):
            slots = range(len(left) + len(right))
            for taken in itertools.combinations(slots, len(left)):
                lefts = iter(left)
                rights = iter(right)
                yield (*(next(lefts if slot in taken else rights) for slot in slots), expression)


def write(expression: Expression, *, all_brackets: bool = False) -> str:
    """Text that parses back to the same tree.

    >>> tree = Node(Node(30, "+", 20), "-", 7)
    >>> write(tree), write(tree, all_brackets=True)
    ('30 + 20 - 7', '(30 + 20) - 7')
    """
    if isinstance(expression, int):
        return str(expression)
    outer = expression.operator in "*/"

    def side(child: Expression, on_right: bool) -> str:
        text = write(child, all_brackets=all_brackets)
        if isinstance(child, int):
            return text
        inner = child.operator in "*/"
        return f"({text})" if all_brackets or inner < outer or (inner == outer and on_right) else text

    return f"{side(expression.left, False)} {expression.operator} {side(expression.right, True)}"


def canonical(expression: Expression) -> str:
    """The tree with pure + chains and pure * chains flattened and sorted.

    >>> canonical(Node(7, "+", Node(30, "+", 20)))
    '(20+30+7)'
    """
    if isinstance(expression, int):
        return str(expression)
    operator = expression.operator
    if operator in "-/":
        return f"({canonical(expression.left)}{operator}{canonical(expression.right)})"
    return f"({operator.join(sorted(map(canonical, _chain(expression, operator))))})"


def _chain(expression: Expression, operator: str) -> list[Expression]:
    if isinstance(expression, int) or expression.operator != operator:
        return [expression]
    return _chain(expression.left, operator) + _chain(expression.right, operator)


def distinct(expression: Expression) -> str:
    """A label shared by exactly the trees that are equal as rational functions of their operands.

    The function is evaluated at one fixed random point modulo a 61-bit prime, where two different
    functions collide with negligible probability. Operands of equal value are separate variables that
    may trade places, so the label is the least value over those trades.
    """
    numbers = operands(expression)
    order = sorted(range(len(numbers)), key=numbers.__getitem__)
    ties = [list(group) for _, group in itertools.groupby(order, key=numbers.__getitem__)]

    def value(trade: tuple[tuple[int, ...], ...]) -> int:
        point = sorted(zip(itertools.chain(*trade), _POINT, strict=False))
        top, bottom = _ratio(expression, (coordinate for _, coordinate in point))
        return top * pow(bottom, -1, _PRIME) % _PRIME

    values = map(value, itertools.product(*map(itertools.permutations, ties)))
    least_of = _least_values(tuple(sorted(numbers)))
    if (first := next(values)) not in least_of:
        traded = [first, *values]
        least_of |= dict.fromkeys(traded, min(traded))
    return f"{least_of[first]:016x}"


@lru_cache(maxsize=16)
def _least_values(numbers: tuple[int, ...]) -> dict[int, int]:
    """For each value met with these numbers, the least among its trades. Six equal numbers have 720 trades a tree."""
    return {}


_POINT = [random.Random(index).randrange(_PRIME) for index in range(16)]


def _ratio(expression: Expression, point: Iterator[int]) -> tuple[int, int]:
    """Its numerator and denominator, with the point's coordinates in place of its operands."""
    if isinstance(expression, int):
        return next(point), 1
    a, b = _ratio(expression.left, point)
    c, d = _ratio(expression.right, point)
    if expression.operator in "+-":
        return (a * d + (c * b if expression.operator == "+" else -c * b)), b * d
    return (a * c, b * d) if expression.operator == "*" else (a * d, b * c)
