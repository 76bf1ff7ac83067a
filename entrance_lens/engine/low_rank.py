"""The difference between two weight matrices in a low rank, kept for as long as both live."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

KEPT = 64
"""So many are kept at least, on the CPU, so that a sweep over ranks takes one decomposition."""
ROUNDING = 1e-3
"""A difference has a low rank if that leaves out less than this share of its norm."""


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


_factors = WeakIdKeyDictionary()


def exact_factors(weight: Tensor, donor: Tensor) -> tuple[Tensor, Tensor] | None:
    """Two thin matrices whose product is `donor` minus `weight`, if there are such, as after merging an adapter."""
    by_donor, versions = _factors.setdefault(weight, WeakIdKeyDictionary()), (weight._version, donor._version)
    if by_donor.get(donor, (None,))[0] != versions:
        by_donor[donor] = versions, _factorised((donor - weight).detach())
    return by_donor[donor][1]


def _factorised(difference: Tensor) -> tuple[Tensor, Tensor] | None:
    """Its product with a few random vectors spans its columns, if its rank is less than their number."""
    rows, columns = difference.shape
    exact, most = difference.float(), max(1, min(2 * KEPT, rows // 4, columns // 4))
    vectors = torch.randn(columns, most, generator=torch.Generator().manual_seed(0)).to(exact.device)
    span = torch.linalg.qr(exact @ vectors).Q
    within, allowed = span.T @ exact, ROUNDING * exact.norm()
    if (exact - span @ within).norm() > allowed:
        return None
    left, values, right = torch.linalg.svd(within, full_matrices=False)
    kept = values > allowed / most
    return (span @ left[:, kept] * values[kept]).to(difference.dtype), right[kept].to(difference.dtype)
