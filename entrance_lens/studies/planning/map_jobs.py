"""The probes that draw the map of free text, and the reasons for which a study goes without it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from entrance_lens.analysis.maps import finer, layer_map, outcomes, slopes
from entrance_lens.probes.inputs.exact import Case, Tables
from entrance_lens.probes.layers.path import path_samples
from entrance_lens.probes.probe import Cost, Stages
from entrance_lens.runs.work import digest
from entrance_lens.studies.planning import layer_jobs
from entrance_lens.studies.planning.layer_jobs import layer_probe
from entrance_lens.studies.running.job import Job

if TYPE_CHECKING:
    from entrance_lens.studies.planning.forecast import Sizes
    from entrance_lens.studies.running.runner import Runner

SLOPE_PASSES = 3
"""Forward, backward, and the product with the update."""
_TABLES = {
    slopes.TABLE: "problem t sample completion correct",
    slopes.TOKEN_TABLE: "problem t sample ids text widths roles scores",
}


def sampled_map_jobs(runner: "Runner") -> Iterator[Job]:
    resolved = runner.resolved
    insisted = resolved.study.insists_on_a_map or "map" in resolved.probes
    reason, has_outcomes = layer_map.why_nothing_to_map(runner.results()), resolved.task.traits.verifies
    if reason and not (insisted and has_outcomes):
        runner.skip("map", f"{reason} So no map is drawn." + " The probe 'map' draws it anyway." * has_outcomes)
        return
    yield from _path_jobs(runner, slopes.FIRST_OFFSETS)
    run = runner.results()
    if not all(outcomes.integral_is_right(run, measure) for measure in outcomes.of_solving(run).values()):
        yield from _path_jobs(runner, slopes.FINER_OFFSETS)
    yield from layer_jobs.swap_jobs(runner)


def _path_jobs(runner: "Runner", offsets: tuple[float, ...]) -> Iterator[Job]:
    study, sampling = runner.resolved.study, runner.resolved.sampling

    def measure(t: float, cases: Sequence[Case]) -> Tables:
        return path_samples(*runner.pair, cases, t, study.samples, sampling, study.seed)

    for t, problems in slopes.points(offsets):  # For the time left, scoring counts as a second draw.
        title, cases = f"slopes at {t:.0%} of the way to the base", runner.cases[problems]
        yield runner.job_of_pair(title, "path", partial(measure, t), cases=cases, draws=2, t=round(t, 6))


def _of_a_metric(runner: "Runner") -> bool:
    """Whether the study asks for entrance entropy or the user's metric, which are teacher-forced."""
    return bool(runner.resolved.own_metric) or runner.resolved.study.attribute == "entropy"


def _asked_for(runner: "Runner") -> Iterator[Job]:
    if _of_a_metric(runner):
        yield from layer_jobs.attribution_jobs(runner)
    if runner.resolved.study.attribute != "entropy":
        yield from sampled_map_jobs(runner)


def _heads(runner: "Runner") -> Iterator[Job]:
    """The map has each head's scores already, so no model is needed."""
    run = runner.results()
    if _of_a_metric(runner):
        yield from layer_jobs.head_jobs(runner)
    elif outcome := layer_map.leading_outcome(run):
        runner.note(heads_of=outcome)

        def measure(cases: Sequence[Case]) -> Tables:
            parts = finer.by_head(run, layer_map.measure_of(run, outcome)).loc[[case.key for case in cases]]
            return {"heads": parts.stack(["block", "head"]).rename("effect").reset_index()}

        pinned_with = sorted(runner.fingerprints.values())
        yield runner.job_of_pair("heads", "heads_by_slopes", measure, outcome=outcome, among=digest(pinned_with))


def _cost(size: "Sizes") -> Cost:
    """The two swaps are sampled on two problems in three."""
    scored = slopes.POINTS_A_PROBLEM * SLOPE_PASSES * (size.draw + size.samples * size.prompt)
    return Cost((slopes.POINTS_A_PROBLEM + 2 * 2 / 3) * size.draw, scored)


def _cost_of_those_asked_for(size: "Sizes") -> Cost:
    return (
        _cost(size)._replace(needs_a_gap=True)
        if size.maps_outcomes
        else Cost(scored=layer_jobs.attribution_tokens(size))
    )


_ALL_TABLES = layer_jobs.ATTRIBUTION_TABLES | _TABLES
SAMPLED_ATTRIBUTION = replace(layer_probe("attribution", _asked_for, _ALL_TABLES, _cost_of_those_asked_for), after=())
MAP = replace(layer_probe("map", sampled_map_jobs, _ALL_TABLES, _cost), after=())
HEADS = replace(layer_jobs.HEADS, measure=Stages(_heads), after=("attribution",), cost=lambda size: Cost())
