"""The user's own task: a plain object, whose methods take a problem's row. Each method that it has adds something.

    entrance                        a regular expression; its first match is the entrance
    label(text)                     the entrance's label, by default its text in lower case
    correct(row, completion)        the verifier
    solutions(row)                  every solution, as text
    solution_of(row, completion)    which solution a correct completion is
    generate(rng)                   a random row, with the question under `problem`
    format                          its default format: a name, a TOML file, or a dict of the file's keys

`ListedTask` reads two more, in a format of the style `listed`.
"""

import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.files.columns import Columns
from entrance_lens.tasks.files.problem_files import problem_columns, problem_in
from entrance_lens.tasks.format import Format
from entrance_lens.tasks.own.returns import NOT_GRADED, as_name, as_texts, as_verdict, call
from entrance_lens.tasks.task import HELD_OUT_ONE_IN, Judgement, Traits, falls_in_held_out
from entrance_lens.tasks.text.task import TextProblem, TextTask

FRUITLESS_DRAWS = 200 * HELD_OUT_ONE_IN
"""Generating stops after so many draws in a row that give no new problem."""


class OwnTask(TextTask):
    def __init__(self, format: Format, entrance: str | None, definition: Any, name: str | None = None) -> None:
        verifies = hasattr(definition, "correct")
        if not (verifies or hasattr(definition, "entrance")):
            kind = type(definition).__name__
            raise InputError(f"The class '{kind}' needs a method correct(row, completion), an `entrance`, or both.")
        super().__init__(format, entrance or getattr(definition, "entrance", None))
        self.definition = definition
        names = verifies and (self._has("solutions") or self._has("solution_of"))
        self.traits = Traits(name, verifies, names_solutions=names, generates=self._has("generate"), ahead=" 1")

    def _has(self, method: str) -> bool:
        return callable(getattr(self.definition, method, None))

    def read(self, fields: Mapping[str, Any]) -> TextProblem:
        return replace(super().read(fields), row=fields["row"])

    def held_out(self, wanted: int, seed: int) -> Iterator[TextProblem]:
        return self._generated(seed, held_out=True)

    def to_train_on(self, count: int, seed: int) -> list[tuple[TextProblem, Mapping[str, Any]]]:
        return [(problem, problem.row) for problem in islice(self._generated(seed, held_out=False), count)]

    def _generated(self, seed: int, *, held_out: bool) -> Iterator[TextProblem]:
        rng, columns, seen, fruitless = random.Random(seed), Columns(problem_columns(self), {}), set[str](), 0
        while (fruitless := fruitless + 1) <= FRUITLESS_DRAWS:
            row = call(self.definition, "generate", rng)
            if not isinstance(row, Mapping):
                raise InputError("generate(rng) must return one row: a dict with the question under 'problem'.")
            problem: Any = problem_in(row, self, columns)
            if falls_in_held_out(problem.key) == held_out and problem.key not in seen:
                seen.add(problem.key)
                fruitless = 0
                yield problem

    def known_solutions(self, problem: TextProblem) -> list[str]:
        return sorted({self._name_of(problem, text) or squeezed(text) for text in self._listed(problem)})

    def _listed(self, problem: TextProblem) -> list[str]:
        if not self._has("solutions"):
            return []
        return as_texts(call(self.definition, "solutions", problem.row), "solutions(row)")

    def _name_of(self, problem: TextProblem, text: str) -> str | None:
        """With no `solution_of`, a completion is the listed solution that it ends with, or else has last."""
        if self._has("solution_of"):
            return as_name(call(self.definition, "solution_of", problem.row, text), "solution_of(row, completion)")
        written = squeezed(text)
        found = [
            (match.end(), len(listed), listed)
            for listed in map(squeezed, self._listed(problem))
            for match in re.finditer(rf"(?<!\w){re.escape(listed)}(?!\w)", written)
        ]
        return max(found)[2] if found else None

    def _label(self, text: str) -> str:
        """A match with no label is no entrance."""
        if not self._has("label"):
            return super()._label(text)
        return as_name(call(self.definition, "label", text), "label(text)") or ""

    def _verify(self, problem: TextProblem, text: str) -> tuple[str | None, str | None]:
        if not self.traits.verifies:
            return super()._verify(problem, text)
        returned = call(self.definition, "correct", problem.row, text)
        if returned is NOT_GRADED:
            return Reason.GRADER_ERROR.value, None
        return None if as_verdict(returned) else Reason.WRONG_VALUE.value, None

    def judge(self, problem: TextProblem, completion: str) -> Judgement:
        """Never cached: problems are equal whatever their rows hold, and the user's object reads the row."""
        judgement = self._judge(problem, completion)
        if not (judgement.correct and self.traits.names_solutions):
            return judgement
        name = self._name_of(problem, self.format.until_stop(completion)) or None
        return replace(judgement, family=name and judgement.entrance, canonical=name, distinct=name)


def squeezed(text: str) -> str:
    return " ".join(text.split())
