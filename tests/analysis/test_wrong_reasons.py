"""Runs whose contrasts hold although the claim is false, each beside one in which it is true."""

import calibration
import numpy as np
import pandas as pd
import pytest
from analysis_runs import EVEN, LABELS, NAMES, NARROW, SAMPLES, arms_of, around, run_of, samples_of

from entrance_lens.analysis import attempts, coverage, judgement
from entrance_lens.probes.built_in import CLAIMS, verdicts
from entrance_lens.probes.entrance import entrance_results
from entrance_lens.stats.intervals import mean


def test_lost_accuracy_alone_is_no_fall_in_coverage():
    run = run_of(samples_of(EVEN, [0.04] * 4), probes=())
    found = verdicts(run)["coverage_falls"]
    assert (found.verdict, found.effect.low > 0.3) == ("inconclusive", True)
    assert "damage" in found.reason
    assert not mean(judgement.gap_at_equal_accuracy(run, "canonical")).excludes_zero
    assert verdicts(run_of(probes=()))["coverage_falls"].verdict == "supported"


def probabilities(base, rl):
    table = calibration.grid(checkpoint=["base", "rl"], problem=NAMES, unit=["canonical"], label=LABELS)
    scale = np.repeat(around(1.0), len(LABELS))
    return table.assign(probability=np.concatenate([np.tile(p, len(NAMES)) * scale for p in (base, rl)]))


def test_the_exact_gap_decides_where_it_accounts_for_the_correct_samples():
    alike, exact = samples_of(EVEN, EVEN), probabilities(EVEN, [0.3, 0.3, 0.12, 0.08])
    assert judgement.loss(run_of(alike)).status == "not_shown"
    assert CLAIMS["coverage_falls"].judge(run_of(alike, unit_probabilities=exact)).verdict == "supported"
    unlisted = alike.assign(listed=alike["sample"] > 1)
    assert judgement.loss(run_of(unlisted, unit_probabilities=exact)).status == "not_shown"
    weaker = run_of(alike, unit_probabilities=probabilities(EVEN, [0.1] * 4))
    assert judgement.loss(weaker).gap.low > 0 and judgement.loss(weaker).status == "not_shown"
    assert judgement.gap_at_equal_accuracy(weaker, "canonical").abs().max() < 1e-12


@pytest.mark.parametrize(
    ("obeyed", "gain", "verdict"),
    [(0.0, 0.0, "inconclusive"), (None, 0.0, "inconclusive"), (0.3, 0.0, "supported"), (0.0, 0.3, "contradicted")],
)
def test_prompts_fail_only_for_a_model_that_reads_instructions(obeyed, gain, verdict):
    steering = {} if obeyed is None else {"steering": pd.DataFrame({"problem": NAMES, "obeyed": around(obeyed)})}
    run = run_of(arms=arms_of({("base", "", 0.0): 0.4, ("prompt", "prompt 1", 0.0): gain}), **steering)
    assert CLAIMS["prompting_fails"].judge(run).verdict == verdict


@pytest.mark.parametrize(("retrying", "verdict"), [(0, "not_applicable"), (1, "inconclusive"), (8, "supported")])
def test_the_entrance_cannot_beat_a_retry_that_hardly_happens(retrying, verdict):
    table = arms_of({("base_logits", "entrance", 1.0): 0.2, ("base_logits", "first retry", 1.0): 0.0})
    table["unreached"] = np.where(table["window"] == "first retry", SAMPLES - retrying, 0)
    assert (
        CLAIMS["entrance_beats_midway"].judge(run_of(arms=table, arm_samples=pd.DataFrame({"reason": []}))).verdict
        == verdict
    )


def forced_run(*, retries, frequent_succeeds=2):
    """RL avoids the family `b`. Forced into it, two samples of eight end in it, in both checkpoints."""
    access = calibration.grid(checkpoint=["base", "rl"], problem=NAMES, family=["a", "b"])
    shares = np.where(access["family"] == "a", 0.99, 0.01)
    access = access.assign(feasible=True, access=shares, access_no_top_p=shares, execution=0.25)
    forced = calibration.grid(checkpoint=["base", "rl"], problem=NAMES, forced=["a", "b"], sample=range(8))
    stays = forced["sample"] < np.where(forced["forced"] == "a", frequent_succeeds, 2)
    forced = forced.assign(family=forced["forced"].where(stays).astype("string"), retries=retries, reason=None)
    chance = calibration.grid(problem=NAMES, family=["a", "b"]).assign(chance=0.1)
    return run_of(access=access, forced_samples=forced, families=chance)


def test_a_family_is_open_only_if_first_attempts_succeed_in_it_about_as_they_do_in_frequent_ones():
    judge = CLAIMS["open_inside"].judge
    assert judge(forced_run(retries=0)).verdict == "supported"
    assert judge(forced_run(retries=1)).verdict == "contradicted"
    found = judge(forced_run(retries=0, frequent_succeeds=8))
    assert (found.verdict, "frequent" in found.contrast) == ("contradicted", True)


def test_samples_with_no_entrance_count_for_neither_access_nor_execution():
    """RL is the base, except that three of its four samples ramble on and never calculate."""
    samples = samples_of(EVEN, EVEN)
    silent = (samples["checkpoint"] == "rl") & (samples["sample"] >= 4)
    samples.loc[silent, ["entrance", "family", "canonical", "distinct"]] = None
    samples.loc[silent, "correct"] = False
    crossed = samples.assign(checkpoint=samples["checkpoint"].map({"base": "rl", "rl": "base"}))
    run = run_of(samples, crossed_samples=crossed)
    parts = entrance_results.loss_split(run)
    assert parts.sum(axis=1).tolist() == pytest.approx(coverage.gap(coverage.judged(run, "canonical")).tolist())
    assert parts["no entrance"].mean() == pytest.approx(parts.sum(axis=1).mean(), abs=0.05)
    assert CLAIMS["access_not_execution"].judge(run).verdict == "not_applicable"
    flagged = {caveat: names for caveat, names in caveats(run).items() if "no entrance" in caveat}
    assert "access_not_execution" in flagged["0% of the base's samples and 75% of RL's have no entrance."]


def caveats(run):
    """Each sentence, with the claims that it bears on."""
    found = {}
    for claim in CLAIMS.values():
        for sentence in dict.fromkeys(claim.caveats(run)):
            found[sentence] = (*found.get(sentence, ()), claim.name)
    return found


def test_exact_access_that_leaks_to_other_text_is_no_part_of_access():
    access = np.stack([np.full((60, 4), 0.25), np.full((60, 4), 0.05)])
    parts = entrance_results.loss_split(
        run_of(**calibration._access(NAMES, access, np.full((2, 60, 4), 0.5), leaks=True))
    )
    assert parts.mean().tolist() == pytest.approx([0, 0, 0.975**16 - 0.875**16])


@pytest.mark.parametrize(
    ("restored", "cost", "verdict"),
    [(-0.1, -0.2, "contradicted"), (0.1, -0.2, "contradicted"), (0.1, 0.05, "supported")],
)
def test_in_math_a_late_blend_that_raises_entropy_by_damage_earns_nothing(restored, cost, verdict):
    rivals = dict.fromkeys([("blend", "early", 0.5), ("blend", "middle", 0.5), ("random", "1", 0.5)], 0.0)
    table = arms_of({("blend", "late", 0.5): restored, **rivals}, around(cost))
    table = table.assign(pass_at_k=table["family"], entropy=1 + 0.5 * (table["window"] == "late"))
    samples = samples_of([0.1] * 4, NARROW)
    samples["correct"] &= (samples["checkpoint"] == "base") | (samples["problem"] < "40")
    run = run_of(samples, unit="entropy", arms=table)
    assert CLAIMS["late_layers"].judge(run).verdict == verdict


def test_a_claim_that_was_not_measured_says_so():
    found = CLAIMS["late_layers"].judge(run_of(probes=()))
    assert (found.verdict, found.reason) == ("not_measured", "It needs the probe 'blends'.")


def test_unequal_looping_and_correct_samples_in_no_family_are_flagged_and_equal_looping_is_not():
    samples = samples_of(EVEN, NARROW)
    cut, outside = samples["sample"] < 4, samples["family"].mask(samples["sample"] % 2 == 0)
    looping = samples["reason"].mask(cut, "out_of_context")
    assert list(caveats(run_of(samples.assign(reason=looping))).values()) == [("late_layers",)]
    in_rl_alone = looping.where(samples["checkpoint"] == "rl", samples["reason"])
    (first, claims), *_ = (found := caveats(run_of(samples.assign(reason=in_rl_alone, family=outside)))).items()
    assert first.startswith("0% of the base's samples and 25% of RL's run to the end") and "coverage_falls" in claims
    assert [names for caveat, names in found.items() if "no family" in caveat] == [
        ("access_not_execution", "open_inside")
    ]


def test_families_can_be_counted_by_the_attempt_that_succeeds():
    samples = samples_of(EVEN, NARROW)
    run = run_of(samples.assign(solving_opening=samples["family"], family=None))
    assert not coverage.sampled(run, "family").any(axis=None)
    assert attempts.solving_family_coverage(run).equals(coverage.sampled(run, "canonical"))


def test_labels_at_equal_numbers_of_correct_samples_are_counted_as_by_hand():
    """Two of the base's a, a, b, c are both `a` one time in six. RL has two correct samples, which are alike."""
    rows = [("base", label) for label in "aabc"] + [("rl", "a"), ("rl", "a"), ("rl", None), ("rl", None)]
    samples = pd.DataFrame(rows, columns=["checkpoint", "distinct"]).assign(problem="00")
    found = judgement.labels_found(run_of(samples.assign(correct=samples["distinct"].notna())), "distinct")
    assert found.loc["00"].tolist() == pytest.approx([2 - 1 / 6, 1])
