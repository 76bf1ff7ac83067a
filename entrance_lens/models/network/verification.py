"""Taking a model apart by the architecture table, and verifying that the parts are the whole."""

import copy
from typing import Any

import torch
from torch import Tensor

from entrance_lens.errors import InputError
from entrance_lens.models.network.architectures import ARCHITECTURES, Architecture
from entrance_lens.models.network.attention import IMPLEMENTATION, Heads, causal
from entrance_lens.models.network.parts import AttentionBranch, Embedding, MlpBranch, Network, Readout, Unit
from entrance_lens.models.network.recognition import candidates
from entrance_lens.models.network.sites import EMBEDDING, FINAL_NORM, UNEMBEDDING, Site


class _Mismatch(Exception):
    pass


def build_network(model: Any) -> Network:
    """A type outside the table gets the first entry that fits its structure and gives its logits."""
    known, faults = model.config.model_type in ARCHITECTURES, []
    for paths in candidates(model):
        try:
            network = _assemble(model, paths)
            _verify(network, model, known)
            return network
        except (_Mismatch, AttributeError, TypeError) as fault:
            faults.append(fault)
    detail = next((fault for fault in faults if isinstance(fault, _Mismatch)), faults[0])
    if not known:
        raise InputError(
            f"The model type '{model.config.model_type}' is not supported. Its modules match an entry of the "
            f"architecture table, but {detail}: it computes something that no entry can describe."
        )
    raise InputError(
        f"The model does not match the architecture table's entry for '{model.config.model_type}': {detail}. "
        "Check that it is unmodified, and that the installed transformers is a supported version."
    )


def _assemble(model: Any, paths: Architecture) -> Network:
    config = copy.deepcopy(model.config)
    config._attn_implementation = IMPLEMENTATION
    find = model.get_submodule
    rotary = find(paths.rotary) if paths.rotary else None
    learned = find(paths.learned_positions) if paths.learned_positions else None
    units: dict[Site, Unit] = {EMBEDDING: Embedding(find(paths.embedding), learned)}
    for index, block in enumerate(find(paths.blocks)):
        layer_type = [config.layer_types[index]] if paths.rotary_by_layer_type else []
        units[Site("attention", index)] = AttentionBranch(block, paths.attention, rotary, config, layer_type)
        units[Site("mlp", index)] = MlpBranch(block, paths.mlp, paths.mlp_output)
    units[FINAL_NORM] = Readout(find(paths.final_norm))
    softcap = getattr(config, paths.softcap_key, None) if paths.softcap_key else None
    units[UNEMBEDDING] = Readout(model.get_output_embeddings(), softcap)
    return Network(
        units,
        blocks=len(find(paths.blocks)),
        heads=config.num_attention_heads,
        parallel=bool(paths.parallel_key and getattr(config, paths.parallel_key)),
        max_positions=learned.num_embeddings if learned else None,
        dtype=model.dtype,
        device=model.device,
    )


@torch.no_grad()
def _verify(network: Network, model: Any, known: bool) -> None:
    held = {id(weight) for unit in network.units.values() for weight in unit.parameters()}
    if left_out := [name for name, weight in model.named_parameters() if id(weight) not in held]:
        raise _Mismatch(f"no site holds {left_out[0]}")
    ids = torch.randint(model.config.vocab_size, (12,), generator=torch.Generator().manual_seed(0))
    ids = ids.to(network.device)
    expected = model(ids[None], attention_mask=torch.ones_like(ids)[None], use_cache=False).logits[0].float()
    if not expected.isfinite().all():
        raise InputError(
            f"The logits of '{model.name_or_path}' are not finite in {network.dtype}. Try --dtype float32."
        )
    windows = []

    def attend(heads: Heads) -> Tensor:
        windows.append(heads.window)
        return causal(heads)

    error = float((network.logits(ids, attend).float() - expected).norm() / expected.norm().clamp(min=1e-9))
    if len(windows) != network.blocks:
        raise _Mismatch("its attention does not go through transformers' attention interface")
    if not known and windows != _declared_windows(model.config):  # So short a text would not show it.
        raise _Mismatch("its attention is not told of its sliding window")
    if not error <= (1e-3 if network.dtype == torch.float32 else 0.1):
        raise _Mismatch(f"its parts give logits that are {error:.1%} off its own")


def _declared_windows(config: Any) -> list[int | None]:
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [getattr(config, "sliding_window", None) if kind == "sliding_attention" else None for kind in kinds]
