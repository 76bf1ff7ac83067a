"""Scoring completions that were sampled elsewhere. No model is loaded, and neither is torch."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field, PositiveInt

from entrance_lens import folders
from entrance_lens.analysis.coverage import POOLED, pooled_solutions
from entrance_lens.analysis.unknown import EACH_REASON, WRONG_EXAMPLES, by_other_rule
from entrance_lens.errors import InputError
from entrance_lens.progress import counted
from entrance_lens.report import telling
from entrance_lens.runs import store
from entrance_lens.runs.manifest import BASE, RL, versions
from entrance_lens.runs.store import Run, labels_for
from entrance_lens.settings import Settings
from entrance_lens.studies.study import AnswerChoice, CoverageUnit, NameOrValue, choose_unit
from entrance_lens.tasks import judging
from entrance_lens.tasks.catalogue import TaskChoice
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.files.columns import ColumnNames
from entrance_lens.tasks.files.completion_files import Completion, CompletionFiles
from entrance_lens.tasks.files.file_lists import base_by_name, in_stretches, in_training_order, step_of
from entrance_lens.tasks.files.label_rows import has_only_labels, labelled_rows
from entrance_lens.tasks.format import Format, load_format
from entrance_lens.tasks.task import UNITS, Enumerable, Problem, Task
from entrance_lens.tasks.text.answers import ends_a_thought_it_did_not_open, through_last_whole_answer

LISTED_CHUNK, OTHER_CHUNK, PROBLEM_CHUNK = 5_000, 400, 40
_NEED_TEXT = ("entrance", "format", "problems", "answer", "unit")
MAX_CHECKPOINTS = 200
MOST_LOGGED_STEPS = 20
"""A log with more, whose steps have other problems, is pooled into stretches."""
STRETCHES = 10
NAMES_SHOWN = 12


class Scoring(Settings):
    files: tuple[str, ...] = Field(min_length=1)
    task: NameOrValue = None
    entrance: str | None = None
    format: str | None = None
    problems: str | None = None
    """The file that batch output refers to by id."""
    columns: ColumnNames = Field(default_factory=dict)
    base: str | None = None
    rl: str | None = None
    checkpoint: str | None = Field(default=None, min_length=1)
    """Take all completions as those of one checkpoint, with this name."""
    answer: AnswerChoice = None
    partial: bool = False
    """Read a file that is cut off as far as it goes."""
    samples: PositiveInt | None = None
    """The n of pass@n and coverage@n. By default, the median number of completions a problem."""
    unit: CoverageUnit = None
    workers: PositiveInt = 1
    out: str | None = None


def score_files(files: Any, *, out: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Score one file of completions, or several. With `out`, a run folder and a report are written there.

    Args:
        files: One path or several: files, folders or patterns.
        out: A new folder.
        settings: The options of `entrance-lens score`: `task`, `entrance`, `format`, `problems`, `columns`, `base`,
            `rl`, `checkpoint`, `answer`, `partial`, `samples`, `unit` and `workers`. docs/scoring.md explains them.

    Example:
        score_files(["before.jsonl", "after.jsonl"], task="math").measures
    """
    names = [os.fspath(file) for file in (files if isinstance(files, list | tuple) else [files])]
    scoring = Scoring.parse({"files": names, "out": out and os.fspath(out), **settings}, "score")
    folder = Path(scoring.out or "").expanduser()
    if scoring.out:
        folders.check_folder(folder, store.MANIFEST)
        if (folder / store.MANIFEST).exists():
            raise InputError(f"{folder} already holds a run, and is left as it is. Choose another --out.")
    run = (Run if scoring.out else _Unsaved)(folder, *_score(scoring))
    if scoring.out:
        from entrance_lens.report.writing import write_report

        with folders.claim(folder, store.MANIFEST):
            store.finish(run)
            write_report(run)
    return run


class _Unsaved(Run):
    """A run with no folder, whose summary is made when it is asked for."""

    @cached_property
    def summary(self) -> dict[str, Any]:
        return json.loads(store.as_json(telling.summary_of(self, telling.all_told(self))))


def _score(scoring: Scoring) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    choice = TaskChoice(scoring.task, scoring.entrance)
    format = load_format(scoring.format) if scoring.format else choice.format_for_scoring()
    task = choice.make(format := format.counting(scoring.answer))
    source = CompletionFiles(
        scoring.files, task, scoring.columns, scoring.problems, checkpoint=scoring.checkpoint, partial=scoring.partial
    )
    if has_only_labels(source.first_row(), source.columns):
        return _score_labels(scoring, source, format)
    lists_solutions = isinstance(task, Enumerable)
    unit = choose_unit(task, scoring.unit, pools=True)
    with judging.Workers(scoring.workers if isinstance(scoring.task, str | None) else 1) as workers:
        judge = partial(judging.judge_chunk, choice, format)
        samples, texts = _judge(source, workers, judge, LISTED_CHUNK if lists_solutions else OTHER_CHUNK)
        samples, labels = _assign_checkpoints(samples, source, scoring.base, scoring.rl)
        seen = set(samples["problem"].unique())
        problems = [problem for problem in source.problems.values() if problem.key in seen]
        tables = {"problems": pd.DataFrame({"problem": [problem.key for problem in problems]})}
        left_out: dict[str, int] = {}
        if lists_solutions:
            tables["solutions"], left_out = _solutions(problems, workers, choice, format)
            samples["family"] = _families(samples, tables["solutions"])
            samples["other_family"] = _families(by_other_rule(samples), tables["solutions"])
    if task.traits.names_solutions:
        samples["family"] = samples["other_family"] = samples["entrance"].where(samples["canonical"].notna())
        tables["solutions"] = _pooled(task, problems, samples[samples["checkpoint"].isin([BASE, RL])])
    manifest = _manifest(scoring, source, format, samples, labels)
    manifest["study"] |= {**choice.describe(task), "unit": unit, "pooled": task.traits.names_solutions or None}
    manifest["problems"] |= left_out
    kept = samples.loc[list(texts), ["checkpoint", "problem", "place", "reason", "answer"]]
    wrong = kept.assign(completion=pd.array(list(texts.values()), "string")).dropna(subset="reason")
    return manifest, tables | {"samples": samples, WRONG_EXAMPLES: wrong}


def _score_labels(
    scoring: Scoring, source: CompletionFiles, format: Format
) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """Counts and labels become samples of which only `correct` is known, so every measure of accuracy applies."""
    for option in _NEED_TEXT:
        if getattr(scoring, option):
            raise InputError(f"These rows have no completions, so --{option} does not apply. Drop it.")
    rows = pd.DataFrame(labelled_rows(source))
    named = rows[["checkpoint", "problem", "place"]].astype("string")
    samples = named.loc[rows.index.repeat(rows["correct"].map(len))].reset_index(drop=True)
    for flag in ("correct", "truncated"):
        samples[flag] = np.concatenate(rows[flag].tolist())
    for unknown in (*judging.FIELDS, "family"):
        if unknown != "correct":
            samples[unknown] = pd.Series(index=samples.index, dtype="string")
    samples.loc[~samples["correct"], "reason"] = Reason.WRONG_VALUE.value
    samples.loc[~samples["correct"] & samples["truncated"], "reason"] = Reason.TRUNCATED.value
    samples, labels = _assign_checkpoints(samples, source, scoring.base, scoring.rl)
    manifest = _manifest(scoring, source, format, samples, labels)
    manifest["study"] |= {"task": "labelled", "entrance": None, "unit": "entropy"}
    manifest["scored"]["labels_only"] = True
    return manifest, {"problems": samples[["problem"]].drop_duplicates(ignore_index=True), "samples": samples}


def _manifest(
    scoring: Scoring, source: CompletionFiles, format: Format, samples: pd.DataFrame, labels: dict[str, str]
) -> dict[str, Any]:
    """All of it that does not depend on the task."""
    sizes = samples.groupby(["checkpoint", "problem"]).size()
    usual = int(sizes.groupby("checkpoint").quantile(0.5, interpolation="lower").min())
    if scoring.samples and scoring.samples > sizes.max():
        raise InputError(f"No problem has {scoring.samples} completions; the most is {sizes.max()}. Lower --samples.")
    return {
        "format_version": store.FORMAT_VERSION,
        "study": {
            "probes": ["samples"],
            "samples": scoring.samples or usual,
            "format": format.model_dump(mode="json", exclude={"sampling"}),
        },
        "scored": {
            "files": [Path(file).name for file in scoring.files],
            "failed_requests": source.failed_requests,
            "empty": source.empty,
            "notes": source.notes,
            "answer": format.counted_answer,
            "named_by_file": set(labels) <= set(source.files.values()),
        },
        "given": scoring.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude={"out", "workers"}),
        "versions": versions(),
        "checkpoints": [{"label": label, "name": name} for name, label in labels.items()],
        "problems": {"studied": samples["problem"].nunique()},
    }


def _judge(
    source: CompletionFiles, workers: judging.Workers, judge: Any, size: int
) -> tuple[pd.DataFrame, dict[int, str]]:
    """The samples, and by row the texts of the first few wrong ones. The rest stay in the user's files."""
    examples = dict[int, str]()
    shown = defaultdict[object, set[Problem]](set)
    first_row = 0
    pending: deque[list[Completion]] = deque()
    thinkers = set[str]()
    before_a_thought_ends = list[bool]()

    def work() -> Iterator[list[tuple[Problem, str, bool]]]:
        for chunk in judging.chunks(source, size):
            pending.append(chunk)
            yield [(one.problem, one.text, one.truncated) for one in chunk]

    parts = []
    for columns in counted("judging completions", workers.map(judge, work()), lambda columns: len(columns[0])):
        checkpoints, problems, _, truncated, recorded, places, members, _ = zip(
            *(chunk := pending.popleft()), strict=True
        )
        reasons = columns[judging.FIELDS.index("reason")]
        for row, (one, reason) in enumerate(zip(chunk, reasons, strict=True), first_row):
            if ends_a_thought_it_did_not_open(one.text):
                thinkers.add(one.checkpoint)
            before_a_thought_ends.append(
                one.truncated and not through_last_whole_answer(one.text, starts_in_a_thought=True)
            )
            problems_shown = shown[one.checkpoint, reason, one.recorded]
            if reason and len(problems_shown) < EACH_REASON and one.problem not in problems_shown:
                problems_shown.add(one.problem)
                examples[row] = one.text.encode(errors="replace").decode()
        first_row += len(chunk)
        keys = {problem: problem.key for problem in set(problems)}
        texts = {"checkpoint": checkpoints, "problem": [keys[problem] for problem in problems], "place": places}
        texts |= dict(zip([*judging.FIELDS, *(f"other_{name}" for name in judging.OTHER_FIELDS)], columns, strict=True))
        texts |= {"member": members} if any(members) else {}
        flags = {name: texts.pop(name) for name in ("correct", "other_correct")}
        flags |= {"truncated": truncated, "recorded": pd.array(recorded, "boolean")}
        parts.append(pd.DataFrame({name: pd.array(values, "string") for name, values in texts.items()} | flags))
    if not parts:
        raise InputError(f"The files hold no completions, and {source.failed_requests} failed requests.")
    samples = pd.concat(parts, ignore_index=True).assign(family=pd.array([None], "string").repeat(sum(map(len, parts))))
    _as_unknown(samples, samples["checkpoint"].isin(thinkers) & np.array(before_a_thought_ends))
    by_label = (samples["reason"] == Reason.NOT_VERIFIED).fillna(False) & samples["recorded"].notna()
    for name in ("correct", "other_correct"):
        samples.loc[by_label, name] = samples.loc[by_label, "recorded"].astype(bool)
    samples["reason"] = samples["reason"].mask(by_label, Reason.WRONG_VALUE.value).mask(samples["correct"])
    return samples, examples


def _as_unknown(samples: pd.DataFrame, in_a_thought: pd.Series) -> None:
    """A template may open the thought, and then only the checkpoint's other completions show that a box is a guess."""
    samples.loc[in_a_thought, ["correct", "other_correct"]] = False
    samples.loc[in_a_thought, ["answer", "canonical", "distinct", "other_canonical", "other_distinct"]] = pd.NA
    samples.loc[in_a_thought, "reason"] = Reason.TRUNCATED.value


def _solutions(
    problems: Sequence[Problem], workers: judging.Workers, choice: TaskChoice, format: Format
) -> tuple[pd.DataFrame, dict[str, int]]:
    solved = workers.map(partial(judging.solve_chunk, choice, format), judging.chunks(problems, PROBLEM_CHUNK))
    solved = counted("listing solutions", solved, len, total=len(problems))
    parts = []
    counts = {"too_large": 0, "unsolvable": 0}
    for chunk, found in zip(judging.chunks(problems, PROBLEM_CHUNK), solved, strict=True):
        rows = [(problem.key, *unit) for problem, units in zip(chunk, found, strict=True) for unit in units or ()]
        parts.append(pd.DataFrame(rows, columns=["problem", *UNITS], dtype="string"))
        counts["too_large"] += found.count(None)
        counts["unsolvable"] += found.count([])
    return pd.concat(parts, ignore_index=True), counts


def _pooled(task: Task, problems: Sequence[Problem], samples: pd.DataFrame) -> pd.DataFrame:
    rows_of = samples.groupby("problem").indices
    pooled = [
        {"problem": problem.key, **row}
        for problem in problems
        for row in pooled_solutions(task.known_solutions(problem), samples.iloc[rows_of.get(problem.key, [])])
    ]
    return pd.DataFrame(pooled, columns=["problem", *UNITS, POOLED])


def _families(samples: pd.DataFrame, solutions: pd.DataFrame) -> pd.Series:
    """A correct completion covers its entrance's family, if its solution is one that the family can write."""
    right = samples.loc[samples["correct"], ["problem", "entrance", "distinct"]]
    stays = pd.MultiIndex.from_frame(right).isin(pd.MultiIndex.from_frame(solutions[["problem", "family", "distinct"]]))
    return right["entrance"][stays].reindex(samples.index)


def _assign_checkpoints(
    samples: pd.DataFrame, source: CompletionFiles, base: str | None, rl: str | None
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The samples, numbered and with labels for their checkpoints' names; and by name the labels, in training order."""
    names = in_training_order(list(samples["checkpoint"].unique()))
    stretch_of = _stretches(samples, names, chosen=[name for name in (base, rl) if name])
    if stretch_of:
        samples = samples.assign(checkpoint=samples["checkpoint"].map(stretch_of))
        names = list(dict.fromkeys(stretch_of.values()))
        source.notes.append(f"The {len(stretch_of):,} steps are pooled into {len(names)} stretches of training.")
    _check_names(names, base, rl)
    are_told_by_their_files = len({tuple(files) for files in source.files_by_checkpoint.values()}) > 1
    if are_told_by_their_files and not base and not stretch_of:
        base = _base_among([name for name in names if name != rl])
    names.sort(key=lambda name: (name == rl, name != base))
    labels = dict(zip(names, labels_for(len(names)), strict=True))
    samples = samples.assign(checkpoint=samples["checkpoint"].map(labels).astype("str"))
    samples.insert(2, "sample", samples.groupby(["checkpoint", "problem"], sort=False).cumcount())
    return samples, labels


def _stretches(samples: pd.DataFrame, names: Sequence[str], chosen: Sequence[str]) -> dict[str, str]:
    """By step, its stretch; or nothing, if the steps stay apart. A step that the user chose always does."""
    if len(names) <= MOST_LOGGED_STEPS or None in map(step_of, names):
        return {}
    first, last = (set(samples.loc[samples["checkpoint"] == name, "problem"]) for name in (names[0], names[-1]))
    if 2 * len(first & last) < min(len(first), len(last)):
        return in_stretches(names, STRETCHES, chosen)
    return in_stretches(names, STRETCHES, [names[0], names[-1], *chosen]) if len(names) > MAX_CHECKPOINTS else {}


def _check_names(names: Sequence[str], base: str | None, rl: str | None) -> None:
    if len(names) > MAX_CHECKPOINTS:
        raise InputError(
            f"There are {len(names)} checkpoints, and at most {MAX_CHECKPOINTS} can be compared. Give fewer, or take "
            "them as one with --checkpoint NAME."
        )
    for name in filter(None, (base, rl)):
        if name not in names:
            raise InputError(f"No checkpoint is called '{name}'. They are: {', '.join(names)}.")
    if base and base == rl:
        raise InputError(f"--base and --rl both name '{base}'. Name two checkpoints.")


def _base_among(names: Sequence[str]) -> str:
    if base := base_by_name(names):
        return base
    listed = ", ".join(f"'{name}'" for name in names[:NAMES_SHOWN]) + ", ..." * (len(names) > NAMES_SHOWN)
    raise InputError(
        f"The names {listed} do not say which is the base. Name it with --base NAME. If the files are shards or "
        "seeds of one checkpoint, add --checkpoint NAME."
    )
