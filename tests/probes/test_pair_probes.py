"""Shapley values, heads, direct attribution, weights, the staircase and the protocol's arms."""

import dataclasses
import itertools
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from tiny import SAMPLING

from entrance_lens.engine.plan import Plan
from entrance_lens.engine.prompts import role_indices
from entrance_lens.errors import InputError
from entrance_lens.hooks import (
    ENTRANCE,
    ActivationPatch,
    Role,
    Site,
    Temperature,
    WeightBlend,
    branches,
    logit_mix,
    score,
    sweep,
)
from entrance_lens.measuring import interventions, metrics
from entrance_lens.measuring.interventions import Arm, distance, sampled_arms, scored_arms
from entrance_lens.measuring.metrics import exact as exact_metrics
from entrance_lens.probes.blends import protocol
from entrance_lens.probes.entrance.entrance_measure import staircase
from entrance_lens.probes.internals.streams import direct_attribution, entrance_nodes
from entrance_lens.probes.layer_map.sweeps import shapley, sweep_heads
from entrance_lens.probes.weights.weight_measure import weight_change
from entrance_lens.stats.estimators import plug_in_entropy, shapley_weights

COVERAGE = metrics.coverage("family", 16)


def test_shapley_weights_give_the_mean_contribution_over_all_orders():
    coalitions = list(itertools.product((False, True), repeat=4))
    worth = dict(zip(coalitions, np.random.default_rng(0).normal(size=16), strict=True))
    expected = np.zeros(4)
    for order in itertools.permutations(range(4)):
        for place, player in enumerate(order):
            before, after = (tuple(p in order[:end] for p in range(4)) for end in (place, place + 1))
            expected[player] += (worth[after] - worth[before]) / 24
    np.testing.assert_allclose(shapley_weights(coalitions) @ list(worth.values()), expected)


def test_shapley_values_sum_to_the_gap(pair):
    cases = pair.cases
    base, rl = (metrics.measure(model, cases, COVERAGE, SAMPLING, [[]])[0] for model in (pair.base, pair.rl))
    table = shapley(pair.base, pair.rl, cases, COVERAGE, SAMPLING)["shapley"]
    np.testing.assert_allclose(table.groupby("problem", sort=False)["value"].sum(), base - rl, atol=1e-5)


def test_the_head_sweep_has_one_row_for_each_query_head(llama):
    cases, edit = llama.cases, ActivationPatch(llama.base, [Site("head", 1, 3)], ENTRANCE)
    table = sweep_heads(llama.base, llama.rl, cases, COVERAGE, SAMPLING)["heads"]
    before, after = metrics.measure(llama.rl, cases, COVERAGE, SAMPLING, [[], [edit]])
    assert len(table) == len(cases) * tiny.BLOCKS * 4
    np.testing.assert_allclose(table.query("block == 1 and head == 3")["effect"], after - before, atol=1e-5)


def test_direct_effects_sum_to_the_symmetrised_kl_at_the_entrance(pair):
    case, expected = pair.cases[0], 0.0
    tree = case.entrance_tree
    for node in entrance_nodes(case):
        row, step = np.argwhere((tree.predictors == node) & tree.written)[0]
        ids = tree.continuations[row][: step + 1]
        base, rl = (tiny.plain_logits(c.model, case.prompt, ids).log_softmax(-1) for c in (pair.base, pair.rl))
        reach = base[range(step), ids[:step]].sum().exp()
        expected += float(reach * ((rl[-1].exp() - base[-1].exp()) * (rl[-1] - base[-1])).sum())
    values = direct_attribution(pair.base, pair.rl, [case], SAMPLING)["direct"].groupby("part")["value"].sum()
    assert values.sum() == pytest.approx(expected, rel=1e-2)
    if pair.rl.model.config.model_type in ("llama", "qwen2", "qwen3", "olmo2"):
        assert abs(values["bias_and_cap"]) < 0.01 * expected
    assert abs(values["bias_and_cap"]) < 0.2 * expected


def test_weight_change_and_distance_match_the_state_dicts(llama):
    base, rl = llama.base.model.state_dict(), llama.rl.model.state_dict()
    table = weight_change(llama.base, llama.rl)["weights"].set_index("tensor")
    assert set(table.index) == set(rl)
    for name in rl:
        assert table.loc[name, "relative_change"] == pytest.approx(
            float((rl[name] - base[name]).norm() / base[name].norm())
        )
    moved = torch.cat([(rl[name] - base[name]).flatten() for name in rl if ".layers.1." in name]).norm()
    assert distance(llama.base, llama.rl, branches([1])) == pytest.approx(float(moved), rel=1e-5)


def test_equal_distance_blends_move_as_far_as_the_late_blend(llama):
    def moved(arm):
        units = Plan(arm.recipient, arm.edits, ()).network().units
        pairs = (zip(units[s].parameters(), own.parameters(), strict=True) for s, own in llama.rl.network.units.items())
        return float(torch.cat([(a - b).flatten() for own in pairs for a, b in own]).norm())

    arms = protocol.blend_grid(llama.base, llama.rl, 0.5) + protocol.random_directions(llama.base, llama.rl, 0.5, 0)
    arms += protocol.control_arms(llama.base, llama.rl, 0.5, 1.0, finite=True)
    (late,) = (arm for arm in arms if (arm.kind, arm.window, arm.value) == ("blend", "late", 0.5))
    rivals = [moved(arm) for arm in arms if arm.kind in ("equal_distance", "random")]
    assert rivals == pytest.approx([moved(late)] * 5, rel=1e-3)


@pytest.mark.parametrize("roles", [ENTRANCE, (Role.SECOND_OPENING,)])
def test_logits_replaced_at_one_choice_leave_every_other_distribution_the_rl_models(llama, roles):
    trees = llama.trees[:1]
    (base,), (rl,) = (score(model, trees, SAMPLING) for model in (llama.base, llama.rl))
    (mixed,) = score(llama.rl, trees, SAMPLING, edits=[logit_mix(llama.base, 1.0, roles)])
    there = torch.as_tensor(np.isin(trees[0].step_roles, role_indices(roles)))
    torch.testing.assert_close(mixed.token_logprobs, torch.where(there, base.token_logprobs, rl.token_logprobs))
    assert plug_in_entropy(mixed.logprobs.exp()) != plug_in_entropy(rl.logprobs.exp())


def test_exact_and_sampled_arms_agree(llama):
    arms, cases = [Arm("logit_mix", "", 0.5, llama.rl, [logit_mix(llama.base, 0.5)])], llama.cases
    exact = scored_arms(arms, cases, exact_metrics(1500), SAMPLING).set_index("problem")
    drawn = sampled_arms(arms, cases, 1500, SAMPLING, seed=0)
    listed = drawn["arm_samples"].groupby("problem")["listed"].mean()
    np.testing.assert_allclose(listed[exact.index], exact["pass_at_1"], atol=0.04)
    assert drawn["arms"]["family"].mean() == pytest.approx(exact["family"].mean(), abs=0.1)


def test_the_staircase_forces_its_prefixes_and_its_negative_control_fails(llama):
    table = staircase(llama.base, llama.cases, SAMPLING, seed=0)["staircase"]
    assert all(text.startswith(prefix) for text, prefix in zip(table["completion"], table["prefix"], strict=True))
    rates = table.groupby("stair")[["correct", "chance"]].mean()
    assert rates.loc["infeasible entrance"].tolist() == [0, 0]
    assert rates.loc["whole solution", "correct"] > rates.loc["nothing", "correct"] > rates.loc["nothing", "chance"] > 0


def test_small_arms_on_the_same_weights_share_a_batch_and_draw_what_they_would_alone(llama, monkeypatch):
    edits = {
        "mixed": [logit_mix(llama.base, 1.0, ENTRANCE)],
        "patched": [ActivationPatch(llama.base, Site("residual", 2))],
        "blended": [WeightBlend(llama.base, branches([0, 1]), 0.9)],
        "hot": [Temperature(3.0)],
        "hot late": [Temperature(3.0, [Role.SECOND_OPENING])],
        "plain": [],
    }
    arms = [Arm.named(name, llama.rl, of_arm) for name, of_arm in edits.items()]
    alone = [sampled_arms([arm], llama.cases, 12, SAMPLING, seed=0)["arm_samples"] for arm in arms]
    assert len({tuple(table["completion"]) for table in alone}) == len(arms)
    calls = mock.Mock(wraps=interventions.sample)
    monkeypatch.setattr(interventions, "sample", calls)
    together = sampled_arms(arms, llama.cases, 12, SAMPLING, seed=0)["arm_samples"]
    pd.testing.assert_frame_equal(together, pd.concat(alone, ignore_index=True))
    assert calls.call_count == 3


def test_an_edit_for_some_prompts_is_scored_on_those_alone(llama):
    trees = [case.solution_tree for case in llama.cases]
    for edit in (Temperature(3.0), ActivationPatch(llama.base, Site("mlp", 1))):
        plain, edited = (score(llama.rl, trees, SAMPLING, edits=edits) for edits in ([], [edit]))
        narrowed = dataclasses.replace(edit, prompts=range(1, 2))
        for found in (
            score(llama.rl, trees, SAMPLING, edits=[narrowed]),
            sweep(llama.rl, trees, SAMPLING, [[narrowed], []])[0],
        ):
            expected = [plain[0], edited[1], *plain[2:]]
            torch.testing.assert_close([one.logprobs for one in found], [one.logprobs for one in expected])
            assert not any(one.unreached.any() for one in found)
    with pytest.raises(InputError, match="range of consecutive"):
        score(llama.rl, trees, SAMPLING, edits=[Temperature(3.0, prompts=range(9))])
