"""Teacher forcing against plain `transformers`, on every family."""

import copy

import numpy as np
import pytest
import tiny
import torch
from tiny import BLOCKS, SAMPLING, plain_logits, plain_logprobs
from torch.testing import assert_close

from entrance_lens.engine import budget, forest, forward
from entrance_lens.engine.forest import without_a_table_of_scores
from entrance_lens.engine.slopes import PointOnPath, Written
from entrance_lens.errors import InputError
from entrance_lens.hooks import (
    ENTRANCE,
    ROLES,
    ActivationPatch,
    Gates,
    Hook,
    ModuleSwap,
    OtherPrompt,
    Record,
    Role,
    Site,
    Temperature,
    Tree,
    WeightBlend,
    branches,
    logit_mix,
    score,
    sweep,
)
from entrance_lens.models.architectures import ARCHITECTURES
from entrance_lens.models.sites import EMBEDDING, FINAL_NORM, UNEMBEDDING

PATCHED = [EMBEDDING, Site("residual", 0), Site("head", 1, 2), Site("mlp", 1), Site("residual", 2), FINAL_NORM]
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def logprobs(checkpoint, trees, *edits):
    return torch.cat([scored.logprobs for scored in score(checkpoint, trees, SAMPLING, edits=edits)])


def plain(model, trees):
    return torch.cat([plain_logprobs(model, tree) for tree in trees])


def blocks_of(model):
    return model.get_submodule(ARCHITECTURES[model.config.model_type].blocks)


def test_packed_logits_equal_each_sequence_alone(pair):
    for scored in score(pair.rl, pair.trees, SAMPLING, record=Record([UNEMBEDDING])):
        tree = scored.tree
        for row, ids in enumerate(tree.continuations):
            ours = scored.recorded[UNEMBEDDING][tree.predictors[row, : len(ids)]]
            assert_close(ours, plain_logits(pair.rl.model, tree.prompt, ids), **CLOSE)


def test_small_batches_give_the_same_scores(llama, monkeypatch):
    edits = [logit_mix(llama.base, 0.5), ModuleSwap(llama.base, branches([1]), ENTRANCE)]
    whole = logprobs(llama.rl, llama.trees, *edits)
    monkeypatch.setattr(budget, "most_tokens", lambda *_: 7)
    assert_close(logprobs(llama.rl, llama.trees, *edits), whole, **CLOSE)


def test_a_tree_holds_each_shared_prefix_once(llama):
    prompt = llama.prompts[0]
    tree = Tree(prompt, [(5, 6, 7, 8), (9, 1), (5, 6, 2, 3), (5, 6, 7, 8), (5,)])
    assert tree.ids[len(prompt.ids) :].tolist() == [5, 6, 2, 7, 9]
    assert_close(logprobs(llama.rl, [tree]), plain_logprobs(llama.rl.model, tree), **CLOSE)


def test_editing_a_model_with_itself_changes_nothing(pair):
    units = list(pair.rl.network.units)
    anywhere = [*units, Site("residual", 1), Site("head", 1, 2)]
    before = logprobs(pair.rl, pair.trees)
    for edit in (ActivationPatch(pair.rl, anywhere), ModuleSwap(pair.rl, units), WeightBlend(pair.rl, units, 0.3)):
        assert_close(logprobs(pair.rl, pair.trees, edit), before, atol=1e-5, rtol=1e-6)


def test_all_gates_at_one_give_the_base_and_at_zero_the_rl_model(pair):
    units, trees = list(pair.rl.network.units), pair.trees
    ones = torch.ones(len(trees), len(units), len(ROLES))
    base, rl = plain(pair.base.model, trees), plain(pair.rl.model, trees)
    assert (base - rl).abs().max() > 0.5
    assert_close(logprobs(pair.rl, trees, Gates(pair.base, units, ones)), base, **CLOSE)
    assert_close(logprobs(pair.rl, trees, Gates(pair.base, units, 0 * ones)), rl, **CLOSE)
    assert_close(logprobs(pair.rl, trees, WeightBlend(pair.base, units)), base, **CLOSE)
    assert_close(logprobs(pair.rl, trees, logit_mix(pair.base)), base, **CLOSE)


def test_one_blocks_gates_equal_its_weight_swap(pair):
    spliced = copy.deepcopy(pair.rl.model)
    blocks_of(spliced)[1].load_state_dict(blocks_of(pair.base.model)[1].state_dict())
    trees, sites = pair.trees, branches([1])
    expected = plain(spliced, trees)
    assert (expected - plain(pair.rl.model, trees)).abs().max() > 0.01
    gates = Gates(pair.base, sites, torch.ones(len(trees), 2, len(ROLES)))
    for edit in (gates, ModuleSwap(pair.base, sites), WeightBlend(pair.base, sites)):
        assert_close(logprobs(pair.rl, trees, edit), expected, **CLOSE)


def test_a_residual_patch_equals_one_made_with_plain_hooks(pair):
    tree = pair.trees[1]
    ids, roles = tree.continuations[0], tree.step_roles[0]
    at = tree.root + np.flatnonzero(np.isin(roles, [ROLES.index(role) for role in ENTRANCE]))
    seen = []
    with blocks_of(pair.base.model)[0].register_forward_hook(lambda _, __, output: seen.append(output)):
        plain_logits(pair.base.model, tree.prompt, ids)

    def patch(_, __, output):
        output[0, at] = seen[0][0, at]

    with blocks_of(pair.rl.model)[0].register_forward_hook(patch):
        expected = plain_logprobs(pair.rl.model, Tree(tree.prompt, [ids]))
    ours = logprobs(pair.rl, [tree], ActivationPatch(pair.base, [Site("residual", 0)], ENTRANCE))
    assert_close(ours[:1], expected, **CLOSE)
    assert (ours - logprobs(pair.rl, [tree])).abs().max() > 1e-3


@pytest.mark.parametrize("part", ["attention", "mlp"])
def test_modules_that_return_a_tuple_or_a_tensor_are_patched_alike(llama, part):
    module = blocks_of(llama.rl.model)[1].get_submodule({"attention": "self_attn", "mlp": "mlp"}[part])
    vector = torch.linspace(-1, 1, 32)

    def patch(_, __, output):
        (output[0] if part == "attention" else output)[:] = vector

    with module.register_forward_hook(patch):
        expected = plain(llama.rl.model, llama.trees)
    assert_close(logprobs(llama.rl, llama.trees, ActivationPatch(vector, [Site(part, 1)])), expected, **CLOSE)


@pytest.mark.parametrize("head", range(4))
def test_a_head_patch_under_grouped_query_attention_moves_one_query_head(llama, head):
    tree, columns, seen = llama.trees[0], slice(8 * head, 8 * head + 8), []
    tree = Tree(tree.prompt, tree.continuations[:1])
    base, rl = (blocks_of(checkpoint.model)[1].self_attn.o_proj for checkpoint in (llama.base, llama.rl))
    with base.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        plain_logprobs(llama.base.model, tree)

    def patch(_, inputs):
        inputs[0][..., columns] = seen[0][..., columns]

    with rl.register_forward_pre_hook(patch):
        expected = plain_logprobs(llama.rl.model, tree)
    ours = logprobs(llama.rl, [tree], ActivationPatch(llama.base, [Site("head", 1, head)]))
    assert_close(ours, expected, atol=2e-5, rtol=0)
    assert (ours - logprobs(llama.rl, [tree])).abs() > 1e-4


def test_a_patch_never_changes_earlier_positions(pair):
    edit = ActivationPatch(pair.base, [Site("residual", 1)], [Role.SECOND_OPENING])
    (before,), (after,) = (score(pair.rl, pair.trees[:1], SAMPLING, edits=edits) for edits in ([], [edit]))
    early = np.cumsum(before.tree.step_roles == ROLES.index(Role.SECOND_OPENING), axis=1) == 0
    assert torch.equal(after.token_logprobs[early], before.token_logprobs[early])
    assert not torch.allclose(after.token_logprobs[~early], before.token_logprobs[~early])


def test_a_subspace_patch_moves_only_that_subspace(llama):
    site, directions = Site("residual", 0), torch.zeros(2, 32)
    directions[0, 3], directions[1, 3], directions[1, 7] = 2.0, 1.0, -5.0

    def recorded(checkpoint, *edits):
        return score(checkpoint, llama.trees[:1], SAMPLING, edits=edits, record=Record([site]))[0].recorded[site]

    expected = recorded(llama.rl).clone()
    expected[:, [3, 7]] = recorded(llama.base)[:, [3, 7]]
    assert_close(recorded(llama.rl, ActivationPatch(llama.base, [site], subspace=directions)), expected)


def test_patching_the_embedding_from_another_prompt_is_running_that_prompt(llama):
    tree, other = llama.trees[2], llama.prompts[3]
    patched = logprobs(llama.rl, [tree], ActivationPatch(OtherPrompt(llama.rl, other), [EMBEDDING]))
    assert_close(patched, plain_logprobs(llama.rl.model, Tree(other, tree.continuations)), **CLOSE)
    with pytest.raises(InputError, match="prompts of one length"):
        logprobs(llama.rl, llama.trees, ActivationPatch(OtherPrompt(llama.rl, other), [EMBEDDING]))


def test_the_last_residual_is_the_stream_before_the_final_norm(pair):
    last, prompt = Site("residual", BLOCKS - 1), pair.prompts[0]
    (scored,) = score(pair.rl, [Tree(prompt)], SAMPLING, record=Record([last, FINAL_NORM]))
    seen = []
    with blocks_of(pair.rl.model)[-1].register_forward_hook(lambda _, __, output: seen.append(output[0])):
        hidden = pair.rl.model(torch.tensor([prompt.ids]), output_hidden_states=True).hidden_states[-1][0]
    assert_close(scored.recorded[last], seen[0], **CLOSE)
    assert_close(scored.recorded[FINAL_NORM], hidden, **CLOSE)
    assert not torch.allclose(scored.recorded[last], hidden, atol=0.01)


@pytest.mark.unchecked
def test_variants_that_share_one_pass_equal_separate_runs(pair):
    base, trees = pair.base, pair.trees
    variants = [
        [],
        [WeightBlend(base, branches([2]), 0.5)],
        [WeightBlend(base, [UNEMBEDDING], 0.5)],
        [ActivationPatch(base, [Site("residual", 1)], ENTRANCE), ModuleSwap(base, [Site("mlp", 2)])],
        [ActivationPatch(pair.rl, [Site("mlp", 2)]), ModuleSwap(base, branches([1]), ENTRANCE)],
        [logit_mix(base, 0.5, ENTRANCE)],
        *(
            [ActivationPatch(base, [site], [role])]
            for site in PATCHED
            for role in (Role.FIRST_OPERATOR, Role.SECOND_OPENING)
        ),
        [ActivationPatch(base, [Site("residual", 0)], [Role.PROMPT], strength=0.5)],
        [Hook(lambda activation, _: 2 * activation, [Site("attention", 1)], [Role.LATER_CHOICE])],
        [ModuleSwap(base, branches([0, 2]), [Role.SECOND_OPENING])],
        [ModuleSwap(base, [EMBEDDING], ENTRANCE)],
        [Gates(base, branches([1]), (torch.rand(4, 2, len(ROLES), generator=torch.manual_seed(0)) - 0.7).relu())],
        [Temperature(2.0, ENTRANCE)],
    ]
    for edits, found in zip(variants, sweep(pair.rl, trees, SAMPLING, variants), strict=True):
        assert_close(
            torch.cat([scored.logprobs for scored in found]), logprobs(pair.rl, trees, *edits), atol=1e-4, rtol=0
        )


def test_an_edit_that_never_fires_is_an_error_and_unreached_rows_are_counted(llama):
    edit = ModuleSwap(llama.base, branches([0]), [Role.BOUNDARY])
    with pytest.raises(InputError, match="never fired"):
        score(llama.rl, llama.trees[:1], SAMPLING, edits=[edit])
    prompt = llama.prompts[1]
    tree = Tree(prompt, prompt.encode_whole([" 4 + 45 + 2", " 2 + 4 + 45", " 45 + 4 + 2"]))
    assert score(llama.rl, [tree], SAMPLING, edits=[edit])[0].unreached.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda donor: ModuleSwap(donor, [Site("mlp", 3)]), "blocks are 0 to 2"),
        (lambda donor: ModuleSwap(donor, [Site("residual", 0)]), "no module of its own"),
        (lambda donor: WeightBlend(donor, []), "names no site"),
        (lambda donor: ActivationPatch(torch.zeros(5), [Site("mlp", 0)]), "vector of 32"),
        (lambda donor: ActivationPatch(donor, [Site("mlp")]), "takes a block"),
    ],
)
def test_a_bad_edit_names_its_fault(llama, edit, message):
    with pytest.raises(InputError, match=message):
        logprobs(llama.rl, llama.trees, edit(llama.base))


def test_the_attention_that_a_gpu_takes_gives_grouped_heads_their_own_keys():
    torch.manual_seed(0)
    query, (key, value) = torch.randn(2, 6, 5, 8), torch.randn(2, 2, 2, 7, 8)
    mask = torch.where(torch.rand(2, 1, 5, 7) < 0.7, 0, torch.finfo().min)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(without_a_table_of_scores(query, key, value, mask, 0.3), expected)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2"])
def test_a_deep_forest_goes_by_strands_and_gives_the_same_scores_and_slopes(pair_of, monkeypatch, family):
    pair = pair_of(family)
    point = PointOnPath(pair.rl, pair.base, 0.5)
    written = [Written(prompt, tuple(range(5, 45))) for prompt in pair.prompts[:2]]

    def results():
        scores = torch.cat([scored.logprobs for scored in score(pair.rl, pair.trees, SAMPLING)])
        return scores, torch.tensor(np.stack([one.by_role for one in point.slopes_of_samples(written, SAMPLING)]))

    by_tiles = results()
    monkeypatch.setattr(forest, "DEEP", 8)
    monkeypatch.setattr(forest, "VERY_DEEP", 8)
    monkeypatch.setattr(forest, "Tiles", None)
    torch.testing.assert_close(results(), by_tiles, atol=2e-4, rtol=1e-4)


def test_an_mlp_that_takes_a_few_tokens_at_a_time_gives_the_same_scores(llama, monkeypatch):
    trees = [case.solution_tree for case in llama.cases]
    edits = tiny.EDITS["composed"](llama.base)[:-1]
    whole = score(llama.rl, trees, tiny.SAMPLING, edits=edits)
    monkeypatch.setattr(forward, "MLP_TOKENS", 7)
    in_parts = score(llama.rl, trees, tiny.SAMPLING, edits=edits)
    torch.testing.assert_close([one.logprobs for one in in_parts], [one.logprobs for one in whole], atol=1e-4, rtol=0)
