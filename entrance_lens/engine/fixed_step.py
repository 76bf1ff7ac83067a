"""One step of decoding in a few fixed shapes, which reads everything from buffers and never waits for the device.

`torch.compile` fuses an attention branch and an MLP branch. Every block, checkpoint and edit uses those two, so they
are compiled once, for any number of rows and pages. On CUDA the whole step, with its edits, is then recorded as one
graph for each size of batch. Those of an unedited checkpoint serve its later calls too, if their cache is small.
"""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch._dynamo import mark_static, maybe_mark_dynamic
from torch.nn.attention.flex_attention import flex_attention

from entrance_lens.engine.cache import Feed, PromptCache
from entrance_lens.engine.flex_cache import FlexCache, Layout, Pool, attend_to_pages
from entrance_lens.engine.forest import Tokens
from entrance_lens.engine.forward import Attention, Pass
from entrance_lens.engine.plan import Plan
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.parts import Branch, Heads, Unit
from entrance_lens.models.sites import Site

RUNS_BEFORE_RECORDING = 2
"""The first run compiles. Recording costs about as much as a run, and many sizes of batch last only a step or two."""
LEAST_FREE_BYTES = 4 << 30
"""While it records, torch cannot hand its idle memory back to make room. With less free, that is done beforehand."""
MOST_KEPT_BYTES = 1 << 30
"""Of a cache that outlasts its call. A call with a larger one is long enough to pay for its own graphs."""
FEW_ROWS = 8
"""A batch of this size is compiled apart. Torch takes FlexAttention's decoding kernel, which divides a long row among
the card's processors, only where the number of rows is static."""
LEAST_ROWS, LEAST_GPU_ROWS = 16, 64
"""Of any other batch. On a GPU, fewer rows take as long, since the time goes to reading the weights."""
COMPILED_VERSIONS = 64
"""Each dtype, window and shape of model is compiled apart, and torch allows only eight by default."""


class _Outputs(NamedTuple):
    """What a pass has computed. Without edits, none of it refers to a checkpoint."""

    stream: Tensor
    kept: dict[Site, Tensor]
    donors: Any


@dataclass
class _Graph:
    """One size of batch under one plan. Its outputs last until any graph runs again."""

    tokens: Tensor
    layout: Layout
    runs: int = 0
    recorded: tuple[torch.cuda.CUDAGraph, _Outputs] | None = None

    def run(self, work: Callable[[], _Outputs]) -> _Outputs:
        """`work` must do the same each time, on the same tensors."""
        self.runs += 1
        device = self.tokens.device
        if self.runs <= RUNS_BEFORE_RECORDING or device.type != "cuda":
            return work()
        with torch.cuda.device(device):
            self.recorded = self.recorded or _recorder(device).record(work)
            graph, outputs = self.recorded
            graph.replay()
        return outputs


class _Recorder:
    """A device's graphs share one pool of memory, which lasts as long as one of them does."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.newest: torch.cuda.CUDAGraph | None = None

    def record(self, work: Callable[[], _Outputs]) -> tuple[torch.cuda.CUDAGraph, _Outputs]:
        """`torch.cuda.graph` would empty torch's cache every time, and the next step would ask for it all again."""
        torch.cuda.synchronize()
        if torch.cuda.mem_get_info()[0] < LEAST_FREE_BYTES:
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.newest.pool() if self.newest else None)
            try:
                result = work()
            finally:
                graph.capture_end()
        self.newest = graph
        return graph, result


@cache
def _recorder(device: torch.device) -> _Recorder:
    with torch.cuda.device(device):
        return _Recorder()


@dataclass
class _Workspace:
    """The cache's pools, and the graphs that read them."""

    addresses: tuple[int, ...] = ()
    """Those of the weights. A graph sees new values there, and does not follow a weight that moves."""
    pools: dict[Hashable, Pool] = field(default_factory=dict)
    pages: int = 0
    """The pools' size when the graphs were made."""
    graphs: dict[tuple[Plan | None, int], _Graph] = field(default_factory=dict)


_workspaces = WeakKeyDictionary[Checkpoint, _Workspace]()


def batch_size(prefixes: int, least: int) -> int:
    """A multiple of `least`. Large ones are up to an eighth apart."""
    step = max(least, 1 << max(0, prefixes.bit_length() - 4))
    return -(-prefixes // step) * step


class FixedStep:
    def __init__(self, prefill: Pass, prompts: PromptCache, most_pages: int) -> None:
        plan = prefill.plan
        self.prefill = prefill
        self.is_plain = not (plan.changes_weights or plan.swaps or plan.patches or prefill.keep)
        """Whether its graphs read nothing that belongs to this call alone."""
        self.workspace = _Workspace()
        if self.is_plain:
            addresses = tuple(weight.data_ptr() for weight in plan.checkpoint.model.parameters())
            earlier = _workspaces.pop(plan.checkpoint, None)
            self.workspace = earlier if earlier and earlier.addresses == addresses else _Workspace(addresses)
        self.cache = FlexCache(prompts, most_pages, self.workspace.pools)
        if self.is_plain and sum(held.nbytes for pool in self.cache.pools.values() for held in pool) <= MOST_KEPT_BYTES:
            _workspaces[plan.checkpoint] = self.workspace
        self.least_rows = LEAST_GPU_ROWS if prefill.network.device.type == "cuda" else LEAST_ROWS

    def run(self, feed: Feed, *, few_rows: bool = False) -> Pass:
        """The step to which the cache has advanced. It may be run again.

        Its tensors have some rows to spare at the end, and the next run writes over them.
        """
        graph = self._filled(feed, FEW_ROWS if few_rows else batch_size(len(feed.parents), self.least_rows))

        def work() -> _Outputs:
            with torch._dynamo.config.patch(recompile_limit=COMPILED_VERSIONS):
                fused = _FusedPass(feed.plan, self.prefill, Tokens(*graph.tokens), self.cache.pools, graph.layout)
            return _Outputs(fused.stream, fused.kept, fused.donors)

        done = copy.copy(self.prefill)
        done.plan = feed.plan
        done.tokens = Tokens(*graph.tokens)
        done.stream, done.kept, done.donors = graph.run(work)
        return done

    def _filled(self, feed: Feed, rows: int) -> _Graph:
        """The graph for so many rows, with this step's values in its buffers."""
        workspace = self.workspace
        if workspace.pages != self.cache.size:  # The pools have moved.
            workspace.graphs.clear()
            workspace.pages = self.cache.size
        layout = self.cache.layout(feed.trees, rows)
        tokens = np.pad(feed.tokens, ((0, 0), (0, rows - len(feed.parents))))
        key = (None if self.is_plain else feed.plan, rows)
        if key not in workspace.graphs:
            workspace.graphs[key] = self._new_graph(tokens, layout)
            return workspace.graphs[key]
        graph = workspace.graphs[key]
        for buffer, values in zip((graph.tokens, *graph.layout), (tokens, *layout), strict=True):
            buffer[..., : values.shape[-1]].copy_(torch.from_numpy(values))
        return graph

    def _new_graph(self, tokens: np.ndarray, layout: Layout) -> _Graph:
        device = self.prefill.network.device
        buffers = layout.as_buffers(device)
        for by_row in (buffers.pages, buffers.counts, buffers.slots):
            _mark_rows(by_row, 0)
        maybe_mark_dynamic(buffers.pages, 1)
        for pool in self.cache.pools.values():
            for held in pool:
                maybe_mark_dynamic(held, 2)
        return _Graph(torch.tensor(tokens, device=device), buffers)


def _mark_rows(values: Tensor, axis: int) -> None:
    """Tell the compiler whether this axis, which counts the rows, may take other sizes."""
    (mark_static if values.shape[axis] == FEW_ROWS else maybe_mark_dynamic)(values, axis)


class _FusedPass(Pass):
    def __init__(self, plan: Plan, prefill: Pass, tokens: Tokens, pools: dict[Hashable, Pool], layout: Layout) -> None:
        self.pools = pools
        self.layout = layout

        def attend(owner: Hashable, heads: Heads) -> Tensor:
            return attend_to_pages(heads, pools[owner], layout, _compiled(flex_attention))

        super().__init__(plan, prefill.network, tokens, attend, prefill.keep)

    def _picks_tokens(self, site: Site) -> bool:
        """Picking would wait for the device. The readout comes after the step."""
        return site.block is None and super()._picks_tokens(site)

    def _call(self, unit: Unit, site: Site, given: Tensor, owner: Hashable, attention: Attention) -> Tensor:
        if not isinstance(unit, Branch) or self._looks_inside(site):
            return super()._call(unit, site, given, owner, attention)
        stream = given.to(unit.dtype)
        _mark_rows(stream, 0)
        if site.part == "mlp":
            return _compiled(_mlp)(unit, stream)
        rotation = unit.rotation(stream, self.positions)
        for angles in rotation or ():
            _mark_rows(angles, 1)
        attend = _attention_of_few_rows if len(stream) == FEW_ROWS else _attention
        return _compiled(attend)(unit, stream, rotation, self.pools[owner, site], self.layout)


def _mlp(unit: Branch, stream: Tensor) -> Tensor:
    return unit.compute(stream, None, None)


def _attention(unit: Branch, stream: Tensor, rotation: Any, pool: Pool, layout: Layout) -> Tensor:
    return unit.compute(stream, rotation, lambda heads: attend_to_pages(heads, pool, layout, flex_attention))


def _attention_of_few_rows(unit: Branch, stream: Tensor, rotation: Any, pool: Pool, layout: Layout) -> Tensor:
    """Compiled code is looked up by its function, and that for any number of rows would be taken for these too."""
    return _attention(unit, stream, rotation, pool, layout)


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, fullgraph=True)
