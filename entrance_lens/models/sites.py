"""Sites: the places in a network that can be recorded or edited."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from entrance_lens.errors import InputError

Part = Literal["embedding", "attention", "head", "mlp", "residual", "final_norm", "unembedding"]


@dataclass(frozen=True)
class Site:
    """A part of a block, or the embedding, final norm or unembedding. Its activation is its output.

    Attention and MLP are whole residual branches with their norms. The residual is the stream after the
    block. A head is one query head's values, before the output projection. The unembedding gives the logits.

    >>> str(Site("head", block=3, head=1))
    'blocks.3.head.1'
    """

    part: Part
    block: int | None = None
    head: int | None = None

    def __post_init__(self) -> None:
        if self.part not in get_args(Part):
            raise InputError(f"No part is called '{self.part}'. The parts are: {', '.join(get_args(Part))}.")
        in_block = self.part in ("attention", "head", "mlp", "residual")
        if in_block != (self.block is not None) or (self.part == "head") != (self.head is not None):
            takes = "a block and a head" if self.part == "head" else "a block" if in_block else "no block"
            raise InputError(f"A site of the part '{self.part}' takes {takes}.")

    def __str__(self) -> str:
        if self.block is None:
            return self.part
        return f"blocks.{self.block}.{self.part}" + ("" if self.head is None else f".{self.head}")


EMBEDDING = Site("embedding")
FINAL_NORM = Site("final_norm")
UNEMBEDDING = Site("unembedding")


def branches(blocks: Iterable[int]) -> tuple[Site, ...]:
    """The attention and MLP of these blocks, which between them hold all of the blocks' weights."""
    return tuple(site for block in blocks for site in (Site("attention", block), Site("mlp", block)))
