"""Calling the methods of the user's task, and reading what they return.

Reward functions of veRL and TRL return signed scores, dicts, lists and coroutines, all of which Python counts as true.
A value that can mean one thing is read as that. Any other is refused by name.
"""

import asyncio
import inspect
import math
import os
import reprlib
import threading
from collections.abc import Awaitable, Iterable, Mapping
from functools import cache
from numbers import Number, Real
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.own import blaming

VERDICT_KEYS = ("correct", "is_correct", "acc", "score", "reward")
"""The first that a dict has counts. veRL's `score` may hold penalties, and its `acc` does not."""
NOT_GRADED = object()
"""For `correct` to return where its verifier broke down. The completion is then not known to be wrong."""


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
