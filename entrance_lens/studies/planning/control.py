"""The study of a sharpening control: the same as RL's, with the probes that maps and verdicts need."""

from collections.abc import Mapping
from typing import Any

from entrance_lens import folders
from entrance_lens.analysis.maps import groups, layer_map
from entrance_lens.runs.control import FOLDER
from entrance_lens.runs.store import BASE, MANIFEST, RL, Run
from entrance_lens.studies.resolve import Resolved
from entrance_lens.studies.running.growth import manifest_for, resolve_for_folder
from entrance_lens.studies.study import Study

SHARED_PROBES = ("access", "likelihood", "attribution", "map", "sharpening", "blends")


def control_study(resolved: Resolved, run: Run | None = None) -> Study:
    """Whatever RL's `run` has mapped is mapped for the control too, even if the control shows no gap."""
    given = resolved.given
    changes: dict[str, object] = {
        "rl": (given.control,),
        "out": given.out and str(given.folder / FOLDER),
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
    if run and layer_map.is_sampled(run):
        changes["groups"] = given.groups or groups.EACH_BLOCK
    return given.model_copy(update=changes)


def check_control(resolved: Resolved, loaded: Mapping[str, Any], tokenizer: Any) -> None:
    """Raise now whatever would stop the control's study, which runs after RL's. Some faults show only on loading."""
    study = control_study(resolved)
    folders.check_folder(study.folder, MANIFEST)
    control = resolve_for_folder(study, loaded, tokenizer)
    manifest_for(control, study.folder)
    control.load(RL)
