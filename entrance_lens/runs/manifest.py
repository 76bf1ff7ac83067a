"""The keys of manifest.json. A comparison, a scored run and a study of training each have those that apply to it."""

from typing import Any, Literal, TypedDict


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
