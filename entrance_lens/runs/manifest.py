"""The keys of manifest.json, and what each piece of a run's work depends on."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal, TypedDict

BASE, RL = "base", "rl"
"""The `checkpoint` labels of the reference and of the last RL checkpoint."""
CHECKSUMS, RECORD = "checksums.json", "work.json"
"""The files of a part, beside its tables."""


class StudyRecord(TypedDict, total=False):
    """All that decides the results: a study file's keys, with these made definite."""

    task: str
    task_code: str | None
    entrance: str | None
    format: dict[str, Any]
    sampling: dict[str, Any]
    problems: Any
    """A comparison's count and fingerprint of them. A study of training has its file's value."""
    min_solutions: int | None
    min_solutions_of: str | None
    """`distinct`, or None where canonical solutions are counted."""
    samples: int
    traces: int
    probes: list[str]
    own_probes: dict[str, str] | None
    """The fingerprint of the code of each of the user's."""
    weights: dict[str, str]
    """Each checkpoint's fingerprint, by label."""
    unit: str
    """`family`, `canonical` or `distinct`, or `entropy` where coverage is not defined."""
    samples_from: dict[str, str] | None
    """By label, the checksums of the samples that were drawn elsewhere."""
    pooled: bool | None
    """Whether coverage is a share of the solutions that the samples found."""
    attribute: str
    groups: str | None
    alpha: float
    margin: float
    save_residuals: bool
    seed: int
    dtype: str
    arms: dict[str, Any]
    seeds: list[int]
    votes: Any


class CheckpointRecord(TypedDict, total=False):
    label: str
    name: str
    fingerprint: str
    settings: str
    """The fingerprint of its config, vocabulary and ends, where `fingerprint` is of the weights alone."""


class Manifest(TypedDict, total=False):
    format_version: int
    study: StudyRecord
    given: dict[str, Any]
    """What the user asked for, from which the report's command is written."""
    checkpoints: list[CheckpointRecord]
    """In training order."""
    problems: dict[str, int]
    """How many were `studied`, and how many were left out for each reason."""
    versions: dict[str, str]
    tables: list[str]
    """Written last. It marks the run as finished."""

    job_list: int
    """Absent where a comparison may hold tables of retired methods."""
    prompts: dict[str, str]
    length: dict[str, Any]
    """The `limits` that the run has had, and whether the last `is_budget`. Without it, the limit is a budget."""
    model: dict[str, int]
    steps: list[int] | None
    """Each checkpoint's training step, if all are known."""
    seed: int
    device: str
    notes: list[str]
    problems_per_unit: int
    threads: int
    memory: float | None
    parts_without_slopes: list[str]
    identical: bool
    metric: Literal["coverage", "entropy", "own", "access_only"]
    metric_name: str
    metric_has_top_p: bool
    accuracy_has_top_p: bool
    """Whether the exact maps, of the metric and of pass@1, are under a top-p or top-k."""
    heads_of: str
    """The outcome whose slopes the table `heads` holds. Without it, that table is of patches."""
    trace_metric: str
    skipped: dict[str, str]
    control: str
    """The name of the sharpening control, once its own run is finished."""

    scored: dict[str, Any]
    """Only where the completions were sampled elsewhere."""
    experiment: dict[str, Any]
    """Only in a study of training methods."""


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Work:
    job: str
    depends: Mapping[str, Any]
    """All that decides its rows, apart from the settings that a run can never change."""

    @cached_property
    def key(self) -> str:
        return f"{self.job}-{digest(self.depends)}"

    def with_samples(self, count: int | None) -> "Work":
        return Work(self.job, {**self.depends, "samples": count})


def pair_labels(manifest: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(label for label in (BASE, RL) if label in manifest["study"]["weights"])


def work_of(manifest: Mapping[str, Any], job: str, label: str | None, *, reads_trees: bool, **depends: object) -> Work:
    """A job on one checkpoint, or with no label on the pair. It goes by their weights, whatever they are called."""
    study = manifest["study"]
    pair = pair_labels(manifest)
    depends["weights"] = [study["weights"][subject] for subject in ([label] if label else pair)]
    if (limit := study["sampling"]["max_new_tokens"]) != limits_of(manifest)[0]:
        depends["limit"] = limit
    if reads_trees and study["format"]["style"] == "free":
        sampled = {writer: study["weights"][writer] for writer in ([label] if label and label not in pair else pair)}
        depends |= {"trees_from": sampled, "label": label, "samples": study["samples"]}
    return Work(job, depends)


def limits_of(manifest: Mapping[str, Any]) -> list[int]:
    """Every length limit that the run has had, the first one first. Work under a later one has that in its key."""
    return manifest["length"]["limits"] if "length" in manifest else [manifest["study"]["sampling"]["max_new_tokens"]]


def with_limit(manifest: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    study = {**manifest["study"], "sampling": {**manifest["study"]["sampling"], "max_new_tokens": tokens}}
    length = {**manifest["length"], "limits": sorted({*limits_of(manifest), tokens})}
    return {**manifest, "study": study, "length": length}


def versions() -> dict[str, str | None]:
    return {name: _version(name) for name in ("entrance-lens", "torch", "transformers", "numpy", "pandas")}


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
