"""What all stages of a recipe share: the task, the tokenizer, the training problems and the random numbers."""

import itertools
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint, load_checkpoint
from entrance_lens.models.codec import Codec
from entrance_lens.models.verification import build_network
from entrance_lens.probes.cases import Case
from entrance_lens.progress import say
from entrance_lens.tasks.countdown import Countdown, Puzzle
from entrance_lens.tasks.format import Format
from entrance_lens.tasks.generator import training_candidates
from entrance_lens.tasks.problem_files import problem_rows
from entrance_lens.tasks.sums import Sums
from entrance_lens.tasks.task import Problem, Task
from entrance_lens.training.recipe import MAX_PROBLEMS, Recipe

MAX_GENERATED = 20_000


class Setting:
    def __init__(self, recipe: Recipe, task: Task, codec: Codec, problems: list[Problem]) -> None:
        self.recipe, self.task, self.codec, self.problems = recipe, task, codec, problems
        limit = recipe.max_new_tokens or task.format.sampling.max_new_tokens
        self.sampling = task.format.sampling.model_copy(update={"top_p": 1.0, "max_new_tokens": limit})
        """Without top-p, which would hide tokens from the gradient."""
        self.case = lru_cache(maxsize=4096)(lambda index: Case(task, problems[index], codec))

    def seed_at(self, step: int) -> int:
        """So that a resumed run draws what an undisturbed one would. Steps from -2 on are for what comes first."""
        return int(np.random.default_rng([self.recipe.seed, step + 2]).integers(2**31))

    def batches(self, count: int, size: int) -> np.ndarray:
        """[batch, place]: problems' indices, in shuffled epochs. No batch has a problem twice."""
        if len(self.problems) < size:
            raise InputError(f"A batch takes {size} problems, and there are {len(self.problems)}. Add more.")
        rng, whole = np.random.default_rng(self.recipe.seed), len(self.problems) // size
        epochs = [rng.permutation(len(self.problems))[: whole * size] for _ in range(-(-count // whole))]
        return np.concatenate(epochs).reshape(-1, size)[:count]

    def live(self, model: Any) -> Checkpoint:
        """The engine's view of a model in training, with its adapter if it has one. Gradients reach its weights."""
        inner = (model.get_base_model() if hasattr(model, "peft_config") else model).eval()
        return Checkpoint("the policy", inner, self.codec, build_network(inner))

    @cached_property
    def teacher(self) -> Checkpoint | None:
        if not self.recipe.teacher:
            return None
        with torch.random.fork_rng():
            teacher = load_checkpoint(self.recipe.teacher)
        if not teacher.codec.tokenizer.get_vocab().items() <= self.codec.tokenizer.get_vocab().items():
            raise InputError(f"The teacher '{teacher.name}' has another vocabulary. Use one of the base's family.")
        return teacher


def training_problems(recipe: Recipe, task: Task) -> dict[Problem, Mapping[str, Any]]:
    """Each with its row. Without a limit, as many are generated as the stages can use."""
    if recipe.problems:
        rows: Iterator[tuple[Problem, Any]] = problem_rows(recipe.problems, task, recipe.columns)
    elif isinstance(task, Countdown):
        usable = max(stage.budget // (1 if recipe.model else stage.rollouts) for stage in recipe.stages.values())
        count = recipe.limit or min(max(usable, 1), MAX_GENERATED)
        rows = (
            (problem, vars(problem)) for problem in _generated(isinstance(task, Sums), task.format, recipe.seed, count)
        )
    else:
        raise InputError("This task generates no problems. Give a file with --problems.")
    found: dict[object, tuple[Problem, Any]] = {}
    repeated = 0
    for problem, row in rows:
        repeated += found.setdefault(task.identity(problem), (problem, row))[0] is not problem
        if len(found) == recipe.limit:
            break
        if len(found) > MAX_PROBLEMS:
            raise InputError(f"A recipe takes at most {MAX_PROBLEMS:,} problems, and there are more. Set a `limit`.")
    if not found:
        raise InputError(f"The format '{task.format.name}' has no training problems. Widen its [problems] ranges.")
    say(f"{len(found):,} training problems" + f" ({repeated:,} duplicates left out)" * bool(repeated))
    return dict(found.values())


@lru_cache(maxsize=4)
def _generated(sums: bool, format: Format, seed: int, count: int) -> list[Puzzle]:
    """Solving them takes a while, and the arms of a study share them."""
    task = Sums(format) if sums else Countdown(format)
    return list(itertools.islice(filter(task.texts, training_candidates(task, seed)), count))
