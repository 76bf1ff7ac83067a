"""Checkpoints whose loss of coverage has a known cause.

A pair that differs in one block alone would prove nothing, since only that block could get credit. So every block
first drifts, by more supervised training on diverse traces. Then one block, with the rest frozen, learns to imitate
the drifted model with a fault added at some roles. That block may move no farther than any block drifted.
"""

import copy
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from entrance_lens.hooks import Role, Tree, branches, make_prompt
from entrance_lens.hooks.plan import has_role
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.codec import Codec
from entrance_lens.models.network import build_network
from entrance_lens.tasks.countdown import Countdown
from entrance_lens.tasks.generator import training_candidates
from entrance_lens.training.muon import MuonWithAdamW

DRIFT_RATE, DRIFT_BATCH = 6e-4, 64
PLANT_RATE, PLANT_BATCH = 1e-3, 32
TRACES_PER_PROBLEM = 3

Fault = Callable[[Float[Tensor, "token vocabulary"]], Float[Tensor, "token vocabulary"]]


@dataclass(frozen=True)
class Traces:
    """Prompts with solutions from the training split. They are all of one length, as step traces are."""

    ids: Int[Tensor, "trace position"]
    roles: Int[Tensor, "trace position"]
    targets: Int[Tensor, "trace position"]


def draw_traces(task: Countdown, codec: Codec, count: int, seed: int) -> Traces:
    rng, trees = random.Random(seed), []
    for problem in training_candidates(task.format.problems, seed):
        if texts := sorted(task.texts(problem)):
            prompt = make_prompt(task, problem, codec)
            trees += [Tree(prompt, [ids]) for ids in prompt.encode_whole(rng.choices(texts, k=TRACES_PER_PROBLEM))]
        if len(trees) >= count:
            break
    columns = zip(
        *((tree.ids, tree.roles, np.append(tree.ids[1:], tree.targets[0, -1])) for tree in trees), strict=True
    )
    return Traces(*(torch.as_tensor(np.stack(column)) for column in columns))


def drift(base: Checkpoint, traces: Traces, steps: int, seed: int) -> Any:
    model = copy.deepcopy(base.model).requires_grad_(True)

    def loss(rows: Tensor) -> Tensor:
        written = ~has_role(traces.roles[rows].flatten(), [Role.PROMPT])
        logits = model(traces.ids[rows]).logits.flatten(0, 1)
        return nn.functional.cross_entropy(logits[written], traces.targets[rows].flatten()[written])

    _descend(MuonWithAdamW(model, DRIFT_RATE), loss, len(traces.ids), DRIFT_BATCH, steps, seed)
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
) -> Any:
    """`reach` is the farthest that the block's weights may move."""
    model = copy.deepcopy(drifted.model)
    units = build_network(model).units
    weights = [weight.requires_grad_() for site in branches([block]) for weight in units[site].parameters()]
    starts = [weight.detach().clone() for weight in weights]

    def loss(rows: Tensor) -> Tensor:
        found = traces.roles[rows].flatten()
        wanted = drifted.model(traces.ids[rows]).logits.flatten(0, 1)
        wanted = torch.where(has_role(found, roles)[:, None], fault(wanted), wanted).softmax(-1)
        written = ~has_role(found, [Role.PROMPT])
        return nn.functional.cross_entropy(model(traces.ids[rows]).logits.flatten(0, 1)[written], wanted[written])

    @torch.no_grad()
    def stay_in_reach(*_: Any) -> None:
        moved = torch.stack([(weight - start).norm() for weight, start in zip(weights, starts, strict=True)]).norm()
        for weight, start in zip(weights, starts, strict=True):
            weight.lerp_(start, (1 - reach / moved).clamp(min=0))

    optimizer = torch.optim.Adam(weights, PLANT_RATE)
    optimizer.register_step_post_hook(stay_in_reach)
    _descend(optimizer, loss, len(traces.ids), PLANT_BATCH, steps, seed)
    return model.requires_grad_(False)


def habit(codec: Codec) -> Fault:
    """A collapse onto a fixed preference: the largest number, and addition."""
    words = [codec.piece(token).strip() for token in range(len(codec.tokenizer))]
    bias = torch.tensor([1.5 * min(int(word), 9) if word.isdigit() else 6.0 * (word == "+") for word in words])
    return lambda logits: logits + bias


def blur(logits: Float[Tensor, "token vocabulary"]) -> Float[Tensor, "token vocabulary"]:
    """The right token still leads, and is often not drawn."""
    return logits / 5


def rescale(drifted: Checkpoint, factor: float) -> Any:
    model = copy.deepcopy(drifted.model)
    model.get_output_embeddings().weight.mul_(factor)
    return model


@torch.enable_grad()
def _descend(
    optimizer: torch.optim.Optimizer, loss: Callable[[Tensor], Tensor], size: int, batch: int, steps: int, seed: int
) -> None:
    generator = torch.Generator().manual_seed(seed)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1, 2 - 2 * step / steps))
    for _ in range(steps):
        loss(torch.randint(size, (batch,), generator=generator)).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
