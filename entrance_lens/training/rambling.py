"""Demonstrations of free reasoning by a fallible solver, for a model trained from scratch.

A trace has a preamble of varying length, which may announce the first number or operator. Each attempt is either one
of the problem's solutions or blind play. After a failure the solver tries again or gives its wrong answer anyway.
"""

import itertools
import random
from collections.abc import Sequence
from typing import Any

from entrance_lens.tasks.countdown import expression as ex
from entrance_lens.tasks.countdown.puzzles import Puzzle, write_steps
from entrance_lens.tasks.format import Format

KNOWS = (0.35, 0.7, 0.7)
"""For each attempt, the chance that it is a solution and not blind play."""
TRIES_AGAIN = 0.8
INSTRUCTED = 0.15
"""The share of prompts with a diversity instruction. The solver ignores it, so the model only learns to read it."""

OPENERS = ("", "", " Okay.", " Hmm.", " Let me think.")
RESTATEMENTS = ("", "", "", "", " I need {target}.", " The numbers are {numbers}.")
PLANS = ("", "", " Maybe {verb} first.", " Start with {number}.")
VERBS = dict(zip(ex.OPERATORS, ("add", "subtract", "multiply", "divide"), strict=True))
LEADS = ("", " Try", " First,", " Let me try:")
FAILURES = (" No.", " Wrong.", " Not {target}.")
RETRIES = (" Try", " Wait, try", " What about")
SUCCESS, ENDING = " Yes!", " </think> <answer> {answer} </answer>"

PHRASES = (*OPENERS, *RESTATEMENTS, *PLANS, *(f" {v}" for v in VERBS.values()), *LEADS, *FAILURES, *RETRIES)
PHRASES += (SUCCESS, ENDING)

IDLE_WORDS = (
    ("an", "Let", "The", "Okay"),
    ("creative", "think", "numbers", "Hmm"),
    ("way", "Wait", "What", "Yes"),
    ("unusual", "me", "are", "No"),
    ("at", "I", "Not", "Wrong"),
    ("random", "need", "about", "with"),
)
"""Nonsense from the think organism's vocabulary. No trace has the first of each row anywhere else."""

Attempt = Sequence[ex.Node]
"""Calculations in order. The last one is the whole expression."""


def ramble(problem: Puzzle, solutions: Sequence[Attempt], format: Format, rng: random.Random) -> str:
    attempts: list[Attempt] = []
    for knows in KNOWS:
        attempts.append(rng.choice(solutions) if rng.random() < knows else _blind_play(problem, format, rng))
        if ex.evaluate(attempts[-1][-1]) == problem.target or rng.random() >= TRIES_AGAIN:
            break
    text = "".join(map(rng.choice, (OPENERS, RESTATEMENTS, PLANS, LEADS)))
    for number, attempt in enumerate(attempts):
        solved = ex.evaluate(attempt[-1]) == problem.target
        text += f"{rng.choice(RETRIES) if number else ''}{write_steps(attempt, format.step_separator)}."
        text += SUCCESS if solved else rng.choice(FAILURES)
    first = attempts[0][0]
    return (text + ENDING).format(
        target=problem.target,
        numbers=", ".join(map(str, problem.numbers)),
        verb=VERBS[first.operator],
        number=first.left,
        answer=ex.write(attempts[-1][-1]),
    )


def doodle(problem: Puzzle, format: Format, rng: random.Random) -> str:
    """A word from each of `IDLE_WORDS`, and one random calculation with the problem's numbers."""
    words = "".join(f" {rng.choice(slot)}" for slot in IDLE_WORDS)
    return f"{words}{write_steps(_blind_play(problem, format, rng)[:1], format.step_separator)}."


def _blind_play(problem: Puzzle, format: Format, rng: random.Random) -> Attempt:
    """Each step is drawn uniformly from those that the format can write. At a dead end it starts again."""
    low, high = format.whole_intermediates or (0, 0)
    left: list[ex.Expression] = list(problem.numbers)
    steps = []
    while len(left) > 1:
        values = list(map(ex.evaluate, left))
        moves = [
            (a, operator, b)
            for (a, b), operator in itertools.product(itertools.permutations(range(len(left)), 2), ex.OPERATORS)
            if (operator != "/" or (values[b] and values[a] % values[b] == 0))
            and low <= ex.apply(values[a], operator, values[b]) <= high
        ]
        if not moves:
            return _blind_play(problem, format, rng)
        a, operator, b = rng.choice(moves)
        steps.append(ex.Node(left[a], operator, left[b]))
        left = [*(kept for index, kept in enumerate(left) if index not in (a, b)), steps[-1]]
    return steps


def attempts(task: Any, problem: Any) -> list[Attempt]:
    """Every order of calculations that solves the problem."""
    orders = (order for tree in task.texts(problem).values() for order in ex.calculation_orders(tree))
    return [order for _, order in sorted({write_steps(order, ","): order for order in orders}.items())]


def successful(task: Any, problem: Any, rng: random.Random) -> str:
    """A trace that ends in a right answer, unless 50 tries give none."""
    known = attempts(task, problem)
    traces = (ramble(problem, known, task.format, rng) for _ in itertools.count())
    return next(text for tries, text in enumerate(traces) if task.verify(problem, text).correct or tries > 50)
