"""In which layers, and at which positions, does the gap arise?"""

from functools import partial

from entrance_lens.analysis.conditions import without_slopes
from entrance_lens.probes.layer_map import credit, map_checks, map_findings, token_parts, trail
from entrance_lens.probes.layer_map import map_plots as plots
from entrance_lens.probes.probe import (
    FREE_TEXT,
    ONE_SET_OF_LAYERS,
    Deferred,
    Probe,
    after_exact_access,
    on_request,
    where_cheap,
)
from entrance_lens.runs.store import is_a_pair_of_models

STEPS = Deferred("entrance_lens.probes.layer_map.map_steps")
_CELLS = "problem part block role value"
_GAPS = "problem base rl attributed steps"
_MAP_TABLES = {
    "attribution": _CELLS,
    "attribution_gap": _GAPS,
    "accuracy_attribution": _CELLS,
    "accuracy_attribution_gap": _GAPS,
    "cell_swaps": "problem layer role effect reached",
    credit.TABLE: "problem t sample completion correct",
    credit.TOKEN_TABLE: "problem t sample ids text widths roles scores",
    map_checks.SWAPS: "problem kind blocks pass_at_1",
    map_checks.SWAP_SAMPLES: "problem kind sample completion correct",
    token_parts.CHOICES: "problem t sample kind written tokens chances",
    token_parts.SITE_SCORES: "problem t sample scale scores",
}
_of_layers = partial(Probe, of="pair", settings=(), requires=(ONE_SET_OF_LAYERS,), section="Where the gap sits")

PROBES = [
    _of_layers(
        "attribution",
        steps=STEPS.attribution_steps,
        tables=_MAP_TABLES,
        after=after_exact_access,
        plots=[*plots.PLOTS, plots.BRANCHES, plots.SWAP_CHECK],
        tells=is_a_pair_of_models,
        finding=map_findings.layer_findings,
        summary=map_findings.summary,
        answer=lambda run: {"Where": map_findings.where(run)},
        lead=plots.leading_figures,
        trail=trail.for_the_page,
        methods=map_findings.methods,
    ),
    _of_layers(  # The map of free text, even where the samples show no gap. `attribution` tells it.
        "map",
        steps=STEPS.sampled_steps,
        tables=_MAP_TABLES,
        requires=(FREE_TEXT, ONE_SET_OF_LAYERS),
        by_default=on_request,
    ),
    _of_layers(
        "sweeps",
        steps=STEPS.sweep_steps,
        tables={"sweeps": "problem direction intervention span first last unedited effect"},
        after=("access",),
        by_default=where_cheap,
        plots=[plots.BY_BLOCK, plots.BY_WINDOW],
    ),
    _of_layers(
        "heads",
        steps=STEPS.head_steps,
        unless=partial(without_slopes, "heads"),
        tables={"heads": "problem block head effect"},
        after=lambda task: after_exact_access(task) or ("attribution",),
        by_default=where_cheap,
        plots=[plots.HEADS],
    ),
    _of_layers(
        "shapley",
        steps=STEPS.shapley_steps,
        tables={"shapley": "problem first last value"},
        after=("access",),
        by_default=where_cheap,
        plots=[plots.SHAPLEY],
    ),
]
