"""The stratified, vote, correlation, expansion and calibration estimators against exact values."""

import itertools
import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from entrance_lens.analysis.coverage import coverage_curves
from entrance_lens.probes.samples import expansion
from entrance_lens.probes.votes import vote_results
from entrance_lens.stats.estimators import found_within_strata
from entrance_lens.stats.intervals import crossed, crossed_ratio, crossed_share


def samples_of(answers, members=None):
    table = pd.DataFrame({"checkpoint": "rl", "problem": "p", "answer": [None if a == "-" else a for a in answers]})
    table = table.assign(correct=table["answer"] == "a", family=None, canonical=None, distinct=None)
    return table.assign(member=list(members)) if members else table


def even_subsets(members, size):
    for subset in itertools.combinations(range(len(members)), size):
        if np.ptp([sum(members[index] == member for index in subset) for member in set(members)]) <= 1:
            yield subset


def vote(answers):
    counts = Counter(answer for answer in answers if answer != "-")
    leaders = [answer for answer in counts if counts[answer] == max(counts.values())]
    return ("a" in leaders) / max(len(leaders), 1)


@pytest.mark.parametrize(("answers", "members"), [("aabbc-a", "xxxxxxx"), ("ab-bacaab", "xyzxyzxyz"), ("----", "xyxy")])
def test_votes_and_pass_at_k_are_means_over_all_evenly_shared_subsets(answers, members):
    sizes, samples = range(1, len(answers) + 1), samples_of(answers, members)
    subsets = [[[answers[index] for index in subset] for subset in even_subsets(members, size)] for size in sizes]
    assert vote_results.vote_curves(samples, sizes)["accuracy"].tolist() == pytest.approx(
        [np.mean(list(map(vote, s))) for s in subsets]
    )
    passes = [np.mean(["a" in subset for subset in own]) for own in subsets]
    assert coverage_curves(samples, pd.DataFrame())["pass"].tolist() == pytest.approx(passes)


def test_a_thicket_whose_members_split_the_solutions_beats_the_pooled_estimate():
    assert found_within_strata([4, 0], 4)[1] == 1 > found_within_strata([4], 8)[1]


def test_random_ballots_come_near_the_exact_vote():
    exact = sum(scipy.stats.hypergeom.pmf(right, 40, 22, 9) for right in range(5, 10))
    assert vote_results.vote_curves(samples_of("a" * 22 + "b" * 18), [9])["accuracy"].item() == pytest.approx(
        exact, abs=0.08
    )


def test_the_error_correlation_is_the_mean_of_pearsons_over_pairs_of_samples():
    """Every sample has the same error rate here, so the pooled variance is each one's own."""
    rng = np.random.default_rng(0)
    hard = rng.random((30, 3))
    wrong = np.stack([(hard[:, 2] + hard[:, n % 2] + rng.random(30)).argsort().argsort() < 12 for n in range(6)])
    samples = pd.DataFrame(
        [{"problem": p, "member": str(n % 2), "correct": not wrong[n, p]} for n in range(6) for p in range(30)]
    )
    terms, pearson = vote_results.error_terms(samples).mean(), np.corrcoef(wrong)
    pairs = list(itertools.combinations(range(6), 2))
    for name, keep in {"all": (0, 1), "within": (0,), "between": (1,)}.items():
        assert terms[name] / terms["variance"] == pytest.approx(
            np.mean([pearson[a, b] for a, b in pairs if (a + b) % 2 in keep])
        )


def test_the_crossover_is_where_the_base_catches_up_for_good():
    k = np.arange(1, 33)
    base = pd.DataFrame([1 - 0.8**k] * 30, columns=k)
    sharpened = pd.DataFrame([np.ones(32)] * 24 + [np.zeros(32)] * 6, columns=k)
    found = expansion.crossover(base, sharpened)
    assert found.low < found.estimate == math.ceil(math.log(0.2) / math.log(0.8)) < found.high
    assert expansion.crossover(base, base + 0.01).estimate == math.inf
    assert expansion.crossover(base, base - 0.01).estimate == 1


def test_families_gained_and_lost_and_what_chance_explains():
    def table(families):
        return pd.DataFrame(
            {"problem": "p", "sample": range(4), "family": families, "correct": [bool(f) for f in families]}
        )

    found = expansion.gained_and_lost(table(["a", "b", "c", "a"]), table(["d", "d", None, "b"]), pd.Series({"p": 4}))
    assert found.loc["p"].tolist() == [1 / 4, 2 / 4, (2 - 1) / 4, (2 - 1) / 4]


def test_the_entropy_law_recovers_its_parameters():
    entropy = pd.DataFrame(np.random.default_rng(0).random((20, 1)) * 0.01 + [0.9, 0.5, 0.2])
    accuracy = pd.DataFrame([0.9 - 0.25 * np.exp(entropy.mean())] * 20)
    law = expansion.entropy_law(accuracy, entropy)
    assert [law[name].estimate for name in law] == pytest.approx([0.25, 0.9, 0.65, 1])
    assert law["a"].low < 0.25 < law["a"].high


def test_the_brier_score_and_the_calibration_error():
    stated = {"confidence": [0.9, 0.9, 0.9, 0.3, math.nan, 1.0], "correct": [True, True, False, False, True, True]}
    table = pd.DataFrame(stated).assign(problem=list("pqpqpq"))
    found = {name: value.estimate for name, value in vote_results.calibration_scores(table).items()}
    assert found == pytest.approx(
        {"brier_score": 0.92 / 5, "calibration_error": (0.7 + 0.3) / 5, "states_confidence": 5 / 6}
    )
    assert vote_results.reliability(table)[["confidence", "estimate"]].to_numpy() == pytest.approx(
        np.array([[0.3, 0], [0.925, 0.75]])
    )


@pytest.mark.parametrize(("seeds", "problems"), [(1.0, 0.1), (0.1, 1.0), (0.2, 1.0)])
def test_an_interval_over_seeds_and_problems_covers_whichever_of_them_varies(seeds, problems):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        values = seeds * rng.normal(size=(3, 1)) + problems * rng.normal(size=40) + 0.3 * rng.normal(size=(3, 40))
        covered.append(not crossed(values).excludes_zero)
    assert 0.91 < np.mean(covered) < 0.99
    assert crossed_ratio(2 * (values + 9), values + 9).estimate == pytest.approx(2)


def test_an_interval_of_a_share_over_seeds_stays_within_0_and_1_and_has_some_width():
    values = np.array([[0.01], [0.02], [0.2]]) * np.ones(40)
    assert crossed(values).low < 0
    assert (crossed_share(values).low, crossed_share(values).high) == (0, crossed(values).high)
    assert crossed_share(1 - values).high == 1
    exact = scipy.stats.binomtest(0, 40).proportion_ci()
    assert (crossed_share(0 * values).low, crossed_share(0 * values).high) == pytest.approx(exact)
