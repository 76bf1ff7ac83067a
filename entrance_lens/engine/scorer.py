"""Teacher forcing: the probability that sampling under the same edits would give each continuation."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from entrance_lens.engine.budget import Budget
from entrance_lens.engine.edits import Edit, Record, at_positions, differs_by_prompt
from entrance_lens.engine.forest import VERY_DEEP, common_start, pack
from entrance_lens.engine.forward import donor_passes
from entrance_lens.engine.own_pass import over_forest, tokens_computed
from entrance_lens.engine.plan import Plan, check_length, check_use
from entrance_lens.engine.prompts import Question, as_prompt, role_indices
from entrance_lens.engine.tree import Scored, Tree
from entrance_lens.engine.variants import Edges, Reader, swept_scores
from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint, Model, Thicket, as_checkpoint
from entrance_lens.models.own_forward import OwnNetwork
from entrance_lens.models.sites import Site
from entrance_lens.tasks.format import Sampling

Continued = tuple[Question, Sequence[str | Sequence[int]]]
"""A prompt and its continuations."""


def score(
    checkpoint: Model,
    trees: Sequence[Tree | Continued],
    sampling: Sampling,
    *,
    edits: Sequence[Edit] = (),
    record: Record | None = None,
) -> list[Scored]:
    """Score every continuation of every tree. A token past `max_new_tokens` has probability 0.

    Args:
        checkpoint: A loaded checkpoint, or anything that `load_checkpoint` takes.
        trees: Each a `Tree`, or a pair of a prompt and its continuations as texts.
        sampling: The temperature, top-p and length limit.
        edits: What to change, in any number and combination.
        record: The activations to keep.

    Returns:
        For each tree, a result with `logprobs` for its continuations, `token_logprobs`, `entropies` and `recorded`.

    Example:
        (scored,) = score(model, [("2 + 2 =", [" 4", " 5"])], Sampling())
        scored.logprobs  # one for each continuation
    """
    checkpoint = as_checkpoint(checkpoint)
    results = score_variants(checkpoint, _as_trees(trees, checkpoint), sampling, [edits], record=record)
    return [scored for _, _, scored in results]


def sweep(
    checkpoint: Model, trees: Sequence[Tree | Continued], sampling: Sampling, variants: Sequence[Sequence[Edit]]
) -> list[list[Scored]]:
    """As `score` under each list of edits, by variant and then tree. What the variants share is computed once.

    Args:
        checkpoint: A loaded checkpoint, or anything that `load_checkpoint` takes.
        trees: Each a `Tree`, or a pair of a prompt and its continuations as texts.
        sampling: The temperature, top-p and length limit.
        variants: A list of edits for each.
    """
    results: list[list[Scored]] = [[] for _ in variants]
    checkpoint = as_checkpoint(checkpoint)
    for variant, _, scored in score_variants(checkpoint, _as_trees(trees, checkpoint), sampling, variants):
        results[variant].append(scored)
    return results


def _as_trees(given: Sequence[Tree | Continued], checkpoint: Checkpoint) -> list[Tree]:
    if isinstance(given, Tree | str) or not all(isinstance(one, Tree | tuple) for one in given):
        raise InputError("Give a list whose items are each a Tree, or a pair of a prompt and its continuations.")
    return [one if isinstance(one, Tree) else Tree(as_prompt(one[0], checkpoint), one[1]) for one in given]


def score_variants(
    checkpoint: Checkpoint,
    trees: Sequence[Tree],
    sampling: Sampling,
    variants: Sequence[Sequence[Edit]],
    *,
    record: Record | None = None,
) -> Iterator[tuple[int, int, Scored]]:
    """Yields (variant, tree, scores) a batch of trees at a time, so that a caller need not hold them all."""
    record = record or Record()
    check_use(checkpoint, [edit for edits in variants for edit in edits], record)
    if isinstance(checkpoint, Thicket):
        members = [sweep(member, trees, sampling, variants) for member in checkpoint.members()]
        for variant, index in itertools.product(range(len(variants)), range(len(trees))):
            yield variant, index, mixed([of_member[variant][index] for of_member in members])
    elif variants:
        check_length(checkpoint, max((tree.depth for tree in trees), default=0))
        scoring = _Scoring(checkpoint, trees, sampling, variants, record)
        are_long = [checkpoint.network.is_long(_lengths(tree)) for tree in trees]
        rotations = {bool(is_long) for of_tree in are_long for is_long in of_tree}
        if len(rotations) < 2:
            yield from scoring.results(are_long=True in rotations)
            return
        short = {(variant, index): scored for variant, index, scored in scoring.results(are_long=False)}
        for variant, index, long in scoring.results(are_long=True):
            yield variant, index, _by_length(short[variant, index], long, are_long[index])


def _lengths(tree: Tree) -> np.ndarray:
    """The tokens that the model reads for each continuation, or for the prompt if there is none."""
    return _firsts(tree) + tree.lengths if tree.continuations else np.array([len(tree)])


def _by_length(short: Scored, long: Scored, are_long: np.ndarray) -> Scored:
    """Under LongRoPE, each continuation is scored by the rotation that it gets alone. Records follow the longest."""
    rows = torch.as_tensor(are_long)[: len(long.token_logprobs), None]
    return replace(
        long if are_long.any() else short,
        token_logprobs=long.token_logprobs.where(rows, short.token_logprobs),
        entropies=long.entropies.where(rows, short.entropies),
    )


class _Read(NamedTuple):
    """One variant on one batch."""

    scores: Float[Tensor, "2 edge"]
    activations: Mapping[Site, Sequence[Tensor]] = {}
    """For each tree of the batch."""


class _Scoring:
    def __init__(
        self,
        checkpoint: Checkpoint,
        trees: Sequence[Tree],
        sampling: Sampling,
        variants: Sequence[Sequence[Edit]],
        record: Record,
    ) -> None:
        self.trees = trees
        self.sampling = sampling
        self.sites = record.sites
        self.plans = [Plan(checkpoint, edits, [tree.prompt for tree in trees]) for edits in variants]
        self.unreached = [_unreached(plan, trees) for plan in self.plans]
        given = [
            value for edits in variants for edit in edits for value in vars(edit).values() if isinstance(value, Tensor)
        ]
        inputs = (*given, *checkpoint.model.parameters())
        self.gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        self.shared = 0 if any(differs_by_prompt(edit) for edits in variants for edit in edits) else common_start(trees)
        self.recorded = [_recorded_nodes(tree, record) for tree in trees]
        self.network = self.plans[0].network() if len(self.plans) == 1 else None
        """A lone plan's blended weights serve all batches."""
        self.budget = Budget(checkpoint)

    def results(self, *, are_long: bool) -> Iterator[tuple[int, int, Scored]]:
        sizes = [tokens_computed(tree, self.budget.network) - self.shared for tree in self.trees]
        for batch, edges, reads in self.budget.run(sizes, self._limit, partial(self._read, are_long=are_long)):
            for (variant, read), (place, index) in itertools.product(enumerate(reads), enumerate(batch)):
                tree = self.trees[index]
                scored = replace(
                    as_scored(
                        tree, read.scores[:, edges.of_tree[place]], self.sampling, self.plans[variant].forced[index]
                    ),
                    unreached=self.unreached[variant][index],
                    recorded={
                        site: _as_recorded(site, values[place], tree) for site, values in read.activations.items()
                    },
                    recorded_nodes=self.recorded[index],
                )
                yield variant, index, scored

    def _limit(self) -> int:
        return max(1, self.budget.fit(self.budget.costs.scored_token) - self.shared)

    def _read(self, batch: range, *, are_long: bool) -> tuple[range, Edges, list[_Read]]:
        budget = self.budget
        trees = [self.trees[index] for index in batch]
        forest, places = pack(trees, batch, budget.network.device, self.shared, are_long=are_long)
        edges = Edges(trees, places)
        recompute = self.gradients and budget.recomputes(sum(map(len, self.trees)))
        reader = Reader(self.sampling, budget.fit(budget.costs.logit_row), recompute)
        is_own = isinstance(budget.network, OwnNetwork)
        if not (self.network or self.sites or self.gradients or is_own or forest.depth >= VERY_DEEP):
            return batch, edges, list(map(_Read, swept_scores(self.plans, forest, edges, reader, self._limit())))
        options = {} if is_own else {"donors": donor_passes(self.plans, forest)}
        nodes = [place[self.recorded[index]] for index, place in zip(batch, places, strict=True)]

        def whole(plan: Plan) -> _Read:
            network = self.network or plan.network()
            done = over_forest(plan, network, forest, self.sites, recompute=recompute, **options)
            found = reader.activations(done, np.concatenate(nodes), self.sites)
            by_tree = {site: values.split(list(map(len, nodes))) for site, values in found.items()}
            return _Read(reader.scores(done, edges.nodes, edges.tokens), by_tree)

        return batch, edges, list(map(whole, self.plans))


def as_scored(
    tree: Tree, scores: Float[Tensor, "2 continuation step"], sampling: Sampling, forced: tuple[int, ...] = ()
) -> Scored:
    """From each token's log-probability and entropy, with nothing recorded."""
    logprobs = _constrain(scores[0], tree, forced, sampling)
    written = torch.as_tensor(tree.written)
    unreached = np.zeros(len(written), dtype=bool)
    return Scored(tree, logprobs.where(written, 0), scores[1].detach().where(written, 0), unreached, {}, np.arange(0))


def _as_recorded(site: Site, values: Tensor, tree: Tree) -> Tensor:
    """A pattern is as wide as its own tree is deep, whatever else was in the batch."""
    return values[..., : tree.depth] if site.part == "pattern" else values


def _firsts(tree: Tree) -> np.ndarray:
    """For each continuation, the position that predicts its first token."""
    return np.array([tree.root + len(stem.ids) for stem in tree.stems], dtype=np.int64)


def _unreached(plan: Plan, trees: Sequence[Tree]) -> list[np.ndarray]:
    """By tree, the continuations that one of the edits misses. An edit that misses all is refused."""
    places = [np.full(len(tree.stems), place) for place, tree in enumerate(trees)]
    reached = [plan.reached(tree.step_roles, _firsts(tree), at) for tree, at in zip(trees, places, strict=True)]
    plan.require_fired([of_tree for of_tree in reached if len(of_tree)])
    return list(map(plan.missed, reached, places))


def _recorded_nodes(tree: Tree, record: Record) -> np.ndarray:
    has_role = np.isin(tree.roles, role_indices(record.roles) if record.sites else [])
    nodes = np.flatnonzero(has_role & at_positions(record.positions, tree.positions, len(tree.prompt.ids)))
    if record.positions is not None and not len(nodes):
        raise InputError(
            f"Nothing would be recorded for '{tree.prompt.key}': no token at {record.positions} is read with one of "
            f"the roles. Its positions run from 0 to {tree.positions.max()}."
        )
    return nodes


def _constrain(logprobs: Tensor, tree: Tree, forced: tuple[int, ...], sampling: Sampling) -> Tensor:
    """Forced tokens are certain, and nothing is written past the length limit."""
    steps = logprobs.shape[1]
    if forced := forced[:steps]:
        obeys = torch.as_tensor(tree.targets[:, : len(forced)] == np.array(forced))
        logprobs = torch.cat([obeys.float().log(), logprobs[:, len(forced) :]], dim=1)
    if steps > sampling.max_new_tokens:
        logprobs = logprobs.masked_fill(torch.arange(steps) >= sampling.max_new_tokens, -torch.inf)
    return logprobs


def mixed(members: Sequence[Scored]) -> Scored:
    """At each step a member counts by how likely it was to write the tokens before. An entropy is given the member."""
    each = torch.stack([scored.token_logprobs for scored in members]).double()
    before = torch.nn.functional.pad(each.cumsum(-1), (1, 0))[..., :-1]
    weights = before.log_softmax(0).nan_to_num(-math.log(len(each)), neginf=-math.inf)
    return replace(
        members[0],
        token_logprobs=(weights + each).logsumexp(0).float().where(torch.as_tensor(members[0].tree.written), 0),
        entropies=(weights.exp() * torch.stack([scored.entropies for scored in members])).sum(0).float(),
    )
