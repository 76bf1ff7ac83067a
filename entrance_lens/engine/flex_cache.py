"""The cache as FlexAttention reads it: one row of slots a module, with a list of pages for each prefix.

Page 0 takes the writes of rows that only fill up the batch. The prompts' pages follow, each prompt padded in front so
that it ends where a page does. All prefixes of a prompt list the same ones. Their own pages come last.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad

from entrance_lens.engine.cache import PAGE, PageTable, PromptCache, pages_for
from entrance_lens.models.parts import Heads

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
    """The pools take their whole size at once, since recorded graphs would not outlast a move."""

    def __init__(self, prompts: PromptCache, most_pages: int, pools: dict[Hashable, Pool]) -> None:
        """`pools` is empty, or has those of an earlier batch. They are written over, and replaced if too small."""
        self.prompts = prompts
        self.pools = pools
        self.table = PageTable()
        self.each = int(pages_for(prompts.lengths).max())
        """The pages set aside for a prompt."""
        self.start = 1 + self.each * len(prompts.lengths)
        """Where the pages of written tokens begin."""
        self._make_room(max(0, min(most_pages, MASK_LENGTH - self.start)))
        positions = (prompts.lengths[:, None] + np.arange(-self.each * PAGE, 0)).clip(min=0)
        padded = torch.as_tensor(positions, device=prompts.forest.device)[:, None, :, None]
        for owner, stored in prompts.stored.items():
            for held, by_prompt in zip(pools[owner], stored, strict=True):
                end_to_end = by_prompt.take_along_dim(padded, dim=2).transpose(0, 1).flatten(1, 2)
                held[0, :, PAGE : self.start * PAGE] = end_to_end

    @property
    def size(self) -> int:
        """In pages."""
        return max((pool.keys.shape[2] // PAGE for pool in self.pools.values()), default=0)

    def advance(self, parents: Int[np.ndarray, " prefix"]) -> None:
        """Begin a step. The pools move only if one prefix alone outgrows the budget."""
        copies = self.table.advance(parents)
        self._make_room(len(self.table.readers))
        if len(copies.sources):
            sources, destinations = torch.as_tensor(np.stack(copies) + self.start, device=self.prompts.forest.device)
            for held in (held.unflatten(2, (-1, PAGE)) for pool in self.pools.values() for held in pool):
                held[:, :, destinations] = held[:, :, sources]

    def layout(self, trees: Int[np.ndarray, " prefix"], rows: int) -> Layout:
        """Of this step in `rows` rows, of which the first are the prefixes."""
        table = self.table
        prompt_lengths = self.prompts.lengths[trees]
        in_prompt = pages_for(prompt_lengths)
        count = len(trees)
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

    def _make_room(self, pages: int) -> None:
        more_slots = (self.start + pages - self.size) * PAGE
        if more_slots <= 0:
            return
        for owner, (keys, _) in self.prompts.stored.items():
            nothing = keys.new_zeros(1, keys.shape[1], 0, keys.shape[3])
            before = self.pools.get(owner, Pool(nothing, nothing))
            self.pools[owner] = Pool(*(pad(held, (0, 0, 0, more_slots)) for held in before))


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
