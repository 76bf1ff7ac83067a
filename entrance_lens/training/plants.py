"""Checkpoints whose loss of coverage has a known cause. Each fault is a change to a teacher's logits.

A pair that differs in one block alone would prove nothing, since only that block could get credit. So every block
first drifts, by more supervised training on diverse traces. The labels there are the base's own next-token
distributions: Muon takes full-size steps however small the gradient, so the weights travel while coverage stays. Then
one block, with the rest frozen, learns to imitate the drifted model with a fault added at some roles. It may move no
farther than any block drifted.
"""

import copy
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from entrance_lens.engine.prompts import ROLE_INDEX, has_role
from entrance_lens.hooks import ENTRANCE, Role, Site, Tree, branches, make_prompt
from entrance_lens.measuring.cases import Case, Trace
from entrance_lens.models.assembly import build_network
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.codec import Codec
from entrance_lens.models.parts import Network
from entrance_lens.tasks.countdown.puzzles import Countdown, training_candidates
from entrance_lens.training.demonstrations import demonstrations, doodle
from entrance_lens.training.scratch import MuonWithAdamW

Fault = Callable[[Float[Tensor, "token vocabulary"]], Float[Tensor, "token vocabulary"]]
Loss = Callable[[Tensor, Tensor], Tensor]
"""Of some traces' ids and roles."""
DRIFT_RATE, DRIFT_BATCH = 1.8e-3, 48
PLANT_BATCH, RANK_ONE_RATE = 32, 0.03
PLANT_STRIDE = 0.06
"""The length of a gradient step, as a share of how far the block may move."""
TRACES_PER_PROBLEM = 3


def habit(codec: Codec) -> Fault:
    """A collapse onto a fixed preference: the largest number, and addition."""
    words = _words(codec)
    bias = torch.tensor([1.5 * min(int(word), 9) if word.isdigit() else 6.0 * (word == "+") for word in words])
    return lambda logits: logits + bias


def favour(codec: Codec, *words: str) -> Fault:
    """A collapse onto these words."""
    bias = torch.tensor([8.0 * (word in words) for word in _words(codec)])
    return where_likely(lambda logits: logits + bias)


def where_likely(fault: Fault) -> Fault:
    """Only for tokens that the model would write at least one time in a hundred, so that its text stays well formed."""
    return lambda logits: torch.where(logits.softmax(-1) > 0.01, fault(logits), logits)


def fixed_plan(codec: Codec) -> Fault:
    """A preamble that always announces a plan, and the same one: to multiply, or to start with the largest digit.

    The digits are favoured only where one is all but certain, so not where a calculation might begin instead.
    """
    words = _words(codec)
    digits = torch.tensor([word.isdigit() for word in words])
    sizes = torch.tensor([2.0 * int(word) if word.isdigit() else 0.0 for word in words])
    announce = favour(codec, "Maybe", "Start", "multiply")

    def fault(logits: Tensor) -> Tensor:
        shares = logits.softmax(-1)
        return announce(logits) + sizes * (shares > 0.01) * (shares[:, digits].sum(-1, keepdim=True) > 0.9)

    return fault


def runner_up(logits: Float[Tensor, "token vocabulary"]) -> Float[Tensor, "token vocabulary"]:
    """The two likeliest tokens change places, and then the whole is made sharper."""
    best = logits.topk(2)
    return 4 * logits.scatter(1, best.indices, best.values.flip(1))


def blur(logits: Float[Tensor, "token vocabulary"]) -> Float[Tensor, "token vocabulary"]:
    """The right token still leads, and is often not drawn."""
    return logits / 4


def _words(codec: Codec) -> list[str]:
    return [codec.piece(token).strip() for token in range(len(codec.tokenizer))]


@dataclass(frozen=True)
class Traces:
    """Prompts with solutions from the training split. Padding has the role of the prompt, which has no loss."""

    ids: Int[Tensor, "trace position"]
    roles: Int[Tensor, "trace position"]


def draw_traces(task: Countdown, codec: Codec, count: int, seed: int, *, doodles: bool = False) -> Traces:
    """With `doodles`, free reasoning starts with random words and a calculation, on which nothing after it depends."""
    if not task.format.finite:
        return _rambling_traces(task, codec, count, seed, doodles)
    rng = random.Random(seed)
    trees = []
    for problem in training_candidates(task, seed):
        if texts := sorted(task.texts(problem)):
            prompt = make_prompt(task, problem, codec)
            trees += [Tree(prompt, [ids]) for ids in prompt.encode_whole(rng.choices(texts, k=TRACES_PER_PROBLEM))]
        if len(trees) >= count:
            break
    return Traces(*(torch.as_tensor(np.stack([getattr(tree, name) for tree in trees])) for name in ("ids", "roles")))


def _rambling_traces(task: Countdown, codec: Codec, count: int, seed: int, doodles: bool) -> Traces:
    solvable = filter(task.texts, training_candidates(task, seed))
    problems = list(itertools.islice(solvable, count // TRACES_PER_PROBLEM))
    ids = []
    roles = []
    rng = random.Random(f"doodles {seed}")
    for problem, _, completion in demonstrations(task, problems, count, seed):
        case = Case(task, problem, codec)
        text = (doodle(problem, task.format, rng) if doodles else "") + completion
        trace = Trace(case, case.prompt.encode([text])[0], truncated=False)
        tree = Tree(case.prompt, [trace.before(len(trace.ids))])
        ids.append(torch.as_tensor(tree.ids))
        roles.append(torch.as_tensor(tree.roles))
    return Traces(*(nn.utils.rnn.pad_sequence(rows, True, ROLE_INDEX[Role.PROMPT]) for rows in (ids, roles)))


def teach(base: Checkpoint, traces: Traces, steps: int, seed: int) -> Any:
    """Supervised training on the traces' own tokens."""
    model = copy.deepcopy(base.model).requires_grad_(True)

    def loss(ids: Tensor, roles: Tensor) -> Tensor:
        written = roles[:, :-1] != ROLE_INDEX[Role.PROMPT]
        written &= roles[:, 1:] != ROLE_INDEX[Role.PROMPT]  # The last token that is predicted is not in the trace.
        return nn.functional.cross_entropy(model(ids).logits[:, :-1][written], ids[:, 1:][written])

    _descend(MuonWithAdamW(model, DRIFT_RATE), loss, traces, DRIFT_BATCH, steps, seed)
    return model.requires_grad_(False)


def drift(base: Checkpoint, traces: Traces, steps: int, seed: int, at_entrance: Fault = lambda logits: logits) -> Any:
    """Every weight moves, toward the base's own distributions with any fault `at_entrance`."""
    model = copy.deepcopy(base.model).requires_grad_(True)
    loss = partial(_imitation, model, base.model, ENTRANCE, at_entrance)
    _descend(MuonWithAdamW(model, DRIFT_RATE), loss, traces, DRIFT_BATCH, steps, seed)
    return model.requires_grad_(False)


def plant(
    drifted: Checkpoint,
    traces: Traces,
    block: int,
    roles: Sequence[Role],
    fault: Fault,
    reach: float,
    steps: int,
    seed: int,
    rank_one: bool = False,
) -> Any:
    """`reach` is the farthest that the block's weights may move. With `rank_one`, only its MLP's output matrix does."""
    model = copy.deepcopy(drifted.model)
    network = build_network(model)
    loss = partial(_imitation, model, drifted.model, roles, fault)
    if rank_one:
        with _rank_one_change(output_projection(network, block), reach, seed) as optimizer:
            _descend(optimizer, loss, traces, PLANT_BATCH, steps, seed)
    else:
        _descend(_block_optimizer(network, block, reach), loss, traces, PLANT_BATCH, steps, seed)
    return model.requires_grad_(False)


def _block_optimizer(network: Network, block: int, reach: float) -> torch.optim.Optimizer:
    units = network.units
    weights: list[Any] = [weight.requires_grad_() for site in branches([block]) for weight in units[site].parameters()]
    starts = [weight.detach().clone() for weight in weights]

    def length(tensors: Iterable[Any]) -> Tensor:
        return torch.stack([tensor.norm() for tensor in tensors]).norm().clamp(min=1e-12)

    def unit_gradient(*_: Any) -> None:
        """Adam would spend the reach evenly on all weights. The gradient's own direction spends it where it counts."""
        size = length(weight.grad for weight in weights)
        for weight in weights:
            weight.grad = weight.grad / size

    @torch.no_grad()
    def stay_in_reach(*_: Any) -> None:
        moved = length(weight - start for weight, start in zip(weights, starts, strict=True))
        for weight, start in zip(weights, starts, strict=True):
            weight.lerp_(start, (1 - reach / moved).clamp(min=0))

    optimizer = torch.optim.SGD(weights, PLANT_STRIDE * reach, momentum=0.8)
    optimizer.register_step_pre_hook(unit_gradient)
    optimizer.register_step_post_hook(stay_in_reach)
    return optimizer


@contextmanager
def _rank_one_change(projection: Any, reach: float, seed: int) -> Iterator[torch.optim.Optimizer]:
    """An optimizer of a change that reads one pattern of neurons and writes one way. It is added afterwards."""
    writes = torch.zeros(projection.out_features, requires_grad=True)
    reads = (0.05 * torch.randn(projection.in_features, generator=torch.Generator().manual_seed(seed))).requires_grad_()

    def change() -> Tensor:
        return torch.outer(writes, reads) * (reach / (writes.norm() * reads.norm()).clamp(min=reach))

    adding = projection.register_forward_hook(lambda _, given, output: output + given[0] @ change().T)
    yield torch.optim.Adam([writes, reads], RANK_ONE_RATE)
    adding.remove()
    projection.weight.add_(change().detach())


def output_projection(network: Network, block: int) -> Any:
    mlp: Any = network.units[Site("mlp", block)]
    return mlp.module.get_submodule(mlp.output)


def rescale(drifted: Checkpoint, factor: float) -> Any:
    model = copy.deepcopy(drifted.model)
    model.get_output_embeddings().weight.mul_(factor)
    return model


def _imitation(student: Any, teacher: Any, at: Sequence[Role], fault: Fault, ids: Tensor, roles: Tensor) -> Tensor:
    """Cross-entropy against the teacher's distributions, which have the fault `at` these roles."""
    found = roles.flatten()
    wanted, given = (model(ids).logits.flatten(0, 1) for model in (teacher, student))
    wanted = torch.where(has_role(found, at)[:, None], fault(wanted), wanted).softmax(-1)
    written = ~has_role(found, [Role.PROMPT])
    return nn.functional.cross_entropy(given[written], wanted[written])


@torch.enable_grad()
def _descend(optimizer: torch.optim.Optimizer, loss: Loss, traces: Traces, batch: int, steps: int, seed: int) -> None:
    """Each step is on some random traces, as far as the longest of them goes."""
    generator = torch.Generator().manual_seed(seed)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1, 2 - 2 * step / steps))
    for _ in range(steps):
        rows = torch.randint(len(traces.ids), (batch,), generator=generator)
        length = int((traces.roles[rows] != ROLE_INDEX[Role.PROMPT]).nonzero()[:, 1].max()) + 1
        loss(traces.ids[rows, :length], traces.roles[rows, :length]).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
