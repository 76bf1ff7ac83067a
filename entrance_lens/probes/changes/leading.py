"""Where to look: what the study's own map credits, on the problems that a probe is fitted on."""

import math
from collections.abc import Sequence

import pandas as pd

from entrance_lens.analysis.maps import layer_map, outcomes
from entrance_lens.probes.probe import Batch
from entrance_lens.runs.store import Run


def lacks_a_map(run: Run) -> str | None:
    if layer_map.leading_outcome(run):
        return None
    return "No outcome is mapped, so the probes that start from it are left out."


def leading_measure(run: Run) -> tuple[str, float]:
    """That of the map which the answer tells, and the sign of its gap."""
    outcome = str(layer_map.leading_outcome(run))
    return outcomes.of_solving(run)[outcome], math.copysign(1, layer_map.of_outcome(run, outcome).gap.mean())


def credited(batch: Batch, *keys: str) -> pd.DataFrame:
    """[problem, keys]: the map's cells on the batch's problems, in the gap's direction, summed by these keys."""
    run = batch.results
    cells = layer_map.finest(run, str(layer_map.leading_outcome(run))).reindex([case.key for case in batch.cases])
    return cells.T.groupby(level=list(keys)).sum(min_count=1).T * leading_measure(run)[1]


def leading_blocks(batch: Batch, parts: Sequence[str], count: int) -> list[int]:
    """Those whose branches of these kinds have most."""
    cells = credited(batch, "block", "part").mean()
    in_parts = cells[cells.index.get_level_values("part").isin(parts)]
    return in_parts.groupby("block").sum().nlargest(count).index.tolist()
