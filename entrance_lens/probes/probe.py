"""What a probe is. The built-in ones and the user's are values of the same class."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, get_args

import pandas as pd

from entrance_lens.errors import InputError
from entrance_lens.probes.rows import as_table
from entrance_lens.runs.store import BASE, RL, Run
from entrance_lens.tasks.format import Sampling
from entrance_lens.tasks.task import Enumerable, Task
from entrance_lens.user_code import require_plain_name

if TYPE_CHECKING:
    from entrance_lens.figures.panels import Plot
    from entrance_lens.models.checkpoint import Checkpoint
    from entrance_lens.probes.inputs.exact import Case
    from entrance_lens.probes.interventions.arms import Arm
    from entrance_lens.studies.planning.forecast import Sizes
    from entrance_lens.studies.running.job import Job
    from entrance_lens.studies.running.runner import Runner

Subject = Literal["checkpoint", "every_checkpoint", "rl", "pair", "against_base"]
"""The base and the RL checkpoint in turn; those between them too; the RL checkpoint alone; the two together; or each
later checkpoint together with the base."""
Rows: TypeAlias = pd.DataFrame | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Batch:
    """What a probe is handed: a few problems, the checkpoints, and the study's settings.

    Args:
        cases: Each with `key`, `problem`, `task`, `prompt`, `entrance_tree` and, if solutions are listed,
            `solution_tree`.
        sampling: The temperature, top-p and length limit.
        samples: Completions a problem.
        seed: The study's.
        unit: What coverage counts, or `entropy` where it is not defined.
        of: As the probe says.
        load: From a label, its checkpoint.
        measure_arms: The study's way to measure interventions, exact or sampled.
    """

    cases: Sequence["Case"]
    sampling: Sampling
    samples: int
    seed: int
    unit: str
    checkpoint: str | None
    """The label of `model`, such as `base` or `rl`. A probe of the pair has none."""
    results: Run
    """The tables of the probes that came before."""
    traces: int
    """How many of a checkpoint's samples of a problem to teacher-force."""
    is_exact: bool
    """Whether outcomes are exact sums, which are cheap. Otherwise each intervention is sampled."""
    of: Subject = field(repr=False)
    load: Callable[[str], "Checkpoint"] = field(repr=False)
    measure_arms: Callable[..., Mapping[str, pd.DataFrame]] = field(repr=False)

    def outcomes(self, model: "Checkpoint", edits: Sequence[Any] = ()) -> pd.DataFrame:
        """A row for each problem, with `pass_at_1` and the coverage in each unit, of this model under these edits.

        Args:
            model: Such as `batch.rl`.
            edits: What to change, in any number and combination.
        """
        from entrance_lens.probes.interventions.arms import Arm

        return self.measured([Arm.named("edited", model, edits)]).drop(columns=["kind", "window", "value"])

    def measured(self, arms: Sequence["Arm"]) -> pd.DataFrame:
        """As `outcomes`, for several named interventions."""
        return self.measure_arms(arms, self.cases, self.samples, self.sampling, self.seed)["arms"]

    @property
    def model(self) -> "Checkpoint":
        if self.checkpoint is None:
            raise InputError("A probe of the pair has batch.base and batch.rl, and no batch.model.")
        return self.load(self.checkpoint)

    @property
    def base(self) -> "Checkpoint":
        return self.load(BASE) if self.of == "against_base" else self._of_the_pair(BASE)

    @property
    def rl(self) -> "Checkpoint":
        return self._of_the_pair(RL)

    def _of_the_pair(self, label: str) -> "Checkpoint":
        if self.checkpoint is not None:
            raise InputError("A probe of one checkpoint reads batch.model. To read both, give it of='pair'.")
        return self.load(label)


class Cost(NamedTuple):
    """Tokens for one problem, counted at full depth."""

    sampled: float = 0.0
    scored: float = 0.0
    needs_a_gap: bool = False
    """Whether a study spares itself this where the samples show no gap."""


class Requirement(NamedTuple):
    needs: str
    """In words, for the refusal."""
    is_met: Callable[[Task, Sequence[bool]], bool]
    """By a task, and by checkpoints of which these are thickets."""


ONE_SET_OF_LAYERS = Requirement("one set of layers, which a thicket lacks", lambda _, thickets: not any(thickets))
LISTED_SOLUTIONS = Requirement("a task that lists its solutions", lambda task, _: isinstance(task, Enumerable))
VERIFIER = Requirement("a task with a verifier", lambda task, _: task.traits.verifies)
TWO_CHECKPOINTS = Requirement("two checkpoints", lambda _, thickets: len(thickets) > 1)


@dataclass(frozen=True)
class Stages:
    """In place of one measurement: jobs that are drawn one at a time, so that each may depend on those before."""

    jobs: Callable[["Runner"], Iterator["Job"]]


@dataclass(frozen=True)
class Probe:
    """A measurement on each problem, which a study stores, resumes, grows and reports.

    `measure` takes a `Batch` and returns rows, each with its case's key under `problem`. They become the table that
    has the probe's name. For several tables, declare them and return a dict of them.

    Args:
        name: Letters, digits and underscores.
        measure: From a `Batch`, its rows.
        of: `checkpoint` for the base and RL in turn, `every_checkpoint`, `rl`, `pair`, or `against_base` for each later
            checkpoint together with the base.
        plots: Its figures.
        requires: What the task and the checkpoints must offer.

    Example:
        def lengths(batch):
            drawn = hooks.sample(batch.model, [case.prompt for case in batch.cases], 4, batch.sampling)
            return [{"problem": c.key, "tokens": len(s.ids)} for c, own in zip(batch.cases, drawn) for s in own]

        compare(base, rl, out="runs/mine", probes=["default", Probe("lengths", lengths)])
    """

    name: str
    measure: Callable[[Batch], Rows | Mapping[str, Rows]] | Stages
    _: KW_ONLY
    of: Subject = "checkpoint"
    tables: Mapping[str, str] = field(default_factory=dict)
    """The columns that each of its tables must have, with spaces between. The study adds `checkpoint`."""
    fit: Callable[[Batch], Rows | Mapping[str, Rows]] | None = None
    """Finds something on every third problem, all at once. `measure` then tests it on the others alone.

    Its rows have no `problem`, and become the table `NAME_fit` of `batch.results`, or the declared tables of a dict.
    """
    unless: Callable[[Run], str | None] = lambda run: None
    """From the results so far, a reason to go without this probe."""
    plots: Sequence["Plot"] = ()
    finding: Callable[[Run], str] | None = None
    """A sentence for the report, from the finished run."""
    after: tuple[str, ...] = ()
    """Built-in probes whose tables it reads. They are run too."""
    settings: tuple[str, ...] = ("samples",)
    """Those that it depends on, of the settings that a stored run may change. Its work is redone when they do."""
    reads_trees: bool = True
    """Whether it reads its cases' trees. In free reasoning those are made from the samples, and change with them."""
    requires: tuple[Requirement, ...] = ()
    cost: Callable[["Sizes"], Cost] | None = None
    """For the forecast, which names the probes that have none."""
    completions: Callable[[Batch], int] | None = None
    """About the most that `measure` samples for one problem. With it, the bar tells the time left from the start."""

    def __post_init__(self) -> None:
        usual = {self.name: "problem"} | ({f"{self.name}_fit": ""} if self.fit else {})
        object.__setattr__(self, "tables", dict(self.tables) or usual)
        for name in (self.name, *self.tables):
            require_plain_name(name, "probe or table")
        if self.of not in get_args(Subject):
            raise InputError(f"A probe cannot be of {self.of!r}. Give one of: {', '.join(get_args(Subject))}.")

    def labels(self, checkpoints: Sequence[str]) -> Sequence[str | None]:
        """Those of these checkpoints that it is run on. The pair has no label."""
        if self.of == "pair":
            return [None]
        wanted = {"checkpoint": (BASE, RL), "every_checkpoint": checkpoints, "rl": (RL,)}
        return [label for label in checkpoints if label in wanted.get(self.of, set(checkpoints) - {BASE})]

    def lacks(self, task: Task, thickets: Sequence[bool]) -> str | None:
        """What it needs and the study does not have, in words."""
        needed = (*self.requires, TWO_CHECKPOINTS) if self.of in ("pair", "rl", "against_base") else self.requires
        return next((one.needs for one in needed if not one.is_met(task, thickets)), None)

    def fitted(self, batch: Batch) -> Mapping[str, Rows]:
        assert self.fit
        found = self.fit(batch)
        named = found if isinstance(found, Mapping) else {f"{self.name}_fit": found}
        tables = {name: as_table(rows, self.name) for name, rows in named.items()}
        if any("problem" in table for table in tables.values()):
            raise InputError(f"The fit of the probe '{self.name}' must return rows, with no column 'problem'.")
        return tables

    def as_tables(self, measured: Rows | Mapping[str, Rows], problems: Sequence[str]) -> dict[str, pd.DataFrame]:
        """What it returned for these problems, held against what it declared."""
        named = measured if isinstance(measured, Mapping) else {self.name: measured}
        tables = {}
        for name, rows in named.items():
            if name not in self.tables:
                raise InputError(
                    f"The probe '{self.name}' returned the table '{name}', and declares {', '.join(self.tables)}. "
                    "Return a list of rows, or declare it in `tables`."
                )
            table = as_table(rows, self.name)
            columns = self.tables[name].split()
            tables[name] = table = table if len(table.columns) else pd.DataFrame(columns=columns)
            if missing := [column for column in columns if column not in table]:
                raise InputError(f"The table '{name}' of the probe '{self.name}' lacks the column '{missing[0]}'.")
            if "problem" in table and not table["problem"].isin(problems).all():
                raise InputError(f"The probe '{self.name}' must give each row the `key` of its case as `problem`.")
        return tables
