"""Stored work, found by what it is: a job, the weights and settings that it depends on, and its problems.

While a run is under way, each unit of work is a part. Finishing joins the parts into tables, and `work.json` records
which rows came from which work. So a finished run can be taken apart again, and grow.

A part is a folder of tables, with their checksums and a record of the work that it is.
"""

import hashlib
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow

from entrance_lens import folders
from entrance_lens.errors import InputError
from entrance_lens.runs import store
from entrance_lens.runs.manifest import CHECKSUMS, RECORD, Work, digest
from entrance_lens.runs.store import Run
from entrance_lens.settings import read_text

LEDGER = "work.json"
Problems = Mapping[str, str]
"""Each problem's key by its fingerprint, in the study's order."""
DRAFT = ".draft"
ADDITIONS = "additions.json"


@dataclass(frozen=True)
class Done:
    """Work that is part of a study's results."""

    work: Work
    problems: Problems
    checkpoint: str | None = None
    """Becomes the `checkpoint` column. The parts have none, since a checkpoint's label changes as others are added."""


class Shelf:
    """The parts in a run's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._seen = set[Path]()
        self._works = dict[str, Work]()
        self._parts = defaultdict[str, dict[Path, list[str]]](dict)
        self.refresh()

    def refresh(self) -> None:
        """Take in the parts that another process has written."""
        for part in listed_parts(self.folder):
            if part not in self._seen and (record := record_of(part)):
                self._add(part, Work(**record["work"]), record["problems"])

    def _add(self, part: Path, work: Work, problems: list[str]) -> None:
        self._seen.add(part)
        self._works[work.key] = work
        self._parts[work.key][part] = problems

    def finished(self, work: Work) -> set[str]:
        """The fingerprints of the problems that it is done for."""
        return {problem for problems in self._parts[work.key].values() for problem in problems}

    def sample_counts(self, work: Work) -> list[int]:
        """Those with which this work is stored, from the most down."""
        alike = (other for other in self._works.values() if other.with_samples(None) == work.with_samples(None))
        return sorted((other.depends["samples"] for other in alike), reverse=True)

    def put(self, work: Work, problems: Iterable[str], tables: Mapping[str, pd.DataFrame]) -> None:
        problems = list(problems)
        name = f"{work.key}-{digest(problems)}"
        if not has_part(self.folder, name):
            write_part(self.folder, name, tables, {"work": asdict(work), "problems": problems})
        self._add(self.folder / "parts" / name, work, problems)

    def table_names(self, done: Done) -> set[str]:
        return {path.stem for part in self._holding(done) for path in part.glob("*.parquet")}

    def rows(self, done: Done, name: str) -> pd.DataFrame | None:
        """In the order of the problems, however they were split into units."""
        frames = []
        for part, keys in self._holding(done).items():
            if (path := part / f"{name}.parquet").exists():
                table = store.read_table(path)
                frames.append(table[table["problem"].isin(keys)] if "problem" in table else table)
        if not frames:
            return None
        table = store.joined(frames)
        if "problem" in table:
            place = {key: number for number, key in enumerate(done.problems.values())}
            table = table.sort_values("problem", key=lambda keys: keys.map(place), kind="stable", ignore_index=True)
        if done.checkpoint:
            table.insert(0, "checkpoint", done.checkpoint)
        return table

    def _holding(self, done: Done) -> dict[Path, list[str]]:
        """The keys of the problems to take from each part. One that two parts hold is taken once."""
        wanted = dict(done.problems)
        found = {}
        for part, problems in self._parts[done.work.key].items():
            if keys := [wanted.pop(problem) for problem in problems if problem in wanted]:
                found[part] = keys
        return found


class SoFar(Run):
    """The results of a study that is under way. A table is read when it is first asked for."""

    def __init__(self, shelf: Shelf, manifest: dict[str, Any], done: Sequence[Done]) -> None:
        super().__init__(shelf.folder, manifest)
        self._shelf = shelf
        self._done = list(done)

    @cached_property
    def _names(self) -> list[str]:
        return sorted({name for done in self._done for name in self._shelf.table_names(done)})

    @property
    def tables(self) -> list[str]:
        return self._names

    @property
    def summary(self) -> dict[str, Any]:
        """The one in the folder would be of other tables."""
        raise InputError("The summary is written after your probes, findings and claims have run. Read run.table().")

    def _load(self, name: str) -> pd.DataFrame:
        return self._joined(name, [self._shelf.rows(done, name) for done in self._done])

    def _joined(self, name: str, rows_of_each: Sequence[pd.DataFrame | None]) -> pd.DataFrame:
        """Parts that can each be stored may yet have other kinds of value in one column."""
        table = store.joined([rows for rows in rows_of_each if rows is not None])
        jobs = {done.work.job for done, rows in zip(self._done, rows_of_each, strict=True) if rows is not None}
        require_storable(table, sorted(jobs))
        return table

    def finish(self) -> Run:
        """Join the parts. Until the last step the run counts as unfinished, and every part is still there."""
        self.remove_old_tables()
        self.write_to(self.folder)
        tidy(self.folder)
        return store.open_run(self.folder)

    def remove_old_tables(self) -> None:
        """And the figures and exports that were made of them. The run then counts as unfinished."""
        store.write_json(self.folder / store.MANIFEST, self.manifest)
        for name in ("tables", "figures", "export"):
            shutil.rmtree(self.folder / name, ignore_errors=True)

    def write_to(self, folder: Path) -> None:
        """The tables, the ledger, and last the manifest of a finished run."""
        ledger: list[dict[str, Any]] = [
            {"work": asdict(done.work), "checkpoint": done.checkpoint, "problems": list(done.problems), "rows": {}}
            for done in self._done
        ]
        for name in self.tables:
            rows_of_each = [self._shelf.rows(done, name) for done in self._done]
            start = 0
            for rows, entry in zip(rows_of_each, ledger, strict=True):
                if rows is not None:
                    entry["rows"][name] = [start, start + len(rows)]
                    start += len(rows)
            store.write_table(folder, name, self._joined(name, rows_of_each))
        folders.write_text(folder / LEDGER, json.dumps({"format_version": store.FORMAT_VERSION, "work": ledger}))
        store.write_json(folder / store.MANIFEST, {**self.manifest, "tables": self.tables})


def read_ledger(folder: Path) -> list[dict[str, Any]]:
    try:
        return json.loads(read_text(folder / LEDGER))["work"]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder / LEDGER} is damaged. Restore it, or run the study in a new folder.") from None


def take_apart(run: Run, shelf: Shelf) -> None:
    """Put a finished run's work back on the shelf. Its tables stay as they are until it is finished anew."""
    for entry in read_ledger(run.folder):
        tables = {name: run.table(name).iloc[start:stop] for name, (start, stop) in entry["rows"].items()}
        unlabelled = {name: table.drop(columns="checkpoint") for name, table in tables.items() if entry["checkpoint"]}
        shelf.put(Work(**entry["work"]), entry["problems"], tables | unlabelled)


def tidy(folder: Path) -> None:
    """Remove a finished run's parts, apart from work that its tables do not hold."""
    joined = defaultdict[str, set[str]](set)
    for entry in read_ledger(folder) if (folder / LEDGER).exists() else ():
        joined[_content(Work(**entry["work"]))].update(entry["problems"])
    for part in listed_parts(folder):
        record = record_of(part)
        if not record or joined[_content(Work(**record["work"]))].issuperset(record["problems"]):
            remove_part(part)
    if not listed_parts(folder):
        shutil.rmtree(folder / "parts", ignore_errors=True)


def _content(work: Work) -> str:
    """More samples, or longer ones, hold those that they began with."""
    if work.job != "samples":
        return work.key
    return Work(work.job, {key: value for key, value in work.depends.items() if key not in ("samples", "limit")}).key


@contextmanager
def drafting(results: Run) -> Iterator[Run]:
    """Yields these results as a finished run in a folder of its own, to write a report into.

    If that succeeds, the files are moved to the run's folder. If not, that stays as it was, with all of its parts.
    """
    draft = results.folder / DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    try:
        yield _begin(results, draft)
        _publish(draft, results)
    except OSError as error:
        raise folders.write_failure(results.folder, error) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _begin(results: Run, draft: Path) -> Run:
    """With copies of what a report reads from its own folder."""
    draft.mkdir()
    if (results.folder / ADDITIONS).exists():
        shutil.copyfile(results.folder / ADDITIONS, draft / ADDITIONS)
    if "control" in results.manifest:
        control_run = store.open_run(results.folder / store.CONTROL_FOLDER)
        unread = shutil.ignore_patterns("parts", "figures", "export", "report.html")
        shutil.copytree(control_run.folder, draft / store.CONTROL_FOLDER, ignore=unread)
    if isinstance(results, SoFar):
        results.write_to(draft)
        return store.open_run(draft)
    store.write_json(draft / store.MANIFEST, results.manifest)
    return Run(draft, store.read_manifest(draft), {name: results.table(name) for name in results.tables})


def _publish(draft: Path, results: Run) -> None:
    """The manifest goes last. Until then a run with new tables counts as unfinished, and has all of its parts."""
    shutil.rmtree(draft / store.CONTROL_FOLDER, ignore_errors=True)
    if isinstance(results, SoFar):
        results.remove_old_tables()
    if not (draft / ADDITIONS).exists():
        (results.folder / ADDITIONS).unlink(missing_ok=True)
    files = [path for path in draft.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda path: path == draft / store.MANIFEST):
        target = results.folder / path.relative_to(draft)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    if isinstance(results, SoFar):
        tidy(results.folder)


def listed_parts(folder: Path) -> list[Path]:
    return sorted(folder.glob("parts/[!.]*"))


def has_part(folder: Path, name: str) -> bool:
    return (folder / "parts" / name).is_dir()


def write_part(folder: Path, name: str, tables: Mapping[str, pd.DataFrame], record: object = None) -> None:
    with folders.atomic(folder / "parts" / name) as partial:
        partial.mkdir()
        for table, frame in tables.items():
            frame.to_parquet(partial / f"{table}.parquet", index=False)
        if record:
            (partial / RECORD).write_text(json.dumps(record), encoding="utf-8")
        (partial / CHECKSUMS).write_text(json.dumps(_checksums(partial)), encoding="utf-8")


def require_storable(table: pd.DataFrame, probes: Iterable[str]) -> None:
    """Parquet holds one kind of value in a column."""
    for column in table.columns[table.dtypes == "object"]:
        try:
            pyarrow.array(table[column], from_pandas=True)
        except (pyarrow.ArrowException, OverflowError, TypeError, ValueError):
            kinds = " and ".join(sorted({type(cell).__name__ for cell in table[column].dropna()}))
            raise InputError(
                f"The column '{column}' of the probe '{', '.join(probes)}' cannot be stored: it holds {kinds}. Give it "
                "numbers, texts or lists of one kind, for every checkpoint, with None where there is no value."
            ) from None


def record_of(part: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        return json.loads((part / RECORD).read_text(encoding="utf-8"))
    return None


def remove_part(part: Path) -> None:
    """Renamed first, so that an interruption leaves no half of it."""
    shutil.rmtree(hidden := part.with_name(f".removed-{part.name}"), ignore_errors=True)
    shutil.rmtree(part.rename(hidden))


def remove_damaged(folder: Path) -> int:
    """So that they are done again. Returns how many there were."""
    parts = [part for part in listed_parts(folder) if part.is_dir()]
    tables_of_job = defaultdict[str, set[str]](set)
    for part in parts:
        tables_of_job[_job(part)] |= {path.name for path in part.glob("*.parquet")}
    damaged = [part for part in parts if not _is_whole(part, tables_of_job[_job(part)])]
    for part in damaged:
        remove_part(part)
    return len(damaged)


def _job(part: Path) -> str:
    """Parts with no checksums are named by the numbers of their job and first problem, or else stand alone."""
    return numbered[1] if (numbered := re.fullmatch(r"([0-9]+)-[0-9]+", part.name)) else part.name


def _is_whole(part: Path, usual_tables: set[str]) -> bool:
    """A part with no checksums must have the tables that its job's others have, and each must open."""
    try:
        if (part / CHECKSUMS).is_file():
            return json.loads((part / CHECKSUMS).read_text(encoding="utf-8")) == _checksums(part)
        if (part / RECORD).exists():
            return False
        for name in usual_tables:
            pd.read_parquet(part / name)
        return bool(usual_tables)
    except (OSError, ValueError, pyarrow.ArrowException):
        return False


def _checksums(part: Path) -> dict[str, str]:
    files = sorted([*part.glob("*.parquet"), *part.glob(RECORD)])
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
