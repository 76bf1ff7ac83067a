"""A checkpoint that has been found: its config and tokenizer now, and its weights when they are wanted."""

import hashlib
import json
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from pydantic import Field

from entrance_lens.errors import InputError
from entrance_lens.models import adapters, layouts
from entrance_lens.models.architectures import candidates
from entrance_lens.models.model_files import (
    check_weight_files,
    empty_tensor,
    is_multimodal,
    load_tokenizer,
    reading,
    text_config,
    text_model,
)
from entrance_lens.settings import Settings, read_text

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MAX_STACKED_ADAPTERS = 16
_PACKED = ("bitsandbytes", "gptq", "awq")
"""Ways to quantise that keep a weight as packed integers, which cannot be swapped or blended."""
_INCIDENTAL = ("transformers_version", "_name_or_path", "architectures", "use_cache", "pad_token_id")
"""Keys of a config that change no output."""
FORMAT_VERSION = 1
MAX_MEMBERS = 256


class Quantised(InputError):
    """The checkpoint is there, so no other may stand in for it."""


class Source(ABC):
    name: str
    config: Any
    tokenizer: Any
    end_ids: list[int]
    """What its generation config says ends a completion."""
    notes: list[str]
    has_adapter: bool = False
    members: int = 0
    """How many adapters take turns, if it is a thicket."""
    device: torch.device | None = None
    """Where its weights already are."""

    @cached_property
    def skeleton(self) -> Any:
        """The model with shapes and no values."""
        return empty_model(self.name, self.config)

    @property
    def fingerprint(self) -> str:
        """Two checkpoints with the same one write the same samples from the same prompt."""
        return f"{self.weights_fingerprint}-{self.settings_fingerprint}"

    @property
    @abstractmethod
    def weights_fingerprint(self) -> str:
        """SHA-256 over the weights."""

    @cached_property
    def settings_fingerprint(self) -> str:
        """Of all else that defines the model: its config, its vocabulary, and the tokens that end a completion."""
        config = {key: value for key, value in self.stated_config().items() if key not in _INCIDENTAL}
        ends = sorted({*self.end_ids, *as_list(self.tokenizer.eos_token_id)})
        text = json.dumps([config, self.tokenizer.get_vocab(), ends], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    @abstractmethod
    def stated_config(self) -> dict[str, Any]:
        """Without the defaults that `transformers` adds, where they can be told, since those vary with its version."""

    @abstractmethod
    def model(self, dtype: torch.dtype) -> Any:
        """A `transformers` model that is ours to move and to freeze. Its weights may be the caller's."""

    def model_to_adapt(self, dtype: torch.dtype) -> Any:
        """A model whose weights may be written to, as PEFT does when it loads some adapters."""
        return self.model(dtype)


def empty_model(name: str, config: Any) -> Any:
    with reading(name, "config"), torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def as_list(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


class Saved(Source):
    """A checkpoint in a folder or on the hub. `base` supplies what it lacks: a tokenizer, or an adapter's model.

    `above` has the folders of the adapters that are to go on top of it.
    """

    def __init__(self, name: str, base: Source | None = None, above: Sequence[Path] = ()) -> None:
        self.name = name
        self._base = base
        self.root = layouts.fetch(name)
        self._stack = (*above, self.root.resolve())
        self._folder, self._adapter = layouts.model_folder(self.root), layouts.adapter_folder(self.root)
        self.has_adapter = self._adapter is not None
        self.notes = [
            f"'{name}' holds an adapter in {folder.name}/, which is not applied. Name that folder to apply it."
            for folder in layouts.stray_adapters(self.root)
        ]
        if self._folder:
            with reading(name, "config"):
                self._whole_config = transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
            self._refuse_quantised()
            if is_multimodal(self._whole_config):
                self.notes.append(f"'{name}' also reads images. Its text model is studied.")
        elif self._adapter:
            self._whole_config = self.under.config
        else:
            self._refuse_shards()
            steps = layouts.run_checkpoints(self.root)
            remedy = f"Name one of its checkpoints, such as {steps[-1]}." if steps else "Name the folder that has one."
            raise InputError(f"'{name}' is not a checkpoint: it has no config.json. {remedy}")
        self.config = text_config(self._whole_config)
        candidates(self.skeleton)  # A family may need a later transformers.
        if self._adapter:
            with reading(name, "adapter"):
                adapters.check_saved(name, adapters.read_config(self._adapter))
        self.tokenizer, self.end_ids = self._find_tokenizer(), [] if self._folder else self.under.end_ids
        if self._folder and (path := self._folder / "generation_config.json").is_file():
            with reading(name, "generation config"):
                self.end_ids = as_list(json.loads(path.read_text(encoding="utf-8")).get("eos_token_id"))
        if Path(name).expanduser().is_dir() and all([self._own_weights, self._adapter_files]):  # Both are checked now.
            self.notes.append(f"'{name}' has full weights and an adapter, which is applied on top of them.")

    def _refuse_quantised(self) -> None:
        method = (getattr(self._whole_config, "quantization_config", None) or {}).get("quant_method")
        if method not in _PACKED:
            return
        remedy = "Name the model that it was quantised from"
        if len(self._stack) > 1:
            remedy += f" as base_model_name_or_path in {self._stack[-2] / 'adapter_config.json'}"
        raise Quantised(f"'{self.name}' is quantised ({method}), and only whole weights can be compared. {remedy}.")

    def _find_tokenizer(self) -> Any:
        folder = next(filter(layouts.has_tokenizer, filter(None, (self._folder, self.root, self._adapter))), None)
        if not folder and (folder := next(filter(layouts.has_tokenizer, layouts.parents(self.name)), None)):
            self.notes.append(f"'{self.name}' has no tokenizer, so the one in the folder above it is used.")
        if folder:
            with reading(self.name, "tokenizer"):
                return load_tokenizer(folder, self._whole_config)
        if not (lender := self.under if self._adapter else self._base):
            raise InputError(f"The checkpoint '{self.name}' has no tokenizer. Save the tokenizer into its folder.")
        # An adapter's model is found by an absolute path, which a shared report should not show.
        whose = "the model under it" if self._adapter else f"'{lender.name}'"
        self.notes.append(f"'{self.name}' has no tokenizer, so that of {whose} is used.")
        return lender.tokenizer

    @cached_property
    def under(self) -> Source:
        """The model that the adapter was trained on, which may be an adapter too."""
        with reading(self.name, "adapter"):
            named = adapters.base_name(self._adapter or self.root)
        try:
            if not named or layouts.fetch(named).resolve() in self._stack:
                raise InputError("it names no model that has full weights")
            if len(self._stack) > MAX_STACKED_ADAPTERS:
                raise InputError(f"at most {MAX_STACKED_ADAPTERS} adapters can go on top of each other")
            return Saved(named, above=self._stack)
        except Quantised:
            raise
        except InputError as error:
            if self._base is None:
                raise InputError(
                    f"The adapter '{self.name}' has no model to go on ({str(error).rstrip('.')}). "
                    "Set base_model_name_or_path in its adapter_config.json."
                ) from None
        under = self._base.under if isinstance(self._base, Saved) and self._base.has_adapter else self._base
        self.notes.append(
            f"The model that '{self.name}' names ({named}) was not found; it is applied to '{under.name}'."
        )
        return under

    def _files(self, folder: Path, patterns: Sequence[str]) -> list[Path]:
        """Downloaded on first use, so that a mismatched pair is refused without them."""
        for pattern in patterns:
            layouts.fetch(self.name, (pattern, f"{pattern}.index.json"))
            if files := sorted(folder.glob(pattern)):
                with reading(self.name, "weights"):
                    check_weight_files(self.name, files)
                return files
        return []

    @cached_property
    def _own_weights(self) -> list[Path]:
        files = self._files(self._folder, _WEIGHT_FILES) if self._folder else []
        if not files and not self._adapter:
            self._refuse_shards()
            raise InputError(f"The checkpoint '{self.name}' has no weights: expected model.safetensors in it.")
        return files

    @cached_property
    def _adapter_files(self) -> list[Path]:
        if not self._adapter:
            return []
        if not (files := self._files(self._adapter, _ADAPTER_FILES)):
            raise InputError(f"The adapter '{self.name}' has no weights: expected adapter_model.safetensors in it.")
        model = self.skeleton if self._own_weights else self.under.skeleton
        with reading(self.name, "adapter"):
            adapters.check_vocabulary(self.name, self._adapter, model)
        return [*files, self._adapter / "adapter_config.json"]

    def _refuse_shards(self) -> None:
        if command := layouts.merge_command(self.root):
            raise InputError(f"'{self.name}' has only veRL's rank shards. Merge them, and name the result: {command}")

    @cached_property
    def weights_fingerprint(self) -> str:
        digest = hashlib.sha256(b"" if self._own_weights else self.under.weights_fingerprint.encode())
        for path in (*self._own_weights, *self._adapter_files):
            with reading(self.name, "weights"), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def stated_config(self) -> dict[str, Any]:
        if not self._own_weights:
            return self.under.stated_config()
        with reading(self.name, "config"):
            return json.loads((self._own_weights[0].parent / "config.json").read_bytes())

    def model(self, dtype: torch.dtype) -> Any:
        return text_model(self._merged(dtype))

    def with_adapter(self, dtype: torch.dtype) -> Any:
        """The model as PEFT runs it, with the adapter attached and not merged."""
        folder = self._adapter_files[0].parent
        if self._own_weights:
            model = self._read(self._own_weights[0].parent, dtype)
        else:
            model = self.under._merged(dtype) if isinstance(self.under, Saved) else self.under.model_to_adapt(dtype)
        with reading(self.name, "adapter"):
            if is_multimodal(model.config) and adapters.is_of_text_model(folder):
                model = text_model(model)
            return adapters.attach(model, folder, "default")

    def _merged(self, dtype: torch.dtype) -> Any:
        if not self._adapter:
            return self._read(self._own_weights[0].parent, dtype)
        attached = self.with_adapter(dtype)
        with reading(self.name, "adapter"):
            return adapters.merged(attached)

    def _read(self, folder: Path, dtype: torch.dtype) -> Any:
        with reading(self.name, "weights"), tempfile.TemporaryDirectory() as scratch:
            if folder == self._adapter:  # transformers would attach an adapter that it saw beside the weights.
                for path in folder.iterdir():
                    if not path.name.startswith("adapter_"):
                        (Path(scratch) / path.name).symlink_to(path.resolve())
                folder = Path(scratch)
            kind = "AutoModelForImageTextToText" if is_multimodal(self._whole_config) else "AutoModelForCausalLM"
            model, report = getattr(transformers, kind).from_pretrained(
                folder,
                dtype=dtype,
                attn_implementation="eager",
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are refused below, by name.
            )
        for key, saved, expected in sorted(report["mismatched_keys"])[:1]:
            if 0 in saved:
                raise empty_tensor(self.name, key)
            raise InputError(
                f"The weights of '{self.name}' do not fit its config: {key} has the shape {tuple(saved)}, and "
                f"{tuple(expected)} is expected. Save the two together."
            )
        if unmerged := sorted(key for key in report["unexpected_keys"] if ".lora_" in key):
            raise InputError(
                f"'{self.name}' was saved with its adapter not applied ({unmerged[0]}). "
                "Call merge_and_unload() before saving, or save the adapter alone."
            )
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"The checkpoint '{self.name}' lacks {len(missing)} of its weights, such as {missing[0]}. "
                "Save the whole model again."
            )
        return model


class Listing(Settings):
    format_version: int = Field(default=FORMAT_VERSION, le=FORMAT_VERSION)
    members: tuple[str, ...] = Field(min_length=1, max_length=MAX_MEMBERS)
    """PEFT folders, from this file's own."""


class SavedThicket(Source):
    def __init__(self, name: str, root: Path, base: Source | None = None) -> None:
        path = root / layouts.THICKET
        try:
            listing = Listing.parse(json.loads(read_text(path)), path)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}.") from None
        self.folders = [root / member for member in listing.members]
        if lacking := [folder for folder in self.folders if not (folder / "adapter_model.safetensors").is_file()]:
            raise InputError(f"The member {lacking[0]} of the thicket '{name}' has no adapter_model.safetensors.")
        with reading(name, "adapters"):
            if len({adapters.base_name(folder) for folder in self.folders}) > 1:
                raise InputError(f"The members of the thicket '{name}' name different bases. They must share one.")
            for folder in self.folders:
                adapters.check_member(str(folder), adapters.read_config(folder))
        first = Saved(str(self.folders[0]), base)
        self.name, self.under, self.members, self.has_adapter = name, first.under, len(self.folders), True
        self.config = first.config
        self.tokenizer = first.tokenizer
        self.end_ids = first.end_ids
        self.notes = first.notes

    @cached_property
    def weights_fingerprint(self) -> str:
        digest = hashlib.sha256(self.under.weights_fingerprint.encode())
        for folder in self.folders:
            for file in ("adapter_config.json", "adapter_model.safetensors"):
                digest.update((folder / file).read_bytes())
        return digest.hexdigest()

    def stated_config(self) -> dict[str, Any]:
        return self.under.stated_config()

    def model(self, dtype: torch.dtype) -> Any:
        """A PEFT model with every member loaded under its number, and none merged."""
        model = self.under.model_to_adapt(dtype)
        with reading(self.name, "adapters"):
            for number, folder in enumerate(self.folders):
                model = adapters.attach(model, folder, str(number))
        return model
