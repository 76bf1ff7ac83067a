"""The map's estimator, on a model so simple that every cell is known.

A sample chooses one of four solutions or a wrong answer. Block 0 moves that choice's logits along the path. Block 1
changes 30 nats of idle words, and no outcome.
"""

import numpy as np
import pandas as pd
import pytest

from entrance_lens.probes.layer_map import credit
from entrance_lens.stats.intervals import mean

LABELS, SAMPLES, PROBLEMS = np.array([*"abcd", ""]), 8, 40
AT_RL, UPDATE = np.array([3.0, 0, -1, -2, 0.5]), np.array([-3.0, 0, 1, 2, 0])
CAUSE, DECOY = 1, 3
OUTCOMES = {
    "coverage": (credit.CreditForFinding(lambda _: set("abcd")), lambda p: (1 - (1 - p[:4]) ** SAMPLES).sum()),
    "pool": (credit.CreditForFinding(lambda _: None), lambda p: (1 - (1 - p[:4]) ** SAMPLES).sum()),
    "pass_at_1": (credit.credit_for_a_mean, lambda p: p[:4].sum()),
}


def chances(t):
    weights = np.exp(AT_RL + t * UPDATE)
    return weights / weights.sum()


def drawn(rng, problems, t):
    choice = rng.choice(5, len(problems) * SAMPLES, p=chances(t))
    scores = np.zeros((len(choice), 7))
    scores[:, CAUSE], scores[:, DECOY] = UPDATE[choice] - chances(t) @ UPDATE, rng.normal(0, 60**0.5, len(choice))
    return pd.DataFrame(
        {"problem": np.repeat(problems, SAMPLES), "label": LABELS[choice], "scores_after": list(scores)}
    )


def estimated(outcome, seed):
    rng, problems = np.random.default_rng(seed), np.arange(PROBLEMS)
    path = pd.concat([drawn(rng, problems[at], t).assign(t=t) for t, at in credit.points(credit.FIRST_OFFSETS)])
    ends = pd.concat([drawn(rng, problems, t).assign(checkpoint=label) for label, t in (("base", 1), ("rl", 0))])
    is_mean = outcome == "pass_at_1"
    value = (lambda table: (table["label"] != "") * 1.0) if is_mean else (lambda table: table["label"])
    level = (lambda labels: (labels != "").mean()) if is_mean else (lambda labels: len(set(labels) - {""}))
    levels = ends.groupby(["problem", "checkpoint"])["label"].agg(level).unstack()
    return credit.slopes_of(path, ends, value, OUTCOMES[outcome][0]), levels["base"] - levels["rl"]


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_the_cause_gets_the_gap_and_a_decoy_nothing_within_their_intervals(outcome):
    truth = OUTCOMES[outcome][1](chances(1)) - OUTCOMES[outcome][1](chances(0))
    causes, held = [], []
    for seed in range(40):
        found, gap = estimated(outcome, seed)
        cells = found.pinned(gap)[..., 0]
        assert cells.sum(axis=1) == pytest.approx(gap.to_numpy()) and not cells[:, 0].any()
        cause, decoy = mean(cells[:, CAUSE]), mean(cells[:, DECOY])
        causes.append(cause.estimate)
        held += [cause.low <= truth <= cause.high, not decoy.excludes_zero]
    assert np.mean(causes) == pytest.approx(truth, abs=3.5 * np.std(causes) / 40**0.5)
    assert np.std(causes) < 0.35 * abs(truth) and np.mean(held) >= 0.88


def test_slopes_that_miss_the_gap_are_noticed():
    found, gap = estimated("coverage", 0)
    assert found.agrees_with(gap) and not found.agrees_with(gap + 10)
