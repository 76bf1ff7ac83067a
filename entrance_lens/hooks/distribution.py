"""From logits to the distribution that a token is drawn from, in float32."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from entrance_lens.hooks.edits import Temperature
from entrance_lens.hooks.plan import has_role
from entrance_lens.tasks.format import Sampling


def next_token_logprobs(
    logits: Float[Tensor, "token vocabulary"],
    roles: Int[Tensor, " token"],
    sampling: Sampling,
    temperatures: Sequence[Temperature] = (),
) -> Float[Tensor, "token vocabulary"]:
    """Temperature, then top-p: the fewest most likely tokens whose probability reaches p."""
    temperature = torch.full(roles.shape, sampling.temperature, device=logits.device)
    for edit in temperatures:
        temperature = torch.where(has_role(roles, edit.roles), edit.value, temperature)
    logprobs = (logits / temperature[:, None]).log_softmax(-1)
    if sampling.top_p == 1:
        return logprobs
    ranked, order = logprobs.exp().sort(dim=-1, descending=True, stable=True)
    cut = ranked.cumsum(-1) - ranked >= sampling.top_p
    return logprobs.masked_fill(cut.scatter(-1, order, cut), -torch.inf).log_softmax(-1)


def entropy(logprobs: Float[Tensor, "*batch outcome"]) -> Float[Tensor, "*batch"]:
    """In nats. An outcome of probability zero adds nothing."""
    return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)


def draw(logprobs: Float[Tensor, "row vocabulary"], uniforms: Float[Tensor, " row"]) -> Int[Tensor, " row"]:
    """Inverse-CDF sampling, so that a row's token depends on its own random number alone."""
    cumulative = logprobs.exp().cumsum(-1)
    total = cumulative[:, -1]
    point = torch.minimum(uniforms * total, total.nextafter(torch.zeros_like(total)))
    return torch.searchsorted(cumulative, point[:, None], right=True)[:, 0]
