"""How often the band for the difference in pass@k is wrong, in simulated studies.

    python benchmarks/pass_band.py

Each problem has its own chance of a correct sample. With no difference both checkpoints share it, and the band should
exclude zero at some k in 5% of the studies. When RL is sharpened, it should miss the true curve as rarely. Exits 1 if
either share is surely above 8%.
"""

import argparse
import sys
from collections.abc import Callable

import numpy as np
from scipy import stats

from entrance_lens.probes.samples.pass_curve import simultaneous_band
from entrance_lens.stats.estimators import found_within

DIFFICULTIES = {"mixed": (0.5, 0.5), "hard": (0.3, 3), "easy": (4, 2)}
"""The parameters of the beta distribution of the base's chances."""
SIZES = ((20, 16), (60, 64), (200, 32), (1000, 128))
"""Problems, and samples a problem."""
MOST_MISSES = 0.08

Training = Callable[[np.ndarray], np.ndarray]


def unchanged(chances: np.ndarray) -> np.ndarray:
    return chances


def sharpened(chances: np.ndarray) -> np.ndarray:
    """Problems that were mostly solved always are, and those that were rarely solved are lost."""
    return chances**2 / (chances**2 + 0.4 * (1 - chances) ** 2)


def misses(training: Training, difficulty: str, problems: int, samples: int, studies: int, seed: int = 0) -> int:
    """In how many studies the band misses the true difference at some k."""
    generator = np.random.default_rng(seed)
    population = stats.beta.ppf((np.arange(20_000) + 0.5) / 20_000, *DIFFICULTIES[difficulty])
    ks = np.arange(1, samples + 1)
    truth = ((1 - population[:, None]) ** ks - (1 - training(population)[:, None]) ** ks).mean(axis=0)
    missed = 0
    for _ in range(studies):
        chances = generator.choice(population, problems)
        base = found_within(generator.binomial(samples, chances), samples, samples)
        rl = found_within(generator.binomial(samples, training(chances)), samples, samples)
        band = simultaneous_band(rl - base)
        missed += bool(((band.low > truth) | (band.high < truth)).any())
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=200, help="for each size and difficulty")
    studies = parser.parse_args().studies
    failed = False
    for training in (unchanged, sharpened):
        for problems, samples in SIZES:
            counts = [
                misses(training, difficulty, problems, samples, studies, seed)
                for seed, difficulty in enumerate(DIFFICULTIES)
            ]
            share = stats.binomtest(sum(counts), len(counts) * studies)
            low, high = share.proportion_ci()
            failed |= low > MOST_MISSES
            print(
                f"{training.__name__}, {problems} problems x {samples} samples: {share.statistic:.1%} "
                f"[{low:.1%}, {high:.1%}] of {share.n} studies; {dict(zip(DIFFICULTIES, counts, strict=True))}",
                flush=True,
            )
    sys.exit(failed)


if __name__ == "__main__":
    main()
