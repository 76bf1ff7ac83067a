"""All that differs between model families. Nothing else in the package names an architecture.

An entry gives module paths. It is verified whenever a checkpoint loads: the parts must hold every
parameter, and running them in order must give the model's own logits.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class BranchPaths:
    """A residual branch inside a block: its module, and the norms before and after it."""

    module: str
    before: str | None = None
    after: str | None = None


@dataclass(frozen=True)
class Architecture:
    embedding: str
    blocks: str
    attention: BranchPaths
    mlp: BranchPaths
    final_norm: str
    mlp_output: str = "down_proj"
    """The projection inside the MLP that reads its neurons."""
    rotary: str | None = None
    rotary_by_layer_type: bool = False
    learned_positions: str | None = None
    parallel_key: str | None = None
    """The config flag under which attention and MLP read the same input."""
    softcap_key: str | None = None
    """The config value that caps the logits."""
    min_transformers: str | None = None
    """Set if older releases that the kit supports build the model in another way."""


MULTIPLIER_KEYS = ("residual_multiplier", "embedding_multiplier", "logits_scaling")
SINKS = ".sinks"
"""Granite's config keys, and the end of a weight's name in gpt-oss. No entry can describe what they do."""

_LLAMA = Architecture(
    embedding="model.embed_tokens",
    blocks="model.layers",
    attention=BranchPaths("self_attn", before="input_layernorm"),
    mlp=BranchPaths("mlp", before="post_attention_layernorm"),
    final_norm="model.norm",
    rotary="model.rotary_emb",
)

_OLMO = replace(
    _LLAMA,
    attention=BranchPaths("self_attn", after="post_attention_layernorm"),
    mlp=BranchPaths("mlp", after="post_feedforward_layernorm"),
)

ARCHITECTURES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "olmo2": _OLMO,
    "olmo3": replace(_OLMO, rotary_by_layer_type=True, min_transformers="5.17"),
    "gemma2": replace(
        _LLAMA,
        attention=BranchPaths("self_attn", before="input_layernorm", after="post_attention_layernorm"),
        mlp=BranchPaths("mlp", before="pre_feedforward_layernorm", after="post_feedforward_layernorm"),
        softcap_key="final_logit_softcapping",
    ),
    "gpt2": Architecture(
        embedding="transformer.wte",
        blocks="transformer.h",
        attention=BranchPaths("attn", before="ln_1"),
        mlp=BranchPaths("mlp", before="ln_2"),
        final_norm="transformer.ln_f",
        mlp_output="c_proj",
        learned_positions="transformer.wpe",
    ),
    "gpt_neox": Architecture(
        embedding="gpt_neox.embed_in",
        blocks="gpt_neox.layers",
        attention=BranchPaths("attention", before="input_layernorm"),
        mlp=BranchPaths("mlp", before="post_attention_layernorm"),
        final_norm="gpt_neox.final_layer_norm",
        mlp_output="dense_4h_to_h",
        rotary="gpt_neox.rotary_emb",
        parallel_key="use_parallel_residual",
    ),
}
