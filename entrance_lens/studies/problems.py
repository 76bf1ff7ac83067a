"""The problems that a study or an experiment of one's own runs on, with a count of each kind that is left out."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, cast

from entrance_lens.analysis.naming import words
from entrance_lens.errors import InputError
from entrance_lens.progress import say
from entrance_lens.studies.study import MAX_PROBLEMS, Study
from entrance_lens.tasks.catalogue import TaskChoice
from entrance_lens.tasks.files.columns import Columns
from entrance_lens.tasks.files.problem_files import ProblemFile, problem_columns, problem_in, read_problems
from entrance_lens.tasks.format import Format, load_format
from entrance_lens.tasks.task import DEFAULT_UNIT, Enumerable, Problem, Task, TooManySolutions

MOST_DRAWN = 5_000
"""For each problem that is wanted, since a task may generate without end and none be fit to study."""


class TooFewProblems(InputError):
    """The format cannot generate as many as were asked for."""


def counted_solutions(study: Study) -> str:
    """What `min_solutions` counts. Spellings count only in a study of another unit than distinct solutions."""
    return DEFAULT_UNIT if study.unit in (None, DEFAULT_UNIT) else "canonical"


def with_min_solutions(task: Task, study: Study) -> Study:
    """If the study does not say, generated problems get the format's minimum, or the highest that leaves enough."""
    if study.min_solutions and study.min_solutions > 1 and not isinstance(task, Enumerable):
        raise InputError("This task lists no solutions, so they cannot be counted. Drop --min-solutions.")
    if study.min_solutions or not isinstance(study.problems, int):
        return study
    for least in range(task.format.size.min_solutions, 1, -1):
        with suppress(TooFewProblems):
            choose_problems(task, preferred := study.model_copy(update={"min_solutions": least}))
            return preferred
    return study


def choose_problems(task: Task, study: Study, counted: str | None = None) -> tuple[list[Problem], dict[str, int]]:
    source = study.problems
    least = study.min_solutions or 1
    counted = counted or counted_solutions(study)
    trained_on = set(map(task.identity, read_problems(study.exclude, task, study.columns))) if study.exclude else set()
    given: Iterable[Problem]
    if isinstance(source, str | ProblemFile):
        given = read_problems(source, task, study.columns)
        wanted = study.limit
    elif task.traits.generates:
        wanted = min(source, study.limit or source)
        given = task.held_out(wanted, study.seed)
    else:
        raise InputError("This task generates no problems. Give a file with --problems.")

    counts = {"studied": 0, "unsolvable": 0, "duplicates": 0, "excluded": 0, "too_large": 0}
    counts |= {"with_too_few_solutions": 0} if least > 1 else {}
    chosen = []
    seen = dict[object, Problem]()
    enumerable = isinstance(task, Enumerable)
    for problem in islice(given, wanted * MOST_DRAWN if isinstance(source, int) and wanted else None):
        if (identity := task.identity(problem)) in trained_on or identity in seen:
            counts["excluded" if identity in trained_on else "duplicates"] += 1
        elif enumerable and (fault := _fault(cast(Enumerable, task), problem, least, counted)):
            counts[fault] += 1
        else:
            chosen.append(problem)
        if identity in seen:
            task.check_repeat(problem, seen[identity])
        seen.setdefault(identity, problem)
        if len(chosen) == wanted:
            break
        if len(chosen) > MAX_PROBLEMS:
            raise InputError(f"A study takes at most {MAX_PROBLEMS:,} problems, and there are more. Add --limit N.")
    if isinstance(source, int) and len(chosen) != wanted:
        enough = f" with {least} or more {counted} solutions" if least > 1 else ""
        raise TooFewProblems(
            f"Only {len(chosen)} solvable held-out problems{enough} were found in the format '{task.format.name}', "
            f"and {source} were asked for. Ask for fewer, or widen what the task draws from, such as the format's "
            "[problems] ranges."
        )
    if not chosen and counts.get("with_too_few_solutions"):
        raise InputError(f"No problem has {least} or more {counted} solutions. Lower --min-solutions.")
    if not chosen:
        raise InputError(
            f"No problem is left to study: {counts['excluded']} are excluded, {counts['too_large']} are too large to "
            f"list, and {counts['unsolvable']} have no solution that the format '{task.format.name}' can write. "
            "Check the problems and the format."
        )
    return chosen, counts | {"studied": len(chosen)}


def _fault(task: Enumerable, problem: Problem, least: int, counted: str) -> str | None:
    try:
        solutions = task.solutions(problem)
    except TooManySolutions:
        return "too_large"
    if not any(solution.family for solution in solutions):
        return "unsolvable"
    return "with_too_few_solutions" if len({getattr(solution, counted) for solution in solutions}) < least else None


def load_task(task: Any, format: Format | str | os.PathLike[str] | None = None, *, entrance: str | None = None) -> Task:
    r"""A task as `compare` takes it, in a format. Without one it has its own, which for Countdown is `think`.

    `task.judge(problem, completion)` verifies a completion, and `hooks.make_prompt` makes a problem's prompt.

    Args:
        task: `countdown`, `math`, `text`, `paths`, or your own, as an object or `FILE.py:NAME`.
        format: A built-in name, a TOML file, or a result of `load_format`.
        entrance: A regular expression whose first match is the entrance.

    Example:
        task = load_task("math")
        (problem,) = load_problems(task, [{"problem": "What is 6 * 7?", "answer": "42"}])
        task.judge(problem, r"It is \boxed{42}.").correct
    """
    choice = TaskChoice(task, entrance)
    if format is None:
        return choice.make(choice.default_format())
    return choice.make(format if isinstance(format, Format) else load_format(os.fspath(format)))


def load_problems(
    task: Task,
    problems: int | str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    *,
    seed: int = 0,
    limit: int | None = None,
    min_solutions: int | None = None,
    columns: Mapping[str, str] = {},
) -> list[Problem]:
    """So many held-out problems, or those of a file or hub data set, or one for each of your rows.

    A number or a file gives the problems that a study would take, and says how many it leaves out.

    Args:
        task: From `load_task`.
        problems: How many to generate, a file or hub data set, or a list of dicts.
        seed: For generated ones.
        limit: Take only the first so many.
        min_solutions: Leave out problems with fewer distinct solutions.
        columns: The file's own name for each of the task's fields.

    Example:
        load_problems(load_task("countdown", "steps"), 50, seed=1)
    """
    if not isinstance(problems, int | str | os.PathLike):
        rows = list(problems)[:limit]
        if min_solutions or not all(isinstance(row, Mapping) for row in rows):
            raise InputError("Rows are a list of dicts, and are all taken, so they go with no min_solutions.")
        return [problem_in(row, task, Columns(problem_columns(task), columns)) for row in rows]
    given = {"problems": problems, "seed": seed, "limit": limit, "min_solutions": min_solutions, "columns": columns}
    study = Study.parse({"base": "none", "rl": [], **given}, "load_problems")
    chosen, counts = choose_problems(task, with_min_solutions(task, study))
    if left_out := [f"{count} {words(kind)}" for kind, count in counts.items() if count and kind != "studied"]:
        say(f"Left out: {', '.join(left_out)}.")
    return chosen
