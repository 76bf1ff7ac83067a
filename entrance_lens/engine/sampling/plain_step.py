"""One step of decoding, in tensor operations of whatever shape it happens to have. It takes any edit."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int

from entrance_lens.engine.edits import Hook
from entrance_lens.engine.forward import Pass
from entrance_lens.engine.packing.forest import Tokens
from entrance_lens.engine.plan import Plan
from entrance_lens.engine.sampling.cache import PagedCache, PromptCache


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
        self.prefill, self.cache = prefill, PagedCache(prompts, most_pages)
        self.has_hooks = any(isinstance(edit, Hook) for edit in prefill.plan.edits)

    def __call__(self, feed: Feed) -> Pass:
        network = self.prefill.network
        # Small operations cost less in inference mode, but a user's hook could not keep its tensors for autograd.
        with torch.no_grad() if self.has_hooks else torch.inference_mode():
            self.cache.advance(feed.parents, feed.trees)
            tokens = Tokens(*torch.as_tensor(feed.tokens, device=network.device))
            return Pass(feed.plan, network, tokens, self.cache.attend, self.prefill.keep)
