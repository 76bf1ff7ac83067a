"""Runs that are made up from each checkpoint's chances of writing each solution."""

from pathlib import Path

import calibration
import numpy as np
import pandas as pd

from entrance_lens.runs.store import Run

NAMES, SAMPLES, LABELS = [f"{n:02}" for n in range(60)], 16, list("abcd")
EVEN, NARROW = [0.2] * 4, [0.8, 0, 0, 0]


def samples_of(base, rl, seed=0):
    """From each checkpoint's chance of writing each solution."""
    table = calibration.grid(checkpoint=["base", "rl"], problem=NAMES, sample=range(SAMPLES))
    rng, size = np.random.default_rng(seed), len(table) // 2
    drawn = np.concatenate([rng.choice([*LABELS, None], size, p=[*p, max(0, 1 - sum(p))]) for p in (base, rl)])
    label = pd.array(drawn, "string")
    table = table.assign(family=label, canonical=label, distinct=label, correct=~label.isna(), listed=True)
    return table.assign(entrance="1+", truncated=False, reason="wrong_value", first_calculation=label)


def run_of(samples=None, probes=("access", "blends", "prompts"), unit="canonical", **tables):
    solutions = calibration.grid(problem=NAMES, family=LABELS)
    tables = {
        "samples": samples_of(EVEN, NARROW) if samples is None else samples,
        "solutions": solutions.assign(canonical=solutions["family"], distinct=solutions["family"]),
        "problems": pd.DataFrame({"problem": NAMES, "selection": np.arange(len(NAMES)) % 3 == 0}),
        **tables,
    }
    study = {"unit": unit, "samples": SAMPLES, "alpha": 0.5, "margin": 0.02, "probes": ["samples", *probes]}
    study["format"] = {"style": "free", "diversity_prompts": ["Be creative."]}
    return Run(Path(), {"study": study, "problems": {"studied": len(NAMES)}, "tables": []}, tables)


def around(value, seed=0):
    return value + np.random.default_rng(seed).normal(0, 0.02, len(NAMES))


def arms_of(gains, accuracy=0.0):
    noisy = {key: around(gain, seed) for seed, (key, gain) in enumerate(gains.items())}
    return calibration._arms(NAMES, noisy, accuracy)["arms"]
