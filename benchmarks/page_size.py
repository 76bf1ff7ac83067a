"""The size of the report, and the time to write it, for the real pair's run blown up to many long samples.

    python benchmarks/page_size.py OUT [PROBLEMS] [TOKENS]

The words are drawn independently by Zipf's law and every score and choice is random, so they compress badly.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from entrance_lens import Run, open_run
from entrance_lens.probes.layer_map import carriers, credit, map_checks, token_parts
from entrance_lens.report.writing import write_report

REAL = Path(__file__).parents[1] / "studies" / "real-pair" / "run"
RNG = np.random.default_rng(0)
WORDS = np.array(
    [" " + "".join(RNG.choice(list("etaoinshrdlucmfw"), RNG.integers(1, 7))) for _ in range(30_000)], object
)
WIDTHS = np.array(list(map(len, WORDS)), np.int16)


def word_ids(count: int) -> np.ndarray:
    return (len(WORDS) ** RNG.random(count)).astype(np.int32) - 1


def texts(count: int, length: int) -> list[str]:
    return ["".join(WORDS[word_ids(length)]) for _ in range(count)]


def repeated(real: Run, problems: int) -> dict[str, pd.DataFrame]:
    keys = np.resize(real.table("problems")["problem"], problems)
    copies = pd.DataFrame({"problem": keys, "copy": [f"{key} #{place}" for place, key in enumerate(keys)]})
    names = set(real.tables) - {token_parts.CHOICES, token_parts.SITE_SCORES, map_checks.SWAP_SAMPLES}
    tables = {name: copies.merge(real.table(name)) for name in names}
    return {name: table.drop(columns="problem").rename(columns={"copy": "problem"}) for name, table in tables.items()}


def long_tokens(roles: np.ndarray, length: int) -> dict[str, object]:
    """With the roles of a real sample, over and over."""
    ids = word_ids(length)
    return {
        "ids": ids,
        "text": "".join(WORDS[ids]),
        "widths": WIDTHS[ids],
        "roles": np.resize(roles[roles > 0], length),
        "scores": RNG.standard_normal(length, np.float32),
    }


def random_choices(length: int) -> dict[str, object]:
    chances = RNG.dirichlet(np.ones(token_parts.CHOICES_KEPT), length)
    return {"written": chances[:, 0], "tokens": WORDS[word_ids(chances.size)], "chances": chances.ravel()}


def made_up(folder: Path, problems: int, length: int) -> Run:
    real = open_run(REAL)
    tables = repeated(real, problems)
    tables["problems"]["prompt"] = texts(problems, 400)
    tables["samples"]["completion"] = texts(len(tables["samples"]), length)
    tokens = tables[credit.TOKEN_TABLE]
    tables[credit.TOKEN_TABLE] = tokens[credit.KEYS].join(pd.DataFrame(long_tokens(r, length) for r in tokens["roles"]))
    swapped = tables["samples"].query("checkpoint == 'base'").assign(kind=map_checks.LEADING)
    tables[map_checks.SWAP_SAMPLES] = swapped[swapped["problem"].isin(tables[map_checks.SWAPS]["problem"])]
    manifest = json.loads(json.dumps(real.manifest)) | {"tables": sorted(tables)}
    manifest["problems"]["studied"] = problems
    chosen = carriers.samples_to_read_again(Run(folder, manifest, tables))
    sites = 2 * manifest["model"]["blocks"] + 3
    by_site = [RNG.integers(-127, 128, length * sites, np.int8) for _ in range(len(chosen))]
    tables[token_parts.SITE_SCORES] = chosen.assign(scale=0.01, scores=by_site)
    chosen = chosen.merge(pd.DataFrame({"kind": ["base", "rl"]}), how="cross")
    tables[token_parts.CHOICES] = chosen.join(pd.DataFrame(random_choices(length) for _ in range(len(chosen))))
    return Run(folder, manifest, tables)


def main(out: str, problems: str = "500", length: str = "4000") -> None:
    run = made_up(Path(out), int(problems), int(length))
    start = time.process_time()
    write_report(run)
    print(f"{run.report.stat().st_size / 1e6:.1f} MB in {time.process_time() - start:.0f} s of processor time")


if __name__ == "__main__":
    main(*sys.argv[1:])
