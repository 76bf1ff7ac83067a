"""Residual streams at the entrance: recorded, saved, and compared between two checkpoints.

A change in the stream is carried by every later block, so a distance that grows with depth does not say which
block caused it.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from safetensors.torch import save_file
from torch import Tensor

from entrance_lens import folders
from entrance_lens.engine.prompts import role_indices
from entrance_lens.hooks import ENTRANCE, ROLES, Record, Sampling, Site, score
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.sites import EMBEDDING
from entrance_lens.probes.inputs.exact import Case, Tables, stack
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, Cost, Probe


def record_streams(checkpoint: Checkpoint, cases: Sequence[Case]) -> list[Float[Tensor, "layer _ d_model"]]:
    """For each case, the stream at its `entrance_nodes`. Layer 0 is the embedding, and layer i + 1 follows block i."""
    sites = [EMBEDDING, *(Site("residual", block) for block in range(checkpoint.network.blocks))]
    results = score(checkpoint, [case.entrance_tree for case in cases], Sampling(), record=Record(sites, ENTRANCE))
    return [torch.stack([scored.recorded[site] for site in sites]) for scored in results]


def entrance_nodes(case: Case) -> np.ndarray:
    return np.flatnonzero(np.isin(case.entrance_tree.roles, role_indices(ENTRANCE)))


def compare_streams(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case]) -> Tables:
    """`residuals`, keyed by problem, role and layer: means over the positions of that role."""
    rows = []
    for case, ours, theirs in zip(cases, record_streams(base, cases), record_streams(rl, cases), strict=True):
        ours, theirs = ours.float(), theirs.float()
        size = ours.norm(dim=-1).clamp(min=1e-12)
        measures = {
            "cosine": torch.cosine_similarity(ours, theirs, dim=-1),
            "distance": (theirs - ours).norm(dim=-1) / size,
            "norm_ratio": theirs.norm(dim=-1) / size,
        }
        roles = case.entrance_tree.roles[entrance_nodes(case)]
        rows.append(
            [
                {"role": ROLES[role].value, "layer": layer}
                | {name: float(values[layer, roles == role].mean()) for name, values in measures.items()}
                for role in np.unique(roles)
                for layer in range(len(ours))
            ]
        )
    return {"residuals": stack(cases, rows)}


def save_streams(checkpoint: Checkpoint, cases: Sequence[Case], path_of: Callable[[Case], Path]) -> Tables:
    """One safetensors file a problem, and `residual_positions`, which says what each of its positions is."""
    columns = []
    for case, streams in zip(cases, record_streams(checkpoint, cases), strict=True):
        tree, nodes = case.entrance_tree, entrance_nodes(case)
        with folders.atomic(path := path_of(case)) as partial:
            metadata = {"problem": case.key, "checkpoint": checkpoint.name, "axes": "layer position d_model"}
            save_file({"residual": streams.contiguous()}, partial, metadata)
        places = map(tree.place_of, nodes.tolist())
        columns.append(
            {
                "file": path.name,
                "position": range(len(nodes)),
                "role": [ROLES[role].value for role in tree.roles[nodes]],
                "after": [case.prompt.codec.decode(tree.stems[r].ids + tree.continuations[r][:s]) for r, s in places],
            }
        )
    return {"residual_positions": stack(cases, columns)}


RESIDUALS = Probe(
    "residuals",
    lambda batch: compare_streams(batch.base, batch.rl, batch.cases),
    of="pair",
    tables={"residuals": "problem role layer cosine distance norm_ratio"},
    settings=(),
    requires=(ONE_SET_OF_LAYERS,),
    cost=lambda size: Cost(scored=2 * size.entrances),
)
