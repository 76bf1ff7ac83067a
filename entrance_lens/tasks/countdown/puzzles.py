"""The Countdown task: reach a target from a few numbers, using each exactly once.

Problems are drawn from a format's problem space. A hash of its numbers and target puts each in the training or the
held-out split for good, so no seed can make a study meet a problem that a recipe trained on.
"""

import dataclasses
import itertools
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.tasks.countdown import expression as ex
from entrance_lens.tasks.countdown import solver
from entrance_lens.tasks.countdown.parser import (
    Answer,
    Rejected,
    final_answer,
    plain_operators,
    read_answer,
    read_steps,
)
from entrance_lens.tasks.format import Format, Question
from entrance_lens.tasks.roles import Reading, Role, WholeText, expression_role, opening_role, step_role
from entrance_lens.tasks.task import Judgement, Solution, Traits, falls_in_held_out
from entrance_lens.tasks.text.openings import Opening, find_openings, summarise
from entrance_lens.tasks.text.reading import FreeText, Rules

MAX_SEEN_OPERATORS = 8
_OPENING = re.compile(r"[\s(]*([0-9]+) *([-+*/])")
_EXPONENT = re.compile(r"[-+]?[0-9](?:\.([0-9]{1,20}))?[eE]\+?([0-9]{1,2})")
_LISTED = re.compile(r"(?:array\(\[|np\.\w+\()?+([^\s,;|\[\]()]+)")
_WHOLE = re.compile(r"[-+]?[0-9]{1,30}(\.0{0,2})?")
LISTABLE_SPACE = 250_000
DRAWS_PER_PROBLEM = 5_000


@dataclass(frozen=True)
class Puzzle:
    """One Countdown problem, such as `Puzzle([2, 3, 5, 7], 17)`.

    Args:
        numbers: Two to six, each to be used once.
        target: The number to make.
        prompt: Text or messages to use in place of the format's prompt.
    """

    numbers: Sequence[int]
    target: int
    prompt: Question | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "numbers", tuple(self.numbers))

    @property
    def key(self) -> str:
        return f"{' '.join(map(str, self.numbers))} -> {self.target}"


class Countdown:
    """Countdown as one format writes it. Its families and solutions are those that the format can write.

    Args:
        format: From `load_format`.
        canonical_families: Take families from canonical strings alone, as the paper does.
    """

    columns: Mapping[str, tuple[str, ...]] = {
        "numbers": ("numbers", "nums", "reward_model.ground_truth.numbers", "ground_truth.numbers", "gts.numbers"),
        "target": ("target", "reward_model.ground_truth.target", "ground_truth.target", "gts.target"),
    }
    traits = Traits("countdown", reads_answers=True, generates=True)
    shown: tuple[str, ...] = ("numbers", "target")
    verifies_every_step = True
    """If not, a completion can be correct and yet be none of the listed solutions."""

    def __init__(self, format: Format, *, canonical_families: bool = False) -> None:
        format.require_slots(*self.shown)
        if format.style == "listed":
            raise InputError(f"The style 'listed' of the format '{format.name}' is for a task of your own.")
        self.format = format
        self.canonical_families = canonical_families
        self.solutions = lru_cache(maxsize=1024)(self._solutions)
        self.judge = lru_cache(maxsize=1 << 15)(self._judge)
        self._answer = lru_cache(maxsize=1 << 15)(self._read_answer)

    def held_out(self, wanted: int, seed: int) -> Iterator[Puzzle]:
        """The search gives up after a number of draws that grows with how many are wanted."""
        drawn = candidates(self, seed, wanted * DRAWS_PER_PROBLEM)
        return (problem for problem in drawn if is_held_out(problem) and self.texts(problem))

    def to_train_on(self, count: int, seed: int) -> list[tuple[Puzzle, dict[str, Any]]]:
        kind: Any = type(self)
        return [(problem, vars(problem)) for problem in solvable(kind, self.format, seed, count)]

    def gold(self, problem: Puzzle) -> None:
        return None

    def check_repeat(self, problem: Puzzle, earlier: Puzzle) -> None:
        """Equal puzzles have equal solutions."""

    def known_solutions(self, problem: Puzzle) -> tuple[str, ...]:
        return ()

    def pose(self, numbers: Sequence[int], target: int) -> Puzzle:
        """The problem for one of the generator's draws."""
        return Puzzle(tuple(numbers), target)

    def read(self, fields: Mapping[str, Any]) -> Puzzle:
        given = fields["numbers"]
        numbers = list(map(_whole_number, given if isinstance(given, list) else _LISTED.findall(str(given))))
        target = _whole_number(fields["target"])
        solver.check_numbers(numbers, target)
        return Puzzle(tuple(sorted(numbers) if self.format.problems.ascending else numbers), target, fields["prompt"])

    def identity(self, problem: Puzzle) -> object:
        return *sorted(problem.numbers), problem.target

    def slots(self, problem: Puzzle) -> dict[str, str]:
        return {"numbers": self.format.number_separator.join(map(str, problem.numbers)), "target": str(problem.target)}

    def prompt(self, problem: Puzzle) -> str:
        """The question, before any chat template or prefill."""
        return "\n".join(message.content for message in self.format.fill(self.slots(problem)))

    def openings(self, problem: Puzzle, completion: str) -> list[Opening]:
        return find_openings(self.format.until_stop(completion), self._question(problem), problem.numbers)

    def _question(self, problem: Puzzle) -> str:
        """The text in which any example stands."""
        question = problem.prompt or self.format.prompt + "".join(turn.content for turn in self.format.messages)
        return question if isinstance(question, str) else "".join(message.content for message in question)

    def reading(self, problem: Puzzle) -> Reading:
        if self.format.finite:
            return WholeText(partial(self.solution_role, problem))
        return FreeText(Rules(self._question(problem), problem.numbers, starts_at_once=self.format.verifies_steps))

    def solution_role(self, problem: Puzzle, text: str) -> Role:
        if self.format.style == "expression":
            return expression_role(text, problem.numbers)
        return step_role(text, problem.numbers, self.format.step_separator.strip())

    def entrances(self, problem: Puzzle) -> dict[str, list[str]]:
        depths = range(len(problem.numbers) - 1) if self.format.style == "expression" else [0]
        return {
            f"{number}{operator}": [
                f" {'(' * depth}{number}{space}{operator}" for depth in depths for space in (" ", "")
            ]
            for number in sorted(set(problem.numbers))
            for operator in ex.OPERATORS
        }

    def candidates(self, problem: Puzzle, seen: Sequence[tuple[str, str]]) -> dict[tuple[str, str], str]:
        """The declared spellings, and each given number with each spelling of an operator that was seen."""
        found = {
            (label[:-1], text.strip().removeprefix(label[:-1])): label
            for label, texts in self.entrances(problem).items()
            for text in texts
        }
        for (rest, sign), _ in Counter((rest, label[-1]) for rest, label in seen).most_common(MAX_SEEN_OPERATORS):
            found |= {(str(number), rest): f"{number}{sign}" for number in sorted(set(problem.numbers))}
        return found

    def opening_role(self, problem: Puzzle, text: str, heads: Sequence[str]) -> Role:
        return opening_role(text, [*map(str, problem.numbers), *heads])

    def traces(self, problem: Puzzle) -> list[Solution]:
        return [solution for solution in self.solutions(problem) if "=" in solution.text]

    def has_later_choice(self, problem: Puzzle) -> bool:
        return len(problem.numbers) > 2 or not self.format.finite

    def stairs(self, solution: Solution) -> dict[str, str]:
        return solver.stairs(solution.text)

    def chance(self, problem: Puzzle, prefix: str) -> float:
        traces = [s.text for s in self.solutions(problem) if s.text.startswith(prefix) and "=" in s.text]
        if self.format.style == "expression" or (self.format.expressions and not traces):
            return solver.expression_chance(prefix, problem.numbers, set(self.texts(problem).values()))
        return solver.step_chance(prefix, problem.numbers, traces)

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
            yield from (write_steps(order, self.format.step_separator) for order in orders)
            if self.format.expressions and ex.answer_opening(tree) != ex.answer_opening(orders[0][0]):
                yield f" {ex.write(tree)}"

    def _solutions(self, problem: Puzzle) -> tuple[Solution, ...]:
        found = []
        for text, written in sorted(self.texts(problem).items()):
            # Equal numbers make a step trace ambiguous, so label it as the verifier will read it.
            separator = self.format.step_separator.strip()
            tree = read_steps(text, problem.numbers, separator) if self.format.verifies_steps else written
            found.append(Solution(text, _opening(text) or "", ex.canonical(tree), ex.distinct(tree)))
        if self.canonical_families:
            kept = {solver.canonical_opening(solution.canonical) for solution in found}
            found = [s if s.family in kept else dataclasses.replace(s, family="") for s in found]
        return tuple(found)

    def units(self, problem: Puzzle) -> set[tuple[str, str, str]]:
        """The family, canonical and distinct labels of `solutions`. Where every tree counts, none is written out."""
        if not self.format.expressions or self.format.whole_intermediates or self.canonical_families:
            return {(s.family, s.canonical, s.distinct) for s in self.solutions(problem)}
        forms = {tree: ex.canonical(tree) for tree in solver.trees(problem.numbers, problem.target)}
        labels = {form: ex.distinct(tree) for form, tree in {form: tree for tree, form in forms.items()}.items()}
        return {(family, form, labels[form]) for tree, form in forms.items() for family in ex.openings(tree)}

    def _read_answer(self, problem: Puzzle, answer: str) -> Answer:
        steps = self.format.step_separator.strip() if self.format.verifies_steps else None
        return read_answer(answer, problem.numbers, problem.target, steps)

    def _judge(self, problem: Puzzle, completion: str) -> Judgement:
        judgement = self.verify(problem, completion, retries=not self.format.finite)
        if not judgement.correct:
            return judgement
        solutions = self.solutions(problem)
        text = self.format.until_stop(completion).strip()
        stays = any(s.family == judgement.entrance and s.distinct == judgement.distinct for s in solutions)
        listed = any(solution.text.strip() == text for solution in solutions)
        return dataclasses.replace(judgement, family=judgement.entrance if stays else None, listed=listed)

    def verify(self, problem: Puzzle, completion: str, *, retries: bool = False) -> Judgement:
        """All of a judgement that does not need the problem to be solved."""
        text = self.format.until_stop(completion)
        try:
            found = self._answer(problem, text if self.format.verifies_steps else final_answer(text))
        except Rejected as rejection:
            found = Answer(rejection.reason.value)
        written = find_openings(text, self._question(problem), problem.numbers, retries=retries)
        trace_opening, calculation, tries = summarise(written)
        answer_opening = found.opening
        if self.format.style == "expression":
            answer_opening = answer_opening or _opening(plain_operators(text))
            if isinstance(found.tree, ex.Node):
                calculation = _first_calculation(found.tree)
                trace_opening = _opening(calculation)
        entrance = answer_opening if self.format.opening == "answer" else trace_opening
        openings = (entrance, trace_opening, answer_opening, calculation)
        right = found.reason is None
        units = (None, found.canonical if right else None, found.distinct)
        judgement = Judgement(right, found.reason, *openings, *units, retries=tries, answer=found.canonical)
        if not right or self.format.finite or not isinstance(found.tree, ex.Node):
            return judgement
        return dataclasses.replace(judgement, solving_opening=self._solving_opening(problem, text, found.tree))

    def _solving_opening(self, problem: Puzzle, text: str, tree: ex.Node) -> str | None:
        """The last attempt with which the answer can be worked out. With none, the answer's own first step."""
        can_open = ex.openings(tree)
        attempts = (opening.label for opening in reversed(self.openings(problem, text)))
        return next((label for label in attempts if label in can_open), _opening(_first_calculation(tree)))


def _whole_number(value: Any) -> int:
    """An exponent is accepted if every digit is written, since a spreadsheet may otherwise have rounded the number."""
    text = str(value).strip()
    if (written := _EXPONENT.fullmatch(text)) and len(written[1] or "") >= int(written[2]):
        text = f"{Decimal(text).normalize():f}"
    if not _WHOLE.fullmatch(text):
        raise InputError(f"{text[:40]!r} is not a whole number. Write digits only, as in 1250.")
    return int(text.partition(".")[0])


def _first_calculation(tree: ex.Node) -> str:
    return "".join(map(str, next(ex.calculation_orders(tree))[0]))


def _opening(text: str) -> str | None:
    """The number and the operator that the text starts with, such as `30+`."""
    return "".join(match.groups()) if (match := _OPENING.match(text)) else None


def write_steps(calculations: Iterable[ex.Node], separator: str) -> str:
    return separator.join(map(_write_step, calculations))


def _write_step(node: ex.Node) -> str:
    left, right, result = (
        str(value) if value >= 0 and value.denominator == 1 else f"({value})"
        for value in map(ex.evaluate, (node.left, node.right, node))
    )
    return f" {left} {node.operator} {right} = {result}"


def is_held_out(problem: Puzzle) -> bool:
    return falls_in_held_out(repr((sorted(problem.numbers), problem.target)))


def training_candidates(task: Countdown, seed: int) -> Iterator[Puzzle]:
    """Problems of the training split in random order, solvable or not."""
    return (problem for problem in candidates(task, seed, LISTABLE_SPACE) if not is_held_out(problem))


@lru_cache(maxsize=4)
def solvable(kind: Any, format: Format, seed: int, count: int) -> list[Puzzle]:
    """Of the training split. Solving them takes a while, and the arms of a study share them."""
    task = kind(format)
    return list(itertools.islice(filter(task.texts, training_candidates(task, seed)), count))


def held_out(task: Countdown, at_most: int, seed: int) -> list[Puzzle]:
    """A smaller count gives the start of the same list."""
    return list(itertools.islice(task.held_out(at_most, seed), at_most))


def candidates(task: Countdown, seed: int, draws: int) -> Iterator[Puzzle]:
    """Problems in random order, no two with the same numbers and target."""
    rng = random.Random(seed)
    space = task.format.problems
    numbers = range(space.numbers[0], space.numbers[1] + 1)
    targets = range(space.targets[0], space.targets[1] + 1)
    if sum(len(numbers) ** size for size in space.sizes) * len(targets) <= LISTABLE_SPACE:
        hands = [h for size in space.sizes for h in itertools.combinations_with_replacement(numbers, size)]
        listed = list(itertools.product(hands, targets))
        drawn = iter(rng.sample(listed, len(listed)))
    else:
        drawn = (
            (tuple(sorted(rng.choices(numbers, k=rng.choice(space.sizes)))), rng.choice(targets)) for _ in range(draws)
        )
    seen = set()
    for hand, target in drawn:
        if (hand, target) not in seen:
            seen.add((hand, target))
            yield task.pose(hand if space.ascending else rng.sample(hand, len(hand)), target)
