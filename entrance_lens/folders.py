"""Output folders: claimed by one job at a time, never taken from other files, and written atomically."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from entrance_lens.errors import InputError

LOCK = ".lock"
PARTIAL = ".partial"


def check_folder(folder: Path, marker: str | None) -> None:
    """Refuse, before any work, a folder that cannot be written or holds files but not our `marker`."""
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not existing.is_dir():
            raise InputError(f"Cannot write to {folder}: {existing} is a file. Choose another --out.")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"Cannot write to {folder}: permission denied. Choose another --out.")
        held = {path.name for path in folder.iterdir()} if existing == folder else set()
    except OSError as error:
        raise _unwritable(folder, error) from None
    others = sorted(held - {LOCK, _partial(folder / marker).name} if marker else held)
    if others and marker not in held:
        raise InputError(
            f"{folder} holds other files (such as {others[0]}), and is left as it is. "
            "Choose a new or empty folder for --out."
        )


@contextmanager
def claim(folder: Path, marker: str) -> Iterator[None]:
    """Create the folder and keep other processes out of it."""
    check_folder(folder, marker)
    lock = FileLock(folder / LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise _unwritable(folder, error) from None
    try:
        yield
    finally:
        lock.release()


def require_same(folder: Path, kind: str, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse to resume in a folder that was made with other settings."""
    if difference := first_difference(stored, wanted):
        raise InputError(f"{folder} holds another {kind} ({difference}), and is left as it is. Choose another --out.")


def first_difference(stored: Mapping[str, Any], wanted: Mapping[str, Any], prefix: str = "") -> str | None:
    for key in {**wanted, **stored}:
        there = stored.get(key)
        here = wanted.get(key)
        if isinstance(there, Mapping) and isinstance(here, Mapping):
            if inner := first_difference(there, here, f"{prefix}{key}."):
                return inner
        elif there != here:
            return f"{prefix}{key} is {there!r} there and {here!r} here"
    return None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or a new folder, which takes `path`'s place once it is whole."""
    partial = _partial(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(partial, ignore_errors=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise write_failure(path, error) from None
    finally:
        if partial.is_file():
            partial.unlink()


def write_failure(path: Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot write {path}: {error.strerror or error}. What was finished is kept; "
        "mend this and run the same command again."
    )


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace", newline="")


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def _unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.")
