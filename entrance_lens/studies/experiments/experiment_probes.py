"""What a study of training methods measures on each of its checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import pandas as pd

from entrance_lens.analysis.measures import coverage, expansion
from entrance_lens.analysis.statistics.estimators import label_entropies
from entrance_lens.hooks import memory_budget
from entrance_lens.models.checkpoint import Checkpoint, Thicket, find
from entrance_lens.probes.behaviour.confidence import confidence
from entrance_lens.probes.behaviour.members import members
from entrance_lens.probes.behaviour.samples import draw_samples
from entrance_lens.probes.inputs.exact import Case, Tables, solution_table, without_top_p
from entrance_lens.probes.interventions.arms import Arm, scored_arms
from entrance_lens.probes.layers import metrics
from entrance_lens.runs.store import BASE, RL
from entrance_lens.studies.experiments.experiment import Experiment
from entrance_lens.studies.planning.built_in import BUILT_IN
from entrance_lens.studies.resolve import Resolved, resolve
from entrance_lens.studies.study import Study
from entrance_lens.tasks.task import Enumerable

Place = Literal["base", "between", "last"]


@dataclass(frozen=True)
class Subject:
    """A unit of work: everything about one checkpoint."""

    checkpoint: str
    """Its key in the tables."""
    study: Study
    """Its base, and itself as `rl`."""
    experiment: Experiment
    place: Place


@lru_cache(maxsize=2)
def _prepared(study: str) -> tuple[Resolved, list[Case]]:
    resolved = resolve(Study.model_validate_json(study))
    return resolved, resolved.cases()


def is_exact(resolved: Resolved) -> bool:
    """Whether the listed solutions are all the correct completions."""
    return resolved.measuring.is_exact and isinstance(resolved.task, Enumerable) and resolved.task.verifies_every_step


def measure_subject(subject: Subject) -> Tables:
    experiment, of_base = subject.experiment, subject.study.model_copy(update={"rl": (subject.study.base,)})
    resolved, cases = _prepared(of_base.model_dump_json())
    resolved = replace(resolved, sources={BASE: resolved.sources[BASE], RL: find(subject.study.rl[0])})
    model, sampling = resolved.load(RL), resolved.sampling
    exact = is_exact(resolved) and not isinstance(model, Thicket)
    count = (experiment.samples_between if exact and subject.place == "between" else None) or experiment.samples
    with memory_budget(experiment.memory):
        tables = draw_samples(model, cases, count, sampling, seed=0)
        tables["measures"] = _per_problem(model, cases, tables, resolved, exact)
        del tables["entropy"], tables["samples"]["ids"]
        if resolved.task.format.confidence and subject.place != "between":
            tables |= confidence(model, cases, experiment.samples_between or count, sampling, seed=0)
        if subject.place == "last" and experiment.mapped:
            tables |= _mapped(model, cases[: experiment.mapped], resolved, experiment)
    return {name: table.assign(checkpoint=subject.checkpoint) for name, table in tables.items()}


def _per_problem(
    model: Checkpoint, cases: Sequence[Case], drawn: Tables, resolved: Resolved, exact: bool
) -> pd.DataFrame:
    samples, sampling = drawn["samples"], resolved.sampling
    if exact:
        table = scored_arms([Arm.named("", model)], cases, metrics.exact(resolved.study.samples), sampling)
        table = table.drop(columns=["kind", "window", "value", "unreached"]).set_index("problem")
        uncut = without_top_p(sampling)
        table["entrance_entropy"] = metrics.measure(model, cases, metrics.ENTRANCE_ENTROPY, uncut, [[]])[0]
    else:
        table = coverage.at_all_samples(samples, solution_table(cases) if resolved.enumerable else pd.DataFrame())
        table["entrance_entropy"] = label_entropies(samples, ["problem"], "entrance")["corrected"]
    table["token_entropy"] = expansion.token_entropy(drawn["entropy"].assign(checkpoint=""))[""]
    return table.reset_index()


def _mapped(model: Checkpoint, cases: Sequence[Case], resolved: Resolved, experiment: Experiment) -> Tables:
    if isinstance(model, Thicket):
        counts = sorted({min(experiment.votes, default=experiment.samples), experiment.samples})
        return (
            members(model, cases, resolved.sampling, resolved.unit, counts)
            if "members" in BUILT_IN[resolved.measuring]
            else {}
        )
    if experiment.votes:
        return {}
    measure = resolved.unit if resolved.enumerable else "pass_at_k"
    return resolved.measuring.maps(
        resolved.load(BASE), model, cases, [measure], experiment.samples, resolved.sampling, 0
    )[0]
