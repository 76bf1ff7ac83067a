"""Inside the MLPs that matter most: rank their neurons by the map's slopes, and swap the top ones for the base's.

A neuron is the weights that make it and those that read it. The blocks and the ranking come from the selection
problems, and the swaps are measured on the others, beside as many random neurons.
"""

import numpy as np
import pandas as pd

from entrance_lens.analysis.changes import names
from entrance_lens.analysis.statistics.intervals import mean
from entrance_lens.engine.edits import NeuronSwap
from entrance_lens.hooks import Site
from entrance_lens.models.parts import neuron_count
from entrance_lens.probes.changes.leading import lacks_a_map, leading_blocks, leading_measure
from entrance_lens.probes.inputs.exact import Tables
from entrance_lens.probes.interventions.arms import Arm
from entrance_lens.probes.interventions.protocol import unedited
from entrance_lens.probes.layers import metrics
from entrance_lens.probes.layers.attribution import neuron_parts
from entrance_lens.probes.layers.path import neuron_slopes
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, VERIFIER, Batch, Probe
from entrance_lens.runs.store import RL

COUNTS = {True: (1, 4, 16, 64, 256), False: (8, 128)}
"""In a finite format, and in free text. All neurons together are swapped too."""
LEADING_MLPS, WITH_INTERVALS = 3, 32


def rank_neurons(batch: Batch) -> Tables:
    """`neuron_ranking`, the first neuron first. The top ones' intervals do not allow for their being chosen."""
    blocks, (measure, sign) = leading_blocks(batch, ["mlp"], LEADING_MLPS), leading_measure(batch.results)
    for block in blocks:
        batch.rl.network.check(Site("neurons", block))
    if batch.is_exact:
        metric = metrics.of_outcome(measure, batch.samples)
        parts = neuron_parts(batch.base, batch.rl, batch.cases, metric, blocks, batch.sampling)
    else:
        parts = neuron_slopes(batch.base, batch.rl, batch.cases, batch.results, measure, blocks, batch.sampling)
    by_neuron = {
        (block, neuron): parts[:, place, neuron]
        for place, block in enumerate(blocks)
        for neuron in range(neuron_count(batch.rl.network.units[Site("mlp", block)]))
    }
    means = {key: by_problem.mean() for key, by_problem in by_neuron.items()}
    ranked = sorted(means, key=lambda key: -sign * means[key])
    table = pd.DataFrame(ranked, columns=["block", "neuron"])
    table = table.assign(estimate=[means[key] for key in ranked], n=len(parts))
    intervals = pd.DataFrame([vars(mean(by_neuron[key])) for key in ranked[:WITH_INTERVALS]])
    return {"neuron_ranking": table.join(intervals[["low", "high"]])}


def swap_neurons(batch: Batch) -> pd.DataFrame:
    ranking, arms = batch.results.table("neuron_ranking"), unedited(batch.base, batch.rl)

    def swapping(method: str, chosen: pd.DataFrame) -> Arm:
        edits = [
            NeuronSwap(batch.base, Site("mlp", int(block)), neurons=tuple(neurons))
            for block, neurons in chosen.groupby("block")["neuron"]
        ]
        return Arm(method, RL, float(len(chosen)), batch.rl, edits)

    shuffled = ranking.iloc[np.random.default_rng(batch.seed).permutation(len(ranking))]
    for count in (count for count in COUNTS[batch.is_exact] if count < len(ranking)):
        arms += [swapping(names.TOP, ranking.head(count)), swapping(names.RANDOM, shuffled.head(count))]
    return batch.measured([*arms, swapping(names.TOP, ranking)])


NEURONS = Probe(
    "neurons",
    swap_neurons,
    of="pair",
    fit=rank_neurons,
    after=("attribution",),
    unless=lacks_a_map,
    tables={"neuron_ranking": "block neuron estimate low high n", "neurons": "problem kind window value pass_at_1"},
    requires=(ONE_SET_OF_LAYERS, VERIFIER),
    completions=lambda batch: (2 * len(COUNTS[batch.is_exact]) + 1) * batch.samples,
    cost=lambda size: size.arms((2 * len(COUNTS[size.is_exact]) + 1) * 2 / 3 + 1),
)
