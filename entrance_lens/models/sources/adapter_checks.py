"""Adapters that PEFT would load without complaint, or with an obscure one, as other weights than were trained."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from entrance_lens.errors import InputError

_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""Values of `init_lora_weights` that set the adapter alone."""
_CHANGE_THE_BASE = ("pissa", "olora", "loftq")
"""Those that change the model's weights too, and do so in the same way whenever the adapter is loaded.

The others rest on random numbers or on data that the adapter does not hold: fast PiSSA, CorDA, Astra and LoRA-GA.
"""
_SAVE_IT_MERGED = "save the model whole, after merge_and_unload(), in the process that trained it"


def check_saved(name: str, config: Mapping[str, Any]) -> None:
    """Of the contents of adapter_config.json."""
    check_mergeable(name, config)
    if config.get("lora_alpha") == 0:
        raise InputError(
            f"The adapter '{name}' has lora_alpha 0, so it would change nothing. "
            "Set the value that it was trained with in adapter_config.json."
        )
    start = _start(config)
    if start not in (*_LEAVE_THE_BASE, *_CHANGE_THE_BASE):
        raise InputError(
            f"The adapter '{name}' began with init_lora_weights '{start}', so it was trained on changed weights, "
            "which cannot be made again from its files. Save it as plain LoRA with PEFT's "
            f"path_initial_model_for_weight_conversion, or {_SAVE_IT_MERGED}."
        )


def check_mergeable(name: str, config: Mapping[str, Any]) -> None:
    """Of any adapter, saved or loaded."""
    if config.get("layer_replication"):
        raise InputError(
            f"The adapter '{name}' repeats blocks (layer_replication), so its blocks are not those of its model. "
            "Save the deeper model as a base of its own, and train an adapter on that."
        )
    if config.get("alora_invocation_tokens"):
        raise InputError(
            f"The adapter '{name}' acts only after its invocation tokens (aLoRA), so no one set of weights "
            "stands for it. Use LoRA or a full checkpoint."
        )


def check_member(name: str, config: Mapping[str, Any]) -> None:
    """Of an adapter that shares its base with others."""
    check_saved(name, config)
    if _start(config) in _CHANGE_THE_BASE or config.get("kasa_config"):
        raise InputError(
            f"The adapter '{name}' changes its base's weights as it loads, and a thicket's members share those. "
            "Save it as plain LoRA with PEFT's path_initial_model_for_weight_conversion."
        )


def check_vocabulary(name: str, folder: Path, model: Any) -> None:
    """`model` is the one that it goes on, and needs no values."""
    import peft

    size = model.get_input_embeddings().num_embeddings
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    layer_names = {path.rpartition(".")[2] for path, module in model.named_modules() if module in layers}
    for key, weight in peft.load_peft_weights(str(folder), device="cpu").items():
        layer, _, tensor = key.removesuffix(".weight").replace(".base_layer", "").rpartition(".")
        if tensor in layer_names:
            trained_size = weight.shape[0]
        elif tensor == "lora_embedding_A" and layer.rpartition(".")[2] in layer_names:
            trained_size = weight.shape[1]
        else:
            continue
        if trained_size != size:
            raise InputError(
                f"The adapter '{name}' was trained with a vocabulary of {trained_size} tokens, and its model has "
                f"{size}. Save that model after resize_token_embeddings({trained_size}), as training did, and name "
                "it as the base and as base_model_name_or_path in adapter_config.json."
            )


def _start(config: Mapping[str, Any]) -> bool | str:
    start = config.get("init_lora_weights", True)
    return start.lower() if isinstance(start, str) else bool(start)
