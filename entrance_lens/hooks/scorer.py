"""Teacher forcing: the probability that sampling under the same edits would give each continuation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from entrance_lens.hooks.budget import Budget, check_length
from entrance_lens.hooks.edges import Edges, Reader
from entrance_lens.hooks.edits import Edit, Gates, Record
from entrance_lens.hooks.fan import Fan, Unedited
from entrance_lens.hooks.forest import Forest, common_start, pack
from entrance_lens.hooks.forward import Pass, donor_passes
from entrance_lens.hooks.mixture import mixed
from entrance_lens.hooks.plan import Plan, check_use, role_indices
from entrance_lens.hooks.tree import Tree
from entrance_lens.models.checkpoint import Checkpoint, Model, Thicket, as_checkpoint
from entrance_lens.models.sites import Site
from entrance_lens.tasks.format import Sampling


@dataclass(frozen=True)
class Scored:
    """One tree's scores, on the CPU. Values past a continuation's end are 0."""

    tree: Tree
    token_logprobs: Float[Tensor, "continuation step"]
    entropies: Float[Tensor, "continuation step"]
    unreached: Bool[np.ndarray, " continuation"]
    """Whether the continuation has no position at which one of the edits acts."""
    recorded: dict[Site, Float[Tensor, "node width"]]
    recorded_nodes: Int[np.ndarray, " node"]
    """The tree's nodes that were recorded."""

    @property
    def logprobs(self) -> Float[Tensor, " continuation"]:
        return self.token_logprobs.sum(-1)


def score(
    checkpoint: Model,
    trees: Sequence[Tree],
    sampling: Sampling,
    *,
    edits: Sequence[Edit] = (),
    record: Record | None = None,
) -> list[Scored]:
    """Score every continuation of every tree. A token past `max_new_tokens` has probability 0."""
    return [
        scored for _, _, scored in score_variants(as_checkpoint(checkpoint), trees, sampling, [edits], record=record)
    ]


def score_variants(
    checkpoint: Checkpoint,
    trees: Sequence[Tree],
    sampling: Sampling,
    variants: Sequence[Sequence[Edit]],
    *,
    record: Record | None = None,
) -> Iterator[tuple[int, int, Scored]]:
    """Score under each set of edits, yielding (variant, tree, scores). What the variants share is computed once."""
    record, budget = record or Record(), Budget(checkpoint)
    check_use(checkpoint, [edit for edits in variants for edit in edits], record)
    if isinstance(checkpoint, Thicket):
        each = [list(score_variants(member, trees, sampling, variants)) for member in checkpoint.members()]
        by_key = [{(variant, index): scored for variant, index, scored in own} for own in each]
        for variant, index, first in each[0]:
            scores = [own[variant, index] for own in by_key]
            logprobs, entropies = mixed([s.token_logprobs for s in scores], [s.entropies for s in scores])
            yield (
                variant,
                index,
                replace(
                    first, token_logprobs=logprobs.where(torch.as_tensor(first.tree.written), 0), entropies=entropies
                ),
            )
        return
    check_length(checkpoint, max((int(tree.positions.max()) + 1 for tree in trees), default=0))
    plans = [Plan(checkpoint, edits, [tree.prompt for tree in trees]) for edits in variants]
    reached = [[plan.reached(tree.step_roles) for tree in trees] for plan in plans]
    for plan, rows in zip(plans, reached, strict=True):
        plan.require_fired([tree_rows for tree_rows in rows if len(tree_rows)])
    gates = [edit.values for edits in variants for edit in edits if isinstance(edit, Gates)]
    gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (*gates, *checkpoint.model.parameters()))
    shared = 0 if gates else common_start(trees)  # Gates differ from prompt to prompt.
    roles = role_indices(record.roles) if record.sites else []
    recorded = [np.flatnonzero(np.isin(tree.roles, roles)) for tree in trees]
    network = plans[0].network() if len(plans) == 1 else None

    def work(batch: range) -> tuple[range, Edges, list[tuple[Tensor, dict[Site, Sequence[Tensor]]]]]:
        forest, places = pack(own := [trees[i] for i in batch], batch, checkpoint.network.device, shared)
        edges, recompute = Edges(own, places), gradients and budget.recomputes(sum(map(len, trees)))
        reader = Reader(sampling, budget.fit(budget.costs.logit_row), recompute)
        if not (network or record.sites or gradients):
            return batch, edges, [(scores, {}) for scores in _sweep(plans, forest, edges, reader, limit())]
        donors = donor_passes(plans, forest)
        nodes = [place[recorded[i]] for i, place in zip(batch, places, strict=True)]

        def whole(plan: Plan) -> tuple[Tensor, dict[Site, Sequence[Tensor]]]:
            run = (plan, network or plan.network(), forest.tokens, forest.attend, record.sites)
            done = Pass(*run, donors=donors, recompute=recompute)
            found = reader.activations(done, np.concatenate(nodes), record.sites)
            by_tree = {site: values.split(list(map(len, nodes))) for site, values in found.items()}
            return reader.scores(done, edges.nodes, edges.tokens), dict(by_tree)

        return batch, edges, list(map(whole, plans))

    def limit() -> int:
        return max(1, budget.fit(budget.costs.scored_token) - shared)

    for batch, edges, results in budget.run([len(tree) - shared for tree in trees], limit, work):
        for variant, ((logprobs, entropies), activations) in enumerate(results):
            for place, (index, own) in enumerate(zip(batch, edges.of_tree, strict=True)):
                tree, written = trees[index], torch.as_tensor(trees[index].written)
                scored = Scored(
                    tree,
                    _constrain(logprobs[own], tree, plans[variant].forced[index], sampling).where(written, 0),
                    entropies.detach()[own].where(written, 0),
                    np.logical_not(reached[variant][index].all(axis=1)),
                    {site: values[place] for site, values in activations.items()},
                    recorded[index],
                )
                yield variant, index, scored


def _sweep(plans: Sequence[Plan], forest: Forest, edges: Edges, reader: Reader, tokens: int) -> list[Tensor]:
    """Each plan's scores: the unedited ones, with those of the nodes that it changes made again."""
    donors, unedited = donor_passes(plans, forest), Unedited(plans, forest)
    plain = reader.scores(unedited, edges.nodes, edges.tokens)
    changed, results = np.stack([plan.changes(forest) for plan in plans]), [plain] * len(plans)
    for group in _groups(plans, changed.sum(axis=1).tolist(), tokens):
        own, first = changed[group], plans[group[0]]
        variants, wanted = own[:, edges.nodes].nonzero()
        copies = (own.cumsum().reshape(own.shape) - 1)[variants, edges.nodes[wanted]]
        if first.last_unedited < -1:
            done = Pass(first, first.network(), forest.tokens, forest.attend, donors=donors)
            copies = edges.nodes[wanted]
        else:
            done = Fan([plans[index] for index in group], own, unedited, donors)
        scores = reader.scores(done, copies, edges.tokens[wanted])
        del done  # With its blended weights, before the next ones are made.
        for place, index in enumerate(group):
            results[index] = plain.clone()
            results[index][:, wanted[variants == place]] = scores[:, variants == place]
    return results


def _groups(plans: Sequence[Plan], sizes: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Plans that only patch run together, as far as the budget goes."""
    group, total = list[int](), 0
    for index in sorted(np.flatnonzero(sizes).tolist(), key=lambda index: plans[index].last_unedited):
        if not plans[index].only_patches:
            yield [index]
            continue
        if group and total + sizes[index] > tokens:
            yield group
            group, total = [], 0
        group.append(index)
        total += sizes[index]
    if group:
        yield group


def _constrain(logprobs: Tensor, tree: Tree, forced: tuple[int, ...], sampling: Sampling) -> Tensor:
    """Forced tokens are certain, and nothing is written past the length limit."""
    steps = logprobs.shape[1]
    if forced := forced[:steps]:
        obeys = torch.as_tensor(tree.targets[:, : len(forced)] == np.array(forced))
        logprobs = torch.cat([obeys.float().log(), logprobs[:, len(forced) :]], dim=1)
    if steps > sampling.max_new_tokens:
        logprobs = logprobs.masked_fill(torch.arange(steps) >= sampling.max_new_tokens, -torch.inf)
    return logprobs
