"""Weight blends, and the promise that no edit leaves a trace on a model."""

import copy
import itertools

import pytest
import tiny
import torch
from tiny import SAMPLING, plain_logprobs
from torch.testing import assert_close

from entrance_lens.engine import plan
from entrance_lens.engine.blend import blend, blend_low_rank, shift_at_random
from entrance_lens.engine.slopes import PointOnPath, Written
from entrance_lens.hooks import ActivationPatch, Hook, ModuleSwap, Site, WeightBlend, branches, sample, score
from entrance_lens.models.assembly import build_network
from entrance_lens.models.half_precision import PIECE, in_pieces, rounded_stochastically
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_move_of_a_twentieth_of_a_rounding_step_is_kept_in_the_mean(dtype):
    weight = (1 + torch.rand(PIECE + 1000, generator=torch.manual_seed(0)) / 2).to(dtype) * torch.tensor(-1)
    move = torch.finfo(dtype).eps / 20
    rounded = rounded_stochastically(in_pieces(weight.float() + move), weight, "a weight")
    assert rounded.dtype == dtype and torch.equal((weight.float() + move).to(dtype), weight)
    assert float((rounded.double() - weight.double()).mean()) == pytest.approx(move, rel=0.02)
    assert torch.equal(rounded_stochastically(in_pieces(weight.float()), weight, "a weight"), weight)


def test_a_slight_blend_stays_in_bfloat16_and_moves_as_far_along_the_update(pair_of):
    pair, sites = pair_of("llama", dtype="bfloat16"), branches(range(3))
    networks = (pair.rl.network, pair.base.network, blend(pair.rl.network, pair.base.network, sites, 0.02))
    own, theirs, blended = (torch.cat([w.flatten() for s in sites for w in n.units[s].parameters()]) for n in networks)
    update = theirs.float() - own.float()
    assert blended.dtype == torch.bfloat16
    assert float((blended.float() - own.float()) @ update / (update @ update)) == pytest.approx(0.02, rel=0.1)


def test_half_precision_logits_are_float32_sums(pair_of):
    unembedding = pair_of("llama", dtype="bfloat16").rl.network.units[UNEMBEDDING]
    stream = torch.randn(5, 32, generator=torch.manual_seed(0)).bfloat16()
    assert_close(unembedding(stream), stream.float() @ unembedding.module.weight.float().T)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_blend_without_room_is_written_over_the_recipient_and_undone(pair_of, monkeypatch, dtype):
    pair = pair_of("qwen2", dtype=dtype)
    before = copy.deepcopy(pair.rl.model.state_dict())
    point = PointOnPath(pair.rl, pair.base, 0.3)
    seen = []

    def watch(*_):
        seen.append(all(torch.equal(weight, before[name]) for name, weight in pair.rl.model.state_dict().items()))

    def draw():
        (drawn,) = sample(pair.rl, pair.prompts[:1], 3, SAMPLING, edits=[*point.edits(1), Hook(watch, EMBEDDING)])
        slopes = point.slopes_of_samples([Written(pair.prompts[0], one.ids) for one in drawn], SAMPLING)
        return [one.logprobs.tolist() for one in drawn], [one.by_role.tolist() for one in slopes]

    beside = draw()
    assert all(seen)
    monkeypatch.setattr(plan, "free_bytes", lambda device: 0)
    assert draw() == beside and not seen[-1]
    with pytest.raises(ZeroDivisionError):
        sample(pair.rl, pair.prompts[:1], 1, SAMPLING, edits=[*point.edits(1), Hook(lambda *_: 1 / 0, EMBEDDING)])
    watch()
    assert seen[-1]


def test_low_rank_blends_move_each_experts_matrices():
    models = [tiny.random_model("qwen3_moe", seed) for seed in (0, 1)]
    own, donor = (build_network(model) for model in models)
    site = Site("mlp", 0)
    change = blend_low_rank(own, donor, [site], 1.0, 2, None).units[site].module.experts.down_proj
    assert torch.linalg.matrix_rank(change - own.units[site].module.experts.down_proj, rtol=1e-4).tolist() == [2] * 4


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
