"""The estimators of doses and of timing, where the truth is known."""

import math

import numpy as np
import pandas as pd
import pytest
from analysis_runs import EVEN, run_of, samples_of

from entrance_lens.analysis.arms import Response
from entrance_lens.probes import timing
from entrance_lens.stats.intervals import mean, means_by, ratio

DOSES = [1.0, 2.0, 4.0]


def response(closed, gap=0.4, noise=0.05, seed=0):
    rng = np.random.default_rng(seed)
    columns = {("top", dose): gap * own + rng.normal(0, noise, 60) for dose, own in zip(DOSES, closed, strict=True)}
    columns |= {("random", dose): rng.normal(0, noise, 60) for dose in DOSES}
    return Response(pd.DataFrame(columns), pd.Series(gap + rng.normal(0, noise, 60)))


@pytest.mark.parametrize("gap", [0.4, -0.4])
def test_the_dose_that_closes_a_share_is_the_true_one_in_either_direction(gap):
    found = response([0.2, 0.6, 1.0], gap)
    assert found.dose_for("top", 0.8).estimate == 4 and found.dose_for("top", 0.1).estimate == 1
    assert found.beats("top", 2.0) and not response([0, 0, 0], gap).beats("top", 2.0)
    sized = [response([0.2, 0.6, 1.0], gap, seed=seed).dose_for("top", 0.9, [0.01, 0.02, 0.06]) for seed in range(40)]
    assert sum(own.low <= 0.05 <= own.high for own in sized) >= 35


def test_no_dose_is_given_where_none_is_enough_or_there_is_no_gap():
    assert response([0.1, 0.2, 0.3]).dose_for("top", 0.8).estimate == math.inf
    nothing = response([0, 0, 0], gap=0)
    assert not nothing.is_established and math.isnan(nothing.dose_for("top", 0.8).estimate)
    assert not nothing.closed("top", 1.0).excludes_zero


def test_a_gap_on_five_problems_alone_is_not_established():
    """Five signs agree by chance once in 32 times, which a verdict does not accept either."""
    gap = pd.Series([0.5] * 5 + [0.0] * 15)
    assert not mean(gap).excludes_zero and not Response(pd.DataFrame(), gap).is_established


@pytest.mark.parametrize(("lost", "step", "lag"), [([0.75, 0.9, 1], 20, -45), ([0.15, 0.5, 1], 65, 0)])
def test_the_halfway_steps_are_read_on_real_steps(lost, step, lag):
    rng, labels = np.random.default_rng(0), ["base", "rl-1", "rl-2", "rl"]
    rows = [
        {"checkpoint": label, "problem": str(problem), "group": group}
        | {"diversity": 0.2 * own + rng.normal(0, 0.01), "pass_at_1": -0.1 * gained + rng.normal(0, 0.005)}
        for label, own, gained in zip(labels[1:], lost, [0.15, 0.5, 1], strict=True)
        for problem in range(50)
        for group in "ab"
    ]
    run = run_of(samples_of(EVEN, [0.95, 0, 0, 0]), when=pd.DataFrame(rows))
    run.manifest.update(checkpoints=[{"label": label} for label in labels], steps=[0, 30, 65, 300])
    found = timing.halfway(run)
    assert found.diversity.estimate == pytest.approx(step, rel=0.06)
    assert found.lag.low < lag < found.lag.high and found.lag.excludes_zero == bool(lag)


def test_one_measure_has_one_interval_in_whatever_order_its_problems_come():
    values = pd.Series(np.random.default_rng(0).random(30), pd.Index(map(str, range(30)), name="problem"), name="x")
    shuffled = values.sample(frac=1, random_state=0)
    assert mean(shuffled) == mean(values) and ratio(shuffled, values + 1) == ratio(values, values + 1)
    assert means_by(shuffled.reset_index().assign(key=0), ["key"], "x").iloc[0, 1:].to_dict() == vars(mean(values))
