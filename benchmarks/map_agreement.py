"""The map of free text beside the exact one, on the organism, which can be read either way.

    python benchmarks/map_agreement.py [--problems 28] [--samples 16] [--seeds 30]

The map of free text is drawn with several seeds on the same problems, without top-p and with it. Exits 1 unless 90% to
99% of the blocks' intervals hold the exact value, in both.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import pandas as pd

import entrance_lens as el
from entrance_lens.progress import silenced
from entrance_lens.stats.intervals import across_seeds

PAIR = ("organism:base", "organism:rl")
POSITIONS = ["prompt", "entrance"]


def parts(found: el.Map) -> pd.DataFrame:
    return pd.concat([found.by("block").rename("block {}".format), found.by("position").loc[POSITIONS]])


def agreement(problems: int, samples: int, seeds: int, top_p: float) -> pd.DataFrame:
    """Of coverage, by block and position."""
    settings = {"device": "cpu", "samples": samples, "top_p": top_p}
    with tempfile.TemporaryDirectory() as folder, silenced():
        exact = parts(el.attribute(*PAIR, out=Path(folder, "exact"), problems=problems, **settings))["estimate"]
        file = Path(folder, "problems.jsonl")
        studied = el.open_run(Path(folder, "exact")).table("problems")
        studied[["numbers", "target"]].to_json(file, orient="records", lines=True)
        settings |= {"format": "steps-free", "problems": str(file)}
        free = [parts(el.attribute(*PAIR, seed=seed, **settings)) for seed in range(seeds)]
    estimates = pd.concat([table["estimate"] for table in free], axis=1)
    return pd.DataFrame(
        {
            "exact": exact.map("{:+.3f}".format),
            "all seeds": estimates.apply(lambda of_seeds: f"{across_seeds(of_seeds):+.3f}", axis=1),
            "held": sum(exact.between(table["low"], table["high"]).astype(int) for table in free),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", type=int, default=28)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=30)
    given, shares = parser.parse_args(), []
    for top_p in (1.0, 0.9):
        table = agreement(**vars(given), top_p=top_p)
        shares.append(table["held"].drop(POSITIONS).mean() / given.seeds)
        print(f"top-p {top_p:g}: {shares[-1]:.1%} of the blocks' intervals hold the exact value\n{table}\n", flush=True)
    sys.exit(not all(0.9 <= share <= 0.99 for share in shares))


if __name__ == "__main__":
    main()
