"""The two ways to measure. A study chooses one by its format, once, and all its probes follow from that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pandas as pd

from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.behaviour import access, sampled_access
from entrance_lens.probes.behaviour.confidence import CONFIDENCE
from entrance_lens.probes.behaviour.examples import EXAMPLES
from entrance_lens.probes.behaviour.first_token import FIRST_TOKEN
from entrance_lens.probes.behaviour.likelihood import LIKELIHOOD
from entrance_lens.probes.behaviour.members import MEMBERS
from entrance_lens.probes.behaviour.samples import draw_samples
from entrance_lens.probes.behaviour.staircase import STAIRCASE
from entrance_lens.probes.changes.decisive import DECISIVE
from entrance_lens.probes.changes.directions import DIRECTIONS
from entrance_lens.probes.changes.forks import FORKS
from entrance_lens.probes.changes.neurons import NEURONS
from entrance_lens.probes.changes.update import RANKS, SPECTRUM
from entrance_lens.probes.changes.when import WHEN
from entrance_lens.probes.inputs.exact import Case, Tables
from entrance_lens.probes.inputs.sampled import free_cases, sampled_cases
from entrance_lens.probes.interventions.arms import Arm, sampled_arms, scored_arms
from entrance_lens.probes.layers import metrics
from entrance_lens.probes.layers.attribution import attribute
from entrance_lens.probes.layers.direct import DIRECT
from entrance_lens.probes.layers.lens import LENS
from entrance_lens.probes.layers.residuals import RESIDUALS
from entrance_lens.probes.layers.weights import WEIGHTS
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, Probe
from entrance_lens.runs.store import BASE, RL
from entrance_lens.studies.planning import interventions, layer_jobs, map_jobs
from entrance_lens.studies.planning.jobs import SAMPLES
from entrance_lens.tasks.format import Format, Sampling

if TYPE_CHECKING:
    from entrance_lens.studies.running.runner import Runner
    from entrance_lens.studies.study import Study


@dataclass(frozen=True)
class Measuring:
    needs: str
    """The formats that it serves, in words."""
    is_exact: bool
    probes: Mapping[str, Probe]
    prepare: Callable[[Sequence[Case], Callable[[], pd.DataFrame], Sequence[str], int], Sequence[Case]]
    """Gives cases their trees, from the table of samples, the checkpoints whose samples count, and how many do."""
    measure_arms: Callable[[Sequence[Arm], Sequence[Case], int, Sampling, int], Tables]
    """With a number of samples and a seed."""
    choose_metric: Callable[["Runner"], str | None]
    """What the layer probes teacher-force, if anything."""
    measure_alone: Callable[[Checkpoint, Sequence[Case], "Study", Sampling], Tables]
    """The tables of `access` for one model outside a run, with the samples that they need."""
    map_alone: Callable[[Checkpoint, Checkpoint, Sequence[Case], "Study", Sampling], Tables]
    """The tables of `attribution` for a base and a model outside a run."""


def _by_name(*probes: Probe) -> dict[str, Probe]:
    return {probe.name: probe for probe in probes}


def _exact_arms(arms: Sequence[Arm], cases: Sequence[Case], samples: int, sampling: Sampling, seed: int) -> Tables:
    return {"arms": scored_arms(arms, cases, metrics.exact(samples), sampling)}


def _sampled_access(model: Checkpoint, cases: Sequence[Case], study: "Study", sampling: Sampling) -> Tables:
    count = max(2 * study.traces, study.samples if cases[0].solutions else 0)
    samples = draw_samples(model, cases, count, sampling, study.seed)["samples"].assign(checkpoint=RL)
    free = free_cases(cases, samples[samples["sample"] < 2 * study.traces], [RL], study.traces)
    return {"samples": samples, **sampled_access.free_access(model, RL, free, sampling, study.seed)}


def _exact_map(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], study: "Study", sampling: Sampling) -> Tables:
    return attribute(base, rl, cases, metrics.coverage(study.unit or "family", study.samples), sampling)


def _entropy_map(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], study: "Study", sampling: Sampling) -> Tables:
    free = sampled_cases({BASE: base, RL: rl}, cases, study.samples, study.traces, sampling, seed=0)
    return attribute(base, rl, free, metrics.ENTRANCE_ENTROPY, sampling)


_IN_BOTH = (
    *(SAMPLES, FIRST_TOKEN, LENS, STAIRCASE, RESIDUALS, WEIGHTS, DIRECT, EXAMPLES, CONFIDENCE),
    *(layer_jobs.SWEEPS, layer_jobs.HEADS, layer_jobs.SHAPLEY),
    *(DECISIVE, FORKS, WHEN, DIRECTIONS, SPECTRUM, RANKS, NEURONS),
)
EXACT = Measuring(
    "a finite format",
    True,
    _by_name(*_IN_BOTH, access.ACCESS, LIKELIHOOD, MEMBERS, layer_jobs.EXACT_ATTRIBUTION, *interventions.EXACT),
    lambda cases, samples, labels, traces: cases,
    _exact_arms,
    layer_jobs.exact_metric,
    lambda model, cases, study, sampling: access.access_and_execution(model, cases, sampling),
    _exact_map,
)
SAMPLED = Measuring(
    "free reasoning",
    False,
    _by_name(
        *_IN_BOTH,
        sampled_access.ACCESS,
        replace(LIKELIHOOD, requires=(*LIKELIHOOD.requires, ONE_SET_OF_LAYERS)),
        *(map_jobs.SAMPLED_ATTRIBUTION, map_jobs.MAP, map_jobs.MAP_BY_BLOCK),
        *interventions.SAMPLED,
    ),
    lambda cases, samples, labels, traces: free_cases(cases, samples(), labels, traces),
    sampled_arms,
    layer_jobs.sampled_metric,
    _sampled_access,
    _entropy_map,
)


def measuring_for(format: Format) -> Measuring:
    return EXACT if format.finite else SAMPLED
