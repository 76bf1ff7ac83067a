"""Reading recorded activations: through the final norm and unembedding, or as a TransformerLens cache."""

from typing import Any

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn

from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.tree import Scored
from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.sites import BLOCK_INPUT, FINAL_NORM, HOOK_NAMES, UNEMBEDDING, Site

LARGE = 100.0
"""A stream of this size makes the norm's epsilon negligible."""


def lens_logits(checkpoint: Checkpoint, stream: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocabulary"]:
    """The logits, on the CPU, that this stream would give if it were the last."""
    units = checkpoint.network.units
    return units[UNEMBEDDING](units[FINAL_NORM](stream.to(checkpoint.network.device))).float().cpu()


def direct_effects(
    checkpoint: Checkpoint, parts: Float[Tensor, "part token d_model"], direction: Float[Tensor, "token vocabulary"]
) -> Float[Tensor, "part token"]:
    """What each of the parts that sum to the last stream adds to the logits along a direction, before any soft cap."""
    norm, device = checkpoint.network.units[FINAL_NORM], checkpoint.network.device
    parts = parts.to(device, torch.float32)
    bias = norm(torch.zeros_like(parts[0])).float()
    normed = norm(parts.sum(0)).float() - bias
    if any(isinstance(module, nn.LayerNorm) for module in norm.modules()):
        parts = parts - parts.mean(-1, keepdim=True)
    size = parts.square().mean(-1, keepdim=True).sqrt()
    gained = (norm(LARGE * parts / size.clamp(min=1e-20)).float() - bias) * size
    scale = normed.norm(dim=-1) / gained.sum(0).norm(dim=-1)
    weight = checkpoint.model.get_output_embeddings().weight
    along = (direction.to(weight) @ weight).float()
    return (einsum(gained, along, "part token d, token d -> part token") * scale).cpu()


def to_activation_cache(result: Scored | Sample, model: Any, continuation: int = 0) -> Any:
    """The recorded positions of a sample, or of the prompt and one continuation of a tree, in a batch of one.

    Args:
        result: One result of `score` or `sample` that recorded something.
        model: The `TransformerBridge` that the cache's own methods will use.
        continuation: Which of a tree's continuations to follow.
    """
    from transformer_lens import ActivationCache

    recorded, depth = result.recorded, 0
    if isinstance(result, Scored):
        tree, nodes = result.tree, result.recorded_nodes
        last = tree.predictors[continuation, tree.lengths[continuation] - 1] if len(tree.lengths) else tree.root
        depth = int(tree.positions[last]) + 1
        on_path = torch.as_tensor(np.flatnonzero((nodes <= last) & (last < tree.ends[nodes])))
        recorded = {site: values[on_path] for site, values in recorded.items()}
    cache: dict[str, torch.Tensor] = {}
    for site, values in recorded.items():
        shaped = values.unflatten(-1, (model.cfg.n_heads, -1)) if site.part == "heads" else values
        shaped = values.transpose(0, 1)[..., :depth] if site.part == "pattern" else shaped
        cache |= dict.fromkeys(_names(site, model), shaped[None])
    return ActivationCache(cache, model)


def _names(site: Site, model: Any) -> list[str]:
    if site.part == "head":
        raise InputError(f"TransformerLens has no hook for one head. Record blocks.{site.block}.attn.hook_z instead.")
    names = [name if site.block is None else f"blocks.{site.block}.{name}" for name in HOOK_NAMES[site.part]]
    if site.part == "embedding" and "pos_embed.hook_out" in model.hook_dict:
        names = []
    following = 0 if site.block is None else site.block + 1
    if site.part in ("embedding", "residual") and following < model.cfg.n_layers:
        names += [f"blocks.{following}.{name}" for name in BLOCK_INPUT]
    return names
