"""A thicket: LoRA adapters on one base, which take turns to sample. Its folder has a thicket.json that lists them."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from entrance_lens.errors import InputError
from entrance_lens.models import adapters, layouts
from entrance_lens.models.model_files import reading
from entrance_lens.models.source import Saved, Source
from entrance_lens.settings import Settings, read_text

FORMAT_VERSION = 1
MAX_MEMBERS = 256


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
