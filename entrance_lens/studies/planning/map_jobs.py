"""The probes that draw the map of free text, and the reasons for which a study goes without it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from entrance_lens.analysis.maps import groups, layer_map, outcomes, slopes, swaps
from entrance_lens.analysis.maps.groups import Group
from entrance_lens.analysis.statistics.intervals import MIN_PROBLEMS
from entrance_lens.hooks import WeightBlend, branches
from entrance_lens.probes.inputs.exact import Case, Tables
from entrance_lens.probes.interventions.arms import Arm, sampled_arms
from entrance_lens.probes.layers.path import path_samples
from entrance_lens.probes.probe import Cost
from entrance_lens.studies.planning import layer_jobs
from entrance_lens.studies.planning.layer_jobs import layer_probe
from entrance_lens.studies.running.job import Job

if TYPE_CHECKING:
    from entrance_lens.studies.planning.forecast import Sizes
    from entrance_lens.studies.running.runner import Runner

SLOPE_PASSES = 3
"""Forward, backward, and the product with the update."""
_TABLES = {slopes.TABLE: "problem t sample completion correct", swaps.TABLE: "problem kind blocks pass_at_1"}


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

    run, (_, judges) = runner.results(), resolved.split(runner.probed())
    outcome = layer_map.leading_outcome(run)
    if outcome and layer_map.of_outcome(run, outcome).is_established and len(judges) >= MIN_PROBLEMS:
        blocks = swaps.leading_blocks(run, outcome)
        title, measure = f"swapping {groups.group_name(blocks)}", partial(_swaps, runner, blocks)
        yield runner.job_of_pair(title, "swaps", measure, cases=judges, draws=2, blocks=list(blocks))


def _path_jobs(runner: "Runner", offsets: tuple[float, ...]) -> Iterator[Job]:
    study, sampling = runner.resolved.study, runner.resolved.sampling

    def measure(t: float, cases: Sequence[Case]) -> Tables:
        return {slopes.TABLE: path_samples(*runner.pair, cases, t, study.samples, sampling, study.seed)}

    for t, problems in slopes.points(offsets):
        title, cases = f"slopes at {t:.0%} of the way to the base", runner.cases[problems]
        yield runner.job_of_pair(title, "slopes", partial(measure, t), cases=cases, draws=1, t=round(t, 6))


def _swaps(runner: "Runner", blocks: Group, cases: Sequence[Case]) -> Tables:
    (base, rl), study, leading = runner.pair, runner.resolved.study, branches(blocks)
    sites = {swaps.LEADING: leading, swaps.OTHERS: [site for site in rl.network.units if site not in leading]}
    arms = [Arm.named(kind, rl, [WeightBlend(base, taken)]) for kind, taken in sites.items()]
    table = sampled_arms(arms, cases, study.samples, runner.resolved.sampling, study.seed)["arms"]
    return {swaps.TABLE: table.drop(columns=["window", "value"]).assign(blocks=[list(blocks)] * len(table))}


def _both_maps(runner: "Runner") -> Iterator[Job]:
    """That of the entrance's entropy, or of the user's metric, and the sampled one."""
    yield from layer_jobs.attribution_jobs(runner)
    if runner.resolved.study.attribute != "entropy":
        yield from sampled_map_jobs(runner)


def _cost(size: "Sizes") -> Cost:
    """The two swaps are sampled on two problems in three."""
    scored = slopes.POINTS_A_PROBLEM * SLOPE_PASSES * (size.draw + size.samples * size.prompt)
    return Cost((slopes.POINTS_A_PROBLEM + 2 * 2 / 3) * size.draw, scored)


def _cost_of_both(size: "Sizes") -> Cost:
    sampled, scored, _ = _cost(size) if size.maps_outcomes else Cost()
    return Cost(sampled, scored + layer_jobs.attribution_tokens(size), size.maps_outcomes)


SAMPLED_ATTRIBUTION = layer_probe("attribution", _both_maps, layer_jobs.ATTRIBUTION_TABLES | _TABLES, _cost_of_both)
MAP = replace(layer_probe("map", sampled_map_jobs, _TABLES, _cost), after=())
