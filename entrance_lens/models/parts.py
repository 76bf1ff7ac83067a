"""A Hugging Face model seen as a row of parts, one for each site that has weights.

The parts call the model's own modules, so the numerics are the model's. They attach nothing to it and
never write to it.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from entrance_lens.errors import InputError
from entrance_lens.models.architectures import BranchPaths
from entrance_lens.models.sites import EMBEDDING, FINAL_NORM, UNEMBEDDING, Site, block_sites

IMPLEMENTATION = "entrance_lens"
Visit = Callable[[Site, Tensor], Tensor]
"""Given a site and its input, returns its output. The residual's input is the stream itself."""


@dataclass(frozen=True)
class Heads:
    """One attention module's work on packed tokens, after projections and rotation."""

    query: Float[Tensor, "token head d_head"]
    key: Float[Tensor, "token kv_head d_head"]
    value: Float[Tensor, "token kv_head d_head"]
    scale: float
    softcap: float | None
    window: int | None
    at_pattern: Callable[[Tensor], Tensor] | None = None
    """If given, the weights pass through it, as [token, head, position of the key]."""

    def within_window(self, distance: Int[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
        return distance < self.window if self.window else torch.ones_like(distance, dtype=torch.bool)

    def logits(self, scores: Tensor, visible: Tensor) -> Tensor:
        """What the softmax takes, in float32, from the products of queries and keys."""
        scores = scores.float() * self.scale
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        return scores.where(visible, -1e30)


Attend = Callable[[Heads], Float[Tensor, "token head d_head"]]


def attend(
    heads: Heads,
    query: Float[Tensor, "batch head query d_head"],
    key: Float[Tensor, "batch kv_head key d_head"],
    value: Float[Tensor, "batch kv_head key d_head"],
    visible: Bool[Tensor, "#batch #query key"],
) -> Float[Tensor, "batch head query d_head"]:
    """Plain attention."""
    grouped = rearrange(query, "b (kv group) q d -> b kv group q d", kv=key.shape[1])
    scores = einsum(grouped, key, "b kv group q d, b kv k d -> b kv group q k")
    weights = heads.logits(scores, visible[:, None, None]).softmax(-1).to(value.dtype)
    return einsum(weights, value, "b kv group q k, b kv k d -> b kv group q d").flatten(1, 2)


def causal(heads: Heads) -> Float[Tensor, "token head d_head"]:
    """Attention over one sequence."""
    positions = torch.arange(len(heads.query), device=heads.query.device)
    distance = positions[:, None] - positions
    query, key, value = (rearrange(x, "t h d -> 1 h t d") for x in (heads.query, heads.key, heads.value))
    mixed = attend(heads, query, key, value, ((distance >= 0) & heads.within_window(distance))[None])
    return rearrange(mixed, "1 h t d -> t h d")


def _interface(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **given: Any
) -> tuple[Tensor, None]:
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    heads = Heads(query, key, value, scaling, given.get("softcap"), given.get("sliding_window"))
    return given["attend"](heads)[None], None


AttentionInterface.register(IMPLEMENTATION, _interface)


@dataclass(frozen=True)
class Positions:
    """Where each packed token stands in its own sequence, with the rotations computed for them so far."""

    index: Int[Tensor, " token"]
    rotations: dict[tuple[object, ...], Any] = field(default_factory=dict)

    def rotation(self, rotary: nn.Module, like: Tensor, layer_type: Sequence[str]) -> Any:
        if (key := (rotary, like.dtype, like.device, *layer_type)) not in self.rotations:
            self.rotations[key] = rotary(like, self.index[None].to(like.device), *layer_type)
        return self.rotations[key]


class Unit(nn.Module):
    """The weights of one site. It computes in its own dtype, which a blend may have raised to float32."""

    away: torch.device | None = None
    """Where its weights are, if the network is spread over devices."""

    @cached_property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def run(self, given: Tensor, positions: Positions, attend: Attend) -> Tensor:
        """The result is on the input's device, and so is attention, with its keys and values."""
        if self.away in (None, given.device):
            return self(given, positions, attend)

        def attend_at_home(heads: Heads) -> Tensor:
            moved = {name: getattr(heads, name).to(given.device) for name in ("query", "key", "value")}
            return attend(replace(heads, **moved)).to(self.away)

        return self(given.to(self.away), positions, attend_at_home).to(given.device)

    def with_weights(self, weights: dict[str, Tensor]) -> "Unit":
        """A twin that has these weights, by name, in place of its own."""
        shared: dict[int, Any] = {
            id(parameter): nn.Parameter(weights[name], requires_grad=False)
            for name, parameter in self.named_parameters()
        }
        shared |= {id(m.config): m.config for m in self.modules() if hasattr(m, "config")}
        if isinstance(self, Branch):
            shared[id(self.rotary)] = self.rotary
        twin = copy.deepcopy(self, shared)
        twin.__dict__.pop("dtype", None)
        return twin


class Embedding(Unit):
    def __init__(self, tokens: nn.Module, learned_positions: nn.Module | None) -> None:
        super().__init__()
        self.tokens = tokens
        self.learned_positions = learned_positions

    def forward(self, ids: Tensor, positions: Positions, attend: Attend) -> Tensor:
        embedded = self.tokens(ids)
        return embedded if self.learned_positions is None else embedded + self.learned_positions(positions.index)


class Branch(Unit):
    def __init__(self, block: nn.Module, paths: BranchPaths, rotary: nn.Module | None = None) -> None:
        super().__init__()
        self.before = block.get_submodule(paths.before) if paths.before else nn.Identity()
        self.module = block.get_submodule(paths.module)
        self.after = block.get_submodule(paths.after) if paths.after else nn.Identity()
        self.rotary = rotary

    def forward(self, stream: Tensor, positions: Positions, attend: Attend) -> Tensor:
        stream = stream.to(self.dtype)
        return self.compute(stream, self.rotation(stream, positions), attend)

    def rotation(self, like: Tensor, positions: Positions) -> Any:
        return None

    def compute(self, stream: Tensor, rotation: Any, attend: Any) -> Tensor:
        """From a stream in its own dtype. This much is the same in every block, so it is compiled once for all."""
        output = self.call(self.before(stream[None]), rotation, attend)
        return self.after(output[0] if isinstance(output, tuple) else output)[0]

    def call(self, normed: Tensor, rotation: Any, attend: Any) -> Any:
        return self.module(normed)


class MlpBranch(Branch):
    def __init__(self, block: nn.Module, paths: BranchPaths, output: str) -> None:
        """`output` names the projection that reads the neurons."""
        super().__init__(block, paths)
        self.output = output

    def tapped(self, at_neurons: Callable[[Tensor], Tensor]) -> "MlpBranch":
        """A twin on the same weights, whose neurons' values pass through this function."""
        projection = _Tapped(self.module.get_submodule(self.output), at_neurons)
        return _with_child(self, "module", _with_child(self.module, self.output, projection))


def neuron_count(mlp: Any) -> int:
    projection = mlp.module.get_submodule(mlp.output)
    return projection.nx if isinstance(projection, Conv1D) else projection.in_features


class _Tapped(nn.Module):
    def __init__(self, projection: nn.Module, at_neurons: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.projection = projection
        self.at_neurons = at_neurons

    def forward(self, neurons: Tensor) -> Tensor:
        return self.projection(self.at_neurons(neurons[0]).to(neurons)[None])


def _with_child(module: Any, name: str, child: nn.Module) -> Any:
    twin = copy.copy(module)
    twin._modules = {**module._modules, name: child}
    return twin


class AttentionBranch(Branch):
    def __init__(
        self, block: nn.Module, paths: BranchPaths, rotary: nn.Module | None, config: Any, layer_type: Sequence[str]
    ) -> None:
        """`layer_type` is empty, or names this block's if the rotation depends on it."""
        super().__init__(block, paths, rotary)
        self.layer_type = layer_type
        # A shallow copy shares the weights, and only the copy's config selects our attention function.
        self.module = copy.copy(self.module)
        self.module.config = config

    def rotation(self, like: Tensor, positions: Positions) -> Any:
        return positions.rotation(self.rotary, like, self.layer_type) if self.rotary else None

    def call(self, normed: Tensor, rotation: Any, attend: Any) -> Any:
        return self.module(normed, attention_mask=None, position_embeddings=rotation, attend=attend)


class Readout(Unit):
    """The final norm or the unembedding."""

    def __init__(self, module: nn.Module, softcap: float | None = None) -> None:
        super().__init__()
        self.module = module
        self.softcap = softcap

    def forward(self, stream: Tensor, *_: Any) -> Tensor:
        output = self.module(stream.to(self.dtype))
        return torch.tanh(output / self.softcap) * self.softcap if self.softcap else output


@dataclass(frozen=True, eq=False)
class Network:
    units: dict[Site, Unit]
    """In the order in which they run."""
    blocks: int
    heads: int
    parallel: bool
    max_positions: int | None
    """Set where positions are learned, and so cannot be exceeded."""
    dtype: torch.dtype
    device: torch.device

    def replacing(self, units: dict[Site, Unit]) -> "Network":
        return replace(self, units=self.units | units)

    def check(self, site: Site) -> None:
        if not (0 <= (site.block or 0) < self.blocks and 0 <= (site.head or 0) < self.heads):
            raise InputError(
                f"The model has no site {site}: its blocks are 0 to {self.blocks - 1}, "
                f"and its heads 0 to {self.heads - 1}."
            )
        if site.part == "middle" and self.parallel:
            raise InputError(f"The model has no site {site}: its attention and MLP read the same stream.")
        if site.part == "neurons":
            mlp: Any = self.units[Site("mlp", site.block)]
            if not hasattr(mlp.module, mlp.output):
                raise InputError(f"The model has no site {site}: its MLP has no projection called {mlp.output}.")
        if site.tokens_only and self.max_positions:
            raise InputError("Here the embedding includes the positions. Use blocks.0.hook_resid_pre.")

    def depth(self, site: Site) -> int:
        """A site's block. The embedding comes before all blocks, and the readout after them."""
        return -1 if site == EMBEDDING else self.blocks if site.block is None else site.block

    def run_block(self, stream: Tensor, visit: Visit, block: int) -> Float[Tensor, "token d_model"]:
        attention, between, mlp, residual = block_sites(block)
        middle = visit(between, stream + visit(attention, stream))
        return visit(residual, middle + visit(mlp, stream if self.parallel else middle))

    def spread(self, devices: Sequence[torch.device]) -> "Network":
        """Move the weights: equal runs of blocks to each device, and all else to the first, where the stream lives."""
        for site, unit in self.units.items():
            unit.away = devices[(site.block or 0) * len(devices) // self.blocks]
            unit.to(unit.away)
        return replace(self, device=devices[0])

    def logits(self, ids: Int[Tensor, " token"], attend: Attend = causal) -> Float[Tensor, "token vocabulary"]:
        """One unedited sequence."""
        positions = Positions(torch.arange(len(ids), device=ids.device))

        def visit(site: Site, x: Tensor) -> Tensor:
            return self.units[site].run(x, positions, attend) if site in self.units else x

        stream = visit(EMBEDDING, ids)
        for block in range(self.blocks):
            stream = self.run_block(stream, visit, block)
        return visit(UNEMBEDDING, visit(FINAL_NORM, stream))
