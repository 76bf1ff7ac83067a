"""Edits at an opening in free text: rewind a sample to it, draw it again under the edit, and go on unedited.

The new opening is drawn from the candidates, given that one of them is written there. The draw is coupled to the
sample's own: it keeps its opening, and with it its ending, as often as the two distributions allow. So an edit that
changes nothing changes no sample, and the original samples are the paired control.
"""

import dataclasses
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.edits import Edit
from entrance_lens.engine.scorer import score, sweep
from entrance_lens.engine.tree import Scored
from entrance_lens.hooks import ForcedPrefix, Sampling, sample
from entrance_lens.measuring.cases import Case, Trace, without_top_p
from entrance_lens.measuring.free_cases import Cut, FreeCase
from entrance_lens.models.checkpoint import Checkpoint, Model, as_checkpoint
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
    """The samples under `label`, edited at the entrance or the first retry. One that lacks it is `unreached`."""
    return finished(checkpoint, reopened(checkpoint, cases, label, sampling, seed, edits, retry=retry), sampling, seed)


Start = tuple[FreeCase, str, tuple[int, ...]]
"""A sample to go on with: its case, a name that keys its random numbers, and its first tokens."""


def reopened(
    checkpoint: Checkpoint,
    cases: Sequence[FreeCase],
    label: str,
    sampling: Sampling,
    seed: int,
    edits: Sequence[Edit],
    *,
    retry: bool,
) -> list[list[Trace | Start]]:
    """For each case, its samples as they are, or up to their new opening where they get one."""
    cuts = [[case.cut(trace, int(retry)) for trace in case.traces[label]] for case in cases]
    plain, edited = _chances(checkpoint, cases, cuts, sampling, [(), edits])
    results: list[list[Trace | Start]] = [list(case.traces[label]) for case in cases]
    for case, of_case, case_cuts in zip(cases, results, cuts, strict=True):
        uniforms = generator(case, seed, f"rewind {retry}").random((len(of_case), 2))
        for index, (trace, cut) in enumerate(zip(case.traces[label], case_cuts, strict=True)):
            if cut is None:
                of_case[index] = dataclasses.replace(trace, unreached=True)
                continue
            span = trace.spans[int(retry)]
            openings = list(case.candidates(cut))
            written = openings.index(trace.ids[span.start : span.stop])
            before = plain[case, cut]
            after = edited[case, cut]
            keeps, chooses = uniforms[index]
            if keeps * before[written] > after[written]:
                opening = openings[int(pick((after - before).clip(min=0), chooses))]
                of_case[index] = (case, f"rewound {index}", cut.stem.ids + opening)
    return results


def finished(
    checkpoint: Checkpoint, groups: Sequence[Sequence[Trace | Start]], sampling: Sampling, seed: int
) -> list[list[Trace]]:
    starts = [one for group in groups for one in group if not isinstance(one, Trace)]
    endings = iter(finish(checkpoint, starts, sampling, seed))
    return [[one if isinstance(one, Trace) else next(endings) for one in group] for group in groups]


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
    for edits, scores in zip(variants, sweep(checkpoint, trees, sampling, variants), strict=True):
        chances: dict[tuple[FreeCase, Cut], np.ndarray] = {}
        for (case, case_cuts), choice, scored in zip(groups, choices, scores, strict=True):
            logprobs = scored.logprobs
            cuts_with_a_candidate = choice.cut_of[logprobs.isfinite()].unique()
            if len(cuts_with_a_candidate) < len(case_cuts):
                (uncut,) = score(checkpoint, [choice.tree], without_top_p(sampling), edits=edits)
                logprobs = under_top_p(scored, uncut)
            given = choice.given_one(logprobs).exp()
            chances |= {(case, cut): given[choice.cut_of == index].numpy() for index, cut in enumerate(case_cuts)}
        yield chances


def under_top_p(cut: Scored, uncut: Scored) -> Float[Tensor, " continuation"]:
    """Where top-p leaves no candidate after a preamble, they are weighed without it."""
    return torch.logaddexp(cut.logprobs.double(), uncut.logprobs.double() - FALLBACK_NATS)


def finish(checkpoint: Checkpoint, starts: Sequence[Start], sampling: Sampling, seed: int) -> list[Trace]:
    """One completion of each."""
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
