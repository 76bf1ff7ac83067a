"""Attention over packed trees, a tile of queries at a time, each against the few keys that it can see."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from entrance_lens.models.network.attention import Heads, attend

MIN_TILE = 32
KEY_MULTIPLE = 16
"""A tile's keys are padded to this. On a CPU, PyTorch's kernel takes up to twice as long where some are left over."""


def tiled(count: int, depth: int) -> Int[np.ndarray, "tile query"]:
    """Consecutive tokens. The last tile runs past the end."""
    size = min(count, max(MIN_TILE, depth // 2))
    return np.arange(-(-count // size) * size).reshape(-1, size)


def without_a_table_of_scores(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Masked attention by CUDA's memory-efficient kernel, which wants a key for every query head.

    With grouped keys torch would take its plain kernel, which holds every score at once, or cuDNN's, which is built
    anew for each shape. The plain one remains for heads of a width that the efficient one refuses.
    """
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)


@dataclass(frozen=True)
class Tiles:
    keys: Int[Tensor, "tile key"]
    visible: Bool[Tensor, "tile query key"]
    distances: Int[Tensor, "tile query key"]
    positions: Int[Tensor, "tile key"]
    depth: int
    """The length of the longest sequence."""
    masks: dict[object, Tensor] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        keys: np.ndarray,
        visible: np.ndarray,
        at_query: np.ndarray,
        at_key: np.ndarray,
        depth: int,
        device: torch.device,
    ) -> "Tiles":
        """`at_query` and `at_key` are positions in their own sequences."""
        padding = (0, -keys.shape[1] % KEY_MULTIPLE)
        keys, visible, at_key = (np.pad(x, [(0, 0)] * (x.ndim - 1) + [padding]) for x in (keys, visible, at_key))
        distances = at_query[:, :, None].astype(np.int32) - at_key[:, None, :].astype(np.int32)
        moved = partial(torch.as_tensor, device=device)
        return cls(moved(keys), moved(visible), moved(distances), moved(at_key), depth)

    def attend(
        self, heads: Heads, keys: Float[Tensor, "known kv_head d_head"], values: Float[Tensor, "known kv_head d_head"]
    ) -> Float[Tensor, "token head d_head"]:
        """The queries may be the first ones only, and so may the keys, if they are all that those can see."""
        count, size = len(heads.query), self.visible.shape[1]
        used = -(-count // size)
        places = self.keys[:used].clamp(max=len(keys) - 1)
        padded = torch.nn.functional.pad(heads.query, (0, 0, 0, 0, 0, used * size - count))
        query = padded.unflatten(0, (used, size)).transpose(1, 2)
        key, value = (
            x.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2) for x in (keys, values)
        )
        if (kind := (heads.window, query.dtype)) not in self.masks:
            seen = self.visible & heads.within_window(self.distances)
            self.masks[kind] = torch.where(seen, 0, torch.finfo(query.dtype).min).to(query.dtype)
        mask = self.masks[kind][:used]
        if heads.at_pattern:
            mixed = self._through_pattern(heads, query, key, value, mask == 0)
        elif heads.softcap:
            mixed = attend(heads, query, key, value, mask == 0)
        elif query.is_cuda:
            mixed = without_a_table_of_scores(query, key, value, mask[:, None], heads.scale)
        else:
            grouped = key.shape[1] != query.shape[1]
            mixed = scaled_dot_product_attention(
                query, key, value, mask[:, None], scale=heads.scale, enable_gqa=grouped
            )
        return rearrange(mixed, "tile head node d -> (tile node) head d")[:count]

    def _through_pattern(self, heads: Heads, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
        """Plain attention, with the weights laid out by position in between. Weight on a hidden key is dropped."""
        assert heads.at_pattern
        key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
        weights = heads.logits(query @ key.mT, visible[:, None]).softmax(-1)
        places = self.positions[: len(query), None, None].expand_as(weights)
        by_position = weights.new_zeros(*weights.shape[:3], self.depth).scatter_add(3, places, weights)
        rows, count = rearrange(by_position, "tile head node key -> (tile node) head key"), len(heads.query)
        rows = torch.cat([heads.at_pattern(rows[:count]), rows[count:]])
        weights = rearrange(rows, "(tile node) head key -> tile head node key", tile=len(query)).gather(3, places)
        return (weights * visible[:, None]).to(value.dtype) @ value
