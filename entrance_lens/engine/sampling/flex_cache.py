"""The paged cache as FlexAttention reads it: one row of slots a module, and for each prefix a list of its pages.

Page 0 takes the writes of rows that only fill up the batch. The prompts' pages follow, each prompt padded in front so
that it ends where a page does. All prefixes of a prompt list the same ones. Their own pages come last.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad

from entrance_lens.engine.sampling.cache import GROWTH, PromptCache
from entrance_lens.engine.sampling.pages import PAGE, PageTable, pages_for
from entrance_lens.models.network.attention import Heads

MASK_LENGTH = 1 << 18
"""More than the rows or pages of any real batch."""
QUERY_TILE = 16
"""The query heads of one key head stand in for a sequence of queries. This is the least tile that Triton takes."""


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
        self.prompts, self.most_pages, self.table = prompts, most_pages, PageTable()
        self.each = int(pages_for(prompts.lengths).max())
        """The pages set aside for a prompt."""
        self.start = 1 + self.each * len(prompts.lengths)
        """Where the pages of written tokens begin."""
        self.size = self.start
        self.pools = {owner: Pool(*map(self._paged, stored)) for owner, stored in prompts.stored.items()}

    def advance(self, parents: Int[np.ndarray, " prefix"], trees: Int[np.ndarray, " prefix"], rows: int) -> Layout:
        """Begin a step of `rows` rows, of which the first are the prefixes. If `size` grows, the pools have moved."""
        table, copies = self.table, self.table.advance(parents)
        self._make_room(len(table.readers))
        if len(copies.sources):
            sources, destinations = torch.as_tensor(np.stack(copies) + self.start, device=self.prompts.forest.device)
            for held in (held.unflatten(2, (-1, PAGE)) for pool in self.pools.values() for held in pool):
                held[:, :, destinations] = held[:, :, sources]

        prompt_lengths = self.prompts.lengths[trees]
        in_prompt, count = pages_for(prompt_lengths), len(parents)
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
            size = self.start + max(needed, min(self.most_pages, int(GROWTH * needed)))
            more = (0, 0, 0, (size - self.size) * PAGE)
            for owner, pool in self.pools.items():
                self.pools[owner] = Pool(pad(pool.keys, more), pad(pool.values, more))
            self.size = size


def attend(heads: Heads, pool: Pool, layout: Layout, flex: Callable[..., Tensor]) -> Float[Tensor, "row head d_head"]:
    """Store each row's key and value, and attend to its pages. `flex` skips the others only if it is compiled."""
    for held, new in zip(pool, (heads.key, heads.value), strict=True):
        # Compiled, a write through a view such as `held[0]` would copy the whole pool.
        held.index_copy_(2, layout.slots.long(), new.transpose(0, 1)[None].to(held.dtype))
    firsts, newest, window, cap = layout.firsts, layout.newest, heads.window, heads.softcap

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
