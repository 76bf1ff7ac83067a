"""Sites with a gate for each token: `output + gate * (how fast the output moves toward the donor's)`.

The gates are zero, so the outputs are the site's own. A gate's gradient is the slope that the map integrates, and no
weight needs a gradient. A site may have a gate for each head or neuron, after a first one for all else in it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import pad

from entrance_lens.engine.scoring.updates import MatrixUpdate, Update
from entrance_lens.models.network.attention import Attend, Heads
from entrance_lens.models.network.parts import Positions, Unit

Slope = Callable[[Tensor, Tensor], Float[Tensor, "*token gate"]]
"""From the gradient for a module's output, and its input."""


class Gated(Unit):
    def __init__(self, unit: Unit, updates: dict[str, Update], parts: int = 0) -> None:
        """`parts` is the number of heads or neurons that get gates of their own."""
        super().__init__()
        self.unit, self.updates, self.parts, self.away = unit, updates, parts, unit.away

    def open(self, tokens: int, device: torch.device) -> Float[Tensor, "token gate"]:
        """New gates, for the next pass."""
        self.gates = torch.zeros(tokens, 1 + self.parts, device=device, requires_grad=True)
        return self.gates

    def forward(self, given: Tensor, positions: Any = None, attend: Any = None) -> Tensor:
        with self._after_each_module(self._gate):
            return self.unit(given, positions, attend)

    @contextmanager
    def _after_each_module(self, hook: Callable[[str, Tensor, Tensor], Tensor]) -> Iterator[None]:
        def call(name: str, _: Any, inputs: Any, output: Tensor) -> Tensor:
            return hook(name, inputs[0], output)

        with ExitStack() as hooks:
            for name in self.updates:
                hooks.enter_context(self.unit.get_submodule(name).register_forward_hook(partial(call, name)))
            yield

    def _gate(self, name: str, given: Tensor, output: Tensor) -> Tensor:
        update, slope = self.updates[name], self._as_a_whole
        if self.parts and isinstance(update, MatrixUpdate):
            slope = self._by_input if self._reads_the_parts(name) else self._by_output
        return _ZeroGate.apply(output, given, self.gates, partial(slope, update))

    def _reads_the_parts(self, name: str) -> bool:
        return name == f"module.{self.unit.output}"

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
            return (self._gate if has_attended else self._with_change)(name, given, output)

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


class GatedExperts(Gated):
    """Experts are no plain matrices. So here the path mixes the two sites' outputs, and the gate moves that mix."""

    def __init__(self, unit: Unit, donor: Unit, t: float) -> None:
        super().__init__(unit, {})
        self.donor, self.t = donor, t

    def forward(self, given: Tensor, positions: Positions | None = None, attend: Any = None) -> Tensor:
        of_recipient, of_donor = (unit(given, positions, attend).float() for unit in (self.unit, self.donor))
        return of_recipient.lerp(of_donor, self.t + self.gates.to(given.device))


class _ZeroGate(torch.autograd.Function):
    """The change in the output is only needed in the backward pass, so it is never kept."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, given: Tensor, gates: Tensor, slope: Slope) -> Tensor:
        ctx.save_for_backward(given)
        ctx.slope, ctx.shape, ctx.device = slope, gates.shape, gates.device
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, None]:
        return gradient, None, ctx.slope(gradient, *ctx.saved_tensors).reshape(ctx.shape).to(ctx.device), None
