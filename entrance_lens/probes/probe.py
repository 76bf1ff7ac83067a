"""What a probe is: one question, with how to measure it and how to tell it. Built-in ones and the user's are alike."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, get_args

import pandas as pd

from entrance_lens.analysis.claim import Claim
from entrance_lens.drawing.panels import Plot
from entrance_lens.errors import InputError
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run
from entrance_lens.runs.work import require_storable
from entrance_lens.tasks.task import Enumerable, Task
from entrance_lens.user_code import require_plain_name

if TYPE_CHECKING:
    from entrance_lens.measuring.batch import Batch, Step

Subject = Literal["checkpoint", "every_checkpoint", "rl", "pair", "against_base"]
"""The base and the RL checkpoint in turn; those between them too; the RL checkpoint alone; the two together; or each
later checkpoint together with the base."""
Rows: TypeAlias = pd.DataFrame | Iterable[Mapping[str, Any]]
Sentences: TypeAlias = str | Iterable[str] | None


class Requirement(NamedTuple):
    needs: str
    """In words, for the refusal."""
    is_met: Callable[[Task, Sequence[bool]], bool]
    """By a task, and by checkpoints of which these are thickets."""


ONE_SET_OF_LAYERS = Requirement("one set of layers, which a thicket lacks", lambda _, thickets: not any(thickets))

LISTED_SOLUTIONS = Requirement("a task that lists its solutions", lambda task, _: isinstance(task, Enumerable))

VERIFIER = Requirement("a task with a verifier", lambda task, _: task.traits.verifies)

TWO_CHECKPOINTS = Requirement("two checkpoints", lambda _, thickets: len(thickets) > 1)
FINITE_FORMAT = Requirement("a finite format", lambda task, _: task.format.finite)
FREE_TEXT = Requirement("free reasoning", lambda task, _: not task.format.finite)
LAYERS_IN_FREE_TEXT = Requirement(
    ONE_SET_OF_LAYERS.needs, lambda task, thickets: task.format.finite or not any(thickets)
)


def on_request(task: Task, is_small: bool) -> bool:
    return False


def where_cheap(task: Task, is_small: bool) -> bool:
    return is_small and task.format.finite


def after_exact_access(task: Task) -> tuple[str, ...]:
    """In a finite format, verdicts rest on the exact sums of `access`, and so must all that is set beside them."""
    return ("access",) if task.format.finite else ()


class Deferred:
    """The functions of a module that needs torch. It is imported at the first call, so a report never loads it."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments: getattr(import_module(self._module), name)(*arguments)


@dataclass(frozen=True)
class Probe:
    """A question: a measurement that a study stores, resumes and grows, and what its report tells of it.

    `measure` takes a `Batch` and returns rows, each with its case's key under `problem`. They become the table that
    has the probe's name. For several tables, declare them and return a dict of them.

    Args:
        name: Letters, digits and underscores.
        measure: From a `Batch`, its rows. With neither this nor `steps`, a probe only reads others' tables.
        of: `checkpoint` for the base and RL in turn, `every_checkpoint`, `rl`, `pair`, or `against_base` for each later
            checkpoint together with the base.
        plots: Its figures.
        requires: What the task and the checkpoints must offer.
        claims: Those that it judges.

    Example:
        def lengths(batch):
            drawn = hooks.sample(batch.model, [case.prompt for case in batch.cases], 4, batch.sampling)
            return [{"problem": c.key, "tokens": len(s.ids)} for c, group in zip(batch.cases, drawn) for s in group]

        compare(base, rl, out="runs/mine", probes=["default", Probe("lengths", lengths)])
    """

    name: str
    measure: Callable[["Batch"], Rows | Mapping[str, Rows]] | None = None
    _: KW_ONLY

    # How it measures.
    steps: Callable[["Batch"], Iterable["Step"]] | None = None
    """In place of `measure`: from a `Batch` of all problems, it yields each `Step`, and may read `results` between."""
    of: Subject = "checkpoint"
    tables: Mapping[str, str] = field(default_factory=dict)
    """The columns that each of its tables must have, with spaces between. The study adds `checkpoint`."""
    fit: Callable[["Batch"], Rows | Mapping[str, Rows]] | None = None
    """Finds something on every third problem, all at once. `measure` then tests it on the others alone.

    Its rows have no `problem`, and become the table `NAME_fit` of `batch.results`, or the declared tables of a dict.
    """
    unless: Callable[[Run], str | None] = lambda run: None
    """From the results so far, a reason to go without this probe."""
    after: tuple[str, ...] | Callable[[Task], tuple[str, ...]] = ()
    """Built-in probes whose tables it reads, or a function from the task to those. They are run too."""
    settings: tuple[str, ...] = ("samples",)
    """Those that it depends on, of the settings that a stored run may change. Its work is redone when they do."""
    depends: Callable[["Batch"], Mapping[str, Any]] = lambda batch: {}
    """Whatever else decides its rows, such as the name of its method. Its work is redone when that changes."""
    reads_trees: bool = True
    """Whether it reads its cases' trees. In free reasoning those are made from the samples, and change with them."""
    requires: tuple[Requirement, ...] = ()
    by_default: Callable[[Task, bool], bool] = lambda task, is_small: True
    """For a built-in one: whether `default` has it, from the task and whether the model is small."""
    completions: Callable[["Batch"], int] | None = None
    """About the most that `measure` samples for one problem, for the forecast and the time left."""

    # What it tells of a finished run.
    plots: Sequence[Plot] = ()
    section: str = "Your probes and claims"
    """The heading over its figures."""
    claims: Sequence[Claim] = ()
    tells: Callable[[Run], bool] | None = None
    """Whether the functions below apply to a run. By default they do if it has one of the probe's tables."""
    finding: Callable[[Run], Sentences] | None = None
    """A sentence for the report, or several."""
    summary: Callable[[Run], Mapping[str, Any]] | None = None
    """Its entries of summary.json."""
    measures: Callable[[Run, str], Mapping[str, pd.Series]] | None = None
    """For a checkpoint's label: values by problem, none negative, whose means join its `measures`."""
    answer: Callable[[Run], Mapping[str, Sentences]] | None = None
    """By heading, what it adds to the paragraphs that lead the report."""
    lead: Callable[[Run], Sequence[str]] | None = None
    """Figures that could stand under that answer, the best first. A later probe's come before an earlier one's."""
    trail: Callable[[Run], Mapping[str, Any] | None] | None = None
    """For a built-in one: maps that a reader can follow to the text, as JSON values that `follow.js` draws."""
    details: Callable[[Run], pd.DataFrame] | None = None
    """Rows that the page shows with their `problem`. A column `mark` tags one. `attrs` may give `title` and `note`."""
    shifts: Callable[[Run], pd.DataFrame] | None = None
    """For a built-in one: by `checkpoint`, `problem` and `sample`, the `tokens` of examples and the `shift` of each."""
    methods: Callable[[Run], Sentences] | None = None
    """What it adds to the methods paragraph."""

    def __post_init__(self) -> None:
        usual = {self.name: "problem"} | ({f"{self.name}_fit": ""} if self.fit else {})
        object.__setattr__(self, "tables", dict(self.tables) or usual)
        for name in (self.name, *self.tables):
            require_plain_name(name, "probe or table")
        if self.of not in get_args(Subject):
            raise InputError(f"A probe cannot be of {self.of!r}. Give one of: {', '.join(get_args(Subject))}.")
        if self.steps and (self.measure or self.fit):
            raise InputError(f"The probe '{self.name}' has `steps`, so it takes no `measure` and no `fit`.")

    @property
    def is_of_the_weights(self) -> bool:
        """Whether none of its tables is by problem, so that it runs once."""
        return not any("problem" in columns.split() for columns in self.tables.values())

    def comes_after(self, task: Task) -> tuple[str, ...]:
        """The names in `after`.

        Args:
            task: The study's.
        """
        return self.after(task) if callable(self.after) else self.after

    def has_results_in(self, run: Run) -> bool:
        """Whether it has anything to tell.

        Args:
            run: A finished one.
        """
        return self.tells(run) if self.tells else not self.tables.keys().isdisjoint(run.tables)


def labels_probed(probe: Probe, checkpoints: Sequence[str]) -> Sequence[str | None]:
    """Those of these checkpoints that it is run on. The pair has no label."""
    if probe.of == "pair":
        return [None]
    wanted = {"checkpoint": (BASE, RL), "every_checkpoint": checkpoints, "rl": (RL,)}
    return [label for label in checkpoints if label in wanted.get(probe.of, set(checkpoints) - {BASE})]


def unmet_need(probe: Probe, task: Task, thickets: Sequence[bool]) -> str | None:
    """What it needs and the study does not have, in words."""
    compares = probe.of in ("pair", "rl", "against_base")
    requirements = (*probe.requires, TWO_CHECKPOINTS) if compares else probe.requires
    return next((one.needs for one in requirements if not one.is_met(task, thickets)), None)


def fitted_tables(probe: Probe, found: Rows | Mapping[str, Rows]) -> dict[str, pd.DataFrame]:
    """What its `fit` returned."""
    named = found if isinstance(found, Mapping) else {f"{probe.name}_fit": found}
    tables = {name: as_table(rows, probe.name) for name, rows in named.items()}
    if any("problem" in table for table in tables.values()):
        raise InputError(f"The fit of the probe '{probe.name}' must return rows, with no column 'problem'.")
    return tables


def checked_tables(
    probe: Probe, measured: Rows | Mapping[str, Rows], problems: Sequence[str]
) -> dict[str, pd.DataFrame]:
    """What it returned for these problems, held against what it declared."""
    named = measured if isinstance(measured, Mapping) else {probe.name: measured}
    tables = {}
    for name, rows in named.items():
        if name not in probe.tables:
            raise InputError(
                f"The probe '{probe.name}' returned the table '{name}', and declares {', '.join(probe.tables)}. "
                "Return a list of rows, or declare it in `tables`."
            )
        table = as_table(rows, probe.name)
        columns = probe.tables[name].split()
        if not len(table.columns):
            table = pd.DataFrame(columns=columns)
        if missing := [column for column in columns if column not in table]:
            raise InputError(f"The table '{name}' of the probe '{probe.name}' lacks the column '{missing[0]}'.")
        if "problem" in table and not table["problem"].isin(problems).all():
            raise InputError(f"The probe '{probe.name}' must give each row the `key` of its case as `problem`.")
        tables[name] = table
    return tables


def as_table(rows: Any, probe: str) -> pd.DataFrame:
    """Tensors become numbers or lists, as do arrays of several dimensions."""
    if rows is None:
        raise InputError(f"The probe '{probe}' returned nothing. Return its rows.")
    if isinstance(rows, pd.DataFrame | Mapping):
        table = _frame(rows, probe)
    elif isinstance(rows, Iterable) and not isinstance(rows, str) and getattr(rows, "ndim", 1) > 0:
        table = _frame(list(rows), probe)  # A generator runs here, and its errors are its own.
    else:
        raise _no_rows(rows, probe)
    if not table.columns.is_unique:
        raise InputError(f"The probe '{probe}' returned two columns of one name. Rename one.")
    for column in table.columns[table.dtypes == "object"]:
        if any(map(_needs_a_list, table[column])):
            table[column] = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in table[column]]
    require_storable(table, [probe])
    return table


def _frame(rows: Any, probe: str) -> pd.DataFrame:
    try:
        return pd.DataFrame(rows).copy(deep=False)
    except (ValueError, TypeError, AttributeError, RuntimeError):
        raise _no_rows(rows, probe) from None


def _needs_a_list(cell: Any) -> bool:
    is_tensor = hasattr(cell, "detach")
    return is_tensor or getattr(cell, "ndim", 1) != 1


def _no_rows(returned: Any, probe: str) -> InputError:
    return InputError(
        f"The probe '{probe}' returned {reprlib.repr(returned)}. Return rows: a DataFrame, or a dict for each."
    )
