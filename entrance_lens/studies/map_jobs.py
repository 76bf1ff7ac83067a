"""The jobs that attribute a gap to layers, and the reasons for which a study goes without them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import pandas as pd

from entrance_lens.analysis import attribution, coverage, groups, layer_map, sampled_map
from entrance_lens.analysis.intervals import MIN_PROBLEMS, mean
from entrance_lens.analysis.store import BASE, RL, Run
from entrance_lens.hooks import Role
from entrance_lens.probes import metrics
from entrance_lens.probes.attribution import Cell, attribute, swap_cells
from entrance_lens.probes.cases import Case, Tables
from entrance_lens.probes.sampled_map import MapCell, SampledMap
from entrance_lens.probes.shapley import shapley
from entrance_lens.probes.sweeps import interventions, sweep, sweep_heads
from entrance_lens.progress import say
from entrance_lens.studies.runner import Job, Runner

_WHO = {BASE: "the base", RL: "the RL checkpoint"}


def scored_layer_jobs(runner: Runner) -> Iterator[Job]:
    """The probes that teacher-force. They measure coverage in a finite format that lost some, or entrance entropy."""
    resolved, run = runner.resolved, runner.results()
    if not {"attribution", "sweeps", "heads", "shapley"} & set(resolved.probes):
        return
    asked, finite = resolved.study.attribute, resolved.task.format.finite
    if not finite and asked == "auto" and (silent := _without_entrance(run)):
        _skip(runner, "entropy", f"No sample of {silent} has an entrance, so entrance entropy is not attributed.")
        return
    of_coverage = finite and (asked == "coverage" or (asked == "auto" and coverage.loss(run).status == "shown"))
    runner.note(metric="coverage" if of_coverage else "entropy")
    metric = metrics.coverage(resolved.unit, resolved.study.samples) if of_coverage else metrics.ENTRANCE_ENTROPY
    yield from (replace(job, cases=runner.probed()) for job in _jobs_of_metric(runner, metric))


def _jobs_of_metric(runner: Runner, metric: metrics.Metric) -> Iterator[Job]:
    sampling = runner.resolved.sampling
    if "attribution" in runner.resolved.probes:
        yield Job("attribution", lambda cases: attribute(*runner.pair, cases, metric, sampling))
        top = attribution.top_cells(runner.results())
        if cells := [Cell(layer, Role(role)) for layer, role in zip(top["layer"], top["role"], strict=True)]:
            yield Job(
                "exact swaps of the top cells", lambda cases: swap_cells(*runner.pair, cases, cells, metric, sampling)
            )
    if "sweeps" in runner.resolved.probes:
        kinds = interventions(runner.resolved.study.alpha)
        yield Job("sweeps", lambda cases: sweep(*runner.pair, cases, metric, sampling, kinds))
    if "heads" in runner.resolved.probes:
        yield Job("heads", lambda cases: sweep_heads(*runner.pair, cases, metric, sampling))
    if "shapley" in runner.resolved.probes:
        yield Job("Shapley values", lambda cases: shapley(*runner.pair, cases, metric, sampling))


def exact_accuracy_jobs(runner: Runner) -> Iterator[Job]:
    def accuracy_map(cases: Sequence[Case]) -> Tables:
        tables = attribute(*runner.pair, cases, metrics.PASS_AT_1, runner.resolved.sampling)
        return {f"accuracy_{name}": table for name, table in tables.items()}

    if "attribution" not in runner.resolved.probes or runner.resolved.study.attribute == "entropy":
        return
    if runner.results().table("samples")["correct"].any():
        yield Job("attribution of pass@1", accuracy_map)
    else:
        _skip(runner, "map", "No sample is correct, so pass@1 is not attributed.")


def sampled_map_jobs(runner: Runner) -> Iterator[Job]:
    resolved, study, run = runner.resolved, runner.resolved.study, runner.results()
    if not resolved.samples_a_map:
        return
    by_block, insisted = "trace_attribution" in resolved.probes, study.insists_on_a_map or "map" in resolved.probes
    if reason := None if by_block else _why_no_map(run, insisted=insisted):
        _skip(runner, "map", reason)
        return

    @cache  # One for all units, so that the checkpoints' weights are compared once.
    def sampler() -> SampledMap:
        return SampledMap(*runner.pair, study.samples, resolved.sampling, study.seed)

    positions = [groups.ALL_POSITIONS] if _without_entrance(run) else groups.POSITIONS
    cells, drawn = [MapCell(group, span) for group in resolved.groups for span in positions], run.table("samples")
    yield Job("sampled map", lambda cases: sampler().chain(cases, cells, drawn))

    run = runner.results()
    if by_block:
        measure = "entropy" if study.attribute == "entropy" else resolved.unit
        if sampled_map.steps(run, measure).empty:
            _skip(runner, "trace_attribution", "Too few samples have a calculation to map their entropy by block.")
            return
        runner.note(trace_metric=measure)
        yield Job("the map by block", lambda _: sampled_map.as_trace_attribution(run, measure), cases=runner.cases[:1])
    elif study.split and (group := sampled_map.largest_divisible_group(run, _leading_measure(run))):
        chain, parts = run.table(sampled_map.CHAIN), study.split
        yield Job(f"splitting {groups.group_name(group)}", lambda cases: sampler().split(cases, chain, group, parts))


def _why_no_map(run: Run, *, insisted: bool) -> str | None:
    """A trial on a few problems can establish no gap, so there any difference gets a map."""
    gaps = layer_map.sampled_gaps(run).values()
    if not gaps:
        return "The task has no verifier, so there is no outcome for the sampled map."
    if insisted or any(map(_is_worth_a_map, gaps)):
        return None
    return (
        "The samples show no gap between the checkpoints that is large enough to attribute, so there is no sampled "
        "map. Add problems, or draw it anyway with --groups thirds."
    )


def _is_worth_a_map(gap: pd.Series) -> bool:
    return mean(gap).excludes_zero if len(gap) >= MIN_PROBLEMS else bool(gap.abs().max() > attribution.NEGLIGIBLE)


def _leading_measure(run: Run) -> str:
    """Coverage if its gap is shown, or else pass@k, or else pass@1; if none is, the first that the task has."""
    measures, gaps = layer_map.sampled_outcomes(run), layer_map.sampled_gaps(run)
    outcomes = [name for name in (layer_map.COVERAGE, layer_map.PASS_AT_K, layer_map.PASS_AT_1) if name in gaps]
    return measures[next((name for name in outcomes if _is_worth_a_map(gaps[name])), outcomes[0])]


def _without_entrance(run: Run) -> str:
    """The checkpoints that wrote no entrance at all, in words."""
    samples = run.table("samples")
    opens = samples["entrance"].notna().groupby(samples["checkpoint"]).any()
    return " or ".join(who for label, who in _WHO.items() if not opens[label])


def _skip(runner: Runner, what: str, reason: str) -> None:
    if not runner.replica:
        say(reason)
    runner.note(skipped=runner.manifest.get("skipped", {}) | {what: reason})
