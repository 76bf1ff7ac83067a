"""Any reasoning-gym task, as a task of the user's own would be written."""

import ast
import inspect
import random
import re
import sys
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.tasks.own.user_task import NOT_GRADED

PREFIX = "reasoning-gym:"
SIZE = 20_000
"""How many problems there are to draw from, unless the settings give a `size`. Some tasks allow no more."""
_EVALUATES = re.compile(r"\b(?:eval\(answer|parse_expr\(|sympify\()")
"""In the source of those of its tasks whose verifier runs the model's answer as Python."""
_FUNCTIONS = re.compile(r"a?(?:sin|cos|tan)h?|sec|csc|cot|exp|log|ln|sqrt|pi|Abs")
_ACTIVE = re.compile(r"""['"!\\]|<<|\.\s*[^\W\d]|\*\*\s*(?:\d{3}|\d+\s*\*\*)""")
"""A string, a factorial, a shift, an attribute, or a huge power."""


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
