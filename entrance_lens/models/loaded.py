"""A model that the user has loaded: with `transformers` or PEFT, or inside TransformerLens or nnsight.

Both libraries change the modules that they wrap, and the user's model must stay as it is. So a new, plain model is
built from its config, and given the same weights by name, without copying them. Hooks on the original are not run.
"""

import copy
import hashlib
import re
from functools import cached_property
from typing import Any

import torch
from torch import nn

from entrance_lens.errors import InputError
from entrance_lens.models import adapters
from entrance_lens.models.architectures import candidates
from entrance_lens.models.model_files import text_model
from entrance_lens.models.source import Saved, Source, as_list, empty_model

_WRAPPERS = re.compile(r"\b(?:_original_component|_orig_mod|_checkpoint_wrapped_module)\.")
"""What TransformerLens, torch.compile and activation checkpointing put into a weight's name."""


class Loaded(Source):
    def __init__(self, given: Any, tokenizer: Any = None, base: Source | None = None) -> None:
        self._model = model = text_model(_unwrapped(given))
        self.name = f"{model.name_or_path or type(model).__name__} (loaded)"
        self.config = copy.deepcopy(model.config)
        self.device = model.device
        self.notes = []
        self.config.dtype = model.dtype
        if type(model) is not type(self.skeleton):
            raise InputError(
                f"The loaded model is a {type(model).__name__}, and only a plain {type(self.skeleton).__name__} can "
                "be probed. Load it with AutoModelForCausalLM."
            )
        candidates(self.skeleton)
        self.tokenizer = tokenizer or self._find_tokenizer(getattr(given, "tokenizer", None), base)
        self.end_ids = as_list(model.generation_config.eos_token_id)

    def _find_tokenizer(self, wrappers: Any, base: Source | None) -> Any:
        """TransformerLens makes its tokenizer add a BOS, so the one saved with the model is preferred."""
        try:
            saved = Saved(self._model.name_or_path).tokenizer if self._model.name_or_path else None
        except InputError:
            saved = None
        if wrappers and not (saved and saved.get_vocab() == wrappers.get_vocab()):
            return wrappers
        if not (found := saved or (base and base.tokenizer)):
            raise InputError(f"No tokenizer was found for '{self.name}'. Pass one as `tokenizer`.")
        return found

    def _tensors(self) -> dict[str, torch.Tensor]:
        """The given model's weights and buffers, by their names in a plain one."""
        theirs, ours = (
            {
                _WRAPPERS.sub("", name): tensor
                for listed in (model.named_parameters, model.named_buffers)
                for name, tensor in listed(remove_duplicate=False)
            }
            for model in (self._model, self.skeleton)
        )
        for name, expected in ours.items():
            if name not in theirs or theirs[name].shape != expected.shape or theirs[name].is_meta:
                raise InputError(
                    f"'{self.name}' does not hold {name} whole: it is sharded, quantised, offloaded or replaced. "
                    "Save a checkpoint, and name its folder."
                )
        return {name: theirs[name] for name in ours}

    @cached_property
    def weights_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for tensor in self._tensors().values():
            digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def stated_config(self) -> dict[str, Any]:
        """The dtype is left out, since the weights' own fingerprint changes with it."""
        return self.config.to_diff_dict() | {"dtype": None}

    def model_to_adapt(self, dtype: torch.dtype) -> Any:
        return copy.deepcopy(self.model(dtype))

    def model(self, dtype: torch.dtype) -> Any:
        twin = empty_model(self.name, copy.deepcopy(self.config))
        weights: dict[int, nn.Parameter] = {}
        for name, tensor in self._tensors().items():
            if isinstance(tensor, nn.Parameter) and id(tensor) not in weights:
                weights[id(tensor)] = nn.Parameter(tensor.detach().to(dtype), requires_grad=False)
            path, _, attribute = name.rpartition(".")
            setattr(twin.get_submodule(path), attribute, weights.get(id(tensor), tensor.detach()))
        return twin


def _unwrapped(given: Any) -> Any:
    """By class name, so that neither library has to be imported."""
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(given).__mro__}
    if "nnsight.Envoy" in kinds:
        if not getattr(given, "dispatched", True):
            raise InputError("The nnsight model has not loaded its weights. Make it with dispatch=True.")
        return _unwrapped(given._module)
    if "transformer_lens.TransformerBridge" in kinds:
        if given._weights_processed:
            raise InputError(
                "The bridge's weights are folded or centred, and cannot be blended with raw ones. "
                "Boot it again, without compatibility mode or with no_processing=True."
            )
        return given.original_model
    if "peft.PeftModel" in kinds:
        return adapters.merged(given)
    if "torch.OptimizedModule" in kinds:
        return _unwrapped(given._orig_mod)
    if "transformers.PreTrainedModel" not in kinds:
        raise InputError(
            f"A {type(given).__name__} is no checkpoint. Give a name, a folder, or a model from transformers, PEFT, "
            "TransformerLens or nnsight."
        )
    return given
