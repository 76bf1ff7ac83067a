import itertools

import numpy as np
import pandas as pd
import pytest

from entrance_lens import InputError, coverage_at_k, mean_interval, paired_difference, pass_at_k
from entrance_lens.analysis.coverage import coverage_curves, pooled_solutions

FOUND = ["a", "a", None, "b", None, "c"]


@pytest.mark.parametrize("k", [1, 3, 6])
def test_estimates_are_means_over_all_subsets(k):
    subsets = [set(own) - {None} for own in itertools.combinations(FOUND, k)]
    assert coverage_at_k(FOUND, "abcd", k) == pytest.approx(np.mean([len(own) / 4 for own in subsets]))
    assert pass_at_k([name is not None for name in FOUND], k) == pytest.approx(np.mean(list(map(bool, subsets))))


def test_series_are_paired_by_problem_and_no_difference_is_zero():
    values = pd.Series([0.1, 0.9, 0.5], index=list("abc"))
    found = paired_difference(values, values[::-1])
    assert (found.estimate, found.n) == (0, 3) and found.high == -found.low == pytest.approx(1 - 0.025 ** (1 / 3))
    assert mean_interval([1, np.nan, 3]).n == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pass_at_k(["False", "True"], 1), "True or False"),
        (lambda: pass_at_k([True], 2), "from 1 samples"),
        (lambda: coverage_at_k(["z"], ["a"], 1), "not among the solutions"),
        (lambda: paired_difference([1, 2], [1]), "there are 2 and 1"),
        (lambda: paired_difference(pd.Series({"a": 1}), pd.Series({"b": 1})), "the same problems"),
        (lambda: mean_interval([[1, 2], [3, 4]]), "average them first"),
        (lambda: mean_interval([[1, 2], [3]]), "average them first"),
    ],
)
def test_what_would_give_a_wrong_number_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_model_outside_the_pool_is_not_at_a_disadvantage():
    """Three equal models draw from 40 solutions. Two of them make the pool."""
    rng, rows = np.random.default_rng(0), []
    for problem, checkpoint in itertools.product(range(150), ("base", "rl", "blend")):
        rows += [(str(problem), checkpoint, str(name)) for name in rng.integers(40, size=8)]
    samples = pd.DataFrame(rows, columns=["problem", "checkpoint", "canonical"])
    samples = samples.assign(correct=True, family="f", distinct=samples["canonical"])
    pair = samples[samples["checkpoint"] != "blend"].groupby("problem")
    pool = pd.DataFrame([row | {"problem": key} for key, own in pair for row in pooled_solutions((), own)])
    covered = coverage_curves(samples, pool).query("k == 8").pivot(index="problem", columns="checkpoint")["canonical"]
    for other in ("base", "blend"):
        assert not paired_difference(covered[other], covered["rl"]).excludes_zero
    assert 0.5 < covered["blend"].mean() < 0.65
