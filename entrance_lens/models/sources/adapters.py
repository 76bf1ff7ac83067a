"""PEFT adapters, merged into plain weights so that they can be swapped and blended like any others."""

import copy
import json
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from entrance_lens.errors import InputError
from entrance_lens.models.sources.adapter_checks import check_mergeable


def base_name(folder: Path) -> str | None:
    """The model that an adapter names. A path such as `../base` is taken from the adapter's folder, if it is there."""
    config = read_config(folder)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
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


def read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "adapter_config.json").read_text(encoding="utf-8"))
