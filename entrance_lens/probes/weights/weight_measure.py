"""The update itself: how far each tensor moved, how sparse and low in rank that is, and what its top directions do.

Weights that were stored in bfloat16 differ by rounding too. So an entry counts as `beyond_rounding` only if it moved by
more than one step of that format, and a singular value only if it is above what such rounding alone could give.
"""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from entrance_lens.analysis.arms import RANDOM, TOP
from entrance_lens.engine.blend import Directions, decompose, is_matrices
from entrance_lens.hooks import LowRankBlend
from entrance_lens.measuring.batch import Batch
from entrance_lens.measuring.cases import Tables
from entrance_lens.measuring.interventions import Arm, unedited
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.runs.manifest import BASE, RL

RANKS_TRIED = {True: (1, 2, 4, 8, 16, 32, 64), False: (1, 4, 16)}
"""In a finite format, and in free text."""
ENERGY = 0.9
DIRECTIONS_KEPT = 4
BFLOAT16_BITS = 8


def weight_change(base: Checkpoint, rl: Checkpoint) -> Tables:
    """`weights`, keyed by part, block and tensor. A tied tensor appears under both of its parts.

    `scale` is the multiple of the base's tensor that comes closest to RL's, and `rescaling_share` is the part of the
    squared change that this multiple explains.
    """
    names = {id(weight): name for name, weight in rl.model.named_parameters()}
    rows = []
    for site, unit in rl.network.units.items():
        for name, weight in unit.named_parameters():
            before = base.network.units[site].get_parameter(name).float()
            change = weight.float() - before
            size, moved, along = (float(x) for x in (before.norm(), change.norm(), (change * before).sum()))
            rows.append(
                {
                    "part": site.part,
                    "block": site.table_block,
                    "tensor": names[id(weight)],
                    "norm": size,
                    "change": moved,
                    "relative_change": moved / size if size else math.nan,
                    "scale": 1 + along / size**2 if size else math.nan,
                    "rescaling_share": (along / (size * moved)) ** 2 if size * moved else math.nan,
                }
            )
    return {"weights": pd.DataFrame(rows)}


def describe_change(before: Tensor, after: Tensor) -> tuple[dict[str, Any], Directions]:
    """A row of `spectrum` for one matrix, and the directions of its change."""
    before = before.float()
    after = after.float()
    change = after - before
    step = _bfloat16_step(torch.maximum(before.abs(), after.abs()))
    rounded = sum(torch.equal(weight, weight.bfloat16().float()) for weight in (before, after))
    variance = rounded * step.square() / 12
    floor = float(variance.sum(0).max().sqrt() + variance.sum(1).max().sqrt())  # The top singular value of such noise.
    directions = decompose(change)
    energy = directions.values[directions.values > floor].square()
    return {
        "entries": change.numel(),
        "changed": float((change != 0).float().mean()),
        "changed_in_bfloat16": float((before.bfloat16() != after.bfloat16()).float().mean()),
        "beyond_rounding": float((change.abs() > step).float().mean()),
        "squared_change": float(change.square().sum()),
        "top_value": float(directions.values[:1].sum()),
        "rounding_floor": floor,
        "full_rank": min(change.shape),
        "rank_above_rounding": len(energy),
        "rank_90": int((energy.cumsum(0) - energy < ENERGY * energy.sum()).sum()),
    }, directions


def _bfloat16_step(size: Tensor) -> Tensor:
    """The distance between neighbouring numbers of that format, at this size."""
    return torch.ldexp((size > 0).float(), size.frexp().exponent - BFLOAT16_BITS)


def spectrum(batch: Batch) -> Tables:
    """`spectrum`, a row for each matrix, and `top_directions`: the singular vectors of the few largest changes."""
    tensor_names = {id(weight): name for name, weight in batch.rl.model.named_parameters()}
    rows = []
    tops = []
    for site, unit in batch.rl.network.units.items():
        for name, weight in unit.named_parameters():
            if not is_matrices(weight) or id(weight) not in tensor_names:
                continue
            before = batch.base.network.units[site].get_parameter(name)
            for tensor, pair in _matrices(tensor_names.pop(id(weight)), before, weight):  # A tied one counts once.
                row, directions = describe_change(*pair)
                rows.append({"part": site.part, "block": site.table_block, "tensor": tensor, **row})
                if row["top_value"]:
                    left, _, right = (side.flatten().numpy() for side in directions.top(1))
                    tops.append({"tensor": tensor, "top_value": row["top_value"], "left": left, "right": right})
    largest = sorted(tops, key=lambda row: -row["top_value"])[:DIRECTIONS_KEPT]
    return {"spectrum": pd.DataFrame(rows), "top_directions": pd.DataFrame(largest)}


def _matrices(name: str, before: Tensor, after: Tensor) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    """A tensor of experts holds one for each."""
    if before.ndim == 2:
        yield name, (before, after)
    else:
        yield from ((f"{name}[{expert}]", pair) for expert, pair in enumerate(zip(before, after, strict=True)))


def ranks(batch: Batch) -> pd.DataFrame:
    """RL with each matrix's top directions of change removed, and the base with only those added.

    The directions come from the weights alone, so every problem tests them.
    """
    sites = tuple(batch.rl.network.units)
    arms = unedited(batch.base, batch.rl)
    for label, model, other in ((RL, batch.rl, batch.base), (BASE, batch.base, batch.rl)):
        for rank in RANKS_TRIED[batch.is_exact]:
            for method, seed in ((TOP, None), (RANDOM, batch.seed)):
                arms.append(Arm(method, label, float(rank), model, [LowRankBlend(other, sites, 1.0, rank, seed)]))
    return batch.measure_arms(arms)["arms"]


def rank_completions(batch: Batch) -> int:
    return 0 if batch.is_exact else 4 * len(RANKS_TRIED[False]) * batch.samples
