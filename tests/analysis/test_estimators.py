import itertools
import math

import numpy as np
import pandas as pd
import pytest

from entrance_lens import InputError
from entrance_lens.analysis.coverage import coverage_curves
from entrance_lens.stats.estimators import found_within, label_entropies, plug_in_entropy
from entrance_lens.stats.intervals import mean, ratio


def test_one_correct_sample_in_four_gives_pass_at_4_of_one_and_k_above_n_is_refused():
    assert found_within(1, 4, 4)[-1] == 1
    with pytest.raises(InputError, match="pass@5"):
        found_within(1, 4, 5)


def test_coverage_is_the_mean_over_every_subset_of_the_samples():
    solutions = pd.DataFrame(
        [("p", "2+", "a", "x"), ("p", "3+", "a", "x"), ("p", "4*", "b", "y"), ("p", "4-", "c", "z")],
        columns=["problem", "family", "canonical", "distinct"],
    )
    samples = solutions.reindex([0, 0, 2, -1, -1, 0]).assign(problem="p", checkpoint="rl")
    samples["correct"] = samples["family"].notna()
    curves = coverage_curves(samples, solutions).set_index("k")
    for k, (unit, units) in itertools.product(range(1, 7), {"family": 4, "canonical": 3}.items()):
        found = [len({x for x in subset if pd.notna(x)}) for subset in itertools.combinations(samples[unit], k)]
        assert curves.loc[k, unit] == pytest.approx(np.mean(found) / units)
    assert curves.loc[1, "pass"] == pytest.approx(4 / 6)
    assert curves.loc[6, ["family", "any_order"]].tolist() == [0.5, 0.75]


def test_entropies():
    assert plug_in_entropy([2, 2, 2, 0]) == pytest.approx(math.log(3))
    samples = pd.DataFrame({"problem": [*"aaaaaaa", "b"], "label": [*"xxyyzz", None, None]})
    found = label_entropies(samples, ["problem"], "label")["corrected"].tolist()
    assert found == pytest.approx([math.log(3) + 2 / 12, math.nan], nan_ok=True)
    assert math.isnan(plug_in_entropy([]))


@pytest.mark.parametrize("problems", [8, 40])
def test_intervals_cover_the_true_mean_95_times_in_100(problems):
    intervals = map(mean, np.random.default_rng(0).normal(size=(1500, problems)))
    assert np.mean([found.low <= 0 <= found.high for found in intervals]) == pytest.approx(0.95, abs=0.02)


def test_missing_values_lower_n_and_a_ratio_over_nothing_has_no_interval():
    assert (mean([1, math.nan, 3]).estimate, mean([1, math.nan, 3]).n) == (2, 2)
    values = np.random.default_rng(0).uniform(1, 2, 30)
    doubled = ratio(2 * values, values)
    assert 1.8 < doubled.low < doubled.estimate == 2 < doubled.high < 2.2
    assert f"{ratio(values, values - values.mean() + 0.001):.0f}".endswith("(no interval)")


def test_a_few_large_values_widen_their_side_of_the_interval_and_do_not_narrow_the_other():
    values = np.array([0.0] * 52 + [-0.18, -0.11, -0.1, -0.07, 0.12, 0.12, 0.14, 0.17, 0.2, 0.2, 0.25, 0.33])
    skewed, plain = mean(values), ratio(values, np.ones(64))
    assert skewed.low <= plain.low
    assert skewed.high > plain.high
