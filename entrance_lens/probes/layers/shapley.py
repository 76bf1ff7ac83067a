"""Exact Shapley values over a few groups of sites, from every combination of swapped groups.

The gradient map follows one path from RL to the base, with all gates moving together. Shapley values average over
the paths that swap one whole group at a time. Both sum to the gap; they differ where groups interact.
"""

import itertools
from collections.abc import Sequence

from entrance_lens.analysis.maps.groups import divided
from entrance_lens.analysis.statistics.estimators import shapley_weights
from entrance_lens.hooks import ModuleSwap, Sampling, branches
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.inputs.exact import Case, Tables, stack
from entrance_lens.probes.layers.metrics import Metric, measure

BLOCK_GROUPS = 3


def shapley(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], metric: Metric, sampling: Sampling) -> Tables:
    """`shapley`, keyed by problem and the group's first and last block, which are -1 for the parts outside them."""
    blocks = divided(tuple(range(rl.network.blocks)), BLOCK_GROUPS)
    groups = [*map(branches, blocks), [site for site in rl.network.units if site.block is None]]
    coalitions = list(itertools.product((False, True), repeat=len(groups)))
    variants = [[ModuleSwap(base, sites) for sites in itertools.compress(groups, chosen)] for chosen in coalitions]
    values = shapley_weights(coalitions) @ measure(rl, cases, metric, metric.under(sampling), variants)
    keys = {"first": [*(part[0] for part in blocks), -1], "last": [*(part[-1] for part in blocks), -1]}
    return {"shapley": stack(cases, [keys | {"value": own} for own in values.T])}
