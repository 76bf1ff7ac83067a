"""Solvable Countdown problems, drawn from a format's problem space.

A hash of its numbers and target puts each problem in the training or the held-out split for good, so no
seed can make a study meet a problem that a recipe trained on.
"""

import hashlib
import itertools
import random
from collections.abc import Iterator

from entrance_lens.tasks.countdown import Countdown, Puzzle

HELD_OUT_ONE_IN = 11
LISTABLE_SPACE = 250_000
DRAWS_PER_PROBLEM = 5_000


def is_held_out(problem: Puzzle) -> bool:
    digest = hashlib.sha256(repr((sorted(problem.numbers), problem.target)).encode()).digest()
    return int.from_bytes(digest[:8]) % HELD_OUT_ONE_IN == 0


def held_out(task: Countdown, at_most: int, seed: int) -> list[Puzzle]:
    """A smaller count gives the start of the same list."""
    return list(itertools.islice(held_out_problems(task, at_most, seed), at_most))


def held_out_problems(task: Countdown, wanted: int, seed: int) -> Iterator[Puzzle]:
    """The search gives up after a number of draws that grows with how many are wanted."""
    candidates = _candidates(task, random.Random(seed), wanted * DRAWS_PER_PROBLEM)
    return (problem for problem in candidates if is_held_out(problem) and task.texts(problem))


def training_candidates(task: Countdown, seed: int) -> Iterator[Puzzle]:
    """Problems of the training split in random order, solvable or not."""
    return (p for p in _candidates(task, random.Random(seed), LISTABLE_SPACE) if not is_held_out(p))


def _candidates(task: Countdown, rng: random.Random, draws: int) -> Iterator[Puzzle]:
    """Problems in random order, no two with the same numbers and target."""
    space = task.format.problems
    numbers = range(space.numbers[0], space.numbers[1] + 1)
    targets = range(space.targets[0], space.targets[1] + 1)
    if sum(len(numbers) ** size for size in space.sizes) * len(targets) <= LISTABLE_SPACE:
        hands = [h for size in space.sizes for h in itertools.combinations_with_replacement(numbers, size)]
        listed = list(itertools.product(hands, targets))
        drawn = iter(rng.sample(listed, len(listed)))
    else:
        drawn = (
            (tuple(sorted(rng.choices(numbers, k=rng.choice(space.sizes)))), rng.choice(targets)) for _ in range(draws)
        )
    seen = set()
    for hand, target in drawn:
        if (hand, target) not in seen:
            seen.add((hand, target))
            yield task.pose(hand if space.ascending else rng.sample(hand, len(hand)), target)
