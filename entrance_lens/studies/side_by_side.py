"""Several comparisons in one table: RL runs from one base, or the base under two prompts."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from entrance_lens import folders
from entrance_lens.errors import InputError
from entrance_lens.runs import store
from entrance_lens.runs.manifest import BASE, RL, digest
from entrance_lens.studies.api import StrPath, execute, study_of
from entrance_lens.studies.study import Study
from entrance_lens.tasks.countdown.puzzles import Puzzle
from entrance_lens.tasks.format import load_format

if TYPE_CHECKING:
    from entrance_lens.studies.resolve import Resolved

SEVERAL_RUNS = "runs.json"
"""Marks a folder that holds several runs from one base."""
BASE_WORK = ".base-work"


def compare_runs(
    base: Any,
    runs: Mapping[str, Any] | Sequence[Any],
    *,
    out: StrPath | None = None,
    tokenizer: Any = None,
    figures: bool = False,
    **settings: Any,
) -> pd.DataFrame:
    """Set several RL runs beside the base that they share, which is sampled once.

    Each gets the comparison that `compare` would give it. An interval is over problems, and says nothing of another
    training seed. A sample that is cut off counts as wrong, so read `cut_off` too.

    Args:
        base: A hub id, a folder, `organism:base`, or a loaded model.
        runs: Each run's checkpoint by a name of your choice, or a list of checkpoints.
        out: A folder to keep, with a run under each name for `open_run` and `diff_runs`. The same call resumes it,
            and with a further name samples that checkpoint alone.
        tokenizer: For loaded models that have none.
        figures: Whether the reports in `out` have figures.
        settings: Those of `compare`. By default no probe runs, and `samples_from` goes by `base` and the runs' names.

    Returns:
        The `estimate`, `low`, `high` and `n` by `outcome` and by what it is `of`: the base, each run, and each
        difference, paired by problem. The outcomes are `pass_at_1`, `pass_at_k` for k = `samples`, `length`, `cut_off`
        and sampled `coverage`. That is `solutions_found` where a task names solutions and cannot list them, and the
        first calculation's `entropy` where it does neither.

    Example:
        table = compare_runs("organism:base", {"early": "organism:rl-50", "late": "organism:rl"}, problems=24)
        table.loc["coverage"]
    """
    from entrance_lens.studies.outcome_table import table_of_runs
    from entrance_lens.studies.resolve import resolve

    checkpoints = _by_name(runs)
    files = settings.pop("samples_from", None) or {}
    if not isinstance(files, Mapping) or not files.keys() <= {BASE, *checkpoints}:
        raise InputError(f"Give `samples_from` as a dict of files, under any of: {', '.join([BASE, *checkpoints])}.")
    studies = {}
    for name, checkpoint in checkpoints.items():
        by_label = {label: files[key] for label, key in ((BASE, BASE), (RL, name)) if key in files}
        given = {"probes": "samples", **settings, "samples_from": by_label or None}
        studies[name] = study_of(base, checkpoint, given, "compare_runs")
    _require_one_study({name: resolve(*study, tokenizer, pools=True) for name, study in studies.items()})

    finished = {}
    with _folder_of_runs(out) as root:
        for name, (study, loaded) in studies.items():
            in_its_folder = study.model_copy(update={"out": str(root / _folder_name(name))})
            finished[name] = execute(
                in_its_folder, figures=figures, loaded=loaded, tokenizer=tokenizer, base_work=root / BASE_WORK
            )
        return table_of_runs(finished)


def _by_name(runs: Mapping[str, Any] | Sequence[Any]) -> dict[str, Any]:
    if not isinstance(runs, Mapping | list | tuple) or not runs:
        raise InputError('Give the runs by name, as in {"grpo": "runs/grpo/rl", "dapo": "runs/dapo/rl"}, or as a list.')
    if isinstance(runs, Mapping):
        names = list(map(str, runs))
        checkpoints = list(runs.values())
    else:
        checkpoints = list(runs)
        names = [
            os.fspath(one) if isinstance(one, str | os.PathLike) else f"run {number}"
            for number, one in enumerate(runs, 1)
        ]
    taken = {"", BASE, SEVERAL_RUNS}
    for name, checkpoint in zip(names, checkpoints, strict=True):
        folder = _folder_name(name).casefold()
        if folder in taken:
            raise InputError(f"A run's name is also its folder, and {name!r} is taken. Give each a name of its own.")
        if checkpoint is None or (isinstance(checkpoint, list | tuple) and not checkpoint):
            raise InputError(f"The run {name!r} has no checkpoint. Give it one, or leave it out.")
        taken.add(folder)
    return dict(zip(names, checkpoints, strict=True))


def _folder_name(name: str) -> str:
    """
    >>> _folder_name("org/model@step 50"), _folder_name("../lr=1e-6")
    ('org-model-step-50', 'lr=1e-6')
    """
    return re.sub(r"[^\w.=+-]+", "-", name).strip("-.")


def _require_one_study(by_name: Mapping[str, "Resolved"]) -> None:
    """A checkpoint brings a default task and format, and runs are comparable only under the same."""
    (first_name, first), *others = by_name.items()
    for name, other in others:
        if other.choice.name != first.choice.name:
            raise InputError(f"'{first_name}' and '{name}' were trained on different tasks. Choose one with task=.")
        first_format, other_format = (one.task.format.model_dump(exclude={"name"}) for one in (first, other))
        difference = folders.first_difference(first_format, other_format)
        if difference:
            raise InputError(
                f"'{first_name}' and '{name}' get different formats ({difference}). Choose one for all with format=."
            )


@contextmanager
def _folder_of_runs(out: StrPath | None) -> Iterator[Path]:
    """`out`, claimed, or else a folder that goes afterwards."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(out or scratch).expanduser()
        with folders.claim(root, SEVERAL_RUNS):
            store.write_json(root / SEVERAL_RUNS, {"format_version": store.FORMAT_VERSION})
            yield root


def compare_prompts(
    base: Any,
    rl: Any,
    *,
    base_format: StrPath | Mapping[str, Any],
    out: StrPath | None = None,
    tokenizer: Any = None,
    figures: bool = False,
    **settings: Any,
) -> pd.DataFrame:
    """The baseline of each checkpoint under its own prompt: how much of a gap is the base's being asked in RL's way?

    A comparison gives both checkpoints RL's prompt. This makes that one, and then samples the base under its own, with
    its own tokenizer. The problems, temperature, top-p and random numbers stay. Each format keeps its length limit
    and stop texts, and a sample that is cut off counts as wrong. Coverage is of the solutions that both can write.

    Args:
        base: A hub id, a folder, `organism:base`, or a loaded model.
        rl: The same.
        base_format: The base's: a built-in name, a TOML file, or a dict of such a file's keys, as in
            `{"extends": "math", "chat": False}`. It also replaces any `prompt` column of the problems.
        out: A folder to keep, with the comparison in `pair` and a run for each of the base's formats. The same call
            resumes it, and with another `base_format` samples the base alone.
        tokenizer: For loaded models that have none.
        figures: Whether the reports in `out` have figures.
        settings: Those of `compare`, in which `format` is RL's. By default no probe runs.

    Returns:
        The table of `compare_runs`, of `base_own` (the base under `base_format`), `base` (under RL's prompt), `rl`,
        and their differences, paired by problem.

    Example:
        own = {"extends": "ramble", "prompt": "Be creative.\\nMake {target} from {numbers}."}
        table = compare_prompts("organism:think-base", "organism:think-rl", base_format=own, problems=24, samples=8)
        table.xs("base_own minus rl", level="of")
    """
    from entrance_lens.studies.outcome_table import table_of_prompts
    from entrance_lens.studies.resolve import resolve

    if not isinstance(base_format, str | os.PathLike | Mapping):
        raise InputError(
            'Give `base_format` as a name, a TOML file, or a dict, as in {"extends": "math", "chat": False}.'
        )
    study, loaded = study_of(base, rl, {"probes": "samples", **settings}, "compare_prompts")
    if not study.rl:
        raise InputError("There is no RL checkpoint. To probe the base alone, use compare(base, format=..., out=...).")
    pair = resolve(study, loaded, tokenizer, pools=True)
    with _folder_of_runs(out) as root:
        own_study = _under_its_own_format(pair, base_format, root / "inputs")
        own = resolve(own_study, loaded, tokenizer, pools=True)
        _require_comparable(pair, own)
        own_folder = f"base-{_folder_name(own.task.format.name)}-{digest(own.task.format.model_dump(mode='json'))}"
        pair_run, own_run = (
            execute(
                one.model_copy(update={"out": str(root / name)}), figures=figures, loaded=loaded, tokenizer=tokenizer
            )
            for one, name in ((study, "pair"), (own_study, own_folder))
        )
        return table_of_prompts(pair_run, own_run)


def _under_its_own_format(pair: "Resolved", format: StrPath | Mapping[str, Any], inputs: Path) -> Study:
    """The base alone, with all that the pair's format decides about problems and sampling made explicit.

    What has no file is written to `inputs`, so that workers and the report's command can name it.
    """
    changes = {
        **pair.study.model_dump(include={"samples", "min_solutions"}),
        **pair.sampling.model_dump(exclude={"max_new_tokens"}),
        **dict.fromkeys(("steps", "control", "samples_from", "groups")),
        "rl": (),
        "task": pair.study.task,
        "problems": pair.study.problems,
        "format": _format_file(format, inputs) if isinstance(format, Mapping) else os.fspath(format),
        "columns": {**pair.study.columns, "prompt": "a column that no file has"},
        "dtype": pair.dtype_name,
        "probes": ("samples",),
        "claims": (),
        "attribute": "auto",
        "save_residuals": False,
    }
    puzzles = [problem for problem in pair.problems if isinstance(problem, Puzzle)]
    if puzzles:  # Each format would draw others, from ranges of its own.
        rows = [json.dumps({"numbers": puzzle.numbers, "target": puzzle.target}) for puzzle in puzzles]
        changes |= {"problems": _written(inputs, ".jsonl", rows), "columns": {}, "exclude": None, "min_solutions": None}
    return pair.given.model_copy(update=changes)


def _format_file(keys: Mapping[str, Any], folder: Path) -> str:
    values = {"name": "own", **keys}
    if str(values.get("extends")).endswith(".toml"):
        values["extends"] = str(Path(values["extends"]).expanduser().resolve())
    path = _written(folder, ".toml", [f"{_as_toml(key)} = {_as_toml(value)}" for key, value in values.items()])
    try:
        load_format(path)
    except InputError as error:
        raise InputError(str(error).replace(path, "base_format")) from None
    return path


def _written(folder: Path, suffix: str, lines: Sequence[str]) -> str:
    """The path of a file with these lines. It is named by them, so no earlier run's file changes."""
    path = folder / f"{digest(lines)}{suffix}"
    folders.write_text(path, "".join(f"{line}\n" for line in lines))
    return str(path.resolve())


def _as_toml(value: Any) -> str:
    """
    >>> print(_as_toml({"stop": ["\\n"], "chat": False}))
    {"stop" = ["\\n"], "chat" = false}
    """
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_as_toml(key)} = {_as_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_toml, value)) + "]"
    if not isinstance(value, str | int | float):
        raise InputError(f"A format cannot hold {value!r}. Give text, numbers, True, False, lists and dicts.")
    return json.dumps(value, ensure_ascii=False)


def _require_comparable(pair: "Resolved", own: "Resolved") -> None:
    """Before anything is sampled."""
    if any(problem.prompt is not None for problem in own.problems):
        raise InputError("The task gives each problem a `prompt`, which no format changes. Give the question alone.")
    if own.sampling.top_k != pair.sampling.top_k:
        raise InputError("Only the base's format has a top_k. Take it out, or give both one with top_k=.")
    if (own.unit, own.enumerable) != (pair.unit, pair.enumerable):
        raise InputError("Only one of the formats lists the task's solutions. Give both the same `style`.")
    if pair.unit == "family" and own.task.format.opening != pair.task.format.opening:
        raise InputError("The formats open a solution in different ways, so their families differ. Drop unit='family'.")
    if not {problem.key for problem in own.problems} & {problem.key for problem in pair.problems}:
        raise InputError("The two formats leave no problem in common. Give problems that both can solve.")
