"""Sites: the places in a network that can be recorded or edited."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, get_args

from entrance_lens.errors import InputError

Part = Literal[
    "embedding",
    "attention",
    "queries",
    "keys",
    "values",
    "rotated_queries",
    "rotated_keys",
    "pattern",
    "head",
    "heads",
    "middle",
    "mlp_input",
    "neurons",
    "mlp",
    "residual",
    "final_norm",
    "unembedding",
]


@dataclass(frozen=True)
class Site:
    """A part of a block, or the embedding, final norm or unembedding. Its activation is its output.

    Attention and MLP are whole residual branches with their norms. The residual is the stream after the
    block, and the middle the stream after its attention. A head is one query head's values, before the output
    projection, and `heads` is all of a block's, side by side. The unembedding gives the logits.

    Queries, keys and values are what their projections write, with the heads side by side. The rotated ones are what
    attention multiplies. An MLP's input is the stream as that MLP alone reads it, before its norm.

    The neurons are what an MLP's output projection reads. A pattern is a block's attention weights, as
    [token, head, position of the key]. `score` and `sweep` take patterns, and `sample` does not.

    Args:
        part: One of `embedding`, `attention`, `queries`, `keys`, `values`, `rotated_queries`, `rotated_keys`,
            `pattern`, `head`, `heads`, `middle`, `mlp_input`, `neurons`, `mlp`, `residual`, `final_norm` and
            `unembedding`.
        block: The block's number, from 0, for a part inside one.
        head: The query head's number, for the part `head`.
        tokens_only: Set when the site is made from a TransformerLens name. Leave it out.

    >>> str(Site("head", block=3, head=1))
    'blocks.3.head.1'
    """

    part: Part
    block: int | None = None
    head: int | None = None
    tokens_only: bool = field(default=False, compare=False, repr=False)
    """Whether it was named as the token embedding, which is the embedding only where positions are not learned."""

    def __post_init__(self) -> None:
        if self.part not in get_args(Part):
            raise InputError(f"No part is called '{self.part}'. The parts are: {', '.join(get_args(Part))}.")
        in_block = self.part not in ("embedding", "final_norm", "unembedding")
        if in_block != (self.block is not None) or (self.part == "head") != (self.head is not None):
            takes = "a block and a head" if self.part == "head" else "a block" if in_block else "no block"
            raise InputError(f"A site of the part '{self.part}' takes {takes}.")

    @property
    def table_block(self) -> int:
        """Its block in a table, where the parts outside the blocks have -1."""
        return -1 if self.block is None else self.block

    def __str__(self) -> str:
        if self.block is None:
            return self.part
        return f"blocks.{self.block}.{self.part}" + ("" if self.head is None else f".{self.head}")


EMBEDDING = Site("embedding")
FINAL_NORM = Site("final_norm")
UNEMBEDDING = Site("unembedding")
INSIDE: dict[Part, tuple[Part, ...]] = {
    "attention": ("queries", "keys", "values", "rotated_queries", "rotated_keys", "pattern", "head", "heads"),
    "mlp": ("mlp_input", "neurons"),
}
"""The parts that lie within each branch."""


HOOK_NAMES: dict[Part, tuple[str, ...]] = {
    "embedding": ("hook_embed", "embed.hook_out"),
    "queries": ("attn.hook_q",),
    "keys": ("attn.hook_k",),
    "values": ("attn.hook_v",),
    "rotated_queries": ("attn.hook_rot_q",),
    "rotated_keys": ("attn.hook_rot_k",),
    "pattern": ("attn.hook_pattern",),
    "heads": ("attn.hook_z",),
    "attention": ("hook_attn_out",),
    "middle": ("hook_resid_mid",),
    "mlp_input": ("hook_mlp_in",),
    "neurons": ("mlp.hook_post",),
    "mlp": ("hook_mlp_out",),
    "residual": ("hook_resid_post", "hook_out"),
    "final_norm": ("ln_final.hook_out", "unembed.hook_in"),
    "unembedding": ("hook_unembed", "unembed.hook_out"),
}
"""TransformerLens's names for each part, after `blocks.N.` inside a block."""
BLOCK_INPUT = ("hook_resid_pre", "hook_in")


def as_site(name: Site | str) -> Site:
    """From a TransformerLens hook name, or from a site's own.

    >>> as_site("blocks.3.hook_resid_pre") == as_site("blocks.2.residual") == Site("residual", 2)
    True
    """
    if isinstance(name, Site):
        return name
    number, rest, head = re.findall(r"^(?:blocks\.([0-9]+)\.)?(.*?)(?:\.([0-9]+))?$", name, re.DOTALL)[0]
    block = int(number) if number else None
    if block is not None and rest in BLOCK_INPUT and not head:
        return stream_after(block - 1)
    for part in get_args(Part):
        if rest == part or rest in HOOK_NAMES.get(part, ()):
            return Site(part, block, int(head) if head else None, rest in HOOK_NAMES["embedding"])
    known = ", ".join([BLOCK_INPUT[0], *(names[0] for names in HOOK_NAMES.values())])
    raise InputError(f"No site is called '{name}'. The TransformerLens hooks that are sites end in: {known}.")


def as_sites(names: Iterable[Site | str] | Site | str) -> tuple[Site, ...]:
    return (as_site(names),) if isinstance(names, Site | str) else tuple(map(as_site, names))


def stream_after(block: int) -> Site:
    """The embedding is the stream after block -1."""
    return Site("residual", block) if block >= 0 else EMBEDDING


@cache
def block_sites(block: int) -> tuple[Site, ...]:
    """Attention, middle, MLP and residual."""
    return tuple(Site(part, block) for part in ("attention", "middle", "mlp", "residual"))


def branches(blocks: Iterable[int]) -> tuple[Site, ...]:
    """The attention and MLP of these blocks, which between them hold all of the blocks' weights.

    Args:
        blocks: Their numbers, from 0.
    """
    return tuple(site for block in blocks for site in (Site("attention", block), Site("mlp", block)))
