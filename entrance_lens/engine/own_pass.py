"""A pass through a model's own forward method and cache, under the same plan as any other.

The model reads a batch of padded rows, and edits act on the packed tokens. Its blocks run as shallow twins, so nothing
is attached to it. A site's activation is what its last module returns for attention, and the rest of the block's change
to the stream for the MLP.
"""

import copy
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint as recomputed
from transformers import Cache

from entrance_lens.engine.cache import Feed, cheapest_mode
from entrance_lens.engine.edits import Gates, ModuleSwap
from entrance_lens.engine.forest import Forest, Tokens
from entrance_lens.engine.forward import Attention, Pass, as_read_by, no_attention
from entrance_lens.engine.gated import Gated
from entrance_lens.engine.plan import Donor, Plan
from entrance_lens.engine.tree import Tree
from entrance_lens.models.own_forward import OwnNetwork, modules_of
from entrance_lens.models.parts import Network, first_output, with_children, with_forward
from entrance_lens.models.sites import EMBEDDING, Site, block_sites

Swap = ModuleSwap | Gates


@dataclass(frozen=True)
class Rows:
    """Packed tokens as a batch. A token that several rows share is computed in each."""

    tokens: Int[Tensor, "row column"]
    firsts: Int[Tensor, " token"]
    """Where each token first stands, in the flattened batch."""
    mask: Tensor | None = None
    """Without one the padding is on the right, where no token sees it."""
    caches: dict[Hashable, Cache] | None = None
    """By whose they are, if they are kept."""
    donor: Donor | None = None

    @classmethod
    def of(cls, paths: Sequence[np.ndarray], device: torch.device, *, cached: bool = False) -> "Rows":
        """Cached rows are padded on the left, so that they all go on in one column."""
        lengths = np.array(list(map(len, paths)))
        columns = np.arange(lengths.max())
        is_real = (columns[::-1] if cached else columns) < lengths[:, None]
        tokens = np.zeros(is_real.shape, dtype=np.int64)
        tokens[is_real] = np.concatenate(paths)
        firsts = np.flatnonzero(is_real)[np.unique(tokens[is_real], return_index=True)[1]]
        moved = partial(torch.as_tensor, device=device)
        return cls(moved(tokens), moved(firsts), *((moved(is_real).long(), {}) if cached else (None, None)))

    def packed(self, values: Float[Tensor, "row column *width"]) -> Float[Tensor, "token *width"]:
        return values.flatten(0, 1).index_select(0, self.firsts)

    def cache(self, swap: Swap | None, network: OwnNetwork) -> Cache | None:
        if self.caches is None:
            return None
        if (self.donor, swap) not in self.caches:
            self.caches[self.donor, swap] = network.new_cache()
        return self.caches[self.donor, swap]


class _AllReturned(Exception):
    """Ends a block's run once the modules that are wanted have run."""


class OwnPass(Pass):
    network: OwnNetwork

    def __init__(
        self, plan: Plan, network: Network, tokens: Tokens, rows: Rows, keep: Collection[Site] = (), **options: Any
    ) -> None:
        """Making it runs it, after each checkpoint that a patch takes values from. `options` are those of a `Pass`."""
        self.rows = rows
        self._shared: dict[tuple[Swap, int], dict[Any, Any]] = {}
        donors = {}
        for donor, sites in plan.donors.items():
            checkpoint, as_read = as_read_by(donor, tokens)
            donors[donor] = OwnPass(
                Plan(checkpoint, (), ()), checkpoint.network, as_read, replace(rows, donor=donor), sites
            )
        super().__init__(plan, network, tokens, no_attention, keep, donors=donors, **options)

    def _through_blocks(self, attention: Attention, end: int, *, recompute: bool) -> Float[Tensor, "token d_model"]:
        """The model brings its own attention, and cannot stop early, so `attention` and `end` go unused."""
        network = self.network
        last_streams: list[Tensor] = []

        def run(index: int, block: nn.Module, stream: Tensor, *args: Any, **kwargs: Any) -> Any:
            def edited(stream: Tensor) -> Any:
                return self._block(index, block, stream, args, kwargs)

            stream = stream if index else self._at(EMBEDDING, stream)
            output = recomputed(edited, stream, use_reentrant=False) if recompute else edited(stream)
            last_streams[:] = [first_output(output)]
            return output

        blocks = network.body.get_submodule(network.blocks_name)
        twins = [with_forward(block, partial(run, index, block)) for index, block in enumerate(blocks)]
        children = self._embedding() | {network.blocks_name: nn.ModuleList(twins)}
        network.run(self.tokens.ids[self.rows.tokens], self.rows.mask, self.rows.cache(None, network), children)
        return self.rows.packed(last_streams[0]).to(network.dtype)

    def _embedding(self) -> dict[str, nn.Module]:
        """Its modules read one token at a time, so each is mixed with the donor's by itself."""
        gates = self._gates(EMBEDDING)
        modules = modules_of(self.network, EMBEDDING)

        def mixed(name: str, *args: Any, **kwargs: Any) -> Tensor:
            output = modules[name](*args, **kwargs)
            for swap, gate in gates.items():
                output = self._mixed(output, modules_of(swap.donor.network, EMBEDDING)[name](*args, **kwargs), gate)
            return output

        return (
            {name: with_forward(module, partial(mixed, name)) for name, module in modules.items()} if gates else modules
        )

    def _block(
        self, index: int, block: nn.Module, stream: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        attention, middle, mlp, residual = block_sites(index)
        of_attention = modules_of(self.network, attention)
        of_mlp = self._mlp_modules(mlp)
        if not any(map(self._is_touched, (attention, middle, mlp, residual))):
            return with_children(block, **of_attention, **of_mlp)(stream, *args, **kwargs)

        # Each attention module runs once, since it writes to the cache. The block then gets its output replayed.
        returned = self._attention_outputs(None, attention, block, stream, args, kwargs)
        for swap, gate in self._gates(attention).items():
            theirs = self._attention_outputs(swap, attention, block, stream, args, kwargs)
            for name, output in theirs.items():  # In a parallel block the MLP reads attention's norm too.
                returned[name] = _changed(returned[name], partial(self._mixed, theirs=first_output(output), gate=gate))

        scale = self.network.residual_scale
        last = next(reversed(returned), None)
        added = first_output(returned[last]) * scale if last else torch.zeros_like(stream)
        between = self._at(middle, stream + self._at(attention, added))
        if not last:
            stream = between
        elif self.plan.patches.keys() & {attention, middle}:
            returned[last] = _changed(returned[last], lambda _: (between - stream) / scale)

        def with_mlp(modules: Mapping[str, nn.Module]) -> Any:
            replayed = {name: with_forward(module, _always(returned[name])) for name, module in of_attention.items()}
            return with_children(block, **replayed, **modules)(stream, *args, **kwargs)

        def edited_output(output: Tensor) -> Tensor:
            for swap, gate in self._gates(mlp).items():
                output = self._mixed(output, first_output(with_mlp(modules_of(swap.donor.network, mlp))), gate)
            if mlp in self.plan.patches:
                output = between + self._at(mlp, output - between)
            elif mlp in self.keep:
                self._at(mlp, output - between)
            return self._at(residual, output)

        return _changed(with_mlp(of_mlp), edited_output)

    def _mlp_modules(self, site: Site) -> dict[str, nn.Module]:
        """As they are; or with the zero gates whose gradients the map reads; or with the neurons open to edits."""
        unit: Any = self.network.units[site]
        if isinstance(unit, Gated):
            return modules_of(self.network, site, **unit.modules_for(self.rows.tokens))
        if not self._looks_inside(site):
            return modules_of(self.network, site)
        projection = unit.module.get_submodule(unit.output)

        def project(neurons: Tensor) -> Tensor:
            edited = self._at(Site("neurons", site.block), neurons.to(self.network.device))
            return projection(edited.to(neurons.device))

        dense = with_children(unit.module, **{unit.output: with_forward(projection, project)})
        twins = {name: dense if module is unit.module else module for name, module in unit.named_children()}
        return modules_of(self.network, site, **twins)

    def _attention_outputs(
        self,
        swap: Swap | None,
        site: Site,
        block: nn.Module,
        stream: Tensor,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> dict[str, Any]:
        """What each of the site's modules returns on this stream: the recipient's, or those of a swap's donor.

        A donor has its own cache, and its own copy of what blocks hand on to later ones.
        """
        modules = modules_of(swap.donor.network if swap else self.network, site)
        outputs: dict[str, Any] = {}

        def keep(name: str, *args: Any, **kwargs: Any) -> Any:
            outputs[name] = modules[name](*args, **kwargs)
            if len(outputs) == len(modules):
                raise _AllReturned
            return outputs[name]

        def apart(value: Any) -> Any:
            if swap and isinstance(value, Cache):
                return self.rows.cache(swap, self.network)
            if swap and isinstance(value, MutableMapping):
                return ChainMap(self._shared.setdefault((swap, id(value)), {}), value)
            return value

        if modules:
            twin = with_children(
                block, **{name: with_forward(one, partial(keep, name)) for name, one in modules.items()}
            )
            with suppress(_AllReturned):
                twin(stream, *map(apart, args), **{key: apart(value) for key, value in kwargs.items()})
        return outputs

    def _is_touched(self, site: Site) -> bool:
        return site in self.plan.swaps or site in self.plan.patches or site in self.keep

    def _mixed(self, own: Tensor, theirs: Tensor, gate: Float[Tensor, " token"]) -> Tensor:
        shares = gate[self.rows.tokens].view(*self.rows.tokens.shape, *[1] * max(1, own.ndim - 2))
        return torch.lerp(own.float(), theirs.float(), shares).to(own.dtype)

    def _at(self, site: Site, values: Float[Tensor, "row column *width"]) -> Float[Tensor, "row column *width"]:
        """Patched and kept, as the plan wants."""
        if site not in self.plan.patches and site not in self.keep:
            return values
        finished = self._finish(site, self.rows.packed(values))
        return finished[self.rows.tokens] if site in self.plan.patches else values


def _always(output: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: output


def _changed(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A module's output, with its first tensor changed."""
    return (change(output[0]), *output[1:]) if isinstance(output, tuple | list) else change(output)


def over_forest(plan: Plan, network: Network, forest: Forest, keep: Collection[Site] = (), **options: Any) -> Pass:
    """Teacher forcing, in whichever way the network runs."""
    if not isinstance(network, OwnNetwork):
        return Pass(plan, network, forest.tokens, forest.attend, keep, **options)
    leaves = np.flatnonzero(forest.ends == np.arange(len(forest)) + 1).tolist()
    return OwnPass(
        plan, network, forest.tokens, Rows.of(list(map(forest.path_to, leaves)), forest.device), keep, **options
    )


def tokens_computed(tree: Tree, network: Network) -> int:
    """The model's own forward pass shares nothing between continuations."""
    if not isinstance(network, OwnNetwork):
        return len(tree)
    return int((tree.ends == np.arange(len(tree)) + 1).sum()) * tree.depth


class OwnStep:
    """Decoding from the model's own cache. Its rows all have one length, so they start together."""

    def __init__(self, prefill: OwnPass) -> None:
        self.prefill = prefill
        self.rows = prefill.rows

    @property
    def prompt_bytes(self) -> int:
        """What each row holds before its first token: its prompt's keys and values, and any recurrent state."""
        layers = [vars(layer) for cache in (self.prefill.rows.caches or {}).values() for layer in cache.layers]
        return sum(held.nbytes for held in tree_leaves(layers) if torch.is_tensor(held)) // len(
            self.prefill.rows.tokens
        )

    def __call__(self, feed: Feed) -> Pass:
        device = self.prefill.network.device
        sources = feed.parents
        if feed.parents[0] < 0:
            if self.rows.caches and self.rows is not self.prefill.rows:
                self.rows.caches.clear()  # The last rows' pass is still held, and would keep them beside the copies.
            self.rows = self.prefill.rows
            caches = {owner: copy.deepcopy(cache) for owner, cache in (self.rows.caches or {}).items()}
            self.rows = replace(self.rows, caches=caches)
            sources = feed.trees
        mask, caches = self.rows.mask, self.rows.caches or {}
        assert mask is not None
        if not np.array_equal(sources, np.arange(len(mask))):
            order = torch.as_tensor(sources, device=device)
            mask = mask[order]
            for cache in caches.values():
                cache.reorder_cache(order)
        each = torch.arange(len(mask), device=device)
        self.rows = Rows(each[:, None], each, nn.functional.pad(mask, (0, 1), value=1), caches)
        with cheapest_mode(self.prefill.plan):
            tokens = Tokens.of(feed.tokens, device)
            return OwnPass(feed.plan, self.prefill.network, tokens, self.rows, self.prefill.keep)
