"""Find which layers and token positions lost solution coverage between two checkpoints.

The map alone:      attribute, Map
A whole study:      compare, run_study, forecast, score_files, open_run, diff_runs, Run
Side by side:       compare_runs, compare_prompts, divergence
Your own additions: Probe, Batch, Step, Plot, Claim, Metric; a task is a plain class
An experiment:      load_checkpoint, load_task, load_problems, load_format, resample, resample_from, and `hooks`
Its error bars:     pass_at_k, coverage_at_k, mean_interval, paired_difference, Estimate
Also:               EntranceCallback, InputError, Countdown, Puzzle, solve

    import entrance_lens as el
    run = el.compare("organism:base", "organism:rl", out="runs/first", problems=24, probes="attribution")

The public names are those in `__all__` here and in `entrance_lens.hooks`. They are imported on first use, so
that importing the package does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from entrance_lens.analysis.claim import Claim
    from entrance_lens.drawing.panels import Plot
    from entrance_lens.errors import InputError
    from entrance_lens.measuring.batch import Batch, Step
    from entrance_lens.measuring.metrics import Metric
    from entrance_lens.measuring.rewinding import resample
    from entrance_lens.models.checkpoint import load_checkpoint
    from entrance_lens.probes.layer_map.map import Map
    from entrance_lens.probes.probe import Probe
    from entrance_lens.probes.tokens.token_divergence import divergence
    from entrance_lens.probes.tokens.token_measure import resample_from
    from entrance_lens.runs.store import Run, open_run
    from entrance_lens.stats import coverage_at_k, mean_interval, paired_difference, pass_at_k
    from entrance_lens.stats.intervals import Estimate
    from entrance_lens.studies.api import (
        attribute,
        compare,
        diff_runs,
        forecast,
        run_study,
    )
    from entrance_lens.studies.callback import EntranceCallback
    from entrance_lens.studies.problems import load_problems, load_task
    from entrance_lens.studies.scoring import score_files
    from entrance_lens.studies.side_by_side import compare_prompts, compare_runs
    from entrance_lens.tasks.countdown.puzzles import Countdown, Puzzle
    from entrance_lens.tasks.countdown.solver import solve
    from entrance_lens.tasks.format import load_format

__all__ = [
    "Batch",
    "Claim",
    "Countdown",
    "EntranceCallback",
    "Estimate",
    "InputError",
    "Map",
    "Metric",
    "Plot",
    "Probe",
    "Puzzle",
    "Run",
    "Step",
    "attribute",
    "compare",
    "compare_prompts",
    "compare_runs",
    "coverage_at_k",
    "diff_runs",
    "divergence",
    "forecast",
    "load_checkpoint",
    "load_format",
    "load_problems",
    "load_task",
    "mean_interval",
    "open_run",
    "paired_difference",
    "pass_at_k",
    "resample",
    "resample_from",
    "run_study",
    "score_files",
    "solve",
]

_HOMES = {
    "Batch": "measuring.batch",
    "Claim": "analysis.claim",
    "Countdown": "tasks.countdown.puzzles",
    "EntranceCallback": "studies.callback",
    "Estimate": "stats.intervals",
    "InputError": "errors",
    "Map": "probes.layer_map.map",
    "Metric": "measuring.metrics",
    "Plot": "drawing.panels",
    "Probe": "probes.probe",
    "Puzzle": "tasks.countdown.puzzles",
    "Run": "runs.store",
    "Step": "measuring.batch",
    "attribute": "studies.api",
    "compare": "studies.api",
    "compare_prompts": "studies.side_by_side",
    "compare_runs": "studies.side_by_side",
    "coverage_at_k": "stats",
    "diff_runs": "studies.api",
    "divergence": "probes.tokens.token_divergence",
    "forecast": "studies.api",
    "load_checkpoint": "models.checkpoint",
    "load_format": "tasks.format",
    "load_problems": "studies.problems",
    "load_task": "studies.problems",
    "mean_interval": "stats",
    "open_run": "runs.store",
    "paired_difference": "stats",
    "pass_at_k": "stats",
    "resample": "measuring.rewinding",
    "resample_from": "probes.tokens.token_measure",
    "run_study": "studies.api",
    "score_files": "studies.scoring",
    "solve": "tasks.countdown.solver",
}


def __getattr__(name: str) -> Any:
    if name == "hooks":
        return import_module(f"{__name__}.hooks")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, "hooks", *(name for name in globals() if name.startswith("__"))})
