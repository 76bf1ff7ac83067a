"""Forks: cut a trace, let a checkpoint finish it many times, and see how often it still ends as the trace did.

That share starts at the outcome's own frequency and ends at 1. Where it rises, the outcome was decided.
"""

import dataclasses
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd

from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.prompts import role_indices
from entrance_lens.errors import InputError
from entrance_lens.hooks import ENTRANCE, ROLES, ForcedPrefix, Sampling, sample
from entrance_lens.measuring.batch import Batch, traces_of, tree_of
from entrance_lens.measuring.cases import Case, Trace
from entrance_lens.measuring.completions import judge
from entrance_lens.models.checkpoint import Checkpoint, Model, as_checkpoint
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.tasks.task import Problem, Task

CUTS, ENDINGS = {True: 16, False: 6}, {True: 16, False: 4}
"""At most, in a finite format and in free text."""
_SENTENCE_END = re.compile(r"[.!?;](?=\s)|\n+")

Cut = tuple[Trace, int]
"""A trace, and how many of its tokens are kept."""


def resample_from(
    checkpoint: Model,
    task: Task,
    problem: Problem,
    completion: str | Sample,
    sampling: Sampling,
    *,
    at: Literal["sentence", "token"] | Sequence[int] = "sentence",
    samples: int = 8,
    seed: int = 0,
) -> pd.DataFrame:
    """Finish a completion again from each of its sentences or tokens, to see where its outcome is decided.

    Args:
        checkpoint: The one that finishes it. It need not be the one that wrote it.
        task: From `load_task`.
        problem: One of the task's.
        completion: Its text, or a result of `hooks.sample`.
        sampling: The temperature, top-p and length limit.
        at: `sentence`, `token`, or how many tokens to keep at each cut.
        samples: Endings for each cut.
        seed: For the random numbers.

    Returns:
        A row for each ending: the `step` of its cut, the whole `completion`, whether it is `correct` or `truncated`,
        its `outcome` (the solution's name, `correct` or `wrong`), and whether that is the `same` as the original's.

    Example:
        resample_from(rl, task, problem, text, sampling).groupby("step")["same"].mean()
    """
    checkpoint = as_checkpoint(checkpoint)
    case = Case(task, problem, checkpoint.codec)
    if isinstance(completion, str):
        trace = Trace(case, case.prompt.encode_exactly(completion), truncated=False)
    else:
        trace = Trace(case, completion.ids, completion.truncated)
    named = {"sentence": sentence_starts(trace), "token": range(len(trace.ids))}
    steps = named.get(at, ()) if isinstance(at, str) else at
    if not len(steps) or not all(0 <= step < len(trace.ids) for step in steps):
        raise InputError(f"`at` is 'sentence', 'token', or steps from 0 to {len(trace.ids) - 1}. Got {at!r}.")
    return endings(checkpoint, [(trace, int(step)) for step in steps], samples, sampling, seed).drop(columns="cut")


def sentence_starts(trace: Trace) -> list[int]:
    ends = trace.case.prompt.codec.offsets(trace.ids)
    steps = {bisect_left(ends, found.end()) + 1 for found in _SENTENCE_END.finditer(trace.text)}
    return sorted(step for step in {0, *steps} if step < len(trace.ids))


def endings(checkpoint: Checkpoint, cuts: Sequence[Cut], count: int, sampling: Sampling, seed: int) -> pd.DataFrame:
    """The cuts of one trace share what they keep, so it is computed once."""
    prompts = [dataclasses.replace(trace.case.prompt, key=f"{trace.case.key} fork {step}") for trace, step in cuts]
    kept = ForcedPrefix([trace.ids[:step] for trace, step in cuts])
    rows = []
    for number, ((trace, step), group) in enumerate(
        zip(cuts, sample(checkpoint, prompts, count, sampling, seed=seed, edits=[kept]), strict=True)
    ):
        original = _ending(trace.case, trace)["outcome"]
        found = (_ending(trace.case, one) for one in group)
        rows += [{"cut": number, "step": step, **one, "same": one["outcome"] == original} for one in found]
    return pd.DataFrame(rows)


def _ending(case: Case, one: Sample | Trace) -> dict[str, Any]:
    judged = judge(case, one)
    outcome = (judged.canonical or "correct") if judged.correct else "wrong"
    return {"completion": one.text, "correct": judged.correct, "truncated": one.truncated, "outcome": outcome}


def _cut_steps(trace: Trace, roles: np.ndarray, most: int) -> list[int]:
    """The start and both ends of the entrance. Then, evenly thinned, each sentence's start and each change of role."""
    entrance = np.flatnonzero(np.isin(roles, role_indices(ENTRANCE))).tolist()
    always = {0, *entrance[:1], *(step + 1 for step in entrance[-1:])} - {len(roles)}
    others = sorted({*sentence_starts(trace), *(np.flatnonzero(np.diff(roles)) + 1).tolist()} - always)
    count = min(len(others), most - len(always))
    return sorted({*always, *(others[int((place + 0.5) * len(others) / count)] for place in range(count))})


def forks(batch: Batch) -> pd.DataFrame:
    """For each checkpoint's first sample, finished by each: a row for each cut, and one for the whole trace.

    `role` is the commonest one among the tokens since the cut before.
    """
    cuts, rows, wholes = list[Cut](), [], []
    for case in batch.cases:
        for writer in (BASE, RL):
            (trace,) = traces_of(batch, case, writer, 1)
            roles = tree_of([trace]).step_roles[0]
            steps = [*_cut_steps(trace, roles, CUTS[batch.is_exact]), len(roles)]
            passed = ["", *(ROLES[Counter(roles[a:b].tolist()).most_common(1)[0][0]].value for a, b in pairwise(steps))]
            keys = {"problem": case.key, "writer": writer, "length": len(roles)}
            *own, whole = (keys | {"step": step, "role": role} for step, role in zip(steps, passed, strict=True))
            cuts += [(trace, step) for step in steps[:-1]]
            rows += own
            wholes.append(
                whole | {"same": 1.0, "correct": float(judge(case, trace).correct), "truncated": float(trace.truncated)}
            )
    tables = []
    for finisher in (BASE, RL):
        drawn = endings(batch.load(finisher), cuts, ENDINGS[batch.is_exact], batch.sampling, batch.seed)
        shares = drawn.groupby("cut")[["same", "correct", "truncated"]].mean()
        tables += [own.assign(finisher=finisher) for own in (pd.DataFrame(rows).join(shares), pd.DataFrame(wholes))]
    return pd.concat(tables).sort_values(["writer", "finisher", "step"], ignore_index=True)


def completions(batch: Batch) -> int:
    return 4 * CUTS[batch.is_exact] * ENDINGS[batch.is_exact]
