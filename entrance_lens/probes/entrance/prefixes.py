"""What a checkpoint does at the entrance's first token, and when it is given more and more of a solution.

The logits of the first token of the entrance. In free reasoning they are means over the sampled preambles.

A first token may be a space or a bracket, or the first digit of several numbers: the access table, which
sums over whole entrances, is the one to compare across tokenizers.

The prefix staircase: how often a checkpoint finishes when it is given more and more of a solution.

Each problem gets one solution, from a family drawn uniformly. Any correct completion counts. An infeasible
entrance is the negative control: only a model that can start again may finish after one.
"""

import random
from collections.abc import Sequence

import numpy as np
import pandas as pd

from entrance_lens.engine.tree import Passage
from entrance_lens.hooks import ForcedPrefix, Record, Role, Sampling, Tree, sample, score
from entrance_lens.measuring.batch import Batch
from entrance_lens.measuring.cases import Case, Tables, stack
from entrance_lens.measuring.completions import judge_samples
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.sites import UNEMBEDDING

TOP_TOKENS = 20
SAMPLES_PER_STAIR = 16
USUAL_STAIRS = 7


def first_token(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling) -> Tables:
    """`first_token`, keyed by problem and token id: the likeliest tokens and all that begin an entrance."""
    rows = [np.unique(case.entrance_tree.predictors[:, 0], return_index=True)[1] for case in cases]
    trees = [_first_tokens(case.entrance_tree, own) for case, own in zip(cases, rows, strict=True)]
    results = score(checkpoint, trees, sampling, record=Record([UNEMBEDDING], [Role.FIRST_OPERAND]))
    columns = []
    for case, own, scored in zip(cases, rows, results, strict=True):
        each, shares = scored.recorded[UNEMBEDDING], case.shares[own] / case.shares[own].sum()
        logits, openers = shares @ each, set(case.entrance_tree.targets[:, 0].tolist())
        top = logits.topk(min(TOP_TOKENS, len(logits))).indices.tolist()
        ids = sorted(openers.union(top), key=lambda token: (-float(logits[token]), token))
        columns.append(
            {
                "token_id": ids,
                "token": [case.prompt.codec.decode([token]) or "(end)" for token in ids],
                "begins_entrance": [token in openers for token in ids],
                "logit": logits[ids],
                "probability": (shares @ (each / sampling.temperature).softmax(-1))[ids],
            }
        )
    return {"first_token": stack(cases, columns)}


def _first_tokens(tree: Tree, rows: np.ndarray) -> Tree:
    starts = [Passage(tree.continuations[row][:1], (Role.FIRST_OPERAND,)) for row in rows]
    return Tree(tree.prompt, starts, [tree.stems[row] for row in rows])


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


def staircase_completions(batch: Batch) -> int:
    return USUAL_STAIRS * SAMPLES_PER_STAIR
