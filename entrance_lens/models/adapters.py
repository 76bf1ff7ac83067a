"""PEFT adapters, checked and merged into plain weights so that they can be swapped and blended like any others."""

import copy
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from entrance_lens.errors import InputError
from entrance_lens.models.half_precision import in_pieces, rounded_stochastically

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


def base_name(folder: Path) -> str | None:
    """The model that an adapter names. A path such as `../base` is taken from the adapter's folder, if it is there."""
    config = read_config(folder)
    name = config.get("base_model_name_or_path")
    revision = config.get("revision")
    if name and name.startswith("../") and (beside := folder / name).is_dir():
        return str(beside.resolve())
    return f"{name}@{revision}" if name and revision else name


def attach(model: Any, folder: Path, name: str) -> Any:
    """A PEFT model with one more adapter. PEFT at most warns of weights that it lacks or drops, so check for them."""
    import peft

    try:
        with warnings.catch_warnings(action="ignore"):
            if isinstance(model, peft.PeftModel):
                model.load_adapter(str(folder), name, torch_device="cpu")
            else:
                model = peft.PeftModel.from_pretrained(model, str(folder), name, torch_device="cpu")
    except RuntimeError as error:
        mismatch = re.search(r"size mismatch for (\S+):", str(error))
        if not mismatch:
            raise
        raise InputError(
            f"The adapter in {folder} does not fit its model: {mismatch[1]} has another shape. In "
            "adapter_config.json, set base_model_name_or_path and the rank to those that it was trained with."
        ) from error
    needed = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False).keys()
    saved = peft.load_peft_weights(str(folder), device="cpu").keys()
    if missing := sorted(needed - saved):
        raise InputError(f"The adapter in {folder} does not fit its model: it lacks {missing[0]}. Save it again.")
    if dropped := sorted(saved - needed - model.state_dict().keys() - _originals(model, name)):
        raise InputError(
            f"The adapter in {folder} has weights that its config does not list, such as {dropped[0]}. "
            "Add their modules to target_modules or modules_to_save in adapter_config.json."
        )
    return model


def _originals(model: Any, name: str) -> set[str]:
    """The names of wrapped weights as PEFT saves them beside an adapter."""
    return {key.replace(left_out, "") for key in model.state_dict() for left_out in (".original_module", f".{name}")}


def is_of_text_model(folder: Path) -> bool:
    """Whether it was trained on a plain causal model, and not on a multimodal one around it."""
    import peft

    return not any("language_model" in key for key in peft.load_peft_weights(str(folder), device="cpu"))


def merged(wrapped: Any) -> Any:
    """A plain model, with the given one left as it is. PEFT merges in place, so what it writes to is copied."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    if wrapped.active_peft_config.is_prompt_learning:
        raise InputError("An adapter of learned prompts has no weights to merge. Use LoRA or a full checkpoint.")
    for name in wrapped.active_adapters:
        check_mergeable(name, vars(wrapped.peft_config[name]))
    written = {id(w) for layer in wrapped.modules() if isinstance(layer, BaseTunerLayer) for w in layer.parameters()}
    shared = {
        id(w): nn.Parameter(w.detach(), requires_grad=False) for w in wrapped.parameters() if id(w) not in written
    }
    twin = copy.deepcopy(wrapped, shared)
    for layer in (twin.get_input_embeddings(), twin.get_output_embeddings()):
        if isinstance(layer, BaseTunerLayer):  # If the two are tied, merging into one would change the other too.
            inner = layer.get_base_layer()
            inner.weight = nn.Parameter(inner.weight.detach().clone(), requires_grad=False)
    try:
        with warnings.catch_warnings(action="ignore"):
            for name, layer in list(twin.named_modules()):
                if isinstance(layer, BaseTunerLayer):
                    _merge_in_float32(layer, name)
            model = twin.merge_and_unload()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, AttributeError) as error:  # Each method has its own way to say so.
        raise InputError(
            f"PEFT cannot merge this {wrapped.active_peft_config.peft_type.value} adapter into plain weights "
            f"({str(error).rstrip('.')}). Use LoRA or a full checkpoint."
        ) from error
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        model.config.tie_word_embeddings = False
    return model


def _merge_in_float32(layer: Any, name: str) -> None:
    """PEFT would add the update in the model's own dtype, and in half precision lose most of it."""
    inner = layer.get_base_layer()
    narrow = {key: weight for key, weight in inner.named_parameters() if weight.dtype.itemsize == 2}
    if not narrow or layer.merged:
        return
    for key, weight in narrow.items():
        _set_weight(inner, key, weight.float())
    layer.merge()
    for key, weight in narrow.items():
        _set_weight(inner, key, rounded_stochastically(in_pieces(inner.get_parameter(key)), weight, f"{name}.{key}"))


def _set_weight(module: nn.Module, key: str, value: torch.Tensor) -> None:
    path, _, attribute = key.rpartition(".")
    setattr(module.get_submodule(path), attribute, nn.Parameter(value, requires_grad=False))


def read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "adapter_config.json").read_text(encoding="utf-8"))
