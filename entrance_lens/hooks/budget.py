"""How much goes into one batch."""

import torch

from entrance_lens.errors import InputError
from entrance_lens.hooks.plan import Plan
from entrance_lens.models.checkpoint import Checkpoint

CPU_BYTES = 1 << 30
GPU_SHARE = 0.25
MAX_CPU_TOKENS = 2048
"""Beyond this, activations leave the processor's cache and a pass gets slower."""
MAX_GPU_TOKENS = 32_768
FLOATS_PER_WIDTH_WITH_GRADIENTS = 64
"""What one block keeps for the backward pass, per token and unit of width, with both checkpoints' modules."""


def forward_tokens(checkpoint: Checkpoint, *, gradients: bool = False) -> int:
    config = checkpoint.model.config
    per_block = FLOATS_PER_WIDTH_WITH_GRADIENTS if gradients else 4
    return _fit(checkpoint, 4 * config.hidden_size * (per_block * checkpoint.network.blocks + 32))


def logit_rows(checkpoint: Checkpoint) -> int:
    """Top-p sorts the vocabulary, which takes several copies of the logits."""
    return _fit(checkpoint, 4 * 16 * checkpoint.model.config.vocab_size)


def sampling_rows(plan: Plan, steps: int) -> int:
    config, network = plan.checkpoint.model.config, plan.checkpoint.network
    head_width = getattr(config, "head_dim", None) or config.hidden_size // network.heads
    kv_width = 2 * head_width * getattr(config, "num_key_value_heads", network.heads)
    modules = network.blocks * (1 + len(plan.donors)) + sum(site.part == "attention" for site in plan.swaps)
    per_row = modules * kv_width * steps * network.dtype.itemsize
    return min(_fit(plan.checkpoint, per_row), logit_rows(plan.checkpoint))


def check_length(checkpoint: Checkpoint, positions: int) -> None:
    if (limit := checkpoint.network.max_positions) and positions > limit:
        raise InputError(
            f"The prompt and its completion need {positions} positions, and '{checkpoint.name}' has {limit}. "
            "Lower --max-new-tokens or shorten the prompt."
        )


def _fit(checkpoint: Checkpoint, bytes_each: int) -> int:
    device = checkpoint.network.device
    if device.type != "cuda":
        return max(1, min(MAX_CPU_TOKENS, CPU_BYTES // bytes_each))
    spare = torch.cuda.get_device_properties(device).total_memory - torch.cuda.memory_allocated(device)
    return max(1, min(MAX_GPU_TOKENS, int(GPU_SHARE * spare) // bytes_each))
