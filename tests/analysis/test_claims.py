import calibration
import numpy as np
import pandas as pd
import pytest
import scipy.stats

from entrance_lens.analysis import coverage
from entrance_lens.analysis.claim import decide
from entrance_lens.probes.blends import blend_results
from entrance_lens.probes.blends.blend_results import better_remedies
from entrance_lens.probes.built_in import CLAIMS
from entrance_lens.runs.store import Run
from entrance_lens.stats.contrasts import sign_flip

NOISE = np.tile([-1.0, 1.0], 50)


@pytest.mark.parametrize(
    ("means", "verdict", "deciding"),
    [
        ({"a": 2, "b": 1}, "supported", "b"),
        ({"a": 2, "b": 0.1}, "inconclusive", "b"),
        ({"a": -1, "b": 0.1, "c": 3}, "contradicted", "a"),
    ],
)
def test_the_rule(means, verdict, deciding):
    found = decide({name: NOISE + mean for name, mean in means.items()}, 100)
    assert (found.verdict, found.contrast, found.effect.estimate) == (verdict, deciding, pytest.approx(means[deciding]))


@pytest.mark.parametrize("sign", [1, -1])
def test_fewer_than_20_problems_settle_nothing(sign):
    found = decide({"a": NOISE[:19] + 9 * sign}, 19)
    assert (found.verdict, found.problems_to_settle) == ("inconclusive", 21)


def test_the_problems_to_settle_give_80_percent_power_and_count_the_selection_problems():
    needed = (1.96 + 0.84) ** 2 / 0.1**2
    assert decide({"a": NOISE + 0.1}, 100).problems_to_settle == pytest.approx(needed, rel=0.2)
    assert decide({"a": NOISE + 0.1}, 150).problems_to_settle == pytest.approx(1.5 * needed, rel=0.2)
    assert decide({"a": 0 * NOISE}, 100).problems_to_settle is None


def test_false_support_is_rare_at_the_claims_boundaries():
    """A small version of benchmarks/calibration.py. Over all claims, the limit is 4.1%."""
    rates = [calibration.support_rate(claim, 0.0, tables=100, problems=45) for claim in CLAIMS]
    assert np.mean(rates) <= calibration.NOMINAL + 3 * calibration.standard_error(100 * len(CLAIMS))


@pytest.mark.parametrize("claim", CLAIMS)
def test_true_effects_are_found(claim):
    assert calibration.support_rate(claim, 2 * calibration.SIMULATIONS[claim][1], tables=10) >= 0.8


@pytest.mark.parametrize("shape", calibration.SHAPES)
def test_false_support_is_rare_on_sparse_and_on_skewed_tables(shape):
    """The limit is 4.2%."""
    assert calibration.shape_rate(shape, 800, problems=60) <= calibration.NOMINAL + 3 * calibration.standard_error(800)


def test_four_problems_of_a_hundred_support_nothing_and_contradict_nothing():
    for sign in (1, -1):
        found = decide({"a": sign * (np.arange(100) < 4) / 4}, 100)
        assert (found.verdict, found.p_values) == ("inconclusive", {"a": 1 / 16})
    assert decide({"a": (np.arange(100) < 15) / 4}, 100).verdict == "supported"


def test_the_sign_flip_test_agrees_with_scipys():
    for count in (9, 40):
        values = np.random.default_rng(count).normal(0.3, 1, count)
        side = "greater" if values.sum() > 0 else "less"
        theirs = scipy.stats.permutation_test([values], np.sum, permutation_type="samples", alternative=side, rng=0)
        assert sign_flip(values) == pytest.approx(theirs.pvalue, abs=1e-9 if count < 14 else 0.015)


def test_a_constant_contrast_has_an_interval_of_some_width():
    found = decide({"a": np.full(100, 0.02)}, 100)
    assert (found.verdict, found.effect.low < 0 < 0.02 < found.effect.high) == ("inconclusive", True)
    assert decide({"a": np.full(100, 0.3)}, 100).verdict == "supported"


def test_a_blend_is_chosen_on_the_selection_problems_and_judged_on_the_others(tmp_path):
    names, selects = [f"{n:02}" for n in range(60)], np.arange(60) % 3 == 0
    gains = {("blend", "early", 0.5): np.where(selects, 0.3, -0.1), ("blend", "late", 0.5): np.full(60, 0.2)}
    tables = calibration._arms(names, gains) | {"problems": pd.DataFrame({"problem": names, "selection": selects})}
    run = Run(tmp_path, {"study": {"unit": "family", "margin": 0.02}}, tables)
    found = decide(CLAIMS["free_repair"].contrasts(run), 60)
    assert blend_results.best_blend(run) == ("early", 0.5)
    assert (found.verdict, found.effect.n, found.effect.estimate) == ("contradicted", 40, pytest.approx(-0.1))


def test_always_solved_problems_are_chosen_and_judged_on_different_samples(tmp_path):
    samples = calibration.grid(checkpoint=["base", "rl"], problem=["even", "odd"], sample=range(4))
    samples["correct"] = (samples["sample"] % 2 == 0) == (samples["problem"] == "even")
    labels = {"family": "2+", "canonical": "a", "distinct": "a"}
    tables = {"samples": samples.assign(**labels), "solutions": pd.DataFrame({"problem": ["even", "odd"]} | labels)}
    found = coverage.always_solved(Run(tmp_path, {"study": {"unit": "family", "samples": 4}}, tables))
    assert found.to_dict("index") == {"even": {"base": 0, "rl": 0}}


def test_the_frontier_keeps_what_nothing_beats_on_both():
    accuracy, covered = np.array([0.1, 0.5, 0.4, 0.5, 0.6]), np.array([0.9, 0.5, 0.4, 0.3, 0.1])
    assert blend_results.on_the_frontier(accuracy, covered).tolist() == [True, True, False, False, True]


def test_baselines_are_read_at_the_late_blends_own_accuracy(tmp_path):
    """The hotter entrance's nearest point is ahead of the late blend only because it is less accurate."""
    names = [f"{n:02}" for n in range(60)]
    points = {
        ("blend", "late", 0.5): (-0.02, 0.10),
        ("entrance_hotter", "", 1.5): (-0.03, 0.12),
        ("base", "", 0.0): (-0.12, 0.4),
        ("base_colder", "", 0.5): (0.08, 0.2),
        ("rl_hotter", "", 2.0): (-0.2, 0.0),
    }
    gains = {key: np.full(60, gain) for key, (_, gain) in points.items()}
    tables = calibration._arms(names, gains, [[cost] for cost, _ in points.values()])
    run = Run(tmp_path, {"study": {"unit": "family", "alpha": 0.5, "sampling": {"temperature": 1.0}}}, tables)
    assert {name: lead.estimate for name, lead in blend_results.leads(run).items()} == pytest.approx(
        {"RL with a hotter entrance": 0.02, "the base at another temperature": -0.2, "a hotter RL": 0.1}
    )
    (finding,) = better_remedies(run)
    assert "the base at another temperature has more coverage: +0.200" in finding


def test_a_baseline_that_is_never_as_accurate_has_no_lead(tmp_path):
    gains = {("blend", "late", 0.5): np.full(30, 0.1), ("rl_hotter", "", 2.0): np.full(30, 0.3)}
    tables = calibration._arms([f"{n:02}" for n in range(30)], gains, [[0.05], [-0.01]])
    assert blend_results.leads(Run(tmp_path, {"study": {"unit": "family", "alpha": 0.5}}, tables))["a hotter RL"].n == 0
