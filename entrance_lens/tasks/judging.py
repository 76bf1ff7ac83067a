"""Judging many completions, a chunk at a time, in this process or in several."""

import itertools
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar

from entrance_lens.tasks.catalogue import TaskChoice
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.format import Format
from entrance_lens.tasks.task import Judgement, Problem, Task, TooManySolutions
from entrance_lens.tasks.text.answers import OTHER_RULE, has_several_answers, is_in_a_thought, through_last_whole_answer

FIELDS = (
    *("correct", "reason", "entrance", "answer_opening", "first_calculation", "canonical", "distinct", "answer"),
    "solving_opening",
)
OTHER_FIELDS = ("correct", "canonical", "distinct")
T = TypeVar("T")


@lru_cache(maxsize=8)
def _task(choice: TaskChoice, format: Format) -> Task:
    return choice.make(format)


def verdict(
    task: Task,
    problem: Problem,
    completion: str,
    truncated: bool,
    starts_in_a_thought: bool = False,
    *,
    judge: Callable[[Problem, str], Judgement] | None = None,
    out_of_context: bool = False,
) -> Judgement:
    """The one rule for a completion that may have been cut off: a whole answer counts, and otherwise it is unknown.

    Without a `judge`, it is as much of a judgement as needs no list of solutions.
    """
    judge = judge or task.verify
    format = task.format
    if not truncated or format.has_ended(completion):
        return judge(problem, completion)
    if format.marks_answers:
        thinks = starts_in_a_thought or is_in_a_thought(format.prefill)
        if answered := through_last_whole_answer(completion, starts_in_a_thought=thinks):
            return judge(problem, answered)
    as_it_stands = judge(problem, completion)
    if format.finite and not as_it_stands.correct and not _starts_a_solution(task, problem, completion):
        return as_it_stands
    return as_it_stands.cut_off(Reason.OUT_OF_CONTEXT if out_of_context else Reason.TRUNCATED)


def _starts_a_solution(task: Any, problem: Problem, text: str) -> bool:
    """In a finite format any other text is wrong, however it would go on."""
    start = "".join(text.split())
    try:
        return any("".join(solution.split()).startswith(start) for solution in task.texts(problem))
    except TooManySolutions:
        return True


def judge_chunk(choice: TaskChoice, format: Format, chunk: Sequence[tuple[Problem, str, bool]]) -> list[list[Any]]:
    """A column for each of `FIELDS`, and for each of `OTHER_FIELDS` under the other rule for which answer counts.

    Problems are not solved here, so families are left to the caller.
    """
    task = _task(choice, format)
    judged = by_other_rule = [verdict(task, *row) for row in chunk]
    if format.marks_answers and task.traits.reads_answers:
        other = _task(choice, format.counting(OTHER_RULE[format.counted_answer]))
        by_other_rule = [
            verdict(other, *row) if row[2] or has_several_answers(row[1]) else first_verdict
            for row, first_verdict in zip(chunk, judged, strict=True)
        ]
    columns = ((judged, FIELDS), (by_other_rule, OTHER_FIELDS))
    return [[getattr(one, field) for one in judgements] for judgements, fields in columns for field in fields]


def solve_chunk(
    choice: TaskChoice, format: Format, chunk: Sequence[Problem]
) -> list[list[tuple[str, str, str]] | None]:
    """Each problem's units, or None if it has too many numbers or solutions to list."""
    task: Any = _task(choice, format)

    def units(problem: Problem) -> list[tuple[str, str, str]] | None:
        try:
            return sorted(task.units(problem))
        except TooManySolutions:
            return None

    return list(map(units, chunk))


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


class Workers:
    """Processes are started only once there is a third piece of work."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def map(self, function: Callable[[Any], T], work: Iterable[Any]) -> Iterator[T]:
        """In order, with only a few pieces of work in memory."""
        waiting: deque[Future[T]] = deque()
        for number, piece in enumerate(work):
            if self._pool is None and (number < 2 or self.count == 1):
                yield function(piece)
                continue
            context = multiprocessing.get_context("spawn")
            self._pool = self._pool or ProcessPoolExecutor(self.count, context, initializer=_end_with_parent)
            waiting.append(self._pool.submit(function, piece))
            if len(waiting) > 2 * self.count:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _end_with_parent() -> None:
    """A parent that is killed cannot stop its workers, so each watches for that itself."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
