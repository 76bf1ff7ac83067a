"""Write docs/api.md from the public names' docstrings: `python docs/make_api.py`."""

import ast
import enum
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import entrance_lens
from entrance_lens import figures, hooks

MODULES = (entrance_lens, hooks, figures)
METHODS = {"Batch": ("outcomes",), "Plot": ("of_means",), "Map": ("by", "plot", "edit"), "Run": ("table", "map")}
CONSTANTS = {
    "ENTRANCE": "The three roles that make up the entrance.",
    "ROLES": "Every `Role`, in the order of `Gates`.",
}
_SECTION = re.compile(r"^(Args|Returns|Example):\n((?:    .*\n?|\n(?=    ))+)", re.MULTILINE)


def parameters(thing: Any) -> list[inspect.Parameter]:
    if isinstance(thing, type) and issubclass(thing, Exception | enum.Enum):
        return []
    return [own for own in inspect.signature(thing).parameters.values() if own.name != "self"]


def described(thing: Any) -> dict[str, str]:
    """Each argument's description: from the docstring's `Args`, or from the string under its field."""
    listed = dict(_SECTION.findall(inspect.getdoc(thing) or "")).get("Args", "")
    found = dict(re.findall(r"^    (\w+): (.*(?:\n        .*)*)", listed, re.MULTILINE))
    if isinstance(thing, type):
        (definition,) = ast.parse(inspect.getsource(thing)).body
        for field, after in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = after.value.value
    return {name: " ".join(text.split()) for name, text in found.items()}


def public() -> Iterator[tuple[str, Any]]:
    for module in MODULES:
        for name in module.__all__:
            yield f"{module.__name__}.{name}", (thing := getattr(module, name))
            for method in METHODS.get(name, ()):
                yield f"{module.__name__}.{name}.{method}", getattr(thing, method)


def _default(parameter: inspect.Parameter) -> str:
    value = parameter.default
    if value is parameter.empty:
        return "" if "VAR" in parameter.kind.name else "needed"
    return "all" if value is hooks.ROLES else f"`{value!r}`" if isinstance(value, str | int | float | None) else "none"


def _entry(name: str, thing: Any) -> Iterator[str]:
    short = name.partition(".")[2]
    yield f"## `{short}`"
    if not callable(thing):
        yield CONSTANTS[short.rpartition(".")[2]]
        return
    text, arguments = inspect.getdoc(thing) or "", described(thing)
    sections = dict(_SECTION.findall(text))
    for paragraph in filter(str.strip, _SECTION.sub("", text).split("\n\n")):
        is_code = paragraph.lstrip("\n").startswith((">>>", "    "))
        yield f"```py\n{textwrap.dedent(paragraph).strip()}\n```" if is_code else paragraph.strip()
    if rows := [f"| `{own.name}` | {_default(own)} | {arguments[own.name]} |" for own in parameters(thing)]:
        yield "\n".join(["| Argument | Default | Meaning |", "|---|---|---|", *rows])
    if "Returns" in sections:
        yield f"Returns: {' '.join(sections['Returns'].split())}"
    if "Example" in sections:
        yield f"```py\n{textwrap.dedent(sections['Example']).strip()}\n```"


def page() -> str:
    head = "# API reference\n\nEvery public name, from its docstring. [Python](python.md) shows them at work."
    return "\n\n".join([head, *(part for name, thing in public() for part in _entry(name, thing))]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
