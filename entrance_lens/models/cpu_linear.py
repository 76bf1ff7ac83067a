"""Matrix products on a CPU. Linear layers go through oneDNN where it has AVX-512.

Torch sends float32 products to MKL, which takes twice as long on AMD's processors. Its path for Intel's is about level.
"""

from functools import lru_cache
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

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


def many_small_products(
    rows: Float[Tensor, "*batch row inner"], matrices: Float[Tensor, "*batch inner outer"]
) -> Float[Tensor, "*batch row outer"]:
    """`rows @ matrices`, as weighted sums of each matrix's rows. `embedding_bag` makes those in half the time."""
    if not (_is_cpu_float32(matrices) and matrices.is_contiguous()):
        return rows @ matrices
    inner, outer = matrices.shape[-2:]
    bags = _rows_of_each_matrix(matrices.shape[:-2].numel(), inner, rows.shape[-2])
    sums = embedding_bag(bags, matrices.view(-1, outer), mode="sum", per_sample_weights=rows.reshape(-1, inner))
    return sums.view(*rows.shape[:-1], outer)


@lru_cache(maxsize=2)  # A decoding step asks for those of the keys and of the values, in every block.
def _rows_of_each_matrix(matrices: int, rows: int, repeats: int) -> Int[Tensor, "bag row"]:
    return torch.arange(matrices * rows).view(matrices, rows).repeat_interleave(repeats, dim=0)


def _gains(matrix: Tensor) -> bool:
    has_kernel = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_kernel and _is_cpu_float32(matrix) and matrix.numel() >= LEAST_WEIGHTS


def _is_cpu_float32(values: Tensor) -> bool:
    return values.is_cpu and values.dtype == torch.float32


class _OneDnnLinear(nn.Linear):
    def forward(self, given: Tensor) -> Tensor:
        is_frozen = _is_cpu_float32(self.weight) and not self.weight.requires_grad
        if not (is_frozen and _is_cpu_float32(given)) or torch.compiler.is_compiling():
            return super().forward(given)
        multiply = _times_transposed if torch.is_inference_mode_enabled() else _Product.apply
        product = multiply(given, self.weight)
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
