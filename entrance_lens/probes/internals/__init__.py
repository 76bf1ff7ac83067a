"""What does the residual stream hold at each depth, and which of its directions and neurons carry the change?"""

from functools import partial

from entrance_lens.analysis.arms import TOP, restoring_entry
from entrance_lens.analysis.conditions import without_slopes
from entrance_lens.probes.internals import internal_results as results
from entrance_lens.probes.layer_map.cells import lacks_a_map
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, VERIFIER, Deferred, Probe, on_request

STREAMS = Deferred("entrance_lens.probes.internals.streams")
DIRECTIONS = Deferred("entrance_lens.probes.internals.directions")

_of_streams = partial(Probe, settings=(), requires=(ONE_SET_OF_LAYERS,), section="Inside the layers")
_from_the_map = partial(
    Probe,
    of="pair",
    after=("attribution",),
    unless=lacks_a_map,
    depends=lambda batch: {"method": "slopes"},
    requires=(ONE_SET_OF_LAYERS, VERIFIER),
    by_default=on_request,
    section="Inside the layers",
)

PROBES = [
    _of_streams(
        "lens",
        lambda batch: STREAMS.logit_lens(batch.model, batch.cases, batch.sampling),
        tables={"lens": "problem layer entrance_entropy feasible_access top_entrance top_token"},
        plots=[results.LENS],
    ),
    _of_streams(
        "residuals",
        lambda batch: STREAMS.compare_streams(batch.base, batch.rl, batch.cases),
        of="pair",
        tables={"residuals": "problem role layer cosine distance norm_ratio"},
        plots=[results.RESIDUALS],
    ),
    _of_streams(
        "saved_residuals",
        STREAMS.save_batch,
        of="every_checkpoint",
        tables={"residual_positions": "problem file position role after"},
        depends=lambda batch: {"folder": batch.checkpoint},
        by_default=on_request,
    ),
    _of_streams(
        "direct",
        lambda batch: STREAMS.direct_attribution(batch.base, batch.rl, batch.cases, batch.sampling),
        of="pair",
        tables={"direct": "problem part block value"},
        plots=[results.DIRECT],
    ),
    _from_the_map(
        "directions",
        DIRECTIONS.try_directions,
        fit=DIRECTIONS.find_directions,
        tables={
            "difference_directions": "block rank share shift raises lowers vector",
            "difference_shares": "problem rank share",
            "directions": "problem kind window value pass_at_1",
            "entrance_readers": "stream choice layer token bias weights",
            "entrance_reading": "problem reader layer divergence control given_up given_up_control",
        },
        settings=("samples", "save_residuals"),
        completions=DIRECTIONS.direction_completions,
        plots=[results.READERS_PLOT, results.DIRECTIONS],
        finding=results.direction_findings,
        summary=lambda run: restoring_entry(run, "directions", results.PATCHED),
    ),
    _from_the_map(
        "neurons",
        DIRECTIONS.swap_neurons,
        fit=DIRECTIONS.rank_neurons,
        unless=lambda run: without_slopes("neurons", run) or lacks_a_map(run),
        tables={"neuron_ranking": "block neuron estimate low high n", "neurons": "problem kind window value pass_at_1"},
        completions=DIRECTIONS.neuron_completions,
        plots=[results.NEURONS],
        finding=results.neuron_findings,
        summary=lambda run: restoring_entry(run, "neurons", TOP),
    ),
]
