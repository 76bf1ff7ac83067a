"""The study's own samples, read again by both checkpoints a bounded number of tokens at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from torch import Tensor

from entrance_lens.hooks import ROLES, Record, Role, Site, Tree, score
from entrance_lens.probes.inputs.exact import Case, uncapped
from entrance_lens.probes.inputs.traces import Trace
from entrance_lens.probes.probe import Batch
from entrance_lens.runs.store import Run, derived

WRITTEN = tuple(role for role in ROLES if role != Role.PROMPT)
TOKENS_AT_ONCE = 4096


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


def paired(batch: Batch, traces: Sequence[Trace], site: Site) -> Iterator[Paired]:
    together = max(1, TOKENS_AT_ONCE // max(len(trace.ids) for trace in traces))
    for start in range(0, len(traces), together):
        tree, record = tree_of(traces[start : start + together]), Record([site], WRITTEN)
        (base,), (rl,) = (score(model, [tree], uncapped([tree]), record=record) for model in (batch.base, batch.rl))
        nodes = tree.predictors[tree.written]
        places = np.searchsorted(base.recorded_nodes, nodes)
        yield Paired(base.recorded[site], rl.recorded[site], places, tree.written.nonzero()[1], tree.roles[nodes])
