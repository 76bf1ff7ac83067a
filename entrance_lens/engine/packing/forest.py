"""Several trees packed into one row of tokens with no padding, and attention over them.

A mask over the whole row would be quadratic in its length. But in depth-first order, the only earlier nodes
that a run of nodes can see are the ancestors of its first node. So attention goes tile by tile, each tile
against itself and those ancestors, and its cost is linear in the number of nodes.
"""

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from entrance_lens.engine.packing.tiled_attention import Tiles, tiled
from entrance_lens.engine.packing.tree import Tree
from entrance_lens.models.network.attention import Heads
from entrance_lens.tasks.roles import ROLES, Role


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

    def take(self, rows: Int[Tensor, " row"] | slice) -> "Tokens":
        return Tokens(**{name: column[rows] for name, column in vars(self).items() if column is not None})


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

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens(
            *torch.as_tensor(np.stack([self.ids, self.positions, self.roles, self.prompts]), device=self.device)
        )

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
        return Forest(self.device, *(column[kept] for column in columns))

    @cached_property
    def _tiles(self) -> Tiles:
        queries = tiled(len(self), self.depth)
        generations = [self.parents[queries[:, 0]]]
        while (generations[-1] >= 0).any():
            generations.append(np.where(generations[-1] < 0, -1, self.parents[generations[-1]]))
        keys = np.concatenate([np.stack(generations, axis=1)[:, :-1], queries], axis=1)
        real = (keys >= 0) & (keys < len(self))
        queries, keys = queries.clip(max=len(self) - 1), keys.clip(0, len(self) - 1)
        query, key = queries[:, :, None], keys[:, None, :]
        visible = real[:, None, :] & (key <= query) & (query < self.ends[key])
        return Tiles.of(keys, visible, self.positions[queries], self.positions[keys], self.depth, self.device)

    def attend(self, owner: Hashable, heads: Heads) -> Float[Tensor, "token head d_head"]:
        return self._tiles.attend(heads, heads.key, heads.value)


def pack(
    trees: Sequence[Tree], indices: Sequence[int], device: torch.device, shared: int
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
    return Forest(device, *columns), places


def common_start(trees: Sequence[Tree]) -> int:
    """How many tokens all the prompts begin with, such as a system message or worked examples."""
    columns = zip(*(tree.prompt.ids[:-1] for tree in trees), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
