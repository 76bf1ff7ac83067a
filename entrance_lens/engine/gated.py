"""Sites with a gate for each token: `output + gate * (how fast the output moves toward the donor's)`.

The gates are zero, so the outputs are the site's own. A gate's gradient is the slope that the map integrates, and no
weight needs a gradient. A site may have a gate for each head or neuron, after a first one for all else in it.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from entrance_lens.engine.blend import exact_factors
from entrance_lens.models.cpu_linear import times
from entrance_lens.models.parts import Attend, Heads, Unit, with_forward

_MATRICES = (nn.Linear, Conv1D)
Slope = Callable[[Tensor, Tensor], Float[Tensor, "*token gate"]]
"""From the gradient for a module's output, and its input."""


class Update:
    """Of an embedding or a norm. Subtracting two outputs would lose a small update to rounding, so the module is run
    on the difference of the weights."""

    def __init__(self, module: nn.Module, donor: nn.Module) -> None:
        self.module = module
        self.donor = donor

    def change(self, given: Tensor) -> Tensor:
        update = {name: _minus(self.donor.get_parameter(name), own) for name, own in self.module.named_parameters()}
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
        self.bias = None if module.bias is None else _minus(donor.bias, module.bias)
        self.is_transposed = isinstance(module, Conv1D)
        self.factors = exact_factors(*self.weights)

    def _matrices(self) -> list[Tensor]:
        """In the order in which they multiply the input."""
        matrices = list(self.factors or [_minus(self.weights[1], self.weights[0])])
        return matrices if self.is_transposed else [matrix.T for matrix in reversed(matrices)]

    def change(self, given: Tensor) -> Tensor:
        for matrix in self._matrices():
            given = times(given, matrix)
        return given if self.bias is None else given + self.bias

    def slope(self, gradient: Tensor, given: Tensor) -> Float[Tensor, "*token"]:
        """The two meet where the values are fewest, which for the unembedding is far fewer than its logits."""
        if self.factors:
            reads, writes = self._matrices()
            products = (gradient.to(writes.dtype) @ writes.T).float() * (given.to(reads.dtype) @ reads).float()
        elif given.shape[-1] < gradient.shape[-1]:
            products = self.by_input(gradient, given)
        else:
            return super().slope(gradient, given)
        return products.sum(-1) + self.of_the_bias(gradient)

    def by_input(self, gradient: Tensor, given: Tensor) -> Float[Tensor, "*token feature"]:
        """The slope for each column of the matrix, without the bias."""
        for matrix in reversed(self._matrices()):
            gradient = times(gradient, matrix.T)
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
        pairs = zip(module.parameters(recurse=False), other.parameters(recurse=False), strict=True)
        if not all(torch.equal(weight.to(theirs.device), theirs) for weight, theirs in pairs):
            found[name] = (MatrixUpdate if isinstance(module, _MATRICES) else Update)(module, other)
    return found


def _minus(donors: Tensor, recipients: Tensor) -> Tensor:
    """The recipient's weight is on the host while a blend is written over it."""
    return donors - recipients.to(donors.device)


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


class Gated(Unit):
    def __init__(self, unit: Unit, updates: dict[str, Update], parts: int = 0) -> None:
        """`parts` is the number of heads or neurons that get gates of their own."""
        super().__init__()
        self.unit = unit
        self.updates = updates
        self.parts = parts
        self.away = unit.away

    def open(self, tokens: int, device: torch.device) -> Float[Tensor, "token gate"]:
        """New gates, for the next pass."""
        self.gates = torch.zeros(tokens, 1 + self.parts, device=device, requires_grad=True)
        return self.gates

    def forward(self, given: Tensor, positions: Any = None, attend: Any = None) -> Tensor:
        with self._after_each_module(partial(self._gate, self.gates)):
            return self.unit(given, positions, attend)

    def modules_for(self, tokens: Int[Tensor, "row column"]) -> dict[str, nn.Module]:
        """For a model's own forward pass, which runs the site's modules one by one, on rows of these tokens."""

        def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            with self._after_each_module(partial(self._gate, self.gates[tokens])):
                return module(*args, **kwargs)

        return {name: with_forward(module, partial(run, module)) for name, module in self.unit.named_children()}

    @contextmanager
    def _after_each_module(self, hook: Callable[[str, Tensor, Tensor], Tensor]) -> Iterator[None]:
        def call(name: str, _: Any, inputs: Any, output: Tensor) -> Tensor:
            return hook(name, inputs[0], output)

        with ExitStack() as hooks:
            for name in self.updates:
                hooks.enter_context(self.unit.get_submodule(name).register_forward_hook(partial(call, name)))
            yield

    def _gate(self, gates: Tensor, name: str, given: Tensor, output: Tensor) -> Tensor:
        update = self.updates[name]
        slope = self._as_a_whole
        if self.parts and isinstance(update, MatrixUpdate) and self._has_the_parts(name):
            slope = self._by_input if self._reads_the_parts(name) else self._by_output
        return _ZeroGate.apply(output, given, gates, partial(slope, update))

    def _has_the_parts(self, name: str) -> bool:
        """A site may have matrices beside its MLP, as for Gemma's embeddings of each block."""
        return self.unit.get_submodule(name.partition(".")[0]) is self.unit.module

    def _reads_the_parts(self, name: str) -> bool:
        return name.partition(".")[2] == self.unit.output

    def _as_a_whole(self, update: Any, gradient: Tensor, given: Tensor) -> Tensor:
        return pad(update.slope(gradient, given)[..., None], (0, self.parts))

    def _by_input(self, update: Any, gradient: Tensor, given: Tensor) -> Tensor:
        by_part = update.by_input(gradient, given).unflatten(-1, (self.parts, -1)).sum(-1)
        return torch.cat([update.of_the_bias(gradient)[..., None], by_part], dim=-1)

    def _by_output(self, update: Any, gradient: Tensor, given: Tensor) -> Tensor:
        """A fused projection writes each neuron twice."""
        products = gradient.float() * update.change(given).float()
        return pad(products.unflatten(-1, (-1, self.parts)).sum(-2), (1, 0))


class GatedAttention(Gated):
    """A change in keys and values counts at the token that reads them, as it does when the module is swapped there.

    Up to the attention itself, the changes go forward beside the values. Each head of each token then attends with
    `key + gate * change` and `value + gate * change`, which is ordinary attention over heads of twice the width.
    """

    def forward(self, given: Tensor, positions: Any = None, attend: Any = None) -> Tensor:
        has_attended = False

        def after_module(name: str, given: Tensor, output: Tensor) -> Tensor:
            return (
                self._gate(self.gates, name, given, output) if has_attended else self._with_change(name, given, output)
            )

        def gated_attend(heads: Heads) -> Tensor:
            nonlocal has_attended
            query, key, value = (forward_ad.unpack_dual(x) for x in (heads.query, heads.key, heads.value))
            carrying_changes.close()
            has_attended = True
            return self._attend(replace(heads, query=query[0], key=key[0], value=value[0]), (query, key, value), attend)

        with ExitStack() as carrying_changes, self._after_each_module(after_module):
            carrying_changes.enter_context(forward_ad.dual_level())
            return self.unit(given, positions, gated_attend)

    def _with_change(self, name: str, given: Tensor, output: Tensor) -> Tensor:
        value, inherited = forward_ad.unpack_dual(output)
        change = self.updates[name].change(forward_ad.unpack_dual(given).primal.detach()).to(value.dtype)
        return forward_ad.make_dual(value, change if inherited is None else change + inherited)

    def _attend(self, heads: Heads, with_changes: tuple[Any, ...], attend: Attend) -> Tensor:
        of_query, of_key, of_value = (
            torch.zeros_like(value) if change is None else change.detach() for value, change in with_changes
        )
        gates = self.gates[:, 1:, None].to(heads.query)
        widened = replace(
            heads,
            query=torch.cat([heads.query + gates * of_query, gates * heads.query.detach()], dim=-1),
            key=torch.cat([heads.key, of_key], dim=-1),
            value=torch.cat([heads.value, of_value], dim=-1),
        )
        mixed, change = attend(widened).chunk(2, dim=-1)
        return mixed + gates * change.detach()

    def _reads_the_parts(self, name: str) -> bool:
        return True


class _ZeroGate(torch.autograd.Function):
    """The change in the output is only needed in the backward pass, so it is never kept."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, given: Tensor, gates: Tensor, slope: Slope) -> Tensor:
        ctx.save_for_backward(given)
        ctx.slope = slope
        ctx.shape = gates.shape
        ctx.device = gates.device
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, None]:
        return gradient, None, ctx.slope(gradient, *ctx.saved_tensors).reshape(ctx.shape).to(ctx.device), None
