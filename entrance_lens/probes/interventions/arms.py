"""Arms: one intervention each, measured by coverage and pass@1 under the study's own sampling settings.

In a finite format both are exact sums over the listed solutions, with no sampling noise. In free reasoning an arm
is sampled.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, cast

import pandas as pd
import torch

from entrance_lens.analysis.measures.coverage import at_all_samples
from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.edits import Edit
from entrance_lens.engine.scorer import score_variants
from entrance_lens.hooks import Sampling, sample
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.behaviour.samples import judge_samples
from entrance_lens.probes.inputs.exact import Case, Tables, solution_table
from entrance_lens.probes.inputs.sampled import FreeCase
from entrance_lens.probes.inputs.traces import Trace
from entrance_lens.probes.interventions.rewind import rewind
from entrance_lens.probes.layers.metrics import Metric
from entrance_lens.runs.store import RL


@dataclass(frozen=True)
class Arm:
    kind: str
    window: str
    value: float
    """Its strength: an alpha, a temperature, or the first block of a splice."""
    recipient: Checkpoint
    edits: Sequence[Edit] = ()
    rewind_to: Literal["entrance", "retry"] | None = None
    """In free reasoning, the opening of the recipient's samples at which the edits act."""
    rewinds: str = RL
    """The label of those samples."""

    @classmethod
    def named(cls, kind: str, recipient: Checkpoint, edits: Sequence[Edit] = ()) -> "Arm":
        """One that has no window and no strength."""
        return cls(kind, "", 0.0, recipient, edits)

    @property
    def keys(self) -> dict[str, object]:
        return {"kind": self.kind, "window": self.window, "value": self.value}


@torch.no_grad()
def scored_arms(
    arms: Sequence[Arm], cases: Sequence[Case], metrics: Mapping[str, Metric], sampling: Sampling
) -> pd.DataFrame:
    """Keyed by kind, window, value and problem, with a column for each metric. The metrics must read the same trees."""
    rows, trees = [], list(map(metrics["pass_at_1"].tree, cases))
    for recipient in dict.fromkeys(arm.recipient for arm in arms):
        own = [arm for arm in arms if arm.recipient is recipient]
        for variant, index, scored in score_variants(recipient, trees, sampling, [arm.edits for arm in own]):
            values = {name: float(metric.value(cases[index], scored)) for name, metric in metrics.items()}
            keys = own[variant].keys | {"problem": cases[index].key}
            rows.append(keys | values | {"unreached": int(scored.unreached.sum())})
    return pd.DataFrame(rows)


def sampled_arms(arms: Sequence[Arm], cases: Sequence[Case], samples: int, sampling: Sampling, seed: int) -> Tables:
    """`arms`, as from `scored_arms`, and `arm_samples`. Samples that a case already has are not drawn again."""
    measured, drawn, solutions = [], [], solution_table(cases)
    for arm in arms:
        groups: Sequence[Sequence[Sample | Trace]]
        free = cast(Sequence[FreeCase], cases)
        if isinstance(cases[0], FreeCase) and arm.kind in cases[0].traces:
            groups = [case.traces[arm.kind] for case in free]
        elif arm.rewind_to:
            groups = rewind(arm.recipient, free, arm.rewinds, sampling, seed, arm.edits, retry=arm.rewind_to == "retry")
        else:
            prompts = [case.prompt for case in cases]
            groups = sample(arm.recipient, prompts, samples, sampling, seed=seed, edits=arm.edits)
        table = judge_samples(cases, groups).assign(**arm.keys)
        totals = at_all_samples(table, solutions).assign(unreached=table.groupby("problem")["unreached"].sum())
        measured.append(totals.reset_index().assign(**arm.keys))
        drawn.append(table)
    return {"arms": pd.concat(measured, ignore_index=True), "arm_samples": pd.concat(drawn, ignore_index=True)}
