"""Coverage and pass@k against k, and the trajectory over training."""

import numpy as np
import pandas as pd

from entrance_lens.analysis.measures import coverage, entrances
from entrance_lens.analysis.naming import UNIT_NAMES, coverage_name, labels_by_pattern, settings_line, unit_name
from entrance_lens.analysis.statistics.intervals import means_by, share
from entrance_lens.figures.panels import Plot, by_checkpoint, checkpoint_names, estimates, figure, panel
from entrance_lens.runs.store import Run


def against_k(run: Run) -> pd.DataFrame:
    curves, listed = coverage.curves(run), coverage.enumerated(run)
    curves = curves[curves["k"].isin(np.geomspace(1, run.manifest["study"]["samples"], 16).round())]
    titles = {"pass": "pass@k"} | {
        unit: name for unit, name in UNIT_NAMES.items() if listed and unit_name(run, unit) == name
    }
    found = "number found" if coverage.is_a_count(run) else "coverage (share found)"
    quantities = {title: "share of problems" if key == "pass" else found for key, title in titles.items()}
    means = {
        title: by_checkpoint(run, means_by(curves, ["checkpoint", "k"], key, share)) for key, title in titles.items()
    }
    parts = (
        panel("curve", own, "k", quantities[name], "k (samples)", panel=name, scale="log")
        for name, own in means.items()
    )
    return figure(*parts, note=settings_line(run))


def trajectory(run: Run) -> pd.DataFrame:
    unit, names = run.manifest["study"]["unit"], checkpoint_names(run)
    sampled = entrances.label_entropy(run).pivot(index="problem", columns="checkpoint", values="corrected")
    series: dict[str, dict[str, pd.DataFrame]] = {
        "entropy (nats)": {"entrance (sampled)" if labels_by_pattern(run) else "first calculation (sampled)": sampled}
    }
    if coverage.verified(run):
        series = {"pass@1 (share of samples)": {"pass@1": coverage.sampled(run, "pass", 1)}} | series
    if coverage.enumerated(run):
        covered = {coverage_name(run, own): coverage.sampled(run, own) for own in (unit, "distinct")}
        series = {"number found" if coverage.is_a_count(run) else "coverage (share found)": covered} | series
    if "access" in run.tables:
        series["entropy (nats)"]["entrance (teacher-forced)"] = entrances.exact_entropy(run)
    parts = (
        panel(
            "curve",
            estimates({names[k]: own[k] for k in names}, share),
            "name",
            quantity,
            "checkpoint",
            series=name,
            scale="names",
        )
        for quantity, lines in series.items()
        for name, own in lines.items()
    )
    return figure(*parts, note=settings_line(run) + entrances.note_on_missing(run))


AGAINST_K = Plot(
    "coverage",
    "Accuracy and coverage against the number of samples",
    "Unbiased estimates from the samples drawn. pass@k is the share of problems that k samples solve.",
    ("verified",),
    against_k,
    (
        (
            "families",
            "One solution has several spellings, and several ways to begin, which the paper calls families. A gap in "
            "those, with none in distinct solutions, is a change of habit and not of what gets solved.",
        ),
    ),
)
TRAJECTORY = Plot(
    "trajectory",
    "Checkpoint by checkpoint",
    "Checkpoints in the order given, evenly spaced. Sampled entropy has the Miller-Madow correction and leaves out "
    "samples with no entrance.",
    ("samples", "texts"),
    trajectory,
    (("access", "The teacher-forced one is over all candidate openings, without top-p."),),
)
