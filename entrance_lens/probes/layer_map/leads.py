"""Where the map points: the layers that other probes look into, and those that it proposes as a repair.

What a map proposes as a repair: the layers that give back most diversity for their cost in pass@1.

A map's parts are means over the whole path, so they say where to look. Real blends say how far to go.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from entrance_lens.analysis import coverage
from entrance_lens.probes.layer_map import cells
from entrance_lens.probes.layer_map.cells import finest, leading_outcome
from entrance_lens.runs.store import Run

LEAST_STRENGTH = 0.25


def lacks_a_map(run: Run) -> str | None:
    if cells.leading_outcome(run):
        return None
    return "No outcome is mapped, so the probes that start from it are left out."


def leading_measure(run: Run) -> tuple[str, float]:
    """That of the map which the answer tells, and the sign of its gap."""
    outcome = str(cells.leading_outcome(run))
    return coverage.solving_outcomes(run)[outcome], math.copysign(1, cells.of_outcome(run, outcome).gap.mean())


def credited(run: Run, problems: Sequence[str], *keys: str) -> pd.DataFrame:
    """[problem, keys]: the map's cells on these problems, in the gap's direction, summed by these keys."""
    cells = finest(run, str(leading_outcome(run))).reindex(problems)
    return cells.T.groupby(level=list(keys)).sum(min_count=1).T * leading_measure(run)[1]


def top_blocks(run: Run, problems: Sequence[str], parts: Sequence[str], count: int) -> list[int]:
    """Those whose branches of these kinds have most."""
    cells = credited(run, problems, "block", "part").mean()
    in_parts = cells[cells.index.get_level_values("part").isin(parts)]
    return in_parts.groupby("block").sum().nlargest(count).index.tolist()


@dataclass(frozen=True)
class Trade:
    """Each layer's part of two gaps, base minus RL: what moving it to the base's weights would bring."""

    diversity: Float[np.ndarray, " layer"]
    accuracy: Float[np.ndarray, " layer"]
    margin: float

    @property
    def worth(self) -> Float[np.ndarray, " layer"]:
        """Diversity, less accuracy at the rate at which the whole update trades the two."""
        cost = -self.accuracy.sum()
        rate = max(self.diversity.sum(), 0) / cost if cost > self.margin else 0
        return self.diversity + rate * self.accuracy

    def helpful(self) -> Bool[np.ndarray, " layer"]:
        return (self.worth > 0) & (self.diversity > 0)

    def best_run(self) -> Bool[np.ndarray, " layer"]:
        """Of neighbouring layers, which a noisy map tells better than single ones.

        >>> Trade(np.array([0.1, -0.2, 0.3, -0.1, 0.2]), np.zeros(5), margin=0.02).best_run().nonzero()[0].tolist()
        [2, 3, 4]
        """
        before = np.append(0, self.worth.cumsum())
        last = int(np.argmax(before[1:] - np.minimum.accumulate(before[:-1])))
        first = last - int(np.argmin(before[last::-1]))
        return np.isin(np.arange(len(self.worth)), range(first, last + 1))

    def strength(self, layers: Bool[np.ndarray, " layer"]) -> float:
        """The alpha at which blending these layers would use up the margin."""
        cost = -self.accuracy[layers].sum()
        return 1.0 if cost <= self.margin else max(LEAST_STRENGTH, round(self.margin / cost, 2))
