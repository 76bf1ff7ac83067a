"""Where checkpoints are: on the hub, and in the folders that trainers write."""

import re
import shlex
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import huggingface_hub

from entrance_lens.errors import InputError, hub_failure
from entrance_lens.models.model_files import quiet

ORGANISM = Path(__file__).parent / "organism"
DESCRIPTION_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer*",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template*",
)
_HUB_NAME = re.compile(r"(?P<id>\w[\w.-]*(/[\w.-]+)?)(@(?P<revision>[^:]*))?(:(?P<subfolder>.+))?")
THICKET = "thicket.json"
_IN_ACTOR = ("", "merged", "huggingface", "model/huggingface")
_ADAPTERS_IN_ACTOR = ("lora_adapter", "huggingface/adapter", "model/huggingface/adapter")
_MODEL_FOLDERS = (*_IN_ACTOR, *(f"actor/{name}" for name in _IN_ACTOR))
_ADAPTER_FOLDERS = ("", *_ADAPTERS_IN_ACTOR, *(f"actor/{name}" for name in _ADAPTERS_IN_ACTOR))
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_STEP = re.compile(r"(?:checkpoint|global_steps?|step|rl)[-_]?([0-9]+)(?:_hf)?")


def fetch(name: str, files: Sequence[str] = DESCRIPTION_FILES) -> Path:
    """The folder of `organism:NAME`, a local path, or a hub id (`id`, `id@revision`, `id@revision:subfolder`)."""
    if name.startswith("organism:"):
        folders = sorted(config.parent for config in ORGANISM.rglob("config.json"))
        built_in = {f"organism:{'-'.join(path.relative_to(ORGANISM).parts)}": path for path in folders}
        if name not in built_in:
            raise InputError(f"No built-in checkpoint is called '{name}'. They are: {', '.join(built_in)}.")
        return built_in[name]
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"'{name}' is a file. Name the checkpoint's folder instead.")
    if not (hub := _HUB_NAME.fullmatch(name)):
        raise InputError(f"The checkpoint '{name}' was not found: there is no such folder. Check the path.")
    inside = f"{hub['subfolder'].strip('/')}/" if hub["subfolder"] else ""
    try:
        with quiet() if files is DESCRIPTION_FILES else nullcontext():  # Only weights are worth a download bar.
            snapshot = huggingface_hub.snapshot_download(
                hub["id"], revision=hub["revision"] or None, allow_patterns=[inside + file for file in files]
            )
    except Exception as error:  # The hub client raises its own errors and those of its HTTP library.
        raise hub_failure(f"The checkpoint '{name}'", "folder", error) from error
    return Path(snapshot) / inside


def portable_name(name: str) -> tuple[str, str | None]:
    """The name and revision under which other libraries find this checkpoint."""
    hub = _HUB_NAME.fullmatch(name)
    if hub and not hub["subfolder"] and not Path(name).expanduser().is_dir():
        return hub["id"], hub["revision"] or None
    return str(fetch(name).resolve()), None


def parents(name: str) -> list[Path]:
    """The folders above a checkpoint in which its trainer may have left the tokenizer."""
    if (path := Path(name).expanduser()).is_dir():
        return list(path.resolve().parents)[:2]
    hub = _HUB_NAME.fullmatch(name)
    return [fetch(name.partition(":")[0])] if hub and hub["subfolder"] else []


def model_folder(root: Path) -> Path | None:
    """The folder with config.json. What `merge_command` writes stands in for a `huggingface/` that has no weights."""
    root = root.parent if root.name == "huggingface" and (root.parent / "merged/config.json").is_file() else root
    return next((root / name for name in _MODEL_FOLDERS if (root / name / "config.json").is_file()), None)


def adapter_folder(root: Path) -> Path | None:
    """veRL keeps an adapter beside `huggingface/`, so naming either finds it."""
    root = root.parent if root.name == "huggingface" else root
    return next((root / name for name in _ADAPTER_FOLDERS if (root / name / "adapter_config.json").is_file()), None)


def stray_adapters(root: Path) -> list[Path]:
    """Adapters in subfolders of other names, which are not applied."""
    folders = (config.parent for config in sorted(root.glob("*/adapter_config.json")))
    return [folder for folder in folders if folder != adapter_folder(root) and not _STEP.fullmatch(folder.name)]


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def is_checkpoint(root: Path) -> bool:
    return bool(model_folder(root) or adapter_folder(root) or (root / THICKET).is_file() or merge_command(root))


def merge_command(root: Path) -> str | None:
    """What turns veRL's rank shards into a checkpoint, if the folder has any."""
    for actor in (root, root / "actor", *([root.parent] if root.name == "huggingface" else [])):
        if any(actor.glob("model_world_size_*_rank_*.pt")):
            backend = "fsdp"
        elif any((actor / name).is_dir() for name in ("dist_ckpt", "model/dist_ckpt")):
            backend = "megatron"
        else:
            continue
        source, target = (shlex.quote(str(path)) for path in (actor, actor / "merged"))
        return f"python -m verl.model_merger merge --backend {backend} --local_dir {source} --target_dir {target}"
    return None


def run_checkpoints(root: Path) -> list[Path]:
    """A training run's checkpoints in step order, then its final model if it has one. Empty if this is no run."""
    numbered = [
        (int(step[1]), folder)
        for folder in (*root.glob("*"), *root.glob("actor/*"))
        if (step := _STEP.fullmatch(folder.name)) and is_checkpoint(folder)
    ]
    steps = [folder for _, folder in sorted(numbered)]
    if is_checkpoint(root / "rl"):
        return [*steps, root / "rl"]
    has_weights = any(root.glob("*model*.safetensors")) or any(root.glob("*_model*.bin"))
    return [*steps, root] if steps and has_weights and is_checkpoint(root) else steps


def expand(base: str, rl: Sequence[str]) -> tuple[str, list[str]]:
    """A run's folder stands for its checkpoints. As the base it stands for its own `base`, or else the first."""
    root = Path(base).expanduser()
    if not is_checkpoint(root) and (steps := run_checkpoints(root)):
        root = root / "base" if is_checkpoint(root / "base") else steps[0]
        base = str(root)
    names = []
    for name in rl:
        steps = run_checkpoints(Path(name).expanduser())
        resolved = [step.resolve() for step in steps]
        later = steps[resolved.index(root.resolve()) + 1 :] if root.resolve() in resolved[:-1] else steps
        names += list(map(str, later)) or [name]
    return base, names
