"""Top-p and top-k with a soft edge, so that a token which crosses the edge has a slope.

Most of a change under top-p comes from tokens that enter or leave the nucleus, and a hard mask has no derivative there.
As the edge's width goes to zero, these weights become the hard masks.
"""

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from entrance_lens.tasks.format import Sampling

EDGE = 0.2
"""Its width, in nats."""
SOFTLY_RANKED = 48
"""So many of the likeliest tokens trade ranks smoothly. That takes a comparison of each pair."""
NEGLIGIBLE_TAIL = 0.125
"""As a share of the mass that top-p cuts. A token with less behind it has a weight of under 1 in 30,000."""


class SoftSampling(Sampling):
    """The same settings, with a soft edge."""


def softened(sampling: Sampling) -> SoftSampling:
    return SoftSampling(**sampling.model_dump())


def soft_top_k(logits: Float[Tensor, "token vocabulary"], top_k: int) -> Float[Tensor, "token vocabulary"]:
    edge = logits.topk(top_k + 1).values[:, -2:].mean(-1, keepdim=True)
    return logits + logsigmoid((logits - edge) / EDGE)


def soft_top_p(
    candidates: Float[Tensor, "token candidate"], top_p: float
) -> tuple[Float[Tensor, "token candidate"], Bool[Tensor, " token"]]:
    """From the likeliest tokens' log-probabilities: those under the soft nucleus, and whether it needs no other token.

    Top-p keeps a token if its own mass and all the mass behind it exceed 1 - p. Here both "behind" and "exceed" are
    sigmoids of a difference in nats.
    """
    ranked, order = candidates.sort(dim=-1, descending=True, stable=True)
    chances = ranked.exp()
    with_those_behind = 1 - chances.cumsum(-1) + chances

    leaders = ranked[:, :SOFTLY_RANKED]
    softly_behind = torch.sigmoid((leaders[:, :, None] - leaders[:, None, :]) / EDGE)
    ranked_behind = torch.ones_like(softly_behind[0]).triu(1) + torch.eye(leaders.shape[1]).to(leaders) / 2
    correction = ((softly_behind - ranked_behind) * leaders.exp()[:, None, :]).sum(-1)
    mass = with_those_behind + pad(correction, (0, ranked.shape[1] - leaders.shape[1]))

    log_weights = logsigmoid((mass.clamp(min=1e-12).log() - math.log(1 - top_p)) / EDGE)
    kept = torch.zeros_like(ranked).scatter(-1, order, ranked + log_weights).log_softmax(-1)
    return kept, 1 - chances.sum(-1) < NEGLIGIBLE_TAIL * (1 - top_p)
