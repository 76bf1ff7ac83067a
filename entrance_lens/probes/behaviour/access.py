"""Access (is an entrance written?) and execution (is it then carried to a solution in its family?).

In a finite format both are exact. Execution is a sum over the listed solutions, and misses correct text in a spelling
that the format does not list.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from entrance_lens.engine.edits import Edit
from entrance_lens.engine.prompts import role_indices
from entrance_lens.engine.tree import Scored
from entrance_lens.hooks import ENTRANCE, Sampling, Tree, score
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.inputs.exact import Case, Tables, stack, without_top_p
from entrance_lens.probes.probe import Cost, Probe


def access_and_execution(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling) -> Tables:
    """`access`, keyed by problem and family, and `unit_probabilities`, by problem, unit and label."""
    cut, uncut = score_both_ways(checkpoint, [case.entrance_tree for case in cases], sampling)
    columns = [
        {
            "family": case.entrances.labels,
            "feasible": case.feasible,
            "access": case.entrances.probabilities(cut[index].logprobs),
            "access_no_top_p": case.entrances.probabilities(uncut[index].logprobs),
        }
        for index, case in enumerate(cases)
    ]
    access = stack(cases, columns).set_index(["problem", "family"])
    tables = _exact(checkpoint, cases, sampling)
    access["execution"] = tables.pop("carried").set_index(["problem", "family"])["mass"] / access["access_no_top_p"]
    access["execution_samples"] = 0
    return {"access": access.reset_index(), **tables}


def score_both_ways(
    checkpoint: Checkpoint, trees: Sequence[Tree], sampling: Sampling, edits: Sequence[Edit] = ()
) -> tuple[list[Scored], list[Scored]]:
    """With top-p, and without."""
    cut = score(checkpoint, trees, sampling, edits=edits)
    return cut, cut if not sampling.cuts else score(checkpoint, trees, without_top_p(sampling), edits=edits)


def _exact(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling) -> Tables:
    """The entrance is weighted without top-p, so that a family that top-p cuts off still has an execution."""
    units, carried = [], []
    both = score_both_ways(checkpoint, [case.solution_tree for case in cases], sampling)
    for case, cut, uncut in zip(cases, *both, strict=True):
        at_entrance = torch.as_tensor(np.isin(cut.tree.step_roles, role_indices(ENTRANCE)))
        logprobs = torch.where(at_entrance, uncut.token_logprobs, cut.token_logprobs).sum(-1)
        families = case.units["family"]
        carried.append({"family": families.labels, "mass": families.probabilities(logprobs)})
        by_unit = (
            {"unit": unit, "label": own.labels, "probability": own.probabilities(cut.logprobs).numpy()}
            for unit, own in case.units.items()
        )
        units.append(pd.concat(map(pd.DataFrame, by_unit)))
    return {"unit_probabilities": stack(cases, units), "carried": stack(cases, carried)}


ACCESS = Probe(
    "access",
    lambda batch: access_and_execution(batch.model, batch.cases, batch.sampling),
    of="every_checkpoint",
    tables={
        "access": "problem family feasible access access_no_top_p execution execution_samples",
        "unit_probabilities": "problem unit label probability",
    },
    settings=(),
    cost=lambda size: Cost(scored=size.checkpoints * size.both_ways * (size.entrances + size.solutions)),
)
