"""How likely each checkpoint finds the listed solutions, and the first few samples, at temperature 1."""

from collections.abc import Sequence
from itertools import pairwise

import pandas as pd

from entrance_lens.analysis.attempts import EXAMPLES_SHOWN
from entrance_lens.engine.prompts import ROLE_INDEX
from entrance_lens.hooks import Role, Tree, score
from entrance_lens.measuring.cases import Case, Tables, by_step_and_role, stack, uncapped
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.codec import Codec
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived

END = " (end)"


def likelihood(checkpoint: Checkpoint, cases: Sequence[Case]) -> Tables:
    """`likelihood`, keyed by problem, step and role. `tokens` and `nll` are per solution.

    The likelihood shift is the difference between two checkpoints' tables. Every solution counts equally, so the shift
    says how far a checkpoint moved from the whole solution set, not from what it would sample. In free reasoning the
    solutions follow sampled preambles, and their openings are scored again where the samples first retry.
    """
    trees = [case.solution_tree for case in cases]
    tables = []
    for scored in score(checkpoint, trees, uncapped(trees)):
        roles = scored.tree.step_roles
        written = scored.tree.written
        solutions = (roles[:, 0] != ROLE_INDEX[Role.RETRY]).sum()
        sums = by_step_and_role(written.nonzero()[1], roles[written], -scored.token_logprobs.numpy()[written])
        tables.append(
            sums.assign(tokens=sums["tokens"] / solutions, nll=sums["total"] / solutions).drop(columns="total")
        )
    return {"likelihood": stack(cases, tables)}


def examples(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], samples: pd.DataFrame) -> Tables:
    """`examples`, keyed by checkpoint, problem and sample. `shift` is RL's minus the base's NLL, at temperature 1."""
    groups = [samples[samples["problem"] == case.key] for case in cases]
    trees = [
        Tree(case.prompt, [tuple(map(int, ids)) for ids in of_case["ids"]])
        for case, of_case in zip(cases, groups, strict=True)
    ]
    whole = uncapped(trees)
    tables = []
    for of_case, before, after in zip(groups, score(base, trees, whole), score(rl, trees, whole), strict=True):
        written = before.tree.continuations
        codec = before.tree.prompt.codec
        shifts = [
            row[: len(ids)].tolist()
            for row, ids in zip(before.token_logprobs - after.token_logprobs, written, strict=True)
        ]
        tokens = [_pieces(codec, ids) for ids in written]
        tables.append(of_case[["checkpoint", "problem", "sample"]].assign(tokens=tokens, shift=shifts))
    return {"examples": pd.concat(tables, ignore_index=True)}


@derived
def first_samples(run: Run) -> pd.DataFrame:
    return run.table("samples").query(f"sample < {EXAMPLES_SHOWN} and checkpoint in {[BASE, RL]}")


def _pieces(codec: Codec, ids: Sequence[int]) -> list[str]:
    text = codec.decode(ids)
    spans = pairwise([0, *codec.offsets(ids)])
    return [END if token in codec.end_ids else text[a:b] for token, (a, b) in zip(ids, spans, strict=True)]
