"""The sums task: add a few numbers, two at a time. It has one answer to vote on, and many routes to it."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.tasks.countdown import expression as ex
from entrance_lens.tasks.countdown.parser import MAX_DIGITS, Reason, read_steps
from entrance_lens.tasks.countdown.puzzles import Countdown, Puzzle, write_steps
from entrance_lens.tasks.format import Format
from entrance_lens.tasks.task import Judgement, Solution, TooManySolutions

MAX_LISTED = 5
_LAST_RESULT = re.compile(rf"=\s*([0-9]{{1,{MAX_DIGITS}}})\s*$")


class Sums(Countdown):
    """Countdown with addition alone and the target unsaid. Only the last result is verified, as in math.

    A route says which numbers are added to which, in any written order. It is both the canonical and the distinct
    solution. A right answer after a wrong step is correct, and covers no route.
    """

    columns: Mapping[str, tuple[str, ...]] = {"numbers": Countdown.columns["numbers"]}
    traits = dataclasses.replace(Countdown.traits, name="sums")
    shown = ("numbers",)
    verifies_every_step = False

    def __init__(self, format: Format) -> None:
        if format.style != "steps":
            raise InputError(f"The task sums needs a format of the style 'steps', and '{format.name}' is not one.")
        super().__init__(format)

    def pose(self, numbers: Sequence[int], target: int) -> Puzzle:
        return Puzzle(tuple(numbers), sum(numbers))

    def read(self, fields: Mapping[str, Any]) -> Puzzle:
        problem = super().read({**fields, "target": 0})
        return dataclasses.replace(problem, target=sum(problem.numbers))

    def texts(self, problem: Puzzle) -> dict[str, ex.Node]:
        if len(problem.numbers) > MAX_LISTED:
            raise TooManySolutions(f"The routes of more than {MAX_LISTED} numbers are not listed.")
        return {write_steps(steps, self.format.step_separator): steps[-1] for steps in _additions(problem.numbers)}

    def _solutions(self, problem: Puzzle) -> tuple[Solution, ...]:
        separator = self.format.step_separator.strip()
        routes = {text: _route(read_steps(text, problem.numbers, separator)) for text in sorted(self.texts(problem))}
        return tuple(Solution(text, f"{text.split()[0]}+", route, route) for text, route in routes.items())

    def verify(self, problem: Puzzle, completion: str, *, retries: bool = False) -> Judgement:
        text = self.format.until_stop(completion)
        steps = super().verify(problem, text)
        last = _LAST_RESULT.search(text)
        answer = str(int(last[1])) if last else None
        reason = None if answer == str(problem.target) else Reason.WRONG_VALUE if last else Reason.NO_ANSWER
        valid = steps.correct and not re.search(r"[-*/]", text)
        route = _route(read_steps(text, problem.numbers, self.format.step_separator.strip())) if valid else None
        return dataclasses.replace(
            steps, correct=not reason, reason=reason and reason.value, canonical=route, distinct=route, answer=answer
        )


def _additions(left: Sequence[ex.Expression]) -> Iterator[list[ex.Node]]:
    if len(left) == 1:
        yield []
    for a, b in itertools.permutations(range(len(left)), 2):
        step = ex.Node(left[a], "+", left[b])
        for rest in _additions([*(kept for index, kept in enumerate(left) if index not in (a, b)), step]):
            yield [step, *rest]


def _route(tree: ex.Expression) -> str:
    """
    >>> _route(ex.Node(5, "+", ex.Node(3, "+", 2)))
    '((2+3)+5)'
    """
    return f"({'+'.join(sorted(map(_route, (tree.left, tree.right))))})" if isinstance(tree, ex.Node) else str(tree)
