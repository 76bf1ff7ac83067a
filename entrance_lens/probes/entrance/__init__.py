"""Are solutions lost by not starting them, or by not finishing them?"""

from entrance_lens.analysis import conditions
from entrance_lens.analysis.claim import Claim
from entrance_lens.analysis.conditions import worded
from entrance_lens.probes.entrance import entrance_plots as plots
from entrance_lens.probes.entrance import entrance_results as results
from entrance_lens.probes.probe import (
    LAYERS_IN_FREE_TEXT,
    LISTED_SOLUTIONS,
    ONE_SET_OF_LAYERS,
    Deferred,
    Probe,
    where_cheap,
)

MEASURE = Deferred("entrance_lens.probes.entrance.entrance_measure")
SECTION = "The entrance"

ACCESS_NOT_EXECUTION = Claim(
    "access_not_execution",
    worded("Access carries more of the lost coverage of {entrance_unit} than execution."),
    results.access_not_execution,
    probe="access",
    unless=conditions.no_lost_entrances,
    rests_on=("crossed_samples", "checkpoint == 'rl'"),
    figure="split",
    question=worded("Are {entrance_unit} lost mostly by not starting?"),
    effects=results.starting_or_finishing,
    beside=results.parts_of_the_loss,
    caveats=lambda run: [
        *conditions.caveats_on_outcomes(run),
        *conditions.caveats_on_entrances(run),
        *conditions.caveats_on_families(run),
    ],
)
OPEN_INSIDE = Claim(
    "open_inside",
    "In the ways to begin that RL seldom takes, its forced first attempts succeed more often than chance, and "
    "over half as often as the base's, or its own in frequent ones.",
    results.open_inside,
    probe="access",
    unless=conditions.no_lost_entrances,
    rests_on=("forced_samples", "checkpoint == 'rl'"),
    figure="split",
    question="Can RL still finish the ways to begin it lost?",
    effects=results.forced_rates,
    beside=results.all_rates,
    caveats=lambda run: [*conditions.caveats_on_outcomes(run), *conditions.caveats_on_families(run)],
)
PROBES = [
    Probe(
        "first_token",
        lambda batch: MEASURE.first_token(batch.model, batch.cases, batch.sampling),
        tables={"first_token": "problem token_id token begins_entrance logit probability"},
        settings=(),
        requires=(ONE_SET_OF_LAYERS,),
        section=SECTION,
        plots=[plots.FIRST_TOKEN],
        tells=results.are_compared,
        finding=results.first_token_finding,
        summary=results.first_token_summary,
    ),
    Probe(
        "access",
        MEASURE.measure_access,
        of="every_checkpoint",
        tables={
            "access": "problem family feasible access access_no_top_p",
            "unit_probabilities": "problem unit label probability",
            "crossed_access": "problem preambles family feasible access access_no_top_p",
            "forced_samples": "problem forced sample completion correct family",
            "crossed_samples": "problem sample completion correct family",
        },
        settings=(),
        requires=(LAYERS_IN_FREE_TEXT,),
        completions=MEASURE.access_completions,
        section=SECTION,
        plots=[plots.DISTRIBUTIONS, plots.ACCESS_AND_EXECUTION, plots.SPLIT, plots.CROSSED, plots.ENDINGS],
        claims=[ACCESS_NOT_EXECUTION, OPEN_INSIDE],
        finding=results.access_findings,
        summary=results.access_summary,
        measures=results.access_measures,
        details=results.openings,
    ),
    Probe(
        "staircase",
        lambda batch: MEASURE.staircase(batch.model, batch.cases, batch.sampling, batch.seed),
        tables={"staircase": "problem sample stair prefix chance completion correct"},
        settings=(),
        reads_trees=False,
        requires=(LISTED_SOLUTIONS,),
        by_default=where_cheap,
        completions=MEASURE.staircase_completions,
        section=SECTION,
        plots=[plots.STAIRCASE],
    ),
]
