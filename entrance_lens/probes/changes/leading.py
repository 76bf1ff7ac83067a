"""Where to look: the layer in which the base's modules would give back most, by one gradient."""

from collections.abc import Sequence

import numpy as np

from entrance_lens.hooks import Site, Tree
from entrance_lens.probes.changes.written import traces_of, tree_of
from entrance_lens.probes.inputs.exact import Case, without_top_p
from entrance_lens.probes.layers import metrics
from entrance_lens.probes.layers.attribution import gate_gradients
from entrance_lens.probes.layers.metrics import Metric
from entrance_lens.probes.probe import Batch
from entrance_lens.runs.store import BASE

TRACES = 4


def to_restore(batch: Batch) -> Metric:
    """Exact coverage. The sampled one has no gradient, so the log-probability of the base's correct samples stands in.

    A problem with no correct one gives its first samples. Whatever this ranks is then tested on coverage itself.
    """
    if batch.is_exact:
        return metrics.coverage(batch.unit, batch.samples)

    def tree(case: Case) -> Tree:
        return tree_of(traces_of(batch, case, BASE, TRACES, correct_only=True) or traces_of(batch, case, BASE, 1))

    return Metric(tree, lambda _, scored: scored.logprobs.mean())


def leading_block(batch: Batch, parts: Sequence[str]) -> int:
    """The block whose branches of these kinds have the largest gradient, halfway between the checkpoints."""
    halfway, sampling = np.array([[0.5]]), without_top_p(batch.sampling)
    (gradients,) = gate_gradients(batch.base, batch.rl, batch.cases, halfway, [to_restore(batch)], sampling)
    by_site: dict[Site, float] = dict(zip(batch.rl.network.units, gradients.sum(axis=(0, 2)), strict=True))
    totals = [
        sum(own for site, own in by_site.items() if site.block == block and site.part in parts)
        for block in range(batch.rl.network.blocks)
    ]
    return int(np.argmax(totals))
