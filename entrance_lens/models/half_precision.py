"""What keeps a small update from being rounded away in bfloat16 or float16: unbiased rounding, and float32 logits."""

import copy
import math
import zlib
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

PIECE = 4_194_301
"""So many values are in float32 at once. It is a prime, so the random bits do not repeat along a row or a column."""
FLOAT32_FRACTION_BITS = 23


def rounded_stochastically(pieces: Iterable[Tensor], like: Tensor, name: str) -> Tensor:
    """Float32 values, flat and in pieces of `PIECE`, in the shape and dtype of `like`.

    Each goes to one of its two neighbours, with the chances that make its mean exact. Rounding to the nearer one would
    undo every move of under half a step, and that is most of an RL update. The same name gives the same result.
    """
    dropped = FLOAT32_FRACTION_BITS + int(math.log2(torch.finfo(like.dtype).eps))
    result = torch.empty(like.numel(), dtype=like.dtype, device=like.device)
    start = zlib.crc32(name.encode()) % PIECE
    for piece, target in zip(pieces, result.split(PIECE), strict=True):
        if dropped > 0:
            noise = _random_bits(dropped, like.device)[start : start + len(piece)]
            piece = ((piece.view(torch.int32) + noise) & -(1 << dropped)).view(torch.float32)
        target.copy_(piece)
    return result.view(like.shape)


def in_pieces(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.flatten().split(PIECE)


@cache
def _random_bits(bits: int, device: torch.device) -> Tensor:
    """Drawn on the CPU, so that every device rounds alike."""
    drawn = torch.randint(1 << bits, (PIECE,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return drawn.repeat(2).to(device)


class _Float32Output(nn.Linear):
    def forward(self, stream: Tensor) -> Tensor:
        product = _Float32Product.apply(stream.flatten(0, -2), self.weight).unflatten(0, stream.shape[:-1])
        return product if self.bias is None else product + self.bias


def with_float32_output(unembedding: nn.Module) -> nn.Module:
    """A twin on the same weights. In bfloat16, logits near 20 would be an eighth apart."""
    if type(unembedding) is not nn.Linear or unembedding.weight.dtype.itemsize > 2:
        return unembedding
    twin = copy.copy(unembedding)
    twin.__class__ = _Float32Output
    return twin


class _Float32Product(torch.autograd.Function):
    """Only CUDA has a product of half-precision matrices that returns its float32 sums, and it has no gradient."""

    @staticmethod
    def forward(ctx: Any, stream: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(stream, weight)
        if stream.is_cuda:
            return torch.mm(stream, weight.T, out_dtype=torch.float32)
        return torch.cat([stream.float() @ rows.float().T for rows in weight.split(PIECE // weight.shape[1])], dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        stream, weight = ctx.saved_tensors
        gradient = gradient.to(weight.dtype)
        return gradient @ weight, gradient.T @ stream if ctx.needs_input_grad[1] else None
