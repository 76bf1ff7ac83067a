"""Scores under many sets of edits: the unedited run once, and then what each set changes, in as few passes as fit.

An edit changes nothing before its first block, and nothing at a node that does not descend from one with its role. So
the unedited run is made once. Each variant then gets copies of the nodes that it can change, which join the pass at
the variant's first block and attend to the unedited keys of all the others.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recomputed

from entrance_lens.engine.distribution import entropy, next_token
from entrance_lens.engine.forest import Forest, Tiles, tiled
from entrance_lens.engine.forward import Pass, donor_passes
from entrance_lens.engine.plan import Donor, Plan
from entrance_lens.engine.tree import Tree
from entrance_lens.models.parts import Heads, Positions
from entrance_lens.models.sites import UNEMBEDDING, Site, stream_after
from entrance_lens.tasks.format import Sampling

LAYOUTS_KEPT = 2


class Edges:
    """An edge is a node and a token that it predicts. They are sorted by node."""

    def __init__(self, trees: Sequence[Tree], places: Sequence[np.ndarray]) -> None:
        pairs = [
            (place[tree.predictors] << 32 | tree.targets).ravel() for tree, place in zip(trees, places, strict=True)
        ]
        unique, inverse = np.unique(np.concatenate(pairs), return_inverse=True)
        self.nodes = unique >> 32
        self.tokens = unique & 0xFFFFFFFF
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

        def read(of_rows: Tensor, row_of: Tensor, token: Tensor) -> Tensor:
            logits = done.read(of_rows)[UNEMBEDDING]
            table = next_token(logits, self.sampling, done.temperatures(of_rows, self.sampling.temperature))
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
            found |= {site: torch.cat(pieces) for site, pieces in zip(later, zip(*parts, strict=True), strict=True)}
        return found


class Unedited(Pass):
    """Keeps the keys of every block, and the stream wherever one of these plans joins it or a donor reads it."""

    def __init__(self, plans: Sequence[Plan], forest: Forest) -> None:
        self.forest = forest
        self.heads: dict[tuple[Any, Site], tuple[Tensor, Tensor]] = {}
        self.tiles: dict[bytes, Tiles] = {}
        """The last few that were laid out, by the nodes that they copy. A sweep's variants often change the same."""
        joins = {stream_after(plan.last_unedited) for plan in plans if plan.last_unedited >= -1}
        read = {stream_after(site.block - 1) for plan in plans for site in plan.swaps if site.block is not None}
        checkpoint = plans[0].checkpoint
        wanted = any(not plan.changes_weights for plan in plans)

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
        self.unedited = unedited
        self.changed = changed
        self.variants, self.nodes = changed.nonzero()
        nodes, variants = torch.as_tensor(np.stack([self.nodes, self.variants]), device=unedited.forest.device)
        self.originals = nodes
        self.copies = replace(unedited.tokens.take(nodes), nodes=nodes, variants=variants)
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
            self.positions = Positions(self.tokens.positions, self.tokens.are_long)
            output = torch.cat([output, self.unedited.kept[site][self.originals[len(output) : count]]])
        return super()._finish(site, output)

    def _attend(self, owner: Any, heads: Heads) -> Float[Tensor, "token head d_head"]:
        if self.changed.shape[0] == 1 and self.changed.all():
            return self.unedited.forest.attend(owner, heads)
        key, value = self.unedited.keys_and_values(*owner)
        return self._tiles.attend(heads, torch.cat([key, heads.key]), torch.cat([value, heads.value]))

    @cached_property
    def _tiles(self) -> Tiles:
        known = self.unedited.tiles
        key = self.changed.tobytes()
        known[key] = known.pop(key) if key in known else self._lay_out()
        if len(known) > LAYOUTS_KEPT:
            del known[next(iter(known))]
        return known[key]

    def _lay_out(self) -> Tiles:
        """The keys are the forest's nodes, and then the copies."""
        forest = self.unedited.forest
        count = len(self.nodes)
        node = np.r_[: len(forest), self.nodes]
        variant = np.r_[np.full(len(forest), -1), self.variants]
        queries = tiled(count, forest.depth).clip(max=count - 1)
        tiles = []
        for tile_queries in queries:
            above = forest.above(np.bincount(self.nodes[tile_queries], minlength=len(forest)) > 0)
            first = np.searchsorted(self.variants, self.variants[tile_queries[0]])
            last = tile_queries[-1] + 1
            keys = np.r_[np.flatnonzero(above), len(forest) + first + np.flatnonzero(above[self.nodes[first:last]])]
            at = self.nodes[tile_queries, None]
            of = self.variants[tile_queries, None]
            in_force = np.where(variant[keys] < 0, ~self.changed[of, node[keys]], variant[keys] == of)
            visible = in_force & (node[keys] <= at) & (at < forest.ends[node[keys]])
            tiles.append((keys[visible.any(axis=0)], visible[:, visible.any(axis=0)]))
        width = max(len(keys) for keys, _ in tiles)
        keys = np.stack([np.pad(keys, (0, width - len(keys))) for keys, _ in tiles])
        visible = np.stack([np.pad(seen, ((0, 0), (0, width - seen.shape[1]))) for _, seen in tiles])
        at_query = forest.positions[self.nodes[queries]]
        at_key = forest.positions[node[keys]]
        return Tiles.of(keys, visible, at_query, at_key, forest.depth, forest.device)


def swept_scores(plans: Sequence[Plan], forest: Forest, edges: Edges, reader: Reader, tokens: int) -> list[Tensor]:
    """Each plan's scores: the unedited ones, with those of the nodes that it changes made again."""
    donors = donor_passes(plans, forest)
    unedited = Unedited(plans, forest)
    plain = reader.scores(unedited, edges.nodes, edges.tokens)
    changed = np.stack([plan.changes(forest) for plan in plans])
    results = [plain] * len(plans)
    for group in _groups(plans, changed.sum(axis=1).tolist(), tokens):
        is_changed = changed[group]
        first = plans[group[0]]
        variants, wanted = is_changed[:, edges.nodes].nonzero()
        copies = (is_changed.cumsum().reshape(is_changed.shape) - 1)[variants, edges.nodes[wanted]]
        if first.last_unedited < -1:
            done = Pass(first, first.network(), forest.tokens, forest.attend, donors=donors)
            copies = edges.nodes[wanted]
        else:
            done = Fan([plans[index] for index in group], is_changed, unedited, donors)
        scores = reader.scores(done, copies, edges.tokens[wanted])
        del done  # With its blended weights, before the next ones are made.
        for place, index in enumerate(group):
            results[index] = plain.clone()
            results[index][:, wanted[variants == place]] = scores[:, variants == place]
    return results


def _groups(plans: Sequence[Plan], sizes: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Plans that only patch run together, as far as the budget goes."""
    group = list[int]()
    total = 0
    for index in sorted(np.flatnonzero(sizes).tolist(), key=lambda index: plans[index].last_unedited):
        if not plans[index].only_patches:
            yield [index]
            continue
        if group and total + sizes[index] > tokens:
            yield group
            group = []
            total = 0
        group.append(index)
        total += sizes[index]
    if group:
        yield group
