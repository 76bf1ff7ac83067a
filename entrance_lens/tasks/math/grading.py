"""Final answers, compared by math-verify.

Its timeouts use signals, which work only in a process's main thread. Other threads ask a helper process, which is
this module run as a script.
"""

import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.math import notation
from entrance_lens.tasks.math.answer_spans import MAX_ANSWER_CHARACTERS, AnswerReader, gold_answer

TIMEOUT_SECONDS = 5
DECIMALS, DIGITS = 6, 15
"""math-verify's own precision, which suits values from 0.001 up. Smaller ones get as many more places as they need."""
ANY_OF = "\x1f"
"""Stands between gold answers of which any one is right."""
_LOCK = threading.Lock()

Verdict = tuple[str | None, str | None]
"""Why the answer is not right, if it is not; and the answer as a vote."""


def verify(answer: str, completion: str, question: str = "") -> Verdict:
    """Set the answer that the completion states against the gold `answer`."""
    verdicts = [_against_one_gold(gold_answer(gold), completion, question) for gold in answer.split(ANY_OF)]
    return (None, answer) if any(reason is None for reason, _ in verdicts) else verdicts[0]


def same_gold(one: str, other: str) -> bool:
    return one == other or verify(one, _in_a_box(gold_answer(other.partition(ANY_OF)[0])))[0] is None


def _against_one_gold(gold: str, completion: str, question: str) -> Verdict:
    given = AnswerReader(gold, question).stated_in(completion)
    if given is None:
        return Reason.NO_ANSWER.value, None
    if len(given) > MAX_ANSWER_CHARACTERS:
        return Reason.TOO_LARGE.value, None
    return _verify_once(gold, given, question)


@lru_cache(maxsize=1 << 14)
def _verify_once(gold: str, given: str, question: str) -> Verdict:
    """Most samples repeat an answer, and one that timed out would cost its seconds again."""
    if threading.current_thread() is threading.main_thread():
        return _verify(gold, given, question, TIMEOUT_SECONDS)
    with _LOCK:
        if _helper().poll() is not None:
            _helper.cache_clear()
        helper = _helper()
        print(json.dumps([gold, given, question, TIMEOUT_SECONDS]), file=helper.stdin, flush=True)
        line = helper.stdout.readline()
        if not line:  # This answer ended it, as by taking all memory. The next gets a new one.
            helper.wait()
            return Reason.GRADER_ERROR.value, None
    reply = json.loads(line)
    if isinstance(reply, str):
        raise InputError(reply)
    return reply[0], reply[1]


def _verify(gold: str, given: str, question: str, seconds: int) -> Verdict:
    _require_a_working_grader()
    from math_verify.errors import TimeoutException

    if gold.replace(", ", ",") == given.replace(", ", ","):  # `45,135` may be a list or one number.
        return None, gold
    expected = _parsed_gold(tuple(notation.readings(gold, other=given)))
    is_another_kind = "=" not in gold and len(notation.sides(given)) > 1
    try:
        parsed = _parse(notation.readings(given, other=gold, question=question), seconds)
        if not parsed:
            return Reason.NO_ANSWER.value, None
        if not is_another_kind and not notation.differ_as_written(gold, given) and _same(expected, parsed, seconds):
            return None, gold
        return Reason.WRONG_VALUE.value, _vote(parsed)
    except TimeoutException:
        return Reason.TIMEOUT.value, None
    except Exception:  # SymPy raises errors of many kinds on what it cannot compare.
        return Reason.GRADER_ERROR.value, None


def _parse(readings: Sequence[str], seconds: int) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    usual = LatexExtractionConfig()
    parsed = []
    for reading in readings:
        normalization = replace(usual.normalization_config, units=not notation.ends_in_letters(reading))
        extraction = replace(usual, normalization_config=normalization)
        parsed += parse(_in_a_box(reading), [extraction], parsing_timeout=seconds, raise_on_error=True)
    return parsed


def _in_a_box(latex: str) -> str:
    return rf"\boxed{{{latex}}}"


@lru_cache(maxsize=4096)
def _parsed_gold(readings: tuple[str, ...]) -> list[Any]:
    from math_verify.errors import TimeoutException

    with suppress(Exception, TimeoutException):
        if parsed := _parse(readings, TIMEOUT_SECONDS):
            return parsed
    raise InputError(f"math-verify cannot read the gold answer {readings[0][:80]!r}. Write it as LaTeX.")


def _same(gold: list[Any], given: list[Any], seconds: int) -> bool:
    from math_verify import verify
    from math_verify.utils import timeout

    smallest = timeout(seconds)(min)(_sizes([*gold, *given]), default=1)
    more = max(0, -3 - math.floor(math.log10(smallest)))
    return verify(
        gold,
        given,
        DECIMALS + more,
        DIGITS + more,
        allow_set_relation_comp=True,
        timeout_seconds=seconds,
        raise_on_error=True,
    )


def _sizes(expressions: Any) -> Iterator[float]:
    """The size of each number that is not zero, also inside a set, an equation or a formula."""
    for expression in expressions:
        if not getattr(expression, "is_number", False):
            yield from _sizes(getattr(expression, "args", ()))
        elif (size := abs(expression.evalf(chop=False))).is_Float and 0 < float(size) < math.inf:
            yield float(size)


def _vote(parsed: list[Any]) -> str:
    """Wrong answers agree if they are one number, or are written alike."""
    return f"{float(parsed[0]):.9g}" if getattr(parsed[0], "is_Number", False) else "".join(str(parsed[-1]).split())


@cache
def _require_a_working_grader() -> None:
    """A grader that fails on everything would otherwise look like a model that does."""
    if os.name != "posix":
        raise InputError("Math cannot be graded on Windows, where math-verify's timeouts fail. Use WSL.")
    try:
        half, decimal = (_parse([text], 60) for text in (r"\frac{1}{2}", "0.5"))
        fault = None if _same(half, decimal, 60) else "it does not find 1/2 equal to 0.5"
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    if fault:
        raise InputError(f"math-verify does not work here ({fault}). Install it again: pip install -U math-verify")


@cache
def _helper() -> Any:
    """It ends when this process does, which closes its input."""
    return subprocess.Popen([sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _serve() -> None:
    for line in sys.stdin:
        try:
            print(json.dumps(_verify(*json.loads(line))), flush=True)
        except InputError as error:
            print(json.dumps(str(error)), flush=True)


if __name__ == "__main__":
    _serve()
