"""The paged cache of keys and values, how many rows it has room for, and the plain decoding step over it."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag

from entrance_lens.engine.edits import Hook
from entrance_lens.engine.forest import Forest, Tokens
from entrance_lens.engine.forward import Pass
from entrance_lens.engine.plan import Plan
from entrance_lens.models.cpu_linear import many_small_products
from entrance_lens.models.parts import Heads

PAGE = 32
"""The tokens of one page."""
GROWTH = 1.5
"""Memory for pages is taken as it is needed, this many times as much at once."""
LEAST_LOGIT = -60.0
"""Below the top one, since `exp` is slow where it underflows. A hidden key's weight is then far below rounding."""
FIRST_GUESS = 128
"""A row's tokens, until some have been written."""
REFILL_SHARE = 0.25
"""Waiting rows start once they would be this much of the batch, so that those that start together share prefixes."""


class Copies(NamedTuple):
    sources: Int[np.ndarray, " copy"]
    destinations: Int[np.ndarray, " copy"]


def pages_for(tokens: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
    return -(-tokens // PAGE)


class PageTable:
    """The pages in use are always the first ones, so attention reads them in place and reads no others.

    A prefix keeps its pages while it grows. A page is copied only when its prefix forks, or when it moves down into
    the place of one that was freed.
    """

    def __init__(self) -> None:
        nothing = np.zeros(0, dtype=np.int64)
        self.readers = nothing
        """Each page's prefix."""
        self.starts = nothing
        """The place of each page's first token in that prefix."""
        self.lengths = nothing
        """Each prefix's tokens, with its newest."""
        self.by_prefix = nothing
        """The pages of the first prefix in their order, then those of the second, and so on."""
        self.offsets = nothing
        """Where each prefix's pages begin in `by_prefix`."""

    def advance(self, parents: Int[np.ndarray, " prefix"]) -> Copies:
        """The next step's prefixes, each one token longer than its parent. A parent of -1 is a bare prompt."""
        had = np.append(self.lengths, 0)[parents]
        counts = pages_for(had + 1)
        offsets = counts.cumsum() - counts
        readers = np.repeat(np.arange(len(parents)), counts)
        ranks = np.arange(len(readers)) - offsets[readers]
        inherited = ranks * PAGE < had[readers]
        sources = np.full(len(readers), -1)
        sources[inherited] = self.by_prefix[self.offsets[parents[readers[inherited]]] + ranks[inherited]]

        is_heir = np.zeros(len(parents), dtype=bool)
        is_heir[np.unique(parents, return_index=True)[1]] = True
        stays = inherited & is_heir[readers] & (sources < len(readers))
        is_free = np.ones(len(readers), dtype=bool)
        is_free[sources[stays]] = False
        pages = sources.copy()
        pages[~stays] = np.flatnonzero(is_free)

        self.lengths = had + 1
        self.by_prefix = pages
        self.offsets = offsets
        self.readers = np.empty_like(pages)
        self.starts = np.empty_like(pages)
        self.readers[pages] = readers
        self.starts[pages] = ranks * PAGE
        return Copies(sources[inherited & ~stays], pages[inherited & ~stays])

    @property
    def last_pages(self) -> Int[np.ndarray, " prefix"]:
        return self.by_prefix[self.offsets + (self.lengths - 1) // PAGE]


class PromptCache:
    """Runs attention over the prompts, and keeps each module's keys and values, one padded row a prompt."""

    def __init__(self, forest: Forest, places: Sequence[np.ndarray]) -> None:
        self.forest = forest
        self.lengths = np.array(list(map(len, places)))
        padded = [np.pad(place, (0, self.lengths.max() - len(place))) for place in places]
        self._nodes = torch.as_tensor(np.stack(padded), device=forest.device)
        self.stored: dict[Hashable, list[Float[Tensor, "prompt kv_head position d_head"]]] = {}

    @property
    def bytes(self) -> int:
        return sum(held.nbytes for pair in self.stored.values() for held in pair)

    def attend(self, owner: Hashable, heads: Heads) -> Float[Tensor, "token head d_head"]:
        self.stored[owner] = [x[self._nodes].transpose(1, 2).contiguous() for x in (heads.key, heads.value)]
        return self.forest.attend(owner, heads)


class PagedCache:
    """Attention for the newest token of every live prefix, in one call, however their lengths differ.

    A prefix attends to its prompt and to each of its pages apart, with one softmax over them all. So no
    keys are gathered, and the only padding is the rest of a prefix's last page.
    """

    def __init__(self, prompts: PromptCache, most_pages: int) -> None:
        self.prompts = prompts
        self.most_pages = most_pages
        self.table = PageTable()
        self.stored: dict[Hashable, Float[Tensor, "2 page kv_head token d_head"]] = {}

    def advance(self, parents: np.ndarray, prompts: np.ndarray) -> None:
        """Begin a step, from each prefix's parent and its prompt."""
        table = self.table
        copies = table.advance(parents)
        self._width = min(PAGE, int(table.lengths.max()))
        self._one_page_each = len(table.readers) == len(parents)
        sources, destinations = self._tensors(*copies)
        for owner, held in self.stored.items():
            keys, values = self._pages(owner, held)  # This also grows the pool of a donor that sits out.
            if len(sources):
                keys[destinations] = keys[sources]
                values[destinations] = values[sources]

        # Prefixes of one prompt sit together, so that they read its keys in one product.
        self._active = slice(int(prompts.min()), int(prompts.max()) + 1)
        order = np.argsort(prompts, kind="stable")
        seats = np.empty_like(prompts)
        seats[order] = np.arange(len(prompts)) - np.searchsorted(prompts[order], prompts[order])
        self._seats = int(seats.max()) + 1
        self._prompt, self._seat, self._prompt_length = self._tensors(
            prompts - prompts.min(), seats, self.prompts.lengths[prompts]
        )
        self._length, self._last_page, self._last_place, self._offsets = self._tensors(
            table.lengths, table.last_pages, (table.lengths - 1) % PAGE, table.offsets
        )
        self._reader, self._start, self._by_prefix = self._tensors(table.readers, table.starts, table.by_prefix)
        self._masks: dict[int | None, tuple[Tensor, Tensor]] = {}

    def attend(self, owner: Hashable, heads: Heads) -> Float[Tensor, "prefix head d_head"]:
        keys, values = (pages[: len(self._reader)] for pages in self._pages(owner, heads.key))
        keys[self._last_page, :, self._last_place] = heads.key
        values[self._last_page, :, self._last_place] = heads.value
        prompt_keys, prompt_values = (x[self._active] for x in self.prompts.stored[owner])

        query = heads.query.unflatten(1, (keys.shape[1], -1))
        in_prompt, in_page = self._visible(heads)
        for_prompt = heads.logits(self._by_prompt(query, prompt_keys.mT), in_prompt)
        for_pages = heads.logits(many_small_products(query.index_select(0, self._reader), keys.mT), in_page)
        of_prompt, of_pages = self._softmax(for_prompt, for_pages)
        from_prompt = self._by_prompt(of_prompt.to(values.dtype), prompt_values)
        from_pages = self._sum_by_prefix(many_small_products(of_pages.to(values.dtype), values))
        return (from_prompt + from_pages).to(values.dtype).flatten(1, 2)

    def _pages(self, owner: Hashable, like: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values, each as [page, kv_head, token, d_head], as far as any page is filled.

        In memory a page's keys are transposed, since the product with the queries is then three times as fast on a CPU.
        """
        keys, values = self._pool(owner, like)
        keys = keys.flatten(-2).unflatten(-1, (-1, PAGE)).mT
        return keys[:, :, : self._width], values[:, :, : self._width]

    def _pool(self, owner: Hashable, like: Tensor) -> Tensor:
        """With room for this step's pages. A donor that sat out some steps finds other prefixes' values there."""
        held = self.stored.get(owner)
        needed = len(self.table.readers)
        if held is None or held.shape[1] < needed:
            size = max(needed, min(self.most_pages, int(GROWTH * needed)))
            _, kv_heads, _, width = self.prompts.stored[owner][0].shape
            self.stored[owner] = like.new_zeros(2, size, kv_heads, PAGE, width)
            if held is not None:
                self.stored[owner][:, : held.shape[1]] = held
        return self.stored[owner]

    def _softmax(self, for_prompt: Tensor, for_pages: Tensor) -> tuple[Tensor, Tensor]:
        """Within each prefix, over its prompt and all of its pages together."""
        if self._one_page_each:
            weights = torch.cat([for_prompt, for_pages.index_select(0, self._by_prefix)], dim=-1).softmax(-1)
            of_prompt, of_pages = weights.split([for_prompt.shape[-1], self._width], dim=-1)
            return of_prompt, of_pages.index_select(0, self._reader)
        tops = for_pages.amax(-1, keepdim=True)
        readers = self._reader.view(-1, 1, 1, 1).expand_as(tops)
        top = for_prompt.amax(-1, keepdim=True).scatter_reduce_(0, readers, tops, "amax")
        of_prompt = for_prompt.sub_(top).clamp_(min=LEAST_LOGIT).exp_()
        of_pages = for_pages.sub_(top.index_select(0, self._reader)).clamp_(min=LEAST_LOGIT).exp_()
        total = of_prompt.sum(-1, keepdim=True) + self._sum_by_prefix(of_pages.sum(-1, keepdim=True))
        return of_prompt.div_(total), of_pages.div_(total.index_select(0, self._reader))

    def _sum_by_prefix(self, of_pages: Float[Tensor, "page *rest"]) -> Float[Tensor, "prefix *rest"]:
        """In float32, and in a fixed order, which `index_add` does not have on a GPU."""
        if self._one_page_each:
            return of_pages.index_select(0, self._by_prefix).float()
        summed = embedding_bag(self._by_prefix, of_pages.flatten(1).float(), self._offsets, mode="sum")
        return summed.unflatten(1, of_pages.shape[1:])

    def _by_prompt(
        self, rows: Float[Tensor, "prefix kv_head group inner"], matrices: Float[Tensor, "prompt kv_head inner outer"]
    ) -> Float[Tensor, "prefix kv_head group outer"]:
        """Each prefix's rows times its own prompt's matrices."""
        if len(matrices) == 1:
            return (rows.transpose(0, 1).flatten(1, 2) @ matrices[0]).unflatten(1, (len(rows), -1)).transpose(0, 1)
        seated = rows.new_zeros(len(matrices), rows.shape[1], self._seats, *rows.shape[2:])
        seated[self._prompt, :, self._seat] = rows
        return (seated.flatten(2, 3) @ matrices).unflatten(2, (self._seats, -1))[self._prompt, :, self._seat]

    def _visible(self, heads: Heads) -> tuple[Bool[Tensor, "prefix 1 1 position"], Bool[Tensor, "page 1 1 token"]]:
        if heads.window not in self._masks:
            device = self._length.device
            newest = self._length - 1
            ahead = self._prompt_length[:, None] - torch.arange(int(self.prompts.lengths.max()), device=device)
            in_prompt = (ahead > 0) & heads.within_window(newest[:, None] + ahead)
            distance = (newest[self._reader] - self._start)[:, None] - torch.arange(self._width, device=device)
            in_page = (distance >= 0) & heads.within_window(distance)
            self._masks[heads.window] = in_prompt[:, None, None], in_page[:, None, None]
        return self._masks[heads.window]

    def _tensors(self, *columns: np.ndarray) -> Tensor:
        return torch.as_tensor(np.stack(columns), device=self.prompts.forest.device)


@dataclass(frozen=True)
class Room:
    bytes: float
    token_bytes: int
    """One token's keys and values, in all attention modules."""
    row_overhead: int
    """One row's logits with their copies, and all else that it holds whatever its length."""
    most_rows: int
    max_new_tokens: int
    refills: bool = True
    """Whether rows can start while others are under way."""

    @property
    def most_pages(self) -> int:
        return max(0, int(self.bytes // (PAGE * self.token_bytes)))

    def rows_of(self, tokens: int) -> int:
        """How many rows of this length fit."""
        return max(1, min(self.most_rows, int(self.bytes // self.row_bytes(tokens))))

    def row_bytes(self, tokens: int) -> int:
        return int(self._cost(np.array([min(tokens, self.max_new_tokens)])).item())

    def expected_length(self, lengths: Int[np.ndarray, " row"], ended: Bool[np.ndarray, " row"]) -> int:
        """All tokens so far over the rows that have ended. Rows that still go on raise it, so it errs high."""
        guess = lengths.sum() / ended.sum() if ended.any() else max(FIRST_GUESS, lengths.sum())
        return int(min(guess, self.max_new_tokens))

    def starting(self, live: Int[np.ndarray, " row"], waiting: Int[np.ndarray, " other"], expected: int) -> int:
        """How many of the waiting rows start now. Both kinds are given by the tokens that they have drawn."""
        if len(live) and not self.refills:
            return 0
        free = self.bytes - self._cost(live.clip(min=expected)).sum()
        next_up = waiting[: self.most_rows - len(live)]
        count = int((self._cost(next_up.clip(min=expected)).cumsum() <= free).sum())
        if not len(live):
            return max(1, count)
        return count if count >= min(len(waiting), REFILL_SHARE * (len(live) + count)) else 0

    def staying(self, lengths: Int[np.ndarray, " prefix"]) -> int:
        """How many of these prefixes, the oldest first, have room for this step. One always goes on."""
        return max(1, int((self._cost(lengths).cumsum() <= self.bytes).sum()))

    def _cost(self, lengths: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
        return pages_for(lengths) * (PAGE * self.token_bytes) + self.row_overhead


class Feed(NamedTuple):
    """The newest token of each live prefix."""

    plan: Plan
    tokens: Int[np.ndarray, "4 prefix"]
    """The columns of `Tokens`."""
    parents: Int[np.ndarray, " prefix"]
    """The prefix of the step before that it grew from, or -1."""
    trees: Int[np.ndarray, " prefix"]
    """Its prompt's index in the batch."""


class PlainStep:
    def __init__(self, prefill: Pass, prompts: PromptCache, most_pages: int) -> None:
        self.prefill = prefill
        self.cache = PagedCache(prompts, most_pages)

    def __call__(self, feed: Feed) -> Pass:
        network = self.prefill.network
        with cheapest_mode(self.prefill.plan):
            self.cache.advance(feed.parents, feed.trees)
            tokens = Tokens.of(feed.tokens, network.device, are_long=self.prefill.tokens.are_long)
            return Pass(feed.plan, network, tokens, self.cache.attend, self.prefill.keep)


def cheapest_mode(plan: Plan) -> AbstractContextManager[object]:
    """Small operations cost less in inference mode, but a user's hook could not keep its tensors for autograd."""
    return torch.no_grad() if any(isinstance(edit, Hook) for edit in plan.edits) else torch.inference_mode()
