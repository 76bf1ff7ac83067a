"""What teacher forcing gives for one tree."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from torch import Tensor

from entrance_lens.engine.packing.tree import Tree
from entrance_lens.models.network.sites import Site


@dataclass(frozen=True)
class Scored:
    """One tree's scores, on the CPU. Values past a continuation's end are 0."""

    tree: Tree
    token_logprobs: Float[Tensor, "continuation step"]
    entropies: Float[Tensor, "continuation step"]
    unreached: Bool[np.ndarray, " continuation"]
    """Whether the continuation has no position at which one of the edits acts."""
    recorded: dict[Site, Float[Tensor, "node *width"]]
    recorded_nodes: Int[np.ndarray, " node"]
    """The tree's nodes that were recorded."""

    @property
    def logprobs(self) -> Float[Tensor, " continuation"]:
        return self.token_logprobs.sum(-1)
