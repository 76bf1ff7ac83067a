"""Samples along the path from RL's weights to the base's, each with the slopes of its log-probability."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from entrance_lens.analysis.maps import groups
from entrance_lens.analysis.maps.slopes import SCORES
from entrance_lens.engine.nucleus import SoftSampling
from entrance_lens.engine.scoring.slopes import slopes
from entrance_lens.hooks import ROLES, Sampling, WeightBlend, sample
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.behaviour.samples import judge_samples
from entrance_lens.probes.inputs.exact import Case


def path_samples(
    base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], t: float, count: int, sampling: Sampling, seed: int
) -> pd.DataFrame:
    """`count` judged samples of each problem from the weights RL + t (base - RL), under a soft top-p and top-k.

    Each has a column of scores for each kind of position, with one score for each site in the model's order. Their
    random numbers are their own, so that the two checkpoints' samples can serve as a baseline.
    """
    soft, blend = SoftSampling(**sampling.model_dump()), WeightBlend(base, tuple(rl.network.units), t)
    prompts = [replace(case.prompt, key=f"{case.key} at {t:.6f}") for case in cases]
    drawn = sample(rl, prompts, count, soft, seed=seed, edits=[blend])
    pairs = [(prompt, one) for prompt, group in zip(prompts, drawn, strict=True) for one in group]
    by_role = slopes(rl, blend, pairs, soft)
    scores = {}
    for position in dict.fromkeys(map(groups.position_of, ROLES)):
        is_here = [groups.position_of(role) == position for role in ROLES]
        scores[SCORES + position] = list(by_role[:, :, is_here].sum(-1).astype(np.float32))
    return judge_samples(cases, drawn).assign(t=t, **scores)
