"""The decoding loop. Rows wait for room, and take the places of those that have finished."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from entrance_lens.hooks.cache import PrefixCache, PromptCache
from entrance_lens.hooks.distribution import entropy, next_token
from entrance_lens.hooks.edits import Record
from entrance_lens.hooks.forest import Tokens
from entrance_lens.hooks.forward import Pass
from entrance_lens.hooks.plan import EARLY_ROLES, role_indices
from entrance_lens.hooks.prompts import ROLE_INDEX, Prompt
from entrance_lens.models.sites import UNEMBEDDING, Site
from entrance_lens.tasks.format import Sampling

REFILL_SHARE = 0.25
"""Waiting rows start once this much of the batch is free, so that those that start together share prefixes."""


@dataclass(frozen=True)
class Sample:
    """One completion, with any forced prefix. Its ids include the token that ended it."""

    text: str
    ids: tuple[int, ...]
    truncated: bool
    """Whether the length limit cut it off."""
    unreached: bool
    """Whether it has no position at which one of the edits acts."""
    logprobs: Float[np.ndarray, " step"]
    entropies: Float[np.ndarray, " step"]
    roles: Int[np.ndarray, " step"]
    """Indices into `ROLES`."""
    recorded: dict[Site, Float[Tensor, "position width"]]
    """At the steps that have a recorded role. Record the prompt's positions with `score`."""


class Row(NamedTuple):
    tree: int
    """Its prompt's index in the batch."""
    place: int
    """Its prompt's index in the call."""
    sample: int


class Decoding:
    def __init__(
        self, rows: list[Row], prompts: Sequence[Prompt], prefill: Pass, sampling: Sampling, seed: int, record: Record
    ) -> None:
        self.rows, self.prefill, self.sampling, self.record = rows, prefill, sampling, record
        self.prompts = [prompts[row.place] for row in rows]
        shape = (len(rows), sampling.max_new_tokens)
        self.ids, self.roles = np.full(shape, -1, np.int32), np.full(shape, -1, np.int8)
        """A forced token stands in `ids` beforehand."""
        self.logprobs, self.entropies, self.uniforms = (np.zeros(shape, np.float32) for _ in range(3))
        for index, (row, prompt) in enumerate(zip(rows, self.prompts, strict=True)):
            key = int.from_bytes(hashlib.sha256(prompt.key.encode()).digest()[:16])
            self.uniforms[index] = np.random.default_rng([key, row.sample, seed]).random(shape[1], np.float32)
            forced = prefill.plan.forced[row.place][: shape[1]]
            self.ids[index, : len(forced)] = forced
        self.lengths, self.finished = np.zeros(len(rows), dtype=np.int64), np.zeros(len(rows), dtype=bool)
        self.recorded: list[dict[Site, list[Tensor]]] = [{site: [] for site in record.sites} for _ in rows]
        self.empty: dict[Site, Tensor] = {}

    def run(self, prompt_cache: PromptCache, roots: np.ndarray, capacity: int) -> None:
        """`roots` has each prompt's last node. A live row's prefix is a slot, or its prompt while it has just begun."""
        capacity, limit, network = min(capacity, len(self.rows)), self.sampling.max_new_tokens, self.prefill.network
        cache, late = PrefixCache(prompt_cache, capacity, limit), self.prefill.plan.after_entrance()
        trees, places, _ = np.array(self.rows).T
        live, prefixes, waiting = np.arange(0), np.arange(0), np.arange(len(self.rows))
        texts: dict[int, str] = {}

        def has_room() -> bool:
            return len(waiting) > 0 and capacity - len(live) >= min(len(waiting), REFILL_SHARE * capacity)

        while len(live) or len(waiting):
            if has_room():
                new, waiting = np.split(waiting, [capacity - len(live)])
                begun, root_of = np.unique(trees[new], return_inverse=True)
                self._draw(self.prefill, roots[begun], new, root_of)
                live, prefixes = np.r_[live, new], np.r_[prefixes, capacity + trees[new]]

            # Rows that drew the same token after the same prefix still share a prefix.
            _, first, child_of = np.unique(prefixes << 32 | self.ids[live, self.lengths[live] - 1], True, True)
            leaders, parents = live[first], prefixes[first]
            grown = [
                self._grow(texts.get(p, ""), row) for p, row in zip(parents.tolist(), leaders.tolist(), strict=True)
            ]
            unfinished = np.array([text is not None for text in grown])
            self.finished[live] = ~unfinished[child_of]
            goes_on = unfinished & (self.lengths[leaders] < limit)
            live, prefixes, child_of = (column[goes_on[child_of]] for column in (live, prefixes, child_of))
            if not len(live) or has_room():
                continue
            slots = np.full(len(first), -1)
            slots[goes_on] = cache.advance(*(x[goes_on] for x in (parents, trees[leaders], self.lengths[leaders] - 1)))

            by_slot = np.flatnonzero(goes_on)[np.argsort(slots[goes_on])]
            texts = {slot: grown[child] or "" for slot, child in enumerate(by_slot.tolist())}
            leaders, prefixes, steps = leaders[by_slot], slots[child_of], self.lengths[leaders[by_slot]] - 1
            roles = [self.prompts[row].role_after(texts[slot]) for slot, row in enumerate(leaders.tolist())]
            positions = prompt_cache.lengths[trees[leaders]] + steps
            columns = np.stack([self.ids[leaders, steps], positions, [ROLE_INDEX[r] for r in roles], places[leaders]])
            tokens = Tokens(*torch.as_tensor(columns, device=network.device))
            plan = late if EARLY_ROLES.isdisjoint(roles) else self.prefill.plan
            done = Pass(plan, network, tokens, cache.attend, self.record.sites)
            self._draw(done, np.arange(len(leaders)), live, prefixes)

    def _draw(self, done: Pass, nodes: np.ndarray, rows: np.ndarray, node_of: np.ndarray) -> None:
        """The next token of each row, from its one of these nodes. All rows come back from the device at once."""
        steps = self.lengths[rows]
        given = (nodes, node_of, self.uniforms[rows, steps], self.ids[rows, steps].astype(np.int64))
        chosen, own, uniforms, forced = (torch.as_tensor(x, device=done.stream.device) for x in given)
        outputs, roles = done.read(chosen), done.tokens.roles[chosen]
        table = next_token(outputs[UNEMBEDDING], roles, self.sampling, done.plan.temperatures)
        tokens = table.draw(own, uniforms).where(forced < 0, forced)
        columns = (tokens, table.of(own, tokens).where(forced < 0, 0), entropy(table.logprobs)[own], roles[own])
        drawn = torch.stack([column.float() for column in columns]).cpu().numpy()  # Exact for ids under 2 ** 24.
        at = rows, steps
        self.ids[at], self.logprobs[at], self.entropies[at], self.roles[at] = drawn
        self.lengths[rows] += 1
        for site in self.record.sites:
            wanted = np.isin(self.roles[rows, steps], role_indices(self.record.roles))
            values = outputs[site] if site in outputs else done.kept[site][chosen]
            values = values[torch.as_tensor(node_of[wanted], device=values.device)].cpu()
            self.empty[site] = values[:0]
            for row, value in zip(rows[wanted], values.split(1), strict=False):
                self.recorded[row][site].append(value)

    def _grow(self, text: str, row: int) -> str | None:
        """The text with the row's newest token, or None if that token ends it."""
        prompt, token = self.prompts[row], self.ids.item(row, self.lengths.item(row) - 1)
        if token in prompt.codec.end_ids:
            return None
        grown = text + prompt.codec.piece(token)
        return None if prompt.stop and prompt.stop in grown[max(0, len(text) - len(prompt.stop)) :] else grown

    def result(self, row: int, unreached: bool) -> Sample:
        written = slice(self.lengths[row])
        ids = tuple(self.ids[row, written].tolist())
        return Sample(
            self.prompts[row].codec.decode(ids),
            ids,
            truncated=not self.finished[row],
            unreached=unreached,
            logprobs=self.logprobs[row, written].copy(),
            entropies=self.entropies[row, written].copy(),
            roles=self.roles[row, written].astype(np.int64),
            recorded={site: torch.cat([self.empty[site], *parts]) for site, parts in self.recorded[row].items()},
        )
