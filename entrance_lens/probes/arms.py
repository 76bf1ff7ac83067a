"""Arms: one intervention each, measured by coverage and pass@1 under the study's own sampling settings.

In a finite format both are exact sums over the listed solutions, with no sampling noise. In free reasoning every
arm is sampled.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from entrance_lens.analysis.coverage import coverage_curves
from entrance_lens.hooks import Sampling
from entrance_lens.hooks.edits import Edit
from entrance_lens.hooks.scorer import score_variants
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.cases import Case, Tables, solution_table
from entrance_lens.probes.metrics import covered
from entrance_lens.probes.samples import draw_samples
from entrance_lens.tasks.task import UNITS


@dataclass(frozen=True)
class Arm:
    kind: str
    window: str
    value: float
    """Its strength: an alpha, a temperature, or the first block of a splice."""
    recipient: Checkpoint
    edits: Sequence[Edit] = ()

    @property
    def keys(self) -> dict[str, object]:
        return {"kind": self.kind, "window": self.window, "value": self.value}


def measure_arms(arms: Sequence[Arm], cases: Sequence[Case], samples: int, sampling: Sampling, seed: int) -> Tables:
    """`arms`, keyed by kind, window, value and problem; in free reasoning, with `arm_samples`."""
    if cases[0].task.format.finite:
        return {"arms": exact_arms(arms, cases, samples, sampling)}
    return sampled_arms(arms, cases, samples, sampling, seed)


@torch.no_grad()
def exact_arms(arms: Sequence[Arm], cases: Sequence[Case], samples: int, sampling: Sampling) -> pd.DataFrame:
    rows, trees = [], [case.solution_tree for case in cases]
    for recipient in dict.fromkeys(arm.recipient for arm in arms):
        own = [arm for arm in arms if arm.recipient is recipient]
        for variant, index, scored in score_variants(recipient, trees, sampling, [arm.edits for arm in own]):
            case, logprobs = cases[index], scored.logprobs
            rows.append(
                own[variant].keys
                | {"problem": case.key, "pass_at_1": float(logprobs.exp().sum())}
                | {unit: float(covered(case.units[unit].probabilities(logprobs), samples)) for unit in UNITS}
                | {"unreached": int(scored.unreached.sum())}
            )
    return pd.DataFrame(rows)


def sampled_arms(arms: Sequence[Arm], cases: Sequence[Case], samples: int, sampling: Sampling, seed: int) -> Tables:
    measured, drawn, solutions = [], [], solution_table(cases)
    for arm in arms:
        table = draw_samples(arm.recipient, cases, samples, sampling, seed, arm.edits)["samples"].assign(**arm.keys)
        curves = coverage_curves(table, solutions, by="kind")
        totals = table.groupby("problem").agg(pass_at_1=("correct", "mean"), unreached=("unreached", "sum"))
        last = curves[curves["k"] == samples].assign(**arm.keys)
        measured.append(last[[*arm.keys, "problem", *UNITS]].join(totals, on="problem"))
        drawn.append(table)
    return {"arms": pd.concat(measured, ignore_index=True), "arm_samples": pd.concat(drawn, ignore_index=True)}
