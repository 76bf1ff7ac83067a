"""The slopes of a sample's log-probability along the path, and the soft edge of top-p."""

import copy

import numpy as np
import pytest
import torch
import transformers

from entrance_lens import hooks, load_checkpoint
from entrance_lens.engine import blend, distribution, gated
from entrance_lens.engine.distribution import SoftSampling, next_token
from entrance_lens.engine.slopes import PointOnPath, Written
from entrance_lens.hooks import ROLES, Sampling, WeightBlend

STEP = 0.01
ROUNDING = 2e-5 / (2 * STEP)
"""Of float32 log-probabilities, in a difference over that step."""
SHORT = Sampling(max_new_tokens=6)


def drawn_at(point, prompts, sampling):
    groups = hooks.sample(point.recipient, prompts, 2, sampling, edits=point.edits(len(prompts)))
    return [Written(p, one.ids, one.logprobs) for p, group in zip(prompts, groups, strict=True) for one in group]


def slopes(point, drawn, sampling, kind="by_role"):
    return np.stack([getattr(found, kind) for found in point.slopes_of_samples(drawn, sampling)])


def logprobs(model, drawn, sampling, edits):
    trees = [hooks.Tree(one.prompt, [one.ids]) for one in drawn]
    return np.array([scored.logprobs.item() for scored in hooks.score(model, trees, sampling, edits=edits)])


def assert_is_the_difference(found, at):
    expected = (at(STEP) - at(-STEP)) / (2 * STEP)
    assert np.abs(expected).max() > 1e-3
    assert found == pytest.approx(expected, abs=0.03 * np.abs(expected).max() + ROUNDING)


def changed(checkpoint, change):
    model = copy.deepcopy(checkpoint.model)
    with torch.no_grad():
        change(model)
    return load_checkpoint(model, tokenizer=checkpoint.codec.tokenizer, device="cpu")


def test_the_slopes_are_the_differences_between_real_blends(pair):
    assert_slopes_are_differences(pair, {"top_p": 0.9})


@pytest.mark.parametrize("cuts", [{}, {"top_p": 0.9, "top_k": 20}])
def test_they_are_so_under_other_cuts(llama, cuts):
    assert_slopes_are_differences(llama, cuts)


def assert_slopes_are_differences(pair, cuts):
    sampling, sites = SoftSampling(temperature=0.8, max_new_tokens=6, **cuts), list(pair.rl.network.units)
    point = PointOnPath(pair.rl, pair.base, 0.3)
    drawn = drawn_at(point, pair.prompts, sampling)
    found = slopes(point, drawn, sampling).sum(-1)
    for moved in (sites, sites[1:2], sites[4:5], sites[-2:-1]):
        others = [WeightBlend(pair.base, rest, 0.3) for rest in [[site for site in sites if site not in moved]] if rest]

        def at(step, others=others, moved=moved):
            return logprobs(pair.rl, drawn, sampling, [*others, WeightBlend(pair.base, moved, 0.3 + step)])

        assert_is_the_difference(found[:, list(map(sites.index, moved))].sum(1), at)


def test_a_roles_slope_is_that_of_swapping_the_module_at_that_role_and_no_budget_changes_it(pair):
    """A swap mixes outputs. That is mixing weights where the donor is near, so the donor is a small part of the way."""
    near = changed(
        pair.rl, lambda m: list(map(lambda a, b: a.lerp_(b, 0.003), m.parameters(), pair.base.model.parameters()))
    )
    point = PointOnPath(pair.rl, near, 0.0)
    drawn = drawn_at(point, pair.prompts, SHORT)
    found = slopes(point, drawn, SHORT)
    gates = torch.zeros(len(drawn), len(point.sites), len(ROLES), requires_grad=True)
    trees = [hooks.Tree(one.prompt, [one.ids]) for one in drawn]
    scores = hooks.score(pair.rl, trees, SHORT, edits=[hooks.Gates(near, point.sites, gates)])
    (expected,) = torch.autograd.grad([scored.logprobs.sum() for scored in scores], gates)
    assert (expected[:, 1].abs().sum(0) > 0).sum() > 1
    assert found == pytest.approx(expected.numpy(), abs=0.02 * expected[:, 1].abs().max().item())
    with hooks.memory_budget(1e-5):
        assert slopes(point, drawn, SHORT) == pytest.approx(found, abs=1e-6)


def test_a_heads_and_a_neurons_slopes_are_those_of_moving_its_weights(llama):
    point = PointOnPath(llama.rl, llama.base, 0.0, neurons_of=[1])
    drawn, config = drawn_at(point, llama.prompts, SHORT), llama.rl.model.config
    donor, width = llama.base.model.model.layers[1], config.head_dim
    group = config.num_attention_heads // config.num_key_value_heads

    def moving(rows, columns):
        def at(step):
            def move(model):
                for name, part in (*rows.items(), *((name, (slice(None), part)) for name, part in columns.items())):
                    weight = model.model.layers[1].get_submodule(name).weight
                    weight[part] = weight[part].lerp(donor.get_submodule(name).weight[part], step)

            return logprobs(changed(llama.rl, move), drawn, SHORT, [])

        return at

    by_neuron = slopes(point, drawn, SHORT, "by_neuron")[:, 0]
    top = int(np.abs(by_neuron).sum(0).argmax())
    assert_is_the_difference(
        by_neuron[:, top], moving({"mlp.gate_proj": top, "mlp.up_proj": top}, {"mlp.down_proj": top})
    )

    def with_the_norm_unchanged(model):
        model.model.layers[1].input_layernorm.load_state_dict(
            llama.rl.model.model.layers[1].input_layernorm.state_dict()
        )

    point = PointOnPath(llama.rl, changed(llama.base, with_the_norm_unchanged), 0.0)
    queries, keys = slice(group * width), slice(width)
    of_one_key = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    by_head = slopes(point, drawn, SHORT, "by_head")[:, 1]
    assert_is_the_difference(by_head[:, :group].sum(1), moving(of_one_key, {"self_attn.o_proj": queries}))


def test_the_tokens_slopes_sum_to_the_roles(llama):
    point = PointOnPath(llama.rl, llama.base, 0.5)
    drawn = drawn_at(point, llama.prompts, SHORT)
    for one, found in zip(drawn, point.slopes_of_samples(drawn, SHORT), strict=True):
        before_the_last = len(one.prompt.ids) - 1
        assert found.by_token[:before_the_last].sum() == pytest.approx(found.by_role[:, 0].sum(), abs=1e-6)
        assert found.by_token.sum() == pytest.approx(found.by_role.sum(), abs=1e-6)


def test_an_update_of_low_rank_is_found_and_gives_the_plain_slopes(pair, monkeypatch):
    def adapt(model):
        generator = torch.Generator().manual_seed(0)
        for weight in (weight for weight in model.parameters() if weight.ndim == 2):
            left, right = (torch.randn(side, 2, generator=generator) for side in weight.shape)
            weight += 0.02 * left @ right.T

    adapted = changed(pair.rl, adapt)
    weights = [
        max(c.network.units[hooks.Site("mlp", 1)].parameters(), key=torch.numel) for c in (pair.rl, adapted, pair.base)
    ]
    assert blend.exact_factors(*weights[:2])[0].shape[1] == 2 and not blend.exact_factors(*weights[::2])
    point = PointOnPath(pair.rl, adapted, 0.5, neurons_of=[1])
    drawn = drawn_at(point, pair.prompts, SHORT)
    fast = point.slopes_of_samples(drawn, SHORT)
    monkeypatch.setattr(gated, "exact_factors", lambda *_: None)
    for found, plain in zip(fast, point.slopes_of_samples(drawn, SHORT), strict=True):
        for values, expected in zip(found, plain, strict=True):
            assert values == pytest.approx(expected, abs=1e-3 * np.abs(expected).max())


def test_with_experts_the_slopes_are_those_of_the_model_that_samples(llama):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=llama.rl.model.config.vocab_size, num_key_value_heads=2, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    rl = load_checkpoint(transformers.MixtralForCausalLM(config), tokenizer=llama.rl.codec.tokenizer, device="cpu")
    base = changed(rl, lambda model: [w.add_(0.05 * torch.randn_like(w)) for w in model.parameters()])
    point = PointOnPath(rl, base, 0.4)
    drawn = drawn_at(point, llama.prompts, SHORT)
    assert len(point.mixed) == 2
    below, above = (logprobs(rl, drawn, SHORT, PointOnPath(rl, base, t).edits(len(drawn))) for t in (0.399, 0.401))
    agrees = np.isclose(slopes(point, drawn, SHORT).sum((1, 2)), (above - below) / 0.002, rtol=0.02, atol=0.02)
    assert agrees.mean() >= 0.75  # A sample in which a router changes its choice has no slope.


def test_a_model_has_no_slope_toward_itself(llama):
    point = PointOnPath(llama.rl, llama.rl, 0.5)
    assert not slopes(point, drawn_at(point, llama.prompts, SHORT), SHORT).any()


@pytest.mark.parametrize("cuts", [{"top_p": 0.9}, {"top_k": 5}, {"top_p": 0.7, "top_k": 30}])
def test_a_narrow_soft_edge_is_the_hard_one(monkeypatch, cuts):
    monkeypatch.setattr(distribution, "EDGE", 1e-5)
    logits = torch.randn(50, 3000, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 8, 50)[:, None]
    soft, hard = (next_token(logits, kind(**cuts)).probabilities(3000) for kind in (SoftSampling, Sampling))
    assert (soft - hard).abs().sum(1).max() < 2e-3
