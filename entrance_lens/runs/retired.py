"""Tables that stored runs may hold, from methods that proved misleading. They still open, with a note."""

from collections.abc import Mapping
from typing import Any

JOB_LIST = 2
"""The edition of the list of jobs that a run records. One that records none may hold the tables below."""

_AGAIN = "Run the study again in a new folder"
_ACCESS_ONLY = (
    "This run measured layers by access-only coverage, a retired method that finds an effect of the entrance where "
    f"there is none. Draw no conclusion from its attribution or sweeps. {_AGAIN} for the sampled map."
)
_REWEIGHTED_MAP = (
    "This run's map over whole traces reweights samples, a retired method that credits layers for changing the "
    f"wording. Draw no conclusion from it. {_AGAIN} for the sampled map."
)
_REWEIGHTED_SCREEN = (
    "This run screened its blends by reweighting samples, a retired method that may have passed over the best one. "
    f"Its sampled blends and verdicts stand. {_AGAIN} to screen by sampling."
)
_OF_THE_METRIC = ("attribution", "attribution_gap", "cell_swaps", "sweeps", "heads", "shapley")


def is_first_edition(manifest: Mapping[str, Any]) -> bool:
    return "job_list" not in manifest


def notes(manifest: Mapping[str, Any]) -> dict[str, str]:
    """By table, whether or not the run has it."""
    if not is_first_edition(manifest):
        return {}
    found = dict.fromkeys(_OF_THE_METRIC, _ACCESS_ONLY) if manifest.get("metric") == "access_only" else {}
    found |= dict.fromkeys(("trace_attribution", "trace_attribution_gap"), _REWEIGHTED_MAP)
    return found | {"screen": _REWEIGHTED_SCREEN}


def without_retired_settings(study: Mapping[str, Any]) -> dict[str, Any]:
    """Of a stored study or study file. The map has every block now, which `split` and `trace_attribution` asked for."""
    settings = {key: value for key, value in study.items() if key != "split"}
    probes = settings.get("probes")
    names = probes.split(",") if isinstance(probes, str) else probes if isinstance(probes, list) else []
    kept = [name for name in names if str(name).strip().lower().replace("-", "_") != "trace_attribution"]
    if kept != names:
        settings["probes"] = kept if "attribution" in kept else [*kept, "map"]
    return settings
