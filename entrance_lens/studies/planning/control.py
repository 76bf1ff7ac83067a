"""The study of a sharpening control: the same as RL's, with the probes that maps and verdicts need."""

from entrance_lens.analysis.maps import groups, layer_map
from entrance_lens.runs.control import FOLDER
from entrance_lens.runs.store import BASE, Run
from entrance_lens.studies.resolve import Resolved
from entrance_lens.studies.study import Study

SHARED_PROBES = ("access", "likelihood", "attribution", "map", "sharpening", "blends")


def control_study(resolved: Resolved, run: Run | None = None) -> Study:
    """Whatever RL's finished `run` has mapped is mapped for the control too, even if the control shows no gap."""
    given = resolved.given
    changes: dict[str, object] = {"rl": (given.control,), "control": None, "claims": ()}
    changes |= {"save_residuals": False, "task": resolved.study.task, "samples": resolved.study.samples}
    changes |= {"probes": tuple(name for name in SHARED_PROBES if name in resolved.probes)}
    changes["samples_from"] = {label: file for label, file in (given.samples_from or {}).items() if label == BASE}
    if run:
        changes["out"] = str(run.folder / FOLDER)
        changes["max_new_tokens"] = run.manifest["study"]["sampling"]["max_new_tokens"]
        if layer_map.is_sampled(run):
            changes["groups"] = given.groups or groups.EACH_BLOCK
        elif given.attribute == "auto" and run.manifest.get("metric") == "coverage":
            changes["attribute"] = "coverage"
    return given.model_copy(update=changes)
