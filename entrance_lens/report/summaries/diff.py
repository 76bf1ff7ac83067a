"""The difference between two runs, paired by problem.

Its intervals cover the problems. They say nothing of another training seed, which is what `seeds` is for.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from entrance_lens.analysis.claims.claims import CLAIMS, verdicts
from entrance_lens.analysis.maps import attribution, layer_map, outcomes
from entrance_lens.analysis.maps.groups import group_name
from entrance_lens.analysis.measures import coverage
from entrance_lens.analysis.naming import checkpoint_labels, layer_name, metric_name, outcome_name, words
from entrance_lens.analysis.statistics.intervals import MIN_PROBLEMS, mean
from entrance_lens.errors import InputError
from entrance_lens.report.summaries.comparison import measures_by_problem
from entrance_lens.runs.store import BASE, FORMAT_VERSION, RL, Run, kind_of

ByProblem = Mapping[str, pd.Series]

_MUST_AGREE = {"samples": "pass@n and coverage@n are other quantities", "unit": "coverage counts other things"}
_NOT_SETTINGS = ("weights", "problems", "probes", "own_probes", "task_code")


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


def _measures(run: Run) -> ByProblem:
    of = {label: measures_by_problem(run, label) for label in (BASE, RL) if label in checkpoint_labels(run)}
    found = {f"{words(name)}, {label}": of[label][name] for name in of[BASE] for label in of}
    return found | {f"{words(name)}, base minus RL": of[BASE][name] - own for name, own in of.get(RL, {}).items()}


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
    for table in {attribution.MAP, "accuracy_attribution"} & set(run.tables) - run.retired.keys():
        parts = attribution.by_problem(run, "layer", table)
        found[table] = {f"{metric_name(run, table)}, {layer_name(layer)}": parts[layer] for layer in parts}
    for outcome in outcomes.of_solving(run) if layer_map.is_sampled(run) else ():
        by_group = layer_map.of_outcome(run, outcome).by_group.items()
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
