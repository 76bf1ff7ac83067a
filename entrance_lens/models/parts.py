"""A Hugging Face model seen as a row of parts, one for each site that has weights.

The parts call the model's own modules, so the numerics are the model's. They attach nothing to it and
never write to it.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from entrance_lens.errors import InputError
from entrance_lens.models.architectures import Architecture, BranchPaths, logit_scale, multiplier, short_context
from entrance_lens.models.half_precision import with_float32_output
from entrance_lens.models.sites import EMBEDDING, FINAL_NORM, UNEMBEDDING, Part, Site, block_sites

IMPLEMENTATION = "entrance_lens"
_PROJECTIONS: dict[str, tuple[Part, ...]] = {
    "q_proj": ("queries",),
    "k_proj": ("keys",),
    "v_proj": ("values",),
    **dict.fromkeys(("qkv_proj", "c_attn", "query_key_value"), ("queries", "keys", "values")),
}
"""What an attention module's children write, by their names."""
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
    are_long: bool = False
    """Whether their sequences exceed LongRoPE's short context."""
    rotations: dict[tuple[object, ...], Any] = field(default_factory=dict)

    def rotation(self, rotary: Any, like: Tensor, layer_type: Sequence[str]) -> Any:
        key = (rotary, like.dtype, like.device, *layer_type)
        if key not in self.rotations:
            self.rotations[key] = self._rotated(rotary, like, layer_type)
        return self.rotations[key]

    def _rotated(self, rotary: Any, like: Tensor, layer_type: Sequence[str]) -> Any:
        index = self.index[None].to(like.device)
        short = short_context(rotary.config)
        if short is None:
            return rotary(like, index, *layer_type)
        # The module picks its frequencies by the highest position that it is given.
        index = pad(index, (0, 1), value=short) if self.are_long else index.clamp(max=short - 1)
        return tuple(angles[:, : len(self.index)] for angles in rotary(like, index, *layer_type))


class Unit(nn.Module):
    """The weights of one site. It computes in their dtype."""

    away: torch.device | None = None
    """Where its weights are, if the network is spread over devices."""

    @cached_property
    def dtype(self) -> torch.dtype | None:
        return next((weight.dtype for weight in self.parameters()), None)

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
    def __init__(self, tokens: nn.Module, learned_positions: nn.Module | None, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.tokens = tokens
        self.learned_positions = learned_positions

    def forward(self, ids: Tensor, positions: Positions, attend: Attend) -> Tensor:
        embedded = _scaled(self.tokens(ids), self.scale)
        return embedded if self.learned_positions is None else embedded + self.learned_positions(positions.index)


class Branch(Unit):
    def __init__(self, block: nn.Module, paths: BranchPaths, scale: float, rotary: nn.Module | None = None) -> None:
        super().__init__()
        self.scale = scale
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
        return _scaled(self.after(first_output(output))[0], self.scale)

    def call(self, normed: Tensor, rotation: Any, attend: Any) -> Any:
        return self.module(normed)


class MlpBranch(Branch):
    def __init__(self, block: nn.Module, paths: BranchPaths, scale: float, output: str) -> None:
        """`output` names the projection that reads the neurons."""
        super().__init__(block, paths, scale)
        self.output = output

    def tapped(self, at_neurons: Callable[[Tensor], Tensor]) -> "MlpBranch":
        """A twin on the same weights, whose neurons' values pass through this function."""
        projection = self.module.get_submodule(self.output)
        tapped = with_forward(projection, lambda neurons: projection(at_neurons(neurons[0]).to(neurons)[None]))
        return with_children(self, module=with_children(self.module, **{self.output: tapped}))


def neuron_count(mlp: Any) -> int:
    projection = mlp.module.get_submodule(mlp.output)
    return projection.nx if isinstance(projection, Conv1D) else projection.in_features


def with_children(parent: Any, /, **children: nn.Module) -> Any:
    """A twin on the same weights, with these children in place of its own."""
    twin = copy.copy(parent)
    twin._modules = {**parent._modules, **children}
    return twin


def with_forward(module: Any, forward: Callable[..., Any]) -> Any:
    """A twin that has the same attributes, and runs this function."""
    twin = copy.copy(module)
    twin.forward = forward
    return twin


def first_output(output: Any) -> Tensor:
    """Some modules return a tuple that begins with it."""
    return output[0] if isinstance(output, tuple | list) else output


def _scaled(values: Tensor, scale: float) -> Tensor:
    return values if scale == 1 else values * scale


class AttentionBranch(Branch):
    def __init__(
        self, block: nn.Module, paths: Architecture, rotary: nn.Module | None, config: Any, layer_type: Sequence[str]
    ) -> None:
        """`layer_type` is empty, or names this block's if the rotation depends on it."""
        super().__init__(block, paths.attention, multiplier(config, "residual"), rotary)
        self.layer_type = layer_type
        self.takes_positions = paths.takes_positions
        # A shallow copy shares the weights, and only the copy's config selects our attention function.
        self.module = copy.copy(self.module)
        self.module.config = config

    def rotation(self, like: Tensor, positions: Positions) -> Any:
        angles = positions.rotation(self.rotary, like, self.layer_type) if self.rotary else None
        return (*angles, positions.index[None].to(like.device)) if angles and self.takes_positions else angles

    def call(self, normed: Tensor, rotation: Any, attend: Any) -> Any:
        if self.takes_positions:
            return self.module(normed, rotation[:2], None, position_ids=rotation[2], attend=attend)
        return self.module(normed, attention_mask=None, position_embeddings=rotation, attend=attend)

    def tapped(self, at_projection: Callable[[Part, Tensor], Tensor]) -> "AttentionBranch":
        """A twin on the same weights, whose queries, keys and values pass through this function as they are made."""
        config: Any = self.module.config

        def tap(name: str, normed: Tensor) -> Tensor:
            written = self.module.get_submodule(name)(normed)[0]
            parts = _PROJECTIONS[name]
            # GPT-NeoX writes a query, a key and a value for each head in turn.
            by_turn = written.unflatten(1, (config.num_attention_heads if name == "query_key_value" else 1, -1))
            shares = [config.num_attention_heads, *[key_heads(config)] * 2][: len(parts)]
            pieces = by_turn.split([by_turn.shape[2] * share // sum(shares) for share in shares], dim=2)
            changed = [
                at_projection(part, piece.flatten(1)).to(piece).view_as(piece)
                for part, piece in zip(parts, pieces, strict=True)
            ]
            return torch.cat(changed, dim=2).flatten(1)[None]

        taps = {
            name: with_forward(projection, partial(tap, name))
            for name, projection in self.module.named_children()
            if name in _PROJECTIONS
        }
        if not taps:
            raise InputError("This model's attention has no projections that are known to write queries and keys.")
        return with_children(self, module=with_children(self.module, **taps))


def key_heads(config: Any) -> int:
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads


class Readout(Unit):
    """The final norm or the unembedding."""

    def __init__(self, module: nn.Module, scale: float = 1.0, softcap: float | None = None) -> None:
        super().__init__()
        self.module = module
        self.scale = scale
        self.softcap = softcap

    @classmethod
    def of_logits(cls, model: Any) -> "Readout":
        softcap = getattr(model.config, "final_logit_softcapping", None)
        return cls(with_float32_output(model.get_output_embeddings()), logit_scale(model.config), softcap)

    def forward(self, stream: Tensor, *_: Any) -> Tensor:
        output = _scaled(self.module(stream.to(self.dtype or stream.dtype)), self.scale)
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
    short_context: int | None
    """Set under LongRoPE. A longer sequence is rotated by other frequencies, so it never shares a pass with these."""
    dtype: torch.dtype
    device: torch.device

    @property
    def is_spread(self) -> bool:
        return any(unit.away for unit in self.units.values())

    def is_long(self, tokens: Any) -> Any:
        """Of a sequence's length, or of an array of them."""
        return tokens > (self.short_context or math.inf)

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
        positions = Positions(torch.arange(len(ids), device=ids.device), self.is_long(len(ids)))

        def visit(site: Site, x: Tensor) -> Tensor:
            return self.units[site].run(x, positions, attend) if site in self.units else x

        stream = visit(EMBEDDING, ids)
        for block in range(self.blocks):
            stream = self.run_block(stream, visit, block)
        return visit(UNEMBEDDING, visit(FINAL_NORM, stream))
