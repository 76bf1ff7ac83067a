"""The residual streams at the entrance: recorded, saved, compared, and read through the unembedding."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from safetensors.torch import save_file
from torch import Tensor, nn

from entrance_lens import folders
from entrance_lens.engine.prompts import role_indices
from entrance_lens.engine.tree import Scored
from entrance_lens.hooks import ENTRANCE, ROLES, Record, Sampling, Site, branches, score
from entrance_lens.measuring.batch import Batch
from entrance_lens.measuring.cases import Case, Tables, stack, without_top_p
from entrance_lens.measuring.metrics import opening_entropy
from entrance_lens.models.architectures import logit_scale
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.sites import EMBEDDING, FINAL_NORM, UNEMBEDDING

LARGE = 100.0
"""A stream of this size makes the norm's epsilon negligible."""


def record_streams(checkpoint: Checkpoint, cases: Sequence[Case]) -> list[Float[Tensor, "layer _ d_model"]]:
    """For each case, the stream at its `entrance_nodes`. Layer 0 is the embedding, and layer i + 1 follows block i."""
    sites = [EMBEDDING, *(Site("residual", block) for block in range(checkpoint.network.blocks))]
    results = score(checkpoint, [case.entrance_tree for case in cases], Sampling(), record=Record(sites, ENTRANCE))
    return [torch.stack([scored.recorded[site] for site in sites]) for scored in results]


def entrance_nodes(case: Case) -> np.ndarray:
    return np.flatnonzero(np.isin(case.entrance_tree.roles, role_indices(ENTRANCE)))


def compare_streams(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case]) -> Tables:
    """`residuals`, keyed by problem, role and layer: means over the positions of that role.

    A change in the stream is carried by every later block, so a distance that grows with depth does not say which block
    caused it.
    """
    rows = []
    for case, ours, theirs in zip(cases, record_streams(base, cases), record_streams(rl, cases), strict=True):
        ours = ours.float()
        theirs = theirs.float()
        size = ours.norm(dim=-1).clamp(min=1e-12)
        measures = {
            "cosine": torch.cosine_similarity(ours, theirs, dim=-1),
            "distance": (theirs - ours).norm(dim=-1) / size,
            "norm_ratio": theirs.norm(dim=-1) / size,
        }
        roles = case.entrance_tree.roles[entrance_nodes(case)]
        rows.append(
            [
                {"role": ROLES[role].value, "layer": layer}
                | {name: float(values[layer, roles == role].mean()) for name, values in measures.items()}
                for role in np.unique(roles)
                for layer in range(len(ours))
            ]
        )
    return {"residuals": stack(cases, rows)}


def save_batch(batch: Batch) -> Tables:
    """Into the run's folder, numbered as the study's problems are."""
    folder = batch.results.folder / "residuals" / str(batch.checkpoint)
    keys = batch.results.table("problems")["problem"].tolist()
    return save_streams(batch.model, batch.cases, lambda case: folder / f"{keys.index(case.key):04}.safetensors")


def save_streams(checkpoint: Checkpoint, cases: Sequence[Case], path_of: Callable[[Case], Path]) -> Tables:
    """One safetensors file a problem, and `residual_positions`, which says what each of its positions is."""
    columns = []
    for case, streams in zip(cases, record_streams(checkpoint, cases), strict=True):
        tree = case.entrance_tree
        nodes = entrance_nodes(case)
        path = path_of(case)
        with folders.atomic(path) as partial:
            metadata = {"problem": case.key, "checkpoint": checkpoint.name, "axes": "layer position d_model"}
            save_file({"residual": streams.contiguous()}, partial, metadata)
        places = map(tree.place_of, nodes.tolist())
        columns.append(
            {
                "file": path.name,
                "position": range(len(nodes)),
                "role": [ROLES[role].value for role in tree.roles[nodes]],
                "after": [case.prompt.codec.decode(tree.stems[r].ids + tree.continuations[r][:s]) for r, s in places],
            }
        )
    return {"residual_positions": stack(cases, columns)}


def logit_lens(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling) -> Tables:
    """`lens`, keyed by problem and layer, at the run's temperature and without top-p.

    The logit lens: the entrance distribution that each layer's stream would give if the model ended there.

    Each layer goes through the final norm, at its own scale, and the unembedding. Early layers need not use the last
    one's basis, so a preference that appears late may have been computed earlier.
    """
    tables = []
    for case, streams in zip(cases, record_streams(checkpoint, cases), strict=True):
        tree = case.entrance_tree
        nodes = entrance_nodes(case)
        counted = torch.as_tensor(tree.written & np.isin(tree.predictors, nodes))
        row_of = np.searchsorted(nodes, tree.predictors).clip(max=len(nodes) - 1)
        predicted = tuple(torch.as_tensor(np.stack([row_of, tree.targets]), device=checkpoint.network.device))
        rows = []
        for layer, stream in enumerate(streams):
            table = (lens_logits(checkpoint, stream) / sampling.temperature).log_softmax(-1)
            access = case.access(table[predicted].cpu().where(counted, 0).sum(-1))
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


def direct_attribution(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], sampling: Sampling) -> Tables:
    """`direct`, keyed by problem, part and block, in nats. Positions are weighted by the base's chance to reach them.

    The part `bias_and_cap` is what the final norm's bias and a soft cap on the logits add.

    At each entrance position the two checkpoints' logits are read along p_RL - p_base, the direction in which the
    next-token distribution moved. RL's reading minus the base's is then their symmetrised KL divergence. With the final
    norm's scale held fixed, each reading is a sum over what the embedding and each branch wrote to the stream.

    Only the direct path counts: a block that acts through later blocks gets nothing here, so this leans late.
    """
    sites = [EMBEDDING, *branches(range(rl.network.blocks))]
    record = Record([*sites, FINAL_NORM], ENTRANCE)
    trees = [case.entrance_tree for case in cases]
    runs = (score(c, trees, without_top_p(sampling), record=record) for c in (base, rl))
    keys = {
        "part": [*(site.part for site in sites), "bias_and_cap"],
        "block": [*(site.table_block for site in sites), -1],
    }
    columns = []
    for case, before, after in zip(cases, *runs, strict=True):
        logits = [
            model.network.units[UNEMBEDDING](scored.recorded[FINAL_NORM].to(model.network.device))
            / sampling.temperature
            for model, scored in ((base, before), (rl, after))
        ]
        direction = logits[1].softmax(-1) - logits[0].softmax(-1)
        readings = [
            direct_effects(model, torch.stack([scored.recorded[site] for site in sites]), direction)
            for model, scored in ((base, before), (rl, after))
        ]
        parts = (readings[1] - readings[0]) / sampling.temperature
        rest = (direction * (logits[1] - logits[0])).sum(-1).cpu() - parts.sum(0)
        values = einsum(torch.cat([parts, rest[None]]), _reach(case, before), "part position, position -> part")
        columns.append(keys | {"value": values})
    return {"direct": stack(cases, columns)}


def _reach(case: Case, scored: Scored) -> Float[Tensor, " position"]:
    """The probability of the tokens that lead to each recorded position."""
    before = (scored.token_logprobs.cumsum(-1) - scored.token_logprobs).exp() * case.shares[:, None]
    places = map(scored.tree.place_of, scored.recorded_nodes.tolist())
    return torch.stack([before[row, step] for row, step in places])


def lens_logits(checkpoint: Checkpoint, stream: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocabulary"]:
    """The logits that this stream would give if it were the last. They stay on the checkpoint's device."""
    units = checkpoint.network.units
    return units[UNEMBEDDING](units[FINAL_NORM](stream.to(checkpoint.network.device))).float()


def direct_effects(
    checkpoint: Checkpoint, parts: Float[Tensor, "part token d_model"], direction: Float[Tensor, "token vocabulary"]
) -> Float[Tensor, "part token"]:
    """What each of the parts that sum to the last stream adds to the logits along a direction, before any soft cap."""
    norm = checkpoint.network.units[FINAL_NORM]
    device = checkpoint.network.device
    parts = parts.to(device, torch.float32)
    bias = norm(torch.zeros_like(parts[0])).float()
    normed = norm(parts.sum(0)).float() - bias
    if any(isinstance(module, nn.LayerNorm) for module in norm.modules()):
        parts = parts - parts.mean(-1, keepdim=True)
    size = parts.square().mean(-1, keepdim=True).sqrt()
    gained = (norm(LARGE * parts / size.clamp(min=1e-20)).float() - bias) * size
    scale = normed.norm(dim=-1) / gained.sum(0).norm(dim=-1)
    weight = checkpoint.model.get_output_embeddings().weight
    along = (direction.to(weight) @ weight).float() * logit_scale(checkpoint.model.config)
    return (einsum(gained, along, "part token d, token d -> part token") * scale).cpu()
