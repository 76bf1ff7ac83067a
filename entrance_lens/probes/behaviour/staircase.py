"""The prefix staircase: how often a checkpoint finishes when it is given more and more of a solution.

Each problem gets one solution, from a family drawn uniformly. Any correct completion counts. An infeasible
entrance is the negative control: only a model that can start again may finish after one.
"""

import random
from collections.abc import Sequence

import pandas as pd

from entrance_lens.hooks import ForcedPrefix, Sampling, sample
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.behaviour.samples import judge_samples
from entrance_lens.probes.inputs.exact import Case, Tables
from entrance_lens.probes.probe import LISTED_SOLUTIONS, Cost, Probe

SAMPLES_PER_STAIR = 16
USUAL_STAIRS = 7


def staircase(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling, seed: int) -> Tables:
    """`staircase`, keyed by problem, stair and sample, with the chance rate of each stair."""
    steps = [(case, name, *stair) for case in cases for name, stair in _stairs(case, seed).items()]
    owners, names, prefixes, chances = zip(*steps, strict=True)
    prompts = [case.prompt for case in owners]
    groups = sample(checkpoint, prompts, SAMPLES_PER_STAIR, sampling, seed=seed, edits=[ForcedPrefix(prefixes)])
    given = pd.DataFrame({"stair": names, "prefix": prefixes, "chance": chances})
    given = given.loc[given.index.repeat(SAMPLES_PER_STAIR)].reset_index(drop=True)
    return {"staircase": judge_samples(owners, groups).join(given)}


def _stairs(case: Case, seed: int) -> dict[str, tuple[str, float]]:
    task, rng = case.enumerable, random.Random(f"{seed} {case.key}")
    family = rng.choice(case.units["family"].labels)
    solution = rng.choice([solution for solution in case.solutions if solution.family == family])
    starts = ({"retry cue": ""} if task.format.lead_in else {}) | dict(task.stairs(solution))
    spellings = (texts[0] for texts in task.entrances(case.problem).values())
    if infeasible := [text for text in spellings if _is_dead_end(case, text)]:
        starts["infeasible entrance"] = rng.choice(infeasible)
    return {"nothing": ("", task.chance(case.problem, ""))} | {
        name: (task.format.lead_in + text, task.chance(case.problem, text)) for name, text in starts.items()
    }


def _is_dead_end(case: Case, start: str) -> bool:
    leads_on = any(solution.text.startswith(start) for solution in case.solutions)
    return not leads_on and case.enumerable.chance(case.problem, start) == 0


STAIRCASE = Probe(
    "staircase",
    lambda batch: staircase(batch.model, batch.cases, batch.sampling, batch.seed),
    tables={"staircase": "problem sample stair prefix chance completion correct"},
    settings=(),
    reads_trees=False,
    requires=(LISTED_SOLUTIONS,),
    completions=lambda _: USUAL_STAIRS * SAMPLES_PER_STAIR,
    cost=lambda size: Cost(sampled=2 * USUAL_STAIRS * SAMPLES_PER_STAIR * size.completion),
)
