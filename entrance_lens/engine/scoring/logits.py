"""Which of a forest's nodes need logits, and which entries of those logits are wanted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recomputed

from entrance_lens.engine.distribution import entropy, next_token
from entrance_lens.engine.forward import Pass
from entrance_lens.engine.packing.tree import Tree
from entrance_lens.models.network.sites import UNEMBEDDING, Site
from entrance_lens.tasks.format import Sampling


class Edges:
    """An edge is a node and a token that it predicts. They are sorted by node."""

    def __init__(self, trees: Sequence[Tree], places: Sequence[np.ndarray]) -> None:
        pairs = [
            (place[tree.predictors] << 32 | tree.targets).ravel() for tree, place in zip(trees, places, strict=True)
        ]
        unique, inverse = np.unique(np.concatenate(pairs), return_inverse=True)
        self.nodes, self.tokens = unique >> 32, unique & 0xFFFFFFFF
        parts = np.split(inverse, np.cumsum(list(map(len, pairs)))[:-1])
        self.of_tree = [torch.as_tensor(p.reshape(t.targets.shape)) for p, t in zip(parts, trees, strict=True)]
        """For each tree, [continuation, step]: the index of its edge."""


def by_rows(nodes: np.ndarray, most: int) -> Iterator[tuple[np.ndarray, np.ndarray, slice]]:
    """At most so many of the sorted edges' nodes at a time, with each edge's place among them, and those edges."""
    distinct, inverse = np.unique(nodes, return_inverse=True)
    for start in range(0, len(distinct), most):
        edges = slice(*np.searchsorted(inverse, [start, start + most]))
        yield distinct[start : start + most], inverse[edges] - start, edges


@dataclass(frozen=True)
class Reader:
    """Makes logits for a few tokens at a time, and keeps none of them unless they are recorded."""

    sampling: Sampling
    rows_at_once: int
    recompute: bool = False

    def scores(self, done: Pass, rows: np.ndarray, tokens: np.ndarray) -> Float[Tensor, "2 edge"]:
        """On the CPU, each token's log-probability after its row, and the row's entropy. The rows are sorted."""

        def read(own: Tensor, row_of: Tensor, token: Tensor) -> Tensor:
            logits = done.read(own)[UNEMBEDDING]
            table = next_token(logits, done.tokens.roles[own], self.sampling, done.plan.temperatures)
            return torch.stack([table.of(row_of, token), entropy(table.logprobs.detach())[row_of]])

        parts = [torch.zeros(2, 0, device=done.stream.device)]
        for distinct, row_of, edges in by_rows(rows, self.rows_at_once):
            given = (distinct, row_of, tokens[edges])
            tensors = [torch.as_tensor(array, device=done.stream.device) for array in given]
            parts.append(recomputed(read, *tensors, use_reentrant=False) if self.recompute else read(*tensors))
        return torch.cat(parts, dim=1).cpu()

    def activations(self, done: Pass, rows: np.ndarray, sites: Sequence[Site]) -> dict[Site, Tensor]:
        chosen = torch.as_tensor(rows, device=done.stream.device)
        found = {site: done.kept[site][chosen].cpu() for site in sites if site in done.kept}
        if later := [site for site in sites if site not in found]:
            outputs = (done.read(part, logits=UNEMBEDDING in later) for part in chosen.split(self.rows_at_once))
            parts = [[output[site].cpu() for site in later] for output in outputs]
            found |= {site: torch.cat(own) for site, own in zip(later, zip(*parts, strict=True), strict=True)}
        return found
