"""The built-in questions, and which of their probes a study runs. Nothing here needs torch."""

from collections.abc import Sequence
from importlib import import_module

from entrance_lens.analysis.claim import Verdict
from entrance_lens.errors import InputError
from entrance_lens.probes.probe import Probe, unmet_need
from entrance_lens.runs.store import Run, kind_of
from entrance_lens.tasks.task import Task
from entrance_lens.user_code import is_in_a_file, own_value

QUESTIONS = (
    "samples",
    "entrance",
    "likelihood",
    "layer_map",
    "sharpening",
    "blends",
    "prompts",
    "tokens",
    "timing",
    "internals",
    "weights",
    "votes",
)
"""A folder each, which lists its `PROBES`. They run and are told in this order."""
CHANGEABLE = ("samples", "attribute", "groups", "margin", "save_residuals")
"""The settings that a probe can depend on. All others stay as they are for as long as a run is stored."""


def _probes_of(*questions: str) -> list[Probe]:
    return [probe for name in questions for probe in import_module(f"{__package__}.{name}").PROBES]


BUILT_IN = {probe.name: probe for probe in _probes_of(*QUESTIONS)}
PROBE_NAMES = tuple(name for name, probe in BUILT_IN.items() if name == "samples" or probe.measure or probe.steps)
"""Those that a study can ask for. The others only read tables, and are told wherever they apply."""
CLAIMS = {claim.name: claim for probe in BUILT_IN.values() for claim in probe.claims}


def probes_that_tell(run: Run) -> list[Probe]:
    """A study of training methods is a question of its own."""
    return _probes_of("methods") if kind_of(run) == "experiment" else list(BUILT_IN.values())


def verdicts(run: Run) -> dict[str, Verdict]:
    return {name: claim.judge(run) for name, claim in CLAIMS.items()}


def choose_probes(
    given: Sequence[str | Probe], task: Task, thickets: Sequence[bool], *, small: bool
) -> dict[str, Probe]:
    """A built-in probe that the study has no use for is refused if it is named, and otherwise passed over.

    `thickets` says which of the checkpoints are thickets, in training order. The user's own probes come last.
    """
    users = [own_value(one, Probe) for one in given if is_own(one)]
    _check_own(users, task)
    offered = {name: BUILT_IN[name] for name in PROBE_NAMES} | {probe.name: probe for probe in users}
    unfit = {name: need for name, probe in offered.items() if (need := unmet_need(probe, task, thickets))}
    named = [str(one) for one in given if not is_own(one)]
    named += [name for probe in users for name in (probe.name, *probe.comes_after(task))]
    if refused := [name for name in named if name in unfit]:
        raise InputError(f"The probe '{refused[0]}' needs {unfit[refused[0]]}. Leave it out.")
    fit = {name: probe for name, probe in offered.items() if name not in unfit}
    wanted = {"samples", *named}
    if "all" in named:
        wanted |= fit.keys() - {"saved_residuals"}  # They take gigabytes, and have a setting of their own.
    if "default" in named:
        wanted |= {name for name, probe in fit.items() if probe.by_default(task, small)}
    for name in reversed(fit):  # A probe comes after those that it needs.
        if name in wanted:
            wanted.update(fit[name].comes_after(task))
    return {name: probe for name, probe in fit.items() if name in wanted}


def is_own(probe: object) -> bool:
    return not isinstance(probe, str) or is_in_a_file(probe)


def _check_own(probes: Sequence[Probe], task: Task) -> None:
    taken = {"default", "all"} | {name for probe in BUILT_IN.values() for name in (probe.name, *probe.tables)}
    for probe in probes:
        if clash := taken & {probe.name, *probe.tables}:
            raise InputError(f"Another probe or table is called '{min(clash)}'. Give yours another name.")
        taken |= {probe.name, *probe.tables}
        lists = {"after": (probe.comes_after(task), PROBE_NAMES), "settings": (probe.settings, CHANGEABLE)}
        for field, (names, known) in lists.items():
            if isinstance(names, str) or not set(names) <= set(known):
                raise InputError(f"In the probe '{probe.name}', `{field}` is a list of some of: {', '.join(known)}.")
        is_by_problem = all("problem" in columns.split() for columns in probe.tables.values())
        if not (is_by_problem or probe.fit or probe.is_of_the_weights):
            raise InputError(f"Each table of the probe '{probe.name}' needs the column 'problem', or none may have it.")
