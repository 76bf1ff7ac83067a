"""One intervention at a time, on each block and each window of blocks, in both directions.

A residual patch carries every earlier block with it, so its curve rises toward the last block wherever the
change sits, and a patch of a block's own output leans late too. Module swaps and weight blends do not.
"""

from collections.abc import Callable, Sequence

import numpy as np

from entrance_lens.analysis.windows import sliding_windows
from entrance_lens.engine.edits import Edit
from entrance_lens.hooks import ENTRANCE, ActivationPatch, ModuleSwap, Sampling, Site, WeightBlend, branches
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.inputs.exact import Case, Tables, stack
from entrance_lens.probes.layers.metrics import Metric, measure

Intervention = Callable[[Checkpoint, range], Edit]


def interventions(alpha: float) -> dict[str, Intervention]:
    """Patches and swaps act at the entrance. A blend acts at every position."""
    return {
        "residual_patch": lambda donor, blocks: ActivationPatch(donor, [Site("residual", b) for b in blocks], ENTRANCE),
        "output_patch": lambda donor, blocks: ActivationPatch(donor, branches(blocks), ENTRANCE),
        "module_swap": lambda donor, blocks: ModuleSwap(donor, branches(blocks), ENTRANCE),
        "weight_blend": lambda donor, blocks: WeightBlend(donor, branches(blocks), alpha),
    }


def sweep(
    base: Checkpoint,
    rl: Checkpoint,
    cases: Sequence[Case],
    metric: Metric,
    sampling: Sampling,
    kinds: dict[str, Intervention],
) -> Tables:
    """`sweeps`, keyed by problem, direction, intervention, span and first block.

    An effect is in the direction of the gap, base minus RL: what `restore` (base into RL) gives back, or what
    `induce` (RL into base) takes away.
    """
    count = rl.network.blocks
    spans = [("block", range(b, b + 1)) for b in range(count)] + [("window", w) for w in sliding_windows(count)]
    cells = [(kind, span, blocks) for kind in kinds for span, blocks in spans]
    rows: list[list[dict[str, object]]] = [[] for _ in cases]
    for direction, recipient, donor, sign in (("restore", rl, base, 1), ("induce", base, rl, -1)):
        variants = [[kinds[kind](donor, blocks)] for kind, _, blocks in cells]
        plain, *edited = measure(recipient, cases, metric, metric.under(sampling), [[], *variants])
        for (kind, span, blocks), values in zip(cells, edited, strict=True):
            keys = {"direction": direction, "intervention": kind, "span": span, "first": blocks[0], "last": blocks[-1]}
            for own, before, after in zip(rows, plain, values, strict=True):
                own.append(keys | {"unedited": before, "effect": sign * (after - before)})
    return {"sweeps": stack(cases, rows)}


def sweep_heads(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], metric: Metric, sampling: Sampling) -> Tables:
    """`heads`, keyed by problem, block and head: what the base's value of one query head restores."""
    sites = [Site("head", block, head) for block in range(rl.network.blocks) for head in range(rl.network.heads)]
    variants = [[ActivationPatch(base, [site], ENTRANCE)] for site in sites]
    plain, *patched = measure(rl, cases, metric, metric.under(sampling), [[], *variants])
    keys = {"block": [site.block for site in sites], "head": [site.head for site in sites]}
    return {"heads": stack(cases, [keys | {"effect": effects} for effects in (np.array(patched) - plain).T])}
