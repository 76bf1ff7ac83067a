"""A task from its name, from reasoning-gym, from the user's class in a Python file, or from the user's object."""

import ast
import inspect
import os
import random
import re
import sys
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.fingerprints import state_fingerprint
from entrance_lens.tasks.countdown.puzzles import Countdown
from entrance_lens.tasks.countdown.sums import Sums
from entrance_lens.tasks.format import Format, load_format
from entrance_lens.tasks.math.math_task import Math
from entrance_lens.tasks.paths import Paths
from entrance_lens.tasks.task import Task
from entrance_lens.tasks.text.text_task import TextTask
from entrance_lens.tasks.user_task import NOT_GRADED, ListedTask, OwnTask
from entrance_lens.user_code import blaming, defined_in_file, file_of, files_fingerprint, is_in_a_file

PREFIX = "reasoning-gym:"
SIZE = 20_000
"""How many problems there are to draw from, unless the settings give a `size`. Some tasks allow no more."""
_EVALUATES = re.compile(r"\b(?:eval\(answer|parse_expr\(|sympify\()")
"""In the source of those of its tasks whose verifier runs the model's answer as Python."""
_FUNCTIONS = re.compile(r"a?(?:sin|cos|tan)h?|sec|csc|cot|exp|log|ln|sqrt|pi|Abs")
_ACTIVE = re.compile(r"""['"!\\]|<<|\.\s*[^\W\d]|\*\*\s*(?:\d{3}|\d+\s*\*\*)""")
"""A string, a factorial, a shift, an attribute, or a huge power."""
BUILT_IN = ("countdown", "sums", "math", "text", "paths")
THINKING_PARAMETERS = 400_000_000
"""A pretrained model with fewer is given Countdown in the few-shot format."""


class ReasoningGym:
    """From `reasoning-gym:NAME`, or with its settings as in `reasoning-gym:chain_sum:min_terms=3,max_terms=4`."""

    format = "answer-tags"

    def __init__(self, given: str) -> None:
        if not find_spec("reasoning_gym"):
            raise InputError("This task needs the gym extra. In a clone, run: pip install '.[gym]'")
        import reasoning_gym

        name, _, settings = given[len(PREFIX) :].partition(":")
        try:
            config = tomllib.loads(f"settings = {{{settings}}}")["settings"]
            self._dataset = reasoning_gym.create_dataset(name.strip().lower(), **{"seed": 0, "size": SIZE} | config)
        except (ValueError, TypeError, AssertionError) as error:
            raise InputError(f"reasoning-gym cannot make '{given[len(PREFIX) :]}': {error}.") from None
        self._evaluates = bool(_EVALUATES.search(inspect.getsource(sys.modules[type(self._dataset).__module__])))

    def generate(self, rng: random.Random) -> Mapping[str, Any]:
        return self._dataset[rng.randrange(len(self._dataset))]

    def correct(self, row: Mapping[str, Any], completion: str) -> object:
        """Only the full score counts: many of its verifiers give a wrong answer some credit."""
        from reasoning_gym.utils import extract_answer

        answer = extract_answer(completion)
        if answer is None or (self._evaluates and answer != row.get("answer") and not is_inert(answer)):
            return False
        try:
            return self._dataset.score_answer(answer, row) >= 1
        except Exception:  # Some of its verifiers fail on text that they do not expect.
            return NOT_GRADED


def is_inert(answer: str) -> bool:
    """Whether a verifier that evaluates it would run no code: it is a literal, or a formula with small powers.

    >>> [is_inert(text) for text in ("[['Q', '_']]", "3*x**2 + sin(x)", "open(x)", "x.y", "sin('1')", "9**9**9")]
    [True, True, False, False, False, False]
    """
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        ast.literal_eval(answer)
        return True
    names = re.findall(r"[^\W\d]+", re.sub(r"\b0x[0-9a-fA-F]+\b", "0", answer))
    return not _ACTIVE.search(answer) and all(len(name) == 1 or _FUNCTIONS.fullmatch(name) for name in names)


@dataclass(frozen=True)
class TaskChoice:
    given: Any = None
    """One of `BUILT_IN`, `reasoning-gym:NAME`, `FILE.py:NAME`, or the user's class or object."""
    entrance: str | None = None
    canonical_families: bool = False

    def __post_init__(self) -> None:
        if is_in_a_file(self.given):
            file_of(self.given)
        elif isinstance(self.given, str) and self.name not in BUILT_IN and not self._is_gym:
            known = f"{', '.join(BUILT_IN)}, {PREFIX}NAME"
            raise InputError(f"No task is called '{self.given}'. Give one of {known}, or FILE.py:CLASS.")
        if self.entrance and self.name in ("countdown", "sums"):
            raise InputError("Countdown's families need its own entrances. Drop the pattern, or use the task 'text'.")

    def __hash__(self) -> int:
        return hash((self.name, self.entrance))  # The user's object need not have one.

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the user's file for itself."""
        return TaskChoice, (self.given, self.entrance, self.canonical_families)

    @property
    def name(self) -> str:
        if not isinstance(self.given, str | None):
            return getattr(self.given, "__name__", type(self.given).__name__)
        given = (self.given or ("text" if self.entrance else "countdown")).strip()
        return given.lower() if given.lower() in BUILT_IN else given

    @property
    def _is_gym(self) -> bool:
        return self.name.lower().startswith(PREFIX)

    @property
    def is_the_users(self) -> bool:
        return is_in_a_file(self.given) or not isinstance(self.given, str | None)

    @cached_property
    def definition(self) -> Any:
        """The plain object behind a task that comes in by the user's door."""
        if not self.is_the_users:
            return ReasoningGym(self.name) if self._is_gym else Paths() if self.name == "paths" else None
        given = defined_in_file(self.given) if isinstance(self.given, str) else self.given
        if not isinstance(given, type):
            return given
        with blaming(f"{given.__name__}()"):
            return given()

    @cached_property
    def _record(self) -> dict[str, str | None]:
        if not self.is_the_users:
            return {"task": self.name, "task_code": None}
        code = state_fingerprint(self.definition)
        version = files_fingerprint(file_of(self.given).resolve()) if isinstance(self.given, str) else code
        return {"task": f"{self.name.rpartition(':')[2]} ({version})", "task_code": code}

    def describe(self, task: Task) -> dict[str, Any]:
        """For a manifest. The user's task has a fingerprint of its files in its name, and one of what it reads."""
        pattern = getattr(task, "pattern", None)
        return {**self._record, "entrance": pattern and pattern.pattern}

    def default_format(self, parameters: int | None = None, trained_in: str | None = None) -> Format:
        """For a checkpoint of this size, which may record the format that it was trained in."""
        if self.name == "countdown" and self.definition is None:
            small = parameters is not None and parameters < THINKING_PARAMETERS
            return load_format(trained_in or ("direct" if small else "think"))
        if self.definition is None:
            return load_format("plain" if self.name == "text" else self.name)
        format = getattr(self.definition, "format", None)
        if isinstance(format, Mapping):
            return Format.parse({"name": "own", "prompt": "{problem}", "style": "free", **format}, "the task's format")
        if isinstance(format, str | os.PathLike):
            beside = file_of(self.given).parent / format if is_in_a_file(self.given) else Path(format)
            return load_format(str(beside if beside.is_file() else format))
        return format if isinstance(format, Format) else load_format("plain")

    def format_for_scoring(self) -> Format:
        """Completions from elsewhere ended where their sampler stopped them, and their last answer counts."""
        format = load_format("plain") if self.name == "math" else self.default_format()
        return format if self.definition is not None else format.model_copy(update={"stop": ""})

    def make(self, format: Format) -> Task:
        if self.definition is not None:
            _ = self._record  # Taken before the task runs, since that may fill its caches.
            kind = ListedTask if format.style == "listed" else OwnTask
            return kind(format, self.entrance, self.definition, "paths" if type(self.definition) is Paths else None)
        if self.name == "countdown":
            return Countdown(format, canonical_families=self.canonical_families)
        return (
            Sums(format) if self.name == "sums" else (Math if self.name == "math" else TextTask)(format, self.entrance)
        )


def has_one_answer(study: Mapping[str, Any]) -> bool:
    """Of a stored study's task. Countdown has many right answers, which split its vote."""
    return study.get("task") in ("math", "sums")


def answers_only_if_verified(study: Mapping[str, Any]) -> bool:
    """Of a stored study's task. Countdown's steps give an answer only if their arithmetic is right."""
    return study["task"] == "countdown" and "steps" in (study["format"]["style"], study["format"]["answer"])
