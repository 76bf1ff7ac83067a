"""The user's own task: a plain object, whose methods take a problem's row. Each method that it has adds something.

    entrance                        a regular expression; its first match is the entrance
    label(text)                     the entrance's label, by default its text in lower case
    correct(row, completion)        the verifier
    solutions(row)                  every solution, as text
    solution_of(row, completion)    which solution a correct completion is
    generate(rng)                   a random row, with the question under `problem`
    format                          its default format: a name, a TOML file, or a dict of the file's keys

In a format of the style `listed` a completion is one of the solutions and nothing else, so every probe is an exact
sum. Each match of `entrance` is then a choice, the first is the entrance, and two more methods are read:

    entrances(row)          every way to begin, as text, with those that lead nowhere
    chance(row, start)      the probability that blind play turns this start into a solution; by default 0

Reward functions of veRL and TRL return signed scores, dicts, lists and coroutines, all of which Python counts as true.
A value that can mean one thing is read as that. Any other is refused by name.
"""

import asyncio
import inspect
import math
import os
import random
import re
import reprlib
import threading
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import islice
from numbers import Number, Real
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.files.columns import Columns
from entrance_lens.tasks.files.problem_files import problem_columns, problem_in
from entrance_lens.tasks.format import Format
from entrance_lens.tasks.roles import Reading, Role, WholeText
from entrance_lens.tasks.task import HELD_OUT_ONE_IN, Judgement, Solution, TooManySolutions, Traits, falls_in_held_out
from entrance_lens.tasks.text.text_task import TextProblem, TextTask
from entrance_lens.user_code import blaming

VERDICT_KEYS = ("correct", "is_correct", "acc", "score", "reward")
"""The first that a dict has counts. veRL's `score` may hold penalties, and its `acc` does not."""
NOT_GRADED = object()
"""For `correct` to return where its verifier broke down. The completion is then not known to be wrong."""
FRUITLESS_DRAWS = 200 * HELD_OUT_ONE_IN
"""Generating stops after so many draws in a row that give no new problem."""
MAX_SOLUTIONS = 20_000


def call(task: Any, method: str, *arguments: Any) -> Any:
    """What it returns, awaited if it is `async`, and as a list if it yields."""
    with blaming(f"{type(task).__name__}.{method}()"):
        returned = getattr(task, method)(*arguments)
        if inspect.isawaitable(returned):
            return asyncio.run_coroutine_threadsafe(_awaited(returned), _event_loop(os.getpid())).result()
        return list(returned) if inspect.isgenerator(returned) else returned


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # It would stop the loop, and the study would wait for ever.
        raise RuntimeError(f"SystemExit({error.code})") from error


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a client stays bound to its first. It has a thread, since a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def as_verdict(returned: Any) -> bool:
    """Of what `correct` returned.

    >>> [as_verdict(value) for value in (1.0, -1, {"score": 0.7, "acc": True}, (False, "why"), [1.0])]
    [True, False, True, False, True]
    """
    value = returned
    if isinstance(value, list | tuple) and value and all(isinstance(reason, str | None) for reason in value[1:]):
        value = value[0]
    if isinstance(value, Mapping):
        value = next((value[key] for key in VERDICT_KEYS if key in value), value)
    value = _as_python(value)
    if isinstance(value, Number) and value in (1, 0, -1):
        return bool(value == 1)
    if value is None:
        advice = "Return True or False on every path, such as bool(match)."
    elif isinstance(value, Real) and math.isfinite(value):
        advice = "A partial score does not say whether it is correct. Return True or False, such as score >= 1."
    else:
        advice = f"Return True or False; 1, 0 or -1; or a dict with one of those under {', '.join(VERDICT_KEYS)}."
    raise _refused("correct(row, completion)", returned, advice)


def as_name(returned: Any, method: str) -> str | None:
    """Of a label or a solution. Equal values get one name, in every process."""
    if returned is None or isinstance(returned, str):
        return returned
    value = _as_python(returned)
    name = str(sorted(value, key=str) if isinstance(value, set | frozenset) else value)
    if " at 0x" in name or (isinstance(value, float) and math.isnan(value)):
        raise _refused(method, returned, "Return a text, a number, a tuple or a set of those, or None.")
    return name


def as_texts(returned: Any, method: str) -> list[str]:
    """Without repeats."""
    texts = list(returned) if isinstance(returned, Iterable) and not isinstance(returned, str) else [None]
    if not all(isinstance(text, str) for text in texts):
        raise _refused(method, returned, "It must return a list of texts.")
    return list(dict.fromkeys(map(str, texts)))


def as_probability(returned: Any, method: str) -> float:
    if not (hasattr(returned, "__float__") and 0 <= float(returned) <= 1 + 1e-9):
        raise _refused(method, returned, "Return a number from 0 to 1.")
    return float(returned)


def _as_python(value: Any) -> Any:
    """The number in a tensor, an array or a NumPy scalar that has just one."""
    return value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1 else value


def _refused(method: str, returned: Any, advice: str) -> InputError:
    return InputError(f"The task's {method} returned {reprlib.repr(returned)}. {advice}")


class OwnTask(TextTask):
    def __init__(self, format: Format, entrance: str | None, definition: Any, name: str | None = None) -> None:
        verifies = hasattr(definition, "correct")
        if not (verifies or hasattr(definition, "entrance")):
            kind = type(definition).__name__
            raise InputError(f"The class '{kind}' needs a method correct(row, completion), an `entrance`, or both.")
        super().__init__(format, entrance or getattr(definition, "entrance", None))
        self.definition = definition
        names = verifies and (self._has("solutions") or self._has("solution_of"))
        self.traits = Traits(name, verifies, names_solutions=names, generates=self._has("generate"))

    def _has(self, method: str) -> bool:
        return callable(getattr(self.definition, method, None))

    def read(self, fields: Mapping[str, Any]) -> TextProblem:
        return replace(super().read(fields), row=fields["row"])

    def held_out(self, wanted: int, seed: int) -> Iterator[TextProblem]:
        return self._generated(seed, held_out=True)

    def to_train_on(self, count: int, seed: int) -> list[tuple[TextProblem, Mapping[str, Any]]]:
        return [(problem, problem.row) for problem in islice(self._generated(seed, held_out=False), count)]

    def _generated(self, seed: int, *, held_out: bool) -> Iterator[TextProblem]:
        rng = random.Random(seed)
        columns = Columns(problem_columns(self), {})
        seen = set[str]()
        fruitless = 0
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

    def reading(self, problem: TextProblem) -> Reading:
        return WholeText(partial(self.solution_role, problem))

    def solution_role(self, problem: TextProblem, text: str) -> Role:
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
        text = self.format.until_stop(completion)
        solutions = self.solutions(problem)
        name = self._name(problem, text)
        listed = any(one.text.strip() == text.strip() for one in solutions)
        stays = any((one.family, one.distinct) == (judgement.entrance, name) for one in solutions)
        family = judgement.entrance if stays else None
        return replace(judgement, family=family, canonical=name, distinct=name, listed=listed)


def _after_the_prompt(text: str) -> str:
    """A prompt's last space belongs to the completion's first token."""
    return text if text[:1].isspace() else f" {text}"
