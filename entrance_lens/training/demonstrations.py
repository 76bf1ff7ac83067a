"""Examples for the supervised stages: listed solutions, a teacher's samples, preference pairs, and a rambling solver's.

A rambling trace has a preamble of varying length, which may announce the first number or operator. Each attempt is
one of the problem's solutions, or blind play. After a failure the solver tries again or gives its wrong answer anyway.
"""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from entrance_lens.errors import InputError
from entrance_lens.measuring.cases import Case
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.tasks.countdown import expression as ex
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.countdown.puzzles import Puzzle, write_steps
from entrance_lens.tasks.format import Format
from entrance_lens.tasks.task import Enumerable, Problem
from entrance_lens.training.recipe import Stage
from entrance_lens.training.rollouts import Rollout, after_critique, draw
from entrance_lens.training.setting import Setting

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
CONFIDENCES = [f" 0.{tenths}" for tenths in range(1, 10)]


def ramble(problem: Puzzle, solutions: Sequence[Attempt], format: Format, rng: random.Random) -> str:
    """One rambling trace, whose answer may be wrong."""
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


def solving_attempts(task: Any, problem: Any) -> list[Attempt]:
    """Every order of calculations that solves the problem."""
    orders = (order for tree in task.texts(problem).values() for order in ex.calculation_orders(tree))
    return [order for _, order in sorted({write_steps(order, ","): order for order in orders}.items())]


def _successful_trace(task: Any, problem: Any, rng: random.Random) -> str:
    """A trace that ends in a right answer, unless 50 tries give none."""
    known = solving_attempts(task, problem)
    traces = (ramble(problem, known, task.format, rng) for _ in itertools.count())
    return next(text for tries, text in enumerate(traces) if task.verify(problem, text).correct or tries > 50)


class Demonstration(NamedTuple):
    problem: Any
    instruction: str
    completion: str


class Example(NamedTuple):
    prompt: tuple[int, ...]
    completion: tuple[int, ...]


def demonstrations(
    task: Enumerable, problems: Sequence[Problem], count: int, seed: int, shown: int | None = None
) -> list[Demonstration]:
    """Problems are drawn uniformly, and so is each one's solution, from `shown` of them that are fixed beforehand."""
    rng = random.Random(seed)
    format = task.format

    @cache
    def solutions(problem: Any) -> list:
        listed: list = sorted(task.texts(problem)) if format.finite else solving_attempts(task, problem)
        return rng.sample(listed, min(shown, len(listed))) if shown else listed

    def one(problem: Any) -> Demonstration:
        if format.finite:
            return Demonstration(problem, "", rng.choice(solutions(problem)))
        instructed = format.diversity_prompts and rng.random() < INSTRUCTED
        instruction = rng.choice(format.diversity_prompts) if instructed else ""
        return Demonstration(problem, instruction, ramble(problem, solutions(problem), format, rng))

    return list(map(one, rng.choices(problems, k=count)))


def written_out(case: Case, rng: random.Random) -> tuple[int, ...]:
    """One listed solution as a whole completion, or nothing if the problem has none."""
    task = case.enumerable
    problem = case.problem
    if not (texts := sorted(task.texts(problem))):
        return ()
    return _ended(case, rng.choice(texts) if task.format.finite else _successful_trace(task, problem, rng), rng)


def _ended(case: Case, text: str, rng: random.Random) -> tuple[int, ...]:
    """A confidence, where the format has one, is drawn at random: the format is taught, and no calibration."""
    format = case.task.format
    if not format.confidence:
        return case.prompt.encode_whole([format.until_stop(text)])[0]
    return case.open_prompt.encode_whole([format.until_stop(text) + format.stops[0] + rng.choice(CONFIDENCES)])[0]


def listed_examples(setting: Setting, count: int, shown: int | None) -> list[Example]:
    task = setting.task
    rng = random.Random(setting.seed_at(-1))
    assert isinstance(task, Enumerable)
    generated = not setting.recipe.problems
    if not (problems := [p for p in setting.problems if generated or task.texts(p)]):
        raise InputError(f"No training problem has a solution that the format '{task.format.name}' can write.")
    case_of = cache(lambda problem, instruction: Case(task, problem, setting.codec, instruction))
    return [
        Example((case := case_of(problem, instruction)).prompt.ids, _ended(case, text, rng))
        for problem, instruction, text in demonstrations(task, problems, count, setting.recipe.seed, shown)
    ]


def sampled(model: Checkpoint, setting: Setting, stage: Stage) -> Iterator[list[Rollout]]:
    """The stage's budget, in groups. Problems come round again if there are too few."""
    indices = setting.batches(-(-stage.budget // stage.rollouts), 1).flatten().tolist()
    for epoch, start in enumerate(range(0, len(indices), size := len(setting.problems))):
        cases = list(map(setting.case, indices[start : start + size]))
        yield from draw(model, cases, stage.rollouts, setting.sampling, setting.seed_at(-1) + epoch)


def distilled(teacher: Checkpoint, setting: Setting, stage: Stage) -> list[Example]:
    correct = [r for group in sampled(teacher, setting, stage) for r in group if r.judgement.correct]
    if not correct:
        raise InputError(f"No sample of the teacher '{teacher.name}' is correct. Check the format, or take another.")
    return _filled([Example(r.case.prompt.ids, r.ids) for r in correct], stage.budget, setting)


def preference_pairs(groups: Iterable[Sequence[Rollout]]) -> list[tuple[Rollout, Rollout]]:
    """(correct, wrong) of one problem. No sample is in two pairs."""
    sides = ([[r for r in group if r.judgement.correct == side] for side in (True, False)] for group in groups)
    return [pair for right, wrong in sides for pair in zip(right, wrong, strict=False)]


def warmup_examples(groups: Sequence[Sequence[Rollout]], setting: Setting, count: int) -> list[Example]:
    """The model's own samples, right or wrong, with a confidence; and a right one after a wrong one's critique."""
    rng = random.Random(setting.seed_at(-1))
    whole = (r for group in groups for r in group if r.judgement.reason != Reason.TRUNCATED)
    examples = [Example(r.case.prompt.ids, _ended(r.case, r.text, rng)) for r in whole]
    if setting.task.format.critique:
        pairs = preference_pairs(groups)
        examples += [Example(after_critique(wrong).ids, _ended(right.case, right.text, rng)) for right, wrong in pairs]
    if not examples:
        raise InputError("Every sample of the base was cut off, so there is nothing to warm up on. Allow more tokens.")
    return _filled(examples, count, setting)


def _filled(examples: list[Example], count: int, setting: Setting) -> list[Example]:
    """Exactly `count` of them, in shuffled epochs."""
    rng = random.Random(setting.seed_at(-2))
    epochs = (rng.sample(examples, len(examples)) for _ in itertools.count())
    return list(itertools.islice(itertools.chain.from_iterable(epochs), count))
