"""Strict, frozen settings, and reading them from TOML with errors that name the key."""

import difflib
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from entrance_lens.errors import InputError

MAX_EXTENDS = 9
CODE_KEYS = ("task", "probes", "claims", "attribute")
"""The keys that may name the user's code as `FILE.py:NAME`."""


class Settings(BaseModel):
    """Base of study files, formats and recipes: an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: object) -> Self:
        """Validate `values`; `source` names where they came from in the error."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            raise InputError(f"{source}: {cls._describe(faults[0])}") from None

    @classmethod
    def _describe(cls, fault: Mapping[str, Any]) -> str:
        path = [str(part) for part in fault["loc"]]
        key = ".".join(path)
        if fault["type"] == "missing":
            return f"the key '{key}' is missing; add it."
        if fault["type"] != "extra_forbidden":
            message = fault["msg"].removeprefix("Value error, ")
            return f"'{key}' cannot be {fault['input']!r}. {message}." if key else f"{message}."
        known = cls._keys_under(path[:-1])
        close = difflib.get_close_matches(path[-1].lower(), known, n=1)
        remedy = f"Did you mean '{close[0]}'?" if close else f"The keys are: {', '.join(known)}."
        return f"unknown key '{key}'. {remedy}"

    @classmethod
    def _keys_under(cls, path: list[str]) -> list[str]:
        if path and path[0] in cls.model_fields:
            annotation = cls.model_fields[path[0]].annotation
            for kind in (annotation, *get_args(annotation)):
                if isinstance(kind, type) and issubclass(kind, Settings):
                    return kind._keys_under(path[1:])
        return list(cls.model_fields)


def read_text(path: Path) -> str:
    with reading_file(path):
        return path.read_text(encoding="utf-8-sig")


@contextmanager
def reading_file(path: Path | str) -> Iterator[None]:
    """A user's text file must be UTF-8."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the file.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def merged(inherited: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Tables are merged key by key, and any other value is replaced."""
    return dict(inherited) | {
        key: merged(inherited[key], value)
        if isinstance(value, dict) and isinstance(inherited.get(key), dict)
        else value
        for key, value in given.items()
    }


def extended(
    values: Mapping[str, Any],
    folder: Path,
    find: Callable[[str, Path], Path],
    paths: Collection[str] = (),
    combine: Callable[[Mapping[str, Any], Mapping[str, Any]], dict[str, Any]] = merged,
) -> dict[str, Any]:
    """These values on top of the file that `extends` names, which `find` looks for from the folder of its child.

    Each file's own paths, under the keys `paths`, are taken from its own folder.
    """
    layers = [located(values, folder, paths)]
    while (parent := layers[-1].pop("extends", None)) is not None:
        if len(layers) > MAX_EXTENDS:
            raise InputError(f"'{parent}' is part of a loop of `extends`, or over {MAX_EXTENDS} files deep.")
        path = find(str(parent), folder)
        folder = path.parent
        layers.append(located(read_toml(path), folder, paths))
    return reduce(combine, reversed(layers))


def located(values: Mapping[str, Any], folder: Path, keys: Collection[str]) -> dict[str, Any]:
    """A file's values, with the user's code, and each path under these keys, taken from its folder if it is there."""

    def found(name: Any) -> Any:
        if isinstance(name, list):
            return list(map(found, name))
        if isinstance(name, dict):
            return name | {"source": found(name["source"])} if "source" in name else name
        return str(folder / name) if name and isinstance(name, str) and (folder / name).exists() else name

    def with_code_found(name: Any) -> Any:
        if isinstance(name, list):
            return list(map(with_code_found, name))
        if not isinstance(name, str):
            return name
        return re.sub(r"[^,\s][^,]*\.py(?=:)", lambda file: found(file[0]), name)

    values = {key: found(value) if key in keys else value for key, value in values.items()}
    if isinstance(values.get("samples_from"), dict):  # These may be patterns, which name no file that exists.
        files = values["samples_from"].items()
        values["samples_from"] = {label: str(folder / Path(str(file)).expanduser()) for label, file in files}
    return values | {key: with_code_found(values[key]) for key in CODE_KEYS if key in values}


def find_toml(name: str, folder: Path, kind: str) -> Path:
    """The built-in file called `name` in `folder`, or else the user's file at that path."""
    built_in = {path.stem: path for path in sorted(folder.glob("*.toml"))}
    path = built_in.get(name.lower(), Path(name).expanduser())
    if not path.is_file():
        raise InputError(f"No {kind} is called '{name}'. Give a TOML file or one of: {', '.join(built_in)}.")
    return path
