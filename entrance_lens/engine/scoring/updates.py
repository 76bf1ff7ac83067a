"""How fast one module's output changes as its weights move toward a donor's."""

import copy
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from entrance_lens.engine.low_rank import exact_factors
from entrance_lens.models.network.parts import Unit

_MATRICES = (nn.Linear, Conv1D)


class Update:
    """Of an embedding or a norm. Subtracting two outputs would lose a small update to rounding, so the module is run
    on the difference of the weights."""

    def __init__(self, module: nn.Module, donor: nn.Module) -> None:
        self.module, self.donor = module, donor

    def change(self, given: Tensor) -> Tensor:
        update = {name: self.donor.get_parameter(name) - weight for name, weight in self.module.named_parameters()}
        if isinstance(self.module, nn.Embedding):
            return _with(self.module, update).forward(given)
        at_update = _with(self.module, {name: weight.float() for name, weight in update.items()})
        at_zero = _with(self.module, {name: torch.zeros_like(weight).float() for name, weight in update.items()})
        return at_update.forward(given.float()) - at_zero.forward(given.float())  # Gemma adds one to a norm's weights.

    def slope(self, gradient: Tensor, given: Tensor) -> Float[Tensor, "*token"]:
        """Of whatever has this gradient for the module's output."""
        return torch.linalg.vecdot(gradient.float(), self.change(given).float())


class MatrixUpdate(Update):
    """An adapter's update has a low rank, and then costs next to nothing."""

    def __init__(self, module: Any, donor: Any) -> None:
        super().__init__(module, donor)
        self.weights = module.weight, donor.weight
        self.bias = None if module.bias is None else donor.bias - module.bias
        self.is_transposed = isinstance(module, Conv1D)
        self.factors = exact_factors(*self.weights)

    def _matrices(self) -> list[Tensor]:
        """In the order in which they multiply the input."""
        matrices = list(self.factors or [self.weights[1] - self.weights[0]])
        return matrices if self.is_transposed else [matrix.T for matrix in reversed(matrices)]

    def change(self, given: Tensor) -> Tensor:
        for matrix in self._matrices():
            given = given.to(matrix.dtype) @ matrix
        return given if self.bias is None else given + self.bias

    def slope(self, gradient: Tensor, given: Tensor) -> Float[Tensor, "*token"]:
        if not self.factors:
            return super().slope(gradient, given)
        reads, writes = self._matrices()
        products = (gradient.to(writes.dtype) @ writes.T).float() * (given.to(reads.dtype) @ reads).float()
        return products.sum(-1) + self.of_the_bias(gradient)

    def by_input(self, gradient: Tensor, given: Tensor) -> Float[Tensor, "*token feature"]:
        """The slope for each column of the matrix, without the bias."""
        for matrix in reversed(self._matrices()):
            gradient = gradient.to(matrix.dtype) @ matrix.T
        return gradient.float() * given.float()

    def of_the_bias(self, gradient: Tensor) -> Float[Tensor, "*token"]:
        if self.bias is None:
            return torch.zeros(gradient.shape[:-1], device=gradient.device)
        return gradient.float() @ self.bias.float()


def updates(unit: Unit, donor: Unit) -> dict[str, Update]:
    """By name, for each module of the site whose weights differ."""
    found: dict[str, Update] = {}
    for name, module in _with_weights(unit).items():
        other = donor.get_submodule(name)
        if not all(map(torch.equal, module.parameters(recurse=False), other.parameters(recurse=False))):
            found[name] = (MatrixUpdate if isinstance(module, _MATRICES) else Update)(module, other)
    return found


def has_experts(unit: Unit) -> bool:
    """Whether it has weights that are no plain matrix, embedding or norm, as a mixture of experts does."""
    others = (module for module in _with_weights(unit).values() if not isinstance(module, (*_MATRICES, nn.Embedding)))
    routes = any("experts" in name for name, _ in unit.named_modules())
    return routes or any(weight.ndim > 1 for module in others for weight in module.parameters())


def _with_weights(unit: Unit) -> dict[str, nn.Module]:
    return {name: module for name, module in unit.named_modules() if list(module.parameters(recurse=False))}


def _with(module: Any, weights: dict[str, Tensor]) -> nn.Module:
    twin = copy.copy(module)
    twin._parameters = {**module._parameters, **weights}
    return twin
