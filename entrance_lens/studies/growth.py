"""Whether a study may go on in a folder: it must be the one that is stored there, or a larger one."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from entrance_lens import folders
from entrance_lens.analysis import groups
from entrance_lens.errors import InputError
from entrance_lens.probes.built_in import CHANGEABLE
from entrance_lens.probes.layer_map import cells
from entrance_lens.runs import store
from entrance_lens.runs.manifest import BASE, RL, limits_of
from entrance_lens.runs.migrations import (
    comparable_study,
    probes_to_go_on_with,
    task_fits_a_first_release,
    without_implied_probes,
)
from entrance_lens.runs.store import CONTROL_FOLDER, MANIFEST, Run
from entrance_lens.studies.record import problems_record, prompts_record, study_manifest, texts_digest
from entrance_lens.studies.resolve import Resolved, resolve
from entrance_lens.studies.study import Study
from entrance_lens.tasks.task import DEFAULT_UNIT

_MAY_CHANGE = (*CHANGEABLE, "problems", "probes", "own_probes", "weights")
"""Stored work is keyed by these, so a change to one leaves it right."""
_FOR_VERDICTS = ("margin", "claims", "control", "steps")
SPOT_CHECK = 100
"""How many stored samples are judged again where the task's code and files are as they were."""
MOST_DOUBTED, RETRIES = 10, 5
"""A grader may be a model, or have a time limit. So a few of the verdicts that differ are asked for again."""
_VERDICT = ["correct", "entrance", "canonical"]
SHARED_PROBES = ("access", "likelihood", "attribution", "map", "sharpening", "blends")


def resolve_for_folder(study: Study, loaded: Mapping[str, Any], tokenizer: Any) -> Resolved:
    """A stored run goes on with the defaults that it began with: its unit, problems, length limit and pooling."""
    if not (study.folder / store.MANIFEST).exists():
        return resolve(study, loaded, tokenizer, pools=True)
    stored = store.read_manifest(study.folder)
    if "sampling" not in stored["study"]:  # It is no comparison, and `manifest_for` refuses it.
        return resolve(study, loaded, tokenizer, pools=True)
    unit = stored["study"]["unit"]
    least = stored["study"].get("min_solutions") or 1
    kept = {
        "min_solutions": study.min_solutions or least,
        "probes": probes_to_go_on_with(stored["study"], study.probes),
    }
    if not study.unit and unit not in ("entropy", DEFAULT_UNIT):
        kept["unit"] = unit
    return resolve(study.model_copy(update=kept), loaded, tokenizer, pools=unit != "entropy", stored=stored)


def manifest_for(resolved: Resolved, folder: Path) -> dict[str, Any]:
    """The manifest to go on with. It lists tables if the folder holds this very study, finished."""
    wanted = study_manifest(resolved)
    study = resolved.study
    where = {"problems_per_unit": resolved.unit_size, "threads": study.choose_threads(), "memory": None}
    given = study.model_dump(include={"threads", "memory"}, exclude_none=True)
    if not (folder / store.MANIFEST).exists():
        return wanted | where | given

    stored = store.read_manifest(folder)
    wanted = with_stored_fingerprints(wanted, stored, folder)
    then = with_stored_task(comparable_study(stored, wanted["study"]), resolved)
    now = wanted["study"]
    folders.require_same(folder, "study", _fixed(then), _fixed(now))
    require_same_verdicts(stored["study"], resolved, folder)
    limit = resolved.sampling.max_new_tokens
    wanted["length"]["limits"] = sorted({*limits_of(stored), limit})
    same_rows = stored.get("prompts", {}).get("rows") in (None, wanted["prompts"]["rows"])
    probes = without_implied_probes(
        now["probes"], then["probes"], resolved.given.probes, has_control=bool(study.control)
    )
    same_settings = not folders.first_difference(_without(then, "margin", "probes"), _without(now, "margin", "probes"))
    same_work = same_rows and same_settings and set(probes) == set(then["probes"])
    if "tables" in stored and same_work:
        return _with_verdict_settings(stored, wanted)
    if lost := _what_is_lost(then, now, resolved, finished="tables" in stored):
        raise InputError(
            f"{folder} holds another study ({lost}), and is left as it is. A run can grow, but not shrink. "
            "Ask for all that it has, or choose another --out."
        )
    _require_same_prompts(folder, stored, resolved)

    kept = {key: stored.get(key, value) for key, value in where.items()}  # And so the rounding.
    if stored.get("identical") and then["weights"].get(RL) == now["weights"].get(RL):
        kept["identical"] = True
    return wanted | kept | given


def _fixed(study: Mapping[str, Any]) -> dict[str, Any]:
    """All that a stored run cannot change."""
    return _without(study, *_MAY_CHANGE) | {"sampling": _without(study.get("sampling") or {}, "max_new_tokens")}


def _without(study: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in study.items() if key not in keys}


def _with_verdict_settings(stored: dict[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """The margin, the user's claims, a control and the steps decide the report, and none of this run's tables."""
    given = _without(stored.get("given", {}), *_FOR_VERDICTS)
    given |= {key: wanted["given"][key] for key in _FOR_VERDICTS if key in wanted["given"]}
    study = {**stored["study"], "margin": wanted["study"]["margin"]}
    steps = {"steps": wanted["steps"]} if "steps" in stored else {}
    length = {"length": wanted["length"]} if "length" in stored else {}
    return (
        _without(stored, "control")
        | length
        | steps
        | {"study": study}
        | ({"given": given} if "given" in stored else {})
    )


def _what_is_lost(then: Mapping[str, Any], now: Mapping[str, Any], resolved: Resolved, *, finished: bool) -> str | None:
    """An unfinished run may drop a probe, such as one that fails."""
    if then["samples"] > now["samples"]:
        return f"samples is {then['samples']} there and {now['samples']} here"
    if (limit := then["sampling"]["max_new_tokens"]) > resolved.sampling.max_new_tokens:
        return f"its samples have up to {limit} tokens, and these {resolved.sampling.max_new_tokens}"
    if (count := then["problems"]["count"]) > len(resolved.problems):
        return f"it has {count} problems, and this one {len(resolved.problems)}"
    if problems_record(resolved.problems[:count]) != then["problems"]:
        return f"its {count} problems are not the first {count} of this one: new problems must come after them"
    still_to_come = iter(weights for label, weights in now["weights"].items() if label != BASE)
    for label, weights in then["weights"].items():
        # Looking in the iterator uses it up, so the stored checkpoints must come in their order.
        is_kept = weights == now["weights"][BASE] if label == BASE else weights in still_to_come
        if not is_kept:
            return f"weights.{label} is {weights!r} there, which is not among these checkpoints in its place"
    probes = {*now["probes"], *(["map"] if "attribution" in now["probes"] else [])}
    if finished and (missing := [name for name in then["probes"] if name not in (*probes, "saved_residuals")]):
        return f"it also has the probes {', '.join(missing)}"
    return "it saves residuals" if finished and then["save_residuals"] > now["save_residuals"] else None


def _require_same_prompts(folder: Path, stored: dict[str, Any], resolved: Resolved) -> None:
    """A manifest of the first edition has no fingerprint of the prompts, but its table of problems has their text."""
    run = store.Run(folder, stored)
    count = stored["study"]["problems"]["count"]
    then = stored.get("prompts", {})
    if not then and "problems" in run.tables and len(texts := run.table("problems")["prompt"]) == count:
        then = {"text": texts_digest(texts)}
    if not then.items() <= prompts_record(resolved, resolved.problems[:count]).items():
        raise InputError(
            f"{folder} was begun with other prompts, or other tokens for them: the chat template, the tokenizer, an "
            "end-of-sequence token, a problem's row or a date in the prompt has changed. It is left as it is. Restore "
            "them, or choose another --out."
        )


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
    if task_fits_a_first_release(study, resolved.choice.given) or _holds_only_samples(folder):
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


def control_study(resolved: Resolved, run: Run | None = None) -> Study:
    """Whatever RL's `run` has mapped is mapped for the control too, even if the control shows no gap."""
    given = resolved.given
    changes: dict[str, object] = {
        "rl": (given.control,),
        "out": given.out and str(given.folder / CONTROL_FOLDER),
        "control": None,
        "steps": None,
        "claims": (),
        "save_residuals": False,
        "task": resolved.study.task if isinstance(resolved.study.task, str | None) else resolved.choice.definition,
        "samples": resolved.study.samples,
        "probes": tuple(name for name in SHARED_PROBES if name in resolved.probes),
        "samples_from": {label: file for label, file in (given.samples_from or {}).items() if label == BASE},
    }
    if resolved.own_metric and "attribution" not in resolved.probes:
        changes["attribute"] = "auto"
    if run:
        changes["max_new_tokens"] = run.manifest["study"]["sampling"]["max_new_tokens"]
    if run and cells.is_sampled(run):
        changes["groups"] = given.groups or groups.EACH_BLOCK
    return given.model_copy(update=changes)


def check_control(resolved: Resolved, loaded: Mapping[str, Any], tokenizer: Any) -> None:
    """Raise now whatever would stop the control's study, which runs after RL's. Some faults show only on loading."""
    study = control_study(resolved)
    folders.check_folder(study.folder, MANIFEST)
    control = resolve_for_folder(study, loaded, tokenizer)
    manifest_for(control, study.folder)
    control.load(RL)
