"""The rival to a blend: taking the update's top singular directions out of every matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from entrance_lens.analysis.statistics import racing
from entrance_lens.hooks import LowRankBlend
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.interventions.arms import Arm
from entrance_lens.progress import bar
from entrance_lens.studies.resolve import Resolved
from entrance_lens.tasks.judging import chunks

RANKS, ALPHAS = (1, 2, 4, 8), (0.5, 1.0)
PROBLEMS_AT_ONCE = 32


class Removal(NamedTuple):
    rank: int
    alpha: float
    """The share of each direction that is taken out."""

    def __str__(self) -> str:
        return f"the top {self.rank} singular direction{'s' * (self.rank > 1)} removed (alpha {self.alpha:g})"

    def arm(self, name: str, base: Checkpoint, rl: Checkpoint) -> Arm:
        return Arm.named(name, rl, [LowRankBlend(base, tuple(rl.network.units), self.alpha, self.rank)])


def best_removal(
    base: Checkpoint, rl: Checkpoint, blend: Arm, resolved: Resolved, measure: str
) -> tuple[Removal, bool]:
    """The one that wins a race on the selection problems, and whether it beats the blend there."""
    select, confirm = resolved.split(resolved.cases())
    removals = {str(own): own for own in (Removal(rank, alpha) for rank in RANKS for alpha in ALPHAS)}
    arms = {name: own.arm(name, base, rl) for name, own in removals.items()}
    study, left, parts = resolved.study, list(arms), list[pd.DataFrame]()

    def ranked(names: Sequence[str]) -> list[str]:
        table = pd.concat(parts).pivot(index="problem", columns="kind")
        gains, costs = (table[own][list(names)].sub(table[own]["RL"], axis=0) for own in (measure, "pass_at_1"))
        return racing.ranked(gains, costs, study.margin, len(confirm), len(select))

    with bar("removing directions", len(select)) as advance:
        for start, stop, survivors in racing.rounds(len(select), len(left)):
            running = [Arm.named("RL", rl), blend, *(arms[name] for name in left)]
            for cases in chunks(select[start:stop], PROBLEMS_AT_ONCE):
                parts.append(
                    resolved.measuring.measure_arms(running, cases, study.samples, resolved.sampling, study.seed)[
                        "arms"
                    ]
                )
                advance(len(cases))
            left = ranked(left)[:survivors]
    return removals[left[0]], ranked([blend.kind, left[0]])[0] != blend.kind
