"""Weight blends, as twins of the changed sites that stand beside an untouched model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.pytorch_utils import Conv1D

from entrance_lens.models.half_precision import in_pieces, rounded_stochastically
from entrance_lens.models.parts import Network, Unit, neuron_count
from entrance_lens.models.sites import Site

KEPT = 64
"""So many are kept at least, on the CPU, so that a sweep over ranks takes one decomposition."""
ROUNDING = 1e-3
"""A difference has a low rank if that leaves out less than this share of its norm."""
_known = WeakIdKeyDictionary()
"""By one matrix and then the other: how often each has been written to, the rank that was kept, and the directions."""
_factors = WeakIdKeyDictionary()
Rule = Callable[[Tensor, Tensor, str], Tensor]
"""From a weight, the donor's and their name, the moved weight."""


class Directions(NamedTuple):
    left: Float[Tensor, "*expert row rank"]
    values: Float[Tensor, "*expert rank"]
    right: Float[Tensor, "*expert column rank"]

    def top(self, rank: int) -> "Directions":
        return Directions(*(part[..., :rank].cpu().clone() for part in self))


def decompose(difference: Float[Tensor, "*expert row column"]) -> Directions:
    """The whole of it. A difference of zero has no directions."""
    if not difference.any():
        return Directions(difference[..., :0], difference[..., 0, :0], difference.mT[..., :0])
    left, values, right = torch.linalg.svd(difference, full_matrices=False)
    return Directions(left, values, right.mT)


def top_directions(weight: Tensor, theirs: Tensor, rank: int) -> Directions:
    """Those of `theirs` minus `weight`."""
    by_other = _known.setdefault(weight, WeakIdKeyDictionary())
    versions = (weight._version, theirs._version)
    then, kept, found = by_other.get(theirs, (None, 0, None))
    if then != versions or kept < rank:
        kept = max(rank, KEPT)
        found = decompose(theirs.detach().float() - weight.detach().float()).top(kept)
        by_other[theirs] = versions, kept, found
    return found.top(rank)


def exact_factors(weight: Tensor, donor: Tensor) -> tuple[Tensor, Tensor] | None:
    """Two thin matrices whose product is `donor` minus `weight`, if there are such, as after merging an adapter."""
    by_donor = _factors.setdefault(weight, WeakIdKeyDictionary())
    versions = (weight._version, donor._version)
    if by_donor.get(donor, (None,))[0] != versions:
        by_donor[donor] = versions, _factorised((donor - weight.to(donor.device)).detach())
    return by_donor[donor][1]


def _factorised(difference: Tensor) -> tuple[Tensor, Tensor] | None:
    """Its product with a few random vectors spans its columns, if its rank is less than their number."""
    rows, columns = difference.shape
    exact = difference.float()
    most = max(1, min(2 * KEPT, rows // 4, columns // 4))
    vectors = torch.randn(columns, most, generator=torch.Generator().manual_seed(0)).to(exact.device)
    span = torch.linalg.qr(exact @ vectors).Q
    within = span.T @ exact
    allowed = ROUNDING * exact.norm()
    if (exact - span @ within).norm() > allowed:
        return None
    left, values, right = torch.linalg.svd(within, full_matrices=False)
    kept = values > allowed / most
    return (span @ left[:, kept] * values[kept]).to(difference.dtype), right[kept].to(difference.dtype)


def blend(network: Network, donor: Network, sites: Sequence[Site], alpha: float) -> Network:
    return move(network, donor, sites, partial(_between, alpha=alpha))


def _between(weight: Tensor, theirs: Tensor, name: str, alpha: float) -> Tensor:
    """An end of the way takes no memory, and no whole tensor is ever in float32."""
    if alpha in (0, 1):
        return theirs.to(weight.dtype) if alpha else weight
    pairs = zip(in_pieces(weight), in_pieces(theirs), strict=True)
    return rounded_stochastically((torch.lerp(a.float(), b.float(), alpha) for a, b in pairs), weight, name)


@contextmanager
def blended_in_place(network: Network, donor: Network, sites: Sequence[Site], alpha: float) -> Iterator[Network]:
    """For a blend that has no room beside the two checkpoints. Until it ends, the network's own tensors hold the blend.

    It yields the network as it was, with these sites' weights on the host, from where they are copied back.
    """
    on_host = {
        site: {name: weight.detach().to("cpu", copy=True) for name, weight in network.units[site].named_parameters()}
        for site in sites
    }
    try:
        for site in on_host:
            for name, (weight, theirs) in _pairs(network.units[site], donor.units[site]).items():
                weight.detach().copy_(_between(weight, theirs, f"{site}.{name}", alpha))
        yield network.replacing({site: network.units[site].with_weights(on_host[site]) for site in on_host})
    finally:
        for site, weights in on_host.items():
            for name, weight in weights.items():
                network.units[site].get_parameter(name).detach().copy_(weight)


def shift_at_random(network: Network, donor: Network, sites: Sequence[Site], alpha: float, seed: int) -> Network:
    generator = torch.Generator().manual_seed(seed)  # On the CPU, so that every device gets the same direction.

    def shifted(weight: Tensor, theirs: Tensor) -> Tensor:
        direction = torch.randn(weight.shape, generator=generator).to(weight.device)
        return weight.float() + direction * (alpha * (theirs.float() - weight.float()).norm() / direction.norm())

    return move(network, donor, sites, _rounding(shifted))


def blend_low_rank(
    network: Network, donor: Network, sites: Sequence[Site], alpha: float, rank: int, seed: int | None
) -> Network:
    generator = None if seed is None else torch.Generator().manual_seed(seed)

    def moved(weight: Tensor, theirs: Tensor) -> Tensor:
        if not is_matrices(weight):
            return weight.float()
        left, values, right = top_directions(weight, theirs, rank)
        if generator:
            left, right = (torch.linalg.qr(torch.randn(side.shape, generator=generator)).Q for side in (left, right))
        return weight.float() + alpha * (left * values[..., None, :]).to(weight.device) @ right.to(weight.device).mT

    return move(network, donor, sites, _rounding(moved))


def is_matrices(weight: Tensor) -> bool:
    """One matrix, or one for each expert. A depthwise convolution has three axes too, and one of them has length 1."""
    return weight.ndim == 2 or (weight.ndim == 3 and min(weight.shape) > 1)


def blend_neurons(
    network: Network, donor: Network, sites: Sequence[Site], alpha: float, neurons: Sequence[int]
) -> Network:
    shares: dict[int, Tensor] = {}
    for site in sites:
        mlp: Any = network.units[site]
        chosen = torch.zeros(neuron_count(mlp)).index_fill(0, torch.tensor(neurons), alpha)
        for name, projection in mlp.module.named_children():
            reads_them = name == mlp.output
            for weight in projection.parameters():
                if weight.ndim == 2:
                    axis = int(reads_them != isinstance(projection, Conv1D))
                    shares[id(weight)] = chosen.repeat(weight.shape[axis] // len(chosen)).unsqueeze(1 - axis)
                elif not reads_them:
                    shares[id(weight)] = chosen.repeat(len(weight) // len(chosen))

    def moved(weight: Tensor, theirs: Tensor) -> Tensor:
        share = shares.get(id(weight), torch.zeros(()))
        return torch.lerp(weight.float(), theirs.float(), share.to(weight.device))

    return move(network, donor, sites, _rounding(moved))


def _rounding(in_float32: Callable[[Tensor, Tensor], Tensor]) -> Rule:
    return lambda weight, theirs, name: rounded_stochastically(in_pieces(in_float32(weight, theirs)), weight, name)


@torch.no_grad()
def move(network: Network, donor: Network, sites: Sequence[Site], rule: Rule) -> Network:
    """The network with each weight of these sites moved by the rule.

    A weight that both checkpoints tie to another site's is moved once and stays tied.
    """
    moved: dict[tuple[int, int], Tensor] = {}
    for site in dict.fromkeys(sites):
        for name, (weight, theirs) in _pairs(network.units[site], donor.units[site]).items():
            if (id(weight), id(theirs)) not in moved:
                moved[id(weight), id(theirs)] = rule(weight, theirs, f"{site}.{name}")

    twins: dict[Site, Unit] = {}
    for site, unit in network.units.items():
        if site.block is None or site in sites:
            named = _pairs(unit, donor.units[site]).items()
            weights = {name: moved.get((id(weight), id(theirs)), weight) for name, (weight, theirs) in named}
            if any((id(weight), id(theirs)) in moved for _, (weight, theirs) in named):
                twins[site] = unit.with_weights(weights)
    return network.replacing(twins)


def _pairs(unit: Unit, donor: Unit) -> dict[str, tuple[Tensor, Tensor]]:
    return {name: (weight, donor.get_parameter(name)) for name, weight in unit.named_parameters()}
