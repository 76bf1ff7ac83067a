import dataclasses

import pytest

from entrance_lens import load_checkpoint, open_run
from entrance_lens.cli.printing import print_validation
from entrance_lens.hooks import branches
from entrance_lens.measuring.interventions import distance
from entrance_lens.studies import known_answers, validate


@pytest.fixture(scope="module")
def validated(tmp_path_factory, coverage_map_alone, few_strengths):
    out = tmp_path_factory.mktemp("validate")
    return out, validate.validate(out, quick=True, seeds=range(1))


def test_the_quick_validation_recovers_every_plant(validated, capsys):
    out, outcomes = validated
    found = {outcome.pair: outcome for outcome in outcomes}
    assert validate.passed(outcomes)
    assert {name: own.ranked_first for name, own in found.items() if own.certified} == {
        "early": "0",
        "late": "4",
        "rescaled": "unembedding",
    }
    assert (found["early"].verdicts["late_layers"], found["late"].verdicts["late_layers"]) == (
        "contradicted",
        "supported",
    )
    assert found["null"].verdicts["late_layers"] == "not_applicable"
    assert "sharpening in the unembedding" in " ".join(
        open_run(out / "seed-0" / "runs" / "rescaled").summary["findings"]
    )
    print_validation(outcomes)
    assert capsys.readouterr().out.count("recovered") == 3


def test_every_block_drifted_at_least_as_far_as_the_plant_moved_its_own(validated):
    base = load_checkpoint("organism:base", device="cpu")
    (drifted, planted) = (
        load_checkpoint(validated[0] / "seed-0" / "checkpoints" / name, device="cpu") for name in ("null", "late")
    )
    drifts, plants = (
        [distance(a, b, branches([i])) for i in range(6)] for a, b in ((base, drifted), (drifted, planted))
    )
    assert 0 < plants.pop(4) <= min(drifts) * 1.0001
    assert plants == [0] * 5


def test_a_wrong_answer_fails_and_an_uncertified_plant_is_not_judged(validated):
    out, (early, *others) = validated
    run = open_run(out / "seed-0" / "runs" / "early")
    misses = known_answers.misses(known_answers.pairs(0)["late"], run, early.verdicts)
    assert misses == ["late_layers is contradicted", "0 is ranked first"]
    assert not validate.passed([dataclasses.replace(early, misses=misses), *others])
    assert validate.passed([dataclasses.replace(early, misses=misses, certified=False), *others])
    assert not validate.passed([dataclasses.replace(early, certified=False)])
