"""The confidence that a model states after each solution, in a format that has one.

The random numbers are those of the samples, so these are the same samples, carried on past the stop text.
"""

from collections.abc import Sequence

from entrance_lens.hooks import Sampling, sample
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.inputs.exact import Case, Tables, stack
from entrance_lens.probes.probe import Cost, Probe, Requirement
from entrance_lens.tasks.judging import verdict


def confidence(checkpoint: Checkpoint, cases: Sequence[Case], count: int, sampling: Sampling, seed: int) -> Tables:
    """`confidence`, keyed by problem and sample. It is missing where none is stated."""
    groups = sample(checkpoint, [case.open_prompt for case in cases], count, sampling, seed=seed)
    columns = [
        {
            "sample": range(count),
            "correct": [verdict(case.task, case.problem, one.text, one.truncated).correct for one in group],
            "confidence": [case.task.format.stated_confidence(one.text) for one in group],
        }
        for case, group in zip(cases, groups, strict=True)
    ]
    return {"confidence": stack(cases, columns).astype({"confidence": float})}


CONFIDENCE = Probe(
    "confidence",
    lambda batch: confidence(batch.model, batch.cases, batch.samples, batch.sampling, batch.seed),
    tables={"confidence": "problem sample correct confidence"},
    settings=("samples",),
    reads_trees=False,
    requires=(Requirement("a format that states one", lambda task, _: task.format.confidence),),
    completions=lambda batch: batch.samples,
    cost=lambda size: Cost(sampled=2 * size.draw),
)
