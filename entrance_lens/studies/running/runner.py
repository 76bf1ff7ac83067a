"""The resumable runner. A job is one measurement over some problems; a unit of work is a job on a few of them.

Work is stored under what it depends on, so a study does only what its folder lacks. With workers, each holds a
replica of the runner, which draws the same jobs and keeps its checkpoints loaded. Only the runner that claimed the
folder writes to it.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from entrance_lens.errors import InputError
from entrance_lens.hooks import memory_budget
from entrance_lens.models.checkpoint import Checkpoint, moved_tensors
from entrance_lens.pool import open_pool
from entrance_lens.probes.inputs.exact import Case, Tables
from entrance_lens.probes.probe import Probe
from entrance_lens.progress import bar, say
from entrance_lens.runs import parts, store
from entrance_lens.runs.store import BASE, RL, Run
from entrance_lens.runs.work import Done, Shelf, SoFar, Work, take_apart
from entrance_lens.studies.elsewhere.writers import refuse_the_others_samples
from entrance_lens.studies.resolve import Resolved, resolve
from entrance_lens.studies.running import upgrade
from entrance_lens.studies.running.job import Job
from entrance_lens.studies.running.manifest import pair_labels, problem_fingerprint, with_limit, work_of
from entrance_lens.studies.study import Study

Jobs = Callable[["Runner"], Iterator[tuple[Probe, Job]]]


class Unit(NamedTuple):
    job: int
    """Its job's place among those that this study draws. Nothing is stored under it."""
    cases: tuple[int, ...]


class Runner:
    """Runs jobs into a claimed folder, loading a checkpoint only when an unfinished unit needs it."""

    def __init__(
        self, resolved: Resolved, folder: Path, manifest: dict[str, Any], jobs: Jobs, *, replica: bool = False
    ) -> None:
        self.resolved, self.folder, self.manifest, self.replica = resolved, folder, manifest, replica
        self.cases = resolved.cases()
        self.fingerprints = {case.key: problem_fingerprint(case.problem, case.prompt.ids) for case in self.cases}
        if not replica and (damaged := parts.remove_damaged(folder)):
            say(f"{damaged} finished parts of this run are damaged or incomplete, and are done again.")
        self.shelf, self._loaded = Shelf(folder), dict[str, Checkpoint]()
        self.probed = cache(self._probed)
        self._make_jobs, self._coming, self._jobs = jobs, jobs(self), list[tuple[Probe, Job]]()
        self._drawn = defaultdict[tuple[str, str | None], set[str]](set)

    def note(self, **entries: object) -> None:
        """Add to the manifest. Jobs are drawn anew each time that a study runs, and so note the same again."""
        self.manifest |= entries

    def raise_limit(self, tokens: int) -> None:
        """For all jobs that are drawn from now on."""
        self.resolved = self.resolved.with_limit(tokens)
        self.manifest |= with_limit(self.manifest, tokens)

    def skip(self, what: str, reason: str) -> None:
        """Say, here and in the report, why the study goes without something."""
        if not self.replica and what not in self.manifest.get("skipped", {}):
            say(reason)
        self.note(skipped=self.manifest.get("skipped", {}) | {what: reason})

    def checkpoint(self, label: str) -> Checkpoint:
        """At most two checkpoints are held: the base and one other."""
        if label not in self._loaded:
            self._loaded = {held: model for held, model in self._loaded.items() if BASE in (held, label)}
            self._loaded[label] = self.resolved.load(label)
            if self._loaded.keys() == {BASE, RL} and not any(moved_tensors(*self._loaded.values())):
                self.note(identical=True)
        return self._loaded[label]

    @property
    def pair(self) -> tuple[Checkpoint, Checkpoint]:
        return self.checkpoint(BASE), self.checkpoint(RL)

    def _probed(self, *labels: str) -> Sequence[Case]:
        """The cases with their trees. Free reasoning makes those from the samples of these checkpoints, or the pair."""
        samples, traces = partial(self.results().table, "samples"), self.resolved.study.traces
        return self.resolved.measuring.prepare(self.cases, samples, labels or pair_labels(self.manifest), traces)

    def job_of_pair(
        self,
        title: str,
        name: str,
        measure: Callable[[Sequence[Any]], Tables],
        *,
        cases: Sequence[Case] | None = None,
        draws: int | None = None,
        **depends: Any,
    ) -> Job:
        """On all problems, unless `cases` are given. `depends` is what decides its rows, beside the two checkpoints.

        `draws` is how many models it samples each problem from.
        """
        work = work_of(self.manifest, name, None, reads_trees=True, **depends)
        samples = draws and draws * self.resolved.study.samples
        return Job(title, work, measure, self.probed() if cases is None else cases, samples=samples)

    def done(self, work: Work, cases: Sequence[Case], checkpoint: str | None = None) -> Done:
        return Done(work, {self.fingerprints[case.key]: case.key for case in cases}, checkpoint)

    def keys_of(self, probes: Sequence[str]) -> set[str]:
        """Those of the work that these probes have asked for."""
        return {job.work.key for probe, job in self._jobs if probe.name in probes and not job.is_provisional}

    def results(self) -> SoFar:
        """The tables of the jobs that have been drawn so far."""
        if self.replica:
            self.shelf.refresh()
        done = [self.done(job.work, job.cases, job.checkpoint) for _, job in self._jobs if not job.is_provisional]
        return SoFar(self.shelf, self.manifest, done)

    def _job(self, number: int) -> tuple[Probe, Job] | None:
        """Jobs are drawn one at a time, so a later one may depend on the results of the earlier ones.

        Where two probes ask for the same work on a problem, the first gets it.
        """
        while len(self._jobs) <= number and (drawn := next(self._coming, None)):
            probe, job = drawn
            taken = set() if job.is_provisional else self._drawn[job.work.key, job.checkpoint]
            if cases := [case for case in job.cases if case.key not in taken]:
                taken.update(case.key for case in cases)
                self._jobs.append((probe, replace(job, cases=cases)))
        return self._jobs[number] if number < len(self._jobs) else None

    def work(self, unit: Unit) -> tuple[Tables, bool]:
        """The unit's tables, and whether the two checkpoints have turned out to be identical."""
        drawn = self._job(unit.job)
        assert drawn
        probe, job = drawn
        cases = [job.cases[index] for index in unit.cases]
        with memory_budget(self.manifest["memory"]):
            tables = probe.as_tables(job.measure(cases), [case.key for case in cases])
        if job.checkpoint and any("checkpoint" in table for table in tables.values()):
            raise InputError(f"The study adds the column 'checkpoint' to the probe '{probe.name}'. Leave it out.")
        return tables, self.manifest.get("identical", False)

    def run(self) -> SoFar:
        """Do what the folder lacks. A run that grows stays whole, as it was, until the results are written."""
        stored = store.read_manifest(self.folder) if (self.folder / store.MANIFEST).exists() else {}
        if stored and upgrade.has_unkeyed_work(self.folder, stored):
            upgrade.adopt(Run(self.folder, stored), self)
        elif "tables" in stored:
            take_apart(Run(self.folder, stored), self.shelf)
        if not stored:
            self._check_given_samples()
        if "tables" not in stored:
            store.write_json(self.folder / store.MANIFEST, self.manifest)

        study, number, measure = self.resolved.given, 0, self.work
        if study.uses_ray:
            texts = (study.model_dump_json(exclude_unset=True), store.as_json(self.manifest))
            measure = partial(_in_worker, *texts, self.folder, self._make_jobs)
        with open_pool(study, self.manifest["threads"], gpu=self.resolved.device.type == "cuda") as pool:
            while drawn := self._job(number):
                job = drawn[1]
                units = self._pending(number, job)
                title = f"{job.title} ({job.checkpoint})" if job.checkpoint else job.title
                finished = len(job.cases) - sum(len(unit.cases) for unit in units)
                with bar(title, len(job.cases), finished, samples_each=job.samples) as advance:
                    for unit, (tables, identical) in pool.map(measure, units):
                        if identical and "identical" not in self.manifest:
                            self.note(identical=True)
                            if "tables" not in stored:
                                store.write_json(self.folder / store.MANIFEST, self.manifest)
                        self.shelf.put(job.work, (self.fingerprints[job.cases[i].key] for i in unit.cases), tables)
                        advance(len(unit.cases))
                number += 1
        return self.results()

    def _check_given_samples(self) -> None:
        """Before anything is stored, so that the same folder can take the right files."""
        for label, given in self.resolved.given_samples.items():
            if label in (BASE, RL) and RL in self.resolved.sources:
                with memory_budget(self.manifest["memory"]):
                    refuse_the_others_samples(label, given, self.pair, self.resolved.sampling)
        if self.resolved.given.uses_ray:
            self._loaded.clear()

    def _pending(self, number: int, job: Job) -> list[Unit]:
        """Units are cut where a fresh run would cut them, so that a resumed one rounds as that would."""
        finished, size = self.shelf.finished(job.work), self.manifest["problems_per_unit"]
        units = defaultdict[int, list[int]](list)
        for index, case in enumerate(job.cases):
            if self.fingerprints[case.key] not in finished:
                units[index // size].append(index)
        return [Unit(number, tuple(indices)) for indices in units.values()]


def _in_worker(study: str, manifest: str, folder: Path, jobs: Jobs, unit: Unit) -> tuple[Tables, bool]:
    return _replica(study, manifest, folder, jobs).work(unit)


@lru_cache(maxsize=1)
def _replica(study: str, manifest: str, folder: Path, jobs: Jobs) -> Runner:
    if not (folder / store.MANIFEST).is_file():
        raise InputError(f"A worker cannot see {folder}. All nodes must share the file system.")
    stored = json.loads(manifest)
    resolved = resolve(Study.model_validate_json(study), pools=bool(stored["study"]["pooled"]), stored=stored)
    return Runner(resolved, folder, stored, jobs, replica=True)
