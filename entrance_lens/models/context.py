"""How many positions a model was built for."""

from collections.abc import Mapping, Sequence
from typing import Any

from entrance_lens.errors import InputError


def context_length(config: Any) -> int | None:
    """YaRN and its like stretch the context by a factor, which `max_position_embeddings` may or may not include."""
    stated = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if stated and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        original = rope.get("original_max_position_embeddings") or stated
        return max(stated, int(original * (rope.get("factor") or 1)))
    return stated


def room_after(config: Any, prompts: Mapping[str, Sequence[int]]) -> int | None:
    """How many tokens fit after the longest prompt. The last one is only predicted, and takes no position."""
    context = context_length(config)
    return context and context - max(map(len, prompts.values())) + 1


def check_context(name: str, config: Any, prompts: Mapping[str, Sequence[int]]) -> None:
    """`prompts` has the token ids of each, by its problem."""
    context = context_length(config)
    too_long = [problem for problem, ids in prompts.items() if context and len(ids) > context]
    if too_long:
        raise InputError(
            f"The prompt of '{too_long[0]}' has {len(prompts[too_long[0]]):,} tokens, and '{name}' has a context of "
            f"{context:,}. Past it a model writes nonsense. Shorten such prompts, or leave their problems out."
        )
