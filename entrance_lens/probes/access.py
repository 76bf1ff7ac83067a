"""Access (is an entrance written?) and execution (is it then carried to a solution in its family?).

Access is exact. In a finite format execution is too, as a sum over the listed solutions, and it misses correct
text in a spelling that the format does not list. In free reasoning execution is sampled, and access is measured
after one fixed lead-in, which the model may never have written itself.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from entrance_lens.hooks import ENTRANCE, ForcedPrefix, Sampling, Tree, sample, score
from entrance_lens.hooks.plan import role_indices
from entrance_lens.hooks.scorer import Scored
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.cases import Case, Tables, lead_in, stack, without_top_p
from entrance_lens.probes.samples import judge_samples
from entrance_lens.tasks.task import UNITS

FORCED_SAMPLES = 16


def access_and_execution(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling, seed: int) -> Tables:
    """`access`, keyed by problem and family; with `unit_probabilities` or, in free reasoning, `forced_samples`."""
    cut, uncut = _score_both_ways(checkpoint, cases, [case.entrance_tree for case in cases], sampling)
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
    if cases[0].task.format.finite:
        tables = _exact(checkpoint, cases, sampling)
        access["execution"] = tables.pop("carried").set_index(["problem", "family"])["mass"] / access["access_no_top_p"]
        access["execution_samples"] = 0
    else:
        tables = {"forced_samples": (forced := _forced(checkpoint, cases, sampling, seed))}
        stayed = (forced["family"] == forced["forced"]).fillna(False).astype(float)
        access["execution"] = stayed.groupby([forced["problem"], forced["forced"].rename("family")]).mean()
        access["execution_samples"] = FORCED_SAMPLES * access["feasible"]
    return {"access": access.reset_index(), **tables}


def _score_both_ways(
    checkpoint: Checkpoint, cases: Sequence[Case], trees: Sequence[Tree], sampling: Sampling
) -> tuple[list[Scored], list[Scored]]:
    """With top-p, and without."""
    cut = score(checkpoint, trees, sampling, edits=lead_in(cases))
    return cut, cut if sampling.top_p == 1 else score(checkpoint, trees, without_top_p(sampling), edits=lead_in(cases))


def _exact(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling) -> Tables:
    """The entrance is weighted without top-p, so that a family that top-p cuts off still has an execution."""
    units, carried = [], []
    both = _score_both_ways(checkpoint, cases, [case.solution_tree for case in cases], sampling)
    for case, cut, uncut in zip(cases, *both, strict=True):
        at_entrance = torch.as_tensor(np.isin(cut.tree.step_roles, role_indices(ENTRANCE)))
        logprobs = torch.where(at_entrance, uncut.token_logprobs, cut.token_logprobs).sum(-1)
        families = case.units["family"]
        carried.append({"family": families.labels, "mass": families.probabilities(logprobs)})
        units.append(
            [
                {"unit": unit, "label": label, "probability": probability}
                for unit in UNITS
                for label, probability in zip(
                    case.units[unit].labels, case.units[unit].probabilities(cut.logprobs).tolist(), strict=True
                )
            ]
        )
    return {"unit_probabilities": stack(cases, units), "carried": stack(cases, carried)}


def _forced(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling, seed: int) -> pd.DataFrame:
    pairs = [(case, family) for case in cases for family in case.units["family"].labels]
    texts = [case.task.format.lead_in + case.task.entrances(case.problem)[family][0] for case, family in pairs]
    prompts = [case.prompt for case, _ in pairs]
    groups = sample(checkpoint, prompts, FORCED_SAMPLES, sampling, seed=seed, edits=[ForcedPrefix(texts)])
    table = judge_samples([case for case, _ in pairs], groups)
    table.insert(1, "forced", np.repeat([family for _, family in pairs], FORCED_SAMPLES))
    return table
