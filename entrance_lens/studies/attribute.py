"""The map in one call, with no folder to keep."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from entrance_lens.analysis.maps.outcomes import COVERAGE, CUT_OFF, LENGTH, PASS_AT_1, PASS_AT_K
from entrance_lens.errors import InputError
from entrance_lens.figures.map import Map
from entrance_lens.studies.api import _study_of, execute
from entrance_lens.studies.resolve import resolve
from entrance_lens.tasks.task import UNITS

_EXACT = (COVERAGE, PASS_AT_1)
_SAMPLED = (*_EXACT, *UNITS, PASS_AT_K, LENGTH, CUT_OFF)


def attribute(
    base: Any,
    rl: Any,
    *,
    outcome: str | Callable[[Any, str], float] | None = None,
    tokenizer: Any = None,
    **settings: Any,
) -> Map:
    """Divide an outcome's gap, base minus RL, among every site and every kind of position.

    Args:
        base: A hub id, a folder, `organism:base`, or a loaded model.
        rl: The same.
        outcome: `coverage` or `pass_at_1`. In free text also `pass_at_k`, `length`, `cut_off`, a unit of coverage, or a
            function `(problem, completion_text) -> float`, which need not be differentiable. By default coverage, or
            pass@k where solutions cannot be listed.
        tokenizer: For loaded models that have none.
        settings: Those of `compare`. With `out`, the run is kept there, and `Run.map` gives its other outcomes.

    Example:
        found = attribute("organism:think-base", "organism:think-rl", outcome="length", problems=24, samples=8)
        found.by("block"), found.plot()
    """
    study, loaded = _study_of(base, rl, settings, "attribute")
    resolved = resolve(study, loaded, tokenizer, pools=True)
    is_exact = resolved.measuring.is_exact
    if outcome not in (None, *(_EXACT if is_exact else _SAMPLED)) and (is_exact or not callable(outcome)):
        known = f"In a finite format they are {' and '.join(_EXACT)}" if is_exact else f"They are {', '.join(_SAMPLED)}"
        raise InputError(f"There is no outcome {outcome!r}. {known}, and in free text any function of a sample.")
    drawing = {"probes": ("attribution",), "attribute": COVERAGE} if is_exact else {"probes": ("map",)}
    study_is_kept = bool(study.out)
    with tempfile.TemporaryDirectory() as scratch:
        study = study.model_copy(update=drawing | {"out": study.out or scratch})
        run = execute(study, figures=False, loaded=loaded, tokenizer=tokenizer)
        if not study_is_kept:
            for name in run.tables:  # The folder is about to go.
                run.table(name)
        return replace(run.map(outcome or (COVERAGE if resolved.has_coverage else PASS_AT_K)), base=base)
