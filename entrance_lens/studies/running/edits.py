"""Whether a stored run's checkpoints and task are what they were. Work from before an edit must not be mixed in."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from entrance_lens.errors import InputError
from entrance_lens.runs import store
from entrance_lens.studies.resolve import Resolved
from entrance_lens.user_code import file_of

SPOT_CHECK = 100
"""How many stored samples are judged again where the task's code and files are as they were."""
MOST_DOUBTED, RETRIES = 10, 5
"""A grader may be a model, or have a time limit. So a few of the verdicts that differ are asked for again."""
_VERDICT = ["correct", "entrance", "canonical"]


def with_stored_fingerprints(wanted: dict[str, Any], stored: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The `wanted` manifest, with each checkpoint under the fingerprint that its stored work is keyed by.

    That is `WEIGHTS-SETTINGS`, or in the first releases `WEIGHTS` alone. Such a run records the settings beside it.
    """
    if "weights" not in stored["study"]:  # It is no comparison, and is refused for that.
        return wanted
    known = {}
    for entry in stored["checkpoints"]:
        weights, _, settings = entry["fingerprint"].partition("-")
        known[weights, settings or entry.get("settings")] = entry["fingerprint"]
    checkpoints = []
    for entry in wanted["checkpoints"]:
        weights, _, settings = entry["fingerprint"].partition("-")
        if (weights, None) in known:
            known[weights, settings] = known.pop((weights, None))
        if known.get((weights, settings)) == weights:
            entry = entry | {"fingerprint": weights, "settings": settings}
        checkpoints.append(entry)
    by_label = {entry["label"]: entry["fingerprint"] for entry in checkpoints}
    lost = {weights for (weights, _), fingerprint in known.items() if fingerprint not in by_label.values()}
    for entry in checkpoints:
        if entry["fingerprint"].partition("-")[0] in lost and entry["fingerprint"] not in known.values():
            raise InputError(
                f"{folder} was begun with the weights of '{entry['name']}', under another config.json, vocabulary or "
                "end-of-sequence token. It is left as it is. Restore them, or choose another --out."
            )
    return wanted | {"checkpoints": checkpoints, "study": wanted["study"] | {"weights": by_label}}


def with_stored_task(study: Mapping[str, Any], resolved: Resolved) -> Mapping[str, Any]:
    """The stored `study`, with today's record of the user's task if it may be the same one.

    It may be if its files are unchanged, or all that it reads is. So may a task that was mended after it failed, if the
    run holds only samples. `require_same_verdicts` then tests that.
    """
    name = resolved.choice.name.rpartition(":")[2]
    record = _task_record(resolved)
    folder = resolved.study.folder
    if not resolved.choice.is_the_users:
        return study
    if any(study.get(key) == value for key, value in record.items()):
        return {**study, **record}
    if not str(study.get("task")).startswith(f"{name} ("):
        return study
    if _fits_a_first_release(study, resolved) or _holds_only_samples(folder):
        return {**study, **record}
    raise InputError(
        f"{folder} holds another study: the task '{name}', or something that it reads, has changed since. It is left "
        "as it is. Undo the change, or choose another --out."
    )


def _task_record(resolved: Resolved) -> dict[str, Any]:
    today = resolved.choice.describe(resolved.task)
    return {key: today[key] for key in ("task", "task_code")}


def _holds_only_samples(folder: Path) -> bool:
    """And is unfinished."""
    tables = {path.stem for path in folder.glob("parts/[!.]*/*.parquet")}
    return not (folder / "tables").exists() and tables <= {"problems", "samples", "entropy"}


def _fits_a_first_release(study: Mapping[str, Any], resolved: Resolved) -> bool:
    """Those recorded a shorter `task_code`, which cannot be computed any more, and the checksum of the one file."""
    given = resolved.choice.given
    if len(study.get("task_code") or "") > 12:
        return False
    return not isinstance(given, str) or hashlib.sha256(file_of(given).read_bytes()).hexdigest()[:12] in study["task"]


def require_same_verdicts(study: Mapping[str, Any], resolved: Resolved, folder: Path) -> None:
    """A fingerprint cannot see all that the user's task depends on, such as a library's version or a database."""
    if not resolved.choice.is_the_users:
        return
    problems = {problem.key: problem for problem in resolved.problems}
    samples = _stored_samples(folder)
    samples = samples[samples["problem"].isin(problems.keys())]
    if _task_record(resolved).items() <= study.items():
        samples = samples.sample(min(SPOT_CHECK, len(samples)), random_state=0)

    def differs(sample: Mapping[str, Any]) -> bool:
        judgement = resolved.task.judge(problems[sample["problem"]], sample["completion"])
        keys = ["entrance"] if sample["truncated"] else _VERDICT  # One that was cut off may be wrong for that alone.
        return any(getattr(judgement, key) != (None if pd.isna(sample[key]) else sample[key]) for key in keys)

    doubted = list(islice(filter(differs, samples.to_dict("records")), MOST_DOUBTED))
    if doubted and all(differs(sample) for sample in doubted * RETRIES):
        raise InputError(
            f"{folder} holds another study: its task judged the completion {doubted[0]['completion'][:60]!r} "
            "otherwise than this one does. It is left as it is. Restore the task, the problems' rows and whatever "
            "else the task reads, or choose another --out."
        )


def _stored_samples(folder: Path) -> pd.DataFrame:
    """Each once."""
    columns = ["problem", "completion", "truncated", *_VERDICT]
    tables = [pd.DataFrame(columns=columns)]
    for path in sorted([*folder.glob("tables/samples.parquet"), *folder.glob("parts/[!.]*/samples.parquet")]):
        with suppress(InputError):  # A damaged part is done again.
            tables.append(store.read_table(path)[columns])
    return store.joined(tables).drop_duplicates()
