"""Which tokens decide the outcome, and how few of them carry the gap?"""

from entrance_lens.probes.layer_map.cells import lacks_a_map
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, VERIFIER, Deferred, Probe, on_request
from entrance_lens.probes.tokens import token_results as results

MEASURE = Deferred("entrance_lens.probes.tokens.token_measure")
SECTION = "Which tokens, and when"

PROBES = [
    Probe(
        "decisive",
        MEASURE.decisive_tokens,
        of="pair",
        fit=MEASURE.thresholds,
        after=("attribution",),
        unless=lacks_a_map,
        tables={
            "decisive_fit": "writer dose rates worth entropy share",
            "divergence": "problem writer step role tokens total",
            "decisive_roles": "problem writer dose role tokens",
            "cross_sampling": "problem kind window value pass_at_1 handed tokens",
        },
        depends=lambda batch: {"method": "slopes"},
        requires=(ONE_SET_OF_LAYERS, VERIFIER),
        by_default=on_request,
        completions=MEASURE.decisive_completions,
        section=SECTION,
        plots=[results.CROSS_SAMPLING, results.DIVERGENCE],
        finding=results.decisive_findings,
        summary=results.decisive_summary,
    ),
    Probe(
        "forks",
        MEASURE.forks,
        of="pair",
        tables={"forks": "problem writer finisher step length role same correct truncated"},
        settings=(),
        depends=lambda batch: {} if batch.is_exact else {"method": "roles told beforehand"},
        reads_trees=False,
        requires=(ONE_SET_OF_LAYERS, VERIFIER),
        by_default=on_request,
        completions=MEASURE.fork_completions,
        section=SECTION,
        plots=[results.FORKS],
        finding=results.fork_findings,
        summary=results.fork_summary,
    ),
]
