"""The engine: `sample`, `score` and `sweep` under edits, recording any site at any position role."""

from typing import Any

import numpy as np
import torch

from entrance_lens.engine.budget import memory_budget
from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.edits import (
    ActivationPatch,
    ForcedPrefix,
    Gates,
    Hook,
    HookTokens,
    LowRankBlend,
    ModuleSwap,
    OtherPrompt,
    RandomShift,
    Record,
    Temperature,
    WeightBlend,
    logit_mix,
)
from entrance_lens.engine.prompts import as_prompt, make_prompt
from entrance_lens.engine.sampler import sample
from entrance_lens.engine.scorer import score, sweep
from entrance_lens.engine.tree import Scored, Tree
from entrance_lens.errors import InputError
from entrance_lens.models.sites import BLOCK_INPUT, HOOK_NAMES, Site, branches
from entrance_lens.tasks.format import Sampling
from entrance_lens.tasks.roles import ENTRANCE, ROLES, Role

__all__ = [
    "ENTRANCE",
    "ROLES",
    "ActivationPatch",
    "ForcedPrefix",
    "Gates",
    "Hook",
    "HookTokens",
    "LowRankBlend",
    "ModuleSwap",
    "OtherPrompt",
    "RandomShift",
    "Record",
    "Role",
    "Sampling",
    "Site",
    "Temperature",
    "Tree",
    "WeightBlend",
    "as_prompt",
    "branches",
    "logit_mix",
    "make_prompt",
    "memory_budget",
    "sample",
    "score",
    "sweep",
    "to_activation_cache",
]


def to_activation_cache(result: Scored | Sample, model: Any, continuation: int = 0) -> Any:
    """The recorded positions of a sample, or of the prompt and one continuation of a tree, in a batch of one.

    Args:
        result: One result of `score` or `sample` that recorded something.
        model: The `TransformerBridge` that the cache's own methods will use.
        continuation: Which of a tree's continuations to follow.
    """
    from transformer_lens import ActivationCache

    recorded = result.recorded
    depth = 0
    if isinstance(result, Scored):
        tree = result.tree
        nodes = result.recorded_nodes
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
