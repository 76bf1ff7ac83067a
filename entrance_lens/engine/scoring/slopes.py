"""How fast a completion's log-probability changes as each site moves toward a donor's weights, at each role.

Every module that has weights is given `+ gate * (the donor's weights - the recipient's) x`, with a gate of zero for
each token. One backward pass then gives the slope for every gate, and no weight needs a gradient.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from entrance_lens.engine.budget import Budget
from entrance_lens.engine.distribution import next_token
from entrance_lens.engine.edits import WeightBlend
from entrance_lens.engine.forward import Pass
from entrance_lens.engine.packing.forest import pack
from entrance_lens.engine.packing.tree import Tree
from entrance_lens.engine.plan import Plan
from entrance_lens.engine.prompts import Prompt
from entrance_lens.engine.sampling.draws import Sample
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.network.parts import Unit
from entrance_lens.models.network.sites import FINAL_NORM, UNEMBEDDING, Site
from entrance_lens.tasks.format import Sampling
from entrance_lens.tasks.roles import ROLES

CERTAIN = -1e-4
"""A token with a higher log-probability has next to no slope, so its logits are not made again."""
_LINEAR = (nn.Linear, nn.Embedding, Conv1D)


@torch.enable_grad()
def slopes(
    recipient: Checkpoint, blend: WeightBlend, drawn: Sequence[tuple[Prompt, Sample]], sampling: Sampling
) -> Float[np.ndarray, "sample site role"]:
    """For samples that were drawn under this blend of all sites. Equal samples of a prompt are scored once."""
    distinct = {(prompt, one.ids): one for prompt, one in drawn}
    uncertain = [np.flatnonzero(one.logprobs < CERTAIN) for one in distinct.values()]
    trees = [
        Tree(prompt, [ids[: steps.max(initial=0) + 1]])
        for (prompt, ids), steps in zip(distinct, uncertain, strict=True)
    ]
    gated, budget = _GatedModel(recipient, blend), Budget(recipient)

    def limit() -> int:
        return budget.fit(budget.costs.gradient_token(recomputed=budget.recomputes(max(map(len, trees)))))

    def work(batch: range) -> np.ndarray:
        return gated.slopes(trees[batch.start : batch.stop], uncertain[batch.start : batch.stop], sampling, budget)

    found = dict(zip(distinct, np.concatenate(list(budget.run(list(map(len, trees)), limit, work))), strict=True))
    return np.stack([found[prompt, one.ids] for prompt, one in drawn])


class _GatedModel:
    """The blend's twins of the sites, with a gate behind each module in which the two checkpoints differ."""

    def __init__(self, recipient: Checkpoint, blend: WeightBlend) -> None:
        self.plan = Plan(recipient, [blend], ())
        self.network = self.plan.network()
        self.gates: dict[Site, Tensor] = {}
        self.moved: set[Site] = set()
        for site, twin in self.network.units.items():
            for name, change in _changes(recipient.network.units[site], blend.donor.network.units[site]):
                twin.get_submodule(name).register_forward_hook(partial(self._gate, site, change))
                self.moved.add(site)

    def _gate(self, site: Site, change: Callable[[Tensor], Tensor], _: Any, inputs: Any, output: Tensor) -> Tensor:
        return _ZeroGate.apply(output, inputs[0], self.gates[site], change)

    def _new_gates(self, sites: Sequence[Site], tokens: int) -> list[Tensor]:
        self.gates |= {site: torch.zeros(tokens, device=self.network.device, requires_grad=True) for site in sites}
        return [self.gates[site] for site in sites]

    def slopes(
        self, trees: Sequence[Tree], steps: Sequence[np.ndarray], sampling: Sampling, budget: Budget
    ) -> Float[np.ndarray, "tree site role"]:
        """Of the log-probability of each tree's one continuation, at these of its steps."""
        sites, device = list(self.network.units), self.network.device
        if sum(map(len, trees)) <= self.network.heads:  # The tokens' axis is told from the heads' by its length.
            return self.slopes([*trees, *trees], [*steps, *steps], sampling, budget)[: len(trees)]
        forest, places = pack(trees, range(len(trees)), device, shared=0)
        rows = np.concatenate(
            [at[tree.predictors[0, read]] for tree, at, read in zip(trees, places, steps, strict=True)]
        )
        targets = np.concatenate([tree.targets[0, read] for tree, read in zip(trees, steps, strict=True)])

        in_blocks = [site for site in sites if site in self.moved and site not in (FINAL_NORM, UNEMBEDDING)]
        gates = self._new_gates(in_blocks, len(forest))
        done = Pass(self.plan, self.network, forest.tokens, forest.attend, recompute=budget.recomputes(len(forest)))
        by_token = torch.zeros(len(forest), len(sites), device=device)
        stream_gradient, at_once = torch.zeros_like(done.stream), budget.fit(budget.costs.logit_row)
        for start in range(0, len(rows), at_once):
            nodes, tokens = (torch.as_tensor(x[start : start + at_once], device=device) for x in (rows, targets))
            stream_gradient[nodes], by_token[nodes, -2:] = self._through_readout(done.stream[nodes], tokens, sampling)
        if in_blocks:
            gradients = torch.autograd.grad(done.stream, gates, stream_gradient)
            by_token[:, list(map(sites.index, in_blocks))] = torch.stack(gradients, dim=1)

        by_role = np.zeros((len(trees), len(ROLES), len(sites)))
        np.add.at(by_role, (forest.prompts, forest.roles), by_token.cpu().numpy())
        return by_role.transpose(0, 2, 1)

    def _through_readout(self, stream: Tensor, tokens: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        """The tokens' gradients for the stream and for the readout's two gates. No logits outlast it."""
        stream, gates = stream.detach().requires_grad_(), self._new_gates([FINAL_NORM, UNEMBEDDING], len(stream))
        units = self.network.units
        logits = units[UNEMBEDDING](units[FINAL_NORM](stream)).float()
        rows = torch.arange(len(tokens), device=tokens.device)
        logprobs = next_token(logits, torch.zeros_like(rows), sampling).of(rows, tokens)
        possible = logprobs.where(logprobs.isfinite(), 0)
        of_stream, *of_gates = torch.autograd.grad(possible.sum(), [stream, *gates], materialize_grads=True)
        return of_stream, torch.stack(of_gates, dim=1)


class _ZeroGate(torch.autograd.Function):
    """`output + gate * change(given)` where the gate is zero. The change is only needed in the backward pass."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, given: Tensor, gate: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(given)
        ctx.change, ctx.tokens, ctx.device = change, len(gate), gate.device
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, None]:
        products = torch.linalg.vecdot(gradient.float(), ctx.change(*ctx.saved_tensors).float())
        by_token = products.movedim(products.shape.index(ctx.tokens), 0).reshape(ctx.tokens, -1).sum(1)
        return gradient, None, by_token.to(ctx.device), None


def _changes(unit: Unit, donor: Unit) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    """By name, each module whose weights differ, with the rate at which its output changes toward the donor's.

    A mixture of experts is not linear in its weights, so there the whole module's difference stands in for the rate.
    """
    with_weights = {name: module for name, module in unit.named_modules() if list(module.parameters(recurse=False))}
    differing = [name for name, module in with_weights.items() if not _are_equal(module, donor.get_submodule(name))]
    if any(not _is_norm(module) and not isinstance(module, _LINEAR) for module in with_weights.values()):
        if differing:
            yield "", lambda stream: donor.run(stream, None, None) - unit.run(stream, None, None)  # type: ignore[arg-type]
        return
    for name in differing:
        yield name, partial(_change, with_weights[name], donor.get_submodule(name))


def _are_equal(module: nn.Module, donor: nn.Module) -> bool:
    return all(map(torch.equal, module.parameters(recurse=False), donor.parameters(recurse=False)))


def _is_norm(module: nn.Module) -> bool:
    return all(weight.ndim == 1 for weight in module.parameters())


def _change(module: nn.Module, donor: nn.Module, given: Tensor) -> Tensor:
    """The module on the difference of the weights. Subtracting two outputs would lose a small update to rounding."""
    update = {name: donor.get_parameter(name) - weight for name, weight in module.named_parameters()}
    if isinstance(module, _LINEAR):
        dtype = next(module.parameters()).dtype
        return _with(module, update).forward(given.to(dtype) if given.is_floating_point() else given)
    at_update = _with(module, {name: weight.float() for name, weight in update.items()})
    at_zero = _with(module, {name: torch.zeros_like(weight).float() for name, weight in update.items()})
    return at_update.forward(given.float()) - at_zero.forward(given.float())  # Gemma's norms add one to their weights.


def _with(module: Any, weights: dict[str, Tensor]) -> nn.Module:
    twin = copy.copy(module)
    twin._parameters = {**module._parameters, **weights}
    return twin
