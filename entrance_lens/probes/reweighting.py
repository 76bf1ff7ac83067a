"""Metrics of whole traces by teacher forcing: both checkpoints' samples, reweighted to stand for another model's.

A sample's weight is its probability under that model over its mean probability under the base and RL, normalised over
the problem's samples. This sees the preamble and the retries, and needs no new sample. It knows only the solutions
that were sampled, ignores top-p, and on long traces gives most of the weight to a few. So it screens and attributes,
and no verdict rests on it.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from entrance_lens.hooks import Sampling, Tree, score
from entrance_lens.hooks.scored import Scored
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.cases import Case, Grouping, without_top_p
from entrance_lens.probes.free_case import FreeCase
from entrance_lens.probes.metrics import Metric, covered, opening_entropy
from entrance_lens.probes.samples import judge
from entrance_lens.tasks.task import UNITS


@torch.no_grad()
def reweighted(
    base: Checkpoint, rl: Checkpoint, cases: Sequence[FreeCase], samples: int, sampling: Sampling
) -> dict[str, Metric]:
    """`pass_at_1`, `entropy` of the first calculation, and coverage in each unit that the task has."""
    trees: dict[Case, Tree] = {case: case.trace_tree for case in cases}
    runs = (score(checkpoint, list(trees.values()), without_top_p(sampling)) for checkpoint in (base, rl))
    drawn_from = {case: torch.logaddexp(a.logprobs, b.logprobs) for case, a, b in zip(trees, *runs, strict=True)}

    @cache
    def grouping(case: FreeCase, field: str) -> Grouping:
        labels = [getattr(judge(case, trace), field) for trace in case.kept_traces]
        if field in UNITS:
            listed = case.units[field].labels
            return Grouping.of([label if label in listed else None for label in labels], also=listed)
        return Grouping.of([label and str(label) for label in labels])

    def metric(field: str, of_shares: Callable[[Tensor], Tensor]) -> Metric:
        def value(case: Case, scored: Scored) -> Tensor:
            weights = (scored.logprobs - drawn_from[case]).double().log_softmax(0)
            return of_shares(grouping(case, field).probabilities(weights))

        return Metric(trees.__getitem__, value)

    units = UNITS if cases[0].solutions else ()
    return {
        "pass_at_1": metric("correct", torch.sum),
        "entropy": metric("first_calculation", opening_entropy),
        **{unit: metric(unit, lambda shares: covered(shares, samples)) for unit in units},
    }
