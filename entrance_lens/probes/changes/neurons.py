"""Inside the MLP that matters most: rank its neurons by attribution, and give the top ones the base's values.

A neuron's attribution is the gradient for its share of the base's value, with all shares at a half. The block and the
ranking come from the selection problems, and the swaps are measured on the others, beside as many random neurons.
"""

import numpy as np
import pandas as pd
import torch

from entrance_lens.analysis.changes import names
from entrance_lens.analysis.statistics.intervals import mean
from entrance_lens.hooks import ActivationPatch, Record, Site, Tree, score
from entrance_lens.probes.changes.leading import leading_block, to_restore
from entrance_lens.probes.inputs.exact import Tables, without_top_p
from entrance_lens.probes.interventions.arms import Arm
from entrance_lens.probes.interventions.protocol import unedited
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, VERIFIER, Batch, Probe
from entrance_lens.runs.store import RL

COUNTS = {True: (1, 4, 16, 64, 256), False: (8, 128)}
"""In a finite format, and in free text. All neurons together are swapped too."""
WITH_INTERVALS = 32


@torch.enable_grad()
def rank_neurons(batch: Batch) -> Tables:
    """`neuron_ranking`, the first neuron first. The top ones' intervals do not allow for their being chosen."""
    block, metric, sampling = leading_block(batch, ["mlp"]), to_restore(batch), without_top_p(batch.sampling)
    site, gradients = Site("neurons", block), []
    (looked,) = score(batch.rl, [Tree(batch.cases[0].prompt)], sampling, record=Record([site]))
    for case in batch.cases:
        shares = torch.full(looked.recorded[site].shape[1:], 0.5, requires_grad=True)
        (scored,) = score(
            batch.rl, [metric.tree(case)], sampling, edits=[ActivationPatch(batch.base, site, strength=shares)]
        )
        gradients.append(torch.autograd.grad(metric.value(case, scored), shares)[0].numpy())
    by_neuron = np.transpose(gradients)
    order = np.argsort(-by_neuron.mean(axis=1), kind="stable")
    intervals = pd.DataFrame([vars(mean(by_neuron[neuron])) for neuron in order[:WITH_INTERVALS]])[["low", "high"]]
    table = pd.DataFrame(
        {"block": block, "neuron": order, "estimate": by_neuron.mean(axis=1)[order], "n": len(gradients)}
    )
    return {"neuron_ranking": table.join(intervals)}


def swap_neurons(batch: Batch) -> pd.DataFrame:
    ranking, arms = batch.results.table("neuron_ranking"), unedited(batch.base, batch.rl)
    site, ranked = Site("neurons", int(ranking["block"].iloc[0])), ranking["neuron"].to_numpy()

    def swapping(method: str, chosen: np.ndarray) -> Arm:
        shares = torch.as_tensor(np.isin(np.arange(len(ranked)), chosen), dtype=torch.float32)
        return Arm(method, RL, float(len(chosen)), batch.rl, [ActivationPatch(batch.base, site, strength=shares)])

    shuffled = np.random.default_rng(batch.seed).permutation(len(ranked))
    for count in (count for count in COUNTS[batch.is_exact] if count < len(ranked)):
        arms += [swapping(names.TOP, ranked[:count]), swapping(names.RANDOM, shuffled[:count])]
    return batch.measured([*arms, swapping(names.TOP, ranked)])


NEURONS = Probe(
    "neurons",
    swap_neurons,
    of="pair",
    fit=rank_neurons,
    tables={"neuron_ranking": "block neuron estimate low high n", "neurons": "problem kind window value pass_at_1"},
    requires=(ONE_SET_OF_LAYERS, VERIFIER),
    completions=lambda batch: (2 * len(COUNTS[batch.is_exact]) + 1) * batch.samples,
    cost=lambda size: size.arms(2 * (2 * len(COUNTS[size.is_exact]) + 1) * 2 / 3 + 1),
)
