"""One step of decoding in a few fixed shapes, which reads everything from buffers and never waits for the device.

`torch.compile` fuses an attention branch and an MLP branch. Every block, checkpoint and edit uses those two, so they
are compiled once, for any number of rows and pages. On CUDA the whole step, with its edits, is then recorded as one
graph for each size of batch.

FlexAttention reads the cache as one row of slots a module, with a list of pages for each prefix. Page 0 takes the
writes of rows that only fill up the batch. The prompts' pages follow, each prompt padded in front so that it ends
where a page does. All prefixes of a prompt list the same ones. Their own pages come last.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch._dynamo import maybe_mark_dynamic
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from entrance_lens.engine.cache import GROWTH, PAGE, Feed, PageTable, PromptCache, pages_for
from entrance_lens.engine.forest import Tokens
from entrance_lens.engine.forward import Attention, Pass
from entrance_lens.engine.plan import Plan
from entrance_lens.models.parts import Branch, Heads, Unit
from entrance_lens.models.sites import Site

RUNS_BEFORE_RECORDING = 2
"""The first run compiles. Recording costs about as much as a run, and many sizes of batch last only a step or two."""
LEAST_FREE_BYTES = 4 << 30
"""While it records, torch cannot hand its idle memory back to make room. With less free, that is done beforehand."""
T = TypeVar("T")
MASK_LENGTH = 1 << 18
"""More than the rows or pages of any real batch."""
QUERY_TILE = 16
"""The query heads of one key head stand in for a sequence of queries. This is the least tile that Triton takes."""
LEAST_ROWS, LEAST_GPU_ROWS = 8, 64
"""On a GPU, fewer rows take as long, since the time goes to reading the weights."""
COMPILED_VERSIONS = 64
"""Each dtype, window and shape of model is compiled apart, and torch allows only eight by default."""


class Replayed(Generic[T]):
    """`work` must read its inputs from the same tensors each time. Its result lasts until any such work runs again."""

    def __init__(self, work: Callable[[], T], device: torch.device) -> None:
        self.work = work
        self.device = device
        self.runs = 0
        self.recorded: tuple[torch.cuda.CUDAGraph, T] | None = None

    def __call__(self) -> T:
        self.runs += 1
        if self.runs <= RUNS_BEFORE_RECORDING:
            return self.work()
        with torch.cuda.device(self.device):
            self.recorded = self.recorded or _recorder(self.device).record(self.work)
            graph, result = self.recorded
            graph.replay()
        return result


class _Recorder:
    """A device's graphs share one pool of memory, which lasts as long as one of them does."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.newest: torch.cuda.CUDAGraph | None = None

    def record(self, work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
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


class Pool(NamedTuple):
    keys: Float[Tensor, "1 kv_head slot d_head"]
    values: Float[Tensor, "1 kv_head slot d_head"]


class Layout(NamedTuple):
    """Where one step reads and writes. It is made in numpy, and then copied into tensors."""

    pages: Any
    """[row, page]: the pages that each row reads."""
    counts: Any
    """[row]: how many of those are in use."""
    slots: Any
    """[row]: where its newest token goes."""
    newest: Any
    """[row]: that token's position."""
    firsts: Any
    """[page]: the position of each page's first slot, which is negative where a prompt is padded."""

    def as_buffers(self, device: torch.device) -> "Layout":
        """Padded for the CPU's kernel, which wants a column for every page, and fails on a mask of changing shape."""

        def held(values: np.ndarray, length: int = 0) -> Tensor:
            return pad(torch.tensor(values, device=device), (0, max(0, length - values.shape[-1])))

        masking = (held(values, MASK_LENGTH) for values in (self.newest, self.firsts))
        return Layout(held(self.pages, len(self.firsts)), held(self.counts), held(self.slots), *masking)


class FlexCache:
    def __init__(self, prompts: PromptCache, most_pages: int) -> None:
        self.prompts = prompts
        self.most_pages = most_pages
        self.table = PageTable()
        self.each = int(pages_for(prompts.lengths).max())
        """The pages set aside for a prompt."""
        self.start = 1 + self.each * len(prompts.lengths)
        """Where the pages of written tokens begin."""
        self.size = self.start
        self.pools = {owner: Pool(*map(self._paged, stored)) for owner, stored in prompts.stored.items()}

    def advance(self, parents: Int[np.ndarray, " prefix"], trees: Int[np.ndarray, " prefix"], rows: int) -> Layout:
        """Begin a step of `rows` rows, of which the first are the prefixes. If `size` grows, the pools have moved."""
        table = self.table
        copies = self.table.advance(parents)
        self._make_room(len(table.readers))
        if len(copies.sources):
            sources, destinations = torch.as_tensor(np.stack(copies) + self.start, device=self.prompts.forest.device)
            for held in (held.unflatten(2, (-1, PAGE)) for pool in self.pools.values() for held in pool):
                held[:, :, destinations] = held[:, :, sources]

        prompt_lengths = self.prompts.lengths[trees]
        in_prompt = pages_for(prompt_lengths)
        count = len(parents)
        pages = np.zeros((rows, self.each + pages_for(table.lengths).max()), np.int32)
        first = 1 + (trees + 1) * self.each - in_prompt
        pages[:count, : self.each] = (first[:, None] + np.arange(self.each)).clip(max=self.start - 1)
        columns = in_prompt[table.readers] + table.starts // PAGE
        pages[table.readers, columns] = self.start + np.arange(len(columns))

        firsts = np.zeros(self.size, np.int32)
        firsts[1 : self.start] = (self.prompts.lengths[:, None] + PAGE * np.arange(-self.each, 0)).ravel()
        firsts[self.start :][: len(table.starts)] = prompt_lengths[table.readers] + table.starts

        counts, slots, newest = np.zeros((3, rows), np.int32)
        counts[:count], counts[count:] = in_prompt + pages_for(table.lengths), 1
        slots[:count] = (self.start + table.last_pages) * PAGE + (table.lengths - 1) % PAGE
        newest[:count] = prompt_lengths + table.lengths - 1
        return Layout(pages, counts, slots, newest, firsts)

    def _paged(self, stored: Float[Tensor, "prompt kv_head position d_head"]) -> Float[Tensor, "1 kv_head slot d_head"]:
        positions = (self.prompts.lengths[:, None] + np.arange(-self.each * PAGE, 0)).clip(min=0)
        taken = stored.take_along_dim(torch.as_tensor(positions, device=stored.device)[:, None, :, None], dim=2)
        return pad(taken.transpose(0, 1).flatten(1, 2), (0, 0, PAGE, 0))[None].contiguous()

    def _make_room(self, needed: int) -> None:
        if self.start + needed > self.size:
            # On CUDA the pools take their whole size at once, since the recorded graphs would not outlast a move.
            wanted = self.most_pages if self.prompts.forest.device.type == "cuda" else int(GROWTH * needed)
            size = self.start + max(needed, min(self.most_pages, wanted, MASK_LENGTH - self.start))
            more = (0, 0, 0, (size - self.size) * PAGE)
            for owner, pool in self.pools.items():
                self.pools[owner] = Pool(pad(pool.keys, more), pad(pool.values, more))
            self.size = size


def attend_to_pages(
    heads: Heads, pool: Pool, layout: Layout, flex: Callable[..., Tensor]
) -> Float[Tensor, "row head d_head"]:
    """Store each row's key and value, and attend to its pages. `flex` skips the others only if it is compiled."""
    for held, new in zip(pool, (heads.key, heads.value), strict=True):
        # Compiled, a write through a view such as `held[0]` would copy the whole pool.
        held.index_copy_(2, layout.slots.long(), new.transpose(0, 1)[None].to(held.dtype))
    firsts = layout.firsts
    newest = layout.newest
    window = heads.window
    cap = heads.softcap

    def visible(row: Tensor, _head: Tensor, _query: Tensor, slot: Tensor) -> Tensor:
        position = firsts[slot // PAGE] + slot % PAGE
        seen = (position >= 0) & (position <= newest[row])
        return seen & (newest[row] - position < window) if window else seen

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        assert cap
        return torch.tanh(score / cap) * cap

    query = heads.query.unflatten(1, (pool.keys.shape[1], -1)).contiguous()
    mask = BlockMask.from_kv_blocks(
        layout.counts[:, None, None],
        layout.pages[:, None, None],
        BLOCK_SIZE=(128, PAGE),
        mask_mod=visible,
        seq_lengths=(query.shape[2], pool.keys.shape[2]),
        compute_q_blocks=False,
    )
    tiles = {"BLOCK_M": QUERY_TILE, "BLOCK_N": PAGE} if query.is_cuda else None
    return flex(query, *pool, capped if cap else None, mask, heads.scale, kernel_options=tiles).flatten(1, 2)


def batch_size(prefixes: int, least: int) -> int:
    """A multiple of `least`. Large ones are up to an eighth apart."""
    step = max(least, 1 << max(0, prefixes.bit_length() - 4))
    return -(-prefixes // step) * step


@dataclass(frozen=True)
class _Recorded:
    buffers: Sequence[Tensor]
    replay: Callable[[], Pass]


class FixedStep:
    def __init__(self, prefill: Pass, prompts: PromptCache, most_pages: int) -> None:
        self.prefill = prefill
        self.cache = FlexCache(prompts, most_pages)
        self.recorded: dict[tuple[Plan, int], _Recorded] = {}
        self.least_rows = LEAST_GPU_ROWS if prefill.network.device.type == "cuda" else LEAST_ROWS

    def __call__(self, feed: Feed) -> Pass:
        """Its tensors have some rows to spare at the end, and the next step writes over them."""
        rows = batch_size(len(feed.parents), self.least_rows)
        pages = self.cache.size
        layout = self.cache.advance(feed.parents, feed.trees, rows)
        tokens = np.pad(feed.tokens, ((0, 0), (0, rows - len(feed.parents))))
        if self.cache.size != pages:
            self.recorded.clear()
        if step := self.recorded.get((feed.plan, rows)):
            for buffer, values in zip(step.buffers, (tokens, *layout), strict=True):
                buffer[..., : values.shape[-1]].copy_(torch.from_numpy(values))
        else:
            step = self.recorded[feed.plan, rows] = self._record(feed.plan, tokens, layout)
        return step.replay()

    def _record(self, plan: Plan, columns: np.ndarray, layout: Layout) -> _Recorded:
        prefill = self.prefill
        pools = self.cache.pools
        device = self.prefill.network.device
        tokens = torch.tensor(columns, device=device)
        layout = layout.as_buffers(device)

        for buffer in (layout.pages, layout.counts, layout.slots):
            maybe_mark_dynamic(buffer, list(range(buffer.ndim)))
        for held in (held for pool in pools.values() for held in pool):
            maybe_mark_dynamic(held, 2)

        def work() -> Pass:
            with torch._dynamo.config.patch(recompile_limit=COMPILED_VERSIONS):
                return _FusedPass(plan, prefill, Tokens(*tokens), pools, layout)

        return _Recorded([tokens, *layout], Replayed(work, device) if device.type == "cuda" else work)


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
        maybe_mark_dynamic(stream, 0)
        if site.part == "mlp":
            return _compiled(_mlp)(unit, stream)
        rotation = unit.rotation(stream, self.positions)
        for angles in rotation or ():
            maybe_mark_dynamic(angles, 1)
        return _compiled(_attention)(unit, stream, rotation, self.pools[owner, site], self.layout)


def _mlp(unit: Branch, stream: Tensor) -> Tensor:
    return unit.compute(stream, None, None)


def _attention(unit: Branch, stream: Tensor, rotation: Any, pool: Pool, layout: Layout) -> Tensor:
    return unit.compute(stream, rotation, lambda heads: attend_to_pages(heads, pool, layout, flex_attention))


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, fullgraph=True)
