"""A fingerprint of a function or an object of the user's, which changes with anything that it reads.

A file's text would not do. A notebook's code has no file, an object's arguments are in none, and a script that defines
a task also says how many problems to study. So everything that the value reaches is hashed: the user's code by its
instructions, a library's by its name, and any other object by the state that Python would copy. Nothing is restored
from that state.
"""

import copyreg
import dis
import hashlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

from entrance_lens.user_code import contents_digest, data_files, imported_modules, is_library

_PLAIN = (type(None), bool, int, float, complex, str, bytes)


class _Fingerprint(NamedTuple):
    state: str
    """Of the code and the values in memory, and of the modules that are imported inside functions."""
    data_files: list[Path]
    """Those that any of the values is the path of."""


_held: ContextVar[dict[int, tuple[object, _Fingerprint]] | None] = ContextVar("held", default=None)
_state_before_use: dict[str, str] = {}
"""By the state in which a study left a value, the one in which it found it."""


def state_fingerprint(value: object) -> str:
    return _fingerprint(value).state


def code_fingerprint(value: object) -> str:
    """As `state_fingerprint`, and it changes with the data files that the value names too."""
    found = _fingerprint(value)
    return hashlib.sha256((found.state + contents_digest(found.data_files)).encode()).hexdigest()[:12]


@contextmanager
def fingerprints_held() -> Iterator[None]:
    """Around a study. What the user's code does to itself while it runs, such as filling a cache, is no edit."""
    held: dict[int, tuple[object, _Fingerprint]] = {}
    token = _held.set(held)
    try:
        yield
    finally:
        _held.reset(token)
        for value, before in held.values():
            _state_before_use[_Walk(value).fingerprint().state] = before.state


def _fingerprint(value: object) -> _Fingerprint:
    held = _held.get()
    if held and id(value) in held:
        return held[id(value)][1]
    found = _Walk(value).fingerprint()
    found = found._replace(state=_state_before_use.get(found.state, found.state))
    if held is not None:
        held[id(value)] = (value, found)
    return found


class _Walk:
    def __init__(self, start: object) -> None:
        self._waiting = [start]
        self._seen: dict[int, tuple[int, object]] = {}  # Each is kept, so that no other value takes its id.
        self._texts: set[str] = set()
        self._folders: set[Path] = set()

    def fingerprint(self) -> _Fingerprint:
        digest = hashlib.sha256()
        while self._waiting:
            value = self._waiting.pop()
            digest.update(value if type(value) is bytes else ascii(self._visit(value)).encode())
        return _Fingerprint(digest.hexdigest()[:16], data_files(self._texts, self._folders))

    def _visit(self, value: Any) -> object:
        """What stands for the value itself. Its parts are put in line."""
        if isinstance(value, str | PurePath):
            self._texts.add(str(value))
        if type(value) in _PLAIN:
            return (hex(value),) if type(value) is int else [value]  # Python refuses to print a huge one in decimal.
        if id(value) in self._seen:
            return {"again": self._seen[id(value)][0]}
        if type(value) not in (tuple, frozenset, CodeType):  # Whether equal ones are one object is Python's choice.
            self._seen[id(value)] = (len(self._seen), value)
        parts = self._parts(value)
        self._waiting += parts
        return {type(value).__name__: len(parts)}

    def _parts(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            return list(value)
        if type(value) in (dict, MappingProxyType):
            return [(key, item) for key, item in value.items() if not _is_kept_hash(key, item)]
        if isinstance(value, set | frozenset):
            return sorted(value, key=lambda member: re.sub(r"0x[0-9a-f]+", "", repr(member)))
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, value.co_varnames, value.co_consts, value.co_exceptiontable]
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, ModuleType):
            return [value.__name__] if is_library(value.__name__) else _defined_in(value)
        if isinstance(value, type):
            return [value.__qualname__] if _is_library_class(value) else [value.__bases__, *_defined_in(value)]
        return _object_parts(value)

    def _function_parts(self, function: FunctionType) -> list[Any]:
        """A library's function may be a decorator's wrapper, which encloses one of the user's."""
        enclosed = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It has no value yet.
                enclosed.append(cell.cell_contents)
        scope = function.__globals__
        if is_library(scope.get("__name__")):
            return [scope["__name__"], function.__qualname__, enclosed]

        folder = Path(function.__code__.co_filename).parent
        self._folders.add(folder)
        steps = _instructions(function.__code__)
        read = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        if "globals" in read:
            read = list(scope)
        values = [(name, scope[name]) for name in read if name in scope and not _is_special(name)]
        imports = [
            scope.get("__package__") or "" if leading_dots.argval else step.argval
            for leading_dots, step in zip(steps, steps[2:], strict=False)
            if step.opname == "IMPORT_NAME"
        ]
        sources = [path for files in imported_modules(imports, folder).values() for path in files]
        defaults = [function.__defaults__, function.__kwdefaults__, vars(function)]
        return [function.__code__, defaults, values, enclosed, contents_digest(sources)]


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """With those of the functions inside it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*steps, *(step for function in inner for step in _instructions(function))]


def _is_library_class(kind: type) -> bool:
    """One that is defined outside any module says that it is built in, but has functions written in Python."""
    has_functions = any(isinstance(value, FunctionType) for value in vars(kind).values())
    return is_library(kind.__module__) and not (kind.__module__ == "builtins" and has_functions)


def _is_kept_hash(key: object, item: object) -> bool:
    """An object may keep its own `hash()`, as a generation config does. That differs in each process."""
    return isinstance(key, str) and key.startswith("_") and key.endswith("hash") and isinstance(item, int)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _defined_in(owner: type | ModuleType) -> list[Any]:
    """Without what Python keeps there, such as a file's path. Pydantic keeps a class's defaults in its fields."""
    return [
        (name, value)
        for name, value in vars(owner).items()
        if not _is_special(name) or isinstance(value, FunctionType) or name == "__pydantic_fields__"
    ]


def _object_parts(value: Any) -> list[Any]:
    torch = sys.modules.get("torch")
    with suppress(Exception):  # A lock, an open file or a connection has no state to copy.
        if torch and isinstance(value, torch.Tensor):  # Its state would hold an address.
            numbers = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return [str(value.dtype), tuple(value.shape), hashlib.sha256(numbers).digest()]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property | cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        reduce = copyreg.dispatch_table.get(type(value))
        state = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(state, str):  # It goes by its name, as a cached function does.
            return [state, getattr(value, "__wrapped__", None)]
        return [type(value), *state[:3], *(list(items or ()) for items in state[3:5])]
    return [type(value), getattr(value, "__dict__", None)]
