"""Directions in the residual stream and neurons of the MLPs, and what restoring them gives back.

Both are found on the selection problems, and restored on the others beside as many random ones.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from safetensors.torch import save_file
from torch import Tensor

from entrance_lens import folders
from entrance_lens.analysis.arms import RANDOM, TOP
from entrance_lens.engine.edits import NeuronSwap
from entrance_lens.hooks import ActivationPatch, Hook, Site
from entrance_lens.measuring import metrics
from entrance_lens.measuring.batch import WRITTEN, Batch, paired, traces_of
from entrance_lens.measuring.cases import Tables
from entrance_lens.measuring.interventions import Arm, unedited
from entrance_lens.models.parts import neuron_count
from entrance_lens.models.sites import FINAL_NORM
from entrance_lens.probes.internals import entrance_readers, internal_results
from entrance_lens.probes.layer_map.cells import leading_measure, top_blocks
from entrance_lens.probes.layer_map.integration import neuron_parts, neuron_slopes
from entrance_lens.runs.manifest import BASE, RL, digest
from entrance_lens.stats.intervals import mean

DIRECTION_COUNTS = {True: (1, 2, 4, 8, 16, 32, 64), False: (1, 8, 64)}
"""In a finite format, and in free text."""
TOKENS_NAMED, TRACES = 5, 4
NEURON_COUNTS = {True: (1, 4, 16, 64, 256), False: (8, 128)}
"""In a finite format, and in free text. All neurons together are swapped too."""
LEADING_MLPS, WITH_INTERVALS = 3, 32


def _differences(batch: Batch, block: int) -> Iterator[Float[Tensor, "token d_model"]]:
    """The base's stream less RL's, along some samples at a time.

    With `save_residuals`, the two are also written as [token, 2, d_model], the base first: a crosscoder's input.
    """
    folder = batch.results.folder / "paired" / f"block-{block}"
    for case in batch.cases:
        traces = [trace for label in (BASE, RL) for trace in traces_of(batch, case, label, TRACES)]
        for number, part in enumerate(paired(batch, traces, Site("residual", block))):
            if batch.settings["save_residuals"]:
                with folders.atomic(folder / f"{digest(case.key)}-{number}.safetensors") as path:
                    metadata = {
                        "problem": case.key,
                        "axes": "token model d_model",
                        "base": batch.base.name,
                        "rl": batch.rl.name,
                    }
                    save_file({"activations": torch.stack([part.base, part.rl], dim=1)}, path, metadata)
            yield (part.base.float() - part.rl.float())[part.nodes]


@torch.no_grad()
def find_directions(batch: Batch) -> Tables:
    """`difference_directions`, the largest first. Each points from RL toward the base, on average.

    They are the eigenvectors of the mean outer product of base minus RL, after the leading block, over the tokens of
    both checkpoints' samples of the selection problems. On the other problems, RL's stream then takes the base's
    component in the top k of them (patched), or is shifted by the mean difference in them (steered). Each has a control
    of k random directions, and the random shift has the same length.
    """
    block = top_blocks(batch.results, batch.problems, ["attention", "mlp"], 1)[0]
    width = batch.rl.model.config.hidden_size
    moments = torch.zeros(width, width, dtype=torch.float64)
    total = torch.zeros(width, dtype=torch.float64)
    tokens = 0
    for difference in _differences(batch, block):
        moments += difference.T @ difference
        total += difference.sum(0)
        tokens += len(difference)
    values, vectors = torch.linalg.eigh(moments)
    rows = []
    for rank in range(1, min(width, max(DIRECTION_COUNTS[batch.is_exact])) + 1):
        shift = float(total @ vectors[:, -rank]) / tokens
        vector = (vectors[:, -rank] * (-1 if shift < 0 else 1)).float()
        row = {"block": block, "rank": rank, "share": float(values[-rank] / values.sum()), "shift": abs(shift)}
        rows.append(row | _through_the_unembedding(batch, vector) | {"vector": vector.numpy()})
    return {"difference_directions": pd.DataFrame(rows), **entrance_readers.fit(batch)}


def _through_the_unembedding(batch: Batch, vector: Tensor) -> dict[str, str]:
    """The tokens whose logits it raises and lowers most, if it were added to the last stream."""
    norm = batch.rl.network.units[FINAL_NORM]
    codec = batch.rl.codec
    vector = vector.to(batch.rl.network.device)
    weight = batch.rl.model.get_output_embeddings().weight
    logits = (weight @ (norm(vector) - norm(0 * vector)).to(weight))[: len(codec.tokenizer)]
    ends = {"raises": logits.topk(TOKENS_NAMED).indices, "lowers": (-logits).topk(TOKENS_NAMED).indices}
    return {name: " ".join(repr(codec.piece(token)) for token in ids.tolist()) for name, ids in ends.items()}


def _arms(batch: Batch, found: pd.DataFrame) -> Iterator[Arm]:
    site = Site("residual", int(found["block"].iloc[0]))
    top = torch.tensor(np.stack(found["vector"]))
    shifts = torch.tensor(found["shift"].to_numpy(), dtype=torch.float32)
    random = torch.linalg.qr(torch.randn(top.T.shape, generator=torch.Generator().manual_seed(batch.seed))).Q.T
    for count in (count for count in DIRECTION_COUNTS[batch.is_exact] if count <= len(top)):
        for patched, steered, basis in (
            (internal_results.PATCHED, internal_results.STEERED, top),
            (RANDOM, internal_results.STEERED_AT_RANDOM, random),
        ):
            patch = ActivationPatch(batch.base, site, WRITTEN, subspace=basis[:count])
            yield Arm(patched, RL, float(count), batch.rl, [patch])
            yield Arm(steered, RL, float(count), batch.rl, [_adding(shifts[:count] @ basis[:count], site)])


def _adding(vector: Tensor, site: Site) -> Hook:
    return Hook(lambda stream, _: stream + vector.to(stream), site, WRITTEN)


@torch.no_grad()
def try_directions(batch: Batch) -> Tables:
    """`directions`: the interventions. `difference_shares`: how much of a held-out difference each direction holds."""
    found = batch.results.table("difference_directions")
    vectors = torch.tensor(np.stack(found["vector"]))
    shares = []
    for case in batch.cases:
        along = torch.zeros(len(vectors))
        whole = 0.0
        for difference in _differences(replace(batch, cases=[case]), int(found["block"].iloc[0])):
            along = along + (difference @ vectors.T).square().sum(0)
            whole = whole + float(difference.square().sum())
        shares.append(pd.DataFrame({"problem": case.key, "rank": found["rank"], "share": (along / whole).numpy()}))
    arms = [*unedited(batch.base, batch.rl), *_arms(batch, found)]
    return {
        "directions": batch.measure_arms(arms)["arms"],
        "difference_shares": pd.concat(shares),
        **entrance_readers.judge(batch),
    }


def rank_neurons(batch: Batch) -> Tables:
    """`neuron_ranking`, the first neuron first. The top ones' intervals do not allow for their being chosen.

    A neuron is the weights that make it and those that read it. The blocks and the ranking come from the selection
    problems, and the swaps are measured on the others, beside as many random neurons.
    """
    blocks = top_blocks(batch.results, batch.problems, ["mlp"], LEADING_MLPS)
    measure, sign = leading_measure(batch.results)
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
    ranking = batch.results.table("neuron_ranking")
    arms = unedited(batch.base, batch.rl)

    def swapping(method: str, chosen: pd.DataFrame) -> Arm:
        edits = [
            NeuronSwap(batch.base, Site("mlp", int(block)), neurons=tuple(neurons))
            for block, neurons in chosen.groupby("block")["neuron"]
        ]
        return Arm(method, RL, float(len(chosen)), batch.rl, edits)

    shuffled = ranking.iloc[np.random.default_rng(batch.seed).permutation(len(ranking))]
    for count in (count for count in NEURON_COUNTS[batch.is_exact] if count < len(ranking)):
        arms += [swapping(TOP, ranking.head(count)), swapping(RANDOM, shuffled.head(count))]
    return batch.measure_arms([*arms, swapping(TOP, ranking)])["arms"]


def direction_completions(batch: Batch) -> int:
    return 0 if batch.is_exact else 4 * len(DIRECTION_COUNTS[False]) * batch.samples


def neuron_completions(batch: Batch) -> int:
    return 0 if batch.is_exact else (2 * len(NEURON_COUNTS[False]) + 1) * batch.samples
