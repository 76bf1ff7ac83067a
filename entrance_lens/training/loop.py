"""Running one stage's trainer so that it can be interrupted, and stopping it when its loss is not finite."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from transformers import PrinterCallback, TrainerCallback

from entrance_lens.errors import InputError
from entrance_lens.progress import bar
from entrance_lens.training.stage_settings import Stage

WHOLE = "whole"
"""Marks a trainer's checkpoint as completely written."""
RESUME_POINTS = 10
LOGGED = ["step", "loss", "grad_norm", "reward", "accuracy", "entropy", "mean_token_accuracy", "rewards/accuracies"]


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
