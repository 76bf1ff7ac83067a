"""From settings to everything that a run needs, with every check that takes no weights."""

import hashlib
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from entrance_lens.analysis.store import BASE, FORMAT_VERSION, RL
from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import choose_device, choose_dtype
from entrance_lens.models.codec import Codec
from entrance_lens.models.pair import check_pair
from entrance_lens.models.sources import Source, locate
from entrance_lens.probes.cases import Case
from entrance_lens.studies.study import MAX_PROBLEMS, NEEDS, PROBES, SAMPLED_IN_FREE_REASONING, SMALL_MODELS_ONLY, Study
from entrance_lens.tasks.countdown import Countdown, Puzzle
from entrance_lens.tasks.format import Format, Sampling, load_format
from entrance_lens.tasks.generator import generate
from entrance_lens.tasks.problem_files import read_problems

SMALL_PARAMETERS = 20_000_000
THINKING_PARAMETERS = 400_000_000
"""A pretrained model with fewer is given the few-shot format."""


@dataclass(frozen=True)
class Resolved:
    study: Study
    sources: dict[str, Source]
    """By label, in training order."""
    task: Countdown
    codec: Codec
    problems: list[Puzzle]
    problem_counts: dict[str, int]
    sampling: Sampling
    probes: tuple[str, ...]
    unit: str
    device: torch.device
    dtype: torch.dtype
    notes: list[str]

    @property
    def parameters(self) -> int:
        return self.sources[RL].skeleton.num_parameters()

    def cases(self) -> list[Case]:
        return [Case(self.task, problem, self.codec) for problem in self.problems]

    @property
    def selection(self) -> set[str]:
        """Every third problem. Whatever is chosen from data is chosen on these, and judged on the others."""
        return {problem.key for problem in self.problems[::3]}

    def describe(self) -> list[str]:
        study, format, counts = self.study, self.task.format, self.problem_counts
        chat = ", through the chat template" if self.codec.uses_chat(format) else ""
        left_out = f" ({counts['unsolvable']} unsolvable and {counts['duplicates']} duplicates left out)"
        return [
            *(f"{label}: {source.name}" for label, source in self.sources.items()),
            f"model: {self.parameters:,} parameters, {_dtype_name(self.dtype)} on {self.device}",
            f"format: {format.name}{chat}{'' if study.format else ' (the default for this RL checkpoint)'}",
            f"problems: {counts['studied']}{left_out if counts['unsolvable'] or counts['duplicates'] else ''}",
            f"samples: {study.samples} a problem, temperature {self.sampling.temperature:g}, top-p "
            f"{self.sampling.top_p:g}, up to {self.sampling.max_new_tokens} tokens, seed {study.seed}",
            f"probes: {', '.join(self.probes)}",
            f"verdicts: coverage unit {self.unit}, blend alpha {study.alpha:g}, pass@1 margin {study.margin:g}",
            *(f"note: {note}" for note in self.notes),
        ]

    def manifest(self) -> dict[str, Any]:
        """`study` holds all that decides the results. A run resumes only if it is unchanged."""
        given = self.study.model_dump(mode="json", exclude={"base", "rl", "out", "device", *Sampling.model_fields})
        keys = "\n".join(problem.key for problem in self.problems)
        fingerprints = {label: source.fingerprint for label, source in self.sources.items()}
        return {
            "format_version": FORMAT_VERSION,
            "study": given
            | {
                "format": self.task.format.model_dump(mode="json", exclude={"sampling"}),
                "problems": {"count": len(self.problems), "sha256": hashlib.sha256(keys.encode()).hexdigest()},
                "sampling": self.sampling.model_dump(),
                "probes": list(self.probes),
                "unit": self.unit,
                "dtype": _dtype_name(self.dtype),
                "weights": fingerprints,
            },
            "seed": self.study.seed,
            "checkpoints": [
                {"label": label, "name": source.name, "fingerprint": fingerprints[label]}
                for label, source in self.sources.items()
            ],
            "model": {"parameters": self.parameters, "blocks": self.sources[RL].config.num_hidden_layers},
            "problems": self.problem_counts,
            "device": str(self.device),
            "notes": self.notes,
            "versions": {
                name: _version(name) for name in ("entrance-lens", "torch", "transformers", "numpy", "pandas")
            },
        }


def resolve(study: Study) -> Resolved:
    labels = [BASE, *(f"rl-{place}" for place in range(1, len(study.rl))), RL]
    sources = dict(zip(labels, map(locate, (study.base, *study.rl)), strict=True))
    notes = [note for label in labels[1:] for note in check_pair(sources[BASE], sources[label])]
    parameters = sources[RL].skeleton.num_parameters()
    format = load_format(study.format) if study.format else _default_format(sources[RL], parameters)
    task = Countdown(format, canonical_families=study.canonical_families)
    problems, counts = _problems(task, study)
    codec = Codec.for_sources(list(sources.values()))
    for problem in problems:
        codec.prompt(task.prompt(problem), format)
    overrides = study.model_dump(include=set(Sampling.model_fields), exclude_none=True)
    device = choose_device(study.device)
    return Resolved(
        study,
        sources,
        task,
        codec,
        problems,
        counts,
        format.sampling.model_copy(update=overrides),
        _probes(study.probes, small=parameters < SMALL_PARAMETERS, finite=format.finite),
        study.unit or ("family" if format.finite else "canonical"),
        device,
        choose_dtype(study.dtype, device, sources[RL]),
        list(dict.fromkeys(notes)),
    )


def _default_format(rl: Source, parameters: int) -> Format:
    trained_on = getattr(rl.config, "entrance_lens_format", None)
    return load_format(trained_on or ("direct" if parameters < THINKING_PARAMETERS else "think"))


def _probes(names: tuple[str, ...], small: bool, finite: bool) -> tuple[str, ...]:
    wanted = {"samples", *(PROBES if "all" in names else names)}
    if "default" in names:
        costly = () if small else SMALL_MODELS_ONLY if finite else SMALL_MODELS_ONLY + SAMPLED_IN_FREE_REASONING
        wanted |= set(PROBES) - set(costly)
    wanted |= {NEEDS[name] for name in wanted if name in NEEDS}
    return tuple(name for name in PROBES if name in wanted)


def _problems(task: Countdown, study: Study) -> tuple[list[Puzzle], dict[str, int]]:
    if isinstance(study.problems, int):
        given = generate(task, study.problems, study.seed)
    else:
        given = read_problems(Path(study.problems).expanduser())
    if task.format.problems.ascending:
        given = [Puzzle(tuple(sorted(problem.numbers)), problem.target) for problem in given]
    unique: dict[tuple[int, ...], Puzzle] = {}
    for problem in given:
        unique.setdefault((*sorted(problem.numbers), problem.target), problem)
    if len(unique) > MAX_PROBLEMS:
        raise InputError(f"{study.problems} has {len(unique):,} problems. A study takes at most {MAX_PROBLEMS:,}.")
    solvable = [problem for problem in unique.values() if any(s.family for s in task.solutions(problem))]
    if not solvable:
        raise InputError(
            f"None of the {len(unique)} problems in {study.problems} has a solution that the format "
            f"'{task.format.name}' can write, so there is no coverage to measure. Try one with `entrance-lens solve`."
        )
    counts = {
        "studied": len(solvable),
        "unsolvable": len(unique) - len(solvable),
        "duplicates": len(given) - len(unique),
    }
    return solvable, counts


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
