"""What a comparison records of itself in its manifest."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from entrance_lens.fingerprints import code_fingerprint
from entrance_lens.measuring.cases import row_text
from entrance_lens.measuring.metrics import Metric
from entrance_lens.pool import Resources
from entrance_lens.runs.manifest import digest, versions
from entrance_lens.runs.migrations import JOB_LIST
from entrance_lens.runs.store import FORMAT_VERSION
from entrance_lens.tasks.format import Sampling
from entrance_lens.tasks.task import DEFAULT_UNIT, Problem

if TYPE_CHECKING:
    from entrance_lens.studies.resolve import Resolved

ONLY_WHERE = ("out", "memory", *Resources.model_fields)
"""Settings that say where the work is done, and change no result beyond rounding."""
_NOT_DECIDING = (
    *ONLY_WHERE,
    "base",
    "rl",
    "control",
    "device",
    "device_map",
    "exclude",
    "limit",
    "columns",
    "claims",
    "steps",
)
"""The weights and the problems are fingerprinted instead, and a control has a run of its own."""


def study_manifest(resolved: "Resolved") -> dict[str, Any]:
    """`study` holds all that decides the results."""
    given = resolved.study.model_dump(mode="json", exclude={*_NOT_DECIDING, *Sampling.model_fields})
    unused = ["plain_stop"] if resolved.task.format.confidence else ["plain_stop", "confidence"]
    fingerprints = {label: source.fingerprint for label, source in resolved.sources.items()}
    return {
        "format_version": FORMAT_VERSION,
        "job_list": JOB_LIST,
        "study": given
        | {
            **resolved.choice.describe(resolved.task),
            "format": resolved.task.format.model_dump(mode="json", exclude={"sampling", "size", "critique", *unused}),
            "problems": problems_record(resolved.problems),
            "min_solutions": None if given["min_solutions"] == 1 else given["min_solutions"],
            "min_solutions_of": DEFAULT_UNIT if resolved.counted_solutions == DEFAULT_UNIT else None,
            "sampling": resolved.sampling.model_dump(),
            "probes": list(resolved.probes),
            "own_probes": resolved.own_probes or None,
            "attribute": _metric_record(resolved.own_metric) if resolved.own_metric else given["attribute"],
            "unit": resolved.unit,
            "pooled": (resolved.has_coverage and not resolved.enumerable) or None,
            "dtype": resolved.dtype_name,
            "weights": fingerprints,
            "samples_from": {label: given.fingerprint for label, given in resolved.given_samples.items()} or None,
        },
        "given": resolved.given.model_dump(
            mode="json", exclude_unset=True, exclude_none=True, exclude={"out", "format_version"}
        ),
        "prompts": prompts_record(resolved, resolved.problems),
        "seed": resolved.study.seed,
        "length": {"limits": [resolved.sampling.max_new_tokens], "is_budget": resolved.length.is_budget},
        "checkpoints": [
            {"label": label, "name": source.name, "fingerprint": fingerprints[label]}
            for label, source in resolved.sources.items()
        ],
        "steps": resolved.steps,
        "model": {"parameters": resolved.parameters, "blocks": resolved.last.config.num_hidden_layers},
        "problems": resolved.problem_counts,
        "device": str(resolved.device),
        "notes": list(
            dict.fromkeys([*resolved.notes, *(note for source in resolved.sources.values() for note in source.notes)])
        ),
        "versions": versions(),
    }


def problems_record(problems: Sequence[Problem]) -> dict[str, Any]:
    return {"count": len(problems), "sha256": texts_digest(map(repr, problems))}


def prompts_record(resolved: "Resolved", problems: Sequence[Problem]) -> dict[str, str]:
    prompts = [resolved.codec.prompt(resolved.task, problem) for problem in problems]
    return {
        "text": texts_digest(text for text, _ in prompts),
        "tokens": texts_digest(repr(ids) for _, ids in prompts),
        "rows": texts_digest(map(row_text, problems)),
        "ends": repr(sorted(resolved.codec.end_ids)),
    }


def _metric_record(metric: Metric) -> str:
    parts = [code_fingerprint(metric.tree), code_fingerprint(metric.value), *["top-p"] * metric.with_top_p]
    return f"{metric.name} ({digest(parts)})"


def texts_digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode(errors="replace")).hexdigest()
