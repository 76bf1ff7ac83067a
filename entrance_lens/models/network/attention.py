"""The seam through which a Hugging Face attention module hands its queries, keys and values to us."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "entrance_lens"


@dataclass(frozen=True)
class Heads:
    """One attention module's work on packed tokens, after projections and rotation."""

    query: Float[Tensor, "token head d_head"]
    key: Float[Tensor, "token kv_head d_head"]
    value: Float[Tensor, "token kv_head d_head"]
    scale: float
    softcap: float | None
    window: int | None
    at_pattern: Callable[[Tensor], Tensor] | None = None
    """If given, the weights pass through it, as [token, head, position of the key]."""

    def within_window(self, distance: Int[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
        return distance < self.window if self.window else torch.ones_like(distance, dtype=torch.bool)

    def logits(self, scores: Tensor, visible: Tensor) -> Tensor:
        """What the softmax takes, in float32, from the products of queries and keys."""
        scores = scores.float() * self.scale
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        return scores.where(visible, -1e30)


Attend = Callable[[Heads], Float[Tensor, "token head d_head"]]


def attend(
    heads: Heads,
    query: Float[Tensor, "batch head query d_head"],
    key: Float[Tensor, "batch kv_head key d_head"],
    value: Float[Tensor, "batch kv_head key d_head"],
    visible: Bool[Tensor, "#batch #query key"],
) -> Float[Tensor, "batch head query d_head"]:
    """Plain attention."""
    grouped = rearrange(query, "b (kv group) q d -> b kv group q d", kv=key.shape[1])
    scores = einsum(grouped, key, "b kv group q d, b kv k d -> b kv group q k")
    weights = heads.logits(scores, visible[:, None, None]).softmax(-1).to(value.dtype)
    return einsum(weights, value, "b kv group q k, b kv k d -> b kv group q d").flatten(1, 2)


def causal(heads: Heads) -> Float[Tensor, "token head d_head"]:
    """Attention over one sequence."""
    positions = torch.arange(len(heads.query), device=heads.query.device)
    distance = positions[:, None] - positions
    query, key, value = (rearrange(x, "t h d -> 1 h t d") for x in (heads.query, heads.key, heads.value))
    mixed = attend(heads, query, key, value, ((distance >= 0) & heads.within_window(distance))[None])
    return rearrange(mixed, "1 h t d -> t h d")


def _interface(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **given: Any
) -> tuple[Tensor, None]:
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    heads = Heads(query, key, value, scaling, given.get("softcap"), given.get("sliding_window"))
    return given["attend"](heads)[None], None


AttentionInterface.register(IMPLEMENTATION, _interface)
