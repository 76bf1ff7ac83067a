"""PEFT adapters, merged into plain weights so that they can be swapped and blended like any others."""

import copy
import json
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from entrance_lens.errors import InputError


def base_name(folder: Path) -> str | None:
    """The model that an adapter names. A path such as `../base` is taken from the adapter's folder, if it is there."""
    config = json.loads((folder / "adapter_config.json").read_text(encoding="utf-8"))
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if name and name.startswith("../") and (beside := folder / name).is_dir():
        return str(beside.resolve())
    return f"{name}@{revision}" if name and revision else name


def apply(model: Any, folder: Path) -> Any:
    """The model with a saved adapter merged in."""
    return merged(attach(model, folder, "default"))


def attach(model: Any, folder: Path, name: str) -> Any:
    """A PEFT model with one more adapter. PEFT only warns of weights that it did not find, so check for them."""
    import peft

    with warnings.catch_warnings(action="ignore"):
        if isinstance(model, peft.PeftModel):
            model.load_adapter(str(folder), name, torch_device="cpu")
        else:
            model = peft.PeftModel.from_pretrained(model, str(folder), name, torch_device="cpu")
    needed = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    if missing := sorted(needed.keys() - peft.load_peft_weights(str(folder), device="cpu").keys()):
        raise InputError(f"The adapter in {folder} does not fit its model: it lacks {missing[0]}. Save it again.")
    return model


def merged(wrapped: Any) -> Any:
    """A plain model, with the given one left as it is. PEFT merges in place, so what it writes to is copied."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    if wrapped.active_peft_config.is_prompt_learning:
        raise InputError("An adapter of learned prompts has no weights to merge. Use LoRA or a full checkpoint.")
    written = {id(w) for layer in wrapped.modules() if isinstance(layer, BaseTunerLayer) for w in layer.parameters()}
    shared = {
        id(w): nn.Parameter(w.detach(), requires_grad=False) for w in wrapped.parameters() if id(w) not in written
    }
    return copy.deepcopy(wrapped, shared).merge_and_unload()
