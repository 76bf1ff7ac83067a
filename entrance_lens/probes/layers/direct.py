"""Direct logit attribution at the entrance.

At each entrance position the two checkpoints' logits are read along p_RL - p_base, the direction in which the
next-token distribution moved. RL's reading minus the base's is then their symmetrised KL divergence. With the final
norm's scale held fixed, each reading is a sum over what the embedding and each branch wrote to the stream.

Only the direct path counts: a block that acts through later blocks gets nothing here, so this leans late.
"""

from collections.abc import Sequence

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from entrance_lens.engine.readout import direct_effects
from entrance_lens.engine.tree import Scored
from entrance_lens.hooks import ENTRANCE, Record, Sampling, branches, score
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.sites import EMBEDDING, UNEMBEDDING
from entrance_lens.probes.inputs.exact import Case, Tables, stack, without_top_p
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, Cost, Probe


def direct_attribution(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], sampling: Sampling) -> Tables:
    """`direct`, keyed by problem, part and block, in nats. Positions are weighted by the base's chance to reach them.

    The part `bias_and_cap` is what the final norm's bias and a soft cap on the logits add.
    """
    sites = [EMBEDDING, *branches(range(rl.network.blocks))]
    record, trees = Record([*sites, UNEMBEDDING], ENTRANCE), [case.entrance_tree for case in cases]
    runs = (score(c, trees, without_top_p(sampling), record=record) for c in (base, rl))
    keys = {
        "part": [*(site.part for site in sites), "bias_and_cap"],
        "block": [*(site.table_block for site in sites), -1],
    }
    columns = []
    for case, before, after in zip(cases, *runs, strict=True):
        logits = [scored.recorded[UNEMBEDDING] / sampling.temperature for scored in (before, after)]
        direction = logits[1].softmax(-1) - logits[0].softmax(-1)
        readings = [
            direct_effects(model, torch.stack([scored.recorded[site] for site in sites]), direction)
            for model, scored in ((base, before), (rl, after))
        ]
        parts = (readings[1] - readings[0]) / sampling.temperature
        rest = (direction * (logits[1] - logits[0])).sum(-1) - parts.sum(0)
        values = einsum(torch.cat([parts, rest[None]]), _reach(case, before), "part position, position -> part")
        columns.append(keys | {"value": values})
    return {"direct": stack(cases, columns)}


def _reach(case: Case, scored: Scored) -> Float[Tensor, " position"]:
    """The probability of the tokens that lead to each recorded position."""
    before = (scored.token_logprobs.cumsum(-1) - scored.token_logprobs).exp() * case.shares[:, None]
    places = map(scored.tree.place_of, scored.recorded_nodes.tolist())
    return torch.stack([before[row, step] for row, step in places])


DIRECT = Probe(
    "direct",
    lambda batch: direct_attribution(batch.base, batch.rl, batch.cases, batch.sampling),
    of="pair",
    tables={"direct": "problem part block value"},
    settings=(),
    requires=(ONE_SET_OF_LAYERS,),
    cost=lambda size: Cost(scored=2 * size.entrances),
)
