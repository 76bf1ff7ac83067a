"""The files that the user's code rests on: its modules, as against installed libraries, and the data that it names."""

import ast
import hashlib
import os
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
LONGEST_FILE_NAME = 1024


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
