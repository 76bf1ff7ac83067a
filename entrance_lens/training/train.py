"""Run a recipe's stages in order, with ordinary checkpoints or PEFT adapters and a model card as the result."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import datasets
import pandas as pd
import peft
import torch
import transformers

from entrance_lens import folders
from entrance_lens.analysis.coverage import coverage_curves
from entrance_lens.errors import InputError
from entrance_lens.measuring.cases import Case, solution_table
from entrance_lens.measuring.completions import draw_samples
from entrance_lens.measuring.metrics import ENTRANCE_ENTROPY, measure
from entrance_lens.models import checkpoint, layouts
from entrance_lens.models.checkpoint import load_checkpoint
from entrance_lens.models.codec import Codec
from entrance_lens.models.model_files import quiet
from entrance_lens.progress import bar
from entrance_lens.settings import read_text
from entrance_lens.stats.estimators import label_entropies
from entrance_lens.stats.intervals import mean, share
from entrance_lens.tasks.countdown.puzzles import Countdown, held_out
from entrance_lens.tasks.task import HELD_OUT_ONE_IN, Enumerable, Problem, Task
from entrance_lens.training import scratch, stages
from entrance_lens.training.demonstrations import INSTRUCTED, KNOWS, TRIES_AGAIN
from entrance_lens.training.recipe import Recipe
from entrance_lens.training.setting import (
    Setting,
    recipe_task,
    save_trained,
    trainable,
    training_problems,
    with_new_adapter,
)
from entrance_lens.training.stages import TRAINERS

MARKER = "recipe.json"
METRICS = "metrics.csv"
SIZES = {True: (500, 64), False: (200, 32)}
"""Problems and samples, by whether the format is finite."""
FINITE = "each drawn uniformly from its problem's solutions."
FREE = f"""by a scripted solver that rambles. Half of its preambles announce the
   first number or operator. Its attempts, {len(KNOWS)} at most, are solutions with the chances {KNOWS}, and
   otherwise blind play. After a failure it tries again with the chance {TRIES_AGAIN}, or gives its wrong answer.
   {INSTRUCTED:.0%} of the prompts have a diversity instruction, which it ignores; none has one in GRPO."""


def train(recipe: Recipe, out: Path, problems: list[Problem] | None = None) -> None:
    """Write each kept checkpoint and the metrics. The same call again goes on where an interrupted one stopped."""
    task = recipe_task(recipe)
    with claimed(recipe, out), quiet():
        datasets.disable_progress_bars()
        start = None
        for name, kept in recipe.kept.items():
            last = out / kept[max(kept)]
            if not last.exists():
                problems = problems or list(training_problems(recipe, task))
                _run_stage(recipe, name, task, problems, start, out)
            shutil.rmtree(out / f".{name}", ignore_errors=True)
            start = last
        # The card describes Countdown's own organisms.
        if recipe.model and recipe.rl and type(task) is Countdown and not (out / "README.md").exists():
            folders.write_text(out / "README.md", model_card(recipe, task, out))


@contextmanager
def claimed(recipe: Recipe, out: Path) -> Iterator[None]:
    """A folder that is new, holds this same recipe, or holds one that failed before it had made anything."""
    record = recipe.model_dump(mode="json", exclude_none=True)
    stored = None
    with folders.claim(out, MARKER):
        if (out / MARKER).exists():
            try:
                stored = Recipe.parse(json.loads(read_text(out / MARKER)), out / MARKER)
            except ValueError:
                raise InputError(f"{out / MARKER} is no recipe, and is left as it is. Choose another --out.") from None
            if any(path.is_file() and path.name not in (MARKER, folders.LOCK) for path in out.rglob("*")):
                folders.require_same(out, "recipe", stored.model_dump(mode="json", exclude_none=True), record)
        if stored != recipe:
            folders.write_text(out / MARKER, json.dumps(record, indent=2) + "\n")
        yield


def _run_stage(recipe: Recipe, name: str, task: Task, problems: list[Problem], start: Path | None, out: Path) -> None:
    stage = recipe.stages[name]
    kept = recipe.kept[name]
    transformers.set_seed(recipe.seed)
    model, codec = _starting_point(recipe, name, task, problems, start, out)
    setting = Setting(recipe, task, codec, problems)
    trainer = TRAINERS[name](model, setting, stage, **stages.arguments(stage, recipe.seed, out / f".{name}"))

    def save(step: int) -> None:
        if step in kept and not (out / kept[step]).exists():
            with folders.atomic(out / kept[step]) as partial:
                save_trained(model, codec.tokenizer, partial)

    def on_step(step: int) -> None:
        if step < stage.steps:  # The last checkpoint marks the stage as finished, so it follows the metrics.
            save(step)

    try:
        log = stages.run(trainer, name.replace("warmup", "warm-up"), on_step)
    except OSError as error:
        raise folders.write_failure(out, error) from None
    log.insert(0, "stage", name)
    log.insert(2, "completions", stage.completions(log["step"]))
    earlier = [pd.read_csv(out / METRICS).query("stage != @name")] if (out / METRICS).exists() else []
    folders.write_text(out / METRICS, pd.concat([*earlier, log]).to_csv(index=False, float_format="%.6g"))
    save(stage.steps)


def _starting_point(
    recipe: Recipe, stage: str, task: Task, problems: list[Problem], start: Path | None, out: Path
) -> tuple[Any, Codec]:
    """The model that a stage trains. One adapter goes on through all the stages."""
    if recipe.model and not start:
        tokenizer = scratch.new_tokenizer(cast(Enumerable, task), problems)
        return scratch.new_model(recipe.model, tokenizer, task), Codec(tokenizer)
    adapter = start if start and layouts.adapter_folder(start) else None
    base = base_of(recipe, out) if adapter or not start else str(start)
    source = checkpoint.find(base)
    model = trainable(source, getattr(torch, recipe.dtype))
    if stage == "warmup":
        scratch.add_words(source.tokenizer, model, task.format)
    elif adapter:
        model = peft.PeftModel.from_pretrained(model, str(adapter), is_trainable=True)
    elif lora := recipe.lora:
        checkpoint.refuse_thickets(source)
        model = with_new_adapter(model, lora, base)
    return model, Codec.for_sources([source])


def base_of(recipe: Recipe, out: Path) -> str:
    """The checkpoint that the results are to be compared with."""
    return str(out / "base") if (out / "base").exists() or not recipe.base else recipe.base


@dataclass(frozen=True)
class Training:
    recipe: Recipe
    out: Path
    problems: list[Problem] | None = None

    @property
    def finished(self) -> bool:
        return all((self.out / kept[max(kept)]).exists() for kept in self.recipe.kept.values())


def model_card(recipe: Recipe, task: Countdown, folder: Path) -> str:
    shape = recipe.model
    sft = recipe.sft
    grpo = recipe.rl
    sampling = task.format.sampling
    assert shape and sft and grpo
    steps = {"base": 0} | {name: step for step, name in recipe.kept["rl"].items()}
    base = load_checkpoint(folder / "base")
    problems, count = SIZES[task.format.finite]
    cases = [Case(task, problem, base.codec) for problem in held_out(task, problems, seed=0)]
    rows = []
    with bar("scoring on held-out problems", len(steps)) as advance:
        for name, step in steps.items():
            rows.append(f"| `{name}` | {step} | {' | '.join(_scores(folder / name, cases, count))} |")
            advance(1)
    table = "\n".join(rows)
    return f"""# A tiny Countdown model, before and after GRPO

A Llama of {base.model.num_parameters():,} parameters: {shape.blocks} blocks, width {shape.width}, \
MLP width {shape.mlp_width}, {shape.heads} heads, untied embeddings.
It writes Countdown solutions in the format `{task.format.name}` and nothing else. It is a subject for study; what holds
for it need not hold for a large model. Each folder loads with `AutoModelForCausalLM` and `AutoTokenizer`.

## Recipe

`entrance-lens train` made it from the settings in `recipe.json`, with seed {recipe.seed}.

1. SFT from scratch: {sft.steps:,} steps of {sft.batch} traces, {FINITE if task.format.finite else FREE}
   Muon on the block matrices and AdamW on the rest, learning rate {sft.learning_rate:g}.
2. GRPO on the verifier's reward: {grpo.steps} steps of {grpo.prompts} prompts by {grpo.rollouts} rollouts, \
learning rate {grpo.learning_rate:g}, KL {grpo.kl:g}.

A hash of its numbers and target holds one problem in {HELD_OUT_ONE_IN} out of both stages. The log is `metrics.csv`.

## Scores

{len(cases)} held-out problems, {count} samples each, temperature {sampling.temperature:g}, \
top-p {sampling.top_p:g}.
Brackets are 95% bootstrap intervals over problems.

| Checkpoint | GRPO step | pass@1 | pass@{count} | Family coverage@{count} | Distinct coverage@{count} \
| Entrance entropy (nats{"" if task.format.finite else ", sampled"}) |
|---|---|---|---|---|---|---|
{table}
"""


def _scores(folder: Path, cases: list[Case], count: int) -> list[str]:
    """One checkpoint's cells in the card's table."""
    checkpoint = load_checkpoint(folder)
    sampling = cases[0].task.format.sampling
    samples: pd.DataFrame = draw_samples(checkpoint, cases, count, sampling, seed=0)["samples"]
    curves = coverage_curves(samples.assign(checkpoint=folder.name), solution_table(cases))
    first = curves[curves["k"] == 1]
    last = curves[curves["k"] == count]
    if cases[0].task.format.finite:
        (entropy,) = measure(checkpoint, cases, ENTRANCE_ENTROPY, sampling, [[]])
    else:
        entropy = label_entropies(samples, ["problem"], "entrance")["corrected"]
    shares = map(share, (first["pass"], last["pass"], last["family"], last["distinct"]))
    return [f"{found}" for found in (*shares, mean(entropy))]
