"""Examples for the supervised stages: listed solutions, a teacher's samples, preference pairs, and the warm-up."""

import itertools
import random
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from entrance_lens.errors import InputError
from entrance_lens.measuring.cases import Case
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.task import Enumerable, Problem
from entrance_lens.training.rambling import INSTRUCTED, attempts, ramble, successful
from entrance_lens.training.recipe import Stage
from entrance_lens.training.rollouts import Rollout, after_critique, draw
from entrance_lens.training.setting import Setting

CONFIDENCES = [f" 0.{tenths}" for tenths in range(1, 10)]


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
    rng, format = random.Random(seed), task.format

    @cache
    def solutions(problem: Any) -> list:
        listed: list = sorted(task.texts(problem)) if format.finite else attempts(task, problem)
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
    task, problem = case.enumerable, case.problem
    if not (texts := sorted(task.texts(problem))):
        return ()
    return _ended(case, rng.choice(texts) if task.format.finite else successful(task, problem, rng), rng)


def _ended(case: Case, text: str, rng: random.Random) -> tuple[int, ...]:
    """A confidence, where the format has one, is drawn at random: the format is taught, and no calibration."""
    format = case.task.format
    if not format.confidence:
        return case.prompt.encode_whole([format.until_stop(text)])[0]
    return case.open_prompt.encode_whole([format.until_stop(text) + format.stops[0] + rng.choice(CONFIDENCES)])[0]


def listed_examples(setting: Setting, count: int, shown: int | None) -> list[Example]:
    task, rng = setting.task, random.Random(setting.seed_at(-1))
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


def preference_pairs(groups: Sequence[Sequence[Rollout]]) -> list[tuple[Rollout, Rollout]]:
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
    rng = random.Random(setting.seed_at(-2))
    epochs = (rng.sample(examples, len(examples)) for _ in itertools.count())
    return list(itertools.islice(itertools.chain.from_iterable(epochs), count))
