"""One step of decoding in a few fixed shapes, which reads everything from buffers and never waits for the device.

`torch.compile` fuses an attention branch and an MLP branch. Every block, checkpoint and edit uses those two, so they
are compiled once, for any number of rows and pages. On CUDA the whole step, with its edits, is then recorded as one
graph for each size of batch.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._dynamo import maybe_mark_dynamic
from torch.nn.attention.flex_attention import flex_attention

from entrance_lens.engine.forward import Attention, Pass
from entrance_lens.engine.packing.forest import Tokens
from entrance_lens.engine.plan import Plan
from entrance_lens.engine.sampling import flex_cache
from entrance_lens.engine.sampling.cache import PromptCache
from entrance_lens.engine.sampling.cuda_graphs import Replayed
from entrance_lens.engine.sampling.flex_cache import FlexCache, Layout, Pool
from entrance_lens.engine.sampling.plain_step import Feed
from entrance_lens.models.network.attention import Heads
from entrance_lens.models.network.parts import Branch, Unit
from entrance_lens.models.network.sites import Site

LEAST_ROWS, LEAST_GPU_ROWS = 8, 64
"""On a GPU, fewer rows take as long, since the time goes to reading the weights."""
COMPILED_VERSIONS = 64
"""Each dtype, window and shape of model is compiled apart, and torch allows only eight by default."""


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
        self.prefill, self.cache = prefill, FlexCache(prompts, most_pages)
        self.recorded: dict[tuple[Plan, int], _Recorded] = {}
        self.least_rows = LEAST_GPU_ROWS if prefill.network.device.type == "cuda" else LEAST_ROWS

    def __call__(self, feed: Feed) -> Pass:
        """Its tensors have some rows to spare at the end, and the next step writes over them."""
        rows, pages = batch_size(len(feed.parents), self.least_rows), self.cache.size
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
        prefill, pools, device = self.prefill, self.cache.pools, self.prefill.network.device
        tokens, layout = torch.tensor(columns, device=device), layout.as_buffers(device)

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
        self.pools, self.layout = pools, layout

        def attend(owner: Hashable, heads: Heads) -> Tensor:
            return flex_cache.attend(heads, pools[owner], layout, _compiled(flex_attention))

        super().__init__(plan, prefill.network, tokens, attend, prefill.keep)

    def _picks_tokens(self, site: Site) -> bool:
        """Picking would wait for the device. The readout comes after the step."""
        return site.block is None and super()._picks_tokens(site)

    def _call(self, unit: Unit, site: Site, given: Tensor, owner: Hashable, attention: Attention | None) -> Tensor:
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
    return unit.compute(stream, rotation, lambda heads: flex_cache.attend(heads, pool, layout, flex_attention))


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, fullgraph=True)
