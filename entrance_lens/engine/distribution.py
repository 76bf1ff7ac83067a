"""From logits to the distribution that a token is drawn from, in float32.

For slopes, top-p and top-k get a soft edge.

Most of a change under top-p comes from tokens that enter or leave the nucleus, and a hard mask has no derivative there.
As the edge's width goes to zero, these weights become the hard masks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from entrance_lens.tasks.format import Sampling

EDGE = 0.2
"""Its width, in nats."""
SOFTLY_RANKED = 48
"""So many of the likeliest tokens trade ranks smoothly. That takes a comparison of each pair."""
NEGLIGIBLE_TAIL = 0.125
"""As a share of the mass that top-p cuts. A token with less behind it has a weight of under 1 in 30,000."""
FIRST_CANDIDATES = 256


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


@dataclass(frozen=True)
class Distribution:
    """After top-p, only the likeliest tokens have a column. They are in the vocabulary's order.

    A row with fewer of them than the others is padded with the id that follows the vocabulary's last.
    """

    logprobs: Float[Tensor, "token outcome"]
    ids: Int[Tensor, "token outcome"] | None = None

    def of(self, rows: Int[Tensor, " row"], tokens: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        if self.ids is None:
            return self.logprobs[rows, tokens]
        keys = (torch.arange(len(self.ids), device=rows.device)[:, None] << 32 | self.ids).flatten()
        place = torch.searchsorted(keys, wanted := rows << 32 | tokens).clamp(max=len(keys) - 1)
        return self.logprobs.flatten()[place].where(keys[place] == wanted, -torch.inf)

    def probabilities(self, vocabulary: int) -> Float[Tensor, "token vocabulary"]:
        chances = self.logprobs.exp()
        if self.ids is None:
            return chances
        return chances.new_zeros(len(chances), vocabulary + 1).scatter(1, self.ids, chances)[:, :vocabulary]

    def draw(self, rows: Int[Tensor, " row"], uniforms: Float[Tensor, " row"]) -> Int[Tensor, " row"]:
        """Inverse-CDF sampling, so that a row's token depends on its own random number alone."""
        cumulative = self.logprobs.exp().cumsum_(-1).index_select(0, rows)
        total = cumulative[:, -1]
        point = torch.minimum(uniforms * total, total.nextafter(torch.zeros_like(total)))
        columns = torch.searchsorted(cumulative, point[:, None], right=True)[:, 0]
        return columns if self.ids is None else self.ids[rows, columns]


def next_token(
    logits: Float[Tensor, "token vocabulary"], sampling: Sampling, temperatures: Float[Tensor, " token"] | None = None
) -> Distribution:
    """Temperature, then top-k, then top-p: the fewest most likely tokens whose probability reaches p."""
    scaled = logits
    if temperatures is not None:
        scaled = logits / temperatures[:, None]
    elif sampling.temperature != 1:
        scaled = logits / logits.new_full((1,), sampling.temperature)
    is_soft = isinstance(sampling, SoftSampling)
    if sampling.top_k and sampling.top_k < scaled.shape[1]:
        scaled = (soft_top_k if is_soft else _top_k)(scaled, sampling.top_k)
    logprobs = scaled.log_softmax(-1)
    if sampling.top_p == 1:
        return Distribution(logprobs)
    return _among_likeliest(logprobs, soft_top_p if is_soft else _top_p, sampling.top_p, FIRST_CANDIDATES)


def _top_k(logits: Tensor, top_k: int) -> Tensor:
    return logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)


def _top_p(candidates: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """The candidates' log-probabilities under top-p, and whether none that is kept ties with one left out."""
    ranked, order = candidates.detach().exp().sort(dim=-1, descending=True, stable=True)
    cut = ranked.cumsum(-1) - ranked >= top_p
    kept = candidates.masked_fill(cut.scatter(-1, order, cut), -torch.inf).log_softmax(-1)
    return kept, (cut | (ranked > ranked[:, -1:])).all(-1)


def _among_likeliest(
    logprobs: Float[Tensor, "token vocabulary"],
    nucleus: Callable[[Tensor, float], tuple[Tensor, Tensor]],
    top_p: float,
    count: int,
) -> Distribution:
    """Sorting a whole vocabulary would cost as much as the model. So only the `count` likeliest tokens are sorted, and
    a row that keeps more is done again with more."""
    size = logprobs.shape[1]
    if 4 * count >= size:
        return Distribution(
            nucleus(logprobs, top_p)[0], torch.arange(size, device=logprobs.device).repeat(len(logprobs), 1)
        )
    ids = logprobs.topk(count, sorted=False).indices.sort().values
    candidates = logprobs.gather(1, ids)
    kept, is_settled = nucleus(candidates, top_p)
    if is_settled.all():
        return Distribution(kept, ids)
    # No other token is likelier than the least of these, so it takes at least so many more to reach top-p.
    chances = candidates.detach()[~is_settled].exp()
    lacking = ((top_p - chances.sum(-1)) / chances.amin(-1).clamp(min=1e-30)).clamp(min=0).median()
    wider = _among_likeliest(logprobs[~is_settled], nucleus, top_p, max(8 * count, int(2 * lacking)))
    assert wider.ids is not None
    extra = (0, wider.ids.shape[1] - count)
    kept = pad(kept, extra, value=-torch.inf)
    ids = pad(ids, extra, value=size)
    kept[~is_settled] = wider.logprobs
    ids[~is_settled] = wider.ids
    return Distribution(kept, ids)


def entropy(logprobs: Float[Tensor, "*batch outcome"]) -> Float[Tensor, "*batch"]:
    """In nats. An outcome of probability zero adds nothing."""
    return -torch.linalg.vecdot(logprobs.exp(), logprobs.clamp(min=-1e4))
