"""From settings to everything that a run needs, with every check that takes no weights."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from entrance_lens.analysis.claim import Claim
from entrance_lens.analysis.groups import THIRDS, layer_groups
from entrance_lens.analysis.naming import sampling_words, words
from entrance_lens.errors import InputError
from entrance_lens.fingerprints import code_fingerprint
from entrance_lens.measuring.cases import Case
from entrance_lens.measuring.metrics import Metric
from entrance_lens.models.checkpoint import (
    Checkpoint,
    Model,
    choose_devices,
    choose_dtype,
    dtype_name,
    find,
    load,
    refuse_thickets,
)
from entrance_lens.models.codec import Codec, check_context, room_after
from entrance_lens.models.layouts import expand
from entrance_lens.models.pair import SMALL_PARAMETERS, check_pair, default_format, default_task, training_steps
from entrance_lens.models.source import Source
from entrance_lens.pool import require_ray
from entrance_lens.probes.built_in import BUILT_IN, choose_probes, is_own
from entrance_lens.probes.probe import Probe
from entrance_lens.report.telling import check_names
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import has_a_budget, labels_for
from entrance_lens.studies.elsewhere import GivenSamples, read_samples
from entrance_lens.studies.problems import choose_problems, counted_solutions, with_min_solutions
from entrance_lens.studies.study import Study, choose_unit
from entrance_lens.tasks.catalogue import TaskChoice
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.format import MAX_NEW_TOKENS, Format, Sampling, load_format
from entrance_lens.tasks.task import Enumerable, Problem, Task
from entrance_lens.user_code import own_value

PROBLEMS_PER_UNIT = {"small": 16, "large": 2}
SAMPLES_PER_UNIT, MOST_PROBLEMS_PER_UNIT = 256, 32
"""With fewer rows at once, a CPU spends its time reading a large model's weights."""
SAMPLES_PER_GPU_UNIT = 4096
"""The batch drains at the end of each unit, so a unit should be many times what runs at once, where there is time."""
GPU_UNIT_SECONDS = 240
"""Of sampling. A unit of the map also goes back through its samples, and so takes up to ten minutes."""
GPU_TOKENS_A_SECOND, GPU_PARAMETERS = 12_000, 5e9
"""About what an H100 samples up to this size of model. Beyond it, the rate falls in proportion."""
USUAL_TRACE = 2000
"""Tokens, where no budget says how long the samples will be."""
FEW = 0.02
"""So small a share of a checkpoint's samples may stay cut off."""
LEAST_YIELD = 0.1
"""More tokens have stopped bringing answers once doubling them ends a smaller share of the cut-off samples."""
PATIENCE = 8192
"""Tokens. Until most samples have ended, a model may only be slow to answer, and gets at least so many."""


@dataclass(frozen=True)
class Length:
    is_budget: bool
    room: int | None
    """The most tokens that the model's context holds after every prompt, if its config says."""

    @property
    def most(self) -> int:
        return min(self.room or MAX_NEW_TOKENS, MAX_NEW_TOKENS)

    def in_words(self, limit: int) -> str:
        if self.is_budget:
            return f"a budget of {limit:,} tokens"
        return f"{limit:,} tokens at first, and up to {self.most:,} for those that are cut off"

    def next_limit(self, limit: int, samples: Mapping[str, pd.DataFrame]) -> int | None:
        """From each checkpoint's samples under this limit. None if it is to stay."""
        if self.is_budget or limit >= self.most or not any(_needs_more(table, limit) for table in samples.values()):
            return None
        return min(2 * limit, self.most)


def _needs_more(samples: pd.DataFrame, limit: int) -> bool:
    cut_off = (samples["reason"] == Reason.TRUNCATED).fillna(False)
    if cut_off.mean() <= FEW:
        return False
    ended_lately = (~samples["truncated"] & (samples["tokens"] > limit // 2)).sum()
    still_pays = ended_lately >= LEAST_YIELD * (ended_lately + cut_off.sum())
    return bool(still_pays or (cut_off.mean() > 0.5 and limit < PATIENCE))


def choose_limit(
    study: Study, format: Format, room: int | None, stored: Mapping[str, Any] | None
) -> tuple[int, Length]:
    """The limit to start from. A stored run goes on from its own, and keeps a budget until it is given another."""
    budget = study.max_new_tokens or (format.sampling.max_new_tokens if format.sets_a_budget else None)
    if budget:
        return budget, Length(True, room)
    if stored:
        return stored["study"]["sampling"]["max_new_tokens"], Length(has_a_budget(stored), room)
    length = Length(False, room)
    return min(format.sampling.max_new_tokens, length.most), length


@dataclass(frozen=True)
class Resolved:
    given: Study
    study: Study
    """With the defaults that depend on the checkpoints and the format."""
    sources: dict[str, Source]
    """By label, in training order."""
    choice: TaskChoice
    task: Task
    codec: Codec
    problems: list[Problem]
    problem_counts: dict[str, int]
    counted_solutions: str
    """What `min_solutions` counts."""
    sampling: Sampling
    """With the length limit that the study has reached."""
    length: Length
    probes: dict[str, Probe]
    own_metric: Metric | None
    claims: list[Claim]
    unit: str
    devices: list[torch.device]
    dtype: torch.dtype
    notes: list[str]
    steps: list[int] | None
    """Each checkpoint's training step, if all are known."""
    given_samples: dict[str, GivenSamples]
    """By label, those that were drawn elsewhere."""

    def with_limit(self, tokens: int) -> "Resolved":
        return replace(self, sampling=self.sampling.model_copy(update={"max_new_tokens": tokens}))

    @property
    def last(self) -> Source:
        """The RL checkpoint, or the base if it is probed alone."""
        return [*self.sources.values()][-1]

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    @property
    def dtype_name(self) -> str:
        return dtype_name(self.dtype)

    def load(self, label: str) -> Checkpoint:
        return load(self.sources[label], self.devices, self.dtype)

    @property
    def unit_size(self) -> int:
        size = "small" if self.parameters < SMALL_PARAMETERS else "large"
        if self.device.type != "cpu":
            return self._gpu_unit_size()
        if size == "large" and not self.is_exact:
            return max(PROBLEMS_PER_UNIT[size], min(SAMPLES_PER_UNIT // self.study.samples, MOST_PROBLEMS_PER_UNIT))
        return PROBLEMS_PER_UNIT[size]

    def _gpu_unit_size(self) -> int:
        """Small enough that an interruption loses minutes, and that every worker has a unit of each job."""
        rate = GPU_TOKENS_A_SECOND * min(1, GPU_PARAMETERS / self.parameters)
        tokens = max(self.sampling.max_new_tokens, 0 if self.length.is_budget or self.is_exact else USUAL_TRACE)
        samples = min(SAMPLES_PER_GPU_UNIT, GPU_UNIT_SECONDS * rate / tokens)
        share_of_a_worker = math.ceil(len(self.problems) / (self.study.workers or 1))
        return max(1, min(int(samples // self.study.samples), share_of_a_worker))

    @property
    def parameters(self) -> int:
        return self.last.skeleton.num_parameters()

    @property
    def is_exact(self) -> bool:
        """Whether outcomes are exact sums. Otherwise they are sampled."""
        return self.task.format.finite

    @property
    def enumerable(self) -> bool:
        return isinstance(self.task, Enumerable)

    @property
    def users_probes(self) -> list[Probe]:
        return [probe for name, probe in self.probes.items() if name not in BUILT_IN]

    @cached_property
    def own_probes(self) -> dict[str, str]:
        """The fingerprint of the code with which each of the user's measures, by its name."""
        return {
            probe.name: "".join(map(code_fingerprint, filter(None, (probe.measure, probe.fit, probe.steps))))
            for probe in self.users_probes
        }

    @property
    def has_coverage(self) -> bool:
        return self.unit != "entropy"

    def cases(self) -> list[Case]:
        return [Case(self.task, problem, self.codec, room=self.length.room) for problem in self.problems]

    def describe(self) -> list[str]:
        study = self.study
        format = self.task.format
        counts = self.problem_counts
        chat = ", through the chat template" if self.codec.uses_chat(format) else ""
        left_out = ", ".join(f"{count} {words(kind)}" for kind, count in counts.items() if count and kind != "studied")
        least = (
            f", each with {study.min_solutions} or more {self.counted_solutions} solutions"
            if (study.min_solutions or 1) > 1
            else ""
        )
        unit = f"unit {self.unit}" if self.has_coverage else "no coverage"
        return [
            *(f"{label}: {source.name}" for label, source in self.sources.items()),
            *([f"control: {study.control}"] if study.control else []),
            f"model: {self.parameters:,} parameters, {self.dtype_name} on {', '.join(map(str, self.devices))}",
            f"format: {format.name}{chat}{'' if study.format else ' (the default for this RL checkpoint)'}",
            f"problems: {counts['studied']}{least}{left_out and f' (left out: {left_out})'}",
            f"samples: {study.samples} a problem, {sampling_words(self.sampling.model_dump())}, "
            f"{self.length.in_words(self.sampling.max_new_tokens)}, seed {study.seed}"
            + (f"; the {format.counted_answer} answer counts" if format.marks_answers else ""),
            f"probes: {', '.join(self.probes)}",
            f"verdicts: {unit}, blend alpha {study.alpha:g}, pass@1 margin {study.margin:g}",
            *(f"note: {note}" for note in self.notes),
        ]


def find_sources(study: Study, loaded: Mapping[str, Model] = {}, tokenizer: Any = None) -> dict[str, Source]:
    """By label. `loaded` has the models behind those of the study's names that are not to be looked for."""
    base_name, names = expand(study.base, study.rl)
    base = find(loaded.get(base_name, base_name), tokenizer)
    sources = [base, *(find(loaded.get(name, name), tokenizer, base) for name in names)]
    return dict(zip(labels_for(len(sources)), sources, strict=True))


def pair_notes(sources: Mapping[str, Source]) -> list[str]:
    base, *others = sources.values()
    notes = [note for other in others for note in check_pair(base, other)]
    return list(dict.fromkeys([*(note for source in sources.values() for note in source.notes), *notes]))


def resolve(
    study: Study,
    loaded: Mapping[str, Model] = {},
    tokenizer: Any = None,
    *,
    pools: bool = False,
    stored: Mapping[str, Any] | None = None,
) -> Resolved:
    """`pools` is for a comparison, in which the solutions that either checkpoint finds can define coverage.

    `stored` is the manifest of the run that the study goes on with.
    """
    TaskChoice(study.task, study.entrance)  # A misspelt task is refused before any download.
    require_ray(given := study)
    if study.uses_ray and (study.device_map or not all(isinstance(m, str | os.PathLike) for m in loaded.values())):
        raise InputError(
            "Each worker loads saved checkpoints onto one device. With a loaded model or a device map, drop them."
        )
    if study.uses_ray and study.device.startswith("cuda:"):
        raise InputError("Each worker sees one card of its own. Use --device cuda, and CUDA_VISIBLE_DEVICES to choose.")
    if study.uses_ray and study.has_python_values:
        raise InputError("Each worker loads your code from its file. Give it as FILE.py:NAME, or drop the workers.")
    sources = find_sources(study, loaded, tokenizer)
    last = [*sources.values()][-1]
    study = study.model_copy(
        update={"task": default_task(last) if study.task is None and not study.entrance else study.task}
    )
    choice = TaskChoice(study.task, study.entrance, study.canonical_families)
    notes = pair_notes(sources)
    if study.control:
        _check_control(study.control, sources)
    small = last.skeleton.num_parameters() < SMALL_PARAMETERS
    format = load_format(study.format) if study.format else default_format(choice, last)
    sizes = format.size.model_dump(include={"problems", "samples"} - study.model_fields_set, exclude_none=True)
    codec = Codec.for_sources(list(sources.values()))
    format = format if codec.uses_chat(format) else format.without_template()
    task = choice.make(format := format.counting(study.answer))
    study = with_min_solutions(task, study.model_copy(update=sizes))
    if (unit := choose_unit(task, study.unit, pools=pools)) == "entropy" and study.attribute == "coverage":
        raise InputError("This task lists no solutions, so it has no coverage to attribute. Drop --attribute.")
    _check_thickets(study, sources)
    steps = training_steps(study.steps, list(sources.values()))
    _check_labels(study.samples_from or {}, sources)
    counted = (stored["study"].get("min_solutions_of") or "canonical") if stored else counted_solutions(study)
    problems, counts = choose_problems(task, study, counted)
    prompts = {problem.key: codec.prompt(task, problem)[1] for problem in problems}
    for source in sources.values():
        check_context(source.name, source.config, prompts)
    limit, length = choose_limit(study, format, room_after(last.config, prompts), stored)
    given_samples: dict[str, GivenSamples] = {}
    if study.samples_from:
        cases = [Case(task, problem, codec, room=length.room) for problem in problems]
        given_samples, limit = read_samples(study, cases, limit, is_budget=length.is_budget)
        length = replace(length, is_budget=True)
    if with_prompts := sum(problem.prompt is not None for problem in problems):
        notes.append(
            f"{with_prompts} of {len(problems)} problems have a `prompt` of their own, which is used as it is."
        )
    overrides = study.model_dump(include=set(Sampling.model_fields), exclude_none=True) | {"max_new_tokens": limit}
    devices = choose_devices(study.device, study.device_map, list(sources.values()))
    thickets = [bool(source.members) for source in sources.values()]
    asked = [*study.probes, *["sharpening"] * bool(study.control), *["saved_residuals"] * study.save_residuals]
    probes = choose_probes(asked, task, thickets, small=small)
    layer_groups(study.groups or THIRDS, last.config.num_hidden_layers)  # Blocks that the model lacks are refused.
    resolved = Resolved(
        given,
        study,
        sources,
        choice,
        task,
        codec,
        problems,
        counts,
        counted,
        format.sampling.model_copy(update=overrides),
        length,
        probes,
        own_value(study.attribute, Metric).checked() if is_own(study.attribute) else None,
        [own_value(claim, Claim) for claim in study.claims],
        unit,
        devices,
        choose_dtype(study.dtype, devices[0], list(sources.values())),
        notes,
        steps,
        given_samples,
    )
    check_names(resolved.users_probes, resolved.claims)
    if resolved.own_metric and not {"attribution", "sweeps", "heads", "shapley"} & set(probes):
        raise InputError("No probe here attributes your metric. Add the probe 'attribution'.")
    notes += (f"The samples of '{label}' {given.note}" for label, given in resolved.given_samples.items())
    return resolved


def _check_labels(files: Mapping[str, str], sources: Mapping[str, Source]) -> None:
    if unknown := [label for label in files if label not in sources]:
        raise InputError(f"--samples-from names '{unknown[0]}'. This study's checkpoints are: {', '.join(sources)}.")
    if len({Path(file).expanduser().resolve() for file in files.values()}) < len(files):
        raise InputError("--samples-from gives one file for two checkpoints. Each needs its own.")
    if thickets := [label for label in files if sources[label].members]:
        raise InputError(f"'{thickets[0]}' is a thicket, whose members take turns. Leave it out of --samples-from.")


def _check_control(name: str, sources: Mapping[str, Source]) -> None:
    if RL not in sources:
        raise InputError("A control is set beside an RL checkpoint, and none is given. Add one, or drop --control.")
    control = find(name, base=sources[BASE])
    refuse_thickets(control)
    check_pair(sources[BASE], control)
    if same := [label for label in (BASE, RL) if sources[label].fingerprint == control.fingerprint]:
        raise InputError(f"The control has the weights of '{sources[same[0]].name}'. Make one with `train sharpen`.")


def _check_thickets(study: Study, sources: Mapping[str, Source]) -> None:
    for source in sources.values():
        if source.members and study.samples % source.members:
            raise InputError(
                f"The {source.members} members of '{source.name}' get equal shares. Make --samples a multiple."
            )
    if study.save_residuals:
        refuse_thickets(*sources.values())
