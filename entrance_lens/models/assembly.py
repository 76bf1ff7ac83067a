"""From a `transformers` model to a network of sites, with the proof that those are the whole model."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from entrance_lens.errors import InputError
from entrance_lens.models.architectures import ARCHITECTURES, Architecture, candidates, multiplier, short_context
from entrance_lens.models.cpu_linear import use_onednn
from entrance_lens.models.own_forward import OwnNetwork, own_network
from entrance_lens.models.parts import (
    IMPLEMENTATION,
    AttentionBranch,
    Embedding,
    Heads,
    MlpBranch,
    Network,
    Readout,
    Unit,
    causal,
    first_output,
    with_forward,
)
from entrance_lens.models.sites import EMBEDDING, FINAL_NORM, UNEMBEDDING, Site

PROOF_TOKENS = 12


class _Mismatch(Exception):
    pass


_DOES_NOT_FIT = (_Mismatch, AttributeError, TypeError, ValueError, LookupError, StopIteration)
"""What a module raises when it is called in a way that it was not made for."""


@torch.no_grad()
def build_network(model: Any) -> Network:
    """A type outside the table gets the first entry that gives its logits, and failing that its own forward pass."""
    kind = model.config.model_type
    proof = _Proof(model)
    use_onednn(model)  # After the reference is made, so that the proof covers it.
    if kind in ARCHITECTURES:
        try:
            return proof.of_parts(_assemble(model, *candidates(model)))
        except _DOES_NOT_FIT as fault:
            raise InputError(
                f"The model does not match the architecture table's entry for '{kind}': {fault}. "
                "Check that it is unmodified, and that the installed transformers is a supported version."
            ) from None
    for paths in candidates(model):
        with suppress(*_DOES_NOT_FIT):
            return proof.of_parts(_assemble(model, paths))
    try:
        return proof.of_own(own_network(model))
    except _DOES_NOT_FIT as fault:
        detail = fault if isinstance(fault, _Mismatch) else "it is no list of blocks that take transformers' own cache"
        raise InputError(f"The model type '{kind}' is not supported: {detail}.") from fault


def _assemble(model: Any, paths: Architecture) -> Network:
    config = copy.deepcopy(model.config)
    config._attn_implementation = IMPLEMENTATION
    find = model.get_submodule
    rotary = find(paths.rotary) if paths.rotary else None
    learned = find(paths.learned_positions) if paths.learned_positions else None
    units: dict[Site, Unit] = {EMBEDDING: Embedding(find(paths.embedding), learned, multiplier(config, "embedding"))}
    for index, block in enumerate(find(paths.blocks)):
        layer_type = [config.layer_types[index]] if paths.rotary_by_layer_type else []
        units[Site("attention", index)] = AttentionBranch(block, paths, rotary, config, layer_type)
        units[Site("mlp", index)] = MlpBranch(block, paths.mlp, multiplier(config, "residual"), paths.mlp_output)
    units[FINAL_NORM] = Readout(find(paths.final_norm))
    units[UNEMBEDDING] = Readout.of_logits(model)
    return Network(
        units,
        blocks=len(find(paths.blocks)),
        heads=config.num_attention_heads,
        parallel=bool(paths.parallel_key and getattr(config, paths.parallel_key)),
        max_positions=learned.num_embeddings if learned else None,
        short_context=short_context(config),
        dtype=model.dtype,
        device=model.device,
    )


class _Proof:
    """The model's own logits for a few random tokens, which a network must give too."""

    def __init__(self, model: Any) -> None:
        self.model = model
        ids = torch.randint(model.config.vocab_size, (PROOF_TOKENS,), generator=torch.Generator().manual_seed(0))
        self.ids = ids.to(model.device)
        self.logits = model(self.ids[None], attention_mask=torch.ones_like(self.ids)[None], use_cache=False).logits[0]
        if not self.logits.isfinite().all():
            raise InputError(
                f"The logits of '{model.name_or_path}' are not finite in {model.dtype}. Try --dtype float32."
            )

    def of_parts(self, network: Network) -> Network:
        config = self.model.config
        windows = []

        def attend(heads: Heads) -> Tensor:
            if heads.key.shape != heads.value.shape:
                raise _Mismatch("its keys and values differ in width")
            windows.append(heads.window)
            return causal(heads)

        logits = network.logits(self.ids, attend)
        if len(windows) != network.blocks:
            raise _Mismatch("its attention does not go through transformers' attention interface")
        if config.model_type not in ARCHITECTURES and windows != _declared_windows(config):
            raise _Mismatch("its attention is not told of its sliding window")  # So short a text would not show it.
        self._require_whole(network, logits)
        return network

    def of_own(self, network: OwnNetwork) -> Network:
        """As in sampling: padded on the left, and with the last token read from the cache."""
        blocks = network.body.get_submodule(network.blocks_name)
        streams = []

        def last_block(*args: Any, **kwargs: Any) -> Any:
            output = blocks[-1](*args, **kwargs)
            streams.append(first_output(output)[0])
            return output

        watched = {network.blocks_name: torch.nn.ModuleList([*blocks[:-1], with_forward(blocks[-1], last_block)])}
        ids = self.ids.repeat(2, 2)
        mask = torch.ones_like(ids)
        mask[0, :PROOF_TOKENS] = 0
        cache = network.new_cache()
        network.run(ids[:, :-1], mask[:, :-1], cache, watched)
        network.run(ids[:, -1:], mask, cache, watched)
        stream = torch.cat(streams)[PROOF_TOKENS:]
        self._require_whole(network, network.units[UNEMBEDDING](network.units[FINAL_NORM](stream)))
        return network

    def _require_whole(self, network: Network, logits: Tensor) -> None:
        held = {id(weight) for unit in network.units.values() for weight in unit.parameters()}
        if left_out := [name for name, weight in self.model.named_parameters() if id(weight) not in held]:
            raise _Mismatch(f"no site holds {left_out[0]}")
        expected = self.logits.float()
        errors = (logits.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-9)
        # In half precision, rounding alone can send a token to another expert.
        error, allowed = (errors.max(), 2e-3) if network.dtype == torch.float32 else (errors.median(), 0.1)
        if not error <= allowed:
            raise _Mismatch(f"its parts give logits that are {error:.1%} off its own")


def _declared_windows(config: Any) -> list[int | None]:
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [getattr(config, "sliding_window", None) if kind == "sliding_attention" else None for kind in kinds]
