"""Directions in the residual stream: those in which the checkpoints differ most, and what restoring them gives back.

They are the eigenvectors of the mean outer product of base minus RL, after the leading block, over the tokens of both
checkpoints' samples of the selection problems. On the other problems, RL's stream then takes the base's component in
the top k of them (patched), or is shifted by the mean difference in them (steered). Each has a control of k random
directions, and the random shift has the same length.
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
from entrance_lens.analysis.changes import names
from entrance_lens.hooks import ActivationPatch, Hook, Site
from entrance_lens.models.sites import FINAL_NORM
from entrance_lens.probes.changes import entrance_readers
from entrance_lens.probes.changes.leading import lacks_a_map, leading_blocks
from entrance_lens.probes.changes.written import WRITTEN, paired, traces_of
from entrance_lens.probes.inputs.exact import Tables
from entrance_lens.probes.interventions.arms import Arm
from entrance_lens.probes.interventions.protocol import unedited
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, VERIFIER, Batch, Probe
from entrance_lens.runs.store import BASE, RL
from entrance_lens.runs.work import digest

COUNTS = {True: (1, 2, 4, 8, 16, 32, 64), False: (1, 8, 64)}
"""In a finite format, and in free text."""
TOKENS_NAMED, TRACES = 5, 4


def _differences(batch: Batch, block: int) -> Iterator[Float[Tensor, "token d_model"]]:
    """The base's stream less RL's, along some samples at a time.

    With `save_residuals`, the two are also written as [token, 2, d_model], the base first: a crosscoder's input.
    """
    folder = batch.results.folder / "paired" / f"block-{block}"
    for case in batch.cases:
        traces = [trace for label in (BASE, RL) for trace in traces_of(batch, case, label, TRACES)]
        for number, part in enumerate(paired(batch, traces, Site("residual", block))):
            if batch.results.manifest["study"]["save_residuals"]:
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
    """`difference_directions`, the largest first. Each points from RL toward the base, on average."""
    block, width = leading_blocks(batch, ["attention", "mlp"], 1)[0], batch.rl.model.config.hidden_size
    moments, total, tokens = torch.zeros(width, width, dtype=torch.float64), torch.zeros(width, dtype=torch.float64), 0
    for difference in _differences(batch, block):
        moments += difference.T @ difference
        total += difference.sum(0)
        tokens += len(difference)
    values, vectors = torch.linalg.eigh(moments)
    rows = []
    for rank in range(1, min(width, max(COUNTS[batch.is_exact])) + 1):
        shift = float(total @ vectors[:, -rank]) / tokens
        vector = (vectors[:, -rank] * (-1 if shift < 0 else 1)).float()
        row = {"block": block, "rank": rank, "share": float(values[-rank] / values.sum()), "shift": abs(shift)}
        rows.append(row | _through_the_unembedding(batch, vector) | {"vector": vector.numpy()})
    return {"difference_directions": pd.DataFrame(rows), **entrance_readers.fit(batch)}


def _through_the_unembedding(batch: Batch, vector: Tensor) -> dict[str, str]:
    """The tokens whose logits it raises and lowers most, if it were added to the last stream."""
    norm, codec = batch.rl.network.units[FINAL_NORM], batch.rl.codec
    vector, weight = vector.to(batch.rl.network.device), batch.rl.model.get_output_embeddings().weight
    logits = (weight @ (norm(vector) - norm(0 * vector)).to(weight))[: len(codec.tokenizer)]
    ends = {"raises": logits.topk(TOKENS_NAMED).indices, "lowers": (-logits).topk(TOKENS_NAMED).indices}
    return {name: " ".join(repr(codec.piece(token)) for token in ids.tolist()) for name, ids in ends.items()}


def _arms(batch: Batch, found: pd.DataFrame) -> Iterator[Arm]:
    site, top = Site("residual", int(found["block"].iloc[0])), torch.tensor(np.stack(found["vector"]))
    shifts = torch.tensor(found["shift"].to_numpy(), dtype=torch.float32)
    random = torch.linalg.qr(torch.randn(top.T.shape, generator=torch.Generator().manual_seed(batch.seed))).Q.T
    for count in (count for count in COUNTS[batch.is_exact] if count <= len(top)):
        for patched, steered, basis in (
            (names.PATCHED, names.STEERED, top),
            (names.RANDOM, names.STEERED_AT_RANDOM, random),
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
    vectors, shares = torch.tensor(np.stack(found["vector"])), []
    for case in batch.cases:
        along, whole = torch.zeros(len(vectors)), 0.0
        for difference in _differences(replace(batch, cases=[case]), int(found["block"].iloc[0])):
            along, whole = along + (difference @ vectors.T).square().sum(0), whole + float(difference.square().sum())
        shares.append(pd.DataFrame({"problem": case.key, "rank": found["rank"], "share": (along / whole).numpy()}))
    arms = [*unedited(batch.base, batch.rl), *_arms(batch, found)]
    return {"directions": batch.measured(arms), "difference_shares": pd.concat(shares), **entrance_readers.judge(batch)}


DIRECTIONS = Probe(
    "directions",
    try_directions,
    of="pair",
    fit=find_directions,
    after=("attribution",),
    unless=lacks_a_map,
    tables={
        "difference_directions": "block rank share shift raises lowers vector",
        "difference_shares": "problem rank share",
        "directions": "problem kind window value pass_at_1",
        **entrance_readers.TABLES,
    },
    settings=("samples", "save_residuals"),
    requires=(ONE_SET_OF_LAYERS, VERIFIER),
    completions=lambda batch: 4 * len(COUNTS[batch.is_exact]) * batch.samples,
    cost=lambda size: size.arms(6 * len(COUNTS[size.is_exact]) * 2 / 3 + 2),
)
