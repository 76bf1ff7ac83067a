"""What a default math study costs, in multiples of the time of one checkpoint's samples.

python benchmarks/study_cost.py [PROBLEMS]

The task checks answers and lists no solutions, so it is studied as math is. The pair is the think organism, and every
step that waits for a gap is made to run. Only the jobs are timed, in the processor's seconds.
"""

import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import entrance_lens as el
from entrance_lens.probes.blends import protocol
from entrance_lens.studies.runner import Runner

PUZZLES = el.load_task("countdown", "ramble")


class CheckedOnly:
    format = {"prefill": " <think>", "stop": "</answer>"}  # noqa: RUF012

    def correct(self, row, completion):
        return PUZZLES.judge(el.Puzzle(tuple(row["numbers"]), row["target"]), completion).correct


def rows(count):
    for puzzle in el.load_problems(PUZZLES, count):
        question = PUZZLES.prompt(puzzle).removesuffix(PUZZLES.format.prefill)
        yield {"problem": question, "numbers": puzzle.numbers, "target": puzzle.target}


seconds: Counter[str] = Counter()
do_unit = Runner.work


def timed_unit(runner, unit):
    start = time.process_time()
    result = do_unit(runner, unit)
    seconds[runner._jobs[unit.job].work.job] += time.process_time() - start
    return result


if __name__ == "__main__":
    problems = int(sys.argv[1]) if sys.argv[1:] else 64
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Runner, "work", timed_unit),
        mock.patch.object(protocol, "no_loss", lambda run: None),
    ):
        (file := Path(folder) / "problems.json").write_text(json.dumps(list(rows(problems))))
        settings = {"task": CheckedOnly, "problems": str(file), "samples": 16, "max_new_tokens": 112, "figures": False}
        run = el.compare("organism:think-base", "organism:think-rl", out=Path(folder) / "run", **settings)
        print(f"skipped: {run.manifest.get('skipped', {})}")
    one_draw = seconds["samples"] / 2
    for name, taken in seconds.most_common():
        print(f"{name:<24}{taken / one_draw:6.1f}")
    print(f"{'all':<24}{seconds.total() / one_draw:6.1f} times {one_draw:.1f} s")
