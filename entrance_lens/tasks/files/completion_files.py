"""Files of completions that were sampled elsewhere: whose they are, and of which problem."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from entrance_lens.errors import InputError
from entrance_lens.tasks.files import file_lists
from entrance_lens.tasks.files.columns import Columns, lookup
from entrance_lens.tasks.files.completion_rows import (
    COLUMNS,
    completions_in,
    has_completions,
    in_usual_columns,
    is_qwens,
)
from entrance_lens.tasks.files.problem_files import ProblemIndex, problem_columns, problem_in
from entrance_lens.tasks.files.rows import CutOff, Rows, read_rows
from entrance_lens.tasks.math.grading import same_gold
from entrance_lens.tasks.math.math_task import Math, gold_text
from entrance_lens.tasks.task import Problem, Task
from entrance_lens.tasks.text.text_task import TextProblem, TextTask


class FileRow(NamedTuple):
    file: str
    place: str
    row: Any


class Completion(NamedTuple):
    checkpoint: str
    problem: Problem
    text: str
    truncated: bool
    recorded: bool | None
    """The file's own label, if it has one."""
    place: str
    member: str | None
    """Which of a thicket's adapters wrote it."""
    ids: tuple[int, ...] | None


class CompletionFiles:
    """Iterates over the completions of some files. Rows of one problem get one object, however they spell it.

    With a `checkpoint`, all completions are that one's. With `partial`, a file that is cut off is read up to there.
    The files are read once.
    """

    def __init__(
        self,
        sources: Sequence[str],
        task: Task,
        renamed: Mapping[str, str],
        problems: str | None,
        *,
        checkpoint: str | None = None,
        partial: bool = False,
    ) -> None:
        self.files = file_lists.checkpoint_of_each(sources)
        self.task = task
        self.checkpoint = checkpoint
        self.partial = partial
        # A recorded reward stands in where the kit has no verifier of its own.
        rewards = {"reward": ()} if isinstance(task, TextTask) and not task.traits.reads_answers else {}
        self.columns = Columns(problem_columns(task) | COLUMNS | rewards, renamed)
        self.problems: dict[object, Problem] = {}
        self.failed_requests = self.empty = self.other_rows = 0
        self.notes = list(file_lists.missing_shards(list(self.files)))
        self.files_by_checkpoint: dict[str, dict[str, None]] = defaultdict(dict)
        self.rows = self._all_rows()
        self._passed_over: list[str] = []
        self._first_places: dict[tuple[str, str, str, str], str] = {}
        self._names: dict[str, str] = {}
        self._spelled: dict[str, Problem] = {}
        listed = read_rows(problems, list(self.columns)) if problems else None
        self._index = listed and ProblemIndex(listed, task, self.columns, self._own_problem)

    def __iter__(self) -> Iterator[Completion]:
        for found in self.rows:
            try:
                yield from self._in_row(found)
            except InputError as error:
                raise InputError(f"{found.place}: {error}") from None

    def first_row(self) -> Any:
        """It is still among the `rows` afterwards."""
        first = next(self.rows)
        self.rows = itertools.chain([first], self.rows)
        return first.row

    def checkpoint_of(self, found: FileRow) -> str:
        """By the user's word, or else the row's, or else its file's name."""
        in_column = self.columns.get(found.row, "checkpoint")
        by_file = self.files[found.file]
        model = lookup(found.row, "evaluated_model") if file_lists.is_named_by_inspect(found.file) else None
        name = self.checkpoint or self._one_name("" if in_column is None else str(in_column))
        name = name or (f"{by_file}/{model}" if model else by_file)
        self.files_by_checkpoint[name][found.file] = None
        return name

    def _all_rows(self) -> Iterator[FileRow]:
        first_in_qwens_run: dict[tuple[str, str], str] = {}
        repeated = 0
        scorers: dict[str, None] = {}
        for file, place, row in itertools.chain.from_iterable(map(self._rows_of, self.files)):
            if is_qwens(row):
                first_file = first_in_qwens_run.setdefault((file_lists.qwen_run_of(file), str(row["idx"])), file)
                if first_file != file:
                    repeated += 1
                    continue
            if isinstance(row, dict) and "recorded_by" in row:
                scorers[str(row["recorded_by"])] = None
            yield FileRow(file, place, row)
        if len(self._passed_over) == len(self.files):
            raise InputError(f"None of the files, such as {self._passed_over[0]}, holds completions or counts.")
        if self._passed_over:
            self.notes.append(f"Passed over, since they hold no samples: {', '.join(self._passed_over)}.")
        if repeated:
            self.notes.append(f"{repeated:,} rows are in several shards of one run, and are read once.")
        if scorers:
            self.notes.append(f"The labels in the files are from {' and '.join(scorers)}.")
        self.notes += (
            f"The checkpoint '{name}' is pooled from {len(files)} files, such as {' and '.join(list(files)[:2])}."
            for name, files in self.files_by_checkpoint.items()
            if len(files) > 1 and not self.checkpoint
        )

    def _rows_of(self, file: str) -> Iterator[FileRow]:
        """Among other files, a JSON file of one object with no samples is taken for settings or results."""
        rows = in_usual_columns(self._rows_until_cut(file))
        first_two = list(itertools.islice(rows, 2))
        if not first_two:
            raise InputError(f"{file} holds no completions.")
        is_one_object = file.endswith(".json") and len(first_two) == 1
        if is_one_object and len(self.files) > 1 and not _has_samples(first_two[0][1], self.columns):
            self._passed_over.append(file)
            return
        for place, row in itertools.chain(first_two, rows):
            yield FileRow(file, place, row)

    def _rows_until_cut(self, file: str) -> Rows:
        try:
            yield from read_rows(file, list(self.columns))
        except CutOff as cut:
            if not self.partial:
                raise
            self.notes.append(f"The file is cut off at {cut.place}, and only the rows before it are read.")

    def _in_row(self, found: FileRow) -> Iterator[Completion]:
        _, place, row = found
        if _is_failed_request(row, self.columns):
            self.failed_requests += 1
            return
        written = list(completions_in(row, self.columns))
        problem = self._problem(row)
        if problem is None:
            self.other_rows += 1
            return
        name = self.checkpoint_of(found)
        self._refuse_repeats(row, name, place)
        for text, truncated, recorded, member, ids in written:
            self.empty += not text.strip()
            yield Completion(name, problem, text, truncated, recorded, place, member and self._one_name(member), ids)

    def _refuse_repeats(self, row: Any, checkpoint: str, place: str) -> None:
        """Two samples may well have one text, so only a server's id for a response can show that one is repeated."""
        response = lookup(row, "response.body") or row
        identity = lookup(response, "id")
        choices = lookup(response, "choices")
        if identity is None or not isinstance(choices, list):
            return
        for choice in choices:
            if (index := lookup(choice, "index")) is None:
                continue
            key = (checkpoint, str(identity), str(index), str(hash(repr(choice))))
            if key in self._first_places:
                raise InputError(
                    f"sample {index} of the response '{identity}' is repeated from {self._first_places[key]}. A "
                    "repeated sample would lower coverage and narrow the intervals. Remove the repeated rows."
                )
            self._first_places[key] = place

    def _one_name(self, written: str) -> str:
        """Names that differ only in letter case, character forms or a last full stop are one, as first written."""
        name = written.strip().removesuffix(".0")
        return self._names.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)

    def _problem(self, row: Any) -> Problem | None:
        """None for a row that is to be passed over."""
        if self._index:
            return self._index.problem_of(row)
        if isinstance(row, Mapping) and row.keys() >= {"custom_id", "response"} and len(row) <= 4:
            raise InputError("batch output does not hold its problems. Add --problems FILE, with a `custom_id` column.")
        return self._own_problem(row)

    def _own_problem(self, row: Any) -> Problem:
        self._require_one_gold(row)
        spelled = repr([self.columns.get(row, field) for field in self.task.columns])
        if spelled not in self._spelled:
            self._spelled[spelled] = self._one_object(problem_in(row, self.task, self.columns))
        problem = self._spelled[spelled]
        # A user's task finds its gold answer in the row, and two rows of one question may differ in it.
        return replace(problem, row=row) if isinstance(problem, TextProblem) and problem.row else problem

    def _require_one_gold(self, row: Any) -> None:
        """Beside a column that is plainly the gold, one called `answer` is often what was read from the completion."""
        answer = lookup(row, "answer")
        if answer is None or not isinstance(self.task, Math) or "answer" in self.columns.renamed:
            return
        for name in ("ground_truth", "expected_answer", "gold", "gt"):
            gold = lookup(row, name)
            if gold is not None and not same_gold(gold_text(gold), gold_text(answer)):
                raise InputError(f"`answer` and `{name}` differ. Name the gold one with --columns answer=NAME.")

    def _one_object(self, problem: Problem) -> Problem:
        """A question that comes again with another gold answer, as about another picture, is another problem."""
        known = self.problems.setdefault(self.task.identity(problem), problem)
        if isinstance(problem, TextProblem) and not problem.twin and problem.contradicts(known):
            return self._one_object(replace(problem, twin=problem.answer))
        return known


def _has_samples(row: Any, columns: Columns) -> bool:
    has_a_label = any(columns.has(row, field) for field in ("c", "correct"))
    return has_a_label or has_completions(row, columns) or _is_failed_request(row, columns)


def _is_failed_request(row: Any, columns: Columns) -> bool:
    if not (isinstance(row, Mapping) and "custom_id" in row):
        return False
    if isinstance(row.get("response"), Mapping):
        return columns.get(row, "completions") is None and lookup(row, "response.body.output") is None
    return bool(row.keys() & {"error", "response"}) and not has_completions(row, columns)
