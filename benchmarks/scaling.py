"""Time and peak memory of whole studies, each in a process of its own, beside what --dry-run forecasts.

python benchmarks/scaling.py [problems] [smollm2] [qwen] [thicket]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "entrance_lens", "compare", "--device", "cpu"]
SMOLLM2 = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def measured(command: list[str], folder: Path) -> tuple[float, float]:
    """Seconds, and peak resident gigabytes."""
    start = time.perf_counter()
    with (folder / "log").open("w") as log:
        child = subprocess.Popen(command, stdout=log, stderr=log)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit((folder / "log").read_text())
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def study(name: str, arguments: list[str], folder: Path) -> tuple[float, float]:
    forecast = subprocess.run([*COMMAND, *arguments, "--dry-run"], capture_output=True, text=True, check=True).stdout
    seconds, peak = measured([*COMMAND, *arguments, "--out", str(folder / name)], folder)
    print(f"{name}: {seconds / 60:.1f} min, {peak:.2f} GB\n  {forecast.splitlines()[-1]}", flush=True)
    return seconds, peak


def problems(folder: Path) -> None:
    arguments = ["organism:base", "organism:rl", "--probes", "attribution", "--problems"]
    few, many = (study(f"{count} problems", [*arguments, str(count)], folder) for count in (32, 320))
    print(f"Ten times the problems: {many[0] / few[0]:.1f} times the time, {many[1] / few[1]:.2f} times the memory")


def smollm2(folder: Path) -> None:
    study(
        "SmolLM2",
        [*SMOLLM2, "--problems", "2", "--samples", "16", "--probes", "attribution", "--attribute", "entropy"],
        folder,
    )


def qwen(folder: Path) -> None:
    measured([sys.executable, str(Path(__file__).with_name("random_pair.py")), "0.5b", str(folder)], folder)
    pair = [str(folder / name) for name in ("base", "rl")]
    small = ["--format", "direct", "--problems", "1", "--samples", "8", "--max-new-tokens", "12"]
    study("Qwen2.5-0.5B's shape", [*pair, *small], folder)


def thicket(folder: Path) -> None:
    """Sampling from 16 random adapters of rank 8 on SmolLM2, and from a thicket of the first alone."""
    make = f"""
import peft, transformers
config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, lora_alpha=0.1)
model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained({SMOLLM2[0]!r}), config)
for number in range(16):
    model.save_pretrained(f"{folder}/{{number}}", save_embedding_layers=False)
    for name, weight in model.named_parameters():
        weight.data.normal_(std=0.02) if "lora_" in name else None
"""
    draw = """
import sys, entrance_lens as el
from entrance_lens import hooks
model, task = el.load_checkpoint(sys.argv[1], device="cpu"), el.Countdown(el.load_format("direct"))
hooks.sample(model, [hooks.make_prompt(task, el.Puzzle((2, 3, 4), 9), model)], 16, hooks.Sampling(max_new_tokens=4))
"""
    measured([sys.executable, "-c", make], folder)
    peaks = []
    for count in (1, 16):
        (folder / "thicket.json").write_text(json.dumps({"members": list(map(str, range(count)))}))
        peaks.append(measured([sys.executable, "-c", draw, str(folder)], folder)[1])
    print(
        f"One adapter: {peaks[0]:.2f} GB; a thicket of 16: {peaks[1]:.2f} GB, {peaks[1] / peaks[0]:.2f} times as much"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        parts = {"problems": problems, "smollm2": smollm2, "qwen": qwen, "thicket": thicket}
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
