"""Several trees packed into one row of tokens with no padding, and attention over them.

A mask over the whole row would be quadratic in its length. But in depth-first order, the only earlier nodes
that a run of nodes can see are the ancestors of its first node. So attention goes tile by tile, each tile
against itself and those ancestors, and its cost is linear in the number of nodes.

A tile's own mask is still quadratic in the depth. So a deep forest goes strand by strand, with no mask where it can. A
strand is a run of nodes in which each is the child of the one before.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from entrance_lens.engine.tree import Tree
from entrance_lens.models.parts import Heads, attend
from entrance_lens.tasks.roles import ROLES, Role

MIN_TILE = 32
DEEP = 512
"""From so many positions on, a forest goes by strands, unless those are many and short. It is also the most queries
that share one mask there."""
VERY_DEEP = 4096
"""From so many on, it always does."""
KEY_MULTIPLE = 16
"""A tile's keys are padded to this. On a CPU, PyTorch's kernel takes up to twice as long where some are left over."""


def tiled(count: int, depth: int) -> Int[np.ndarray, "tile query"]:
    """Consecutive tokens. The last tile runs past the end."""
    size = min(count, max(MIN_TILE, depth // 2))
    return np.arange(-(-count // size) * size).reshape(-1, size)


def without_a_table_of_scores(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Attention by a fused kernel. With no mask it is causal.

    On CUDA each query head gets keys of its own. With grouped keys torch would take its plain kernel, which holds every
    score at once, or cuDNN's, which is built anew for each shape. The plain one remains for odd widths of head.
    """
    group = query.shape[1] // key.shape[1]
    kernel = partial(scaled_dot_product_attention, attn_mask=mask, is_causal=mask is None, scale=scale)
    if not query.is_cuda:
        return kernel(query, key, value, enable_gqa=group > 1)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return kernel(query, key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1))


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
        count = len(heads.query)
        size = self.visible.shape[1]
        used = -(-count // size)
        places = self.keys[:used].clamp(max=len(keys) - 1)
        padded = pad(heads.query, (0, 0, 0, 0, 0, used * size - count))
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
        else:
            mixed = without_a_table_of_scores(query, key, value, mask[:, None], heads.scale)
        return rearrange(mixed, "tile head node d -> (tile node) head d")[:count]

    def _through_pattern(self, heads: Heads, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
        """Plain attention, with the weights laid out by position in between. Weight on a hidden key is dropped."""
        assert heads.at_pattern
        key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
        weights = heads.logits(query @ key.mT, visible[:, None]).softmax(-1)
        places = self.positions[: len(query), None, None].expand_as(weights)
        by_position = weights.new_zeros(*weights.shape[:3], self.depth).scatter_add(3, places, weights)
        rows = rearrange(by_position, "tile head node key -> (tile node) head key")
        count = len(heads.query)
        rows = torch.cat([heads.at_pattern(rows[:count]), rows[count:]])
        weights = rearrange(rows, "(tile node) head key -> tile head node key", tile=len(query)).gather(3, places)
        return (weights * visible[:, None]).to(value.dtype) @ value


@dataclass(frozen=True)
class Strand:
    length: int
    ancestors: Int[Tensor, " position"]

    def attend(self, heads: Heads, query: Tensor, key: Tensor, value: Tensor) -> Float[Tensor, "node head d_head"]:
        """From all nodes' heads, and the strand's own rows of them."""
        before = len(self.ancestors)
        if before:
            key = torch.cat([heads.key.index_select(0, self.ancestors), key])
            value = torch.cat([heads.value.index_select(0, self.ancestors), value])
        query, key, value = (rearrange(x, "t h d -> 1 h t d") for x in (query, key, value))
        sees_all_before = not heads.softcap and key.shape[2] <= (heads.window or math.inf)
        if sees_all_before and before <= self.length:
            # The causal kernel wants a query for every key. Those of the ancestors are zeros, and are thrown away.
            padded = pad(query, (0, 0, before, 0)) if before else query
            mixed = without_a_table_of_scores(padded, key, value, None, heads.scale)[:, :, before:]
        else:
            size = MIN_TILE if heads.softcap else DEEP  # Under a soft cap every head's scores are held.
            parts = enumerate(query.split(size, dim=2))
            mixed = torch.cat([_masked(heads, part, key, value, before + size * i) for i, part in parts], dim=2)
        return rearrange(mixed, "1 h t d -> t h d")


def _masked(heads: Heads, query: Tensor, key: Tensor, value: Tensor, first: int) -> Tensor:
    """Attention within one sequence, for the queries from the position `first` on."""
    stop = first + query.shape[2]
    start = max(0, first + 1 - heads.window) if heads.window else 0
    key, value = (x[:, :, start:stop] for x in (key, value))
    distance = torch.arange(first, stop, device=key.device)[:, None] - torch.arange(start, stop, device=key.device)
    visible = (distance >= 0) & heads.within_window(distance)
    if heads.softcap:
        return attend(heads, query, key, value, visible[None])
    return without_a_table_of_scores(query, key, value, visible, heads.scale)


@dataclass(frozen=True)
class Tokens:
    """The tokens of one forward pass."""

    ids: Int[Tensor, " token"]
    positions: Int[Tensor, " token"]
    roles: Int[Tensor, " token"]
    prompts: Int[Tensor, " token"]
    """Which of the call's prompts each token belongs to."""
    nodes: Int[Tensor, " token"] | None = None
    """Where they are copies: the forest's node that each is a copy of, and the variant that it is for."""
    variants: Int[Tensor, " token"] | None = None
    samples: Int[Tensor, " token"] | None = None
    """Where tokens are about to be drawn: how many samples draw one after each."""
    are_long: bool = False
    """Whether their sequences exceed LongRoPE's short context."""

    @classmethod
    def of(cls, columns: Int[np.ndarray, "4 token"], device: torch.device, *, are_long: bool = False) -> "Tokens":
        ids, positions, roles, prompts = torch.as_tensor(columns, device=device)
        return cls(ids, positions, roles, prompts, are_long=are_long)

    def take(self, rows: Int[Tensor, " row"] | slice) -> "Tokens":
        taken: dict[str, Any] = {name: column[rows] for name, column in vars(self).items() if torch.is_tensor(column)}
        return replace(self, **taken)


@dataclass(frozen=True)
class Forest:
    """In depth-first order: node j is an ancestor of node i, or i itself, exactly if j <= i < ends[j]."""

    device: torch.device
    ids: np.ndarray
    positions: np.ndarray
    roles: np.ndarray
    prompts: np.ndarray
    parents: np.ndarray
    ends: np.ndarray
    are_long: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def tokens(self) -> Tokens:
        columns = np.stack([self.ids, self.positions, self.roles, self.prompts])
        return Tokens.of(columns, self.device, are_long=self.are_long)

    @property
    def depth(self) -> int:
        return int(self.positions.max()) + 1

    def has_role(self, roles: Collection[Role]) -> Bool[np.ndarray, " node"]:
        return np.array([role in roles for role in ROLES])[self.roles]

    def below(self, chosen: Bool[np.ndarray, " node"]) -> Bool[np.ndarray, " node"]:
        """These nodes and their descendants."""
        return np.maximum.accumulate(np.where(chosen, self.ends, 0)) > np.arange(len(self))

    def above(self, chosen: Bool[np.ndarray, " node"]) -> Bool[np.ndarray, " node"]:
        """These nodes and their ancestors."""
        before = np.append(0, chosen.cumsum())
        return before[self.ends] > before[:-1]

    def only(self, kept: Bool[np.ndarray, " node"]) -> "Forest":
        """The nodes must include their ancestors."""
        place = np.append(0, kept.cumsum())
        parents = np.where(self.parents < 0, -1, place[self.parents])
        columns = (self.ids, self.positions, self.roles, self.prompts, parents, place[self.ends])
        return replace(Forest(self.device, *(column[kept] for column in columns)), are_long=self.are_long)

    def path_to(self, node: int) -> Int[np.ndarray, " position"]:
        """Its ancestors, and then itself."""
        return np.flatnonzero(self.ends[: node + 1] > node)

    @cached_property
    def _strands(self) -> list[Strand]:
        """Empty where tiles suit the forest better."""
        starts = np.flatnonzero((self.parents != np.arange(len(self)) - 1) | (self.parents < 0)).tolist()
        if self.depth < VERY_DEEP and (self.depth < DEEP or len(self) < MIN_TILE * len(starts)):
            return []
        return [
            Strand(stop - start, torch.as_tensor(self.path_to(start)[:-1], device=self.device))
            for start, stop in itertools.pairwise([*starts, len(self)])
        ]

    @cached_property
    def _tiles(self) -> Tiles:
        queries = tiled(len(self), self.depth)
        generations = [self.parents[queries[:, 0]]]
        while (generations[-1] >= 0).any():
            generations.append(np.where(generations[-1] < 0, -1, self.parents[generations[-1]]))
        keys = np.concatenate([np.stack(generations, axis=1)[:, :-1], queries], axis=1)
        real = (keys >= 0) & (keys < len(self))
        queries = queries.clip(max=len(self) - 1)
        keys = keys.clip(0, len(self) - 1)
        query = queries[:, :, None]
        key = keys[:, None, :]
        visible = real[:, None, :] & (key <= query) & (query < self.ends[key])
        return Tiles.of(keys, visible, self.positions[queries], self.positions[keys], self.depth, self.device)

    def attend(self, owner: Hashable, heads: Heads) -> Float[Tensor, "token head d_head"]:
        if heads.at_pattern or not self._strands:
            return self._tiles.attend(heads, heads.key, heads.value)
        lengths = [strand.length for strand in self._strands]
        own = zip(*(x.split(lengths) for x in (heads.query, heads.key, heads.value)), strict=True)
        mixed = [strand.attend(heads, *parts) for strand, parts in zip(self._strands, own, strict=True)]
        return mixed[0] if len(mixed) == 1 else torch.cat(mixed)


def pack(
    trees: Sequence[Tree], indices: Sequence[int], device: torch.device, shared: int, *, are_long: bool = False
) -> tuple[Forest, list[np.ndarray]]:
    """The forest, and for each tree its nodes' places in it. All trees have their first `shared` nodes in common.

    `indices` gives each tree's place among the prompts of the engine call.
    """
    starts = np.cumsum([0, *(len(tree) - shared for tree in trees)])
    places = [np.r_[:shared, shared + start : len(tree) + start] for tree, start in zip(trees, starts, strict=False)]
    columns = np.empty((6, shared + starts[-1]), dtype=np.int64)
    for tree, index, place, start in zip(trees, indices, places, starts, strict=False):
        parents = np.where(tree.parents < 0, -1, place[tree.parents])
        columns[:, place] = tree.ids, tree.positions, tree.roles, np.full(len(tree), index), parents, tree.ends + start
    return replace(Forest(device, *columns), are_long=are_long), places


def common_start(trees: Sequence[Tree]) -> int:
    """How many tokens all the prompts begin with, such as a system message or worked examples."""
    columns = zip(*(tree.prompt.ids[:-1] for tree in trees), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
