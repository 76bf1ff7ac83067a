"""Paths in a small graph. It is written as a user's task would be, and uses nothing of the kit.

A problem lists edges as pairs of letters, and asks for a way from s to t: `sa sc ae cf ei fj it jt :`. A solution names
the nodes after s, as in `a e i t`. The entrance is the first move.
"""

import random
from collections.abc import Iterator, Mapping
from itertools import pairwise, product
from typing import Any

LAYERS = ("s", "abcd", "efgh", "ijkl", "t")
EDGE_CHANCES = (0.75, 0.4, 0.4, 0.5)
"""From each layer to the next."""

Row = Mapping[str, Any]


class Paths:
    format = "paths"
    entrance = r"\b[a-z]\b"

    def generate(self, rng: random.Random) -> Row:
        """A graph in which at least two first moves lead to t."""
        while True:
            layers = zip(pairwise(LAYERS), EDGE_CHANCES, strict=True)
            edges = [a + b for pair, chance in layers for a, b in product(*pair) if rng.random() < chance]
            row = {"problem": " ".join(edges)}
            if len({path[0] for path in self.solutions(row)}) > 1:
                return row

    def correct(self, row: Row, completion: str) -> bool:
        return " ".join(completion.split()) in self.solutions(row)

    def solutions(self, row: Row) -> list[str]:
        return [" ".join(path[1:]) for path in _ways_on(row, "s")]

    def entrances(self, row: Row) -> list[str]:
        return _moves(row, "s")

    def chance(self, row: Row, start: str) -> float:
        """Of a walk that takes a random edge to a new node at each step."""
        path = "s" + "".join(start.split())
        if path.endswith("t") or not (moves := _moves(row, path)):
            return float(self.correct(row, start))
        return sum(self.chance(row, f"{start} {move}") for move in moves) / len(moves)


def _moves(row: Row, path: str) -> list[str]:
    return sorted({edge[1] for edge in row["problem"].split() if len(edge) == 2 and edge[0] == path[-1]} - set(path))


def _ways_on(row: Row, path: str) -> Iterator[str]:
    if path.endswith("t"):
        yield path
        return
    for move in _moves(row, path):
        yield from _ways_on(row, path + move)
