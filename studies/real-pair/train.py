"""Train the real pair: SmolLM2-135M learns Countdown in free text, and is then trained with TRL's `GRPOTrainer`.

    python studies/real-pair/train.py OUT [--seed N]

OUT gets the adapters `base` (on SmolLM2-135M) and `rl-20`, `rl-40` and `rl` (each on `base`), and each stage's log.
`--seed` is that of the GRPO stage: to repeat it on the same base, copy `base` into OUT first.
The same command resumes. The trainers are unmodified; the kit gives only the problems, the traces and the verifier.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
import peft
import safetensors.torch
import torch
import transformers
import trl
from transformers.trainer_utils import get_last_checkpoint

from entrance_lens.tasks.countdown.puzzles import Countdown, Puzzle, training_candidates
from entrance_lens.tasks.format import load_format
from entrance_lens.training.demonstrations import demonstrations

MODEL = "HuggingFaceTB/SmolLM2-135M"
SEED = 0
MIN_SOLUTIONS = 3
MICRO_BATCH = 4
NO_LOSS = -100

SFT_RANK, SFT_RATE, SFT_STEPS, SFT_TRACES_A_STEP = 16, 1.5e-3, 350, 16
GRPO_RANK, GRPO_RATE, GRPO_PROMPTS_A_STEP, GRPO_ROLLOUTS = 4, 6e-4, 4, 8
GRPO_CHECKPOINTS = {20: "rl-20", 40: "rl-40", 60: "rl"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=SEED)
    arguments = parser.parse_args()
    out = arguments.out
    format = load_format(str(Path(__file__).with_name("format.toml")))
    task = Countdown(format.model_copy(update={"diversity_prompts": ()}))  # Neither stage ever shows one.
    problems = [
        problem
        for problem in training_candidates(task, SEED)
        if len({solution.canonical for solution in task.solutions(problem)}) >= MIN_SOLUTIONS
    ]
    print(f"{len(problems):,} training problems")
    if not (out / "base").exists():
        teach(task, problems, out)
    if not (out / "rl").exists():
        reinforce(task, problems, out, arguments.seed)


def teach(task: Countdown, problems: list[Puzzle], out: Path) -> None:
    """Supervised training on the traces of a scripted solver, which rambles, fails and tries again."""
    traces = demonstrations(task, problems, SFT_STEPS * SFT_TRACES_A_STEP, SEED)
    encoder, rows = tokenizer(), []
    for start in range(0, len(traces), SFT_TRACES_A_STEP):  # Sorted within a step, so micro-batches have less padding.
        step = sorted(traces[start : start + SFT_TRACES_A_STEP], key=lambda trace: len(trace.completion))
        for trace in step:
            prompt = encoder.encode(prompt_of(task, trace.problem))
            completion = [*encoder.encode(trace.completion), encoder.eos_token_id]
            rows.append({"input_ids": prompt + completion, "labels": [NO_LOSS] * len(prompt) + completion})
    settings = transformers.TrainingArguments(
        **shared_settings(out / ".sft", SEED),
        max_steps=SFT_STEPS,
        gradient_accumulation_steps=SFT_TRACES_A_STEP // MICRO_BATCH,
        train_sampling_strategy="sequential",
        learning_rate=SFT_RATE,
        lr_scheduler_type="cosine",
        warmup_steps=20,
        save_steps=50,
    )
    trainer = transformers.Trainer(
        with_new_adapter(pretrained(), SFT_RANK, SEED),
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        data_collator=transformers.DataCollatorForSeq2Seq(encoder),
    )
    run(trainer, out / "sft.csv", ["loss"])
    keep_adapter(out / ".sft" / f"checkpoint-{SFT_STEPS}", out / "base", trained_on=MODEL)


def reinforce(task: Countdown, problems: list[Puzzle], out: Path, seed: int) -> None:
    """GRPO on the verifier's verdict alone. The loss, the clipping and the absence of a KL term are TRL's defaults."""

    def correct(completions: list[str], problem: list[int], **_: Any) -> list[float]:
        answered = (task.format.stop in text for text in completions)
        verdicts = (task.verify(problems[index], text) for index, text in zip(problem, completions, strict=True))
        return [float(whole and verdict.correct) for whole, verdict in zip(answered, verdicts, strict=True)]

    rows = [{"prompt": prompt_of(task, problem), "problem": index} for index, problem in enumerate(problems)]
    settings = trl.GRPOConfig(
        **shared_settings(out / ".grpo", seed),
        max_steps=max(GRPO_CHECKPOINTS),
        num_generations=GRPO_ROLLOUTS,
        gradient_accumulation_steps=GRPO_PROMPTS_A_STEP * GRPO_ROLLOUTS // MICRO_BATCH,
        max_completion_length=task.format.sampling.max_new_tokens,
        learning_rate=GRPO_RATE,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=3,
        save_steps=5,
    )
    base = peft.PeftModel.from_pretrained(pretrained(), out / "base").merge_and_unload()
    trainer = trl.GRPOTrainer(
        with_new_adapter(base, GRPO_RANK, seed),
        reward_funcs=correct,
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
    )
    run(trainer, out / "grpo.csv", ["reward", "entropy", "completions/mean_length", "completions/clipped_ratio"])
    for step, name in GRPO_CHECKPOINTS.items():
        keep_adapter(out / ".grpo" / f"checkpoint-{step}", out / name, trained_on="../base")


def prompt_of(task: Countdown, problem: Puzzle) -> str:
    return task.prompt(problem) + task.format.prefill


def pretrained() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")


def tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")


def with_new_adapter(model: Any, rank: int, seed: int) -> Any:
    transformers.set_seed(seed)
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora)


def shared_settings(scratch: Path, seed: int) -> dict[str, Any]:
    return {
        "output_dir": str(scratch),
        "seed": seed,
        "per_device_train_batch_size": MICRO_BATCH,
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "activation_checkpointing": False,
        "logging_steps": 1,
        "report_to": "none",
    }


def run(trainer: Any, log: Path, columns: list[str]) -> None:
    trainer.train(resume_from_checkpoint=get_last_checkpoint(trainer.args.output_dir))
    steps = pd.DataFrame([entry for entry in trainer.state.log_history if "loss" in entry])
    steps[["step", *columns]].to_csv(log, index=False, float_format="%.4g")


def keep_adapter(checkpoint: Path, folder: Path, *, trained_on: str) -> None:
    """Save a trainer's adapter alone, in bfloat16, which halves its size."""
    partial = folder.with_name(f".{folder.name}")
    config = peft.LoraConfig.from_pretrained(str(checkpoint))
    config.base_model_name_or_path = trained_on
    config.save_pretrained(str(partial))
    weights = safetensors.torch.load_file(checkpoint / "adapter_model.safetensors")
    halved = {name: weight.to(torch.bfloat16) for name, weight in weights.items()}
    safetensors.torch.save_file(halved, partial / "adapter_model.safetensors", metadata={"format": "pt"})
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


if __name__ == "__main__":
    main()
