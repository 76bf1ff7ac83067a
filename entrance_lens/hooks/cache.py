"""Keys and values during sampling: one copy of each prompt's, and one slot for each distinct live prefix."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from entrance_lens.hooks.forest import Forest
from entrance_lens.models.attention import Heads

ROOM = 32
"""A slot's history grows by this many steps at a time."""


class PromptCache:
    """Runs attention over the prompts, and keeps each module's keys and values, one padded row a prompt."""

    def __init__(self, forest: Forest, places: Sequence[np.ndarray]) -> None:
        self.forest, self.lengths = forest, np.array(list(map(len, places)))
        padded = [np.pad(place, (0, self.lengths.max() - len(place))) for place in places]
        self._nodes = torch.as_tensor(np.stack(padded), device=forest.device)
        self.stored: dict[Hashable, list[Float[Tensor, "prompt kv_head position d_head"]]] = {}

    def attend(self, owner: Hashable, heads: Heads) -> Float[Tensor, "token head d_head"]:
        self.stored[owner] = [x[self._nodes].transpose(1, 2).contiguous() for x in (heads.key, heads.value)]
        return self.forest.attend(owner, heads)


class PrefixCache:
    """Attention for one new token in each slot. The live slots are always the first ones, and differ in length.

    A prefix keeps its slot while it grows. Its history is copied only when it forks, or when it moves down
    into the place of one that finished.
    """

    def __init__(self, prompts: PromptCache, capacity: int, max_steps: int) -> None:
        self.prompts, self.capacity, self.max_steps = prompts, capacity, max_steps
        self.stored: dict[Hashable, Float[Tensor, "2 slot kv_head step d_head"]] = {}

    def advance(self, parents: np.ndarray, prompts: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Give a slot to each new prefix, from its parent's slot, its prompt and its parent's length.

        A parent of length 0 is the prompt itself, and has no slot. Returns the slots.
        """
        count, grown = len(parents), steps > 0
        stays = np.zeros(count, dtype=bool)
        stays[np.unique(np.where(grown, parents, -1), return_index=True)[1]] = True
        stays &= grown & (parents < count)
        slots = parents.copy()
        slots[~stays] = np.setdiff1d(np.arange(count), parents[stays])
        if (moves := grown & ~stays).any():
            source, destination = self._tensor(np.stack([parents[moves], slots[moves]]))
            for history in self.stored.values():
                written = history[..., : int(steps[moves].max()), :]
                written.index_copy_(1, destination, written.index_select(1, source))
        self._arrange(*(column[np.argsort(slots)] for column in (prompts, steps)))
        return slots

    def _arrange(self, prompts: np.ndarray, steps: np.ndarray) -> None:
        """Slots of one prompt sit together, so that they read its keys in one product."""
        self._active = slice(int(prompts.min()), int(prompts.max()) + 1)
        order, seat = np.argsort(prompts, kind="stable"), np.empty_like(prompts)
        seat[order] = np.arange(len(prompts)) - np.searchsorted(prompts[order], prompts[order])
        self._seats, self._longest = int(seat.max()) + 1, int(steps.max()) + 1
        columns = (np.arange(len(prompts)), prompts - prompts.min(), seat, steps, self.prompts.lengths[prompts])
        self._slot, self._prompt, self._seat, self._step, self._length = self._tensor(np.stack(columns))
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, owner: Hashable, heads: Heads) -> Float[Tensor, "slot head d_head"]:
        """One softmax over the prompt and the slot's own tokens."""
        count, kv_heads, _ = heads.key.shape
        key, value = self._history(owner, heads.key)[:, :count, :, : self._longest]
        key[self._slot, :, self._step], value[self._slot, :, self._step] = heads.key, heads.value
        prompt_key, prompt_value = (x[self._active] for x in self.prompts.stored[owner])

        query = heads.query.unflatten(1, (kv_heads, -1))
        scores = torch.cat([self._by_prompt(query, prompt_key.mT), query @ key.mT], dim=-1)
        weights = heads.weights(scores, self._visible(heads)).to(value.dtype)
        of_prompt, of_own = weights.split([prompt_key.shape[2], self._longest], dim=-1)
        return (self._by_prompt(of_prompt, prompt_value) + of_own @ value).flatten(1, 2)

    def _history(self, owner: Hashable, like: Tensor) -> Tensor:
        """It starts as zeros, since a hidden key still has its value multiplied by 0."""
        held = self.stored.get(owner)
        if held is None or held.shape[3] < self._longest:
            steps = min(self.max_steps, self._longest + ROOM - 1 + self._longest // 4)
            self.stored[owner] = like.new_zeros(2, self.capacity, like.shape[1], steps, like.shape[2])
            if held is not None:
                self.stored[owner][..., : held.shape[3], :] = held
        return self.stored[owner]

    def _by_prompt(
        self, rows: Float[Tensor, "slot kv_head group inner"], matrices: Float[Tensor, "prompt kv_head inner outer"]
    ) -> Float[Tensor, "slot kv_head group outer"]:
        """Each slot's rows times its own prompt's matrices."""
        seated = rows.new_zeros(len(matrices), rows.shape[1], self._seats, *rows.shape[2:])
        seated[self._prompt, :, self._seat] = rows
        return (seated.flatten(2, 3) @ matrices).unflatten(2, (self._seats, -1))[self._prompt, :, self._seat]

    def _visible(self, heads: Heads) -> Tensor:
        if heads.window not in self._masks:
            device, step, length = self._step.device, self._step[:, None], self._length[:, None]
            in_prompt = torch.arange(int(self.prompts.lengths.max()), device=device)
            back = step - torch.arange(self._longest, device=device)
            seen = [(in_prompt < length) & heads.within_window(length + step - in_prompt)]
            self._masks[heads.window] = torch.cat([*seen, (back >= 0) & heads.within_window(back)], dim=1)[
                :, None, None
            ]
        return self._masks[heads.window]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.prompts.forest.device)
