"""The logit lens: the entrance distribution that each layer's stream would give if the model ended there.

Each layer goes through the final norm, at its own scale, and the unembedding. Early layers need not use the
last one's basis, so a preference that appears late may have been computed earlier.
"""

from collections.abc import Sequence

import numpy as np
import torch

from entrance_lens.engine.readout import lens_logits
from entrance_lens.hooks import Sampling
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.inputs.exact import Case, Tables, stack
from entrance_lens.probes.layers.metrics import opening_entropy
from entrance_lens.probes.layers.residuals import entrance_nodes, record_streams
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, Cost, Probe


def logit_lens(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling) -> Tables:
    """`lens`, keyed by problem and layer, at the run's temperature and without top-p."""
    tables = []
    for case, streams in zip(cases, record_streams(checkpoint, cases), strict=True):
        tree, nodes = case.entrance_tree, entrance_nodes(case)
        counted = torch.as_tensor(tree.written & np.isin(tree.predictors, nodes))
        row_of = np.searchsorted(nodes, tree.predictors).clip(max=len(nodes) - 1)
        rows = []
        for layer, stream in enumerate(streams):
            table = (lens_logits(checkpoint, stream) / sampling.temperature).log_softmax(-1)
            access = case.access(table[row_of, tree.targets].where(counted, 0).sum(-1))
            rows.append(
                {
                    "layer": layer,
                    "entrance_entropy": float(opening_entropy(access)),
                    "feasible_access": float(access.mean(0)[case.feasible].sum()),
                    "top_entrance": case.entrances.labels[int(access.mean(0).argmax())],
                    "top_token": case.prompt.codec.decode([int(table[0].argmax())]),
                }
            )
        tables.append(rows)
    return {"lens": stack(cases, tables)}


LENS = Probe(
    "lens",
    lambda batch: logit_lens(batch.model, batch.cases, batch.sampling),
    tables={"lens": "problem layer entrance_entropy feasible_access top_entrance top_token"},
    settings=(),
    requires=(ONE_SET_OF_LAYERS,),
    cost=lambda size: Cost(scored=2 * size.entrances),
)
