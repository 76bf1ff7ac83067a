"""The policy losses, token by token. r is the ratio of the policy to the one that sampled, and A the advantage."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

PerToken = Float[Tensor, " token"]

CLIP_COV_SHARE, CLIP_COV_RANGE = 0.0002, (1.0, 5.0)
KL_COV_SHARE, KL_COV_WEIGHT = 0.002, 1.0
SHAPING = 0.1
GAE_LAMBDA, VALUE_WEIGHT = 0.95, 0.1


@dataclass(frozen=True)
class Update:
    """The tokens of one update."""

    logprobs: PerToken
    old: PerToken
    advantages: PerToken
    clip: tuple[float, float] = (0.8, 1.2)
    seed: int = 0

    @property
    def ratio(self) -> PerToken:
        return (self.logprobs - self.old).exp()

    @property
    def clipped(self) -> Bool[Tensor, " token"]:
        return torch.where(self.advantages > 0, self.ratio > self.clip[1], self.ratio < self.clip[0])

    @property
    def covariance(self) -> PerToken:
        return ((self.advantages - self.advantages.mean()) * (self.logprobs - self.logprobs.mean())).detach()


def clipped_ratio(update: Update) -> PerToken:
    """GRPO, PPO and clip-higher."""
    return -update.advantages * torch.where(update.clipped, update.ratio.clamp(*update.clip), update.ratio)


def gppo(update: Update) -> PerToken:
    """The clipped loss's value, with a gradient for clipped tokens too."""
    return -update.advantages * update.ratio * torch.where(update.clipped, _shrink(update), 1)


def _shrink(update: Update) -> PerToken:
    return (update.ratio.clamp(*update.clip) / update.ratio.clamp(min=1e-30)).detach()


def clip_cov(update: Update) -> PerToken:
    """No loss on a few unclipped tokens, drawn from those whose advantage and log-probability covary most."""
    low, high = CLIP_COV_RANGE
    candidates = (~update.clipped & (update.covariance > low) & (update.covariance < high)).nonzero()[:, 0]
    order = torch.randperm(len(candidates), generator=torch.Generator().manual_seed(update.seed))
    return clipped_ratio(update).index_fill(0, candidates[order[: _share(update, CLIP_COV_SHARE)]], 0)


def kl_cov(update: Update) -> PerToken:
    """Unclipped, with a pull toward the sampling policy on the tokens that covary most."""
    top = update.covariance.topk(_share(update, KL_COV_SHARE)).indices
    pull = KL_COV_WEIGHT * (update.logprobs - update.old)[top].abs()
    return (-update.advantages * update.ratio).index_add(0, top, pull)


def _share(update: Update, share: float) -> int:
    return max(1, int(share * len(update.logprobs)))


LOSSES: dict[str, Callable[[Update], PerToken]] = {
    "grpo": clipped_ratio,
    "ppo": clipped_ratio,
    "clip-cov": clip_cov,
    "kl-cov": kl_cov,
    "gppo": gppo,
}


def off_policy(update: Update) -> PerToken:
    """For tokens that the policy did not sample. The weight p / (p + 0.1) lets unlikely ones be learnt."""
    chance = update.logprobs.exp()
    return -update.advantages * chance / (chance + SHAPING)


def reference_kl(update: Update, reference: PerToken) -> PerToken:
    """KL from the policy to the reference, as TRL estimates it."""
    return update.ratio * forward_kl(reference - update.logprobs)


def forward_kl(log_ratio: PerToken) -> PerToken:
    """u - 1 - ln u. On the reference's samples, with u = policy / reference, it is KL from the reference."""
    return log_ratio.exp() - 1 - log_ratio


def jensen_shannon(log_ratio: PerToken) -> PerToken:
    u = log_ratio.exp()
    return u * log_ratio - (u + 1) * ((u + 1) / 2).log()


def gae(values: Float[Tensor, " step"], reward: float) -> Float[Tensor, " step"]:
    """Generalised advantages of one completion, with no discount, whose only reward follows its last token."""
    surprises = values.diff(append=values.new_tensor([reward]))
    advantages, later = [], 0.0
    for surprise in reversed(surprises.tolist()):
        advantages.append(later := surprise + GAE_LAMBDA * later)
    return values.new_tensor(advantages[::-1])


def value_loss(values: PerToken, returns: PerToken) -> PerToken:
    return VALUE_WEIGHT * (values - returns).square() / 2
