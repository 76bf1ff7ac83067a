"""Each stage's trainer, from TRL, and running it so that it can be interrupted."""

import copy
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import load_checkpoint
from entrance_lens.progress import bar, say
from entrance_lens.training import demonstrations as data
from entrance_lens.training.policy import PolicyTrainer
from entrance_lens.training.recipe import Dpo, Rl, Sft, Stage
from entrance_lens.training.scratch import MuonWithAdamW, grow_embeddings
from entrance_lens.training.setting import Setting

WHOLE = "whole"
"""Marks a trainer's checkpoint as completely written."""
RESUME_POINTS = 10
LOGGED = ["step", "loss", "grad_norm", "reward", "accuracy", "entropy", "mean_token_accuracy", "rewards/accuracies"]


def warmup(model: Any, setting: Setting, stage: Sft, **common: Any) -> Any:
    groups = list(data.sampled(setting.live(model), setting, stage))
    grow_embeddings(model, setting.codec, setting.task.format)
    return _supervised(model, setting, stage, data.warmup_examples(groups, setting, stage.budget), common)


def sft(model: Any, setting: Setting, stage: Sft, **common: Any) -> Any:
    if setting.teacher:
        return _supervised(model, setting, stage, data.distilled(setting.teacher, setting, stage), common)
    return _supervised(model, setting, stage, data.listed_examples(setting, stage.budget, stage.solutions), common)


def _supervised(model: Any, setting: Setting, stage: Sft, examples: Sequence[data.Example], common: Any) -> Any:
    """There is an example for each place in each batch, in random order. Sorting a batch's parts saves padding."""
    order = sorted(range(len(examples)), key=lambda i: (i // stage.batch, sum(map(len, examples[i]))))
    columns = {
        "input_ids": [examples[i].prompt + examples[i].completion for i in order],
        "labels": [(-100,) * len(examples[i].prompt) + examples[i].completion for i in order],
    }
    config = SFTConfig(
        **common,
        per_device_train_batch_size=stage.batch // stage.micro_batches,
        train_sampling_strategy="sequential",
        dataset_kwargs={"skip_prepare_dataset": True},
        max_length=None,
        loss_type="nll",
        lr_scheduler_type="warmup_stable_decay",
        warmup_steps=stage.steps // 50,
        lr_scheduler_kwargs={"num_decay_steps": round(stage.steps * stage.decay_share), "decay_type": "linear"},
    )
    return SFTTrainer(
        model,
        args=config,
        train_dataset=Dataset.from_dict(columns),
        processing_class=setting.codec.tokenizer,
        optimizers=(MuonWithAdamW(model, stage.learning_rate) if setting.recipe.model else None, None),
    )


def dpo(model: Any, setting: Setting, stage: Dpo, **common: Any) -> Any:
    if not (pairs := data.preference_pairs(data.sampled(setting.live(model), setting, stage))):
        raise InputError(
            f"No problem has both a correct and a wrong sample among {stage.budget:,}, so there is nothing to "
            "prefer. Use other problems, another format, more tokens or an [sft] stage."
        )
    say(f"{len(pairs):,} preference pairs from {stage.budget:,} samples")
    tokenizer = setting.codec.tokenizer
    texts = {
        "prompt": [right.case.prompt.text.removeprefix(_added_bos(tokenizer)) for right, _ in pairs],
        "chosen": [right.text for right, _ in pairs],
        "rejected": [wrong.text for _, wrong in pairs],
    }
    config = DPOConfig(
        **common,
        per_device_train_batch_size=stage.batch // stage.micro_batches,
        beta=stage.beta,
        max_length=None,
        lr_scheduler_type="constant",
    )
    reference = None if setting.recipe.lora else copy.deepcopy(model)
    return DPOTrainer(model, reference, args=config, train_dataset=Dataset.from_dict(texts), processing_class=tokenizer)


def _added_bos(tokenizer: Any) -> str:
    """TRL tokenizes the prompt again, so a chat template's own BOS must not be in it if the tokenizer adds one."""
    return tokenizer.bos_token if tokenizer.bos_token_id in tokenizer("")["input_ids"] else ""


def rl(model: Any, setting: Setting, stage: Rl, **common: Any) -> Any:
    with torch.random.fork_rng():
        frozen = model if setting.recipe.lora else copy.deepcopy(model)  # An adapter is merged into copies.
        reference = load_checkpoint(frozen, tokenizer=setting.codec.tokenizer) if stage.kl else None
    return PolicyTrainer(model, reference, setting, stage, **common)


TRAINERS: dict[str, Any] = {"warmup": warmup, "sft": sft, "dpo": dpo, "rl": rl}


def arguments(stage: Stage, seed: int, scratch: Path) -> dict[str, Any]:
    """What all trainers are told. TRL's defaults of bfloat16 and checkpointing slow a tiny model several times over."""
    reuse = stage.updates_a_batch
    return {
        "output_dir": str(scratch),
        "max_steps": stage.steps,
        "learning_rate": stage.learning_rate,
        "gradient_accumulation_steps": stage.micro_batches,
        "seed": seed,
        "bf16": False,
        "activation_checkpointing": False,
        "use_cpu": not torch.cuda.is_available(),
        "save_steps": reuse * -(-stage.steps // (RESUME_POINTS * reuse)),
        "save_total_limit": 2,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": "none",
    }


def run(trainer: Any, title: str, on_step: Callable[[int], None]) -> pd.DataFrame:
    """Train from the last whole resume point, if there is one. Returns a row of metrics for each step."""
    if trainer.args.world_size > 1:
        raise InputError("A recipe trains in one process. Run it with no launcher; a study takes --workers.")
    if trainer.args.n_gpu > 1:
        raise InputError("A recipe trains on one GPU. Choose it with CUDA_VISIBLE_DEVICES, or give --workers.")
    scratch = Path(trainer.args.output_dir)
    done = max((int(path.parent.name.rpartition("-")[2]) for path in scratch.glob(f"checkpoint-*/{WHOLE}")), default=0)
    start = scratch / f"checkpoint-{done}" if done else None

    class Watch(TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
            if "loss" in logs:
                if not math.isfinite(logs["loss"] + logs.get("grad_norm", 0.0)):
                    raise InputError(
                        f"The loss or its gradient is not finite at step {state.global_step} of {title}. "
                        "Lower the learning rate, or train in float32."
                    )
                on_step(state.global_step)
                advance(1)

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            folder = scratch / f"checkpoint-{state.global_step}"
            if hasattr(trainer, "save_extra"):
                trainer.save_extra(folder)
            (folder / WHOLE).touch()

    if start and hasattr(trainer, "load_extra"):
        trainer.load_extra(start)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Watch())
    with bar(title, trainer.args.max_steps, done) as advance:
        trainer.train(resume_from_checkpoint=start and str(start))
    log = pd.DataFrame([entry for entry in trainer.state.log_history if "loss" in entry])
    return log[[name for name in LOGGED if name in log]].rename(columns={"rewards/accuracies": "preference_accuracy"})
