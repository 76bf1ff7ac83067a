"""What checkpoints tell before they are loaded: whether they can be compared, their steps, and what suits them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.models.source import Saved, Source
from entrance_lens.tasks.catalogue import BUILT_IN, TaskChoice
from entrance_lens.tasks.format import Format, load_format

_MUST_MATCH = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "vocab_size",
    "use_parallel_residual",
)
_WORTH_A_NOTE = ("rope_parameters", "sliding_window", "tie_word_embeddings")
_IN_A_NAME = re.compile(
    r"(?:checkpoint|ckpt|step|iter|\brl)[-_]?([0-9]{1,9})(?:/actor|/huggingface|/)*$", re.IGNORECASE
)
FORMAT_FILE = "entrance_lens_format.toml"
SMALL_PARAMETERS = 20_000_000
"""A model with fewer is cheap enough for every probe, and to be trained whole."""


def check_pair(base: Source, rl: Source) -> list[str]:
    """Raise if modules or token ids cannot be exchanged. Returns notes on differences that allow it."""

    def require_equal(what: str, in_base: Any, in_rl: Any) -> None:
        if in_base != in_rl:
            raise InputError(
                f"'{base.name}' and '{rl.name}' cannot be compared: {what} is {in_base} in the first and "
                f"{in_rl} in the second. Use two checkpoints of one model."
            )

    for key in _MUST_MATCH:
        require_equal(key, getattr(base.config, key, None), getattr(rl.config, key, None))
    shapes = [{name: tuple(w.shape) for name, w in s.skeleton.state_dict().items()} for s in (base, rl)]
    for name in shapes[0] | shapes[1]:
        require_equal(f"the shape of {name}", *(of.get(name, "absent") for of in shapes))
    added = {token for source in (base, rl) for token in source.tokenizer.get_added_vocab()}
    vocabularies = [source.tokenizer.get_vocab() for source in (base, rl)]
    for token in sorted((vocabularies[0].keys() | vocabularies[1].keys()) - added):
        require_equal(f"the vocabulary's id of {token!r}", *(of.get(token, "absent") for of in vocabularies))

    notes = [
        f"{key} differs ({ours} in the base, {theirs} in RL); each module keeps its own setting."
        for key in _WORTH_A_NOTE
        if (ours := getattr(base.config, key, None)) != (theirs := getattr(rl.config, key, None))
    ]
    if vocabularies[0] != vocabularies[1] or _special_ids(base) != _special_ids(rl):
        notes.append(
            "The special tokens differ. Both checkpoints get the RL tokenizer's ids, "
            "and the end-of-sequence tokens of either end a sample."
        )
    if base.tokenizer.chat_template != rl.tokenizer.chat_template:
        notes.append("The chat templates differ. A chat format uses the RL checkpoint's for both.")
    return notes


def _special_ids(source: Source) -> list[int | None]:
    return [getattr(source.tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")]


def training_steps(given: Sequence[int] | None, sources: Sequence[Source]) -> list[int] | None:
    """The user's, or else those that the checkpoints state, if all do and they rise. A base that states none has 0."""
    if given is not None:
        if len(given) != len(sources) or not _rise(given):
            raise InputError(f"--steps takes {len(sources)} rising numbers: the base's, and each RL checkpoint's.")
        return list(given)
    base, *later = map(_stated, sources)
    known = [step for step in later if step is not None]
    steps = [base if base and known and base < known[0] else 0, *known]
    return steps if len(steps) == len(sources) and _rise(steps) else None


def _rise(steps: Sequence[int]) -> bool:
    return all(earlier < later for earlier, later in pairwise(steps))


def _stated(source: Source) -> int | None:
    """By its name, by the state that a `transformers` trainer saved in it, or by the recipe that it is the end of."""
    if named := _IN_A_NAME.search(source.name):
        return int(named[1])
    if not isinstance(source, Saved):
        return None
    if source.root.name != "rl":
        return _number_in(source.root / "trainer_state.json", "global_step")
    recipe = source.root.parent / "recipe.json"
    sft_made_the_base = _number_in(recipe, "model", "blocks") is not None
    stages = ("dpo", "rl", "grpo") if sft_made_the_base else ("sft", "dpo", "rl", "grpo")
    return sum(_number_in(recipe, stage, "steps") or 0 for stage in stages) or None


def _number_in(path: Path, *keys: str) -> int | None:
    try:
        value = json.loads(path.read_bytes())
        for key in keys:
            value = value[key]
        return int(value)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def default_task(source: Source) -> str | None:
    """Only a built-in one: a checkpoint never names code to run."""
    name = getattr(source.config, "entrance_lens_task", None)
    if name is not None and name not in BUILT_IN:
        raise InputError(f"'{source.name}' was trained on a task that is not built in. Name it with --task.")
    return name


def default_format(choice: TaskChoice, source: Source) -> Format:
    """The one in the checkpoint's folder, if it has one that is for this task."""
    if isinstance(source, Saved) and (path := source.root / FORMAT_FILE).is_file():
        format = load_format(str(path))
        with suppress(InputError):
            choice.make(format)
            return format
    return choice.default_format(source.skeleton.num_parameters(), getattr(source.config, "entrance_lens_format", None))
