"""Metrics: differentiable functions of one problem's scores. Sweeps and attribution take any of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from entrance_lens.hooks import Sampling, Tree
from entrance_lens.hooks.edits import Edit
from entrance_lens.hooks.scorer import Scored, score_variants
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.cases import Case, lead_in


@dataclass(frozen=True)
class Metric:
    tree: Callable[[Case], Tree]
    """The continuations whose scores it needs."""
    value: Callable[[Case, Scored], Float[Tensor, ""]]


def covered(probabilities: Float[Tensor, " unit"], samples: int) -> Float[Tensor, ""]:
    """The expected share of units that this many samples find."""
    return (1 - (1 - probabilities.clamp(max=1)) ** samples).mean()


def coverage(unit: str, samples: int) -> Metric:
    """Predicted coverage, as an exact sum over a finite format's solutions."""
    return Metric(
        lambda case: case.solution_tree,
        lambda case, scored: covered(case.units[unit].probabilities(scored.logprobs), samples),
    )


PASS_AT_1 = Metric(lambda case: case.solution_tree, lambda _, scored: scored.logprobs.double().exp().sum())


def access_only_coverage(execution: Mapping[tuple[str, str], float], samples: int) -> Metric:
    """Predicted family coverage with the execution of each (problem, family) held fixed."""

    def value(case: Case, scored: Scored) -> Tensor:
        access = case.entrances.probabilities(scored.logprobs)[case.feasible]
        families = np.array(case.entrances.labels)[case.feasible]
        return covered(access * torch.tensor([execution[case.key, family] for family in families]), samples)

    return Metric(lambda case: case.entrance_tree, value)


def opening_entropy(access: Float[Tensor, " opening"]) -> Float[Tensor, ""]:
    """Entropy in nats over all well-formed openings, feasible or not, given that one of them is written."""
    share = access / access.sum().clamp(min=1e-300)
    return -(share * share.clamp(min=1e-300).log()).sum()


ENTRANCE_ENTROPY = Metric(
    lambda case: case.entrance_tree, lambda case, scored: opening_entropy(case.entrances.probabilities(scored.logprobs))
)


@torch.no_grad()
def measure(
    checkpoint: Checkpoint,
    cases: Sequence[Case],
    metric: Metric,
    sampling: Sampling,
    variants: Sequence[Sequence[Edit]],
) -> Float[np.ndarray, "variant case"]:
    """The metric under each set of edits."""
    values = np.zeros((len(variants), len(cases)))
    given = [[*lead_in(cases), *edits] for edits in variants]
    for variant, index, scored in score_variants(checkpoint, list(map(metric.tree, cases)), sampling, given):
        values[variant, index] = metric.value(cases[index], scored)
    return values
