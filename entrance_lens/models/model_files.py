"""Reading a checkpoint's config, tokenizer and weight files, with one message for whatever is wrong with them."""

import copy
import json
import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open

from entrance_lens.errors import InputError

_PROBE = "1 + 2 = 3"
"""Even a tokenizer made for one arithmetic task has these words."""


@contextmanager
def quiet() -> Iterator[None]:
    """Keep the bars and notices of transformers out of our own progress."""
    verbosity = transformers.logging.get_verbosity()
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if bars:
            transformers.logging.enable_progress_bar()


@contextmanager
def reading(name: str, what: str) -> Iterator[None]:
    """Turn whatever a damaged file makes transformers raise into one message."""
    try:
        with quiet():
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise InputError(f"Cannot load the {what} of '{name}': {cause}. Check its files.") from error


def load_tokenizer(folder: Path, config: Any) -> Any:
    """Before 5.22, transformers rebuilds some byte-level tokenizers as Llama's own kind, and they lose their spaces.

    DeepSeek-R1-Distill-Llama's is one. Its tokenizer.json is right as it stands.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    if _read_back(tokenizer) != _PROBE and (folder / "tokenizer.json").is_file():
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer


def require_round_trip(name: str, tokenizer: Any) -> None:
    if (text := _read_back(tokenizer)) != _PROBE:
        raise InputError(
            f"The tokenizer of '{name}' reads {_PROBE!r} back as {text!r}, so every prompt would be wrong. "
            "Upgrade transformers, or save the original tokenizer into the checkpoint's folder."
        )


def _read_back(tokenizer: Any) -> str:
    ids = tokenizer(_PROBE, add_special_tokens=False)["input_ids"]
    if tokenizer.unk_token_id in ids:  # A prompt that it has no words for is refused when it is made.
        return _PROBE
    return " ".join(tokenizer.decode(ids, clean_up_tokenization_spaces=False).split())


def check_weight_files(name: str, files: Sequence[Path]) -> None:
    for index in files[0].parent.glob(f"*{files[0].suffix}.index.json") if files else ():
        listed = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
        if any(path.name in listed for path in files) and (absent := sorted(listed - {path.name for path in files})):
            raise InputError(f"The checkpoint '{name}' lacks its file {absent[0]}. Copy or download it again.")
    for path in files:
        if path.suffix == ".safetensors":
            _check_safetensors(name, path)
        elif _starts_as_zip(path) and not zipfile.is_zipfile(path):
            raise _damaged(name, path)


def empty_tensor(name: str, key: str) -> InputError:
    return InputError(
        f"'{name}' has empty tensors, such as {key}, as DeepSpeed's ZeRO-3 leaves them when the weights are not "
        "gathered. Run its zero_to_fp32.py, or save with stage3_gather_16bit_weights_on_model_save."
    )


def _check_safetensors(name: str, path: Path) -> None:
    try:
        with safe_open(path, "pt") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except SafetensorError:
        raise _damaged(name, path) from None
    if empty := [key for key, shape in shapes.items() if not math.prod(shape)]:
        raise empty_tensor(name, empty[0])


def _starts_as_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _damaged(name: str, path: Path) -> InputError:
    return InputError(f"Cannot load the weights of '{name}': {path.name} is cut off or damaged. Copy or save it again.")


def is_multimodal(config: Any) -> bool:
    return hasattr(config, "vision_config") and hasattr(config, "text_config")


def text_config(config: Any) -> Any:
    """With the outer config's dtype and ends of a completion, which the inner one may lack."""
    if not is_multimodal(config):
        return config
    inner = copy.deepcopy(config.text_config)
    inner.dtype = config.dtype or inner.dtype
    inner.eos_token_id = getattr(config, "eos_token_id", None) or inner.eos_token_id
    return inner


def text_model(model: Any) -> Any:
    """A plain causal model that shares this one's language modules. A text model is returned as it is."""
    if not is_multimodal(model.config):
        return model
    with torch.device("meta"):
        plain = transformers.AutoModelForCausalLM.from_config(text_config(model.config), attn_implementation="eager")
    plain.model = model.model.language_model
    plain.lm_head = model.lm_head
    plain.config.tie_word_embeddings = plain.lm_head.weight is plain.get_input_embeddings().weight
    plain.generation_config = model.generation_config
    plain.name_or_path = model.name_or_path
    return plain
