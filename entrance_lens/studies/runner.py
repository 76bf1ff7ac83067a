"""The resumable runner. A job is one measurement over some problems; a unit of work is a job on a few of them.

Work is stored under what it depends on, so a study does only what its folder lacks. A study yields its jobs one at a
time, and they wait until it reads the results, so those between two readings can run side by side. With workers, each
holds a replica of the runner, which draws the same jobs and keeps its checkpoints loaded. Only the runner that
claimed the folder writes to it.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from entrance_lens.errors import InputError
from entrance_lens.hooks import memory_budget
from entrance_lens.measuring.cases import Case, Tables
from entrance_lens.pool import Pool
from entrance_lens.progress import bar, say
from entrance_lens.runs import store, work
from entrance_lens.runs.manifest import Work
from entrance_lens.runs.work import LEDGER, Done, Shelf, SoFar, take_apart


@dataclass(frozen=True)
class Job:
    title: str
    work: Work
    measure: Callable[[Sequence[Case]], Tables]
    cases: Sequence[Case]
    checkpoint: str | None = None
    """Becomes the `checkpoint` column of its tables."""
    completions: int | None = None
    """About how many it samples for a problem, so that the time left can be told before a unit is done."""
    is_provisional: bool = False
    """Whether its rows are only kept for later jobs to read or go on from, and are no part of the results."""

    @property
    def done(self) -> Done:
        return Done(self.work, {case.fingerprint: case.key for case in self.cases}, self.checkpoint)


class Unit(NamedTuple):
    job: int
    """Its job's place among those that this study draws. Nothing is stored under it."""
    cases: tuple[int, ...]


Jobs = Callable[["Runner"], Iterator[Job]]


class ForWorkers(NamedTuple):
    """How a worker comes to draw the same jobs: it calls `jobs(settings, runner)`."""

    jobs: Callable[[str, "Runner"], Iterator[Job]]
    settings: str


class Runner:
    """Runs a study's jobs into a claimed folder. One that is given no pool is a worker's replica."""

    def __init__(self, folder: Path, manifest: dict[str, Any], jobs: Jobs, pool: Pool | None = None) -> None:
        self.folder = folder
        self.manifest = manifest
        self.shelf = Shelf(folder)
        self.found: dict[str, Any] = {}
        """What a unit finds out about the whole study. It joins the manifest at once, to outlast an interruption."""
        self._pool = pool
        self._measure: Callable[[Unit], tuple[Tables, dict[str, Any]]] = self.work
        self._coming = jobs(self)
        self._jobs: list[Job] = []
        self._taken = defaultdict[tuple[str, str | None], set[str]](set)
        self._finished_jobs = 0
        self.last_results = SoFar(self.shelf, manifest, [])
        """What `results` last returned."""

    @property
    def is_replica(self) -> bool:
        return self._pool is None

    def note(self, **entries: object) -> None:
        """Add to the manifest. Jobs are drawn anew each time that a study runs, and so note the same again."""
        self.manifest |= entries

    def skip(self, what: str, reason: str) -> None:
        """Say, here and in the report, why the study goes without something."""
        skipped = self.manifest.get("skipped", {})
        if not self.is_replica and reason not in skipped.values():
            say(reason)
        self.note(skipped=skipped | {what: reason})

    def results(self) -> SoFar:
        """The tables of the jobs that have been drawn so far, which are first finished."""
        waiting = range(self._finished_jobs, len(self._jobs))
        if not waiting:
            return self.last_results
        self._finished_jobs = len(self._jobs)
        if self._pool is None:
            self.shelf.refresh()
        else:
            for together in [waiting] if self._pool.resources.uses_ray else ([number] for number in waiting):
                self._finish(together, self._pool)
        self.last_results = SoFar(self.shelf, self.manifest, [job.done for job in self._jobs if not job.is_provisional])
        return self.last_results

    def run(self, for_workers: ForWorkers | None = None) -> SoFar:
        """Do what the folder lacks. A run that grows stays whole, as it was, until the results are written."""
        if damaged := work.remove_damaged(self.folder):
            say(f"{damaged} finished parts of this run are damaged or incomplete, and are done again.")
            self.shelf = Shelf(self.folder)
        if self._was_finished and (self.folder / LEDGER).exists():
            take_apart(store.open_run(self.folder), self.shelf)
        self._record()
        if for_workers and self._pool and self._pool.resources.uses_ray:
            self._measure = partial(_in_worker, for_workers, store.as_json(self.manifest), self.folder)
        while self._draw():
            pass
        return self.results()

    def work(self, unit: Unit) -> tuple[Tables, dict[str, Any]]:
        """The unit's tables, and all that has been `found`."""
        while len(self._jobs) <= unit.job and self._draw():
            pass
        job = self._jobs[unit.job]
        with memory_budget(self.manifest["memory"]):
            return job.measure([job.cases[index] for index in unit.cases]), self.found

    @cached_property
    def _was_finished(self) -> bool:
        return (self.folder / store.MANIFEST).exists() and "tables" in store.read_manifest(self.folder)

    def _record(self) -> None:
        if not self._was_finished:
            store.write_json(self.folder / store.MANIFEST, self.manifest)

    def _draw(self) -> bool:
        """Take the study's next job, if it has one. Where two ask for the same work on a problem, the first gets it."""
        job = next(self._coming, None)
        if job is None:
            return False
        taken = set() if job.is_provisional else self._taken[job.work.key, job.checkpoint]
        if cases := [case for case in job.cases if case.key not in taken]:
            taken.update(case.key for case in cases)
            self._jobs.append(replace(job, cases=cases))
        return True

    def _finish(self, numbers: Sequence[int], pool: Pool) -> None:
        """These jobs, under one bar."""
        first = self._jobs[numbers[0]]
        title = f"{first.title} ({first.checkpoint})" if first.checkpoint else first.title
        if len(numbers) > 1:
            title += f" and {len(numbers) - 1} more"
        units = [unit for number in numbers for unit in self._pending(number)]
        total = sum(len(self._jobs[number].cases) for number in numbers)
        done = total - sum(len(unit.cases) for unit in units)
        with bar(title, total, done, samples_each=first.completions) as advance:
            for unit, (tables, found) in pool.map(self._measure, units):
                if not found.items() <= self.manifest.items():
                    self.note(**found)
                    self._record()
                job = self._jobs[unit.job]
                self.shelf.put(job.work, (job.cases[index].fingerprint for index in unit.cases), tables)
                advance(len(unit.cases))

    def _pending(self, number: int) -> list[Unit]:
        """Units are cut where a fresh run would cut them, so that a resumed one rounds as that would."""
        job = self._jobs[number]
        finished = self.shelf.finished(job.work)
        units = defaultdict[int, list[int]](list)
        for index, case in enumerate(job.cases):
            if case.fingerprint not in finished:
                units[index // self.manifest["problems_per_unit"]].append(index)
        return [Unit(number, tuple(indices)) for indices in units.values()]


def _in_worker(for_workers: ForWorkers, manifest: str, folder: Path, unit: Unit) -> tuple[Tables, dict[str, Any]]:
    return _replica(for_workers, manifest, folder).work(unit)


@lru_cache(maxsize=1)
def _replica(for_workers: ForWorkers, manifest: str, folder: Path) -> Runner:
    if not (folder / store.MANIFEST).is_file():
        raise InputError(f"A worker cannot see {folder}. All nodes must share the file system.")
    return Runner(folder, json.loads(manifest), partial(for_workers.jobs, for_workers.settings))
