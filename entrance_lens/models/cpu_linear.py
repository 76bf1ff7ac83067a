"""Linear layers through oneDNN on a CPU with AVX-512.

Torch sends float32 products to MKL, which takes twice as long on AMD's processors. Its path for Intel's is about level.
"""

from typing import Any

import torch
from torch import Tensor, nn

LEAST_WEIGHTS = 100_000
"""With fewer, the call's own cost outweighs the gain at a few rows."""


def use_onednn(model: nn.Module) -> None:
    """In place, so the model must be the engine's own."""
    for module in model.modules():
        if type(module) is nn.Linear and _gains(module.weight):
            module.__class__ = _OneDnnLinear


def times(given: Tensor, matrix: Tensor) -> Tensor:
    """`given @ matrix` in the matrix's dtype, where no derivative of it is wanted."""
    given = given.to(matrix.dtype)
    return _times_transposed(given, matrix.T) if _gains(matrix) else given @ matrix


def _gains(matrix: Tensor) -> bool:
    has_kernel = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_kernel and _suits_onednn(matrix) and matrix.numel() >= LEAST_WEIGHTS


def _suits_onednn(values: Tensor) -> bool:
    return values.is_cpu and values.dtype == torch.float32


class _OneDnnLinear(nn.Linear):
    def forward(self, given: Tensor) -> Tensor:
        is_frozen = _suits_onednn(self.weight) and not self.weight.requires_grad
        if not (is_frozen and _suits_onednn(given)) or torch.compiler.is_compiling():
            return super().forward(given)
        product = _Product.apply(given, self.weight)
        return product if self.bias is None else product + self.bias


def _times_transposed(given: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(given, weight, None, "none", [], "")


class _Product(torch.autograd.Function):
    """The kernel has no derivatives of its own, and the map takes them in both directions."""

    @staticmethod
    def forward(ctx: Any, given: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return _times_transposed(given, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Product.apply(gradient, ctx.weight.T), None

    @staticmethod
    def jvp(ctx: Any, change: Tensor, _: Tensor) -> Tensor:
        return _times_transposed(change, ctx.weight)
