"""Each command and public function on a small input and on one ten times larger, in the processor's seconds.

python benchmarks/tenfold.py

Commands run in this process, so the start of Python and torch is not counted. A ratio far above ten is a fault.
"""

import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import entrance_lens as el
from entrance_lens import hooks
from entrance_lens.cli import main

PAIR = ["organism:base", "organism:rl"]
THINK = ["organism:think-base", "organism:think-rl"]
TASK = el.load_task("countdown", "steps")
BASE, RL = map(el.load_checkpoint, PAIR)


def command(*words):
    try:
        main(list(map(str, words)))
    except SystemExit as stop:
        if stop.code:
            raise RuntimeError(f"{words[0]} exited with {stop.code}") from None


def prompts(count):
    return [hooks.make_prompt(TASK, problem, RL) for problem in el.load_problems(TASK, count, seed=5)]


def trees(count):
    return [(prompt, [" 1 + 2 = 3 ; 3 + 4 = 7", " 2 * 3 = 6"]) for prompt in prompts(count)]


def compare(folder, size):
    command(
        "compare",
        *PAIR,
        "--problems",
        4 * size,
        "--seed",
        5,
        "--probes",
        "attribution",
        "--no-figures",
        "--out",
        folder,
    )


def score(folder, size):
    rows = (
        {"problem": f"What is {n} + 1?", "answer": n + 1, "completions": [f"So {n + k}." for k in range(8)]}
        for n in range(30 * size)
    )
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command("score", folder / "rows.jsonl", "--task", "math")


PATCHES = [[hooks.ActivationPatch(BASE, f"blocks.{block}.hook_resid_post")] for block in range(6)]
WORK = {
    "compare": compare,
    "report": lambda folder, _: command("report", folder),
    "diff": lambda folder, _: command("diff", folder, folder),
    "score": score,
    "attribute": lambda _, size: el.attribute(*THINK, problems=2 * size, samples=4, max_new_tokens=64, seed=5),
    "compare_runs": lambda _, size: el.compare_runs(BASE, ["organism:rl-50", RL], problems=4 * size, samples=8),
    "divergence": lambda _, size: el.divergence(BASE, RL, [(one, " 1 + 2 = 3") for one in prompts(20 * size)]),
    "hooks.sample": lambda _, size: hooks.sample(RL, prompts(8 * size), 32, TASK.format.sampling),
    "hooks.score": lambda _, size: hooks.score(RL, trees(20 * size), hooks.Sampling()),
    "hooks.sweep": lambda _, size: hooks.sweep(RL, trees(10 * size), hooks.Sampling(), PATCHES),
}


def seconds(work, folder, size):
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        work(folder, size)
    return time.process_time() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        for name, work in WORK.items():
            once, tenfold = seconds(work, Path(small), 1), seconds(work, Path(large), 10)
            print(f"{name:<16}{once:7.2f} s{tenfold:8.2f} s{tenfold / once:6.1f} times", flush=True)
