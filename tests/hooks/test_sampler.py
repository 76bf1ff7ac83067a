"""Cached sampling: it draws from what scoring reports, whatever the edits and the batching."""

import dataclasses
import itertools
import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from tiny import CONFIGS, EDITS, PROBLEMS, SAMPLING, TASK, plain_logits
from torch.testing import assert_close

from entrance_lens import hooks
from entrance_lens.engine import budget, cache, decoding, sampler
from entrance_lens.engine.distribution import Distribution, entropy, next_token
from entrance_lens.errors import InputError
from entrance_lens.hooks import (
    ENTRANCE,
    ActivationPatch,
    ForcedPrefix,
    Record,
    Role,
    Sampling,
    Site,
    Temperature,
    Tree,
    make_prompt,
    sample,
    score,
)
from entrance_lens.models.checkpoint import load_checkpoint
from entrance_lens.models.sites import UNEMBEDDING

HOT = Sampling(temperature=1.6, top_p=0.93, max_new_tokens=12)


def ids_of(groups):
    return [[one.ids for one in group] for group in groups]


@pytest.mark.parametrize("name", EDITS)
def test_scoring_gives_the_probabilities_that_sampling_drew_from(pair, name):
    edits, prompts = EDITS[name](pair.base), pair.prompts
    groups = sample(pair.rl, prompts, 12, HOT, edits=edits)
    trees = [Tree(prompt, ids) for prompt, ids in zip(prompts, ids_of(groups), strict=True)]
    errors = {}
    for group, scored in zip(groups, score(pair.rl, trees, HOT, edits=edits), strict=True):
        for row, one in enumerate(group):
            steps = len(one.ids)
            theirs = torch.stack([scored.token_logprobs[row, :steps], scored.entropies[row, :steps]]).numpy()
            for step, error in enumerate(np.abs([one.logprobs, one.entropies] - theirs).max(axis=0)):
                prefix = scored.tree.prompt.ids + one.ids[:step]
                errors[prefix] = max(error, errors.get(prefix, 0))
            assert one.roles.tolist() == scored.tree.step_roles[row, :steps].tolist()
            assert one.unreached == scored.unreached[row]
    # Once in a while, rounding moves a token across the edge of top-p, for all samples that share that prefix.
    *others, worst = np.sort(list(errors.values()))
    assert others[-1] < 2e-4 and worst < 0.05


def test_frequencies_match_the_probabilities(llama):
    (group,) = sample(llama.base, llama.prompts[:1], 4000, SAMPLING)
    tree = llama.trees[0]
    expected = score(llama.base, [tree], SAMPLING)[0].logprobs.exp().numpy()
    observed = np.array([np.mean([one.ids == ids for one in group]) for ids in tree.continuations])
    assert expected.sum() > 0.3
    assert (np.abs(observed - expected) < 4 * np.sqrt(expected / 4000) + 1e-3).all()


def test_a_prompt_patch_is_not_applied_again_while_decoding(llama):
    prompt, vector = llama.prompts[0], torch.linspace(-0.3, 0.3, 32)
    edit = ActivationPatch(vector, [Site("residual", 0)], [Role.PROMPT])
    ((one,),) = sample(llama.rl, [prompt], 1, SAMPLING, edits=[edit])

    def patch(_, __, output):
        output[0, : len(prompt.ids) - 1] = vector

    with llama.rl.model.model.layers[0].register_forward_hook(patch):
        table = plain_logits(llama.rl.model, prompt, one.ids).log_softmax(-1)
    np.testing.assert_allclose(one.logprobs, table[range(len(one.ids)), one.ids], atol=1e-4)


def test_draws_do_not_depend_on_batch_size_order_or_count(llama, monkeypatch):
    prompts = llama.prompts
    whole = ids_of(sample(llama.base, prompts, 10, HOT, seed=3))
    assert all(len(set(group)) > 3 for group in whole)
    assert ids_of(sample(llama.base, prompts, 10, HOT, seed=4)) != whole
    assert ids_of(sample(llama.base, prompts[::-1], 10, HOT, seed=3))[::-1] == whole
    assert ids_of(sample(llama.base, prompts[2:3], 4, HOT, seed=3)) == [whole[2][:4]]
    monkeypatch.setattr(budget, "most_tokens", lambda *_: 3)
    assert ids_of(sample(llama.base, prompts, 10, HOT, seed=3)) == whole


def test_each_prompt_and_each_live_prefix_is_computed_once(llama):
    prompt, computed = llama.prompts[0], []
    with llama.rl.model.model.embed_tokens.register_forward_hook(lambda _, ids, __: computed.append(len(ids[0]))):
        groups = sample(llama.rl, [prompt, prompt], 40, HOT, edits=[ForcedPrefix([" 30 +", " 20"])])
    prefixes = {one.ids[:n] for group in groups for one in group for n in range(1, len(one.ids))}
    assert sum(computed) == len(prompt.ids) + len(prefixes)
    assert all(one.text.startswith(" 30 +") for one in groups[0])


def test_a_generation_config_does_not_change_sampling_but_adds_end_ids(llama, tmp_path):
    folder = shutil.copytree(llama.base.name, tmp_path / "copy")

    def drawn(**config):
        (folder / "generation_config.json").write_text(json.dumps(config))
        checkpoint = load_checkpoint(folder, device="cpu")
        return sample(checkpoint, [make_prompt(TASK, PROBLEMS[0], checkpoint.codec)], 20, HOT)[0]

    plain = [one.ids for one in drawn()]
    assert [one.ids for one in drawn(do_sample=True, top_k=1, repetition_penalty=5.0, temperature=0.1)] == plain
    ends = [llama.prompts[0].encode([text])[0][0] for text in (" +", " -")]
    stopped = drawn(eos_token_id=ends)
    assert {one.ids[-1] for one in stopped} >= set(ends)
    for one, ids in zip(stopped, plain, strict=True):
        assert one.ids == ids[: next((n + 1 for n, token in enumerate(ids) if token in ends), len(ids))]


def test_rows_cut_off_by_the_limit_are_marked_and_score_zero_beyond_it(llama):
    short = Sampling(max_new_tokens=3)
    assert all(one.truncated and len(one.ids) == 3 for one in sample(llama.rl, llama.prompts[:1], 5, short)[0])
    finished = [one for one in sample(llama.rl, llama.prompts[:1], 20, SAMPLING)[0] if not one.truncated]
    assert finished and all(one.text.endswith("\n") for one in finished)
    assert score(llama.rl, llama.trees[:1], short)[0].logprobs.exp().sum() == 0


def test_a_completion_that_disobeys_the_forced_prefix_has_probability_zero(llama):
    prompt = llama.prompts[0]
    tree = Tree(prompt, prompt.encode([" 30 +", " 20 +"]))
    assert score(llama.rl, [tree], SAMPLING, edits=[ForcedPrefix(" 30 +")])[0].logprobs.tolist() == [0, -math.inf]


def test_sampling_records_what_scoring_records(llama):
    record, prompt = Record([Site("residual", 1), UNEMBEDDING], ENTRANCE), llama.prompts[1]
    for one in sample(llama.rl, [prompt], 6, HOT, record=record)[0]:
        (scored,) = score(llama.rl, [Tree(prompt, [one.ids])], HOT, record=record)
        assert_close(one.recorded, scored.recorded, atol=1e-4, rtol=1e-4)


def test_an_edit_that_no_sample_reaches_is_an_error(llama):
    with pytest.raises(InputError, match="never fired"):
        sample(llama.rl, llama.prompts, 4, SAMPLING, edits=[Temperature(2.0, [Role.COMPUTED])])


def test_learned_positions_cannot_be_exceeded(pair_of):
    gpt2 = pair_of("gpt2")
    with pytest.raises(InputError, match="Lower --max-new-tokens"):
        sample(gpt2.rl, gpt2.prompts, 1, Sampling(max_new_tokens=600))


@pytest.mark.parametrize("stop", ["0 +", ("20", "0 +")])
def test_a_stop_text_may_span_tokens(llama, stop):
    prompt = dataclasses.replace(llama.prompts[0], stop=stop)
    ((one,),) = sample(llama.rl, [prompt], 1, SAMPLING, edits=[ForcedPrefix(" 30 + 20")])
    assert (one.text, one.truncated) == (" 30 +", False)


FLAT_TO_SHARP = torch.linspace(0.5, 3, 20)[:, None]
"""Rows that keep thousands of tokens, beside rows that keep a few."""


@pytest.mark.parametrize(("size", "spread"), [(40, 3), (3000, 3), (3000, 0.5), (9000, FLAT_TO_SHARP)])
def test_top_p_agrees_with_transformers(size, spread):
    logits = (spread * torch.randn(20, size, generator=torch.Generator().manual_seed(0))).requires_grad_()
    expected = transformers.TopPLogitsWarper(0.9)(None, logits / 0.7).log_softmax(-1)
    ours = next_token(logits, Sampling(temperature=0.7, top_p=0.9))
    rows, tokens = torch.cartesian_prod(torch.arange(20), torch.arange(size)).T
    assert_close(ours.of(rows, tokens).view(20, size), expected)
    assert_close(ours.probabilities(size), expected.exp())
    assert_close(*(torch.autograd.grad(entropy(own).sum(), logits)[0] for own in (ours.logprobs, expected)))
    uniforms = torch.linspace(0.01, 0.99, 20)
    assert torch.equal(ours.draw(rows[::size], uniforms), Distribution(expected).draw(rows[::size], uniforms))


def test_top_p_keeps_the_first_of_tied_tokens_however_many_there_are():
    table = next_token(torch.zeros(1, 1024), Sampling(top_p=0.125))
    assert table.ids[table.logprobs.isfinite()].tolist() == list(range(128))


def test_masked_logits_have_finite_entropy_and_are_never_drawn():
    logprobs = torch.tensor([-math.inf, 2.0, 2.0, 2.0, -math.inf]).log_softmax(-1)
    assert entropy(logprobs).item() == pytest.approx(math.log(3))
    drawn = Distribution(logprobs[None]).draw(torch.zeros(3, dtype=torch.long), torch.tensor([0.0, 0.5, 1.0]))
    assert drawn.tolist() == [1, 2, 3]


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_top_k_agrees_with_transformers_and_is_scored_as_it_is_drawn(llama, top_p):
    sampling = Sampling(temperature=1.6, top_k=5, top_p=top_p, max_new_tokens=6)
    logits = torch.randn(20, 3000, generator=torch.Generator().manual_seed(0))
    expected = transformers.TopPLogitsWarper(top_p)(None, transformers.TopKLogitsWarper(5)(None, logits / 1.6))
    rows, tokens = torch.cartesian_prod(torch.arange(20), torch.arange(3000)).T
    ours = next_token(logits, sampling).of(rows, tokens)
    torch.testing.assert_close(ours.view(20, -1), expected.log_softmax(-1))
    (group,) = sample(llama.rl, llama.prompts[:1], 8, sampling)
    (scored,) = score(llama.rl, [Tree(llama.prompts[0], [one.ids for one in group])], sampling)
    assert scored.logprobs.tolist() == pytest.approx([one.logprobs.sum() for one in group], abs=1e-3)


def test_the_lowest_temperature_is_greedy():
    logits = torch.tensor([[60.0, -60.0, 59.0]])
    assert next_token(logits, Sampling(temperature=1e-30)).logprobs.exp().tolist() == [[1, 0, 0]]
    with pytest.raises(ValueError, match="temperature"):
        Sampling(temperature=1e-45)


@pytest.mark.unchecked
@pytest.mark.parametrize(
    ("family", "name"), sorted({("llama", name) for name in EDITS} | {(family, "composed") for family in CONFIGS})
)
def test_rows_that_lose_their_pages_are_computed_again_and_draw_the_same(pair_of, monkeypatch, family, name):
    """Pages are made small, so that short samples fill several, and rows are first taken to need one."""
    pair = pair_of(family)
    edits, record = EDITS[name](pair.base), Record([Site("residual", 1)])
    sampling = HOT.model_copy(update={"top_p": 1})  # Rounding can move a token across the edge of top-p.
    whole = sample(pair.rl, pair.prompts, 6, sampling, edits=edits, record=record)
    for module in (cache, sampler):
        monkeypatch.setattr(module, "PAGE", 2)
    monkeypatch.setattr(cache, "FIRST_GUESS", 2)
    sent_back, staying = [], cache.Room.staying
    monkeypatch.setattr(
        cache.Room, "staying", lambda *given: sent_back.append(len(given[1]) - staying(*given)) or staying(*given)
    )
    monkeypatch.setattr(cache.PromptCache, "bytes", 0)
    monkeypatch.setattr(sampler, "Room", lambda *_: cache.Room(80, 1, 0, 100, HOT.max_new_tokens))
    cramped = sample(pair.rl, pair.prompts, 6, sampling, edits=edits, record=record)
    assert any(sent_back) and ids_of(cramped) == ids_of(whole)
    for ours, theirs in zip(itertools.chain(*cramped), itertools.chain(*whole), strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
        assert_close(ours.recorded, theirs.recorded, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("memory", [None, 2e-4])
def test_reading_the_text_behind_the_device_changes_no_sample(llama, monkeypatch, memory):
    def drawn():
        with hooks.memory_budget(memory):
            groups = sample(llama.base, llama.prompts, 8, SAMPLING.model_copy(update={"max_new_tokens": 11}))
        return [(one.ids, one.roles.tolist(), one.truncated) for group in groups for one in group]

    at_once = drawn()
    assert len({truncated for *_, truncated in at_once}) == 2
    monkeypatch.setattr(decoding, "_can_read_behind", lambda prefill: True)
    assert drawn() == at_once
