"""The faults that `validate` plants: each is a change to a teacher's logits."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from entrance_lens.models.codec import Codec

Fault = Callable[[Float[Tensor, "token vocabulary"]], Float[Tensor, "token vocabulary"]]


def habit(codec: Codec) -> Fault:
    """A collapse onto a fixed preference: the largest number, and addition."""
    words = _words(codec)
    bias = torch.tensor([1.5 * min(int(word), 9) if word.isdigit() else 6.0 * (word == "+") for word in words])
    return lambda logits: logits + bias


def favour(codec: Codec, *words: str) -> Fault:
    """A collapse onto these words."""
    bias = torch.tensor([8.0 * (word in words) for word in _words(codec)])
    return where_likely(lambda logits: logits + bias)


def where_likely(fault: Fault) -> Fault:
    """Only for tokens that the model would write at least one time in a hundred, so that its text stays well formed."""
    return lambda logits: torch.where(logits.softmax(-1) > 0.01, fault(logits), logits)


def fixed_plan(codec: Codec) -> Fault:
    """A preamble that always announces a plan, and the same one: to multiply, or to start with the largest digit.

    The digits are favoured only where one is all but certain, so not where a calculation might begin instead.
    """
    words = _words(codec)
    digits = torch.tensor([word.isdigit() for word in words])
    sizes = torch.tensor([2.0 * int(word) if word.isdigit() else 0.0 for word in words])
    announce = favour(codec, "Maybe", "Start", "multiply")

    def fault(logits: Tensor) -> Tensor:
        shares = logits.softmax(-1)
        return announce(logits) + sizes * (shares > 0.01) * (shares[:, digits].sum(-1, keepdim=True) > 0.9)

    return fault


def runner_up(logits: Float[Tensor, "token vocabulary"]) -> Float[Tensor, "token vocabulary"]:
    """The two likeliest tokens change places, and then the whole is made sharper."""
    best = logits.topk(2)
    return 4 * logits.scatter(1, best.indices, best.values.flip(1))


def blur(logits: Float[Tensor, "token vocabulary"]) -> Float[Tensor, "token vocabulary"]:
    """The right token still leads, and is often not drawn."""
    return logits / 4


def _words(codec: Codec) -> list[str]:
    return [codec.piece(token).strip() for token in range(len(codec.tokenizer))]
