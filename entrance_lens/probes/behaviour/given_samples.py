"""Samples that another engine drew: their tables, and how likely the checkpoint finds them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.tree import Scored
from entrance_lens.hooks import Sampling, Tree, score
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.behaviour.samples import entropy_table, sample_table
from entrance_lens.probes.inputs.exact import Case, Tables
from entrance_lens.probes.inputs.traces import Trace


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
        for case, own in zip(cases, read, strict=True)
        for number, one in enumerate(own)
    ]
    return {
        "samples": sample_table(cases, groups),
        "entropy": entropy_table(cases, read),
        "plausibility": pd.DataFrame(plausibility),
    }


def _as_sample(trace: Trace, scored: Scored) -> Sample:
    logprobs, entropies = scored.token_logprobs[0].numpy(), scored.entropies[0].numpy()
    return Sample(trace.text, trace.ids, trace.truncated, False, logprobs, entropies, scored.tree.step_roles[0], {})


def _surprise(one: Sample) -> dict[str, float]:
    """A token that was drawn from a distribution is, on average, as surprising as that distribution's entropy.

    The last token is left out, since a server may have dropped it and it is then a guess.
    """
    excess = -(one.logprobs + one.entropies)[:-1]
    possible = np.isfinite(excess)
    return {"tokens": len(excess), "impossible": int((~possible).sum()), "excess": float(excess[possible].sum())}
