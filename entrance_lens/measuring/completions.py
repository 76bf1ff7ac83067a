"""Sampled completions with the verifier's reading of each, and next-token entropy along them.

Pass@k and coverage@k are estimated from the samples table. Entropy is that of the distribution each token was
drawn from, after temperature and top-p, on the checkpoint's own samples: at later steps two checkpoints are
compared on different prefixes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.prompts import ROLE_INDEX
from entrance_lens.engine.sampler import continue_samples
from entrance_lens.engine.tree import Scored
from entrance_lens.hooks import Sampling, Tree, sample, score
from entrance_lens.measuring.cases import Case, Tables, Trace, by_step_and_role, stack
from entrance_lens.models.checkpoint import Checkpoint, Thicket
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.judging import verdict
from entrance_lens.tasks.task import UNITS, Judgement
from entrance_lens.tasks.text.answers import has_several_answers, is_in_a_thought, through_first_answer

THOUGHT_OPENS_WITHIN = 40
"""Characters at a prompt's end. An earlier `<think>` is part of the instructions."""
_LABELS = [field.name for field in dataclasses.fields(Judgement) if field.type == str | None]


def draw_samples(
    checkpoint: Checkpoint, cases: Sequence[Case], count: int, sampling: Sampling, seed: int, first: int = 0
) -> Tables:
    """`samples`, keyed by problem and sample, and `entropy`, by problem, step and role.

    In free reasoning a sample also has the step at which its entrance starts, and a thicket's has its `member`.
    """
    groups = sample(checkpoint, [case.prompt for case in cases], count, sampling, seed=seed, first=first)
    traces = [[Trace(case, one.ids, one.truncated) for one in group] for case, group in zip(cases, groups, strict=True)]
    table = sample_table(cases, traces)
    table["sample"] += first
    return {"samples": _with_members(table, checkpoint), "entropy": entropy_table(cases, groups)}


def sample_table(cases: Sequence[Case], groups: Sequence[Sequence[Trace]]) -> pd.DataFrame:
    traces = [trace for group in groups for trace in group]
    table = judge_samples(cases, groups).assign(**_by_first_answer(traces))
    table["ids"] = [trace.ids for trace in traces]
    return table if cases[0].task.format.finite else table.assign(entrance_step=_entrance_steps(traces))


def _with_members(samples: pd.DataFrame, checkpoint: Checkpoint) -> pd.DataFrame:
    if not isinstance(checkpoint, Thicket):
        return samples
    return samples.assign(member=(samples["sample"] % checkpoint.size).astype("string"))


def entropy_table(cases: Sequence[Case], groups: Sequence[Sequence[Sample]]) -> pd.DataFrame:
    return stack(cases, [_entropy(group) for group in groups])


def with_more_samples(stored: Tables, further: Tables) -> Tables:
    """The tables that drawing them all at once would have given."""
    samples = pd.concat([stored["samples"], further["samples"]], ignore_index=True)
    samples["ids"] = [tuple(map(int, ids)) for ids in samples["ids"]]
    return {"samples": samples[further["samples"].columns], "entropy": _pooled(stored["entropy"], further["entropy"])}


def with_more_tokens(
    stored: Tables, checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling, seed: int
) -> Tables:
    """The tables that this length limit would have given, from those of a lower one. Only cut-off samples go on."""
    rows = stored["samples"].groupby("problem")
    traces = {
        (case, row.sample): Trace(case, tuple(map(int, row.ids)), row.truncated)
        for case in cases
        for row in rows.get_group(case.key).itertuples()
    }
    count = len(traces) // len(cases)
    entropies = [stored["entropy"]]
    cut_off = [key for key, trace in traces.items() if trace.truncated]
    starts = [(case.prompt, number, traces[case, number].ids) for case, number in cut_off]
    continued = continue_samples(checkpoint, starts, count, sampling, seed) if starts else []
    for (case, number), longer in zip(cut_off, continued, strict=True):
        new_steps = _entropy([longer]).iloc[len(traces[case, number].ids) :]
        entropies.append(new_steps.assign(problem=case.key))
        traces[case, number] = Trace(case, longer.ids, longer.truncated)
    table = sample_table(cases, [[traces[case, number] for number in range(count)] for case in cases])
    return {"samples": _with_members(table, checkpoint), "entropy": _pooled(*entropies)}


def _pooled(*entropies: pd.DataFrame) -> pd.DataFrame:
    """One table of entropies from those of other tokens."""
    table = pd.concat(entropies, ignore_index=True)
    table = table.assign(entropy=table["entropy"] * table["tokens"], order=table["role"].map(ROLE_INDEX))
    sums = table.groupby(["problem", "step", "order", "role"], as_index=False).sum().drop(columns="order")
    return sums.assign(entropy=sums["entropy"] / sums["tokens"])


def judged_again(samples: pd.DataFrame, cases: Sequence[Case]) -> pd.DataFrame:
    """A stored table of samples, with today's reading of each."""
    by_key = {case.key: case for case in cases}
    traces = [Trace(by_key[row.problem], tuple(map(int, row.ids)), row.truncated) for row in samples.itertuples()]
    readings = pd.DataFrame([vars(judge(t.case, t)) for t in traces]).astype(dict.fromkeys(_LABELS, "string"))
    steps = {"entrance_step": _entrance_steps(traces)} if "entrance_step" in samples else {}
    return samples.assign(**readings, **steps, **_by_first_answer(traces))


def _by_first_answer(traces: Sequence[Trace]) -> dict[str, Any]:
    """Where the last of several answers counts, columns `other_*` with what the first would give."""
    task = traces[0].case.task
    if not task.format.marks_answers or task.format.counted_answer == "first" or not task.traits.reads_answers:
        return {}

    def by_first(case: Case, one: Trace) -> Judgement:
        text = task.format.until_stop(one.text)
        by_last = judge(case, one)
        may_differ = by_last.reason != Reason.TRUNCATED and has_several_answers(text)
        return task.judge(case.problem, through_first_answer(text)) if may_differ else by_last

    judged = [by_first(trace.case, trace) for trace in traces]
    units = {f"other_{unit}": pd.array([getattr(one, unit) for one in judged], "string") for unit in UNITS}
    return {"other_correct": [one.correct for one in judged]} | units


def _entrance_steps(traces: Sequence[Trace]) -> Any:
    return pd.array([trace.spans[0].start if trace.spans else None for trace in traces], "Int64")


def judge_samples(cases: Sequence[Case], groups: Sequence[Sequence[Sample | Trace]]) -> pd.DataFrame:
    rows = [
        _row(case, index, one) for case, group in zip(cases, groups, strict=True) for index, one in enumerate(group)
    ]
    return pd.DataFrame(rows).astype(dict.fromkeys(_LABELS, "string"))


def judge(case: Case, one: Sample | Trace) -> Judgement:
    thinks = one.truncated and is_in_a_thought(case.prompt.text[-THOUGHT_OPENS_WITHIN:])
    at_the_end = case.room is not None and len(one.ids) >= case.room
    return verdict(
        case.task, case.problem, one.text, one.truncated, thinks, judge=case.task.judge, out_of_context=at_the_end
    )


def _row(case: Case, index: int, one: Sample | Trace) -> dict[str, Any]:
    return {
        "problem": case.key,
        "sample": index,
        "completion": one.text,
        "tokens": len(one.ids),
        "truncated": one.truncated,
        "unreached": one.unreached,
        **vars(judge(case, one)),
    }


def _entropy(group: Sequence[Sample]) -> pd.DataFrame:
    columns = zip(*((np.arange(len(one.ids)), one.roles, one.entropies) for one in group), strict=True)
    sums = by_step_and_role(*map(np.concatenate, columns))
    return sums.assign(entropy=sums["total"] / sums["tokens"]).drop(columns="total")


@torch.no_grad()
def given_samples(
    checkpoint: Checkpoint, cases: Sequence[Case], groups: Sequence[Sequence[Trace]], scored: int, sampling: Sampling
) -> Tables:
    """The tables of `draw_samples`, and `plausibility`. That and `entropy` are of each problem's first `scored`."""
    read = []
    for case, traces in zip(cases, groups, strict=True):
        trees = [Tree(case.prompt, [trace.ids]) for trace in traces[:scored]]  # A tree is never split.
        read.append(list(map(_as_sample, traces, score(checkpoint, trees, sampling))))
    plausibility = [
        {"problem": case.key, "sample": number, **_surprise(one)}
        for case, group in zip(cases, read, strict=True)
        for number, one in enumerate(group)
    ]
    return {
        "samples": sample_table(cases, groups),
        "entropy": entropy_table(cases, read),
        "plausibility": pd.DataFrame(plausibility),
    }


def _as_sample(trace: Trace, scored: Scored) -> Sample:
    logprobs = scored.token_logprobs[0].numpy()
    entropies = scored.entropies[0].numpy()
    return Sample(trace.text, trace.ids, trace.truncated, False, logprobs, entropies, scored.tree.step_roles[0], {})


def _surprise(one: Sample) -> dict[str, float]:
    """A token that was drawn from a distribution is, on average, as surprising as that distribution's entropy.

    The last token is left out, since a server may have dropped it and it is then a guess.
    """
    excess = -(one.logprobs + one.entropies)[:-1]
    possible = np.isfinite(excess)
    return {"tokens": len(excess), "impossible": int((~possible).sum()), "excess": float(excess[possible].sum())}
