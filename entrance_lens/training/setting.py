"""What all stages of a recipe share: the task, the model, the training problems and the random numbers."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch

from entrance_lens.errors import InputError
from entrance_lens.measuring.cases import Case
from entrance_lens.models import checkpoint, layouts
from entrance_lens.models.assembly import build_network
from entrance_lens.models.checkpoint import (
    Checkpoint,
    choose_device,
    find,
    load_checkpoint,
    refuse_thickets,
)
from entrance_lens.models.codec import Codec
from entrance_lens.models.pair import default_format, default_task
from entrance_lens.models.source import Source
from entrance_lens.progress import say
from entrance_lens.tasks.catalogue import TaskChoice
from entrance_lens.tasks.files.problem_files import problem_rows
from entrance_lens.tasks.format import load_format
from entrance_lens.tasks.task import Enumerable, Problem, Task
from entrance_lens.training.recipe import MAX_PROBLEMS, Lora, Recipe

MAX_GENERATED = 20_000


class Setting:
    def __init__(self, recipe: Recipe, task: Task, codec: Codec, problems: list[Problem]) -> None:
        self.recipe = recipe
        self.task = task
        self.codec = codec
        self.problems = problems
        limit = recipe.max_new_tokens or task.format.sampling.max_new_tokens
        self.sampling = task.format.sampling.model_copy(update={"top_p": 1.0, "top_k": None, "max_new_tokens": limit})
        """Without top-p, which would hide tokens from the gradient."""
        self.case = lru_cache(maxsize=4096)(lambda index: Case(task, problems[index], codec))

    def seed_at(self, step: int) -> int:
        """So that a resumed run draws what an undisturbed one would. Steps from -2 on are for what comes first."""
        return int(np.random.default_rng([self.recipe.seed, step + 2]).integers(2**31))

    def batches(self, count: int, size: int) -> np.ndarray:
        """[batch, place]: problems' indices, in shuffled epochs. No batch has a problem twice."""
        if len(self.problems) < size:
            raise InputError(f"A batch takes {size} problems, and there are {len(self.problems)}. Add more.")
        rng = np.random.default_rng(self.recipe.seed)
        whole = len(self.problems) // size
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


def recipe_task(recipe: Recipe) -> Task:
    base = find(recipe.base) if recipe.base else None
    refuse_thickets(base)
    choice = TaskChoice(recipe.task or (default_task(base) if base else None))
    task = choice.make(default_format(choice, base) if base and not recipe.format else load_format(recipe.format or ""))
    if fault := _fault(recipe, task):
        raise InputError(fault)
    return task


def _fault(recipe: Recipe, task: Task) -> str | None:
    format = task.format
    lists = isinstance(task, Enumerable)
    rl = recipe.rl
    if not task.traits.verifies:
        return "This task has no verifier to train against. Give its class a method correct(row, completion)."
    if recipe.model and not lists:
        return "A model from scratch needs a task that lists its solutions as texts. Give a base instead."
    if not lists and not recipe.teacher and (recipe.sft or (rl and rl.off_policy == "demonstration")):
        return "This task lists no solutions to demonstrate. Name a `teacher`, which may be the base itself."
    if recipe.teacher and recipe.sft and recipe.sft.solutions:
        return "`solutions` counts listed solutions, and a teacher's samples take their place. Drop one of the two."
    if recipe.warmup and not (format.confidence or format.critique):
        return f"A [warmup] teaches a confidence or a critique, and the format '{format.name}' has neither."
    if not rl:
        return None
    if rl.reward == "calibration" and not format.confidence:
        return f"The calibration reward needs a format with `confidence = true`, and '{format.name}' is not one."
    if rl.off_policy == "critique" and not format.critique:
        return f"Critique feedback needs a format with a `critique`, and '{format.name}' has none."
    if rl.reward == "belief-shift" and not (format.finite or (task.traits.reads_answers and not lists)):
        return "The belief-shift reward needs a right answer to believe in. Use a finite format, or the task math."
    if rl.reward == "majority" and not task.traits.reads_answers:
        return "The majority-vote reward needs answers to count, and a task of your own gives none."
    return None


def training_problems(recipe: Recipe, task: Task) -> dict[Problem, Mapping[str, Any]]:
    """Each with its row. Without a limit, as many are generated as the stages can use."""
    if recipe.problems:
        rows: Iterator[tuple[Problem, Any]] = problem_rows(recipe.problems, task, recipe.columns)
    elif task.traits.generates:
        usable = max(stage.budget // (1 if recipe.model else stage.rollouts) for stage in recipe.stages.values())
        count = recipe.limit or min(max(usable, 1), MAX_GENERATED)
        rows = iter(task.to_train_on(count, recipe.seed))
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
    say(f"{len(found):,} training problems" + (f" ({repeated:,} duplicates left out)" if repeated else ""))
    return dict(found.values())


def trainable(source: Source, dtype: torch.dtype) -> Any:
    model = source.model(dtype).to(choose_device("auto")).requires_grad_(True)
    with suppress(ValueError):  # Some families have only the plain attention, which is slower.
        model.set_attn_implementation("sdpa")
    return model


def with_new_adapter(model: Any, lora: Lora, base: str) -> Any:
    """`base` is the name under which the saved adapter looks for its model."""
    alpha = lora.alpha or 2 * lora.rank
    config = peft.LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = layouts.portable_name(base)
    return model


def save_trained(model: Any, tokenizer: Any, folder: Path) -> None:
    if isinstance(model, peft.PeftModel):
        model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # An empty template.
    else:
        model.config.use_cache = True
        checkpoint.save(model, tokenizer, folder)
