"""A model outside the architecture table. It runs its own forward pass, and the sites are groups of its modules.

One traced pass tells the groups apart. In a block, attention is all that runs up to the last module that is handed the
cache, and whatever then reads that module's output directly. So a recurrent layer counts as attention. The rest of the
block is its MLP. Either may be empty.
"""

import inspect
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from entrance_lens.errors import InputError
from entrance_lens.models.architectures import multiplier, short_context
from entrance_lens.models.parts import Network, Readout, Unit, first_output, with_children, with_forward
from entrance_lens.models.sites import EMBEDDING, FINAL_NORM, INSIDE, UNEMBEDDING, Site


class Modules(Unit):
    """Some children of one parent, by their names there, in the order in which they run."""

    output = "down_proj"
    """The projection that reads a dense MLP's neurons."""

    def __init__(self, parent: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        for name in names:
            self.add_module(name, parent.get_submodule(name))

    @property
    def module(self) -> nn.Module | None:
        """The dense MLP among them."""
        return next((child for child in self.children() if hasattr(child, self.output)), None)


@dataclass(frozen=True, eq=False)
class OwnNetwork(Network):
    body: Any
    """The model without its unembedding."""
    blocks_name: str
    residual_scale: float

    def check(self, site: Site) -> None:
        if site.part in (*INSIDE["attention"], "mlp_input"):
            raise InputError(
                f"The model has no site {site}: the type '{self.body.config.model_type}' runs its own forward pass, "
                "which shows nothing inside attention and gives no branch an input of its own."
            )
        super().check(site)

    def spread(self, devices: Sequence[torch.device]) -> Network:
        """A block's cache goes with its weights. The buffers that belong to no site go to the first device."""
        in_sites = {module for unit in self.units.values() for module in unit.modules()}
        for module in set(self.body.modules()) - in_sites:
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(devices[0]))
        return super().spread(devices)

    def new_cache(self) -> Cache:
        return DynamicCache(config=self.body.config)

    def run(
        self, ids: Tensor, mask: Tensor | None, cache: Cache | None, children: Mapping[str, nn.Module] = {}
    ) -> Tensor:
        """The final norm's output, with these children in place of the body's own. A mask marks padding on the left."""
        positions = None if mask is None else (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        given = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache, "cache_params": cache}
        taken = inspect.signature(self.body.forward).parameters
        arguments = {name: value for name, value in given.items() if name in taken}
        return with_children(self.body, **children)(input_ids=ids, use_cache=cache is not None, **arguments)[0]


def modules_of(network: Network, site: Site, **twins: nn.Module) -> dict[str, nn.Module]:
    """A site's modules, or these twins of them. They take and return tensors on the stream's device."""
    unit = network.units[site]
    modules = twins or dict(unit.named_children())
    if unit.away in (None, network.device):
        return modules

    def run_away(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output = module(*_moved(args, unit.away), **{key: _moved(value, unit.away) for key, value in kwargs.items()})
        return _moved(output, network.device)

    return {name: with_forward(module, partial(run_away, module)) for name, module in modules.items()}


def _moved(values: Any, device: torch.device | None) -> Any:
    """Modules write to a cache, and to a dict of keys that later blocks share. So those stay the same objects."""
    if isinstance(values, tuple | list):
        return tuple(_moved(value, device) for value in values)
    if isinstance(values, MutableMapping):
        values.update({key: _moved(value, device) for key, value in values.items()})
    return values.to(device) if isinstance(values, Tensor) else values


class _Call(NamedTuple):
    name: str
    given: object
    output: object
    has_cache: bool


def own_network(model: Any) -> OwnNetwork:
    lists = {path: module for path, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    path = next(path for path, modules in lists.items() if len(modules) == model.config.num_hidden_layers)
    body_path, _, blocks_name = path.rpartition(".")
    body = model.get_submodule(body_path)
    blocks = lists[path]
    if model._supports_sdpa and not getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("sdpa")  # It needs no table of all scores, but has no cap on them.
    network = OwnNetwork(
        {},
        blocks=len(blocks),
        heads=getattr(model.config, "num_attention_heads", 1),
        parallel=False,
        max_positions=short_context(model.config),
        short_context=None,
        dtype=model.dtype,
        device=model.device,
        body=body,
        blocks_name=blocks_name,
        residual_scale=multiplier(model.config, "residual"),
    )
    of_body, *of_blocks = _traced(network, [body, *blocks])
    last_block = next(place for place, call in enumerate(of_body) if call.name == "last block")
    after_blocks = [call.name for call in of_body[last_block + 1 :]]
    before_blocks = [
        name
        for name, child in body.named_children()
        if name not in (blocks_name, *after_blocks) and list(child.parameters())
    ]
    network.units[EMBEDDING] = Modules(body, before_blocks)
    for index, (block, calls) in enumerate(zip(blocks, of_blocks, strict=True)):
        attention = _attention_among(calls)
        others = [name for name, _ in block.named_children() if name not in attention]
        network.units[Site("attention", index)] = Modules(block, attention)
        network.units[Site("mlp", index)] = Modules(block, others)
    network.units[FINAL_NORM] = Readout(nn.Sequential(*map(body.get_submodule, after_blocks)))
    network.units[UNEMBEDDING] = Readout.of_logits(model)
    return network


def _traced(network: OwnNetwork, parents: Sequence[nn.Module]) -> list[list[_Call]]:
    """For each parent, the calls of its children. The first parent is the body, and the last is the last block."""
    traces: list[list[_Call]] = [[] for _ in parents]

    def note(calls: list[_Call], name: str, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        given = [*args, *kwargs.values()]
        calls.append(_Call(name, given[0], first_output(output), any(isinstance(value, Cache) for value in given)))

    watched = [
        (calls, *child) for calls, parent in zip(traces, parents, strict=True) for child in parent.named_children()
    ]
    with ExitStack() as hooks:
        for calls, name, child in [*watched, (traces[0], "last block", parents[-1])]:
            hooks.enter_context(child.register_forward_hook(partial(note, calls, name), with_kwargs=True))
        network.run(torch.zeros(1, 2, dtype=torch.long, device=network.device), None, network.new_cache())
    return traces


def _attention_among(calls: Sequence[_Call]) -> list[str]:
    """A module that the block runs twice, such as a dropout, is left to the MLP."""
    names = [call.name for call in calls]
    end = max((place + 1 for place, call in enumerate(calls) if call.has_cache), default=0)
    while 0 < end < len(calls) and calls[end].given is calls[end - 1].output and names.count(names[end]) == 1:
        end += 1
    return names[:end]
