"""The words for a run's checkpoints, metric and settings, shared by the findings and the figures."""

import re
from collections.abc import Mapping
from typing import Any

from entrance_lens.analysis.coverage import is_a_count
from entrance_lens.analysis.groups import group_name, paper_windows, thirds
from entrance_lens.runs.store import Run, has_a_budget, kind_of
from entrance_lens.tasks.roles import Role

UNIT_NAMES = {"distinct": "distinct solutions", "family": "ways to begin", "canonical": "spellings"}
_STEP = re.compile(r"(^|steps?[-_ ]?|checkpoint[-_]?|ckpt[-_]?|^rl-)[0-9]+(-[0-9]+)?$")


def checkpoint_labels(run: Run) -> list[str]:
    """In training order."""
    return [checkpoint["label"] for checkpoint in run.manifest["checkpoints"]]


def is_one_training(run: Run) -> bool:
    """Whether its checkpoints follow one another. Scored ones may be unrelated, unless they are named by steps."""
    names = [checkpoint["name"] for checkpoint in run.manifest["checkpoints"]]
    return kind_of(run) != "scored" or all(_STEP.search(name) for name in names[1:])


def labels_by_pattern(run: Run) -> bool:
    return bool(run.manifest["study"].get("entrance"))


def entropy_name(run: Run) -> str:
    """The entropy of the samples' own labels."""
    return "sampled entrance entropy" if labels_by_pattern(run) else "first-calculation entropy"


def coverage_name(run: Run, unit: str | None = None) -> str:
    unit = unit or run.manifest["experiment" if kind_of(run) == "experiment" else "study"]["unit"]
    if unit == "pass_at_k":
        return outcome_name(run, unit)
    if unit == "entropy":
        return f"{entropy_name(run)} (nats)"
    count = run.manifest["study"]["samples"]
    if kind_of(run) != "experiment" and is_a_count(run):
        return f"{unit_name(run, unit)} found by {count} samples"
    return f"coverage@{count} of {unit_name(run, unit)}"


def unit_name(run: Run, unit: str) -> str:
    """Only Countdown and its like tell a solution from its spellings."""
    solutions = run.table("solutions") if "solutions" in run.tables else None
    is_a_solution = unit == "canonical" and solutions is not None and solutions[unit].equals(solutions["distinct"])
    return UNIT_NAMES["distinct" if is_a_solution else unit]


def diversity_name(run: Run, measure: str) -> str:
    """In short, for a sentence."""
    if measure == "pass_at_k":
        return outcome_name(run, measure)
    return entropy_name(run) if measure == "entropy" else "coverage"


def outcome_name(run: Run, outcome: str) -> str:
    if outcome == "coverage" or outcome in UNIT_NAMES:
        return coverage_name(run, outcome if outcome in UNIT_NAMES else None)
    if outcome in ("length", "cut_off"):
        return "length in tokens" if outcome == "length" else "the share that is cut off"
    return f"pass@{1 if outcome == 'pass_at_1' else run.manifest['study']['samples']}"


def is_free(run: Run) -> bool:
    return run.manifest["study"].get("format", {}).get("style", "free") == "free"


def as_measured(run: Run, name: str) -> str:
    """A measure of an intervention or a map. In a finite format it is predicted from exact probabilities, and then
    differs a little from the sampled one."""
    return name if is_free(run) else f"predicted {name}"


def trained_coverage_name(run: Run) -> str:
    """In a study of training methods. A thicket's coverage is sampled even where the other arms' is predicted."""
    thickets = any(recipe.get("thicket") for recipe in run.manifest["study"]["arms"].values())
    return "predicted " * (run.manifest["experiment"]["exact"] and not thickets) + coverage_name(run)


def metric_name(run: Run, table: str = "attribution") -> str:
    """What an attribution and the sweeps measured."""
    if table == "accuracy_attribution":
        return "predicted pass@1"
    if table == "trace_attribution":
        name = coverage_name(run, run.manifest["trace_metric"])
        return f"reweighted {name} (retired)" if table in run.retired else name
    return {
        "coverage": f"predicted {coverage_name(run)}",
        "access_only": f"{coverage_name(run)} (access only, retired)",
        "entropy": "entrance entropy (nats)",
        "own": run.manifest.get("metric_name", ""),
    }[run.manifest["metric"]]


def layer_name(layer: str) -> str:
    return f"block {layer}" if layer.isdigit() else words(layer)


def entrance_in_words(run: Run) -> str:
    return "the solution's first choice" if labels_by_pattern(run) else "the first number and operator that are written"


def role_name(run: Run, role: str) -> str:
    """Where a pattern finds the entrance, it need not be made of an operand and an operator."""
    return "entrance" if role == Role.FIRST_OPERAND and labels_by_pattern(run) else words(role)


def words(key: str) -> str:
    return key.replace("_", " ")


def settings_line(run: Run, *, top_p: bool = True, samples: int | None = None) -> str:
    study = run.manifest["study"]
    if "sampling" not in study:
        return f"{run.manifest['problems']['studied']} problems, n = {samples or study['samples']}, sampled elsewhere"
    drawn = (
        sampling_words(study["sampling"]) if top_p else f"temperature {study['sampling']['temperature']:g}, no top-p"
    )
    return f"{run.manifest['problems']['studied']} problems, n = {samples or study['samples']}, {drawn}"


def metric_line(run: Run, table: str = "attribution") -> str:
    """`settings_line`, for a table of teacher-forced scores. Only coverage and pass@1 are taken under top-p."""
    is_sampled = table == "trace_attribution" and table not in run.retired
    has_top_p = run.manifest.get("accuracy_has_top_p" if table == "accuracy_attribution" else "metric_has_top_p", False)
    return settings_line(run, top_p=is_sampled or bool(has_top_p))


def budget_of(run: Run) -> int | None:
    """The length limit, if it was given and can matter."""
    manifest = run.manifest
    if "sampling" not in manifest["study"] or not has_a_budget(manifest):
        return None
    matters = is_free(run) or "max_new_tokens" in manifest.get("given", {})
    return manifest["study"]["sampling"]["max_new_tokens"] if matters else None


def sampling_words(sampling: Mapping[str, Any]) -> str:
    top_k = f", top-k {sampling['top_k']}" if sampling.get("top_k") else ""
    return f"temperature {sampling['temperature']:g}{top_k}, top-p {sampling['top_p']:g}"


def held_out_line(run: Run, table: str) -> str:
    """`settings_line`, for a table of the problems that a probe was not fitted on."""
    return f"{run.table(table)['problem'].nunique()} held out of {settings_line(run)}"


def window_names(run: Run) -> dict[str, str]:
    """The blocks of `early`, `middle`, `late` and `paper`, where the model is known."""
    if "model" not in run.manifest:
        return {"late": "the last third"}
    blocks = run.manifest["model"]["blocks"]
    windows = thirds(blocks) | {"paper": paper_windows(blocks)["paper"]}
    return {name: group_name(tuple(window)) for name, window in windows.items()}
