"""From settings to everything that a run needs, with every check that takes no weights."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from entrance_lens.analysis.store import BASE, FORMAT_VERSION, RL
from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint, Model, choose_devices, choose_dtype, find, load, refuse_thickets
from entrance_lens.models.codec import Codec
from entrance_lens.models.defaults import default_format, default_task
from entrance_lens.models.pair import check_pair
from entrance_lens.models.sources import Source, expand
from entrance_lens.pool import Resources, require_ray
from entrance_lens.probes.cases import Case
from entrance_lens.studies.problems import choose_problems
from entrance_lens.studies.study import COSTLY, FOR_THICKETS, NEED_SOLUTIONS, NEEDS, PROBES, Study, choose_unit
from entrance_lens.tasks.catalogue import TaskChoice
from entrance_lens.tasks.countdown import Puzzle
from entrance_lens.tasks.format import Sampling, load_format
from entrance_lens.tasks.task import Enumerable, Problem, Task

SMALL_PARAMETERS = 20_000_000
PROBLEMS_PER_UNIT = {"small": 16, "large": 2, "gpu": 16}
_NOT_DECIDING: tuple[str, ...] = ("base", "rl", "out", "device", "exclude", "limit", "columns")
_NOT_DECIDING += ("device_map", "memory", *Resources.model_fields)
"""The weights and the problems are fingerprinted instead."""


@dataclass(frozen=True)
class Resolved:
    given: Study
    study: Study
    """With the defaults that depend on the checkpoints and the format."""
    sources: dict[str, Source]
    """By label, in training order."""
    task: Task
    codec: Codec
    problems: list[Problem]
    problem_counts: dict[str, int]
    sampling: Sampling
    probes: tuple[str, ...]
    unit: str
    devices: list[torch.device]
    dtype: torch.dtype
    notes: list[str]

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    def load(self, label: str) -> Checkpoint:
        return load(self.sources[label], self.devices, self.dtype)

    @property
    def unit_size(self) -> int:
        size = "small" if self.parameters < SMALL_PARAMETERS else "large"
        return PROBLEMS_PER_UNIT[size if self.device.type == "cpu" else "gpu"]

    @property
    def parameters(self) -> int:
        return self.sources[RL].skeleton.num_parameters()

    @property
    def enumerable(self) -> bool:
        return isinstance(self.task, Enumerable)

    @property
    def has_midway(self) -> bool:
        """Whether every problem has a later choice to set against the entrance."""
        short = any(isinstance(problem, Puzzle) and len(problem.numbers) < 3 for problem in self.problems)
        return self.enumerable and not (short and self.task.format.finite)

    def cases(self) -> list[Case]:
        return [Case(self.task, problem, self.codec) for problem in self.problems]

    @property
    def selection(self) -> set[str]:
        """Every third problem. Whatever is chosen from data is chosen on these, and judged on the others."""
        return {problem.key for problem in self.problems[::3]}

    def describe(self) -> list[str]:
        study, format, counts = self.study, self.task.format, self.problem_counts
        chat = ", through the chat template" if self.codec.uses_chat(format) else ""
        left_out = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count and kind != "studied")
        return [
            *(f"{label}: {source.name}" for label, source in self.sources.items()),
            f"model: {self.parameters:,} parameters, {_dtype_name(self.dtype)} on {', '.join(map(str, self.devices))}",
            f"format: {format.name}{chat}{'' if study.format else ' (the default for this RL checkpoint)'}",
            f"problems: {counts['studied']}{left_out and f' (left out: {left_out})'}",
            f"samples: {study.samples} a problem, temperature {self.sampling.temperature:g}, top-p "
            f"{self.sampling.top_p:g}, up to {self.sampling.max_new_tokens} tokens, seed {study.seed}",
            f"probes: {', '.join(self.probes)}",
            f"verdicts: unit {self.unit}, blend alpha {study.alpha:g}, pass@1 margin {study.margin:g}",
            *(f"note: {note}" for note in self.notes),
        ]

    def manifest(self) -> dict[str, Any]:
        """`study` holds all that decides the results. A run resumes only if it is unchanged."""
        given = self.study.model_dump(mode="json", exclude={*_NOT_DECIDING, *Sampling.model_fields})
        unused = [] if self.task.format.confidence else ["confidence"]
        keys = "\n".join(map(repr, self.problems))
        fingerprints = {label: source.fingerprint for label, source in self.sources.items()}
        return {
            "format_version": FORMAT_VERSION,
            "study": given
            | {
                **TaskChoice(self.study.task, self.study.entrance).describe(self.task),
                "format": self.task.format.model_dump(mode="json", exclude={"sampling", "size", "critique", *unused}),
                "problems": {"count": len(self.problems), "sha256": hashlib.sha256(keys.encode()).hexdigest()},
                "sampling": self.sampling.model_dump(),
                "probes": list(self.probes),
                "unit": self.unit,
                "dtype": _dtype_name(self.dtype),
                "weights": fingerprints,
            },
            "given": self.given.model_dump(
                mode="json", exclude_unset=True, exclude_none=True, exclude={"out", "format_version"}
            ),
            "seed": self.study.seed,
            "checkpoints": [
                {"label": label, "name": source.name, "fingerprint": fingerprints[label]}
                for label, source in self.sources.items()
            ],
            "model": {"parameters": self.parameters, "blocks": self.sources[RL].config.num_hidden_layers},
            "problems": self.problem_counts,
            "device": str(self.device),
            "notes": list(
                dict.fromkeys([*self.notes, *(note for source in self.sources.values() for note in source.notes)])
            ),
            "versions": versions(),
        }


def find_sources(study: Study, loaded: Mapping[str, Model] = {}, tokenizer: Any = None) -> dict[str, Source]:
    """By label. `loaded` has the models behind those of the study's names that are not to be looked for."""
    base_name, names = expand(study.base, study.rl)
    base = find(loaded.get(base_name, base_name), tokenizer)
    labels = [*(f"rl-{place}" for place in range(1, len(names))), RL]
    return {BASE: base} | {
        label: find(loaded.get(n, n), tokenizer, base) for label, n in zip(labels, names, strict=True)
    }


def pair_notes(sources: Mapping[str, Source]) -> list[str]:
    base, *others = sources.values()
    notes = [note for other in others for note in check_pair(base, other)]
    return list(dict.fromkeys([*(note for source in sources.values() for note in source.notes), *notes]))


def resolve(study: Study, loaded: Mapping[str, Model] = {}, tokenizer: Any = None) -> Resolved:
    TaskChoice(study.task, study.entrance)  # A misspelt task is refused before any download.
    require_ray(given := study)
    if study.uses_ray and (study.device_map or not all(isinstance(m, str | os.PathLike) for m in loaded.values())):
        raise InputError(
            "Each worker loads saved checkpoints onto one device. With a loaded model or a device map, drop them."
        )
    sources = find_sources(study, loaded, tokenizer)
    study = study.model_copy(update={"task": study.task or default_task(sources[RL])})
    choice = TaskChoice(study.task, study.entrance, study.canonical_families)
    notes = pair_notes(sources)
    parameters = sources[RL].skeleton.num_parameters()
    format = load_format(study.format) if study.format else default_format(choice.name, sources[RL])
    study = study.model_copy(update=format.size.model_dump(exclude=study.model_fields_set, exclude_none=True))
    task = choice.make(format)
    if study.attribute == "coverage" and not isinstance(task, Enumerable):
        raise InputError("This task lists no solutions, so it has no coverage to attribute. Drop --attribute.")
    for source in sources.values():
        if source.members and study.samples % source.members:
            raise InputError(
                f"The {source.members} members of '{source.name}' get equal shares. Make --samples a multiple."
            )
    if study.save_residuals:
        refuse_thickets(*sources.values())
    problems, counts = choose_problems(task, study)
    codec = Codec.for_sources(list(sources.values()))
    for problem in problems:
        codec.prompt(task, problem)
    if own := sum(problem.prompt is not None for problem in problems):
        notes.append(f"{own} of {len(problems)} problems have a `prompt` of their own, which is used as it is.")
    overrides = study.model_dump(include=set(Sampling.model_fields), exclude_none=True)
    devices = choose_devices(study.device, study.device_map, list(sources.values()))
    return Resolved(
        given,
        study,
        sources,
        task,
        codec,
        problems,
        counts,
        format.sampling.model_copy(update=overrides),
        _probes(study.probes, task, sources, small=parameters < SMALL_PARAMETERS),
        choose_unit(task, study.unit),
        devices,
        choose_dtype(study.dtype, devices[0], list(sources.values())),
        notes,
    )


def _probes(names: tuple[str, ...], task: Task, sources: Mapping[str, Source], small: bool) -> tuple[str, ...]:
    """A probe that the task or format has no use for is refused if it is named, and otherwise passed over."""
    unfit = dict.fromkeys(["trace_attribution"] * task.format.finite, "free reasoning")
    unfit |= dict.fromkeys(() if isinstance(task, Enumerable) else NEED_SOLUTIONS, "a task that lists its solutions")
    unfit |= {} if task.format.confidence else {"confidence": "a format that states one"}
    unfit |= {} if sources[RL].members and task.format.finite else {"members": "a thicket, in a finite format"}
    if any(source.members for source in sources.values()):
        fit = (*FOR_THICKETS, *("access", "likelihood") * task.format.finite)
        unfit |= {name: "one set of layers, which a thicket lacks" for name in PROBES if name not in fit}
    if named := [name for name in names if name in unfit]:
        raise InputError(f"The probe '{named[0]}' needs {unfit[named[0]]}. Leave it out.")
    wanted = {"samples", *(PROBES if "all" in names else names)}
    if "default" in names:
        wanted |= set(PROBES) - set(() if small and task.format.finite else COSTLY)
    wanted |= {NEEDS[name] for name in wanted if name in NEEDS}
    return tuple(name for name in PROBES if name in wanted and name not in unfit)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def versions() -> dict[str, str | None]:
    return {name: _version(name) for name in ("entrance-lens", "torch", "transformers", "numpy", "pandas")}


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
