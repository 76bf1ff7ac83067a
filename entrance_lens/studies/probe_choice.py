"""The probes' names, and which of them a study runs."""

from collections.abc import Sequence

from entrance_lens.errors import InputError
from entrance_lens.tasks.task import Enumerable, Task

PROBES = (
    *("samples", "first_token", "access", "likelihood", "lens", "staircase", "residuals", "weights", "direct"),
    *("attribution", "sweeps", "heads", "shapley", "trace_attribution", "blends", "controls", "prompts"),
    *("examples", "confidence", "members", "map"),
)
COSTLY = ("staircase", "sweeps", "heads", "shapley", "trace_attribution", "controls")
"""In the default only for a small model in a finite format."""
NEED_SOLUTIONS = ("likelihood", "staircase", "prompts")
FOR_THICKETS = ("samples", "staircase", "prompts", "confidence", "members")
FOR_THICKETS_IF_FINITE = ("access", "likelihood")
NEEDS = {"attribution": "access", "sweeps": "access", "heads": "access", "shapley": "access", "controls": "blends"}


def choose_probes(
    names: Sequence[str], task: Task, thickets: Sequence[bool], *, small: bool, grouped: bool = False
) -> tuple[str, ...]:
    """A probe that the study has no use for is refused if it is named, and otherwise passed over.

    `thickets` says which of the checkpoints are thickets, in training order. `grouped` says whether the study
    chooses the map's groups.
    """
    unfit = _unfit(task, thickets)
    if grouped:
        unfit.setdefault("trace_attribution", "a group for each block, so it takes no --groups or --split")
    if named := [name for name in names if name in unfit]:
        raise InputError(f"The probe '{named[0]}' needs {unfit[named[0]]}. Leave it out.")
    wanted = {"samples", *(PROBES if "all" in names else names)}
    if "default" in names:
        wanted |= set(PROBES) - set(() if small and task.format.finite else COSTLY)
    wanted |= {NEEDS[name] for name in wanted if name in NEEDS}
    if wanted & {"attribution", "trace_attribution"}:
        wanted.discard("map")  # Both include it.
    return tuple(name for name in PROBES if name in wanted and name not in unfit)


def _unfit(task: Task, thickets: Sequence[bool]) -> dict[str, str]:
    """By probe, what it needs and does not have."""
    unfit, finite = dict[str, str](), task.format.finite
    if finite:
        unfit |= dict.fromkeys(("trace_attribution", "map"), "free reasoning")
    if not isinstance(task, Enumerable):
        unfit |= dict.fromkeys(NEED_SOLUTIONS, "a task that lists its solutions")
    if not task.format.confidence:
        unfit["confidence"] = "a format that states one"
    if not (thickets[-1] and finite):
        unfit["members"] = "a thicket, in a finite format"
    if any(thickets):
        fit = FOR_THICKETS + FOR_THICKETS_IF_FINITE if finite else FOR_THICKETS
        unfit |= {name: "one set of layers, which a thicket lacks" for name in PROBES if name not in fit}
    return unfit
