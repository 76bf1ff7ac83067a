"""How many steps of training each checkpoint has had."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from entrance_lens.errors import InputError
from entrance_lens.models.sources.source import Saved, Source

_IN_A_NAME = re.compile(
    r"(?:checkpoint|ckpt|step|iter|\brl)[-_]?([0-9]{1,9})(?:/actor|/huggingface|/)*$", re.IGNORECASE
)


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
    return _number_in(recipe, "rl", "steps") or _number_in(recipe, "grpo", "steps")


def _number_in(path: Path, *keys: str) -> int | None:
    try:
        value = json.loads(path.read_bytes())
        for key in keys:
            value = value[key]
        return int(value)
    except (OSError, ValueError, KeyError, TypeError):
        return None
