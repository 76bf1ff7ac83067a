"""A task and its problems, for an experiment of one's own with the engine."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from entrance_lens.analysis.naming import words
from entrance_lens.errors import InputError
from entrance_lens.progress import say
from entrance_lens.studies.problems import choose_problems, with_min_solutions
from entrance_lens.studies.study import Study
from entrance_lens.tasks.catalogue import TaskChoice
from entrance_lens.tasks.files.columns import Columns
from entrance_lens.tasks.files.problem_files import problem_columns, problem_in
from entrance_lens.tasks.format import Format, load_format
from entrance_lens.tasks.task import Problem, Task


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
        min_solutions: Leave out problems with fewer canonical solutions.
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
