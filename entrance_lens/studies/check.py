"""Whether two checkpoints can be compared, what differs between them, and whether the engine is right on them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from entrance_lens.engine.edits import Edit
from entrance_lens.engine.prompts import NO_ROLES, Prompt
from entrance_lens.hooks import ROLES, Gates, Sampling, Tree, memory_budget, sample, score
from entrance_lens.measuring.interventions import distance
from entrance_lens.models.architectures import ARCHITECTURES
from entrance_lens.models.checkpoint import (
    Checkpoint,
    choose_devices,
    choose_dtype,
    load,
    moved_tensors,
    refuse_thickets,
)
from entrance_lens.models.own_forward import OwnNetwork
from entrance_lens.models.sites import Site
from entrance_lens.models.source import Saved, Source
from entrance_lens.pool import on_threads
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.studies.resolve import find_sources, pair_notes
from entrance_lens.studies.study import Study

PROMPT_TOKENS = 40
SAMPLING = Sampling(max_new_tokens=8)
SAMPLES = 3
LIMITS = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.5}
_INCIDENTAL = ("_name_or_path", "transformers_version", "use_cache", "architectures")


@dataclass(frozen=True)
class Proof:
    name: str
    error: float
    limit: float

    @property
    def holds(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True)
class Check:
    pair: list[str]
    differences: list[str]
    change: dict[str, float]
    """By layer."""
    proofs: list[Proof]


def check_checkpoints(study: Study) -> Check:
    with torch.no_grad(), memory_budget(study.memory), on_threads(study.choose_threads()):
        return _check(study)


def _check(study: Study) -> Check:
    sources = {label: source for label, source in find_sources(study).items() if label in (BASE, RL)}
    notes = pair_notes(sources)  # A mismatched pair is refused before its weights are read.
    refuse_thickets(*sources.values())
    devices = choose_devices(study.device, study.device_map)
    dtype = choose_dtype(study.dtype, devices[0], list(sources.values()))
    device = devices[0] if len(devices) == 1 else torch.device("cpu")
    adapted = {label: source for label, source in sources.items() if isinstance(source, Saved) and source.has_adapter}
    by_peft = {label: _logprobs(one.with_adapter(dtype).to(device).eval(), one) for label, one in adapted.items()}
    base, rl = (load(source, [device], dtype) for source in sources.values())
    merges = [
        Proof(
            f"{name}'s merged adapter against PEFT",
            _merge_error(_logprobs(checkpoint.model, sources[label]), by_peft[label], dtype),
            LIMITS[dtype],
        )
        for label, name, checkpoint in ((BASE, "the base", base), (RL, "RL", rl))
        if label in by_peft
    ]
    kind = sources[RL].config.model_type
    how_it_runs = "" if kind in ARCHITECTURES else " (recognised by its structure)"
    if isinstance(rl.network, OwnNetwork):
        how_it_runs = " (it runs its own forward pass)"
    pair = [
        f"{label}: {source.name}{' (an adapter)' if source.has_adapter else ''}" for label, source in sources.items()
    ]
    pair.append(
        f"They can be compared: {kind}{how_it_runs}, "
        f"{rl.network.blocks} blocks, {rl.model.num_parameters():,} parameters."
    )
    moved = list(moved_tensors(base, rl))
    weights = f"{sum(moved)} of {len(moved)} weight tensors differ."
    if not any(moved):
        weights = "The weights are identical. Check that the right folder was named, and that its adapter was trained."
    tested = [load(source, devices, dtype) for source in sources.values()] if len(devices) > 1 else [base, rl]
    differences = [weights, *notes, *_settings(*sources.values())]
    return Check(pair, differences, _relative_change(base, rl), [*merges, *_proofs(tested, [base, rl])])


def _relative_change(base: Checkpoint, rl: Checkpoint) -> dict[str, float]:
    """By layer: the distance between the two checkpoints' weights, over the norm of the base's, if any."""
    by_layer = defaultdict[str, list[Site]](list)
    for site, unit in rl.network.units.items():
        if list(unit.parameters()):
            by_layer[site.part if site.block is None else str(site.block)].append(site)

    def norm(sites: Sequence[Site]) -> float:
        return math.hypot(*(float(w.float().norm()) for site in sites for w in base.network.units[site].parameters()))

    return {layer: distance(base, rl, sites) / (norm(sites) or math.nan) for layer, sites in by_layer.items()}


def _random_ids(tokenizer: Any) -> Tensor:
    return torch.randint(len(tokenizer), (PROMPT_TOKENS,), generator=torch.Generator().manual_seed(0))


def _logprobs(model: Any, source: Source) -> Tensor:
    ids = _random_ids(source.tokenizer)[None].to(model.device)
    return model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits.float().log_softmax(-1).cpu()


def _merge_error(logprobs: Tensor, true: Tensor, dtype: torch.dtype) -> float:
    """The largest, or in half precision a drawn token's: there rounding alone moves the unlikeliest by several nats."""
    if dtype == torch.float32:
        return _largest(logprobs - true)
    return float((true.exp() * (logprobs - true).abs()).sum(-1).mean())


def _settings(base: Source, rl: Source) -> list[str]:
    ours, theirs = (
        source.config.to_dict()
        | {"generation config's eos_token_id": source.end_ids}
        | {f"tokenizer's {kind}_token": getattr(source.tokenizer, f"{kind}_token") for kind in ("bos", "eos", "pad")}
        for source in (base, rl)
    )
    keys = (key for key in ours | theirs if key not in _INCIDENTAL and ours.get(key) != theirs.get(key))
    return [f"{key}: {ours.get(key)!r} in the base, {theirs.get(key)!r} in RL." for key in keys]


def _proofs(tested: Sequence[Checkpoint], whole: Sequence[Checkpoint]) -> list[Proof]:
    """On random tokens, against ordinary forward passes of the `transformers` models, each `whole` on one device.

    Gates are held against the engine's own scores, which round as they do.
    """
    base, rl = tested
    ids = _random_ids(rl.codec.tokenizer)
    prompt = Prompt("check", "", tuple(ids.tolist()), "", rl.codec, NO_ROLES)
    (drawn,) = sample(rl, [prompt], SAMPLES, SAMPLING)
    tree = Tree(prompt, [one.ids for one in drawn])
    sites = list(rl.network.units)

    def plain(checkpoint: Checkpoint) -> Tensor:
        rows = []
        for written in tree.continuations:
            given = torch.tensor([prompt.ids + written[:-1]], device=checkpoint.network.device)
            logits = checkpoint.model(given, attention_mask=torch.ones_like(given)).logits[0, tree.root :]
            rows.append(logits.float().log_softmax(-1)[range(len(written)), written].cpu())
        return torch.cat(rows)

    def scored(checkpoint: Checkpoint, *edits: Edit) -> Tensor:
        return score(checkpoint, [tree], SAMPLING, edits=edits)[0].token_logprobs[torch.as_tensor(tree.written)]

    of_base, of_rl = map(plain, whole)
    base_scored, rl_scored = scored(base), scored(rl)
    rl_sampled = torch.cat([torch.as_tensor(one.logprobs) for one in drawn])
    closed, opened = (scored(rl, Gates(base, sites, torch.full((1, len(sites), len(ROLES)), g))) for g in (0.0, 1.0))
    rounding = LIMITS[rl.network.dtype]
    # In half precision the two checkpoints may differ by less than that, and gates that did nothing would pass.
    for_gates = min(rounding, max(_largest(base_scored - rl_scored) / 2, LIMITS[torch.float32]))
    return [
        Proof("scoring the base", _largest(base_scored - of_base), rounding),
        Proof("scoring RL", _largest(rl_scored - of_rl), rounding),
        Proof("sampling RL", _largest(rl_sampled - of_rl), rounding),
        Proof("all gates closed gives RL", _largest(closed - rl_scored), for_gates),
        Proof("all gates open gives the base", _largest(opened - base_scored), for_gates),
    ]


def _largest(errors: Tensor) -> float:
    return float(errors.abs().max())
