"""The model families that the engine runs part by part, with its own attention. Any other runs its own forward pass.

An entry gives module paths. It is verified whenever a checkpoint loads: the parts must hold every
parameter, and running them in order must give the model's own logits.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import transformers
from packaging.version import Version

from entrance_lens.errors import InputError

_LAYER_TYPES = {"full_attention", "sliding_attention"}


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
    takes_positions: bool = False
    """Whether attention wants each token's position beside its rotation."""
    min_transformers: str | None = None
    """Set if older releases that the kit supports build the model in another way."""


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
    "granite": _LLAMA,
    "ministral3": replace(_LLAMA, takes_positions=True),
    "glm4": replace(
        _LLAMA,
        attention=BranchPaths("self_attn", before="input_layernorm", after="post_self_attn_layernorm"),
        mlp=BranchPaths("mlp", before="post_attention_layernorm", after="post_mlp_layernorm"),
    ),
    "olmo2": _OLMO,
    "olmo3": replace(_OLMO, rotary_by_layer_type=True, min_transformers="5.17"),
    "gemma2": replace(
        _LLAMA,
        attention=BranchPaths("self_attn", before="input_layernorm", after="post_attention_layernorm"),
        mlp=BranchPaths("mlp", before="pre_feedforward_layernorm", after="post_feedforward_layernorm"),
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


def candidates(model: Any) -> list[Architecture]:
    """Its own entry. For a type outside the table, any whose modules exist in it and hold all of its weights."""
    config = model.config
    if listed := ARCHITECTURES.get(config.model_type):
        if listed.min_transformers and Version(transformers.__version__) < Version(listed.min_transformers):
            raise InputError(
                f"The model type '{config.model_type}' needs transformers {listed.min_transformers} or later."
            )
        return [listed]
    has_other_layers = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    if has_other_layers or any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        return []
    entries = (
        replace(e, rotary_by_layer_type=by_type, min_transformers=None)
        for e in ARCHITECTURES.values()
        for by_type in (False, True)
    )
    return [entry for entry in dict.fromkeys(entries) if _fits(model, entry)]


def multiplier(config: Any, of: Literal["embedding", "residual"]) -> float:
    """Granite scales what goes into the stream."""
    return getattr(config, f"{of}_multiplier", None) or 1.0


def logit_scale(config: Any) -> float:
    """Cohere and Falcon-H1 multiply the logits, and Granite divides them."""
    cohere, falcon, granite = (
        getattr(config, key, None) or 1.0 for key in ("logit_scale", "lm_head_multiplier", "logits_scaling")
    )
    return cohere * falcon / granite


def short_context(config: Any) -> int | None:
    """LongRoPE rotates a sequence of more tokens than this by other frequencies, from its first token on."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _fits(model: Any, entry: Architecture) -> bool:
    modules = dict(model.named_modules(remove_duplicate=False))
    inner = [path for branch in (entry.attention, entry.mlp) for path in vars(branch).values() if path]
    paths = [entry.embedding, entry.final_norm, *filter(None, (entry.rotary, entry.learned_positions))]
    paths += [f"{entry.blocks}.{index}.{path}" for index in range(model.config.num_hidden_layers) for path in inner]
    if not set(paths) <= modules.keys() or (entry.parallel_key and not hasattr(model.config, entry.parallel_key)):
        return False
    parts = [*map(modules.__getitem__, paths), model.get_output_embeddings()]
    return {id(w) for part in parts for w in part.parameters()} == set(map(id, model.parameters()))
