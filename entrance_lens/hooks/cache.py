"""Keys and values during sampling: one copy of each prompt's, and one slot for each distinct live prefix."""

from collections.abc import Hashable

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from entrance_lens.hooks.forest import Forest
from entrance_lens.models.attention import Heads, attend


class PromptCache:
    """Runs attention over the prompts, and keeps each module's keys and values, one padded row a prompt."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        device = forest.tokens.ids.device
        self.lengths = torch.tensor([len(tree) for tree in forest.trees], device=device)
        self.offsets = torch.arange(forest.depth, device=device)
        starts = torch.as_tensor(forest.starts, device=device)
        self._nodes = starts[:, None] + torch.minimum(self.offsets, self.lengths[:, None] - 1)
        self.stored: dict[Hashable, list[Float[Tensor, "prompt kv_head position d_head"]]] = {}

    def attend(self, owner: Hashable, heads: Heads) -> Float[Tensor, "token head d_head"]:
        self.stored[owner] = [x[self._nodes].transpose(1, 2).contiguous() for x in (heads.key, heads.value)]
        return self.forest.attend(owner, heads)


class PrefixCache:
    """Attention for one new token in each slot. The live slots are always the first ones.

    A prefix keeps its slot while it grows. Its history is copied only when it forks, or when it moves down
    into the place of one that finished.
    """

    def __init__(self, prompts: PromptCache, capacity: int, max_steps: int) -> None:
        self.prompts, self.capacity, self.max_steps = prompts, capacity, max_steps
        self.stored: dict[Hashable, list[Float[Tensor, "slot kv_head step d_head"]]] = {}
        self.steps = 0

    def advance(self, parents: np.ndarray, prompts: np.ndarray) -> np.ndarray:
        """Give a slot to each new prefix, from the slot of its parent and its prompt. Returns the slots."""
        count = len(parents)
        stays = np.zeros(count, dtype=bool)
        stays[np.unique(parents, return_index=True)[1]] = True
        stays &= parents < count
        slots = parents.copy()
        slots[~stays] = np.setdiff1d(np.arange(count), parents[stays])
        device = self.prompts.lengths.device
        if self.steps and not stays.all():
            source, destination = (torch.as_tensor(x[~stays], device=device) for x in (parents, slots))
            for history in (x for pair in self.stored.values() for x in pair):
                history[destination, :, : self.steps] = history[source, :, : self.steps]
        self.steps += 1

        prompt_of_slot = prompts[np.argsort(slots)]
        order = np.argsort(prompt_of_slot, kind="stable")
        seat = np.empty(count, dtype=np.int64)
        seat[order] = np.arange(count) - np.searchsorted(prompt_of_slot[order], prompt_of_slot[order])
        self._prompt, self._seat = (torch.as_tensor(x, device=device) for x in (prompt_of_slot, seat))
        self._seats = int(seat.max()) + 1
        return slots

    def attend(self, owner: Hashable, heads: Heads) -> Float[Tensor, "slot head d_head"]:
        """Attend to the prompt and to the slot's own tokens apart, then join the two softmaxes."""
        of_prompt, prompt_total = self._attend_to_prompt(owner, heads)
        of_own, own_total = self._attend_to_own(owner, heads)
        share = torch.sigmoid(own_total - prompt_total)[..., None]
        return torch.lerp(of_prompt.float(), of_own.float(), share).to(heads.query.dtype)

    def _attend_to_prompt(self, owner: Hashable, heads: Heads) -> tuple[Tensor, Tensor]:
        lengths, offsets = self.prompts.lengths[:, None], self.prompts.offsets
        seated = heads.query.new_zeros(len(lengths), self._seats, *heads.query.shape[1:])
        seated[self._prompt, self._seat] = heads.query
        visible = (offsets < lengths) & heads.within_window(lengths + self.steps - 1 - offsets)
        key, value = self.prompts.stored[owner]
        mixed, total = attend(heads, seated.transpose(1, 2), key, value, visible[:, None])
        return mixed[self._prompt, :, self._seat], total[self._prompt, :, self._seat]

    def _attend_to_own(self, owner: Hashable, heads: Heads) -> tuple[Tensor, Tensor]:
        count, kv_heads, width = heads.key.shape
        if owner not in self.stored:
            self.stored[owner] = [heads.key.new_empty(self.capacity, kv_heads, self.max_steps, width) for _ in "kv"]
        key, value = (history[:count, :, : self.steps] for history in self.stored[owner])
        key[:, :, -1], value[:, :, -1] = heads.key, heads.value
        distance = torch.arange(self.steps - 1, -1, -1, device=key.device)
        query = rearrange(heads.query, "slot head d -> slot head 1 d")
        mixed, total = attend(heads, query, key, value, heads.within_window(distance)[None, None])
        return mixed[:, :, 0], total[:, :, 0]
