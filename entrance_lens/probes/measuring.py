"""The two ways to measure. A study chooses one by its format, once, and all its probes follow from that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.behaviour import access, sampled_access
from entrance_lens.probes.behaviour.samples import draw_samples
from entrance_lens.probes.inputs.exact import Case, Tables
from entrance_lens.probes.inputs.sampled import free_cases
from entrance_lens.probes.interventions.arms import Arm, sampled_arms, scored_arms
from entrance_lens.probes.layers import metrics
from entrance_lens.probes.layers.attribution import attribute_each
from entrance_lens.probes.layers.path import sampled_maps
from entrance_lens.runs.store import RL
from entrance_lens.tasks.format import Format, Sampling

if TYPE_CHECKING:
    from entrance_lens.studies.study import Study


@dataclass(frozen=True, eq=False)
class Measuring:
    needs: str
    """The formats that it serves, in words."""
    is_exact: bool
    prepare: Callable[[Sequence[Case], Callable[[], pd.DataFrame], Sequence[str], int], Sequence[Case]]
    """Gives cases their trees, from the table of samples, the checkpoints whose samples count, and how many do."""
    measure_arms: Callable[[Sequence[Arm], Sequence[Case], int, Sampling, int], Tables]
    """With a number of samples and a seed."""
    measure_alone: Callable[[Checkpoint, Sequence[Case], "Study", Sampling], Tables]
    """The tables of `access` for one model outside a run, with the samples that they need."""
    maps: Callable[..., list[Tables]]
    """The tables of `attribution` for each of some measures. It takes the arguments of `sampled_maps`."""


def _exact_arms(arms: Sequence[Arm], cases: Sequence[Case], samples: int, sampling: Sampling, seed: int) -> Tables:
    return {"arms": scored_arms(arms, cases, metrics.exact(samples), sampling)}


def _sampled_access(model: Checkpoint, cases: Sequence[Case], study: "Study", sampling: Sampling) -> Tables:
    count = max(2 * study.traces, study.samples if cases[0].solutions else 0)
    samples = draw_samples(model, cases, count, sampling, study.seed)["samples"].assign(checkpoint=RL)
    free = free_cases(cases, samples[samples["sample"] < 2 * study.traces], [RL], study.traces)
    return {"samples": samples, **sampled_access.free_access(model, RL, free, sampling, study.seed)}


def _exact_maps(
    base: Checkpoint,
    rl: Checkpoint,
    cases: Sequence[Case],
    measures: Sequence[str],
    count: int,
    sampling: Sampling,
    *_: object,
) -> list[Tables]:
    return attribute_each(base, rl, cases, [metrics.of_outcome(measure, count) for measure in measures], sampling)


EXACT = Measuring(
    needs="a finite format",
    is_exact=True,
    prepare=lambda cases, samples, labels, traces: cases,
    measure_arms=_exact_arms,
    measure_alone=lambda model, cases, study, sampling: access.access_and_execution(model, cases, sampling),
    maps=_exact_maps,
)
SAMPLED = Measuring(
    needs="free reasoning",
    is_exact=False,
    prepare=lambda cases, samples, labels, traces: free_cases(cases, samples(), labels, traces),
    measure_arms=sampled_arms,
    measure_alone=_sampled_access,
    maps=sampled_maps,
)


def measuring_for(format: Format) -> Measuring:
    return EXACT if format.finite else SAMPLED
