"""All that differs between model families. Nothing else in the package names an architecture.

An entry gives module paths. It is verified whenever a checkpoint loads: the parts must hold every
parameter, and running them in order must give the model's own logits.
"""

from dataclasses import dataclass, replace
from typing import Any

import transformers
from packaging.version import Version
from torch import nn

from entrance_lens.errors import InputError

MULTIPLIER_KEYS = ("residual_multiplier", "embedding_multiplier", "logits_scaling")
SINKS = ".sinks"
"""Granite's config keys, and the end of a weight's name in gpt-oss. No entry can describe what they do."""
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
    softcap_key: str | None = None
    """The config value that caps the logits."""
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


def candidates(model: Any) -> list[Architecture]:
    """Its own entry. For a type outside the table, those whose modules exist in it and hold all of its weights."""
    config = model.config
    if listed := ARCHITECTURES.get(config.model_type):
        if listed.min_transformers and Version(transformers.__version__) < Version(listed.min_transformers):
            raise InputError(
                f"The model type '{config.model_type}' needs transformers {listed.min_transformers} or later."
            )
        return [listed]
    if odd := sorted(set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES):
        raise InputError(f"The model type '{config.model_type}' is not supported: it has layers of {odd[0]}.")
    if odd := [key for key in MULTIPLIER_KEYS if getattr(config, key, 1) != 1]:
        raise InputError(f"The model type '{config.model_type}' is not supported: it scales the stream by {odd[0]}.")
    if any(name.endswith(SINKS) for name, _ in model.named_parameters()):
        raise InputError(f"The model type '{config.model_type}' is not supported: its attention has learned sinks.")
    entries = (
        replace(e, rotary_by_layer_type=by_type, min_transformers=None)
        for e in ARCHITECTURES.values()
        for by_type in (False, True)
    )
    if not (fitting := [entry for entry in dict.fromkeys(entries) if _fits(model, entry)]):
        raise _unknown_type(model)
    return fitting


def _fits(model: Any, entry: Architecture) -> bool:
    modules = dict(model.named_modules(remove_duplicate=False))
    inner = [path for branch in (entry.attention, entry.mlp) for path in vars(branch).values() if path]
    paths = [entry.embedding, entry.final_norm, *filter(None, (entry.rotary, entry.learned_positions))]
    paths += [f"{entry.blocks}.{index}.{path}" for index in range(model.config.num_hidden_layers) for path in inner]
    if not set(paths) <= modules.keys() or (entry.parallel_key and not hasattr(model.config, entry.parallel_key)):
        return False
    parts = [*map(modules.__getitem__, paths), model.get_output_embeddings()]
    return {id(w) for part in parts for w in part.parameters()} == set(map(id, model.parameters()))


def _unknown_type(model: Any) -> InputError:
    """With the entry to add, filled in as far as the model's own module names show it."""
    names = {id(module): name for name, module in model.named_modules()}
    blocks = max((m for m in model.modules() if isinstance(m, nn.ModuleList)), key=len, default=nn.ModuleList())
    inside = [name for block in blocks[:1] for name, _ in block.named_children()]

    def named(choices: list[str], *words: str) -> str:
        return next((name for name in choices if any(word in name.rpartition(".")[2] for word in words)), "?")

    outside = [name for name in names.values() if not name.startswith(names.get(id(blocks), "?"))]
    norms = [name for name in inside if "norm" in name or "ln" in name]
    branches = [name for name in inside if name not in norms]
    return InputError(
        f"The model type '{model.config.model_type}' is not supported: its modules match no entry. If each block "
        f"adds an attention and an MLP branch to the stream, add this to ARCHITECTURES in "
        "entrance_lens/models/architectures.py, with "
        f'{", ".join(norms) or "its norms"} as `before` or `after`: "{model.config.model_type}": Architecture('
        f'embedding="{names[id(model.get_input_embeddings())]}", blocks="{names.get(id(blocks), "?")}", '
        f'attention=BranchPaths("{named(branches, "att")}"), mlp=BranchPaths("{named(branches, "mlp", "f")}"), '
        f'final_norm="{named(outside, "norm", "ln")}", rotary="{named(outside, "rotary")}")'.replace(', rotary="?"', "")
    )
