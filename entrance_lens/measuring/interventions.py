"""Arms: one intervention each, measured by coverage and pass@1 under the study's own sampling settings.

In a finite format both are exact sums over the listed solutions, with no sampling noise. In free reasoning an arm
is sampled.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, cast

import pandas as pd
import torch

from entrance_lens.analysis.coverage import at_all_samples
from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.edits import ActivationPatch, Edit, OtherPrompt, Temperature
from entrance_lens.engine.scorer import score_variants
from entrance_lens.hooks import Sampling, Site, sample
from entrance_lens.measuring.cases import Case, Tables, Trace, solution_table
from entrance_lens.measuring.completions import judge_samples
from entrance_lens.measuring.free_cases import FreeCase
from entrance_lens.measuring.metrics import Metric, exact
from entrance_lens.measuring.rewinding import finished, reopened
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.runs.manifest import BASE, RL

FULL_BATCH = 256
"""Samples. Arms with fewer share a batch, unless they change weights: a batch runs one set of those."""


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


def arm_outcomes(arms: Sequence[Arm], cases: Sequence[Case], samples: int, sampling: Sampling, seed: int) -> Tables:
    """The one place that chooses between exact sums and samples."""
    if cases[0].task.format.finite:
        return {"arms": scored_arms(arms, cases, exact(samples), sampling)}
    return sampled_arms(arms, cases, samples, sampling, seed)


@torch.no_grad()
def scored_arms(
    arms: Sequence[Arm], cases: Sequence[Case], metrics: Mapping[str, Metric], sampling: Sampling
) -> pd.DataFrame:
    """Keyed by kind, window, value and problem, with a column for each metric. The metrics must read the same trees."""
    rows = []
    trees = list(map(metrics["pass_at_1"].tree, cases))
    for recipient in dict.fromkeys(arm.recipient for arm in arms):
        its_arms = [arm for arm in arms if arm.recipient is recipient]
        for variant, index, scored in score_variants(recipient, trees, sampling, [arm.edits for arm in its_arms]):
            values = {name: float(metric.value(cases[index], scored)) for name, metric in metrics.items()}
            keys = its_arms[variant].keys | {"problem": cases[index].key}
            rows.append(keys | values | {"unreached": int(scored.unreached.sum())})
    return pd.DataFrame(rows)


def sampled_arms(arms: Sequence[Arm], cases: Sequence[Case], samples: int, sampling: Sampling, seed: int) -> Tables:
    """`arms`, as from `scored_arms`, and `arm_samples`."""
    measured = []
    drawn = []
    solutions = solution_table(cases)
    for arm, groups in zip(arms, _samples_by_arm(arms, cases, samples, sampling, seed), strict=True):
        table = judge_samples(cases, groups).assign(**arm.keys)
        totals = at_all_samples(table, solutions).assign(unreached=table.groupby("problem")["unreached"].sum())
        measured.append(totals.reset_index().assign(**arm.keys))
        drawn.append(table)
    return {"arms": pd.concat(measured, ignore_index=True), "arm_samples": pd.concat(drawn, ignore_index=True)}


def _samples_by_arm(
    arms: Sequence[Arm], cases: Sequence[Case], samples: int, sampling: Sampling, seed: int
) -> list[Sequence[Sequence[Sample | Trace]]]:
    """For each arm and case. Samples that a case already has are not drawn again."""
    found: dict[int, Sequence[Sequence[Sample | Trace]]] = {}
    by_batch = defaultdict[object, list[int]](list)
    for place, arm in enumerate(arms):
        if isinstance(cases[0], FreeCase) and arm.kind in cases[0].traces:
            found[place] = [case.traces[arm.kind] for case in cast(Sequence[FreeCase], cases)]
        else:
            by_batch[_batch_of(arm) or place].append(place)
    at_once = max(1, FULL_BATCH // (len(cases) * samples))
    for places in by_batch.values():
        for start in range(0, len(places), at_once):
            together = places[start : start + at_once]
            groups = _drawn_together([arms[place] for place in together], cases, samples, sampling, seed)
            found |= {place: groups[turn * len(cases) :][: len(cases)] for turn, place in enumerate(together)}
    return [found[place] for place in range(len(arms))]


def _batch_of(arm: Arm) -> object:
    """Equal for arms that can share a batch at no cost, and None for one that cannot."""
    if arm.rewind_to:
        return arm.recipient, "rewound"
    if not all(isinstance(edit, ActivationPatch | Temperature) and edit.prompts is None for edit in arm.edits):
        return None
    donors = (getattr(edit, "donor", None) for edit in arm.edits)
    return arm.recipient, frozenset(donor for donor in donors if isinstance(donor, Checkpoint | OtherPrompt))


@torch.no_grad()
def _drawn_together(
    arms: Sequence[Arm], cases: Sequence[Case], samples: int, sampling: Sampling, seed: int
) -> Sequence[Sequence[Sample | Trace]]:
    """The first arm's samples of each case, then the second's, and so on."""
    model = arms[0].recipient
    if arms[0].rewind_to:
        free = cast(Sequence[FreeCase], cases)
        by_arm = (
            reopened(model, free, arm.rewinds, sampling, seed, arm.edits, retry=arm.rewind_to == "retry")
            for arm in arms
        )
        return finished(model, [group for groups in by_arm for group in groups], sampling, seed)
    edits = arms[0].edits
    if len(arms) > 1:
        edits = [
            dataclasses.replace(cast(Temperature, edit), prompts=range(turn * len(cases), (turn + 1) * len(cases)))
            for turn, arm in enumerate(arms)
            for edit in arm.edits
        ]
    return sample(model, [case.prompt for case in cases] * len(arms), samples, sampling, seed=seed, edits=edits)


def unedited(base: Checkpoint, rl: Checkpoint) -> list[Arm]:
    return [Arm.named(RL, rl), Arm.named(BASE, base)]


def distance(base: Checkpoint, rl: Checkpoint, sites: Sequence[Site]) -> float:
    """The Euclidean distance between the two checkpoints over these sites' weights."""
    ours, theirs = ([w for site in sites for w in c.network.units[site].parameters()] for c in (base, rl))
    return math.hypot(*(float((a.float() - b.float()).norm()) for a, b in zip(ours, theirs, strict=True)))
