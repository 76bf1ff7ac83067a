"""Weight blends, and the promise that no edit leaves a trace on a model."""

import copy
import itertools

import pytest
import torch
from tiny import SAMPLING, plain_logprobs
from torch.testing import assert_close

from entrance_lens.engine.blend import blend, shift_at_random
from entrance_lens.hooks import ActivationPatch, ModuleSwap, Site, WeightBlend, branches, sample, score
from entrance_lens.models.sites import EMBEDDING, UNEMBEDDING


def test_a_blend_equals_interpolating_the_raw_state_dicts(pair):
    base, rl = pair.base.model.state_dict(), pair.rl.model.state_dict()
    blended = copy.deepcopy(pair.rl.model)
    blended.load_state_dict({name: rl[name] + 0.3 * (base[name] - rl[name]) for name in rl})
    edit, tree = WeightBlend(pair.base, list(pair.rl.network.units), 0.3), pair.trees[0]
    (scored,) = score(pair.rl, [tree], SAMPLING, edits=[edit])
    assert_close(scored.logprobs, plain_logprobs(blended, tree), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("sites", [[EMBEDDING], [UNEMBEDDING], [EMBEDDING, UNEMBEDDING]])
def test_tied_embeddings_stay_tied_and_are_blended_once(pair_of, sites):
    pair = pair_of("qwen2")
    units = blend(pair.rl.network, pair.base.network, sites, 0.5).units
    assert units[EMBEDDING].tokens.weight.data_ptr() == units[UNEMBEDDING].module.weight.data_ptr()
    assert_close(units[EMBEDDING].tokens.weight, (pair.rl.model.lm_head.weight + pair.base.model.lm_head.weight) / 2)


def test_bfloat16_sites_run_in_float32_only_where_rounding_would_distort_the_blend(pair_of):
    pair, site = pair_of("llama", dtype="bfloat16"), Site("mlp", 1)
    own, theirs = (checkpoint.network.units[site].module.up_proj.weight.float() for checkpoint in (pair.rl, pair.base))
    slight = blend(pair.rl.network, pair.base.network, [site], 0.02).units[site]
    assert slight.dtype == torch.float32
    assert_close(slight.module.up_proj.weight - own, 0.02 * (theirs - own), atol=1e-7, rtol=1e-3)
    assert blend(pair.rl.network, pair.base.network, [site], 1.0).units[site].dtype == torch.bfloat16
    assert blend(pair.rl.network, pair.rl.network, [site], 0.02).units[site].dtype == torch.bfloat16


def test_a_random_shift_moves_each_tensor_as_far_as_the_blend_in_another_direction(llama):
    site, networks = Site("mlp", 1), (llama.rl.network, llama.base.network)
    moved = [blend(*networks, [site], 0.5), *(shift_at_random(*networks, [site], 0.5, seed) for seed in (0, 0, 1))]
    own = llama.rl.network.units[site].module.up_proj.weight
    blended, first, again, other = ((net.units[site].module.up_proj.weight - own).flatten() for net in moved)
    assert_close(first.norm(), blended.norm())
    assert torch.equal(first, again)
    assert max(abs(torch.cosine_similarity(first, rival, dim=0)) for rival in (blended, other)) < 0.1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_runs_under_edits_and_stays_near_float32(pair_of, dtype):
    def scores(pair):
        edits = [WeightBlend(pair.base, list(pair.rl.network.units), 0.02), ModuleSwap(pair.base, branches([1]))]
        assert len(sample(pair.rl, pair.prompts[:1], 3, SAMPLING, edits=edits)[0]) == 3
        return score(pair.rl, pair.trees[:1], SAMPLING, edits=edits)[0].logprobs

    assert_close(scores(pair_of("gemma2", dtype=dtype)), scores(pair_of("gemma2")), atol=0.2, rtol=0.05)


def test_weights_are_bit_identical_after_100_edits(pair_of):
    pair = pair_of("qwen2", dtype="bfloat16")
    before, trees = copy.deepcopy(pair.rl.model.state_dict()), pair.trees[:1]
    kinds = itertools.cycle([lambda *where: WeightBlend(*where, 0.37), ModuleSwap, ActivationPatch])
    for kind, site in itertools.islice(zip(kinds, itertools.cycle(list(pair.rl.network.units)[1:])), 100):
        score(pair.rl, trees, SAMPLING, edits=[kind(pair.base, [site])])
    assert all(torch.equal(weight, before[name]) for name, weight in pair.rl.model.state_dict().items())


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failure_or_nested_use_leaves_only_the_users_hooks(llama, failure):
    tree, nested = llama.trees[0], []
    expected = plain_logprobs(llama.rl.model, tree)

    def users_hook(*_):
        if not nested:
            nested.append(None)
            nested.append(score(llama.rl, [tree], SAMPLING)[0].logprobs)
            raise failure

    with llama.rl.model.model.layers[2].mlp.register_forward_hook(users_hook):
        edits = [WeightBlend(llama.base, branches([0])), ActivationPatch(llama.base, [Site("residual", 1)])]
        with pytest.raises(failure):
            score(llama.rl, [tree], SAMPLING, edits=edits)
        modules = [*llama.rl.model.modules(), *llama.base.model.modules()]
        hooks = [hook for m in modules for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())]
        assert [hook for hook in hooks if not hook.__module__.startswith("transformers")] == [users_hook]
    assert_close(nested[1], expected, atol=2e-4, rtol=1e-4)
    assert torch.equal(plain_logprobs(llama.rl.model, tree), expected)
