"""The mix of two modules' outputs under a gate."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor


def gated(
    own: Float[Tensor, "token width"], theirs: Float[Tensor, "token width"], gate: Float[Tensor, " token"]
) -> Float[Tensor, "token width"]:
    """As `torch.lerp`. Where the gate is 0 at every token, or 1, the backward pass leaves out the idle module."""
    if gate.requires_grad:
        own, theirs = _SkippedIfIdle.apply(own), _SkippedIfIdle.apply(theirs)
    return torch.lerp(own, theirs, gate[:, None])


class _SkippedIfIdle(torch.autograd.Function):
    """Autograd skips the work behind a gradient of None, but not that behind one of zeros."""

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor | None:
        """With `create_graph`, zeros may have a derivative of their own, and are kept."""
        return gradient if gradient.requires_grad or gradient.any() else None
