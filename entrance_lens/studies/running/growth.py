"""Whether a study may go on in a folder: it must be the one that is stored there, or a larger one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from entrance_lens import folders
from entrance_lens.errors import InputError
from entrance_lens.runs import retired, store
from entrance_lens.runs.store import BASE, RL
from entrance_lens.studies.planning.probe_choice import CHANGEABLE
from entrance_lens.studies.resolve import Resolved, resolve
from entrance_lens.studies.running.edits import require_same_verdicts, with_stored_fingerprints, with_stored_task
from entrance_lens.studies.running.manifest import (
    limits_of,
    problems_record,
    prompts_record,
    study_manifest,
    texts_digest,
)
from entrance_lens.studies.study import Study
from entrance_lens.tasks.task import DEFAULT_UNIT

_MAY_CHANGE = (*CHANGEABLE, "problems", "probes", "own_probes", "weights")
"""Stored work is keyed by these, so a change to one leaves it right."""
_FOR_VERDICTS = ("margin", "claims", "control", "steps")


def resolve_for_folder(study: Study, loaded: Mapping[str, Any], tokenizer: Any) -> Resolved:
    """A stored run goes on with the defaults that it began with: its unit, problems, length limit and pooling.

    It also keeps `access`, if `attribution` brought that with it.
    """
    if not (study.folder / store.MANIFEST).exists():
        return resolve(study, loaded, tokenizer, pools=True)
    stored = store.read_manifest(study.folder)
    if "sampling" not in stored["study"]:  # It is no comparison, and `manifest_for` refuses it.
        return resolve(study, loaded, tokenizer, pools=True)
    unit, least = stored["study"]["unit"], stored["study"].get("min_solutions") or 1
    kept = {"min_solutions": study.min_solutions or least}
    if not study.unit and unit not in ("entropy", DEFAULT_UNIT):
        kept["unit"] = unit
    if "access" in stored["study"]["probes"] and "attribution" in study.probes and "access" not in study.probes:
        kept["probes"] = (*study.probes, "access")
    return resolve(study.model_copy(update=kept), loaded, tokenizer, pools=unit != "entropy", stored=stored)


def manifest_for(resolved: Resolved, folder: Path) -> dict[str, Any]:
    """The manifest to go on with. It lists tables if the folder holds this very study, finished."""
    wanted, study = study_manifest(resolved), resolved.study
    where = {"problems_per_unit": resolved.unit_size, "threads": study.choose_threads(), "memory": None}
    given = study.model_dump(include={"threads", "memory"}, exclude_none=True)
    if not (folder / store.MANIFEST).exists():
        return wanted | where | given

    stored = store.read_manifest(folder)
    wanted = with_stored_fingerprints(wanted, stored, folder)
    then, now = with_stored_task(_comparable(stored, wanted["study"]), resolved), wanted["study"]
    folders.require_same(folder, "study", _fixed(then), _fixed(now))
    require_same_verdicts(stored["study"], resolved, folder)
    limit = resolved.sampling.max_new_tokens
    wanted["length"]["limits"] = sorted({*limits_of(stored), limit})
    same_rows = stored.get("prompts", {}).get("rows") in (None, wanted["prompts"]["rows"])
    asked = _without(now, "margin") | {"probes": _without_implied(now["probes"], then["probes"], resolved)}
    same_work = same_rows and not folders.first_difference(_without(then, "margin"), asked)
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


def _without_implied(probes: list[str], stored: list[str], resolved: Resolved) -> list[str]:
    """A run that was finished without the probes that others now bring stays finished, until those are named."""
    implied = {"decisive", "attribution"}
    if "sharpening" not in (*stored, *resolved.given.probes) and not resolved.study.control:
        implied |= {"sharpening", "access"}
    return [name for name in probes if name not in implied or name in (*stored, *resolved.given.probes)]


def _comparable(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Mapping[str, Any]:
    """The stored study, with today's words for what has not changed in substance."""
    study = retired.without_retired_settings(stored["study"])
    format = study.get("format") or {}
    if retired.is_first_edition(stored) and format.get("name") == "math" and not format["stop"]:
        return {**study, "format": {**format, "stop": wanted["format"]["stop"]}}  # Its samples are judged again.
    return study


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
    later = iter(weights for label, weights in now["weights"].items() if label != BASE)
    for label, weights in then["weights"].items():
        if weights != now["weights"][BASE] if label == BASE else weights not in later:
            return f"weights.{label} is {weights!r} there, which is not among these checkpoints in its place"
    probes = {*now["probes"], *(["map"] if "attribution" in now["probes"] else [])}
    if finished and (missing := [name for name in then["probes"] if name not in probes]):
        return f"it also has the probes {', '.join(missing)}"
    return "it saves residuals" if finished and then["save_residuals"] > now["save_residuals"] else None


def _require_same_prompts(folder: Path, stored: dict[str, Any], resolved: Resolved) -> None:
    """A manifest of the first edition has no fingerprint of the prompts, but its table of problems has their text."""
    run, count, then = store.Run(folder, stored), stored["study"]["problems"]["count"], stored.get("prompts", {})
    if not then and "problems" in run.tables and len(texts := run.table("problems")["prompt"]) == count:
        then = {"text": texts_digest(texts)}
    if not then.items() <= prompts_record(resolved, resolved.problems[:count]).items():
        raise InputError(
            f"{folder} was begun with other prompts, or other tokens for them: the chat template, the tokenizer, an "
            "end-of-sequence token, a problem's row or a date in the prompt has changed. It is left as it is. Restore "
            "them, or choose another --out."
        )
