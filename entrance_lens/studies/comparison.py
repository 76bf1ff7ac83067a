"""A comparison's jobs: its problems, its samples, and then the steps of its probes."""

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from entrance_lens.analysis.conditions import implausible_samples
from entrance_lens.analysis.coverage import POOLED
from entrance_lens.engine.slopes import parts_without_slopes
from entrance_lens.errors import InputError
from entrance_lens.hooks import memory_budget
from entrance_lens.measuring.batch import Batch, Step
from entrance_lens.measuring.cases import Case, Tables, joined_tables, solution_table, split_cases, stack
from entrance_lens.measuring.completions import (
    draw_samples,
    given_samples,
    judged_again,
    with_more_samples,
    with_more_tokens,
)
from entrance_lens.measuring.free_cases import free_cases
from entrance_lens.models.checkpoint import Checkpoint, moved_tensors
from entrance_lens.pool import open_pool
from entrance_lens.probes.probe import Probe, checked_tables, fitted_tables, labels_probed
from entrance_lens.progress import say
from entrance_lens.runs import migrations, store
from entrance_lens.runs.manifest import BASE, RL, Work, digest, limits_of, pair_labels, with_limit, work_of
from entrance_lens.runs.store import Run
from entrance_lens.runs.work import LEDGER, Done, Shelf, SoFar, listed_parts, record_of, remove_damaged, remove_part
from entrance_lens.studies.elsewhere import GivenSamples, refuse_the_others_samples
from entrance_lens.studies.resolve import Resolved, resolve
from entrance_lens.studies.runner import ForWorkers, Job, Runner
from entrance_lens.studies.study import Study
from entrance_lens.tasks.task import UNITS


def run_comparison(resolved: Resolved, folder: Path, manifest: dict[str, Any]) -> SoFar:
    if (folder / store.MANIFEST).exists():
        _adopt_unkeyed_work(Run(folder, store.read_manifest(folder)), resolved)
    else:
        check_given_samples(resolved, manifest["memory"])
    study = resolved.given
    loaded: dict[str, Checkpoint] = {}
    with open_pool(study, manifest["threads"], gpu=resolved.device.type == "cuda") as pool:
        runner = Runner(folder, manifest, lambda runner: Comparison(resolved, runner, loaded).jobs(), pool)
        try:
            return runner.run(ForWorkers(_jobs_in_a_worker, study.model_dump_json(exclude_unset=True)))
        finally:  # The runner and its jobs hold each other, and would keep the weights while a control's are loaded.
            loaded.clear()
            gc.collect()


def _jobs_in_a_worker(study: str, runner: Runner) -> Iterator[Job]:
    pools = bool(runner.manifest["study"]["pooled"])
    return Comparison(resolve(Study.model_validate_json(study), pools=pools, stored=runner.manifest), runner).jobs()


class Comparison:
    """A checkpoint is loaded only when an unfinished unit needs it."""

    def __init__(self, resolved: Resolved, runner: Runner, loaded: dict[str, Checkpoint] | None = None) -> None:
        """`loaded` is where it keeps its checkpoints."""
        self.resolved = resolved
        self.runner = runner
        self.manifest = runner.manifest
        self.pair = pair_labels(self.manifest)
        self.cases = resolved.cases()
        self.probes = [probe for probe in resolved.probes.values() if probe.measure or probe.steps]
        self._loaded = {} if loaded is None else loaded
        self._with_trees: dict[tuple[str, ...], Sequence[Case]] = {}
        self._work_keys = defaultdict[str, set[str]](set)

    def checkpoint(self, label: str) -> Checkpoint:
        """At most two checkpoints are held: the base and one other."""
        if label not in self._loaded:
            for other in [held for held in self._loaded if BASE not in (held, label)]:
                del self._loaded[other]
                gc.collect()
            self._loaded[label] = self.resolved.load(label)
            if hidden := parts_without_slopes(self._loaded[label].network):
                self.runner.found["parts_without_slopes"] = hidden
            if self._loaded.keys() == {BASE, RL} and not any(moved_tensors(*self._loaded.values())):
                self.runner.found["identical"] = True
        return self._loaded[label]

    def jobs(self) -> Iterator[Job]:
        """A checkpoint between the base and the last is probed while it is loaded, for the trajectory alone."""
        yield from self.sample_jobs(and_then=[probe for probe in self.probes if probe.of == "every_checkpoint"])
        for probe in self.probes:
            labels = list(self.resolved.sources) if probe.of == "against_base" else self.pair
            yield from self.probe_jobs(probe, labels_probed(probe, labels))

    def sample_jobs(self, and_then: Sequence[Probe] = ()) -> Iterator[Job]:
        """The problems and every checkpoint's samples. One between the pair is at once probed by `and_then`."""
        selection = {case.key for case in split_cases(self.cases)[0]}
        yield Job("problems", Work("problems", {}), partial(_problem_tables, selection), self.cases)
        yield from self._jobs_that_settle_the_limit()
        for label in self.resolved.sources:
            yield from self._samples_of(label)
            for probe in and_then if label not in self.pair else ():
                yield from self.probe_jobs(probe, [label])
        if self.manifest["study"]["pooled"]:
            work = work_of(self.manifest, "pooled", None, reads_trees=True)
            yield Job("pooled solutions", work, _pooled_solutions, self._cases_with_trees(None))

    def probe_jobs(self, probe: Probe, labels: Sequence[str | None]) -> Iterator[Job]:
        if reason := probe.unless(self.runner.results()):
            self.runner.skip(probe.name, reason)
            return
        for label in labels:
            batch = self._batch(probe, label)
            for step in probe.steps(batch) if probe.steps else self._usual_steps(probe, batch):
                job = self._job(probe, batch, step)
                self._work_keys[probe.name].add(job.work.key)
                yield job

    def _usual_steps(self, probe: Probe, batch: Batch) -> Iterator[Step]:
        """A probe's fit, if it has one, and then its measurement."""
        measure = probe.measure
        fit = probe.fit
        assert measure
        cases = batch.cases[:1] if probe.is_of_the_weights else batch.cases
        depends = {}
        if fit:
            selection, cases = batch.split()
            depends["fitted_on"] = digest([case.fingerprint for case in selection])
            yield Step(
                f"{probe.name}_fit",
                lambda one: fitted_tables(probe, fit(replace(one, cases=selection))),
                depends=depends,
                title=f"fitting {probe.name}",
                cases=selection[:1],  # It needs them all at once, so it is one unit of work.
            )
            self.runner.results()
        completions = probe.completions(batch) if probe.completions else None
        yield Step(probe.name, measure, depends=depends, cases=cases, completions=completions)

    def _batch(self, probe: Probe, label: str | None) -> Batch:
        resolved = self.resolved
        sampled_by = None if probe.of == "against_base" else label
        return Batch(
            cases=self._cases_with_trees(sampled_by) if probe.reads_trees else self.cases,
            sampling=resolved.sampling,
            samples=resolved.study.samples,
            seed=resolved.study.seed,
            unit=resolved.unit,
            checkpoint=label,
            traces=resolved.study.traces,
            is_exact=resolved.is_exact,
            settings=self.manifest["study"],
            metric=resolved.own_metric,
            of=probe.of,
            load=self.checkpoint,
            read=self.runner.results,
            note=self.runner.note,
            skip=self.runner.skip,
        )

    def _cases_with_trees(self, label: str | None) -> Sequence[Case]:
        """Free reasoning makes its trees from the samples of the pair, or of a checkpoint between the two."""
        if self.resolved.is_exact:
            return self.cases
        labels = (label,) if label and label not in self.pair else self.pair
        if labels not in self._with_trees:
            samples = self.runner.results().table("samples")
            self._with_trees[labels] = free_cases(self.cases, samples, labels, self.resolved.study.traces)
        return self._with_trees[labels]

    def _job(self, probe: Probe, batch: Batch, step: Step) -> Job:
        results = self.runner.last_results

        def measure(cases: Sequence[Case]) -> Tables:
            measured = step.measure(replace(batch, cases=cases, read=lambda: results))
            tables = checked_tables(probe, measured, [case.key for case in cases])
            if batch.checkpoint and any("checkpoint" in table for table in tables.values()):
                raise InputError(f"The study adds the column 'checkpoint' to the probe '{probe.name}'. Leave it out.")
            return tables

        cases = batch.cases if step.cases is None else step.cases
        work = self._work(probe, batch, step)
        return Job(step.title or step.name, work, measure, cases, batch.checkpoint, step.completions)

    def _work(self, probe: Probe, batch: Batch, step: Step) -> Work:
        depends = {key: batch.settings[key] for key in probe.settings} | {**probe.depends(batch), **step.depends}
        if probe.name in self.resolved.own_probes:
            depends["code"] = self.resolved.own_probes[probe.name]
            earlier = probe.comes_after(self.resolved.task)
            depends["after"] = sorted({key for name in earlier for key in self._work_keys[name]})
        label = batch.checkpoint
        if probe.of == "against_base":
            depends["against"] = batch.settings["weights"][label]
            label = None
        return work_of(self.manifest, step.name, label, reads_trees=probe.reads_trees, **depends)

    def _jobs_that_settle_the_limit(self) -> Iterator[Job]:
        """Without a budget, the base and RL are sampled under ever higher limits. All later jobs get the last."""
        while not self.resolved.length.is_budget:
            limit = self.resolved.sampling.max_new_tokens
            jobs = {label: self._drawing_job(label) for label in self.pair}
            for job in jobs.values():
                yield replace(job, title=f"samples of up to {limit:,} tokens", is_provisional=True)
            self.runner.results()
            drawn = {label: self._stored_samples(job.work, job.cases)["samples"] for label, job in jobs.items()}
            higher = self.resolved.length.next_limit(limit, drawn)
            if higher is None:
                return
            self.resolved = self.resolved.with_limit(higher)
            self.runner.note(**with_limit(self.manifest, higher))

    def _samples_of(self, label: str) -> Iterator[Job]:
        given = self.resolved.given_samples.get(label)
        job = self._reading_job(label, given) if given else self._drawing_job(label)
        self._work_keys["samples"].add(job.work.key)
        yield job
        if given:  # At once, so that a wrong file can be stopped before hours of probes.
            for warning in implausible_samples(self.runner.results(), label):
                say(f"Warning: {warning}")

    def _reading_job(self, label: str, given: GivenSamples) -> Job:
        study = self.resolved.study
        sampling = self.resolved.sampling

        def read(cases: Sequence[Case]) -> Tables:
            groups = [given.traces[case.key] for case in cases]
            return given_samples(self.checkpoint(label), cases, groups, study.traces, sampling)

        work = work_of(self.manifest, "given_samples", label, reads_trees=False, samples=study.samples)
        return Job("reading samples", work, read, self.cases, label)

    def _drawing_job(self, label: str) -> Job:
        """It goes on from whatever is stored: fewer samples, or fewer tokens."""
        study = self.resolved.study
        sampling = self.resolved.sampling
        work = work_of(self.manifest, "samples", label, reads_trees=False, samples=study.samples)
        lesser = [(earlier, self.runner.shelf.finished(earlier)) for earlier in self._lesser_works(label, work)]

        def draw(cases: Sequence[Case], earlier: Work | None) -> Tables:
            model = self.checkpoint(label)
            if earlier is None:
                return draw_samples(model, cases, study.samples, sampling, study.seed)
            tables = self._stored_samples(earlier, cases)
            kept = earlier.depends["samples"]
            if earlier.with_samples(study.samples) != work:
                tables = with_more_tokens(tables, model, cases, sampling, study.seed)
            if kept < study.samples:
                further = draw_samples(model, cases, study.samples, sampling, study.seed, first=kept)
                tables = with_more_samples(tables, further)
            return tables

        def measure(cases: Sequence[Case]) -> Tables:
            by_start = defaultdict[int | None, list[Case]](list)
            for case in cases:
                holding = (place for place, (_, done) in enumerate(lesser) if case.fingerprint in done)
                by_start[next(holding, None)].append(case)
            groups = [draw(alike, None if place is None else lesser[place][0]) for place, alike in by_start.items()]
            return joined_tables(groups)

        return Job("samples", work, measure, self.cases, label, study.samples)

    def _lesser_works(self, label: str, work: Work) -> Iterator[Work]:
        """The stored samples that this work can go on from, those with the most tokens first."""
        wanted = work.depends["samples"]
        for limit in reversed(limits_of(self.manifest)):
            if limit > self.resolved.sampling.max_new_tokens:
                continue
            at_limit = work_of(with_limit(self.manifest, limit), "samples", label, reads_trees=False, samples=wanted)
            for count in self.runner.shelf.sample_counts(at_limit):
                if count <= wanted and at_limit.with_samples(count) != work:
                    yield at_limit.with_samples(count)

    def _stored_samples(self, work: Work, cases: Sequence[Case]) -> Tables:
        done = Done(work, {case.fingerprint: case.key for case in cases})
        return {name: self.runner.shelf.rows(done, name) for name in ("samples", "entropy")}


def _problem_tables(selection: set[str], cases: Sequence[Case]) -> Tables:
    problems = [
        {"problem": case.key, **_fields(case.problem), "prompt": case.prompt.text, "selection": case.key in selection}
        for case in cases
    ]
    if not cases[0].solutions:
        return {"problems": pd.DataFrame(problems)}
    families = [
        [
            {"family": family, "chance": case.enumerable.chance(case.problem, spellings[0])}
            for family, spellings in case.task.entrances(case.problem).items()
            if family in case.units["family"].labels
        ]
        for case in cases
    ]
    return {"problems": pd.DataFrame(problems), "solutions": solution_table(cases), "families": stack(cases, families)}


def _fields(problem: object) -> dict[str, object]:
    return {name: value for name, value in vars(problem).items() if name not in ("row", "twin")}


def _pooled_solutions(cases: Sequence[Case]) -> Tables:
    return {"solutions": solution_table(cases).reindex(columns=["problem", "text", *UNITS, POOLED])}


def check_given_samples(resolved: Resolved, memory: float | None) -> None:
    """Before anything is stored, so that the same folder can take the right files."""
    of_the_pair = {label: given for label, given in resolved.given_samples.items() if label in (BASE, RL)}
    if of_the_pair and RL in resolved.sources:
        pair = [resolved.load(BASE), resolved.load(RL)]
        with memory_budget(memory):
            for label, given in of_the_pair.items():
                refuse_the_others_samples(label, given, pair, resolved.sampling)


def _adopt_unkeyed_work(run: Run, resolved: Resolved) -> None:
    """Shelve the work of a run that has no record of it. A finished run's other tables are kept there too, unused."""
    numbered = [part for part in listed_parts(run.folder) if not record_of(part)]
    is_finished = "tables" in run.manifest
    if (run.folder / LEDGER).exists() if is_finished else not numbered:
        return
    remove_damaged(run.folder)
    shelf = Shelf(run.folder)
    cases = resolved.cases()
    fingerprints = {case.key: case.fingerprint for case in cases}
    stored = {name: run.table(name) for name in run.tables if name not in migrations.QUICKLY_MADE}
    left = set(stored)
    for work, tables in migrations.keyed_work(run.manifest, stored):
        if "samples" in tables:  # Or two graders would be mixed.
            tables["samples"] = judged_again(tables["samples"], cases)
        first = next(iter(tables.values()))
        keys = first["problem"].unique() if "problem" in first else [cases[0].key]
        shelf.put(work, (fingerprints[key] for key in keys), tables)
        left -= tables.keys()
    if left:
        say(f"This run was begun with retired methods, so these tables are made again: {', '.join(sorted(left))}.")
    if left and is_finished:
        shelf.put(Work("retired", {}), fingerprints.values(), {name: stored[name] for name in left})
    for part in filter(Path.exists, numbered):
        remove_part(part)
