"""The top singular directions of the difference between two weight matrices, kept for as long as both live."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

KEPT = 64
"""So many are kept at least, on the CPU, so that a sweep over ranks takes one decomposition."""


class Directions(NamedTuple):
    left: Float[Tensor, "row rank"]
    values: Float[Tensor, " rank"]
    right: Float[Tensor, "column rank"]

    def top(self, rank: int) -> "Directions":
        return Directions(*(part[..., :rank].cpu().clone() for part in self))


_known = WeakIdKeyDictionary()
"""By one matrix and then the other: how often each has been written to, the rank that was kept, and the directions."""


def decompose(difference: Float[Tensor, "row column"]) -> Directions:
    """The whole of it. A difference of zero has no directions."""
    if not difference.any():
        return Directions(difference[:, :0], difference[0, :0], difference.T[:, :0])
    left, values, right = torch.linalg.svd(difference, full_matrices=False)
    return Directions(left, values, right.T)


def top_directions(own: Tensor, theirs: Tensor, rank: int) -> Directions:
    """Those of `theirs` minus `own`."""
    by_other, versions = _known.setdefault(own, WeakIdKeyDictionary()), (own._version, theirs._version)
    then, kept, found = by_other.get(theirs, (None, 0, None))
    if then != versions or kept < rank:
        kept = max(rank, KEPT)
        found = decompose(theirs.detach().float() - own.detach().float()).top(kept)
        by_other[theirs] = versions, kept, found
    return found.top(rank)
