"""Time the think organism's default study at a large model's cost, and set its map beside the small model's.

python benchmarks/inflated_study.py INFLATE.py [--shape 3b] [--problems 150] [--samples 64]

INFLATE.py takes a shape, a checkpoint's folder and a new folder, and pads the checkpoint to that shape without changing
its function. The large pair runs in its own dtype, which is bfloat16 on a GPU. The script fails if the estimate for
a group of layers lies outside the small model's interval.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import entrance_lens as el
from entrance_lens.models.layouts import ORGANISM


def inflated_pair(script: Path, shape: str, folder: Path) -> list[Path]:
    for name in ("base", "rl"):
        subprocess.run([sys.executable, script, shape, ORGANISM / "think" / name, folder / name], check=True)
    return [folder / "base", folder / "rl"]


def compare_maps(small: dict[str, Any], large: dict[str, Any]) -> bool:
    """Print each group's part in both, from their summaries' `map`. Returns whether all agree."""
    if not small or small.keys() != large.keys():
        print(f"The small pair has the maps {list(small)}, and the large one {list(large)}. Give more --problems.")
        return False
    agree = []
    for outcome in small:
        for ours, theirs in zip(*(maps[outcome]["intervals"]["groups"] for maps in (small, large)), strict=True):
            agree.append(ours["low"] - 1e-9 <= theirs["estimate"] <= ours["high"] + 1e-9)
            group = f"{outcome}, blocks {ours['blocks']}"
            print(f"{group:<32}small {el.Estimate.of(ours):+.3f}  large {el.Estimate.of(theirs):+.3f}")
    print(f"{sum(agree)} of {len(agree)} estimates lie inside the small model's intervals")
    return all(agree)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inflate", type=Path)
    parser.add_argument("--shape", default="3b")
    parser.add_argument("--problems", type=int, default=150)
    parser.add_argument("--samples", type=int, default=64)
    given = parser.parse_args()
    size = {"problems": given.problems, "samples": given.samples}
    with tempfile.TemporaryDirectory() as name:  # A stored run would resume, and take no time.
        folder = Path(name)
        pair = inflated_pair(given.inflate, given.shape, folder)
        start = time.perf_counter()
        large = el.compare(*pair, out=folder / "large", **size)
        minutes = (time.perf_counter() - start) / 60
        print(f"{given.shape} on {large.manifest['device']}, {size}: {minutes:.1f} min")
        small = el.compare(
            "organism:think-base", "organism:think-rl", out=folder / "small", probes="map", figures=False, **size
        )
        sys.exit(not compare_maps(small.summary["map"], large.summary["map"]))


if __name__ == "__main__":
    main()
