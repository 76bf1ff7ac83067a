"""Check the tensor shapes in signatures while tests run."""

import os

import jaxtyping
import torch

jaxtyped = jaxtyping.jaxtyped


def where_there_are_shapes(**options):
    """mypy checks the other signatures. An inner function would have its checker compiled again at every call."""

    def decorate(function):
        has_shapes = isinstance(function, type) or "jaxtyping." in repr(function.__annotations__)
        return jaxtyped(**options)(function) if has_shapes and "<locals>" not in function.__qualname__ else function

    return decorate


jaxtyping.jaxtyped = lambda *given, **options: (
    jaxtyped(*given, **options) if given else where_there_are_shapes(**options)
)
if not (os.environ.get("JAXTYPING_DISABLE") or torch.cuda.is_available()):  # torch.compile cannot trace the checks.
    checked = [f"entrance_lens.{package}" for package in ("engine", "hooks", "models", "probes")]
    jaxtyping.install_import_hook(checked, "beartype.beartype")
