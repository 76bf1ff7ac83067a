"""The user's own probes, metrics, claims and tasks: loading them, naming what fails in them, and their files."""

import ast
import hashlib
import importlib
import os
import re
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from entrance_lens.errors import InputError

_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parent)
LONGEST_FILE_NAME = 1024
T = TypeVar("T")
_added_to_the_path: list[str] = []
_imported_versions: dict[str, tuple[Path, str]] = {}


@cache
def is_installed(path: str | Path) -> bool:
    """Whether it is part of Python, of this package, or of an installed library."""
    path = Path(path).resolve()
    in_site_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_site_packages or any(path.is_relative_to(folder) for folder in _LIBRARY_FOLDERS)


def is_library(module_name: str | None) -> bool:
    """Whether a module of that name is loaded, and is not the user's. The main program always is."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return False
    places = [module.__file__] if getattr(module, "__file__", None) else list(getattr(module, "__path__", ()))
    return all(map(is_installed, filter(None, places)))


def imported_modules(names: Iterable[str], folder: Path) -> dict[str, list[Path]]:
    """The source files of the user's modules among these, and of those that they import, by top-level name."""
    found: dict[str, list[Path]] = {}
    waiting = list(names)
    while waiting:
        name = waiting.pop().partition(".")[0]
        if name and name not in found:
            found[name] = _files_of(name, folder)
            waiting += [imported for path in found[name] for imported in imports_in(path)]
    return {name: found[name] for name in sorted(found) if found[name]}


def _files_of(name: str, folder: Path) -> list[Path]:
    """Found without running it. One in `folder` comes first, as it does for a script there."""
    if is_library(name):
        return []
    spec = PathFinder.find_spec(name, [str(folder)])
    if not (spec and spec.origin):
        with suppress(ValueError):  # A module with no spec, such as the main program.
            spec = find_spec(name) or spec
    if spec is None:
        return []
    if spec.submodule_search_locations:
        packages = [Path(place) for place in spec.submodule_search_locations if not is_installed(place)]
        return [path for package in packages for path in sorted(package.rglob("*.py"))]
    return [Path(spec.origin)] if spec.origin and spec.has_location and not is_installed(spec.origin) else []


def imports_in(path: Path) -> Iterator[str]:
    """Those inside functions too."""
    for node in _syntax(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _syntax(path: Path) -> list[ast.AST]:
    with suppress(OSError, SyntaxError, ValueError):  # If it is ever run, Python says what is wrong with it.
        return list(ast.walk(ast.parse(path.read_bytes())))
    return []


def data_files(texts: Iterable[str], folders: Collection[Path]) -> list[Path]:
    """The files that any of these texts is the path of, from the working folder or from one of `folders`."""
    names = {text for text in texts if "." in text and len(text) < LONGEST_FILE_NAME and not text.endswith(".py")}
    paths = (folder / os.path.expanduser(name) for name in names for folder in (Path(), *folders))  # noqa: PTH111
    return list({path.resolve() for path in paths if os.path.isfile(path)})  # noqa: PTH113  Any text may be tried.


def named_in(sources: Collection[Path]) -> list[Path]:
    """The data files whose paths stand in these source files."""
    constants = (node.value for source in sources for node in _syntax(source) if isinstance(node, ast.Constant))
    return data_files((value for value in constants if isinstance(value, str)), {source.parent for source in sources})


def contents_digest(paths: Iterable[Path]) -> str:
    """It stays the same if the files are moved."""
    digests = set()
    for path in paths:
        with suppress(OSError), path.open("rb") as file:
            digests.add(hashlib.file_digest(file, "sha256").hexdigest())
    return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()


def files_fingerprint(path: Path) -> str:
    """Of a file of the user's, the modules of theirs that it imports, and the data files that any of them names."""
    helpers = imported_modules(imports_in(path), path.parent)
    sources = [file for files in helpers.values() for file in files]
    others = [*sources, *named_in([path, *sources])]
    rest = contents_digest(others) if others else ""
    return hashlib.sha256(path.read_bytes() + rest.encode()).hexdigest()[:12]


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """`what` begins the message. `sys.exit` counts as a failure, or the study would end as if it had succeeded."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}".strip().rstrip(":.")
        raise InputError(f"{what} raised {cause}{_place(error)}. Mend it, and run the same command again.") from error


def _place(error: BaseException) -> str:
    """The last line of the user's that was running."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith("<frozen") and not is_installed(frame.filename):
            return f" ({Path(frame.filename).name}, line {frame.lineno})"
    return ""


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
