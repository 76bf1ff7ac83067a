"""Loading a checkpoint: its devices and dtype, and the proof that the engine's parts are the whole model."""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from entrance_lens.errors import InputError
from entrance_lens.models import layouts
from entrance_lens.models.architectures import ARCHITECTURES, Architecture, candidates
from entrance_lens.models.codec import Codec
from entrance_lens.models.loaded import Loaded
from entrance_lens.models.model_files import quiet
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
)
from entrance_lens.models.sites import EMBEDDING, FINAL_NORM, UNEMBEDDING, Site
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


def choose_dtype(name: str, device: torch.device, sources: Sequence[Source]) -> torch.dtype:
    """`auto` is the last checkpoint's own. It is float32 on a CPU, and for adapters, whose updates would round away."""
    if name == "auto":
        exact = device.type == "cpu" or any(source.has_adapter for source in sources)
        return torch.float32 if exact else sources[-1].config.dtype or torch.float32
    if name not in ("float32", "bfloat16", "float16"):
        raise InputError(f"The dtype '{name}' is not supported. Use auto, float32, bfloat16 or float16.")
    return getattr(torch, name)


class _Mismatch(Exception):
    pass


def build_network(model: Any) -> Network:
    """A type outside the table gets the first entry that fits its structure and gives its logits."""
    known = model.config.model_type in ARCHITECTURES
    faults = []
    for paths in candidates(model):
        try:
            network = _assemble(model, paths)
            _verify(network, model, known)
            return network
        except (_Mismatch, AttributeError, TypeError) as fault:
            faults.append(fault)
    detail = next((fault for fault in faults if isinstance(fault, _Mismatch)), faults[0])
    if not known:
        raise InputError(
            f"The model type '{model.config.model_type}' is not supported. Its modules match an entry of the "
            f"architecture table, but {detail}: it computes something that no entry can describe."
        )
    raise InputError(
        f"The model does not match the architecture table's entry for '{model.config.model_type}': {detail}. "
        "Check that it is unmodified, and that the installed transformers is a supported version."
    )


def _assemble(model: Any, paths: Architecture) -> Network:
    config = copy.deepcopy(model.config)
    config._attn_implementation = IMPLEMENTATION
    find = model.get_submodule
    rotary = find(paths.rotary) if paths.rotary else None
    learned = find(paths.learned_positions) if paths.learned_positions else None
    units: dict[Site, Unit] = {EMBEDDING: Embedding(find(paths.embedding), learned)}
    for index, block in enumerate(find(paths.blocks)):
        layer_type = [config.layer_types[index]] if paths.rotary_by_layer_type else []
        units[Site("attention", index)] = AttentionBranch(block, paths.attention, rotary, config, layer_type)
        units[Site("mlp", index)] = MlpBranch(block, paths.mlp, paths.mlp_output)
    units[FINAL_NORM] = Readout(find(paths.final_norm))
    softcap = getattr(config, paths.softcap_key, None) if paths.softcap_key else None
    units[UNEMBEDDING] = Readout(model.get_output_embeddings(), softcap)
    return Network(
        units,
        blocks=len(find(paths.blocks)),
        heads=config.num_attention_heads,
        parallel=bool(paths.parallel_key and getattr(config, paths.parallel_key)),
        max_positions=learned.num_embeddings if learned else None,
        dtype=model.dtype,
        device=model.device,
    )


@torch.no_grad()
def _verify(network: Network, model: Any, known: bool) -> None:
    held = {id(weight) for unit in network.units.values() for weight in unit.parameters()}
    if left_out := [name for name, weight in model.named_parameters() if id(weight) not in held]:
        raise _Mismatch(f"no site holds {left_out[0]}")
    ids = torch.randint(model.config.vocab_size, (12,), generator=torch.Generator().manual_seed(0))
    ids = ids.to(network.device)
    expected = model(ids[None], attention_mask=torch.ones_like(ids)[None], use_cache=False).logits[0].float()
    if not expected.isfinite().all():
        raise InputError(
            f"The logits of '{model.name_or_path}' are not finite in {network.dtype}. Try --dtype float32."
        )
    windows = []

    def attend(heads: Heads) -> Tensor:
        windows.append(heads.window)
        return causal(heads)

    error = float((network.logits(ids, attend).float() - expected).norm() / expected.norm().clamp(min=1e-9))
    if len(windows) != network.blocks:
        raise _Mismatch("its attention does not go through transformers' attention interface")
    if not known and windows != _declared_windows(model.config):  # So short a text would not show it.
        raise _Mismatch("its attention is not told of its sliding window")
    if not error <= (1e-3 if network.dtype == torch.float32 else 0.1):
        raise _Mismatch(f"its parts give logits that are {error:.1%} off its own")


def _declared_windows(config: Any) -> list[int | None]:
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [getattr(config, "sliding_window", None) if kind == "sliding_attention" else None for kind in kinds]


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
