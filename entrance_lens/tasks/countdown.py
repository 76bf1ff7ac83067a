"""The Countdown task: reach a target from a few numbers, using each exactly once."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from entrance_lens.tasks import expression as ex
from entrance_lens.tasks import solver, staircase
from entrance_lens.tasks.format import Format
from entrance_lens.tasks.parser import Rejected, final_answer, parse_answer, plain_operators
from entrance_lens.tasks.roles import Role, expression_role, step_role
from entrance_lens.tasks.task import Judgement, Solution
from entrance_lens.tasks.verifier import check, read_steps

_CALCULATION = re.compile(r"(?<![0-9])([0-9]+) *([-+*/]) *([0-9]+)")
_OPENING = re.compile(r"[\s(]*([0-9]+) *([-+*/])")


@dataclass(frozen=True)
class Puzzle:
    """One Countdown problem."""

    numbers: tuple[int, ...]
    target: int

    @property
    def key(self) -> str:
        return f"{' '.join(map(str, self.numbers))} -> {self.target}"


class Countdown:
    """Countdown as one format writes it. Its families and solutions are those that the format can write."""

    def __init__(self, format: Format, *, canonical_families: bool = False) -> None:
        self.format = format
        self.canonical_families = canonical_families
        self.solutions = lru_cache(maxsize=1024)(self._solutions)
        self.judge = lru_cache(maxsize=1 << 15)(self._judge)

    def prompt(self, problem: Puzzle) -> str:
        numbers = self.format.number_separator.join(map(str, problem.numbers))
        return self.format.prompt.replace("{numbers}", numbers).replace("{target}", str(problem.target))

    def role(self, problem: Puzzle, text: str) -> Role:
        form = self.format
        if form.style == "expression":
            return expression_role(text, problem.numbers)
        if text.startswith(form.lead_in):
            return step_role(text[len(form.lead_in) :], problem.numbers, form.step_separator.strip())
        return Role.OTHER if _CALCULATION.search(text) else Role.PREAMBLE

    def entrances(self, problem: Puzzle) -> dict[str, list[str]]:
        depths = range(len(problem.numbers) - 1) if self.format.style == "expression" else [0]
        return {
            f"{number}{operator}": [
                f" {'(' * depth}{number}{space}{operator}" for depth in depths for space in (" ", "")
            ]
            for number in sorted(set(problem.numbers))
            for operator in ex.OPERATORS
        }

    def stairs(self, solution: Solution) -> dict[str, str]:
        return staircase.stairs(solution.text, steps=self.format.style != "expression")

    def chance(self, problem: Puzzle, prefix: str) -> float:
        if self.format.style == "expression":
            return staircase.expression_chance(prefix, problem.numbers, set(self.texts(problem).values()))
        traces = (solution.text for solution in self.solutions(problem) if solution.text.startswith(prefix))
        return staircase.step_chance(prefix, problem.numbers, traces)

    def texts(self, problem: Puzzle) -> dict[str, ex.Node]:
        """Each correct text that the format declares, with a tree that it writes."""
        trees = solver.trees(problem.numbers, problem.target)
        return {text: tree for tree in trees for text in self._spellings(tree)}

    def _spellings(self, tree: ex.Node) -> Iterator[str]:
        orders = list(ex.calculation_orders(tree))
        if limits := self.format.whole_intermediates:
            values = map(ex.evaluate, orders[0])
            if not all(value.denominator == 1 and limits[0] <= value <= limits[1] for value in values):
                return
        if self.format.style == "expression":
            yield from (f" {ex.write(tree, all_brackets=every)}" for every in (False, True))
        else:
            yield from (self.format.step_separator.join(map(_write_step, order)) for order in orders)

    def _solutions(self, problem: Puzzle) -> tuple[Solution, ...]:
        found = []
        for text, written in sorted(self.texts(problem).items()):
            # Equal numbers make a step trace ambiguous, so label it as the verifier will read it.
            tree = self._read(problem, text) if self.format.style == "steps" else written
            found.append(Solution(text, _opening(text) or "", ex.canonical(tree), ex.distinct(tree)))
        if self.canonical_families:
            kept = {solver.canonical_opening(solution.canonical) for solution in found}
            found = [s if s.family in kept else dataclasses.replace(s, family="") for s in found]
        return tuple(found)

    def _read(self, problem: Puzzle, completion: str) -> ex.Expression:
        if self.format.style == "steps":
            return read_steps(completion, problem.numbers, self.format.step_separator.strip())
        return parse_answer(final_answer(completion))

    def _judge(self, problem: Puzzle, completion: str) -> Judgement:
        text = completion.partition(self.format.stop)[0] if self.format.stop else completion
        tree = reason = None
        try:
            tree = self._read(problem, text)
            check(tree, problem.numbers, problem.target)
        except Rejected as rejection:
            reason = rejection.reason.value
        plain = plain_operators(text)
        answer_opening = ex.answer_opening(tree) if isinstance(tree, ex.Node) else None
        calculation = "".join(match.groups()) if (match := _CALCULATION.search(plain)) else None
        if self.format.style == "expression":
            answer_opening = answer_opening or _opening(plain)
            if isinstance(tree, ex.Node):
                calculation = "".join(map(str, next(ex.calculation_orders(tree))[0]))
        trace_opening = _opening(calculation or "")
        entrance = answer_opening if self.format.opening == "answer" else trace_opening
        judgement = Judgement(reason is None, reason, entrance, trace_opening, answer_opening, calculation)
        if reason or tree is None:
            return judgement
        solutions, form, label = self.solutions(problem), ex.canonical(tree), ex.distinct(tree)
        stays = any(s.family == entrance and s.distinct == label for s in solutions)
        return dataclasses.replace(
            judgement,
            family=entrance if stays else None,
            canonical=form,
            distinct=label,
            listed=any(s.text.strip() == text.strip() for s in solutions),
        )


def _opening(text: str) -> str | None:
    return "".join(match.groups()) if (match := _OPENING.match(text)) else None


def _write_step(node: ex.Node) -> str:
    left, right, result = (
        str(value) if value >= 0 and value.denominator == 1 else f"({value})"
        for value in map(ex.evaluate, (node.left, node.right, node))
    )
    return f" {left} {node.operator} {right} = {result}"
