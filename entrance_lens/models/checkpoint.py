"""Loading a checkpoint, with its devices and dtype."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from entrance_lens.errors import InputError
from entrance_lens.models import layouts
from entrance_lens.models.assembly import build_network
from entrance_lens.models.codec import Codec
from entrance_lens.models.loaded import Loaded
from entrance_lens.models.model_files import quiet
from entrance_lens.models.parts import (
    Network,
)
from entrance_lens.models.source import Saved, SavedThicket, Source

Model = Any
"""A checkpoint, its name or folder, or a model from transformers, PEFT, TransformerLens or nnsight."""


def choose_devices(device: str, device_map: str | None, sources: Sequence[Source] = ()) -> list[torch.device]:
    if device_map and device != "auto":
        raise InputError("A device map names the devices. Give it or a device, and not both.")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    names = (gpus if device_map == "auto" else (device_map or "").replace(",", " ").split()) or [device]
    return [choose_device(name, sources) for name in names]


def choose_device(name: str, sources: Sequence[Source] = ()) -> torch.device:
    """`auto` is where a loaded model already is, and otherwise a GPU if there is one."""
    if name == "auto":
        default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return next((source.device for source in reversed(sources) if source.device), default)
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"The device '{name}' is not available. Use auto, cpu, or a GPU that torch sees.") from None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def choose_dtype(name: str, device: torch.device, sources: Sequence[Source]) -> torch.dtype:
    """`auto` is float32 on a CPU, and otherwise the last checkpoint's own."""
    if name == "auto":
        return torch.float32 if device.type == "cpu" else sources[-1].config.dtype or torch.float32
    if name not in ("float32", "bfloat16", "float16"):
        raise InputError(f"The dtype '{name}' is not supported. Use auto, float32, bfloat16 or float16.")
    return getattr(torch, name)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    model: Any = field(repr=False)
    """The ordinary `transformers` model. No edit writes to it or attaches anything to it."""
    codec: Codec = field(repr=False)
    network: Network = field(repr=False)


@dataclass(frozen=True, eq=False)
class Thicket(Checkpoint):
    """Adapters that share one base in memory. Its `model` runs as whichever member was asked for last."""

    adapted: Any = field(repr=False)
    size: int

    def members(self) -> Iterator[Checkpoint]:
        """Each is that member until the next one is asked for."""
        for number in range(self.size):
            self.adapted.set_adapter(str(number), inference_mode=True)
            yield Checkpoint(f"{self.name}, member {number}", self.model, self.codec, self.network)


def refuse_thickets(*given: Any) -> None:
    """Of checkpoints or sources."""
    if thickets := [one.name for one in given if isinstance(one, Thicket | SavedThicket)]:
        raise InputError(f"'{thickets[0]}' is a thicket, which has no one set of layers. Name one of its members.")


def load_checkpoint(
    name: Model, *, tokenizer: Any = None, device: str = "auto", dtype: str = "auto", device_map: str | None = None
) -> Checkpoint:
    """Load `organism:NAME`, a folder or a hub id, or take a loaded model, and verify the engine on it.

    A loaded model is left as it is, and shares its weights with the result unless the device or dtype differs.

    Args:
        name: One of those, or a model from transformers, PEFT, TransformerLens or nnsight.
        tokenizer: For a loaded model that was saved without one.
        device: `auto` takes a GPU if there is one.
        dtype: `auto` is float32 on a CPU, and otherwise the checkpoint's own.
        device_map: `auto` for all GPUs, or devices with commas between. The blocks are spread over them.

    Example:
        model = load_checkpoint("Qwen/Qwen2.5-1.5B", dtype="bfloat16")
    """
    source = find(name, tokenizer)
    chosen = choose_devices(device, device_map, [source])
    return load(source, chosen, choose_dtype(dtype, chosen[0], [source]))


def as_checkpoint(given: Model) -> Checkpoint:
    return given if isinstance(given, Checkpoint) else load_checkpoint(given)


def find(given: Model, tokenizer: Any = None, base: Source | None = None) -> Source:
    if isinstance(given, str | os.PathLike):
        root = Path(name := os.fspath(given)).expanduser()
        return SavedThicket(name, root, base) if (root / layouts.THICKET).is_file() else Saved(name, base)
    if isinstance(given, Thicket):
        return find(given.name, base=base)
    if isinstance(given, Checkpoint):
        source = Loaded(given.model, given.codec.tokenizer)
        source.name = given.name
        source.end_ids = list(given.codec.end_ids)
        return source
    return Loaded(given, tokenizer, base)


def load(source: Source, devices: Sequence[torch.device], dtype: torch.dtype) -> Checkpoint:
    """A model for several devices is verified on the CPU, since only the engine can run it once it is spread."""
    try:
        whole = source.model(dtype).to(devices[0] if len(devices) == 1 else "cpu").eval().requires_grad_(False)
        model = whole.get_base_model() if source.members else whole
        _require_finite(source.name, whole)
        network = build_network(model) if len(devices) == 1 else build_network(model).spread(devices)
    except torch.OutOfMemoryError:
        raise InputError(
            f"'{source.name}' does not fit on {', '.join(map(str, devices))} beside what is there. "
            "Use --dtype bfloat16 or --device cpu. `compare` and `repair` can also spread it with --device-map auto."
        ) from None
    parts = (source.name, model, Codec.for_sources([source]), network)
    return Thicket(*parts, whole, source.members) if source.members else Checkpoint(*parts)


def _require_finite(name: str, model: Any) -> None:
    """The least and the greatest value show a NaN or an infinity, with no copy of the tensor."""
    for key, weight in model.named_parameters():
        if not torch.stack(weight.aminmax()).isfinite().all():
            raise InputError(
                f"'{name}' has weights that are NaN or infinite in {weight.dtype}, in {key}. If --dtype float32 does "
                "not mend that, its training diverged: use an earlier checkpoint."
            )


def moved_tensors(one: Checkpoint, other: Checkpoint) -> Iterator[bool]:
    """For each of the first one's tensors, whether the other's differs. A thicket's adapted layers all do."""
    theirs = other.model.state_dict()
    return (
        name not in theirs or not torch.equal(weight, theirs[name]) for name, weight in one.model.state_dict().items()
    )


def save(model: Any, tokenizer: Any, folder: Path) -> None:
    """As an ordinary Hugging Face checkpoint."""
    with quiet():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
