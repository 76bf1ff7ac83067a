"""The jobs that give a study its samples. They go on from whatever is stored: fewer samples, or fewer tokens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import pandas as pd

from entrance_lens.analysis.measures import plausibility
from entrance_lens.probes.behaviour.given_samples import given_samples
from entrance_lens.probes.behaviour.samples import draw_samples, with_more_samples, with_more_tokens
from entrance_lens.probes.inputs.exact import Case, Tables
from entrance_lens.progress import say
from entrance_lens.runs.work import Work
from entrance_lens.studies.running.job import Job
from entrance_lens.studies.running.manifest import limits_of, pair_labels, with_limit, work_of

if TYPE_CHECKING:
    from entrance_lens.studies.running.runner import Runner


def to_settle_the_limit(runner: "Runner") -> Iterator[Job]:
    """Without a budget, the base and RL are sampled under ever higher limits. All later jobs get the last."""
    while not runner.resolved.length.is_budget:
        jobs = {label: _drawing_job(runner, label) for label in pair_labels(runner.manifest)}
        limit = runner.resolved.sampling.max_new_tokens
        for job in jobs.values():
            yield replace(job, title=f"samples of up to {limit:,} tokens", is_provisional=True)
        runner.shelf.refresh()
        drawn = {label: _stored(runner, job.work, job.cases)["samples"] for label, job in jobs.items()}
        higher = runner.resolved.length.next_limit(limit, drawn)
        if higher is None:
            return
        runner.raise_limit(higher)


def of_checkpoint(runner: "Runner", label: str) -> Iterator[Job]:
    if label in runner.resolved.given_samples:
        yield from _reading_jobs(runner, label)
    else:
        yield _drawing_job(runner, label)


def _drawing_job(runner: "Runner", label: str) -> Job:
    study, sampling = runner.resolved.study, runner.resolved.sampling
    work = work_of(runner.manifest, "samples", label, reads_trees=False, samples=study.samples)
    lesser = [(earlier, runner.shelf.finished(earlier)) for earlier in _lesser_works(runner, label, work)]

    def draw(cases: Sequence[Case], earlier: Work | None) -> Tables:
        model = runner.checkpoint(label)
        if earlier is None:
            return draw_samples(model, cases, study.samples, sampling, study.seed)
        tables, kept = _stored(runner, earlier, cases), earlier.depends["samples"]
        if earlier.with_samples(study.samples) != work:
            tables = with_more_tokens(tables, model, cases, sampling, study.seed)
        if kept < study.samples:
            further = draw_samples(model, cases, study.samples, sampling, study.seed, first=kept)
            tables = with_more_samples(tables, further)
        return tables

    def samples(cases: Sequence[Case]) -> Tables:
        by_start = defaultdict[int | None, list[Case]](list)
        for case in cases:
            holding = (place for place, (_, done) in enumerate(lesser) if runner.fingerprints[case.key] in done)
            by_start[next(holding, None)].append(case)
        groups = [draw(alike, None if place is None else lesser[place][0]) for place, alike in by_start.items()]
        return {name: pd.concat([group[name] for group in groups], ignore_index=True) for name in groups[0]}

    return Job("samples", work, samples, runner.cases, label, study.samples)


def _lesser_works(runner: "Runner", label: str, work: Work) -> Iterator[Work]:
    """The stored samples that this work can go on from, those with the most tokens first."""
    wanted = work.depends["samples"]
    for limit in reversed(limits_of(runner.manifest)):
        at_limit = work_of(with_limit(runner.manifest, limit), "samples", label, reads_trees=False, samples=wanted)
        stored = (at_limit.with_samples(count) for count in runner.shelf.sample_counts(at_limit) if count <= wanted)
        if limit <= runner.resolved.sampling.max_new_tokens:
            yield from (earlier for earlier in stored if earlier != work)


def _stored(runner: "Runner", work: Work, cases: Sequence[Case]) -> Tables:
    return {name: runner.shelf.rows(runner.done(work, cases), name) for name in ("samples", "entropy")}


def _reading_jobs(runner: "Runner", label: str) -> Iterator[Job]:
    """A warning is given at once, so that a wrong file can be stopped before hours of probes."""
    study, sampling = runner.resolved.study, runner.resolved.sampling
    traces = runner.resolved.given_samples[label].traces

    def read(cases: Sequence[Case]) -> Tables:
        groups = [traces[case.key] for case in cases]
        return given_samples(runner.checkpoint(label), cases, groups, study.traces, sampling)

    work = work_of(runner.manifest, "given_samples", label, reads_trees=False, samples=study.samples)
    yield Job("reading samples", work, read, runner.cases, label)
    for warning in () if runner.replica else plausibility.warnings(runner.results(), label):
        say(f"Warning: {warning}")
