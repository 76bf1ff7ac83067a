"""The slopes of a sample's log-probability along the path, and the soft edge of top-p."""

import numpy as np
import pytest
import torch

from entrance_lens import hooks
from entrance_lens.engine import nucleus
from entrance_lens.engine.distribution import next_token
from entrance_lens.engine.nucleus import SoftSampling
from entrance_lens.engine.scoring.slopes import slopes
from entrance_lens.hooks import ROLES, Sampling, WeightBlend

STEP = 0.01
ROUNDING = 2e-5 / (2 * STEP)
"""Of float32 log-probabilities, in a difference over that step."""


def drawn_at(pair, t, sampling):
    blend = WeightBlend(pair.base, tuple(pair.rl.network.units), t)
    groups = hooks.sample(pair.rl, pair.prompts, 2, sampling, edits=[blend])
    return blend, [(prompt, one) for prompt, group in zip(pair.prompts, groups, strict=True) for one in group]


def logprobs(pair, drawn, sampling, edits):
    trees = [hooks.Tree(prompt, [one.ids]) for prompt, one in drawn]
    return np.array([scored.logprobs.item() for scored in hooks.score(pair.rl, trees, sampling, edits=edits)])


def test_the_slopes_are_the_differences_between_real_blends(pair):
    assert_slopes_are_differences(pair, {"top_p": 0.9})


@pytest.mark.parametrize("cuts", [{}, {"top_p": 0.9, "top_k": 20}])
def test_they_are_so_under_other_cuts(llama, cuts):
    assert_slopes_are_differences(llama, cuts)


def assert_slopes_are_differences(pair, cuts):
    sampling, sites = SoftSampling(temperature=0.8, max_new_tokens=6, **cuts), list(pair.rl.network.units)
    blend, drawn = drawn_at(pair, 0.3, sampling)
    found = slopes(pair.rl, blend, drawn, sampling).sum(-1)
    for moved in (sites, sites[1:2], sites[4:5], sites[-2:-1]):
        others = [WeightBlend(pair.base, rest, 0.3) for rest in [[site for site in sites if site not in moved]] if rest]
        ends = [
            logprobs(pair, drawn, sampling, [*others, WeightBlend(pair.base, moved, 0.3 + s)]) for s in (-STEP, STEP)
        ]
        expected = (ends[1] - ends[0]) / (2 * STEP)
        assert np.abs(expected).max() > 1e-3
        assert found[:, list(map(sites.index, moved))].sum(1) == pytest.approx(
            expected, abs=0.03 * np.abs(expected).max() + ROUNDING
        )


def test_a_roles_slope_is_that_of_a_gate_at_that_role_and_no_budget_changes_it(llama):
    """A gate mixes outputs, which is the same as mixing weights only for a site that is linear in them."""
    sampling, norm = Sampling(max_new_tokens=6), hooks.Site("final_norm")
    blend, drawn = drawn_at(llama, 0.0, sampling)
    found = slopes(llama.rl, blend, drawn, sampling)
    gates = torch.zeros(len(drawn), 1, len(ROLES), requires_grad=True)
    trees = [hooks.Tree(prompt, [one.ids]) for prompt, one in drawn]
    scores = hooks.score(llama.rl, trees, sampling, edits=[hooks.Gates(llama.base, [norm], gates)])
    (expected,) = torch.autograd.grad([scored.logprobs.sum() for scored in scores], gates)
    assert (expected.abs().sum((0, 1)) > 0).sum() > 1
    assert found[:, -2] == pytest.approx(expected[:, 0].numpy(), abs=1e-4)
    with hooks.memory_budget(1e-5):
        assert slopes(llama.rl, blend, drawn, sampling) == pytest.approx(found, abs=1e-4)


def test_a_model_has_no_slope_toward_itself(llama):
    blend = WeightBlend(llama.rl, tuple(llama.rl.network.units), 0.5)
    _, drawn = drawn_at(llama, 0.0, Sampling(max_new_tokens=4))
    assert not slopes(llama.rl, blend, drawn, Sampling()).any()


@pytest.mark.parametrize("cuts", [{"top_p": 0.9}, {"top_k": 5}, {"top_p": 0.7, "top_k": 30}])
def test_a_narrow_soft_edge_is_the_hard_one(monkeypatch, cuts):
    monkeypatch.setattr(nucleus, "EDGE", 1e-5)
    logits = torch.randn(50, 3000, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 8, 50)[:, None]
    soft, hard = (
        next_token(logits, torch.zeros(50).long(), kind(**cuts)).probabilities(3000)
        for kind in (SoftSampling, Sampling)
    )
    assert (soft - hard).abs().sum(1).max() < 2e-3
