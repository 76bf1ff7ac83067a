"""The run folder: a manifest and tables, from which everything else is rebuilt.

While a run is unfinished, each unit of work is a folder of tables under `parts/`, which appears whole or not at
all. Finishing joins the parts into `tables/`.
"""

import json
import math
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, wraps
from html import escape
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import pandas as pd
import pyarrow.parquet

from entrance_lens import folders
from entrance_lens.errors import InputError
from entrance_lens.runs import manifest, migrations
from entrance_lens.runs.manifest import BASE, RL, Manifest
from entrance_lens.settings import read_text

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
T = TypeVar("T")
CONTROL_FOLDER = "control"


class MissingKey(InputError, KeyError):
    __str__ = InputError.__str__


class MissingTable(InputError):
    """A run was asked for a table that it does not have."""


class _Stored(dict[str, Any]):
    """A table in a stored manifest. Asking for a key that it has lost names the file."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self._path = path

    def __missing__(self, key: str) -> Any:
        raise MissingKey(f"{self._path} lacks the key '{key}'. Restore the file, or run the study in a new folder.")


class Run:
    """The results of a study: `claims`, `measures`, `summary`, the path of its `report`, and each `table`.

    For example: `open_run("runs/demo").table("samples")`.

    Args:
        folder: Where it is stored. Get a run from `compare` or `open_run`, and not by making one.
        manifest: The contents of manifest.json.
        tables: Any that are in memory already.
    """

    def __init__(self, folder: Path, manifest: Mapping[str, Any], tables: Mapping[str, pd.DataFrame] = {}) -> None:
        self.folder = folder
        self.manifest = cast(Manifest, manifest)
        self._tables = dict(tables)
        self._derived: dict[Any, Any] = {}

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, tables={self.tables})"

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads(read_text(self.folder / "summary.json"))

    @property
    def claims(self) -> pd.DataFrame:
        """By claim: the verdict, the contrast least in its favour, the reason if it is not decided, and any caveats."""
        columns = ["verdict", "estimate", "low", "high", "n", "contrast", "reason", "caveats"]
        return (
            pd.DataFrame.from_dict(self.summary.get("claims", {}), "index")
            .reindex(columns=columns)
            .rename_axis("claim")
        )

    @property
    def measures(self) -> pd.DataFrame:
        """By checkpoint, or arm, and measure: the estimate, its interval and the number of problems."""
        summary = self.summary
        groups = summary.get("arms", {}).items() or [(entry["name"], entry) for entry in summary["checkpoints"]]
        rows = [
            {"of": name, "measure": key} | value for name, entry in groups for key, value in entry["measures"].items()
        ]
        return (
            pd.DataFrame(rows)
            .set_index(["of", "measure"])
            .rename_axis(["arm" if "arms" in summary else "checkpoint", "measure"])
        )

    def _repr_html_(self) -> str:
        """The answer, the map if there is one, and the verdicts or else the measures."""
        answer = self.summary.get("answer", {})
        parts = [f"<p><b>{escape(heading)}:</b> {escape(text)}</p>" for heading, text in answer.items()]
        with suppress(InputError):
            parts.append(self.map()._repr_html_())
        judged = self.claims[~self.claims["verdict"].isin(["not_applicable", "not_measured"])]
        table = judged.drop(columns="caveats") if len(judged) else self.measures
        parts.append(table.to_html(float_format="{:.3f}".format, na_rep=""))
        return "".join(parts)

    @property
    def tables(self) -> list[str]:
        """The names that `table` takes."""
        return sorted({*self._tables, *self.manifest.get("tables", ()), *(p.stem for p in self._parts("*"))})

    @property
    def retired(self) -> dict[str, str]:
        """By table, a note on each that was made by a method which has since proved misleading."""
        return {name: note for name, note in migrations.retired_notes(self.manifest).items() if name in self.tables}

    def table(self, name: str) -> pd.DataFrame:
        """One of `tables`. A retired one has its note in `attrs["note"]`.

        Args:
            name: Such as `samples`.
        """
        if name not in self._tables:
            if name not in self.tables:
                raise MissingTable(f"This run has no table '{name}'. It has: {', '.join(self.tables)}.")
            self._tables[name] = self._load(name)
            if note := migrations.retired_notes(self.manifest).get(name):
                self._tables[name].attrs["note"] = note
        return self._tables[name].copy(deep=False)

    def map(self, outcome: Any = None) -> Any:
        """A `Map`, with no model loaded.

        Args:
            outcome: As for `attribute`. By default, the one that the report's answer tells.
        """
        return import_module("entrance_lens.probes.layer_map.map").map_of(self, outcome)  # It reads runs itself.

    def with_tables(self, tables: Mapping[str, pd.DataFrame], without: Sequence[str] = ()) -> "Run":
        """This run as it would be with these tables in place of its own. Nothing is stored.

        Args:
            tables: By name.
            without: The names of those that it would lack.
        """
        return _Altered(self, tables, without)

    def _load(self, name: str) -> pd.DataFrame:
        return joined(list(map(read_table, self._parts(name) or [self.folder / "tables" / f"{name}.parquet"])))

    def _parts(self, name: str) -> list[Path]:
        if "tables" in self.manifest or kind_of(self) == "scored":
            return []
        paths = self.folder.glob(f"parts/[!.]*/{name}.parquet")
        return sorted(path for path in paths if not path.with_name(manifest.RECORD).exists())


class _Altered(Run):
    def __init__(self, actual: Run, tables: Mapping[str, pd.DataFrame], without: Sequence[str]) -> None:
        super().__init__(actual.folder, actual.manifest, tables)
        self.actual = actual
        self._without = without

    @property
    def tables(self) -> list[str]:
        return sorted({*self.actual.tables, *self._tables} - set(self._without))

    def _load(self, name: str) -> pd.DataFrame:
        return self.actual.table(name)


def as_it_is(run: Run) -> Run:
    """The run itself, where this is one of its `with_tables`."""
    return as_it_is(run.actual) if isinstance(run, _Altered) else run


def has_a_budget(manifest: Mapping[str, Any]) -> bool:
    """Whether its length limit was given, and not found by the run. One with no record of that had it given."""
    return manifest.get("length", {}).get("is_budget", True)


def lacks_texts(run: Run) -> bool:
    """Whether it was scored from counts or labels, with no text."""
    return bool(run.manifest.get("scored", {}).get("labels_only"))


def labels_for(count: int) -> list[str]:
    """For so many checkpoints in training order.

    >>> labels_for(4), labels_for(1)
    (['base', 'rl-1', 'rl-2', 'rl'], ['base'])
    """
    return [BASE, *(f"rl-{place}" for place in range(1, count - 1)), RL][:count]


def kind_of(run: Run) -> Literal["comparison", "scored", "experiment"]:
    """Of checkpoints, of completions that were sampled elsewhere, or of training methods."""
    if "experiment" in run.manifest:
        return "experiment"
    return "scored" if "scored" in run.manifest else "comparison"


def is_alone(run: Run) -> bool:
    """Whether it is of one checkpoint, with none to set against it."""
    return len(run.manifest.get("checkpoints", ())) == 1


def is_compared(run: Run) -> bool:
    return len(run.manifest.get("checkpoints", ())) > 1


def is_a_pair_of_models(run: Run) -> bool:
    """Whether it compares checkpoints whose weights it had."""
    return kind_of(run) == "comparison" and is_compared(run)


def derived(function: Callable[..., T]) -> Callable[..., T]:
    """Compute a function of a run once. Callers must not change the result."""

    @wraps(function)
    def remembered(run: Run, *arguments: Any) -> T:
        if (key := (function, *arguments)) not in run._derived:
            run._derived[key] = function(run, *arguments)
        return run._derived[key]

    return remembered


def open_run(folder: str | os.PathLike[str]) -> Run:
    """Open a finished run.

    Args:
        folder: What was given as `out`.
    """
    folder = Path(folder).expanduser()
    manifest = read_manifest(folder)
    if "tables" not in manifest:
        raise InputError(f"The run in {folder} is not finished. Run the command that started it again.")
    return Run(folder, manifest)


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}. Name the --out folder of a run.")
    try:
        manifest = json.loads(read_text(folder / MANIFEST), object_hook=partial(_Stored, folder / MANIFEST))
        version = int(manifest["format_version"])
        _ = manifest["study"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(
            f"{folder / MANIFEST} is not an entrance-lens manifest, and the folder is left as it is. "
            "Choose another folder."
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}, from a newer release. Upgrade entrance-lens.")
    return manifest


def write_json(path: Path, value: Any) -> None:
    folders.write_text(path, as_json(value) + "\n")


def as_json(value: Any) -> str:
    return json.dumps(finite(value), indent=2)


def finish(run: Run) -> None:
    """Join the parts. The manifest's list of tables is what marks a run as finished."""
    if "tables" not in run.manifest:
        for name in run.tables:
            write_table(run.folder, name, run.table(name))
        run.manifest["tables"] = run.tables
        write_json(run.folder / MANIFEST, run.manifest)
    shutil.rmtree(run.folder / "parts", ignore_errors=True)


def write_table(folder: Path, name: str, table: pd.DataFrame) -> None:
    with folders.atomic(folder / "tables" / f"{name}.parquet") as path:
        table.to_parquet(path, index=False, compression="zstd")


def joined(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """One under another. An empty one has no say in the types of the columns."""
    return pd.concat([frame for frame in frames if len(frame)] or frames[:1], ignore_index=True)


def read_table(path: Path) -> pd.DataFrame:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:  # `read_parquet` would set up a whole data set for each.
            return file.read(use_threads=False).to_pandas(use_threads=False)
    except (OSError, pyarrow.ArrowException):
        raise InputError(f"{path} is missing or damaged. Restore it, or run the study in a new folder.") from None


def finite(value: Any) -> Any:
    """JSON has no NaN, so an undefined number is null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@derived
def control_run(run: Run) -> Run | None:
    return open_run(run.folder / CONTROL_FOLDER) if "control" in run.manifest else None
