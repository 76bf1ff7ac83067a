"""Runs side by side: two that are paired by problem, several from one base, or one study over several training seeds.

A run's own interval, or that of a difference, covers its problems and says nothing of another training run. The t
interval across seeds does, and with three seeds it is wide.
"""

import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from entrance_lens import folders
from entrance_lens.analysis import arms, coverage
from entrance_lens.analysis.groups import group_name
from entrance_lens.analysis.naming import checkpoint_labels, layer_name, metric_name, outcome_name, words
from entrance_lens.drawing.panels import figure, panel
from entrance_lens.errors import InputError
from entrance_lens.probes.built_in import BUILT_IN, CHANGEABLE, CLAIMS, verdicts
from entrance_lens.probes.layer_map import cells, map_checks
from entrance_lens.progress import say
from entrance_lens.report import telling
from entrance_lens.report.page import save_figure, write_page
from entrance_lens.runs import work
from entrance_lens.runs.manifest import BASE, RL, digest, limits_of
from entrance_lens.runs.store import FORMAT_VERSION, Run, has_a_budget, joined, kind_of
from entrance_lens.stats.intervals import MIN_PROBLEMS, across_seeds, mean, share, within

ByProblem = Mapping[str, pd.Series]
_MUST_AGREE = {"samples": "pass@n and coverage@n are other quantities", "unit": "coverage counts other things"}
_NOT_SETTINGS = ("weights", "problems", "probes", "own_probes", "task_code")
TITLES = {"measures": "Measures", "contrasts": "The claims' contrasts", "layers": "Each layer's part of the gap"}
BASE_OWN = "base_own"
"""The base under a prompt of its own."""
FEW_CUT_OFF = 0.02
_IN_A_WORKS_KEY = (*CHANGEABLE, "problems", "probes", "own_probes", "weights")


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


class BaseWork:
    """What was measured on the base alone, kept outside any one run so that the next need not measure it again.

    A part is keyed by the weights and by the settings that a run may change. All other settings, which one run's folder
    holds fixed, here choose the shelf. So a run is only ever given the parts that it would have made itself.
    """

    def __init__(self, root: Path, manifest: Mapping[str, Any], reading: object) -> None:
        """`reading` is whatever else decides a sample's text and verdict, as JSON values."""
        study = manifest["study"]
        fixed = {key: value for key, value in study.items() if key not in _IN_A_WORKS_KEY}
        fixed["sampling"] = study["sampling"] | {"max_new_tokens": limits_of(manifest)[0]}
        fixed["samples_from"] = (study["samples_from"] or {}).get(BASE)
        self.shelf = root / digest([fixed, reading])
        self.weights = study["weights"][BASE]

    def lend(self, folder: Path) -> None:
        """Put it among a run's parts."""
        work.remove_damaged(self.shelf)
        _copy_parts(work.listed_parts(self.shelf), folder)

    def keep(self, folder: Path) -> None:
        """Before the run is finished, since that drops the samples under lower limits, which the next starts from."""
        _copy_parts(filter(self._is_of_the_base_alone, work.listed_parts(folder)), self.shelf)

    def _is_of_the_base_alone(self, part: Path) -> bool:
        record = work.record_of(part)
        depends = record["work"]["depends"] if record else {}
        return depends.get("weights") == [self.weights] and "trees_from" not in depends


def _copy_parts(parts: Iterable[Path], folder: Path) -> None:
    for part in parts:
        if not work.has_part(folder, part.name):
            with folders.atomic(folder / "parts" / part.name) as copy:
                shutil.copytree(part, copy)


def table_of_runs(runs: Mapping[str, Run]) -> pd.DataFrame:
    """The base and each run's last checkpoint, by the run's name. A base that the runs read alike stands once."""
    bases = {name: _outcomes(run, BASE) for name, run in runs.items()}
    first, *others = bases.values()
    is_one_base = all(other.equals(first) for other in others)
    base_of = {name: BASE if is_one_base else f"{BASE} of {name}" for name in runs}
    if not is_one_base:
        say("note: The runs differ in their prompts, dtype or length limit, so each has a row for its own base.")
    subjects = {base_of[name]: bases[name] for name in runs} | {name: _outcomes(run, RL) for name, run in runs.items()}
    return _table(subjects, [*((base_of[name], name) for name in runs), *combinations(runs, 2)])


def table_of_prompts(pair: Run, base_alone: Run) -> pd.DataFrame:
    """On the problems that both formats can solve. Coverage is of the solutions that both can write."""
    own_samples = base_alone.table("samples").assign(checkpoint=BASE_OWN)
    pair_samples = pair.table("samples")
    shared = set(own_samples["problem"]) & set(pair_samples["problem"])
    studied = pair_samples["problem"].nunique()
    if len(shared) < studied:
        say(f"note: Only the {len(shared)} of {studied} problems that both formats can solve are compared.")
    samples = joined([own_samples, pair_samples])
    tables = {"samples": samples[samples["problem"].isin(shared)].reset_index(drop=True)}
    if coverage.enumerated(pair):
        tables["solutions"] = _solutions_of_both(pair, base_alone)
    together = pair.with_tables(tables)
    subjects = {label: _outcomes(together, label) for label in (BASE_OWN, BASE, RL)}
    return _table(subjects, [(BASE_OWN, RL), (BASE, RL), (BASE_OWN, BASE)])


def _solutions_of_both(first: Run, second: Run) -> pd.DataFrame:
    """Those that both list. Where only samples make them known, those that either found."""
    solutions = first.table("solutions")
    if not coverage.has_texts(first):
        return joined([solutions, second.table("solutions")]).drop_duplicates(["problem", "family", "canonical"])
    keys = ["problem", first.manifest["study"]["unit"]]
    return solutions.merge(second.table("solutions")[keys].drop_duplicates(), on=keys)


def _outcomes(run: Run, label: str) -> pd.DataFrame:
    """[problem, outcome], from one checkpoint's samples. A count of solutions has another name than a share."""
    measures = coverage.solving_outcomes(run) | ({} if coverage.enumerated(run) else {"entropy": "entropy"})
    outcomes = {name: coverage.sampled_outcome(run, measure)[label] for name, measure in measures.items()}
    samples = run.table("samples")
    for name in (coverage.LENGTH, coverage.CUT_OFF):
        outcomes[name] = coverage.by_problem(samples, coverage.sample_values(run, name, samples))[label]
    renamed = {coverage.COVERAGE: "solutions_found"} if coverage.is_a_count(run) else {}
    return pd.DataFrame(outcomes).rename(columns=renamed).rename_axis("problem")


def _table(subjects: Mapping[str, pd.DataFrame], pairs: Sequence[tuple[str, str]]) -> pd.DataFrame:
    """By outcome: each subject's mean over problems, and then the first of each pair minus the second."""
    differences = {f"{first} minus {second}": subjects[first] - subjects[second] for first, second in pairs}
    rows = [
        {"outcome": outcome, "of": name} | vars(estimator(values[outcome]))
        for outcome in dict.fromkeys(outcome for values in subjects.values() for outcome in values)
        for estimator, group in ((share, subjects), (mean, differences))
        for name, values in group.items()
        if outcome in values
    ]
    for name, values in subjects.items():
        cut_off = values[coverage.CUT_OFF].mean()
        if cut_off > FEW_CUT_OFF:
            say(
                f"note: {cut_off:.0%} of the samples of '{name}' are cut off, and a longer limit could change its rows."
            )
    if min(map(len, subjects.values())) < MIN_PROBLEMS:
        say(f"note: With fewer than {MIN_PROBLEMS} problems, draw no conclusion from an interval.")
    return pd.DataFrame(rows).set_index(["outcome", "of"])


def summarise_seeds(runs: Sequence[Run]) -> dict[str, Any]:
    """Every entry has each run's estimate in order, or null where a run has none, and `across_seeds`."""
    _check(runs)
    summaries = [telling.summary_of(run, telling.all_told(run)) for run in runs]
    claims = {}
    for name in CLAIMS:
        by_run = [summary["claims"][name] for summary in summaries]
        # Each seed chooses its own blend or prompt, which a contrast's label names in brackets.
        contrasts = [
            {label.partition(" (")[0]: value for label, value in claim["contrasts"].items()} for claim in by_run
        ]
        claims[name] = {"verdicts": [claim["verdict"] for claim in by_run], "contrasts": _across(contrasts)}
    measures = [
        {
            f"{name}, {entry['label']}": entry["measures"][name]
            for name in summary["checkpoints"][0]["measures"]
            for entry in (summary["checkpoints"][0], summary["checkpoints"][-1])
        }
        for summary in summaries
    ]
    layers = list(map(_blocks_of, runs, summaries))
    kinds = {(cells.is_sampled(run), run.manifest.get("metric")) for run in runs}
    layers = layers if all(layers) and len(kinds) == 1 else []
    return {
        "format_version": FORMAT_VERSION,
        "runs": [run.folder.resolve().name for run in runs],
        "claims": claims,
        "measures": _across(measures, is_signed=False),
        "attribution": _across(layers),
    }


def _across(estimates: Sequence[dict[str, Any]], *, is_signed: bool = True) -> dict[str, Any]:
    table = pd.DataFrame([{label: value["estimate"] for label, value in of_run.items()} for of_run in estimates])
    return {
        label: {
            "runs": [of_run.get(label) for of_run in estimates],
            "across_seeds": vars(within(across_seeds(table[label]), *_range(label, table[label], is_signed))),
        }
        for label in table
    }


def _range(label: str, estimates: pd.Series, is_signed: bool) -> tuple[float, float]:
    """Of a share, or a difference of two. Entropies and counts have no upper bound."""
    is_a_share = estimates.abs().max() <= 1 and not any(word in label for word in ("nats", "entropy", "tokens"))
    most = 1 if is_a_share else math.inf
    return -most if is_signed else 0, most


def _blocks_of(run: Run, summary: dict[str, Any]) -> dict[str, Any]:
    """Each block's part of the gap: in the sampled map of diversity if there is one, and otherwise in `attribution`."""
    if cells.is_sampled(run) and (found := summary["map"][arms.diversity_outcome(run)])["blocks"]:
        blocks = found["blocks"]
        others = {"total": found["intervals"]["total"]}
    elif found := summary["attribution"]:
        blocks = found["intervals"]["blocks"]
        others = {"outside the blocks": found["intervals"]["other"], "total": found["intervals"]["total"]}
    else:
        return {}
    return {f"block {block}": value for block, value in enumerate(blocks)} | others


def _with_its_budget(run: Run) -> dict[str, Any]:
    """Its study. A length limit that the run found for itself is no setting."""
    study = {**run.manifest["study"], "probes": sorted(run.manifest["study"]["probes"])}
    if has_a_budget(run.manifest):
        return study
    return study | {"sampling": run.manifest["study"]["sampling"] | {"max_new_tokens": None}}


def _check(runs: Sequence[Run]) -> None:
    if other := [run.folder for run in runs if kind_of(run) != "comparison"]:
        raise InputError(f"{other[0]} holds scored completions or a study of training. Give runs of `compare`.")
    if len({run.manifest["study"]["weights"].get(RL) for run in runs} - {None}) < max(len(runs), 2):
        raise InputError("Give two or more runs, each with an RL checkpoint from another training seed.")
    may_differ = dict.fromkeys(("weights", "seed", "problems", "task_code", "samples_from"))
    first, *others = (_with_its_budget(run) | may_differ for run in runs)
    for run, settings in zip(runs[1:], others, strict=True):
        if difference := folders.first_difference(settings, first):
            raise InputError(f"{run.folder} is not the same study as {runs[0].folder}: {difference}.")


def write_seeds_report(summary: dict[str, Any], folder: Path) -> None:
    contrasts = {
        f"{name}: {label}": entry
        for name, claim in summary["claims"].items()
        for label, entry in claim["contrasts"].items()
    }
    groups = {
        "contrasts": (contrasts, "contrast (above zero favours the claim)"),
        "layers": (summary["attribution"], "the layer's part, base minus RL"),
    }
    drawn = {
        name: save_figure(_forest(entries, summary["runs"], quantity), folder / "figures" / name)
        for name, (entries, quantity) in groups.items()
        if entries
    }
    write_page(folder / "report.html", "seeds.html", summary=summary, drawn=drawn)


def _forest(entries: dict[str, Any], runs: list[str], quantity: str) -> pd.DataFrame:
    names = [*(f"{place}. {run}" for place, run in enumerate(runs, 1)), "across seeds (t interval)"]
    rows = [
        {"name": name, "series": series, "look": "rl" if series == names[-1] else "between"} | values
        for name, entry in entries.items()
        for series, values in zip(names, [*entry["runs"], entry["across_seeds"]], strict=True)
        if values
    ]
    return figure(panel("row", pd.DataFrame(rows), "name", quantity))
