"""A task of one's own is a class with a verifier and an entrance. This one asks whether a trace ever multiplies.

Run it to study the organism on it. The same class serves the commands: --task examples/own_task.py:Multiplies
"""

import json
from pathlib import Path

import entrance_lens as el


class Multiplies:
    entrance = r"\d+ ([-+*/])"
    """The first match's group is the entrance: here, the first operator alone."""

    def correct(self, row, completion):
        return "*" in completion and completion.endswith(f"= {row['target']}")


if __name__ == "__main__":
    Path("runs").mkdir(exist_ok=True)
    rows = [{"problem": f"use 2 3 4 {n} make {n + 10} :", "target": n + 10} for n in range(4, 10)]
    (problems := Path("runs/own.jsonl")).write_text("\n".join(map(json.dumps, rows)))
    settings = {"task": f"{__file__}:Multiplies", "problems": problems, "samples": 16, "max_new_tokens": 24}
    run = el.compare("organism:base", "organism:rl", out="runs/own", probes="access", **settings)
    print(run.measures.query("measure in ['pass_at_1', 'sampled_entrance_entropy']"))
