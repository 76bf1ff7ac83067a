"""Neurons and attention patterns as sites, patches by feature, and blends of low rank, against the plain model."""

import copy

import pytest
import tiny
import torch

from entrance_lens import InputError
from entrance_lens.engine.plan import Plan
from entrance_lens.hooks import (
    ENTRANCE,
    ActivationPatch,
    Hook,
    LowRankBlend,
    ModuleSwap,
    Record,
    Site,
    Tree,
    WeightBlend,
    branches,
    sample,
    score,
    sweep,
)

NEURONS, PATTERN, SAMPLING = Site("neurons", 1), Site("pattern", 2), tiny.SAMPLING


def logprobs(model, trees, edits=()):
    return torch.cat([scored.logprobs for scored in score(model, trees, SAMPLING, edits=edits)])


def test_neurons_and_patterns_are_those_of_the_plain_model(pair):
    trees = [Tree(tree.prompt, tree.continuations[:1]) for tree in pair.trees[:2]]
    mlp, seen = pair.rl.network.units[Site("mlp", 1)], []
    model = copy.deepcopy(pair.rl.model)
    model.set_attn_implementation("eager")
    name = next(name for name, own in pair.rl.model.named_modules() if own is mlp.module.get_submodule(mlp.output))
    model.get_submodule(name).register_forward_pre_hook(lambda _, given: seen.append(given[0][0]))
    for tree, scored in zip(trees, score(pair.rl, trees, SAMPLING, record=Record([NEURONS, PATTERN])), strict=True):
        plain = model(torch.as_tensor(tree.ids)[None], output_attentions=True)
        torch.testing.assert_close(scored.recorded[NEURONS], seen[-1], atol=1e-4, rtol=0)
        torch.testing.assert_close(scored.recorded[PATTERN], plain.attentions[2][0].transpose(0, 1), atol=1e-4, rtol=0)
        torch.testing.assert_close(scored.logprobs, tiny.plain_logprobs(pair.rl.model, tree), atol=1e-4, rtol=0)


@pytest.mark.parametrize("site", [NEURONS, PATTERN])
def test_a_patch_from_itself_changes_nothing_and_a_sweep_equals_separate_calls(llama, site):
    trees, plain = llama.trees, logprobs(llama.rl, llama.trees)
    torch.testing.assert_close(logprobs(llama.rl, trees, [ActivationPatch(llama.rl, site)]), plain, atol=1e-4, rtol=0)
    variants = [
        [ActivationPatch(llama.base, site, ENTRANCE)],
        [Hook(lambda own, _: 0 * own, site, ENTRANCE)],
        [ActivationPatch(llama.base, site), ModuleSwap(llama.base, branches([1, 2]), ENTRANCE)],
    ]
    for edits, swept in zip(variants, sweep(llama.rl, trees, SAMPLING, variants), strict=True):
        alone = logprobs(llama.rl, trees, edits)
        torch.testing.assert_close(torch.cat([scored.logprobs for scored in swept]), alone, atol=1e-4, rtol=0)
        assert (alone - plain).abs().max() > 1e-3


def test_sampling_swaps_chosen_neurons_as_scoring_does_and_refuses_patterns(llama):
    edits = [ActivationPatch(llama.base, NEURONS, strength=(torch.arange(48) % 2).float())]
    (drawn,) = sample(llama.rl, llama.prompts[:1], 4, SAMPLING, edits=edits)
    scored = logprobs(llama.rl, [Tree(llama.prompts[0], [one.ids for one in drawn])], edits)
    assert scored.tolist() == pytest.approx([one.logprobs.sum() for one in drawn], abs=1e-4)
    with pytest.raises(InputError, match="use `score`"):
        sample(llama.rl, llama.prompts, 1, SAMPLING, record=Record(PATTERN))
    with pytest.raises(InputError, match="each of its 48 features"):
        logprobs(llama.rl, llama.trees, [ActivationPatch(llama.base, NEURONS, strength=torch.ones(3))])


def test_the_gradient_for_a_neurons_share_is_its_slope(llama):
    def total(shares):
        return logprobs(llama.rl, llama.trees[:1], [ActivationPatch(llama.base, NEURONS, strength=shares)]).sum()

    shares = torch.full((48,), 0.5, requires_grad=True)
    (gradient,) = torch.autograd.grad(total(shares), shares)
    step = 0.1 * (torch.arange(48) == gradient.abs().argmax())
    slope = (total(shares.detach() + step) - total(shares.detach() - step)) / 0.2
    assert float(slope) == pytest.approx(float(gradient[gradient.abs().argmax()]), rel=0.02)


def test_a_blend_of_low_rank_moves_each_matrix_by_its_truncated_difference(llama):
    site = Site("mlp", 1)

    def moved(edit):
        after, before = Plan(llama.rl, [edit], ()).network().units[site], llama.rl.network.units[site]
        return after.module.up_proj.weight - before.module.up_proj.weight, after.before.weight - before.before.weight

    whole, _ = moved(WeightBlend(llama.base, site))
    left, values, right = torch.linalg.svd(whole, full_matrices=False)
    matrix, norm = moved(LowRankBlend(llama.base, site, 0.5, rank=2))
    torch.testing.assert_close(matrix, 0.5 * left[:, :2] * values[:2] @ right[:2], atol=1e-5, rtol=0)
    assert not norm.any()
    control, _ = moved(LowRankBlend(llama.base, site, rank=2, seed=0))
    torch.testing.assert_close(torch.linalg.svdvals(control)[:2], values[:2], atol=1e-5, rtol=0)
    assert abs(torch.cosine_similarity(control.flatten(), matrix.flatten(), 0)) < 0.3
    torch.testing.assert_close(moved(LowRankBlend(llama.base, site, rank=500))[0], whole, atol=1e-5, rtol=0)
