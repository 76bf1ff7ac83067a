"""The finished units of work of an unfinished run. Each is a folder of tables, with a list of their checksums.

A comparison's part also has a record of the work that it is.
"""

import hashlib
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow

from entrance_lens import folders
from entrance_lens.errors import InputError

CHECKSUMS, RECORD = "checksums.json", "work.json"


def listed(folder: Path) -> list[Path]:
    return sorted(folder.glob("parts/[!.]*"))


def exists(folder: Path, name: str) -> bool:
    return (folder / "parts" / name).is_dir()


def write(folder: Path, name: str, tables: Mapping[str, pd.DataFrame], record: object = None) -> None:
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


def remove(part: Path) -> None:
    """Renamed first, so that an interruption leaves no half of it."""
    shutil.rmtree(hidden := part.with_name(f".removed-{part.name}"), ignore_errors=True)
    shutil.rmtree(part.rename(hidden))


def remove_damaged(folder: Path) -> int:
    """So that they are done again. Returns how many there were."""
    parts, tables_of_job = [part for part in listed(folder) if part.is_dir()], defaultdict[str, set[str]](set)
    for part in parts:
        tables_of_job[_job(part)] |= {path.name for path in part.glob("*.parquet")}
    damaged = [part for part in parts if not _is_whole(part, tables_of_job[_job(part)])]
    for part in damaged:
        remove(part)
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
