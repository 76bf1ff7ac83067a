"""Windows of consecutive blocks."""

PAPER_DEPTH = (0.56, 0.80)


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
