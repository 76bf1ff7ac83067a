"""How fast a log-probability, or a function of some, changes as each site moves toward a donor's weights.

The weights at t are the recipient's + t (the donor's - the recipient's). One backward pass gives the slope for every
site, head and token.

Some sites have no such slope: a router's choice of experts jumps, and a model's own forward pass hides what its
attention does with its weights. There the path mixes the two checkpoints' outputs in place of their weights.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from entrance_lens import progress
from entrance_lens.engine.budget import Budget
from entrance_lens.engine.distribution import next_token
from entrance_lens.engine.edits import Edit, Gates, ModuleSwap, WeightBlend
from entrance_lens.engine.forest import pack
from entrance_lens.engine.gated import Gated, GatedAttention, has_experts, updates
from entrance_lens.engine.own_pass import over_forest, tokens_computed
from entrance_lens.engine.plan import Plan
from entrance_lens.engine.prompts import Prompt
from entrance_lens.engine.scorer import as_scored
from entrance_lens.engine.tree import Scored, Tree
from entrance_lens.engine.variants import Edges, Reader, by_rows
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.own_forward import Modules
from entrance_lens.models.parts import Network, neuron_count
from entrance_lens.models.sites import EMBEDDING, FINAL_NORM, UNEMBEDDING, Site
from entrance_lens.tasks.format import Sampling
from entrance_lens.tasks.roles import ROLES

CERTAIN = -1e-4
"""A token with a higher log-probability has next to no slope, so its logits are not made again."""
_READOUT = (FINAL_NORM, UNEMBEDDING)

T = TypeVar("T")


class Slopes(NamedTuple):
    """Of one number. `by_role` and `by_token` have the same sum."""

    by_role: Float[np.ndarray, "site role"]
    by_token: Float[np.ndarray, "node ..."]
    """For each token that is read, from the prompt's first on, and on request for each site."""
    by_head: Float[np.ndarray, "block head"]
    by_neuron: Float[np.ndarray, "chosen_block neuron"]


class Written(NamedTuple):
    prompt: Prompt
    ids: tuple[int, ...]
    logprobs: np.ndarray | None = None
    """Each token's, if they are at hand."""


class PointOnPath:
    """The model at t. `neurons_of` names the blocks whose neurons get slopes of their own.

    With `keeps_sites`, a token's slope is not summed over the sites.
    """

    def __init__(
        self,
        recipient: Checkpoint,
        donor: Checkpoint,
        t: float,
        neurons_of: Sequence[int] = (),
        *,
        keeps_sites: bool = False,
    ) -> None:
        self.keeps_sites = keeps_sites
        self.recipient = recipient
        self.donor = donor
        self.t = t
        self.neurons_of = neurons_of
        self.sites = list(recipient.network.units)
        self.mixed = [site for site in self.sites if _mixes_outputs(recipient.network, site)]

    def edits(self, prompts: int) -> list[Edit]:
        """Those under which the recipient is this model, in a call with so many prompts."""
        edits: list[Edit] = [WeightBlend(self.donor, [site for site in self.sites if site not in self.mixed], self.t)]
        if EMBEDDING in self.mixed:  # It would move with an unembedding that it is tied to.
            edits.append(ModuleSwap(self.recipient, EMBEDDING))
        if self.mixed:
            edits.append(Gates(self.donor, self.mixed, torch.full((prompts, len(self.mixed), len(ROLES)), self.t)))
        return edits

    @torch.enable_grad()
    def slopes_of_samples(self, samples: Sequence[Written], sampling: Sampling) -> list[Slopes]:
        """Of each one's log-probability. Equal samples of a prompt are scored once."""
        distinct = {(one.prompt, one.ids): one for one in samples}
        steps = [_uncertain_steps(one) for one in distinct.values()]
        trees = [
            Tree(prompt, [ids[: uncertain.max(initial=0) + 1]])
            for (prompt, ids), uncertain in zip(distinct, steps, strict=True)
        ]

        def of_batch(batch: range, backward: _Backward) -> list[Slopes]:
            places = zip(batch, backward.places, strict=True)
            nodes = np.concatenate([place[trees[i].predictors[0, steps[i]]] for i, place in places])
            tokens = np.concatenate([trees[i].targets[0, steps[i]] for i in batch])
            found = backward.slopes(nodes, tokens, torch.ones(len(nodes)), sampling)
            progress.sampled(len(backward.forest), len(batch) * len(samples) / len(trees))
            return found

        found = dict(zip(distinct, self._in_batches(trees, of_batch), strict=True))
        return [found[one.prompt, one.ids] for one in samples]

    @torch.enable_grad()
    def slopes_of_values(
        self, trees: Sequence[Tree], values: Sequence[Callable[[int, Scored], Tensor]], sampling: Sampling
    ) -> list[tuple[Slopes, ...]]:
        """By tree and then by value. A value is a function of a tree's index and its scores."""

        def of_batch(batch: range, backward: _Backward) -> list[tuple[Slopes, ...]]:
            edges = Edges([trees[index] for index in batch], backward.places)
            scores = backward.scores(edges, sampling).requires_grad_()
            scored = [as_scored(trees[i], scores[:, at], sampling) for i, at in zip(batch, edges.of_tree, strict=True)]
            by_value = []
            for value in values:
                totals = list(map(value, batch, scored))
                (weights,) = torch.autograd.grad(totals, scores, retain_graph=True)
                by_value.append(backward.slopes(edges.nodes, edges.tokens, weights[0], sampling, again=True))
            return list(zip(*by_value, strict=True))

        return self._in_batches(trees, of_batch)

    def _in_batches(self, trees: Sequence[Tree], work: Callable[[range, "_Backward"], list[T]]) -> list[T]:
        plan = Plan(self.recipient, self.edits(len(trees)), [tree.prompt for tree in trees])
        with plan.networks() as (blended, unedited):
            budget = Budget(self.recipient)
            gated = {site: unit for site in self.sites if (unit := self._gated(site, blended, unedited))}
            network = blended.replacing(dict(gated))
            sizes = [tokens_computed(tree, network) for tree in trees]

            def limit() -> int:
                """Activations are kept if the largest tree's fit, since making them again costs a third more."""
                if network.short_context:  # Each tree goes alone, under the rotation for its own length.
                    return 1
                return budget.fit(budget.costs.gradient_token(recomputed=budget.recomputes(max(sizes))))

            def of_batch(batch: range) -> list[T]:
                some = trees[batch.start : batch.stop]
                return work(batch, _Backward(plan, network, gated, some, budget, self))

            return [one for found in budget.run(sizes, limit, of_batch) for one in found]

    def _gated(self, site: Site, edited: Network, unedited: Network) -> Gated | None:
        """None where the two checkpoints agree, or outputs are mixed."""
        if site in self.mixed:
            return None
        unit = unedited.units[site]
        blended = edited.units[site]
        donor = self.donor.network.units[site]
        if not (changed := updates(unit, donor)):
            return None
        if site.part == "attention":
            return GatedAttention(blended, changed, self.recipient.network.heads)
        is_chosen = site.part == "mlp" and site.block in self.neurons_of
        return Gated(blended, changed, neuron_count(unit) if is_chosen else 0)


def _mixes_outputs(network: Network, site: Site) -> bool:
    unit = network.units[site]
    if isinstance(unit, Modules) and not _is_dense_mlp(network, site):
        return bool(list(unit.parameters()))
    return has_experts(unit)


def _is_dense_mlp(network: Network, site: Site) -> bool:
    unit: Any = network.units[site]
    return site.part == "mlp" and hasattr(unit.module, unit.output) and not has_experts(unit)


def parts_without_slopes(network: Network) -> list[str]:
    """Of `heads` and `neurons`, those that some block does not show."""
    has_neurons = all(_is_dense_mlp(network, Site("mlp", block)) for block in range(network.blocks))
    has_heads = not isinstance(network.units[Site("attention", 0)], Modules)
    return [part for part, is_shown in (("heads", has_heads), ("neurons", has_neurons)) if not is_shown]


def _uncertain_steps(sample: Written) -> np.ndarray:
    return np.arange(len(sample.ids)) if sample.logprobs is None else np.flatnonzero(sample.logprobs < CERTAIN)


class _Backward:
    """One forward pass over some trees, from which to go back. No node is shared between trees."""

    def __init__(
        self,
        plan: Plan,
        network: Network,
        gated: dict[Site, Gated],
        trees: Sequence[Tree],
        budget: Budget,
        point: PointOnPath,
    ) -> None:
        self.network = network
        self.gated = gated
        self.neurons_of = point.neurons_of
        self.keeps_sites = point.keeps_sites
        self.rows_at_once = budget.fit(budget.costs.logit_row)
        are_long = network.is_long(max(tree.depth for tree in trees))
        self.forest, self.places = pack(trees, range(len(trees)), network.device, shared=0, are_long=are_long)
        nodes = len(self.forest)
        self.gates = {site: unit.open(nodes, network.device) for site, unit in gated.items() if site not in _READOUT}
        of_mixes = {site: torch.zeros(nodes, 1, device=network.device, requires_grad=True) for site in plan.swaps}
        self.gates |= of_mixes
        recompute = budget.recomputes(sum(tokens_computed(tree, network) for tree in trees))
        self.done = over_forest(plan, network, self.forest, recompute=recompute, token_gates=of_mixes)

    @torch.no_grad()
    def scores(self, edges: Edges, sampling: Sampling) -> Float[Tensor, "2 edge"]:
        plain = copy.copy(self.done)
        plain.network = self.network.replacing({site: self.gated[site].unit for site in _READOUT if site in self.gated})
        return Reader(sampling, self.rows_at_once).scores(plain, edges.nodes, edges.tokens)

    def slopes(
        self, nodes: np.ndarray, tokens: np.ndarray, weights: Tensor, sampling: Sampling, *, again: bool = False
    ) -> list[Slopes]:
        """For each tree, of the weighted sum of its tokens' log-probabilities after these nodes, which are sorted."""
        stream = self.done.stream
        of_stream = torch.zeros_like(stream)
        by_site = {site: torch.zeros(len(stream), 1, device=stream.device) for site in _READOUT if site in self.gated}
        for rows, row_of, edges in by_rows(nodes, self.rows_at_once):
            given = (rows, row_of, tokens[edges], weights[edges])
            at, *wanted = (torch.as_tensor(x, device=stream.device) for x in given)
            of_stream[at], *of_gates = self._through_readout(stream[at], *wanted, sampling=sampling)
            for of_site, gradient in zip(by_site.values(), of_gates, strict=True):
                of_site[at] = gradient
        if self.gates:
            gradients = torch.autograd.grad(stream, list(self.gates.values()), of_stream, retain_graph=again)
            by_site |= dict(zip(self.gates, gradients, strict=True))
        return self._by_tree({site: gradient.cpu().numpy() for site, gradient in by_site.items()})

    def _through_readout(
        self, stream: Tensor, row_of: Tensor, tokens: Tensor, weights: Tensor, *, sampling: Sampling
    ) -> tuple[Tensor, ...]:
        """The gradients for the stream and for the readout's gates. No logits outlast it."""
        stream = stream.detach().requires_grad_()
        gates = [self.gated[site].open(len(stream), stream.device) for site in _READOUT if site in self.gated]
        logits = self.network.units[UNEMBEDDING](self.network.units[FINAL_NORM](stream)).float()
        logprobs = next_token(logits, sampling).of(row_of, tokens)
        return torch.autograd.grad(logprobs.where(logprobs.isfinite(), 0) @ weights, [stream, *gates])

    def _by_tree(self, by_site: dict[Site, np.ndarray]) -> list[Slopes]:
        """From each site's [node, gate]."""
        sites = list(self.network.units)
        starts = [place[0] for place in self.places]
        whole = np.zeros((len(self.forest), len(sites)))
        by_head = np.zeros((len(starts), self.network.blocks, self.network.heads))
        widths = [neuron_count(self.done.plan.checkpoint.network.units[Site("mlp", b)]) for b in self.neurons_of]
        by_neuron = np.zeros((len(starts), len(widths), max(widths, default=0)))
        for site, gradients in by_site.items():
            whole[:, sites.index(site)] = gradients.sum(axis=1)
            parts = np.add.reduceat(gradients[:, 1:], starts)
            if parts.size and site.part == "attention":
                by_head[:, site.block] = parts
            elif parts.size:
                by_neuron[:, self.neurons_of.index(site.block), : parts.shape[1]] = parts
        by_role = np.zeros((len(starts), len(ROLES), len(sites)))
        np.add.at(by_role, (self.forest.prompts, self.forest.roles), whole)
        by_token = np.split(whole if self.keeps_sites else whole.sum(axis=1), starts[1:])
        return list(map(Slopes, by_role.transpose(0, 2, 1), by_token, by_head, by_neuron))
