"""`train sharpen`: make the base as narrow as an RL checkpoint, with no reward.

1. RL's coverage, or its entropy, is measured on some training problems. Nothing else of RL is used.
2. A search finds the temperature at which the base is that narrow.
3. The base is trained on its own samples, right or wrong, toward its own logits at a little below that temperature.
4. It is measured after ever longer rounds. Once it is past RL, it goes back along the last round as far as matches.
"""

import copy
import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch import Tensor, nn

from entrance_lens import folders
from entrance_lens.errors import InputError
from entrance_lens.hooks import sample
from entrance_lens.measuring.interventions import Arm, arm_outcomes
from entrance_lens.models import checkpoint
from entrance_lens.models.checkpoint import Checkpoint, choose_device, choose_dtype
from entrance_lens.models.codec import Codec
from entrance_lens.models.model_files import quiet
from entrance_lens.models.pair import SMALL_PARAMETERS, check_pair, default_format, default_task
from entrance_lens.models.source import Source
from entrance_lens.progress import bar, say
from entrance_lens.runs import store
from entrance_lens.settings import read_text
from entrance_lens.stats.intervals import mean
from entrance_lens.tasks.catalogue import TaskChoice
from entrance_lens.tasks.format import load_format
from entrance_lens.tasks.task import DEFAULT_UNIT, Enumerable
from entrance_lens.training.recipe import RECORD, Lora, Recipe, Sft, Sharpening
from entrance_lens.training.setting import Setting, save_trained, trainable, training_problems, with_new_adapter

MAX_TRAINED_TOKENS = 2048
"""Only so much of a sample is trained on."""
TOKENS_AT_ONCE = 2048
LOGITS_AT_ONCE = 2**27
Text = tuple[tuple[int, ...], tuple[int, ...]]
"""The ids of a prompt, and of a sample."""
MAX_HALVINGS = 4
"""The search for a temperature goes down to a sixteenth of the format's."""
OVERSHOOT = 0.7
"""A student falls short of its teacher, so the teacher is colder than the match by this factor."""
FIRST_ROUND, SEARCH_STEPS = 20, 4
DEFAULT_SAMPLES, ENTROPY_SAMPLES = 64, 4
CLOSE_ENOUGH = 0.2
"""As a share of the gap between the base and RL."""
ADAPTER_RATE_OF_TINY = 1e-3


class SelfDistillation:
    """The teacher is the model as it starts, with its logits divided by `factor`."""

    def __init__(self, model: Any, factor: float, learning_rate: float) -> None:
        self.model = model
        self.factor = factor
        self._has_adapter = isinstance(model, peft.PeftModel)
        self._teacher = model if self._has_adapter else copy.deepcopy(model)
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._weights, learning_rate, weight_decay=0.0)

    @torch.enable_grad()
    def step(self, texts: Sequence[Text], temperature: float) -> None:
        """One update, on the cross-entropy at the temperature at which the model will be sampled."""
        texts = [(prompt, sample[:MAX_TRAINED_TOKENS]) for prompt, sample in texts]
        rows = max(1, TOKENS_AT_ONCE // max(len(prompt) + len(sample) for prompt, sample in texts))
        for start in range(0, len(texts), rows):
            part = texts[start : start + rows]
            (self._loss(part, temperature) * len(part) / len(texts)).backward()
        nn.utils.clip_grad_norm_(self._weights, 1.0, error_if_nonfinite=True)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _loss(self, texts: Sequence[Text], temperature: float) -> Tensor:
        """Where a large vocabulary's logits would not fit, a random part of the positions stands for all."""
        ids = _padded([torch.tensor(prompt + sample) for prompt, sample in texts]).to(self.model.device)
        predicts = _padded([torch.arange(1, len(prompt) + len(sample)) >= len(prompt) for prompt, sample in texts])
        positions = predicts.any(dim=0).nonzero()[:, 0]
        room = max(1, LOGITS_AT_ONCE // (len(texts) * self.model.config.vocab_size))
        positions = positions[torch.randperm(len(positions))[:room]]
        inputs = {"input_ids": ids[:, :-1], "logits_to_keep": positions.to(ids.device), "use_cache": False}
        written = predicts[:, positions].to(ids.device)
        with torch.no_grad(), self._teacher.disable_adapter() if self._has_adapter else nullcontext():
            wanted = (self._teacher(**inputs).logits[written].float() / (self.factor * temperature)).softmax(-1)
        return nn.functional.cross_entropy(self.model(**inputs).logits[written].float() / temperature, wanted)

    def weights(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self._weights]

    @torch.no_grad()
    def move_between(self, earlier: Sequence[Tensor], later: Sequence[Tensor], share: float) -> None:
        for weight, start, end in zip(self._weights, earlier, later, strict=True):
            weight.copy_(start.lerp(end, share))


def _padded(rows: list[Tensor]) -> Tensor:
    """On the right, where no earlier position attends to it."""
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


@dataclass(frozen=True)
class Scale:
    batch: int
    learning_rate: float
    measured_problems: int
    training_problems: int


TINY = Scale(64, 2e-4, 128, 4000)
LARGE = Scale(8, 3e-4, 32, 1000)


def sharpen(settings: Sharpening, out: Path) -> dict[str, Any]:
    """Save the checkpoint as `out`, and return its record. A finished one is kept; any other starts anew."""
    asked = settings.model_dump(mode="json", exclude_none=True)
    folders.check_folder(out, RECORD)
    if (out / RECORD).exists():
        record = json.loads(read_text(out / RECORD))
        folders.require_same(out, "control", record["settings"], asked)
        return record
    with quiet():
        transformers.set_seed(settings.seed)
        control = _Control(settings)
        record = {"format_version": store.FORMAT_VERSION, "settings": asked, **control.train()}
        with folders.atomic(out) as unfinished:
            save_trained(control.model, control.setting.codec.tokenizer, unfinished)
            store.write_json(unfinished / RECORD, record)
    return record


def summary_of(record: dict[str, Any]) -> str:
    base, rl, control = (record[name]["estimate"] for name in ("base", "rl", "control"))
    told = (
        f"On {record['rl']['n']} training problems, {record['measure']} is {base:.3f} in the base, {rl:.3f} in RL and "
        f"{control:.3f} in the control, after {record['steps']} steps."
    )
    return told if record["matched"] else f"{told} That is no close match. More --steps, or a higher --lora, may help."


class _Control:
    """The training of one control: its problems, how its narrowness is measured, and its rounds."""

    def __init__(self, settings: Sharpening) -> None:
        self.settings = settings
        self.base = checkpoint.find(settings.base)
        self.rl = checkpoint.find(settings.like, base=self.base)
        checkpoint.refuse_thickets(self.base)
        check_pair(self.base, self.rl)
        tiny = self.base.skeleton.num_parameters() < SMALL_PARAMETERS
        self.scale = TINY if tiny else LARGE
        self.lora = Lora(rank=settings.lora) if settings.lora else None if tiny else Lora()
        self.rate = ADAPTER_RATE_OF_TINY if tiny and self.lora else self.scale.learning_rate
        self.setting = _setting(settings, self.scale, self.base, self.rl)

        task = self.setting.task
        problems = self.setting.problems
        self.matches = settings.match or ("coverage" if isinstance(task, Enumerable) else "entropy")
        if self.matches == "coverage" and not isinstance(task, Enumerable):
            raise InputError("This task lists no solutions, so it has no coverage to match. Give --match entropy.")
        self.samples = settings.samples or task.format.size.samples or DEFAULT_SAMPLES
        self.sampling = task.format.sampling.model_copy(update={"max_new_tokens": self.setting.sampling.max_new_tokens})
        self.measured = [self.setting.case(index) for index in range(len(problems))[: self.scale.measured_problems]]

    def train(self) -> dict[str, Any]:
        device = choose_device("auto")
        dtype = choose_dtype("auto", device, [self.base]) if self.lora else torch.float32
        of_rl = self.width(checkpoint.load(self.rl, [device], dtype))
        self.model = trainable(self.base, dtype)
        self.model = with_new_adapter(self.model, self.lora, self.settings.base) if self.lora else self.model
        live = self.setting.live(self.model)
        of_base = self.width(live)
        goal = of_rl.mean()
        name = f"coverage@{self.samples}" if self.matches == "coverage" else "a token's entropy"
        if of_base.mean() <= goal:
            raise InputError(
                f"RL is no narrower than the base: {name} is {goal:.3f} against {of_base.mean():.3f} on {len(of_rl)} "
                "training problems. There is no sharpening to match. Check the order of --base and --like."
            )
        say(f"{name} is {of_base.mean():.3f} in the base and {goal:.3f} in RL; searching for a temperature")
        colder = _crossing(lambda share: self.width(live, 2 ** (-MAX_HALVINGS * share)).mean() <= goal)
        student = SelfDistillation(self.model, OVERSHOOT * 2 ** (-MAX_HALVINGS * colder), self.rate)
        steps = self._train_until(student, live, goal)
        reached = self.width(live)
        return {
            "measure": name,
            **{who: vars(mean(values)) for who, values in {"base": of_base, "rl": of_rl, "control": reached}.items()},
            "matched": bool(abs(reached.mean() - goal) <= CLOSE_ENOUGH * (of_base.mean() - goal)),
            "teacher_temperature": student.factor * self.sampling.temperature,
            "steps": steps,
            "lora": self.lora and self.lora.rank,
        }

    def _train_until(self, student: SelfDistillation, live: Checkpoint, goal: float) -> int:
        batch = min(self.scale.batch, len(self.setting.problems))
        done = 0
        batches = self.setting.batches(self.settings.steps, batch)
        while done < len(batches):
            earlier = student.weights()
            coming = batches[done : max(2 * done, FIRST_ROUND)]
            prompts = [self.setting.case(int(index)).prompt for index in coming.flatten()]
            drawn = sample(live, prompts, 1, self.setting.sampling, seed=self.setting.seed_at(done))
            texts = [(prompt.ids, one.ids) for prompt, (one,) in zip(prompts, drawn, strict=True)]
            with bar(f"sharpening, to step {done + len(coming)}", len(coming)) as advance:
                for start in range(0, len(texts), batch):
                    student.step(texts[start : start + batch], self.sampling.temperature)
                    advance(1)
            done += len(coming)
            if self.width(live).mean() <= goal:
                self._go_back(student, earlier, live, goal)
                break
        return done

    def _go_back(
        self, student: SelfDistillation, earlier: Sequence[torch.Tensor], live: Checkpoint, goal: float
    ) -> None:
        """Move the weights back toward `earlier`, to where the model is as narrow as the goal."""
        later = student.weights()

        def is_past(share: float) -> bool:
            student.move_between(earlier, later, share)
            return bool(self.width(live).mean() <= goal)

        student.move_between(earlier, later, _crossing(is_past))

    @torch.no_grad()
    def width(self, model: Checkpoint, colder_by: float = 1.0) -> np.ndarray:
        """The matched measure for each problem, always on the same random numbers."""
        sampling = self.sampling.model_copy(update={"temperature": colder_by * self.sampling.temperature})
        if self.matches == "entropy":
            prompts = [case.prompt for case in self.measured]
            groups = sample(model, prompts, ENTROPY_SAMPLES, sampling, seed=self.settings.seed)
            return np.array([np.concatenate([one.entropies for one in group]).mean() for group in groups])
        arms = [Arm.named("measured", model)]
        found = arm_outcomes(arms, self.measured, self.samples, sampling, self.settings.seed)
        return found["arms"][self.settings.unit or DEFAULT_UNIT].dropna().to_numpy()


def _crossing(is_past: Callable[[float], bool]) -> float:
    """The point between 0 and 1 at which `is_past` turns true, by bisection."""
    low = 0.0
    high = 1.0
    for _ in range(SEARCH_STEPS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_past(middle) else (middle, high)
    return (low + high) / 2


def _setting(settings: Sharpening, scale: Scale, base: Source, rl: Source) -> Setting:
    """The task and the format are those that `compare` would take for the pair."""
    choice = TaskChoice(settings.task or default_task(rl))
    codec = Codec.for_sources([base, rl])
    format = load_format(settings.format) if settings.format else default_format(choice, rl)
    task = choice.make(format if codec.uses_chat(format) else format.without_template())
    shared = settings.model_dump(include={"base", "problems", "max_new_tokens", "seed"})
    stage = Sft(steps=settings.steps, batch=scale.batch, learning_rate=scale.learning_rate)
    recipe = Recipe(**shared, limit=scale.training_problems, sft=stage)
    return Setting(recipe, task, codec, list(training_problems(recipe, task)))
