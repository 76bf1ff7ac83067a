"""What a probe is handed, the steps that it may yield, and the study's own samples read again by both checkpoints."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from entrance_lens.errors import InputError
from entrance_lens.hooks import ROLES, Record, Role, Site, Tree, score
from entrance_lens.measuring.cases import Case, Tables, Trace, split_cases, uncapped
from entrance_lens.measuring.interventions import Arm, arm_outcomes, unedited
from entrance_lens.measuring.metrics import Metric
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived
from entrance_lens.tasks.format import Sampling

WRITTEN = tuple(role for role in ROLES if role != Role.PROMPT)
TOKENS_AT_ONCE = 4096


@dataclass(frozen=True)
class Batch:
    """What a probe is handed: some problems, the checkpoints, and the study's settings.

    Args:
        cases: Each with `key`, `problem`, `task`, `prompt`, `entrance_tree` and, if solutions are listed,
            `solution_tree`.
        sampling: The temperature, top-p and length limit.
        samples: Completions a problem.
        seed: The study's.
        unit: What coverage counts, or `entropy` where it is not defined.
        of: As the probe says.
        load: From a label, its checkpoint.
        read: What `results` calls.
    """

    cases: Sequence[Case]
    sampling: Sampling
    samples: int
    seed: int
    unit: str
    checkpoint: str | None
    """The label of `model`, such as `base` or `rl`. A probe of the pair has none."""
    traces: int
    """How many of a checkpoint's samples of a problem to teacher-force."""
    is_exact: bool
    """Whether outcomes are exact sums, which are cheap. Otherwise each intervention is sampled."""
    settings: Mapping[str, Any]
    """All of the study's, as its manifest records them."""
    metric: Metric | None
    """The one that was given as `attribute`."""
    of: str = field(repr=False)
    load: Callable[[str], Checkpoint] = field(repr=False)
    read: Callable[[], Run] = field(repr=False)
    note: Callable[..., None] = field(repr=False)
    """For `steps`: adds its keywords to the run's manifest, where findings can read them."""
    skip: Callable[[str, str], None] = field(repr=False)
    """For `steps`: from a name and a sentence, says why the study goes without something."""

    @property
    def results(self) -> Run:
        """The tables of the probes that came before. In `steps`, also those of the steps that it has yielded."""
        return self.read()

    @property
    def problems(self) -> list[str]:
        """The cases' keys."""
        return [case.key for case in self.cases]

    def outcomes(self, model: Checkpoint, edits: Sequence[Any] = ()) -> pd.DataFrame:
        """A row for each problem, with `pass_at_1` and the coverage in each unit, of this model under these edits.

        Args:
            model: Such as `batch.rl`.
            edits: What to change, in any number and combination.
        """
        return self.measure_arms([Arm.named("edited", model, edits)])["arms"].drop(columns=["kind", "window", "value"])

    def measure_arms(self, arms: Sequence[Arm]) -> Tables:
        """As `outcomes`, for several named interventions: the table `arms` and, in free text, `arm_samples`.

        Args:
            arms: Each with its `kind`, `window` and `value`, which become columns, its model and its edits.
        """
        return arm_outcomes(arms, self.cases, self.samples, self.sampling, self.seed)

    def split(self) -> tuple[list[Case], list[Case]]:
        """For `steps`: the selection problems, on which to choose something, and the others, which judge it."""
        return split_cases(self.cases)

    @property
    def model(self) -> Checkpoint:
        if self.checkpoint is None:
            raise InputError("A probe of the pair has batch.base and batch.rl, and no batch.model.")
        return self.load(self.checkpoint)

    @property
    def base(self) -> Checkpoint:
        return self.load(BASE) if self.of == "against_base" else self._of_the_pair(BASE)

    @property
    def rl(self) -> Checkpoint:
        return self._of_the_pair(RL)

    def _of_the_pair(self, label: str) -> Checkpoint:
        if self.checkpoint is not None:
            raise InputError("A probe of one checkpoint reads batch.model. To read both, give it of='pair'.")
        return self.load(label)


@dataclass(frozen=True)
class Step:
    """One measurement of a probe that chooses its next from the results. It is stored and resumed by itself.

    Args:
        name: With `depends`, it keys the stored work. Two steps with one key are done once.
        measure: From a `Batch` of a few problems, rows of the probe's tables. Its `results` are those that the
            probe's `steps` last read.
        depends: All that decides its rows, beside the checkpoints and the probe's `settings`, as JSON values.
        title: For the progress bar.
        cases: By default, all.
        completions: About how many it samples for one problem.

    Example:
        def steps(batch):
            for block in (0, 1):
                yield Step("swap", partial(swap_one_block, block=block), depends={"block": block})
    """

    name: str
    measure: Callable[[Batch], Any]
    _: KW_ONLY
    depends: Mapping[str, Any] = field(default_factory=dict)
    title: str = ""
    cases: Sequence[Case] | None = None
    completions: int | None = None


def arms_step(
    batch: Batch,
    name: str,
    title: str,
    make_arms: Callable[[Checkpoint, Checkpoint], Sequence[Arm]],
    *,
    cases: Sequence[Case] | None = None,
    draws: int = 0,
    **depends: Any,
) -> Step:
    """`make_arms` gets the base and RL, which are loaded only if there is work to do. `draws` of them are sampled."""
    return Step(
        name,
        lambda some: some.measure_arms(make_arms(some.base, some.rl)),
        depends={"samples": batch.samples, **depends},
        title=title,
        cases=cases,
        completions=None if batch.is_exact else draws * batch.samples or None,
    )


def unedited_step(batch: Batch) -> Step:
    """Every arm is read against these two."""
    return arms_step(batch, "unedited", "unedited checkpoints", unedited)


class Paired(NamedTuple):
    """One site's values in the two checkpoints, for some samples of a problem."""

    base: Float[Tensor, "node width"]
    rl: Float[Tensor, "node width"]
    nodes: np.ndarray
    """For each written token, the row that predicts it. Samples that agree so far share one."""
    steps: np.ndarray
    roles: np.ndarray


def traces_of(batch: Batch, case: Case, label: str, most: int, *, correct_only: bool = False) -> list[Trace]:
    """The checkpoint's first samples of the problem."""
    rows = batch.results.table("samples").iloc[_rows(batch.results)[case.key, label]]
    rows = rows[rows["correct"]] if correct_only else rows
    return [Trace(case, tuple(map(int, row.ids)), row.truncated) for row in rows.head(most).itertuples()]


@derived
def _rows(run: Run) -> dict[tuple[str, str], np.ndarray]:
    return run.table("samples").groupby(["problem", "checkpoint"]).indices


def tree_of(traces: Sequence[Trace]) -> Tree:
    return Tree(traces[0].case.prompt, [trace.ids for trace in traces])


def trees_of(traces: Sequence[Trace]) -> list[Tree]:
    """A problem's samples, a few to a tree, since a tree is never split into batches."""
    together = max(1, TOKENS_AT_ONCE // max(len(trace.ids) for trace in traces))
    return [tree_of(traces[start : start + together]) for start in range(0, len(traces), together)]


def paired(batch: Batch, traces: Sequence[Trace], site: Site) -> Iterator[Paired]:
    for tree in trees_of(traces):
        record = Record([site], WRITTEN)
        (base,), (rl,) = (score(model, [tree], uncapped([tree]), record=record) for model in (batch.base, batch.rl))
        nodes = tree.predictors[tree.written]
        places = np.searchsorted(base.recorded_nodes, nodes)
        yield Paired(base.recorded[site], rl.recorded[site], places, tree.written.nonzero()[1], tree.roles[nodes])
