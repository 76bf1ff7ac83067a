"""A loaded checkpoint."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from entrance_lens.errors import InputError
from entrance_lens.models.codec import Codec
from entrance_lens.models.network import Network, build_network
from entrance_lens.models.sources import Source, locate, quiet, reading


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    model: Any = field(repr=False)
    """The ordinary `transformers` model. No edit writes to it or attaches anything to it."""
    codec: Codec = field(repr=False)
    network: Network = field(repr=False)


def load_checkpoint(name: str | os.PathLike[str], *, device: str = "auto", dtype: str = "auto") -> Checkpoint:
    """Load `organism:NAME`, a local folder or a hub id, and verify it against the architecture table."""
    source = locate(os.fspath(name))
    chosen = choose_device(device)
    return load(source, chosen, choose_dtype(dtype, chosen, source))


def load(source: Source, device: torch.device, dtype: torch.dtype) -> Checkpoint:
    with reading(source.name, "weights"):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source.weight_files[0].parent,
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The checkpoint '{source.name}' lacks {len(missing)} of its weights, such as {missing[0]}. "
            "Save the whole model again."
        )
    model = model.to(device).eval().requires_grad_(False)
    return Checkpoint(source.name, model, Codec.for_sources([source]), build_network(model))


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"The device '{name}' is not available. Use auto, cpu, or a GPU that torch sees.") from None


def choose_dtype(name: str, device: torch.device, source: Source) -> torch.dtype:
    """`auto` is float32 on a CPU, and elsewhere the dtype that the checkpoint was saved in."""
    if name == "auto":
        return torch.float32 if device.type == "cpu" else source.config.dtype or torch.float32
    if name not in ("float32", "bfloat16", "float16"):
        raise InputError(f"The dtype '{name}' is not supported. Use auto, float32, bfloat16 or float16.")
    return getattr(torch, name)


def save(model: Any, tokenizer: Any, folder: Path) -> None:
    """As an ordinary Hugging Face checkpoint."""
    with quiet():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
