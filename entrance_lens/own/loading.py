"""Loading a value from `FILE.py:NAME`. The file is run as a module is, and can import the modules beside it."""

import importlib
import os
import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from entrance_lens.errors import InputError
from entrance_lens.own.failures import blaming
from entrance_lens.own.source_files import contents_digest, files_fingerprint, imported_modules, imports_in, named_in

T = TypeVar("T")
_added_to_the_path: list[str] = []
_imported_versions: dict[str, tuple[Path, str]] = {}


def is_in_a_file(name: object) -> bool:
    """Whether it has the form `FILE.py:NAME`."""
    return isinstance(name, str) and name.strip().rpartition(":")[0].endswith(".py")


def file_of(reference: str) -> Path:
    path = Path(reference.strip().rpartition(":")[0]).expanduser()
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise InputError(f"The file {path} was not found, or cannot be read. Check the path in '{reference}'.")
    return path


def defined_in_file(reference: str) -> Any:
    path = file_of(reference).resolve()
    name = reference.strip().rpartition(":")[2]
    importlib.invalidate_caches()  # A helper may have been written a moment ago.
    _forget_helpers(path)
    with _importing_from(path.parent), blaming(f"Running {path.name}"):
        defined = _run(path, files_fingerprint(path))
    if name not in defined:
        raise InputError(f"{path} defines nothing called '{name}'.")
    return defined[name]


@lru_cache(maxsize=32)
def _run(path: Path, version: str) -> dict[str, Any]:
    """Once for each `version` of the file and of what it rests on."""
    return runpy.run_path(str(path), run_name=f"users_{path.stem}")  # A name that no library has.


def _forget_helpers(path: Path) -> None:
    """If those beside it were edited, or modules of the same names came from elsewhere, they are imported anew."""
    helpers = imported_modules(imports_in(path), path.parent)
    beside = {name: files for name, files in helpers.items() if files[0].is_relative_to(path.parent)}
    versions = {name: (path.parent, contents_digest([*files, *named_in(files)])) for name, files in beside.items()}
    if versions.items() <= _imported_versions.items():
        return
    _imported_versions.update(versions)
    for name in list(sys.modules):
        if name != "__main__" and name.partition(".")[0] in beside:
            del sys.modules[name]


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """The folder is searched first while the file runs.

    Afterwards it is searched last, for imports inside functions, so that a `datasets.py` in it hides no library.
    """
    writes_no_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # Python takes that for current after an edit within the same second.
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_no_bytecode
        sys.path.remove(str(folder))
        earlier = [place for place in _added_to_the_path if place != str(folder)]
        others = [place for place in sys.path if place not in _added_to_the_path]
        _added_to_the_path[:] = earlier if str(folder) in others else [str(folder), *earlier]
        sys.path[:] = [*others, *_added_to_the_path]


def own_value(given: object, kind: type[T]) -> T:
    """The value itself, or the one that `FILE.py:NAME` names."""
    value = defined_in_file(given) if isinstance(given, str) else given
    if not isinstance(value, kind):
        raise InputError(f"'{given}' is a {type(value).__name__}. Make it an entrance_lens.{kind.__name__}.")
    return value


def require_plain_name(name: str, kind: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,59}", name):
        raise InputError(f"A {kind} cannot be called {name!r}. It names files: use a to z, digits and underscores.")
