"""Going on in a folder that was begun with the first edition of the list of jobs."""

import shutil
from pathlib import Path
from typing import Any

from entrance_lens.analysis import retired, store
from entrance_lens.progress import say
from entrance_lens.studies.study import Study

_REDONE = ("attribution", "sweeps", "heads", "shapley", "trace_attribution", "arms", "screen")
"""In free reasoning, the first job that writes one of these tables has changed, and so have all after it."""


def with_stored_defaults(study: Study) -> Study:
    """A stored run that took problems with any number of solutions goes on so, whatever its format now prefers."""
    if study.min_solutions or not (study.folder / store.MANIFEST).exists():
        return study
    stored = store.read_manifest(study.folder)["study"]
    return study if stored.get("min_solutions") else study.model_copy(update={"min_solutions": 1})


def upgraded(folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest to go on with. An unfinished run loses the parts that other jobs now make; a finished one stays."""
    if "tables" in manifest or not retired.is_first_edition(manifest):
        return manifest
    if manifest["study"]["format"]["style"] == "free":
        parts = sorted(folder.glob("parts/[!.]*"))
        changed = [part for part in parts if any((part / f"{name}.parquet").exists() for name in _REDONE)]
        if changed:
            say("This run was begun with retired methods. Its samples are kept; its maps and blends are made again.")
            shutil.rmtree(folder / "tables", ignore_errors=True)
            for part in reversed(parts[parts.index(changed[0]) :]):  # Last first, so an interruption leaves no gap.
                shutil.rmtree(part.rename(part.with_name(f".retired-{part.name}")))
        manifest = {key: value for key, value in manifest.items() if key not in ("metric", "trace_metric")}
    return manifest | {"job_list": retired.JOB_LIST}
