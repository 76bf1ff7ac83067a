"""The logits of the first token after the lead-in.

A first token may be a space or a bracket, or the first digit of several numbers: the access table, which
sums over whole entrances, is the one to compare across tokenizers.
"""

from collections.abc import Sequence

from entrance_lens.hooks import Record, Role, Sampling, Tree, score
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.sites import UNEMBEDDING
from entrance_lens.probes.cases import Case, Tables, stack

TOP_TOKENS = 20


def first_token(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling) -> Tables:
    """`first_token`, keyed by problem and token id: the likeliest tokens and all that begin an entrance."""
    trees = [Tree(c.prompt, [c.entrance_tree.continuations[0][: c.lead_in_steps + 1]]) for c in cases]
    results = score(checkpoint, trees, sampling, record=Record([UNEMBEDDING], [Role.FIRST_OPERAND]))
    columns = []
    for case, scored in zip(cases, results, strict=True):
        logits = scored.recorded[UNEMBEDDING][-1]
        openers = set(case.entrance_tree.targets[:, case.lead_in_steps].tolist())
        top = logits.topk(min(TOP_TOKENS, len(logits))).indices.tolist()
        ids = sorted(openers.union(top), key=lambda token: (-float(logits[token]), token))
        columns.append(
            {
                "token_id": ids,
                "token": [case.prompt.codec.decode([token]) or "(end)" for token in ids],
                "begins_entrance": [token in openers for token in ids],
                "logit": logits[ids],
                "probability": (logits / sampling.temperature).softmax(-1)[ids],
            }
        )
    return {"first_token": stack(cases, columns)}
