"""The built-in probes' names, which are checked before torch is loaded, and which probes a study runs."""

from collections.abc import Sequence

from entrance_lens.errors import InputError
from entrance_lens.probes.probe import Probe
from entrance_lens.tasks.task import Enumerable, Task
from entrance_lens.user_code import is_in_a_file, own_value

PROBES = (
    *("samples", "first_token", "access", "likelihood", "lens", "staircase", "residuals", "weights", "direct"),
    *("attribution", "map", "sweeps", "heads", "shapley", "sharpening", "blends", "controls"),
    *("prompts", "examples", "confidence", "members"),
    *("decisive", "forks", "when", "directions", "spectrum", "ranks", "neurons"),
)
"""In the order in which they run."""
COSTLY = ("staircase", "sweeps", "heads", "shapley", "controls")
"""In the default only for a small model in a finite format."""
OF_THE_CHANGE = PROBES[PROBES.index("decisive") :]
"""They say what changed, and run if they are asked for. `decisive` is in the default where answers are only checked."""
CHANGEABLE = ("samples", "attribute", "groups", "margin", "save_residuals")
"""The settings that a probe can depend on. All others stay as they are for as long as a run is stored."""


def choose_probes(
    given: Sequence[str | Probe], task: Task, thickets: Sequence[bool], *, small: bool
) -> dict[str, Probe]:
    """A built-in probe that the study has no use for is refused if it is named, and otherwise passed over.

    `thickets` says which of the checkpoints are thickets, in training order. The user's own probes come last.
    """
    from entrance_lens.probes.measuring import measuring_for
    from entrance_lens.studies.planning.built_in import BUILT_IN

    measuring, own = measuring_for(task.format), [own_value(one, Probe) for one in given if is_own(one)]
    _check_own(own, [probe for probes in BUILT_IN.values() for probe in probes.values()])
    offered = {**BUILT_IN[measuring], **{probe.name: probe for probe in own}}
    unfit = {name: other.needs for other, probes in BUILT_IN.items() for name in probes if name not in offered}
    unfit |= {name: lack for name, probe in offered.items() if (lack := probe.lacks(task, thickets))}

    names = [str(one) for one in given if not is_own(one)]
    names += [name for probe in own for name in (probe.name, *probe.after)]
    if named := [name for name in names if name in unfit]:
        raise InputError(f"The probe '{named[0]}' needs {unfit[named[0]]}. Leave it out.")
    wanted = {"samples", *names, *(PROBES if "all" in names else ())}
    if "default" in names:
        wanted |= set(PROBES) - set(OF_THE_CHANGE) - set(() if small and measuring.is_exact else COSTLY)
        wanted |= {"decisive"} if task.traits.reads_answers and not isinstance(task, Enumerable) else set()
    wanted = (wanted & offered.keys()) - unfit.keys()
    while missing := {before for name in wanted for before in offered[name].after} - wanted:
        wanted |= missing
    if "attribution" in wanted:
        wanted.discard("map")
    return {name: offered[name] for name in (*PROBES, *(probe.name for probe in own)) if name in wanted}


def is_own(probe: object) -> bool:
    return not isinstance(probe, str) or is_in_a_file(probe)


def _check_own(own: Sequence[Probe], built_in: Sequence[Probe]) -> None:
    taken = {"default", "all", "problems", "solutions", "families", "residual_positions"}
    taken |= {name for probe in built_in for name in (probe.name, *probe.tables)}
    for probe in own:
        if clash := taken & {probe.name, *probe.tables}:
            raise InputError(f"Another probe or table is called '{min(clash)}'. Give yours another name.")
        taken |= {probe.name, *probe.tables}
        for field, names, known in (("after", probe.after, PROBES), ("settings", probe.settings, CHANGEABLE)):
            if isinstance(names, str) or not set(names) <= set(known):
                raise InputError(f"In the probe '{probe.name}', `{field}` is a list of some of: {', '.join(known)}.")
        if not probe.fit and not all("problem" in columns.split() for columns in probe.tables.values()):
            raise InputError(f"Each table of the probe '{probe.name}' needs the column 'problem'.")
