"""Many variants of one run in a single pass.

An edit changes nothing before its first block, and nothing at a node that does not descend from one with its role. So
the unedited run is made once. Each variant then gets copies of the nodes that it can change, which join the pass at
the variant's first block and attend to the unedited keys of all the others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from entrance_lens.engine.forward import Pass
from entrance_lens.engine.packing.forest import Forest
from entrance_lens.engine.packing.tiled_attention import Tiles, tiled
from entrance_lens.engine.plan import Donor, Plan
from entrance_lens.models.network.attention import Heads
from entrance_lens.models.network.parts import Positions
from entrance_lens.models.network.sites import Site, stream_after

LAYOUTS_KEPT = 2


class Unedited(Pass):
    """Keeps the keys of every block, and the stream wherever one of these plans joins it or a donor reads it."""

    def __init__(self, plans: Sequence[Plan], forest: Forest) -> None:
        self.forest = forest
        self.heads: dict[tuple[Any, Site], tuple[Tensor, Tensor]] = {}
        self.tiles: dict[bytes, Tiles] = {}
        """The last few that were laid out, by the nodes that they copy. A sweep's variants often change the same."""
        joins = {stream_after(plan.last_unedited) for plan in plans if plan.last_unedited >= -1}
        read = {stream_after(site.block - 1) for plan in plans for site in plan.swaps if site.block is not None}
        checkpoint, wanted = plans[0].checkpoint, any(not plan.changes_weights for plan in plans)

        def attend(owner: Any, heads: Heads) -> Tensor:
            if wanted:
                self.heads[None, owner[1]] = heads.key, heads.value
            return forest.attend(owner, heads)

        super().__init__(Plan(checkpoint, (), ()), checkpoint.network, forest.tokens, attend, joins | read)

    def keys_and_values(self, swap: Any, site: Any) -> tuple[Tensor, Tensor]:
        """Of its own attention, or of a swap's donor on its stream."""

        def capture(heads: Heads) -> Tensor:
            self.heads[donor, site] = heads.key, heads.value
            return heads.query

        if (donor := swap and swap.donor, site) not in self.heads:
            donor.network.units[site].run(self.kept[stream_after(site.block - 1)], self.positions, capture)
        return self.heads[donor, site]


class Fan(Pass):
    def __init__(
        self, plans: Sequence[Plan], changed: np.ndarray, unedited: Unedited, donors: Mapping[Donor, Pass]
    ) -> None:
        """The plans come in the order in which they join. `changed` is [plan, node]."""
        self.unedited, self.changed = unedited, changed
        self.variants, self.nodes = changed.nonzero()
        nodes, variants = torch.as_tensor(np.stack([self.nodes, self.variants]), device=unedited.forest.device)
        self.originals, self.copies = nodes, replace(unedited.tokens.take(nodes), nodes=nodes, variants=variants)
        ends = changed.sum(axis=1).cumsum().tolist()
        self.joined = {stream_after(plan.last_unedited): end for plan, end in zip(plans, ends, strict=True)}
        """After each of these sites, so many copies are running."""
        self.first = plans[0].last_unedited
        super().__init__(Plan.together(plans), plans[0].network(), self.copies, self._attend, donors=donors)

    def _start(self) -> tuple[Tensor, int]:
        site = stream_after(self.first)
        return self._finish(site, self.unedited.kept[site][:0]), self.first + 1

    def _finish(self, site: Site, output: Tensor) -> Tensor:
        if len(output) < (count := self.joined.get(site, 0)):
            self.tokens = self.copies.take(slice(count))
            self.positions = Positions(self.tokens.positions)
            output = torch.cat([output, self.unedited.kept[site][self.originals[len(output) : count]]])
        return super()._finish(site, output)

    def _attend(self, owner: Any, heads: Heads) -> Float[Tensor, "token head d_head"]:
        if self.changed.shape[0] == 1 and self.changed.all():
            return self.unedited.forest.attend(owner, heads)
        key, value = self.unedited.keys_and_values(*owner)
        return self._tiles.attend(heads, torch.cat([key, heads.key]), torch.cat([value, heads.value]))

    @cached_property
    def _tiles(self) -> Tiles:
        known, key = self.unedited.tiles, self.changed.tobytes()
        known[key] = known.pop(key) if key in known else self._lay_out()
        if len(known) > LAYOUTS_KEPT:
            del known[next(iter(known))]
        return known[key]

    def _lay_out(self) -> Tiles:
        """The keys are the forest's nodes, and then the copies."""
        forest, count = self.unedited.forest, len(self.nodes)
        node, variant = np.r_[: len(forest), self.nodes], np.r_[np.full(len(forest), -1), self.variants]
        queries, tiles = tiled(count, forest.depth).clip(max=count - 1), []
        for own in queries:
            above = forest.above(np.bincount(self.nodes[own], minlength=len(forest)) > 0)
            first, last = np.searchsorted(self.variants, self.variants[own[0]]), own[-1] + 1
            keys = np.r_[np.flatnonzero(above), len(forest) + first + np.flatnonzero(above[self.nodes[first:last]])]
            at, of = self.nodes[own, None], self.variants[own, None]
            in_force = np.where(variant[keys] < 0, ~self.changed[of, node[keys]], variant[keys] == of)
            visible = in_force & (node[keys] <= at) & (at < forest.ends[node[keys]])
            tiles.append((keys[visible.any(axis=0)], visible[:, visible.any(axis=0)]))
        width = max(len(keys) for keys, _ in tiles)
        keys = np.stack([np.pad(keys, (0, width - len(keys))) for keys, _ in tiles])
        visible = np.stack([np.pad(seen, ((0, 0), (0, width - seen.shape[1]))) for _, seen in tiles])
        at_query, at_key = forest.positions[self.nodes[queries]], forest.positions[node[keys]]
        return Tiles.of(keys, visible, at_query, at_key, forest.depth, forest.device)
