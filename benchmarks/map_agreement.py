"""The sampled map beside exact Shapley values over the same cells, on the organism read as free text.

    python benchmarks/map_agreement.py [--problems 20] [--samples 32]

The exact values take all 4,096 coalitions of the twelve cells. Exits 1 if one lies outside its estimate's interval.
"""

import argparse
import itertools
import sys
import tempfile

import numpy as np
import torch

from entrance_lens import Countdown, Puzzle, compare, load_checkpoint, load_format
from entrance_lens.analysis import groups, layer_map
from entrance_lens.analysis.estimators import shapley_weights
from entrance_lens.analysis.intervals import mean
from entrance_lens.hooks import ENTRANCE, ROLES, Gates, Role
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes import metrics
from entrance_lens.probes.cases import Case
from entrance_lens.progress import bar

AT_ONCE = 256


def exact_values(
    base: Checkpoint, rl: Checkpoint, case: Case, cells: list[tuple[groups.Group, str]], samples: int
) -> np.ndarray:
    """Each cell's Shapley value for one problem's exact family coverage."""
    sites = list(rl.network.units)
    spans = ["prompt" if role == Role.PROMPT else "entrance" if role in ENTRANCE else "after" for role in ROLES]
    masks = torch.tensor(
        [[[groups.holds(group, s.block) and own == span for own in spans] for s in sites] for group, span in cells]
    )
    coalitions = list(itertools.product((False, True), repeat=len(cells)))
    gates = torch.einsum("cg,gsr->csr", torch.tensor(coalitions).float(), masks.float())
    metric, sampling = metrics.coverage("family", samples), case.task.format.sampling
    values = [
        metrics.measure(rl, [case] * len(some), metric, sampling, [[Gates(base, sites, some)]])[0]
        for some in gates.split(AT_ONCE)
    ]
    return shapley_weights(coalitions) @ np.concatenate(values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", type=int, default=20)
    parser.add_argument("--samples", type=int, default=32)
    given = parser.parse_args()
    base, rl = (load_checkpoint(f"organism:{name}", device="cpu") for name in ("base", "rl"))
    with tempfile.TemporaryDirectory() as out:
        settings = {"format": "steps-free", "unit": "family", "probes": "map", "device": "cpu", **vars(given)}
        run = compare(base.name, rl.name, out=out, **settings)
        found, problems = layer_map.maps(run)["coverage"], run.table("problems")
    task, cells = Countdown(load_format("steps")), list(found.cells)
    cases = [
        Case(task, Puzzle(tuple(row.numbers.tolist()), int(row.target)), rl.codec) for row in problems.itertuples()
    ]
    exact = dict.fromkeys(cells, 0.0)
    with bar("exact Shapley values", len(cases)) as advance:
        for case in cases:
            for cell, value in zip(cells, exact_values(base, rl, case, cells, given.samples), strict=True):
                exact[cell] += value / len(cases)
            advance(1)

    rows = {
        f"{groups.group_name(group)}, {span}": (own, exact[group, span]) for (group, span), own in found.cells.items()
    }
    for group, own in found.by_group.items():
        rows[groups.group_name(group)] = (own, sum(exact[group, span] for span in groups.POSITIONS))
    rows["the whole gap"] = (found.gap, sum(exact.values()))
    missed = 0
    for name, (own, truth) in rows.items():
        estimate = mean(own)
        inside = estimate.low - 1e-6 <= truth <= estimate.high + 1e-6
        missed += not inside
        print(f"{name:<34} sampled {estimate:+.3f}  exact {truth:+.3f}  {'' if inside else 'outside'}")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
