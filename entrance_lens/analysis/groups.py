"""The rows and columns of a map: groups and windows of blocks, and kinds of position."""

import itertools
import re

import numpy as np
import pandas as pd

from entrance_lens.errors import InputError
from entrance_lens.tasks import roles
from entrance_lens.tasks.roles import Role

Group = tuple[int, ...]
"""Block numbers. With none, it is the embedding and the readout."""
OUTSIDE: Group = ()
THIRDS, EACH_BLOCK = "thirds", "blocks"
PROMPT, PREAMBLE, ENTRANCE, RETRY, AFTER = "prompt", "preamble", "entrance", "retry", "after"
POSITION_NAMES = {
    PROMPT: "the prompt",
    Role.FIRST_TOKEN.value: "the first token",
    PREAMBLE: "the preamble",
    ENTRANCE: "the entrance",
    Role.FIRST_ATTEMPT.value: "rest of the first attempt",
    Role.RETRY_OR_STOP.value: "the choice to retry or stop",
    RETRY: "a retry's opening",
    Role.LATER_ATTEMPT.value: "rest of the retries",
    Role.ANSWER.value: "the answer",
    AFTER: "after the entrance",
    "all": "all positions",
}
"""In the text's order. `after` is for a finite format, or an entrance that a pattern finds."""
POSITION_MEANINGS: dict[str, str] = {
    PROMPT: "Reading the prompt. Nothing is chosen there, and it acts on what is written later.",
    Role.FIRST_TOKEN: "The first token that the model writes.",
    PREAMBLE: "What is written before the first attempt begins.",
    ENTRANCE: "The opening of the first attempt.",
    Role.FIRST_OPERAND: "The first thing that a solution chooses, such as its first number.",
    Role.BOUNDARY: "Another digit of the first number or else the operator, as after 4 when 4 and 45 are both given.",
    Role.FIRST_OPERATOR: "The operator that follows the first number.",
    Role.FIRST_ATTEMPT: "The first attempt after its opening.",
    Role.RETRY_OR_STOP: "Between attempts, where the model judges one and goes on or answers.",
    RETRY: "The opening of any attempt after the first.",
    Role.LATER_ATTEMPT: "Those attempts after their openings.",
    Role.ANSWER: "The final answer.",
    AFTER: "All that follows the entrance.",
    Role.SECOND_OPENING: "The number and operator that open the second calculation.",
    Role.LATER_CHOICE: "Any other number or operator that the model is free to choose.",
    Role.COMPUTED: "The result of a calculation, which leaves no choice.",
    Role.OTHER: "Equals signs, separators, and any text that has no other role.",
}
"""Of a map's columns, which are kinds of position or, in an exact map, single roles."""
_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")
PAPER_DEPTH = (0.56, 0.80)


def layer_groups(setting: str, blocks: int) -> list[Group]:
    """Every layer is in exactly one group. Blocks that the setting leaves out make one group more.

    >>> layer_groups("thirds", 7)
    [(0, 1, 2), (3, 4), (5, 6), ()]
    >>> layer_groups("2-3, 5", 7)
    [(2, 3), (5,), (0, 1, 4, 6), ()]
    """
    if setting in (THIRDS, EACH_BLOCK):
        return [*divided(tuple(range(blocks)), 3 if setting == THIRDS else blocks), OUTSIDE]
    groups = [_read_range(text, blocks) for text in re.split(r"[,;\s]+", re.sub(r"\s*[-–]\s*", "-", setting)) if text]
    named = [block for group in groups for block in group]
    if twice := [block for block in named if named.count(block) > 1]:
        raise InputError(f"The groups '{setting}' have block {twice[0]} twice. A block can be in one group only.")
    rest = tuple(block for block in range(blocks) if block not in named)
    return [*groups, *([rest] if rest else []), OUTSIDE]


def _read_range(text: str, blocks: int) -> Group:
    if not (ends := _RANGE.fullmatch(text)):
        raise InputError(f"'{text}' is no group of blocks. Give `thirds`, `blocks`, or ranges such as 0-9,10-19.")
    first = int(ends[1])
    last = int(ends[2] or ends[1])
    if not first <= last < blocks:
        raise InputError(f"The group '{text}' is no range of this model's blocks, which are 0 to {blocks - 1}.")
    return tuple(range(first, last + 1))


def holds(group: Group, block: int | None) -> bool:
    """Whether a site of this block is in the group. The embedding and the readout have no block."""
    return group == OUTSIDE if block is None else block in group


def position_of(role: str) -> str:
    """
    >>> [position_of(role) for role in ("first_operator", "retry", "computed")]
    ['entrance', 'retry', 'after']
    """
    return ENTRANCE if role in roles.ENTRANCE else str(role) if role in POSITION_NAMES else AFTER


def place_in_the_text(position: str) -> tuple[int, int]:
    """For sorting positions, or the roles within them."""
    within = roles.ROLES.index(Role(position)) if position in roles.ROLES else 0
    return list(POSITION_NAMES).index(position_of(position)), within


def divided(group: Group, parts: int) -> list[Group]:
    """Into parts of near equal size, or into single blocks if there are too few."""
    return [tuple(part.tolist()) for part in np.array_split(group, min(parts, len(group)))]


def group_name(group: Group) -> str:
    """
    >>> [group_name(group) for group in [(3,), (0, 7), OUTSIDE]]
    ['block 3', 'blocks 0, 7', 'embedding and readout']
    """
    if group == OUTSIDE:
        return "embedding and readout"
    runs = [[block for _, block in run] for _, run in itertools.groupby(enumerate(group), lambda at: at[1] - at[0])]
    ranges = ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{'blocks' if len(group) > 1 else 'block'} {ranges}"


def with_its_depth(group: Group, blocks: int) -> str:
    """Blocks are numbered from 0, so a number alone misleads.

    >>> with_its_depth((5,), 6), with_its_depth((4,), 6)
    ('block 5, the last', 'block 4 (the blocks are 0 to 5)')
    """
    if group == OUTSIDE:
        return f"the {group_name(group)}"
    if group == (blocks - 1,):
        return f"{group_name(group)}, the last"
    return f"{group_name(group)} (the blocks are 0 to {blocks - 1})"


def thirds(blocks: int) -> dict[str, range]:
    """Early, middle and late windows of equal size.

    >>> thirds(28)
    {'early': range(0, 9), 'middle': range(9, 18), 'late': range(19, 28)}
    """
    size = max(1, round(blocks / 3))
    starts = {"early": 0, "middle": (blocks - size) // 2, "late": blocks - size}
    return {name: range(start, start + size) for name, start in starts.items()}


def sliding_windows(blocks: int) -> list[range]:
    """The thirds, and the windows of their size that lie halfway between them."""
    early, middle, late = thirds(blocks).values()
    starts = {0, middle.start // 2, middle.start, (middle.start + late.start + 1) // 2, late.start}
    return [range(start, start + len(early)) for start in sorted(starts)]


def paper_windows(blocks: int) -> dict[str, range]:
    """The paper's window at the same relative depth, and two earlier ones of its size.

    >>> paper_windows(36)
    {'first': range(0, 9), 'preceding': range(11, 20), 'paper': range(20, 29)}
    """
    start = min(round(PAPER_DEPTH[0] * blocks), blocks - 1)
    size = max(1, round(PAPER_DEPTH[1] * blocks) - start)
    starts = {"first": 0, "preceding": max(0, start - size), "paper": start}
    return {name: range(first, first + size) for name, first in starts.items()}


def layers_of(table: pd.DataFrame) -> pd.Series:
    """From the columns `part` and `block`. A layer is a block's number as text, or a part outside the blocks."""
    return table["block"].astype(str).where(table["block"] >= 0, table["part"])
