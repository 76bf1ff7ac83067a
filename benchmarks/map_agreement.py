"""The map of free text beside the exact one, on the organism, which can be read either way.

    python benchmarks/map_agreement.py [--problems 40] [--samples 32] [--seeds 10]

The map of free text is drawn with several seeds on the same problems. Exits 1 if fewer than nine in ten of its
intervals, by block and by position, hold the exact value.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from entrance_lens import compare
from entrance_lens.analysis.maps import groups, layer_map
from entrance_lens.analysis.maps.layer_map import LayerMap
from entrance_lens.analysis.statistics.intervals import across_seeds

PAIR = ("organism:base", "organism:rl")
Place = tuple[groups.Group | None, str | None]


def maps(problems: int, samples: int, seeds: int) -> tuple[LayerMap, list[LayerMap]]:
    """Of coverage: the exact one, and that of free text under each seed."""
    settings = {"device": "cpu", "samples": samples, "figures": False}
    with tempfile.TemporaryDirectory() as folder:
        exact = compare(*PAIR, out=Path(folder, "exact"), problems=problems, probes="attribution", **settings)
        file = Path(folder, "problems.jsonl")
        exact.table("problems")[["numbers", "target"]].to_json(file, orient="records", lines=True)
        settings |= {"format": "steps-free", "probes": "map", "problems": str(file)}
        free = [compare(*PAIR, out=Path(folder, str(seed)), seed=seed, **settings) for seed in range(seeds)]
        return layer_map.of_outcome(exact, "coverage"), [layer_map.of_outcome(run, "coverage") for run in free]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", type=int, default=40)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=10)
    exact, free = maps(**vars(parser.parse_args()))
    places: dict[str, Place] = {groups.group_name(group): (group, None) for group in exact.by_group}
    places |= {groups.POSITION_NAMES[span]: (None, span) for span in (groups.PROMPT, groups.ENTRANCE)}

    rows, held = [], []
    for name, place in places.items():
        truth, parts = exact.part(*place).estimate, [found.part(*place) for found in free]
        held.append([part.low <= truth <= part.high for part in parts])
        of_all = across_seeds([part.estimate for part in parts])
        rows.append((name, f"{truth:+.3f}", f"{parts[0]:+.3f}", f"{of_all:+.3f}", f"{sum(held[-1])}/{len(free)}"))
    print(pd.DataFrame(rows, columns=["", "exact", "seed 0", "all seeds", "held"]).to_string(index=False))
    sys.exit(bool(np.mean(held) < 0.9))


if __name__ == "__main__":
    main()
