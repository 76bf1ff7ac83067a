"""Teacher forcing at length: scoring one long trace, and the map's backward pass."""

import dataclasses

import numpy as np
import torch

from entrance_lens.engine.slopes import PointOnPath, Written
from entrance_lens.engine.tree import Passage
from entrance_lens.hooks import Role, Sampling, Tree, memory_budget, score
from races import subjects
from races.subjects import BASE, RL
from races.track import Result, agree, race

LOGIT_ROWS = 1024
BACKWARD_SAMPLES, BACKWARD_TOKENS = 4, 256


def random_tokens(count: int, seed: int = 0) -> tuple[int, ...]:
    return tuple(np.random.default_rng(seed).integers(len(subjects.ours(RL).codec.tokenizer), size=count).tolist())


@torch.no_grad()
def scoring() -> dict[str, Result]:
    """The peer makes its logits a few rows at a time too, or they alone would take gigabytes."""
    prompt, model, written = subjects.prompt(), subjects.plain(RL), random_tokens(subjects.CHOSEN["tokens"])
    ids = torch.tensor([prompt.ids + written], device=subjects.device())
    sampling = Sampling(max_new_tokens=len(written))

    def engine(_):
        return score(subjects.ours(RL), [Tree(prompt, [Passage(written, (Role.OTHER,) * len(written))])], sampling)

    def forward(_):
        streams = model.base_model(ids[:, :-1], use_cache=False)[0][0, len(prompt.ids) - 1 :]
        pieces = zip(streams.split(LOGIT_ROWS), ids[0, len(prompt.ids) :, None].split(LOGIT_ROWS), strict=True)
        return torch.cat([model.lm_head(rows).float().log_softmax(-1).gather(1, at)[:, 0] for rows, at in pieces])

    ours, peer = race("entrance-lens", engine, 1), race("transformers' forward pass", forward, 1)
    check = agree(ours.outputs[0][0].token_logprobs[0], peer.outputs[0])
    return {"long_scoring": Result(ours, [peer], f"{check}; {len(written):,} tokens")}


def backward() -> dict[str, Result]:
    """Every site's slope for every token. The peer gives only the weights' gradients, summed over all tokens."""
    prompt, model = subjects.prompt(), subjects.plain(RL)
    samples = [Written(prompt, random_tokens(BACKWARD_TOKENS, seed)) for seed in range(BACKWARD_SAMPLES)]
    point = PointOnPath(subjects.ours(RL), subjects.ours(BASE), 0.5)
    ids = torch.tensor([prompt.ids + one.ids for one in samples], device=subjects.device())

    def training_step(_):
        for row in ids.split(2):
            model.requires_grad_()(row, labels=row).loss.backward()
        model.requires_grad_(False).zero_grad()

    point.slopes_of_samples(samples[:1], Sampling())  # It looks once for an update of low rank.
    with memory_budget(3.5 if subjects.device() == "cpu" else None):  # Both keep two samples' activations.
        ours = race("entrance-lens", lambda _: point.slopes_of_samples(samples, Sampling()), 2, counts_products=False)
    peer = race("a training step's two passes", training_step, 2, counts_products=False)
    # The forward pass, the backward pass and the product with the update each multiply by every matrix once.
    matrices = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    of_readout = model.lm_head.weight.numel()
    flops = 6 * ((matrices - of_readout) * ids.numel() + of_readout * BACKWARD_SAMPLES * BACKWARD_TOKENS)
    ours, peer = (dataclasses.replace(run, flops=flops) for run in (ours, peer))
    return {"backward": Result(ours, [peer], f"{ids.numel() / ours.seconds:,.0f} tokens a second")}
