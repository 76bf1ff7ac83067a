"""How often a verdict says "supported" when it should not, and how often when it should.

    python benchmarks/calibration.py [--tables 2000] [--problems 100] [--claim NAME]

For each claim, tables are simulated with one contrast exactly at zero and the others clearly true, which is the
hardest case for the rule. They then go through the claim's own code, with its choice of families, prompt or blend.
A one-sided error of 2.5% is nominal. Power is measured with the same noise and the stated effect. The rule alone is
then tried on sparse and on skewed contrasts. The script fails if a rate is over three standard errors too high.
"""

import argparse
import math
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from entrance_lens.analysis.claim import decide
from entrance_lens.probes.built_in import CLAIMS
from entrance_lens.runs.store import Run

NOMINAL = 0.025
SAMPLES, FAMILIES, MARGIN = 64, 4, 0.02
PAIR = ("base", "rl")
BLENDS = [("blend", w, a) for w in ("early", "middle", "late", "paper", "all") for a in (0.25, 0.5, 0.75, 1.0)]

Tables = dict[str, pd.DataFrame]
Rng = np.random.Generator


def grid(**levels: object) -> pd.DataFrame:
    return pd.MultiIndex.from_product(list(levels.values()), names=list(levels)).to_frame(index=False)


def skewed(rng: Rng, size: int | tuple[int, ...], spread: float) -> np.ndarray:
    """Noise with mean 0 and skewness 1: an intervention usually does a little, and now and then a lot."""
    return spread * (rng.gamma(4, size=size) - 4) / 2


def coverage_falls(rng: Rng, names: list[str], effect: float) -> Tables:
    """Each checkpoint has its own uneven family probabilities. RL also loses a share `effect` of its families."""
    shares = rng.dirichlet(np.full(FAMILIES, 0.4), (2, len(names))) * rng.beta(2, 2, (len(names), 1))
    shares[1] *= rng.random(shares[1].shape) >= effect
    drawn = (rng.random((2, len(names), SAMPLES, 1)) > shares.cumsum(-1)[:, :, None]).sum(-1).ravel()
    label = np.array([*map(str, range(FAMILIES)), ""])[drawn]
    samples = grid(checkpoint=PAIR, problem=names, sample=range(SAMPLES))
    solutions = grid(problem=names, family=list(map(str, range(FAMILIES))))
    return {
        "samples": samples.assign(correct=drawn < FAMILIES, family=label, canonical=label, distinct=label),
        "solutions": solutions.assign(canonical=solutions["family"], distinct=solutions["family"]),
    }


def _access(names: list[str], access: np.ndarray, execution: np.ndarray, *, leaks: bool = False) -> Tables:
    """What the families lack goes to an infeasible opening or, if it `leaks`, to text with no entrance."""
    table = grid(checkpoint=PAIR, problem=names, family=range(FAMILIES))
    columns = {"access": access.ravel(), "access_no_top_p": access.ravel(), "execution": execution.ravel()}
    rest = (1 - access.sum(axis=-1)).clip(min=0).ravel() * (not leaks)
    elsewhere = {"family": -1, "feasible": False, "access": rest, "access_no_top_p": rest}
    infeasible = grid(checkpoint=PAIR, problem=names).assign(**elsewhere)
    return {
        "access": pd.concat([table.assign(feasible=True, **columns), infeasible]),
        "families": grid(problem=names, family=range(FAMILIES)).assign(chance=0.02),
    }


def access_not_execution(rng: Rng, names: list[str], effect: float) -> Tables:
    """RL scales both factors by draws from one law, and wipes out the access of a share `effect` of families."""
    size = (len(names), FAMILIES)
    access, execution = rng.dirichlet(np.ones(FAMILIES), len(names)), rng.beta(2, 2, size)
    kept = rng.beta(0.7, 0.7, (2, *size))
    kept[0] *= rng.random(size) >= effect
    return _access(names, np.stack([access, access * kept[0]]), np.stack([execution, execution * kept[1]]))


def open_inside(rng: Rng, names: list[str], effect: float) -> Tables:
    """RL's execution is on average half the base's, plus `effect` times the base's. Access decides who is judged."""
    size = (len(names), FAMILIES)
    execution, share = rng.beta(2, 2, size), 0.5 + effect
    after = execution * rng.beta(1.5 * share, 1.5 * (1 - share), size)
    return _access(names, rng.dirichlet(np.full(FAMILIES, 0.5), (2, len(names))), np.stack([execution, after]))


def entrance_shift(rng: Rng, names: list[str], effect: float) -> Tables:
    """The shift at the entrance varies more than at later choices, and is `effect` nats a token larger."""
    table = grid(checkpoint=PAIR, problem=names, role=["first_operand", "later_choice"]).assign(step=0, tokens=2.0)
    shifts = np.stack([0.4 + effect + skewed(rng, len(names), 0.6), 0.4 + skewed(rng, len(names), 0.2)], axis=1)
    return {"likelihood": table.assign(nll=2.0 * np.concatenate([np.ones(shifts.size), 1 + shifts.ravel()]))}


def _arms(names: list[str], coverage: dict[tuple, np.ndarray], accuracy: np.ndarray | float = 0.0) -> Tables:
    """Each arm's changes against the RL model."""
    keys, zeros = [("rl", "", 0.0), *coverage], np.zeros((1, len(names)))
    table = pd.DataFrame(
        [(*key, name) for key in keys for name in names], columns=["kind", "window", "value", "problem"]
    )
    gains = 0.5 + np.concatenate([zeros, list(coverage.values())]).ravel()
    costs = 0.5 + np.concatenate([zeros, np.broadcast_to(accuracy, (len(coverage), len(names)))]).ravel()
    return {"arms": table.assign(family=gains, canonical=gains, pass_at_1=costs)}


def prompting_fails(rng: Rng, names: list[str], effect: float) -> Tables:
    """Each of three prompts recovers a quarter of a loss of 0.3, less `effect`."""
    gains = {("prompt", f"prompt {n}", 0.0): 0.075 - effect + skewed(rng, len(names), 0.08) for n in (1, 2, 3)}
    return _arms(names, gains | {("base", "", 0.0): 0.3 + skewed(rng, len(names), 0.2)})


def late_layers(rng: Rng, names: list[str], effect: float) -> Tables:
    """The middle third restores as much as the late one, less `effect`. The other rivals restore nothing."""
    means = {("blend", "late"): 0.1, ("blend", "middle"): 0.1 - effect, ("blend", "early"): 0, ("random", "1"): 0}
    return _arms(names, {(*key, 0.5): mean + skewed(rng, len(names), 0.07) for key, mean in means.items()})


def beyond_sharpening(rng: Rng, names: list[str], effect: float) -> Tables:
    """The better of two colder temperatures leaves, on average, half of each problem's change plus `effect` of it."""
    whole, share = rng.gamma(2, 0.4, len(names)), 0.5 + effect
    left = whole * rng.gamma(3, share / 3, len(names))
    table = grid(temperature=[1.0, 0.5, 0.25], problem=names)
    return {"tempered": table.assign(divergence=np.concatenate([whole, left, 1.2 * left]))}


def entrance_beats_midway(rng: Rng, names: list[str], effect: float) -> Tables:
    gains = {"entrance": effect + skewed(rng, len(names), 0.2), "second opening": skewed(rng, len(names), 0.1)}
    return _arms(names, {("base_logits", place, 1.0): 0.1 + gain for place, gain in gains.items()})


def free_repair(rng: Rng, names: list[str], effect: float) -> Tables:
    """All twenty blends raise coverage, and all cost exactly the margin, less `effect`."""
    gains = {key: 0.1 + skewed(rng, len(names), 0.07) for key in BLENDS}
    return _arms(names, gains, effect - MARGIN - skewed(rng, (len(BLENDS), len(names)), 0.05))


SIMULATIONS: dict[str, tuple[Callable[[Rng, list[str], float], Tables], float, str]] = {
    "coverage_falls": (coverage_falls, 0.15, "15% of families are lost"),
    "access_not_execution": (access_not_execution, 0.1, "10% more families lose their access"),
    "entrance_shift": (entrance_shift, 0.2, "0.2 nats a token"),
    "open_inside": (open_inside, 0.1, "execution is 60% of the base's"),
    "prompting_fails": (prompting_fails, 0.0375, "prompts recover an eighth of the loss"),
    "late_layers": (late_layers, 0.03, "0.03 more coverage than the middle third"),
    "beyond_sharpening": (beyond_sharpening, 0.12, "62% is left unexplained"),
    "entrance_beats_midway": (entrance_beats_midway, 0.06, "0.06 more coverage"),
    "free_repair": (free_repair, MARGIN, "no cost in pass@1"),
}


def support_rate(claim: str, effect: float, tables: int, problems: int = 100, seed: int = 0) -> float:
    rng, names = np.random.default_rng([seed, list(CLAIMS).index(claim)]), [f"{n:04}" for n in range(problems)]
    study = {"unit": "family", "samples": SAMPLES, "alpha": 0.5, "margin": MARGIN, "sampling": {"temperature": 1.0}}
    manifest = {"study": study, "tables": []}
    split = {"problems": pd.DataFrame({"problem": names, "selection": np.arange(problems) % 3 == 0})}
    runs = (Run(Path(), manifest, split | SIMULATIONS[claim][0](rng, names, effect)) for _ in range(tables))
    return sum(decide(CLAIMS[claim].contrasts(run), problems).verdict == "supported" for run in runs) / tables


SHAPES: dict[str, Callable[[Rng, int], np.ndarray]] = {
    "4% of problems differ, by one step either way": lambda rng, n: rng.choice(
        [-0.25, 0, 0.25], n, p=[0.02, 0.96, 0.02]
    ),
    "10% differ, by any amount": lambda rng, n: rng.normal(0, 0.2, n) * (rng.random(n) < 0.1),
    "skewness 1": lambda rng, n: skewed(rng, n, 0.1),
    "skewness -1": lambda rng, n: -skewed(rng, n, 0.1),
    "skewness -2": lambda rng, n: 0.1 - rng.exponential(0.1, n),
}
"""Contrasts with a mean of zero, on which a bootstrap alone does badly."""
UNSEEN_LOSSES = {
    "8% gain a little, and 2% lose four times that": lambda rng, n: rng.choice([-0.4, 0, 0.1], n, p=[0.02, 0.9, 0.08])
}
"""One table in eight has no loss at all, and is just like one of a true gain. It shows the limit of the rule."""


def shape_rate(shape: str, tables: int, problems: int = 100) -> float:
    rng = np.random.default_rng(zlib.crc32(shape.encode()))
    found = (decide({shape: (SHAPES | UNSEEN_LOSSES)[shape](rng, problems)}, problems) for _ in range(tables))
    return sum(one.verdict == "supported" for one in found) / tables


def standard_error(tables: int) -> float:
    return math.sqrt(NOMINAL * (1 - NOMINAL) / tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=2000)
    parser.add_argument("--problems", type=int, default=100)
    parser.add_argument("--claim", choices=list(SIMULATIONS))
    given = parser.parse_args()
    chosen = {claim: own for claim, own in SIMULATIONS.items() if given.claim in (None, claim)}
    reach, fewer = 3 * standard_error(given.tables), given.tables // 4
    print(f"Nominal: {NOMINAL:.1%}, or {NOMINAL - reach:.2%} to {NOMINAL + reach:.2%} within three standard errors.\n")
    print(
        f"| Claim | False support, {given.tables} tables | Power, {fewer} tables | At this effect |\n|---|---|---|---|"
    )
    with ProcessPoolExecutor() as pool:
        null = {claim: pool.submit(support_rate, claim, 0.0, given.tables, given.problems) for claim in chosen}
        true = {
            claim: pool.submit(support_rate, claim, effect, fewer, given.problems, seed=1)
            for claim, (_, effect, _) in chosen.items()
        }
        for claim, (_, _, description) in chosen.items():
            print(f"| `{claim}` | {null[claim].result():.2%} | {true[claim].result():.0%} | {description} |")
        shapes = (
            {}
            if given.claim
            else {name: pool.submit(shape_rate, name, given.tables, given.problems) for name in SHAPES | UNSEEN_LOSSES}
        )
        if shapes:
            print(f"\n| One contrast, with a mean of zero | False support, {given.tables} tables |\n|---|---|")
        for shape, rate in shapes.items():
            print(f"| {shape} | {rate.result():.2%} |")
    judged = [*null.values(), *(rate for shape, rate in shapes.items() if shape in SHAPES)]
    raise SystemExit(int(any(rate.result() > NOMINAL + reach for rate in judged)))


if __name__ == "__main__":
    main()
