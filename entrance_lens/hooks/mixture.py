"""A thicket's scores from its members': one member writes a whole completion, and all are equally likely to."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor


def mixed(
    logprobs: Sequence[Float[Tensor, "continuation step"]], entropies: Sequence[Float[Tensor, "continuation step"]]
) -> tuple[Float[Tensor, "continuation step"], Float[Tensor, "continuation step"]]:
    """At each step a member counts by how likely it was to write the tokens before. An entropy is given the member."""
    each = torch.stack(list(logprobs)).double()
    before = torch.nn.functional.pad(each.cumsum(-1), (1, 0))[..., :-1]
    weights = before.log_softmax(0).nan_to_num(-math.log(len(each)), neginf=-math.inf)
    return (weights + each).logsumexp(0).float(), (weights.exp() * torch.stack(list(entropies))).sum(0).float()
