"""Arms: one intervention each, measured by coverage and pass@1 under the study's own sampling settings.

In a finite format both are exact sums over the listed solutions, with no sampling noise. In free reasoning an arm
is sampled.
"""

import dataclasses
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from entrance_lens.analysis.coverage import at_all_samples
from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.edits import Edit
from entrance_lens.engine.scorer import score_variants
from entrance_lens.engine.tree import Scored
from entrance_lens.hooks import ForcedPrefix, Sampling, Site, sample
from entrance_lens.measuring.cases import Case, Tables, Trace, solution_table
from entrance_lens.measuring.completions import judge_samples
from entrance_lens.measuring.free_cases import Cut, FreeCase
from entrance_lens.measuring.metrics import Metric, exact, score_both_ways
from entrance_lens.models.checkpoint import Checkpoint, Model, as_checkpoint
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.tasks.task import Problem, Task

CUTS_PER_TREE = 16
FALLBACK_NATS = 60.0


def resample(
    checkpoint: Model,
    task: Task,
    problem: Problem,
    samples: Sequence[Sample],
    sampling: Sampling,
    *,
    edits: Sequence[Edit],
    retry: bool = False,
    seed: int = 0,
) -> list[Trace]:
    """A checkpoint's own samples of a problem in free text, with the edits made at the entrance or the first retry.

    Each result has `text`, `ids` and `truncated`, and is `unreached` if it has no such opening to rewind to.

    Args:
        checkpoint: The one that drew the samples.
        task: From `load_task`.
        problem: One of the task's.
        samples: From `hooks.sample`.
        sampling: The temperature, top-p and length limit.
        edits: They act as the opening is drawn again.
        retry: Rewind to the first retry in place of the entrance.
        seed: For the random numbers.
    """
    checkpoint = as_checkpoint(checkpoint)
    case = FreeCase(Case(task, problem, checkpoint.codec), {"": [(one.ids, one.truncated) for one in samples]}, 1)
    return rewind(checkpoint, [case], "", sampling, seed, edits, retry=retry)[0]


@torch.no_grad()
def rewind(
    checkpoint: Checkpoint,
    cases: Sequence[FreeCase],
    label: str,
    sampling: Sampling,
    seed: int,
    edits: Sequence[Edit],
    *,
    retry: bool = False,
) -> list[list[Trace]]:
    """The samples under `label`, edited at the entrance or the first retry. One that lacks it is `unreached`.

    Edits at an opening in free text: rewind a sample to it, draw the opening again under the edit, and go on unedited.

    The new opening is drawn from the candidates, given that one of them is written there. The draw is coupled to the
    sample's own: it keeps its opening, and with it its ending, as often as the two distributions allow. So an edit that
    changes nothing changes no sample, and the original samples are the paired control.
    """
    cuts = [[case.cut(trace, int(retry)) for trace in case.traces[label]] for case in cases]
    plain, edited = _chances(checkpoint, cases, cuts, sampling, [(), edits])
    results = [list(case.traces[label]) for case in cases]
    starts = []
    places = []
    for case, traces, case_cuts in zip(cases, results, cuts, strict=True):
        uniforms = generator(case, seed, f"rewind {retry}").random((len(traces), 2))
        for index, (trace, cut) in enumerate(zip(traces, case_cuts, strict=True)):
            if cut is None:
                traces[index] = dataclasses.replace(trace, unreached=True)
                continue
            span = trace.spans[int(retry)]
            openings = list(case.candidates(cut))
            written = openings.index(trace.ids[span.start : span.stop])
            before = plain[case, cut]
            after = edited[case, cut]
            (keeps, chooses) = uniforms[index]
            if keeps * before[written] > after[written]:
                opening = openings[int(pick((after - before).clip(min=0), chooses))]
                starts.append((case, f"rewound {index}", cut.stem.ids + opening))
                places.append((traces, index))
    for (traces, index), trace in zip(places, finish(checkpoint, starts, sampling, seed), strict=True):
        traces[index] = trace
    return results


def _chances(
    checkpoint: Checkpoint,
    cases: Sequence[FreeCase],
    cuts: Sequence[Sequence[Cut | None]],
    sampling: Sampling,
    variants: Sequence[Sequence[Edit]],
) -> Iterator[dict[tuple[FreeCase, Cut], np.ndarray]]:
    """For each set of edits, the probability of each candidate after each cut."""
    groups = []
    for case, case_cuts in zip(cases, cuts, strict=True):
        distinct = sorted(dict.fromkeys(filter(None, case_cuts)), key=lambda cut: cut.stem.ids)
        groups += [(case, distinct[start : start + CUTS_PER_TREE]) for start in range(0, len(distinct), CUTS_PER_TREE)]
    choices = [case.choices(case_cuts) for case, case_cuts in groups]
    trees = [choice.tree for choice in choices]
    for edits in variants:
        chances: dict[tuple[FreeCase, Cut], np.ndarray] = {}
        scores = map(under_top_p, *score_both_ways(checkpoint, trees, sampling, edits))
        for (case, case_cuts), choice, logprobs in zip(groups, choices, scores, strict=True):
            given = choice.given_one(logprobs).exp()
            chances |= {(case, cut): given[choice.cut_of == index].numpy() for index, cut in enumerate(case_cuts)}
        yield chances


def under_top_p(cut: Scored, uncut: Scored) -> Float[Tensor, " continuation"]:
    """Where top-p leaves no candidate after a preamble, they are weighed without it."""
    return torch.logaddexp(cut.logprobs.double(), uncut.logprobs.double() - FALLBACK_NATS)


def finish(
    checkpoint: Checkpoint, starts: Sequence[tuple[FreeCase, str, tuple[int, ...]]], sampling: Sampling, seed: int
) -> list[Trace]:
    """One completion of each (case, name, first tokens). The name keys its random numbers."""
    if not starts:
        return []
    prompts = [dataclasses.replace(case.prompt, key=f"{case.key} {name}") for case, name, _ in starts]
    drawn = sample(checkpoint, prompts, 1, sampling, seed=seed, edits=[ForcedPrefix([ids for *_, ids in starts])])
    return [Trace(case, one.ids, one.truncated) for (case, *_), (one,) in zip(starts, drawn, strict=True)]


def generator(case: FreeCase, seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(f"{case.key} {purpose}".encode()), seed])


def pick(weights: np.ndarray, uniforms: np.ndarray | float) -> np.ndarray:
    """For each number in [0, 1), an index drawn in proportion to the weights."""
    total = weights.cumsum()
    return np.asarray(np.searchsorted(total, uniforms * total[-1], side="right").clip(max=len(total) - 1))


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
    """`arms`, as from `scored_arms`, and `arm_samples`. Samples that a case already has are not drawn again."""
    measured = []
    drawn = []
    solutions = solution_table(cases)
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


def unedited(base: Checkpoint, rl: Checkpoint) -> list[Arm]:
    return [Arm.named(RL, rl), Arm.named(BASE, base)]


def distance(base: Checkpoint, rl: Checkpoint, sites: Sequence[Site]) -> float:
    """The Euclidean distance between the two checkpoints over these sites' weights."""
    ours, theirs = ([w for site in sites for w in c.network.units[site].parameters()] for c in (base, rl))
    return math.hypot(*(float((a.float() - b.float()).norm()) for a, b in zip(ours, theirs, strict=True)))
