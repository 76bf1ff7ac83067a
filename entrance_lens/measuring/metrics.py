"""Metrics: differentiable functions of one problem's scores. Sweeps and attribution take any of them."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from entrance_lens.engine.edits import Edit
from entrance_lens.engine.scorer import score_variants
from entrance_lens.engine.tree import Scored
from entrance_lens.errors import InputError
from entrance_lens.hooks import Sampling, Tree, score
from entrance_lens.measuring.cases import Case, without_top_p
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.tasks.task import UNITS


@dataclass(frozen=True)
class Metric:
    """A number for each problem, which a study can attribute to layers and positions.

    `value` must be a differentiable function of the scores, so compute it with torch.

    Args:
        value: From a case and its scores, a tensor with one number.
        name: For figures and findings.
        with_top_p: Whether its scores are under the study's top-p and top-k. A token that they cut then has a
            log-probability of minus infinity.

    Example:
        likeliest = Metric(lambda case: case.entrance_tree, lambda case, scored: scored.logprobs.max().exp(), "top")
        compare(base, rl, out="runs/mine", attribute=likeliest)
    """

    tree: Callable[[Case], Tree]
    """The continuations whose scores it needs."""
    value: Callable[[Case, Scored], Float[Tensor, ""]]
    name: str = "the metric"
    with_top_p: bool = False

    def under(self, sampling: Sampling) -> Sampling:
        """The settings of its scores.

        Args:
            sampling: The study's.
        """
        return sampling if self.with_top_p else without_top_p(sampling)

    def checked(self) -> "Metric":
        """The same metric, which refuses by name what cannot be attributed. Sums would take a NaN for zero."""
        return replace(self, tree=self._checked_tree, value=self._checked_value)

    def _checked_tree(self, case: Case) -> Tree:
        tree = self.tree(case)
        if not isinstance(tree, Tree):
            raise self._refused(case, f"has the tree {reprlib.repr(tree)}", "Give one, such as case.entrance_tree.")
        return tree

    def _checked_value(self, case: Case, scored: Scored) -> Float[Tensor, ""]:
        wants_gradient = torch.is_grad_enabled() and scored.token_logprobs.requires_grad
        returned = self.value(case, scored)
        value = torch.tensor(float(returned)) if isinstance(returned, Real) else returned
        if not isinstance(value, Tensor) or value.numel() != 1:
            what = f"{value.numel()} numbers" if isinstance(value, Tensor) else reprlib.repr(value)
            raise self._refused(case, f"returned {what}", "Return a tensor with one number, such as a mean.")
        if not value.isfinite():
            raise self._refused(case, f"returned {value.item()}", "It must be a finite number for every problem.")
        if wants_gradient:
            self._require_gradient(case, scored, value)
        return value.reshape(())

    def _require_gradient(self, case: Case, scored: Scored, value: Tensor) -> None:
        if not value.requires_grad:
            raise self._refused(case, "has no gradient", "Compute it with torch, without .item(), float() or NumPy.")
        scores = [score for score in (scored.token_logprobs, scored.entropies) if score.requires_grad]
        gradients = torch.autograd.grad(value, scores, retain_graph=True, allow_unused=True)
        if not all(gradient.isfinite().all() for gradient in gradients if gradient is not None):
            raise self._refused(case, "has a gradient that is not finite", "Avoid a root or a logarithm of zero.")

    def _refused(self, case: Case, fault: str, remedy: str) -> InputError:
        return InputError(f"For the problem '{case.key}', the metric '{self.name}' {fault}. {remedy}")


def covered(probabilities: Float[Tensor, " unit"], samples: int) -> Float[Tensor, ""]:
    """The expected share of units that this many samples find."""
    return (1 - (1 - probabilities.clamp(max=1)) ** samples).mean()


def coverage(unit: str, samples: int) -> Metric:
    """Predicted coverage, as an exact sum over a finite format's solutions."""
    return Metric(
        lambda case: case.solution_tree,
        lambda case, scored: covered(case.units[unit].probabilities(scored.logprobs), samples),
        with_top_p=True,
    )


PASS_AT_1 = Metric(
    lambda case: case.solution_tree, lambda _, scored: scored.logprobs.double().exp().sum(), with_top_p=True
)


def of_outcome(measure: str, samples: int) -> Metric:
    """For `pass_at_1`, or a unit of coverage."""
    return PASS_AT_1 if measure == "pass_at_1" else coverage(measure, samples)


def exact(samples: int) -> dict[str, Metric]:
    """What an arm is measured by in a finite format."""
    return {measure: of_outcome(measure, samples) for measure in ("pass_at_1", *UNITS)}


def opening_entropy(access: Float[Tensor, "*preambles opening"]) -> Float[Tensor, ""]:
    """Entropy in nats over all well-formed openings, feasible or not, given that one of them is written."""
    share = access / access.sum(-1, keepdim=True).clamp(min=1e-300)
    return -(share * share.clamp(min=1e-300).log()).sum(-1).mean()


ENTRANCE_ENTROPY = Metric(
    lambda case: case.entrance_tree, lambda case, scored: opening_entropy(case.access(scored.logprobs))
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
    for variant, index, scored in score_variants(checkpoint, list(map(metric.tree, cases)), sampling, variants):
        values[variant, index] = metric.value(cases[index], scored)
    return values


def score_both_ways(
    checkpoint: Checkpoint, trees: Sequence[Tree], sampling: Sampling, edits: Sequence[Edit] = ()
) -> tuple[list[Scored], list[Scored]]:
    """With top-p, and without."""
    cut = score(checkpoint, trees, sampling, edits=edits)
    return cut, cut if not sampling.cuts else score(checkpoint, trees, without_top_p(sampling), edits=edits)
