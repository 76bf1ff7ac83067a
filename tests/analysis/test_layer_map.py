"""Groups of layers, proposed repairs, and the answer on whether the same layers lost and gained."""

import numpy as np
import pandas as pd
import pytest

from entrance_lens import InputError
from entrance_lens.analysis.claim import decide
from entrance_lens.analysis.groups import group_name, layer_groups
from entrance_lens.probes.layer_map.cells import LayerMap, Trade
from entrance_lens.probes.layer_map.map_findings import same_layers
from entrance_lens.studies.study import Study


@pytest.mark.parametrize("typed", ["0-1,2-5", "0 – 1; 2-5,", " 0-1 2-5 ", ["0-1", "2-5"], "0-1"])
def test_groups_read_the_same_however_they_are_typed(typed):
    study = Study.parse({"base": "a", "rl": "b", "groups": typed}, "test")
    assert layer_groups(study.groups, 6) == [(0, 1), (2, 3, 4, 5), ()]


@pytest.mark.parametrize("blocks", [1, 2, 6, 28, 80])
@pytest.mark.parametrize("setting", ["thirds", "blocks", "0"])
def test_every_block_is_in_one_group(setting, blocks):
    groups = layer_groups(setting, blocks)
    assert sorted(sum(groups, ())) == list(range(blocks))
    assert len(set(map(group_name, groups))) == len(groups)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("0-3,3-5", "block 3 twice"),
        ("0-6", "are 0 to 5"),
        ("4-2", "no range"),
        ("late", "no group"),
        ("-1", "no group"),
    ],
)
def test_wrong_groups_are_named(setting, message):
    with pytest.raises(InputError, match=message):
        layer_groups(setting, 6)


@pytest.mark.parametrize(("differing", "established"), [(0, False), (4, False), (15, True)])
def test_a_sparse_gap_has_the_verdicts_interval(differing, established):
    gap = pd.Series((np.arange(100) < differing) / 4)
    found, verdict = LayerMap({((0,), "all"): gap}, gap), decide({"lost": gap.to_numpy()}, 100)
    assert found.total == verdict.effect and found.total.low < found.total.high
    assert found.total.excludes_zero == (verdict.verdict == "supported") == established


def made_up(early, late, seed):
    rng = np.random.default_rng(seed)
    cells = {((block,), "all"): pd.Series(rng.normal(size, 0.1, 100)) for block, size in enumerate((early, late))}
    return LayerMap(cells, sum(cells.values()), is_established=bool(early or late))


@pytest.mark.parametrize(
    ("gain", "answer"),
    [((0, -0.3), "? Yes,"), ((-0.3, 0), "? No:"), ((-0.2, -0.1), "? Only in part:"), ((0, 0), "cannot be said")],
)
def test_whether_the_layers_that_lost_are_those_that_gained(gain, answer):
    assert answer in same_layers(made_up(0, 0.2, seed=0), made_up(*gain, seed=1), "coverage")


def test_groups_that_tie_for_the_loss_seldom_give_an_answer():
    answers = [same_layers(made_up(0.1, 0.1, seed), made_up(-0.1, -0.1, seed + 100), "coverage") for seed in range(40)]
    assert sum("do not settle it" in answer for answer in answers) >= 34


def test_a_repair_is_proposed_where_diversity_comes_cheapest():
    trade = Trade(np.array([0.0, 0.1, 0.1, 0.1]), np.array([0.0, -0.01, -0.03, -0.2]), margin=0.02)
    assert trade.helpful().tolist() == trade.best_run().tolist() == [False, True, True, False]
    assert trade.strength(trade.best_run()) == 0.5 and trade.strength(np.arange(4) == 1) == 1
    at_no_cost = Trade(trade.diversity, np.array([0.0, 0.0, 0.0, -0.001]), margin=0.02)
    assert at_no_cost.helpful().tolist() == [False, True, True, True]


@pytest.mark.parametrize(("problems", "up", "down"), [(20, 0.06, 0), (20, 0.15, 0.05), (100, 0.02, 0), (50, 0.1, 0.1)])
def test_a_cell_of_rare_steps_has_an_interval_that_holds_the_truth(problems, up, down):
    rng, held = np.random.default_rng(0), 0
    for _ in range(200):
        rare = pd.Series(rng.choice([0.3, -0.3, 0], problems, p=[up, down, 1 - up - down]))
        common = pd.Series(rng.choice([0.3, 0], problems))
        found = LayerMap({((0,), "all"): rare, ((1,), "all"): common}, rare + common, sampled=frozenset({(0,), (1,)}))
        part = found.part((0,))
        held += part.low <= 0.3 * (up - down) <= part.high
    assert held >= 186


def test_a_map_of_an_outcome_that_no_problem_changes_does_not_claim_to_know_its_cells():
    noise = pd.Series([1e-6, -1e-6] * 20)
    found = LayerMap({((0,), "entrance"): noise, ((1,), "entrance"): -noise}, noise * 0)
    assert found.part((0,)).high > 0.05
