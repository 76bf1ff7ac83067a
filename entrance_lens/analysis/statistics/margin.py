"""Choosing among blends: the most diversity, among those whose cost in pass@1 is likely to be confirmed as small."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from entrance_lens.analysis.constants import Z_95, Z_POWER_80


def projected_low(changes: np.ndarray, judges: int) -> float:
    """A value that the lower end of the interval on `judges` new problems will exceed four times in five."""
    if len(changes) < 2:
        return -math.inf
    noise = Z_95 / math.sqrt(max(judges, 1)) + Z_POWER_80 * math.sqrt(1 / max(judges, 1) + 1 / len(changes))
    return float(changes.mean() - noise * changes.std(ddof=1))


def ranked(gains: pd.DataFrame, costs: pd.DataFrame, margin: float, judges: int) -> list[Any]:
    """The blends likely to stay inside the margin, by gain; then the others, the closest first.

    Both tables are [problem, blend] changes against RL: in diversity, and in pass@1.
    """
    room = {blend: projected_low(changes.to_numpy(), judges) + margin for blend, changes in costs.items()}
    gain = dict(gains.mean().items())

    def place(blend: Hashable) -> tuple[int, float]:
        return (0, -gain[blend]) if room[blend] > 0 else (1, -room[blend])

    return sorted(room, key=place)
