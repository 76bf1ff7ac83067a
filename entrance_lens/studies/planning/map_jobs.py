"""The probes that draw the sampled map, and the reasons for which a study goes without it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from entrance_lens.analysis.maps import groups, layer_map, sampled_map
from entrance_lens.probes.inputs.exact import Case, Tables
from entrance_lens.probes.layers.metric_choice import without_entrance
from entrance_lens.probes.layers.sampled_map import MapCell, SampledMap
from entrance_lens.probes.probe import Cost
from entrance_lens.runs.store import Run
from entrance_lens.studies.planning import layer_jobs
from entrance_lens.studies.planning.layer_jobs import layer_probe
from entrance_lens.studies.running.job import Job

if TYPE_CHECKING:
    from entrance_lens.studies.planning.forecast import Sizes
    from entrance_lens.studies.running.runner import Runner

GATED_COST = 1.3
"""In the sampled map a token runs through both checkpoints' attention, and through one of the two MLPs."""
_TABLES = dict.fromkeys((sampled_map.CHAIN, sampled_map.SPLIT), "problem step blocks positions")
_TABLES_BY_BLOCK = {"trace_attribution": layer_jobs.MAP_COLUMNS, "trace_attribution_gap": layer_jobs.GAP_COLUMNS}


def sampled_map_jobs(runner: "Runner") -> Iterator[Job]:
    resolved, study, run = runner.resolved, runner.resolved.study, runner.results()
    by_block, insisted = "trace_attribution" in resolved.probes, study.insists_on_a_map or "map" in resolved.probes
    if reason := None if by_block else _why_no_map(run, insisted=insisted):
        runner.skip("map", reason)
        return

    @cache  # One for all units, so that the checkpoints' weights are compared once.
    def sampler() -> SampledMap:
        return SampledMap(*runner.pair, study.samples, resolved.sampling, study.seed)

    positions = [groups.ALL_POSITIONS] if without_entrance(run) else groups.POSITIONS
    cells, drawn = [MapCell(group, span) for group in resolved.groups for span in positions], run.table("samples")
    shape: dict[str, Any] = {"groups": list(map(list, resolved.groups)), "positions": list(positions)}
    yield runner.job_of_pair(
        "sampled map", "map", lambda own: sampler().chain(own, cells, drawn), draws=len(cells) - 1, **shape
    )

    run = runner.results()
    if by_block:
        measure = "entropy" if study.attribute == "entropy" else resolved.unit
        if sampled_map.steps(run, measure).empty:
            runner.skip("trace_attribution", "Too few samples have a calculation to map their entropy by block.")
            return
        runner.note(trace_metric=measure)
        tables = sampled_map.as_trace_attribution(run, measure)

        def rows_of(cases: Sequence[Case]) -> Tables:
            return {name: own[own["problem"].isin([case.key for case in cases])] for name, own in tables.items()}

        yield runner.job_of_pair("the map by block", "map_by_block", rows_of, of=measure, **shape)
    elif study.split and (group := sampled_map.largest_divisible_group(run, _leading_measure(run))):
        chain, parts = run.table(sampled_map.CHAIN), study.split
        yield runner.job_of_pair(
            f"splitting {groups.group_name(group)}",
            "map_split",
            lambda cases: sampler().split(cases, chain, group, parts),
            group=list(group),
            parts=parts,
            **shape,
        )


def _why_no_map(run: Run, *, insisted: bool) -> str | None:
    gaps = layer_map.sampled_gaps(run).values()
    if not gaps:
        return "The task has no verifier, so there is no outcome for the sampled map."
    if insisted or any(map(layer_map.is_worth_attributing, gaps)):
        return None
    return (
        "The samples show no gap between the checkpoints that is large enough to attribute, so there is no sampled "
        "map. Add problems, or draw it anyway with --groups thirds."
    )


def _leading_measure(run: Run) -> str:
    """Coverage if its gap is shown, or else pass@k, or else pass@1; if none is, the first that the task has."""
    measures, gaps = layer_map.sampled_outcomes(run), layer_map.sampled_gaps(run)
    outcomes = [name for name in (layer_map.COVERAGE, layer_map.PASS_AT_K, layer_map.PASS_AT_1) if name in gaps]
    return measures[next((name for name in outcomes if layer_map.is_worth_attributing(gaps[name])), outcomes[0])]


def _both_maps(runner: "Runner") -> Iterator[Job]:
    """That of the entrance's entropy, or of the user's metric, and the sampled one."""
    yield from layer_jobs.attribution_jobs(runner)
    if runner.resolved.study.attribute != "entropy" and "trace_attribution" not in runner.resolved.probes:
        yield from sampled_map_jobs(runner)


def _sampled_tokens(size: "Sizes") -> float:
    return GATED_COST * size.map_steps * size.draw


def _cost_of_both(size: "Sizes") -> Cost:
    samples_a_map = size.maps_outcomes and "trace_attribution" not in size.probes
    return Cost(_sampled_tokens(size) * samples_a_map, layer_jobs.attribution_tokens(size), samples_a_map)


SAMPLED_ATTRIBUTION = layer_probe("attribution", _both_maps, layer_jobs.ATTRIBUTION_TABLES | _TABLES, _cost_of_both)
MAP = replace(layer_probe("map", sampled_map_jobs, _TABLES, lambda size: Cost(_sampled_tokens(size))), after=())
MAP_BY_BLOCK = replace(MAP, name="trace_attribution", tables=_TABLES | _TABLES_BY_BLOCK)
