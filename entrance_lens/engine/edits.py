"""Edits: frozen values that say what changes in a run. Pass any number of them to `sample` or `score`.

Weight edits are applied first. At a site, module swaps come next, and activation patches and hooks last,
in the order given. No edit touches a checkpoint's own weights or modules. A site may be given by its TransformerLens
name, and a donor as anything that `load_checkpoint` takes.

`positions` narrows an edit or a record to single tokens. 0 is the prompt's first token, and the count runs on into the
completion. A negative one counts back from the prompt's end, so -1 is the token that predicts the first written one.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from entrance_lens.engine.prompts import Prompt
from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint, Model, as_checkpoint
from entrance_lens.models.sites import UNEMBEDDING, Site, as_sites
from entrance_lens.tasks.roles import ROLES, Role

Sites = Sequence[Site] | Any
"""Sites or their names, or just one."""
Positions = Sequence[int] | int | None


class _Lenient:
    """Turns names into sites, and models into checkpoints, when the value is made."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "sites":
                object.__setattr__(self, name, as_sites(value))
            elif name == "positions" and value is not None:
                object.__setattr__(self, name, _as_positions(value))
            elif name in ("donor", "checkpoint") and not isinstance(value, Tensor | OtherPrompt | None):
                object.__setattr__(self, name, as_checkpoint(value))


def _as_positions(given: Any) -> tuple[int, ...]:
    positions = np.atleast_1d(given)
    if positions.ndim != 1 or positions.dtype.kind not in "iu":
        raise InputError(f"Positions are one or more whole numbers, such as -1 or [3, 4]. Got {given!r}.")
    return tuple(positions.tolist())


def at_positions(wanted: Positions, positions: Any, prompt_lengths: Any) -> Any:
    """Which of these tokens are wanted, from each one's position and its prompt's length, as arrays or tensors."""
    if wanted is None:
        return positions >= 0
    return reduce(operator.or_, (positions == (p if p >= 0 else prompt_lengths + p) for p in _as_positions(wanted)))


@dataclass(frozen=True, eq=False)
class OtherPrompt(_Lenient):
    """A donor's run on another prompt of as many tokens, followed by the recipient's continuation.

    Args:
        checkpoint: The donor.
        prompt: What it reads in place of the recipient's prompt.
    """

    checkpoint: Checkpoint | Model
    prompt: Prompt


@dataclass(frozen=True, eq=False)
class ActivationPatch(_Lenient):
    """At these roles, the sites take the value that they have in the donor's own run on the same tokens.

    Args:
        donor: Another checkpoint, an `OtherPrompt`, or one vector for every token.
        sites: Sites or their TransformerLens names, or just one.
        roles: It acts where the next token has one of these roles. By default, everywhere.
        positions: Narrows it to single tokens: 0 is the prompt's first, and -1 its last.
    """

    donor: Checkpoint | Model | OtherPrompt | Float[Tensor, " width"]
    sites: Sites
    roles: Sequence[Role] = ROLES
    strength: float | Tensor = 1.0
    """The share of the way to the donor's value, or one for each feature. Scores are differentiable in a tensor."""
    subspace: Float[Tensor, "direction width"] | None = None
    """Independent directions. If given, only the component in their span is patched."""
    positions: Positions = None
    prompts: range | None = None
    """Narrows it to these of the call's prompts, so that several interventions can share a batch."""


class HookTokens(NamedTuple):
    """The tokens whose activations a hook is handed, row by row.

    Args:
        positions: Counted from the prompt's first token.
        ids: The tokens that are read.
    """

    positions: Int[Tensor, " token"]
    ids: Int[Tensor, " token"]
    roles: Int[Tensor, " token"]
    """Indices into `ROLES`."""
    prompts: Int[Tensor, " token"]
    """Indices into the call's prompts or trees."""
    donor: Float[Tensor, "token *width"] | None
    """The site's value in the donor's own run on the same tokens, if the hook has a donor."""
    samples: Int[Tensor, " token"] | None
    """At the final norm and the unembedding in `sample`: how many samples share the token."""


@dataclass(frozen=True, eq=False)
class Hook(_Lenient):
    """At these roles, `function(activation, site)` gives the sites' new value, or None to leave it.

    The activation is `[token, width]`. It holds tokens of many samples, and one for all samples that agree so far, so
    the function should treat each token by itself. It gets a copy, which it may change in place.

    With `sees_tokens`, or a `donor`, the function takes a third argument, its `HookTokens`.

    Args:
        function: Your own.
        sites: Sites or their TransformerLens names, or just one.
        roles: It acts where the next token has one of these roles. By default, everywhere.
        positions: Narrows it to single tokens: 0 is the prompt's first, and -1 its last.
        donor: A checkpoint that runs beside this one, for the function to read.
        sees_tokens: Whether the function takes its third argument although there is no donor.

    Example:
        Hook(lambda own, site, tokens: (own + tokens.donor) / 2, "blocks.3.hook_resid_post", donor=base)
    """

    function: Callable[..., Tensor | None]
    sites: Sites
    roles: Sequence[Role] = ROLES
    positions: Positions = None
    donor: Checkpoint | Model | OtherPrompt | None = None
    sees_tokens: bool = False


@dataclass(frozen=True, eq=False)
class ModuleSwap(_Lenient):
    """At these roles, the donor's modules run on the recipient's stream in place of its own.

    The donor's attention keeps keys and values of its own, made from that stream at every position.

    Args:
        donor: A loaded checkpoint, or anything that `load_checkpoint` takes.
        sites: Those with weights: attention, MLP, embedding, final norm or unembedding.
        roles: It acts where the next token has one of these roles. By default, everywhere.
        positions: Narrows it to single tokens: 0 is the prompt's first, and -1 its last.
    """

    donor: Checkpoint | Model
    sites: Sites
    roles: Sequence[Role] = ROLES
    positions: Positions = None


@dataclass(frozen=True, eq=False)
class Gates(_Lenient):
    """Partial module swaps: a site's output is (1 - g) own + g donor's. Scores are differentiable in g.

    Args:
        donor: A loaded checkpoint, or anything that `load_checkpoint` takes.
        sites: Those with weights, as for a `ModuleSwap`.
        values: The g for each prompt of the call, site and role, in the order of `ROLES`.
    """

    donor: Checkpoint | Model
    sites: Sites
    values: Float[Tensor, "prompt site role"]


@dataclass(frozen=True, eq=False)
class WeightBlend(_Lenient):
    """The sites' weights become own + alpha (donor's - own). Tied weights move together.

    Args:
        donor: A loaded checkpoint, or anything that `load_checkpoint` takes.
        sites: Those with weights, as for a `ModuleSwap`.
        alpha: The share of the way to the donor's weights.
    """

    donor: Checkpoint | Model
    sites: Sites
    alpha: float = 1.0


@dataclass(frozen=True, eq=False)
class LowRankBlend(WeightBlend):
    """A `WeightBlend` along only the top singular directions of each matrix's difference. Vectors stay as they are.

    Args:
        donor: A loaded checkpoint, or anything that `load_checkpoint` takes.
        sites: Those with weights, as for a `ModuleSwap`.
        alpha: The share of the way to the donor's weights.
        rank: How many directions of each matrix move.
    """

    rank: int = 1
    seed: int | None = None
    """With one, it is the control: the same singular values, in random directions."""


@dataclass(frozen=True, eq=False)
class NeuronSwap(WeightBlend):
    """A `WeightBlend` of only the weights that make and read these neurons of the MLPs."""

    neurons: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class RandomShift(_Lenient):
    """A blend's control: each weight tensor moves as far as that `WeightBlend` would move it, in a random direction.

    Args:
        donor: A loaded checkpoint, or anything that `load_checkpoint` takes.
        sites: Those with weights, as for a `ModuleSwap`.
        alpha: The share of the way to the donor's weights.
        seed: Chooses the direction.
    """

    donor: Checkpoint | Model
    sites: Sites
    alpha: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Temperature:
    """At these roles, this temperature replaces the run's.

    Args:
        value: Above 0.
        roles: It acts where the next token has one of these roles. By default, everywhere.
    """

    value: float
    roles: Sequence[Role] = ROLES
    prompts: range | None = None
    """Narrows it to these of the call's prompts."""


@dataclass(frozen=True)
class ForcedPrefix:
    """Every completion starts with this text, with probability 1.

    Args:
        text: One text for all prompts, or a list with a text or a tuple of token ids for each.
    """

    text: str | Sequence[str | tuple[int, ...]]


SiteEdit = ActivationPatch | Hook | ModuleSwap | Gates | WeightBlend | RandomShift
Edit = SiteEdit | Temperature | ForcedPrefix


def logit_mix(donor: Model, alpha: float = 1.0, roles: Sequence[Role] = ROLES) -> ActivationPatch:
    """At these roles, the logits are (1 - alpha) own + alpha donor's.

    Args:
        donor: A loaded checkpoint, or anything that `load_checkpoint` takes.
        alpha: The donor's share.
        roles: It acts where the next token has one of these roles. By default, everywhere.
    """
    return ActivationPatch(donor, [UNEMBEDDING], roles, strength=alpha)


@dataclass(frozen=True)
class Record(_Lenient):
    """The activations to keep: these sites' outputs, after edits, at positions of these roles.

    Args:
        sites: Sites or their TransformerLens names, or just one.
        roles: Those of the positions to keep. By default, all.
        positions: Narrows it to single tokens: 0 is the prompt's first, and -1 its last.
    """

    sites: Sites = ()
    roles: Sequence[Role] = ROLES
    positions: Positions = None


def differs_by_prompt(edit: Edit) -> bool:
    """Whether it may act differently on tokens that several prompts share, which are then computed for each."""
    sees_prompts = isinstance(edit, Hook) and (edit.sees_tokens or edit.donor is not None)
    is_narrowed = any(getattr(edit, field, None) is not None for field in ("positions", "prompts"))
    return isinstance(edit, Gates) or sees_prompts or is_narrowed


def in_its_prompts(edit: Edit, places: Any) -> Any:
    """Which of these places among the call's prompts the edit is for, as an array or a tensor."""
    wanted = getattr(edit, "prompts", None)
    return places >= 0 if wanted is None else (places >= wanted.start) & (places < wanted.stop)


def on_device(edit: Edit, device: torch.device) -> Edit:
    """With its tensors there, so that no step has to copy them."""
    away = {name: value for name, value in vars(edit).items() if isinstance(value, Tensor) and value.device != device}
    moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in away.items()}
    return replace(edit, **moved) if moved else edit
