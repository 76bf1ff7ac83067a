"""What may be said to rise or fall, and what is then explained."""

import numpy as np
import pandas as pd
import pytest
from analysis_runs import EVEN, NAMES, NARROW, SAMPLES, arms_of, around, run_of, samples_of
from hypothesis import given
from hypothesis import strategies as st

import entrance_lens as el
from entrance_lens.analysis import coverage, judgement, unknown
from entrance_lens.probes.built_in import verdicts
from entrance_lens.probes.samples.sample_findings import other_units
from entrance_lens.stats.contrasts import clear_leader
from entrance_lens.stats.intervals import mean, ratio, share

UNITS = ["family", "canonical", "distinct"]


def with_unknown(samples, chosen, reason="truncated"):
    samples = samples.copy()
    samples.loc[chosen, UNITS], samples.loc[chosen, "correct"], samples.loc[chosen, "reason"] = None, False, reason
    return samples


@pytest.mark.parametrize("reason", ["truncated", "timeout", "grader_error"])
def test_a_change_that_unknown_samples_could_undo_is_not_stated(reason):
    samples = samples_of(EVEN, EVEN)
    run = run_of(with_unknown(samples, (samples["checkpoint"] == "rl") & (samples["sample"] > 3), reason), probes=())
    for measure in ("pass_at_1", "canonical"):
        found = judgement.change(run, measure)
        assert found.gap.low > 0.2 and (found.verb, "75.0% of RL's samples" in found.doubt) == ("goes", True)
    assert [verdicts(run)[name].verdict for name in ("coverage_falls", "late_layers")] == [
        "inconclusive",
        "not_applicable",
    ]


def test_a_loss_that_holds_however_they_end_is_stated_and_a_loop_to_the_contexts_end_is_wrong():
    samples = samples_of(EVEN, NARROW)
    of_rl = samples["checkpoint"] == "rl"
    assert judgement.loss(run_of(with_unknown(samples, of_rl & (samples["sample"] == 0)))).status == "shown"
    many = of_rl & (samples["sample"] < 3)
    assert judgement.loss(run_of(with_unknown(samples, many))).status == "unknown"
    assert judgement.loss(run_of(with_unknown(samples, many, "out_of_context"))).status == "shown"


def test_at_best_each_unknown_sample_finds_a_solution_that_was_missing():
    samples = samples_of(EVEN, [1.0, 0, 0, 0])
    run = run_of(with_unknown(samples, (samples["checkpoint"] == "rl") & (samples["sample"] < 2)))
    best = unknown.at_best(run, "rl")
    assert set(coverage.sampled(best, "canonical")["rl"]) == {0.75} and set(
        coverage.sampled(best, "pass", 1)["rl"]
    ) == {1}
    assert coverage.sampled(best, "canonical")["base"].equals(coverage.sampled(run, "canonical")["base"])


@pytest.mark.parametrize(("cut_off", "verdict"), [(0, "supported"), (3, "inconclusive")])
def test_a_blend_wins_only_if_it_would_however_its_rivals_cut_off_samples_ended(cut_off, verdict):
    arms = {("blend", "late", 0.5): EVEN, ("rl", "", 0.0): NARROW, ("random", "1", 0.5): NARROW}
    arms |= {("blend", window, 0.5): NARROW for window in ("early", "middle")}
    solutions, drawn, measured = run_of().table("solutions"), [], []
    for (kind, window, value), chances in arms.items():
        samples = samples_of(chances, chances).query("checkpoint == 'rl'").drop(columns="checkpoint")
        samples = with_unknown(samples, (samples["sample"] < cut_off) & (window == "middle"))
        keys = {"kind": kind, "window": window, "value": value}
        drawn.append(samples.assign(**keys))
        measured.append(coverage.at_all_samples(samples, solutions).reset_index().assign(**keys))
    tables = {"arm_samples": pd.concat(drawn, ignore_index=True), "arms": pd.concat(measured, ignore_index=True)}
    assert verdicts(run_of(probes=["blends"], **tables))["late_layers"].verdict == verdict


def test_damage_is_called_that_and_earns_no_later_claim():
    rivals = dict.fromkeys([("blend", "early", 0.5), ("blend", "middle", 0.5), ("random", "1", 0.5)], 0.0)
    arms = arms_of({("blend", "late", 0.5): 0.2, **rivals}, around(0.1))
    found = verdicts(run_of(samples_of(EVEN, [0.03] * 4), probes=["blends", "sharpening"], arms=arms))
    assert found["coverage_falls"].verdict == "inconclusive"
    assert {claim.verdict for name, claim in found.items() if name != "coverage_falls"} == {"not_applicable"}
    assert all("damage" in found[name].reason for name in ("coverage_falls", "late_layers", "beyond_sharpening"))


def test_among_equal_parts_a_leader_is_seldom_named_and_a_true_one_is():
    rng = np.random.default_rng(0)

    def leader(sizes):
        return clear_leader({name: pd.Series(rng.normal(size, 0.3, len(NAMES))) for name, size in enumerate(sizes)})

    assert sum(leader([0.1, 0.1, 0.1]) is not None for _ in range(400)) <= 0.05 * 400
    assert (leader([0.1, 0.5, 0.1]), leader([-0.1, -0.5, 0.1])) == (1, 1)


@given(st.lists(st.sampled_from([-1, -1 / 3, 0, 1 / 3, 1]), min_size=2, max_size=3 * SAMPLES))
def test_an_interval_has_some_width_and_stays_in_its_measures_range(gaps):
    found, of_shares, as_ratio = mean(gaps), share(np.abs(gaps)), ratio(np.abs(gaps), np.ones(len(gaps)))
    assert -1 <= found.low <= found.estimate <= found.high <= 1 and found.low < found.high
    assert 0 <= of_shares.low < of_shares.high <= 1 and 0 <= as_ratio.low < as_ratio.high <= 1
    assert el.mean_interval(gaps) == found == el.paired_difference(gaps, np.zeros(len(gaps)))


def test_where_a_solution_has_one_spelling_its_coverage_is_told_once():
    assert other_units(run_of(unit="family")) == ["distinct"]
