"""The precision that the map of free text has for its cost, on the real pair.

    python benchmarks/map_precision.py [--problems 80] [--seed 0]

It maps coverage of spellings with 8 samples of up to 112 tokens. The cost is in multiples of the time of one
checkpoint's samples, with both checkpoints' included. Times are the processor's, on one thread.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from entrance_lens.analysis.groups import THIRDS, group_name, layer_groups
from entrance_lens.hooks import memory_budget
from entrance_lens.probes.layer_map.integration import sampled_maps, with_samples
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.stats.intervals import mean
from entrance_lens.studies.resolve import resolve
from entrance_lens.studies.study import Study

PAIR = Path(__file__).parents[1] / "studies" / "real-pair"
SETTINGS = {"unit": "canonical", "min_solutions": 3, "samples": 8, "max_new_tokens": 112, "device": "cpu"}
GIGABYTES = 3
TARGETS = {"cost": 7, "third": 0.035, "block": 0.006}


def half_width(by_problem: pd.Series) -> float:
    found = mean(by_problem)
    return (found.high - found.low) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.set_num_threads(1)
    names = {label: str(PAIR / label) for label in (BASE, RL)}
    resolved = resolve(Study.parse(names | SETTINGS | {"problems": given.problems}, "the benchmark"))
    pair, cases = (resolved.load(BASE), resolved.load(RL)), resolved.cases()
    drawing = (resolved.study.samples, resolved.sampling, given.seed)

    with memory_budget(GIGABYTES):
        started = time.process_time()
        ends = with_samples(*pair, cases, *drawing)
        one_checkpoint = (time.process_time() - started) / 2
        (tables,) = sampled_maps(*pair, cases, [resolved.unit], *drawing, ends)
        cost = (time.process_time() - started) / one_checkpoint

    by_block = tables["attribution"].query("block >= 0").pivot_table("value", "problem", "block", "sum")
    thirds = {group: by_block[list(group)].sum(axis=1) for group in layer_groups(THIRDS, by_block.shape[1])[:-1]}
    print(f"one checkpoint's samples: {one_checkpoint:.0f} s; the gap: {mean(by_block.sum(axis=1)):+.3f}")
    for group, values in thirds.items():
        print(f"{group_name(group)}: {mean(values):+.3f}")
    found = {
        "cost": cost,
        "third": max(map(half_width, thirds.values())),
        "block": np.sqrt((by_block.apply(half_width) ** 2).mean()),
    }
    words = {"cost": "cost", "third": "the widest third's half-width", "block": "a block's (root mean square)"}
    for name, value in found.items():
        print(f"{words[name]}: {value:.3g}, for a target of {TARGETS[name]:g}")


if __name__ == "__main__":
    main()
