"""The logits of the first token of the entrance. In free reasoning they are means over the sampled preambles.

A first token may be a space or a bracket, or the first digit of several numbers: the access table, which
sums over whole entrances, is the one to compare across tokenizers.
"""

from collections.abc import Sequence

import numpy as np

from entrance_lens.engine.tree import Passage
from entrance_lens.hooks import Record, Role, Sampling, Tree, score
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.sites import UNEMBEDDING
from entrance_lens.probes.inputs.exact import Case, Tables, stack
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, Cost, Probe

TOP_TOKENS = 20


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


FIRST_TOKEN = Probe(
    "first_token",
    lambda batch: first_token(batch.model, batch.cases, batch.sampling),
    tables={"first_token": "problem token_id token begins_entrance logit probability"},
    settings=(),
    requires=(ONE_SET_OF_LAYERS,),
    cost=lambda size: Cost(scored=2 * size.entrances),
)
