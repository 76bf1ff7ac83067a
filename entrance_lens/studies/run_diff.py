"""Two runs, paired by problem: each measure, contrast and layer in both, and its difference.

An interval here covers the problems, and says nothing of another training run.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from entrance_lens.analysis import coverage
from entrance_lens.analysis.groups import group_name
from entrance_lens.analysis.naming import checkpoint_labels, layer_name, metric_name, outcome_name, words
from entrance_lens.drawing.panels import figure, panel
from entrance_lens.errors import InputError
from entrance_lens.probes.built_in import BUILT_IN, CLAIMS, verdicts
from entrance_lens.probes.layer_map import cells, map_checks
from entrance_lens.report.page import save_figure, write_page
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import FORMAT_VERSION, Run, kind_of
from entrance_lens.stats.intervals import MIN_PROBLEMS, mean

ByProblem = Mapping[str, pd.Series]
_MUST_AGREE = {"samples": "pass@n and coverage@n are other quantities", "unit": "coverage counts other things"}
_NOT_SETTINGS = ("weights", "problems", "probes", "own_probes", "task_code")
TITLES = {"measures": "Measures", "contrasts": "The claims' contrasts", "layers": "Each layer's part of the gap"}


def summarise_diff(first: Run, second: Run) -> dict[str, Any]:
    """Every entry has the mean in each run and `difference`, the second minus the first, on the problems of both."""
    shared = _shared_problems(first, second)
    groups = {"measures": _measures, "contrasts": _contrasts, "layers": _layers}
    counts = [run.table("samples")["problem"].nunique() for run in (first, second)]
    return {
        "format_version": FORMAT_VERSION,
        "runs": [run.folder.resolve().name for run in (first, second)],
        "problems": {
            "shared": len(shared),
            "first_only": counts[0] - len(shared),
            "second_only": counts[1] - len(shared),
        },
        "notes": list(_notes(first, second, len(shared), counts)),
        **{name: _paired(values(first), values(second)) for name, values in groups.items()},
    }


def _shared_problems(first: Run, second: Run) -> set[str]:
    for run in (first, second):
        if kind_of(run) == "experiment":
            raise InputError(f"{run.folder} holds a study of training, whose report compares its arms already.")
    for key, why in _MUST_AGREE.items():
        if (ours := first.manifest["study"].get(key)) != (theirs := second.manifest["study"].get(key)):
            raise InputError(f"The runs have {key} {ours!r} and {theirs!r}, so {why}. Run both with the same.")
    if coverage.is_a_count(first) != coverage.is_a_count(second):
        raise InputError(
            "One run's coverage is a number of solutions and the other's a share. Give both the same task."
        )
    if not (shared := set(first.table("samples")["problem"]) & set(second.table("samples")["problem"])):
        raise InputError("The runs share no problem, so nothing can be paired. Give both the same problems and seed.")
    return shared


def _notes(first: Run, second: Run, shared: int, counts: list[int]) -> Iterator[str]:
    if shared < max(counts):
        yield f"The runs have {counts[0]} and {counts[1]} problems. Only the {shared} that both have are compared."
    if shared < MIN_PROBLEMS:
        yield f"With fewer than {MIN_PROBLEMS} problems, draw no conclusion from an interval."
    ours, theirs = (pd.json_normalize(dict(run.manifest["study"])).iloc[0].dropna() for run in (first, second))
    for key in dict.fromkeys([*ours.index, *theirs.index]):
        if key.partition(".")[0] not in _NOT_SETTINGS and ours.get(key) != theirs.get(key):
            yield f"{key} is {ours.get(key)} in the first run, and {theirs.get(key)} in the second."


def _measures_of(run: Run, label: str) -> ByProblem:
    probes = [probe for probe in BUILT_IN.values() if probe.has_results_in(run)]
    return {name: values for probe in probes if probe.measures for name, values in probe.measures(run, label).items()}


def _measures(run: Run) -> ByProblem:
    of = {label: _measures_of(run, label) for label in (BASE, RL) if label in checkpoint_labels(run)}
    found = {f"{words(name)}, {label}": of[label][name] for name in of[BASE] for label in of}
    return found | {f"{words(name)}, base minus RL": of[BASE][name] - of_rl for name, of_rl in of.get(RL, {}).items()}


def _contrasts(run: Run) -> ByProblem:
    """Each run chooses its own blend or prompt, which a contrast's label names in brackets."""
    judged = [name for name, found in verdicts(run).items() if found.contrasts] if RL in checkpoint_labels(run) else []
    return {
        f"{name}: {label.partition(' (')[0]}": values
        for name in judged
        for label, values in CLAIMS[name].contrasts(run).items()
    }


def _layers(run: Run) -> ByProblem:
    """Each layer's part of the gap. A label names the metric, so that maps of two metrics are never paired."""
    found = {}
    for table in {cells.MAP, "accuracy_attribution"} & set(run.tables) - run.retired.keys():
        parts = map_checks.by_problem(run, "layer", table)
        found[table] = {f"{metric_name(run, table)}, {layer_name(layer)}": parts[layer] for layer in parts}
    for outcome in coverage.solving_outcomes(run) if cells.is_sampled(run) else ():
        by_group = cells.of_outcome(run, outcome).by_group.items()
        found[outcome] = {f"{outcome_name(run, outcome)}, {group_name(group)}": values for group, values in by_group}
    return {label: values for name in sorted(found) for label, values in found[name].items()}


def _paired(first: ByProblem, second: ByProblem) -> dict[str, Any]:
    entries = {}
    for label in (label for label in first if label in second):
        both = pd.DataFrame({"first": first[label], "second": second[label]}).astype(float).dropna()
        if len(both):
            means = {run: vars(mean(both[run])) for run in both}
            entries[label] = means | {"difference": vars(mean(both["second"] - both["first"]))}
    return entries


def write_diff_report(summary: dict[str, Any], folder: Path) -> None:
    quantity = "{1} minus {0}".format(*summary["runs"]) if len(set(summary["runs"])) > 1 else "second minus first"
    drawn = {}
    for group in (group for group in TITLES if summary[group]):
        rows = pd.DataFrame([{"name": label} | entry["difference"] for label, entry in summary[group].items()])
        if group == "measures" and len(of_rl := rows[rows["name"].str.endswith(", rl")]):
            rows = of_rl
        drawn[group] = save_figure(figure(panel("row", rows, "name", quantity)), folder / "figures" / group)
    write_page(folder / "report.html", "diff.html", summary=summary, drawn=drawn, titles=TITLES)
