"""The user's own task in a format of the style `listed`: a completion is one of its solutions and nothing else.

Every probe is then an exact sum. Each match of `entrance` is a choice, and the first is the entrance. Two more methods
are read, if the object has them:

    entrances(row)          every way to begin, as text, with those that lead nowhere
    chance(row, start)      the probability that blind play turns this start into a solution; by default 0
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.tasks.format import Format
from entrance_lens.tasks.own.user_task import OwnTask, as_probability, as_texts, call, squeezed
from entrance_lens.tasks.roles import Role
from entrance_lens.tasks.task import Judgement, Solution, TooManySolutions
from entrance_lens.tasks.text.text_task import TextProblem

MAX_SOLUTIONS = 20_000


class ListedTask(OwnTask):
    styles = ("listed",)
    verifies_every_step = True

    def __init__(self, format: Format, entrance: str | None, definition: Any, name: str | None = None) -> None:
        super().__init__(format, entrance, definition, name)
        if not (self.pattern and self.traits.verifies and self._has("solutions")):
            raise InputError(
                f"The format '{format.name}' has the style 'listed', so the task needs `entrance`, "
                "correct(row, completion) and solutions(row)."
            )
        self.traits = replace(self.traits, names_solutions=False, ahead="")
        self.solutions = lru_cache(maxsize=1024)(self._solutions)

    def _generated(self, seed: int, *, held_out: bool) -> Iterator[TextProblem]:
        """A study counts the unsolvable problems that it leaves out, and training has no use for them."""
        problems = super()._generated(seed, held_out=held_out)
        return problems if held_out else filter(self._listed, problems)

    def check_repeat(self, problem: TextProblem, earlier: TextProblem) -> None:
        if set(self._listed(problem)) != set(self._listed(earlier)):
            raise InputError(f"The problem '{problem.question[:60]}' comes twice, with other solutions. Remove one.")

    def _listed(self, problem: TextProblem) -> list[str]:
        return sorted(set(map(_after_the_prompt, super()._listed(problem))))

    def _solutions(self, problem: TextProblem) -> tuple[Solution, ...]:
        if len(texts := self._listed(problem)) > MAX_SOLUTIONS:
            raise TooManySolutions(f"More than {MAX_SOLUTIONS:,} solutions are not listed.")
        found = []
        for text in texts:
            judgement = self._judge(problem, text)
            if not (judgement.correct and judgement.entrance):
                fault = "`entrance` does not match it" if judgement.correct else "correct() rejects it"
                raise InputError(f"solutions() lists {text!r} for the problem '{problem.question[:60]}', and {fault}.")
            name = self._name(problem, text)
            found.append(Solution(text, judgement.entrance, name, name))
        return tuple(found)

    def _name(self, problem: TextProblem, text: str) -> str:
        return (self._has("solution_of") and self._name_of(problem, text)) or squeezed(text)

    def texts(self, problem: TextProblem) -> list[str]:
        return [solution.text for solution in self.solutions(problem)]

    def units(self, problem: TextProblem) -> set[tuple[str, str, str]]:
        return {(one.family, one.canonical, one.distinct) for one in self.solutions(problem)}

    def traces(self, problem: TextProblem) -> tuple[Solution, ...]:
        return self.solutions(problem)

    def entrances(self, problem: TextProblem) -> dict[str, list[str]]:
        """Each spelling runs from the start of a completion to the end of the first match."""
        given = call(self.definition, "entrances", problem.row) if self._has("entrances") else ()
        others = map(_after_the_prompt, as_texts(given, "entrances(row)"))
        found: dict[str, dict[str, None]] = {}
        for text in (*self.texts(problem), *others):
            if not (choices := self.openings(problem, text)):
                raise InputError(f"entrances() lists {text!r}, and `entrance` does not match it.")
            found.setdefault(choices[0].label, {})[text[: choices[0].end]] = None
        return {label: list(found[label]) for label in sorted(found)}

    def has_later_choice(self, problem: TextProblem) -> bool:
        return any(len(self.openings(problem, text)) > 1 for text in self.texts(problem))

    def role(self, problem: TextProblem, text: str) -> Role:
        """`first_operand` is the entrance's role, whatever it is made of."""
        if text.strip() in (one.text.strip() for one in self.solutions(problem)):
            return Role.OTHER
        made = [choice.end for choice in self.openings(problem, text)]
        if made and made[-1] == len(text) and self._may_grow(problem, text, len(made)):
            made.pop()
        if len(made) == 1 and self.has_later_choice(problem):
            return Role.SECOND_OPENING
        return Role.LATER_CHOICE if made else Role.FIRST_OPERAND

    def _may_grow(self, problem: TextProblem, text: str, count: int) -> bool:
        """Whether the text stops inside a choice that a solution goes on with, as `1` does inside `12`."""
        longer = (self.openings(problem, whole) for whole in self.texts(problem) if whole.startswith(text))
        return any(len(choices) >= count and choices[count - 1].end > len(text) for choices in longer)

    def solution_role(self, problem: TextProblem, text: str) -> Role:
        return self.role(problem, text)

    def stairs(self, solution: Solution) -> Mapping[str, str]:
        assert self.pattern
        ends = [match.end() for match in self.pattern.finditer(solution.text) if match.end() < len(solution.text)]
        return {f"{n} choices" if n > 1 else "entrance": solution.text[:end] for n, end in enumerate(ends[:6], 1)}

    def chance(self, problem: TextProblem, prefix: str) -> float:
        if not self._has("chance"):
            return 0.0
        return as_probability(call(self.definition, "chance", problem.row, prefix), "chance(row, start)")

    def judge(self, problem: TextProblem, completion: str) -> Judgement:
        judgement = replace(self._judge(problem, completion), retries=0)
        if not judgement.correct:
            return judgement
        text, solutions = self.format.until_stop(completion), self.solutions(problem)
        name, listed = self._name(problem, text), any(one.text.strip() == text.strip() for one in solutions)
        stays = any((one.family, one.distinct) == (judgement.entrance, name) for one in solutions)
        family = judgement.entrance if stays else None
        return replace(judgement, family=family, canonical=name, distinct=name, listed=listed)


def _after_the_prompt(text: str) -> str:
    """A prompt's last space belongs to the completion's first token."""
    return text if text[:1].isspace() else f" {text}"
