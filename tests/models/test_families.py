"""Hybrid, routed and scaled families, by a table's entry or by their own forward pass, against transformers' own."""

import copy
import functools
import itertools
import json

import numpy as np
import pytest
import tiny
import torch

import entrance_lens as el
from entrance_lens import InputError
from entrance_lens.engine.edits import NeuronSwap
from entrance_lens.engine.slopes import PointOnPath, Written, parts_without_slopes
from entrance_lens.hooks import (
    ROLES,
    ActivationPatch,
    Gates,
    Hook,
    ModuleSwap,
    Record,
    Sampling,
    Site,
    Tree,
    WeightBlend,
    as_prompt,
    branches,
    logit_mix,
    memory_budget,
    sample,
    score,
)
from entrance_lens.models.own_forward import OwnNetwork
from entrance_lens.probes.layer_map import integration

FAMILIES = [*tiny.NEWER_IN_THE_TABLE, *tiny.WITH_THEIR_OWN_FORWARD]
SAMPLING = Sampling(max_new_tokens=7)
TEXTS = ("1 + 2", "With 30, 20 and 7 make 43:")


@functools.cache
def pair_of(family, dtype="float32", **changes):
    base = tiny.random_model(family, initializer_range=0.1, **changes)
    rl = copy.deepcopy(base)
    with torch.no_grad():
        for weight in rl.parameters():
            weight.add_(0.01 * torch.randn_like(weight))
    return tiny.Pair(*(el.load_checkpoint(model, tokenizer=tiny.byte_tokenizer(), dtype=dtype) for model in (base, rl)))


def prompts_of(pair):
    return [as_prompt(text, pair.rl) for text in TEXTS]


def plain(model, prompt, ids):
    return tiny.plain_logits(model, prompt, ids).log_softmax(-1)[range(len(ids)), ids]


def assert_agrees(pair, edits, referee=None, atol=2e-4):
    """Sampling and scoring agree with each other, and with the referee's plain forward pass."""
    prompts = prompts_of(pair)
    drawn = sample(pair.rl, prompts, 3, SAMPLING, edits=edits)
    trees = [Tree(prompt, [one.ids for one in group]) for prompt, group in zip(prompts, drawn, strict=True)]
    for prompt, group, scored in zip(prompts, drawn, score(pair.rl, trees, SAMPLING, edits=edits), strict=True):
        for one, row in zip(group, scored.token_logprobs, strict=True):
            np.testing.assert_allclose(one.logprobs, row[: len(one.ids)], atol=atol)
            if referee:
                np.testing.assert_allclose(one.logprobs, plain(referee, prompt, one.ids), atol=atol)
    return drawn


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probabilities_are_transformers_own_under_edits_that_turn_one_checkpoint_into_the_other(family):
    pair = pair_of(family)
    assert isinstance(pair.rl.network, OwnNetwork) == (family in tiny.WITH_THEIR_OWN_FORWARD)
    sites = list(pair.rl.network.units)
    assert_agrees(pair, [], pair.rl.model)
    for edit in (WeightBlend(pair.base, sites), Gates(pair.base, sites, torch.ones(2, len(sites), len(ROLES)))):
        assert_agrees(pair, [edit], pair.base.model)
    assert_agrees(pair, [logit_mix(pair.base)], pair.base.model)


@pytest.mark.parametrize("family", FAMILIES)
def test_in_bfloat16_they_agree_to_its_rounding(family):
    pair = pair_of(family, "bfloat16")
    prompt = prompts_of(pair)[1]
    (drawn,) = sample(pair.rl, [prompt], 4, SAMPLING)
    errors = np.concatenate([one.logprobs - plain(pair.rl.model, prompt, one.ids).numpy() for one in drawn])
    assert np.median(np.abs(errors)) < 0.03


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "nemotron_h"])
def test_edits_at_single_tokens_act_alike_in_sampling_and_scoring(family):
    pair = pair_of(family)
    (unedited, _) = assert_agrees(pair, [])
    for edit in (
        ModuleSwap(pair.base, branches([0, 1]), positions=[-1, 6]),
        ActivationPatch(pair.base, [Site("attention", 0), Site("mlp", 1)], positions=[-2, -1]),
        Hook(lambda values, site: values / 2, [Site("middle", 1), Site("neurons", 1)]),
    ):
        (edited, _) = assert_agrees(pair, [edit])
        assert abs(edited[0].logprobs[0] - unedited[0].logprobs[0]) > 1e-4


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "granite"])
def test_the_branches_sum_to_the_models_own_stream(family):
    pair = pair_of(family)
    prompt = prompts_of(pair)[0]
    sites = [Site("embedding"), *branches([0, 1])]
    (scored,) = score(pair.rl, [Tree(prompt)], SAMPLING, record=Record(sites))
    streams = pair.rl.model(torch.tensor([prompt.ids]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(sum(scored.recorded.values()), streams[2][0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "granite", "ministral3", "glm4", "qwen3_moe"])
def test_slopes_are_those_of_the_model_that_samples_on_the_path(family):
    pair = pair_of(family)
    prompt = prompts_of(pair)[1]
    ids = (5, 80, 17)

    def logprob(t):
        edits = PointOnPath(pair.rl, pair.base, t).edits(1)
        return float(score(pair.rl, [Tree(prompt, [ids])], SAMPLING, edits=edits)[0].logprobs)

    point = PointOnPath(pair.rl, pair.base, 0.4)
    (slopes,) = point.slopes_of_samples([Written(prompt, ids)], SAMPLING)
    assert slopes.by_role.sum() == pytest.approx((logprob(0.402) - logprob(0.398)) / 0.004, abs=3e-3, rel=0.01)
    with memory_budget(1e-4):
        (recomputed,) = point.slopes_of_samples([Written(prompt, ids)], SAMPLING)
    np.testing.assert_allclose(recomputed.by_role, slopes.by_role, atol=1e-5)


def test_rows_that_wait_for_memory_draw_the_same_from_the_models_own_cache():
    pair = pair_of("qwen3_5_text")
    sampling = Sampling(max_new_tokens=40)
    together = sample(pair.rl, prompts_of(pair), 3, sampling)
    with memory_budget(7e-5):
        in_turns = sample(pair.rl, prompts_of(pair), 3, sampling)
    assert [[one.ids for one in group] for group in in_turns] == [[one.ids for one in group] for group in together]


def test_only_sites_inside_attention_are_refused():
    pair = pair_of("gpt_oss")
    with pytest.raises(InputError, match="runs its own forward pass"):
        score(pair.rl, [Tree(prompts_of(pair)[0])], SAMPLING, record=Record("blocks.1.attn.hook_pattern"))


def test_under_longrope_a_row_gets_what_it_would_alone():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [6.0] * 4}
    model = tiny.random_model(
        "llama",
        initializer_range=0.2,
        max_position_embeddings=64,
        rope_parameters=rope | {"original_max_position_embeddings": 12, "factor": 4.0},
    )
    checkpoint = el.load_checkpoint(model, tokenizer=tiny.byte_tokenizer())
    prompt = as_prompt("1 + 2", checkpoint)
    rows = [(7, 8, 9), tuple(range(7, 27))]
    (scored,) = score(checkpoint, [Tree(prompt, rows)], Sampling(max_new_tokens=20))
    for ids, found in zip(rows, scored.token_logprobs, strict=True):
        torch.testing.assert_close(found[: len(ids)], plain(model, prompt, ids), atol=1e-4, rtol=0)

    prompts = [prompt, as_prompt(TEXTS[1], checkpoint)]
    for prompt, (drawn,) in zip(prompts, sample(checkpoint, prompts, 1, Sampling(max_new_tokens=14)), strict=True):
        stepwise = [plain(model, prompt, drawn.ids[: step + 1])[-1] for step in range(len(drawn.ids))]
        np.testing.assert_allclose(drawn.logprobs, stepwise, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "dtype"), list(zip(FAMILIES, itertools.cycle(["float32", "bfloat16"]), strict=False))
)
def test_a_comparison_gives_a_map_by_block(family, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(integration, "MAX_STEPS", 4)  # Random routers jump at every turn.
    pair = pair_of(family, dtype)
    problems = [{"numbers": list(problem.numbers), "target": problem.target} for problem in tiny.PROBLEMS[:2]]
    (tmp_path / "problems.json").write_text(json.dumps(problems))
    settings = {"problems": str(tmp_path / "problems.json"), "format": "direct", "samples": 2, "max_new_tokens": 4}
    run = el.compare(
        pair.base,
        pair.rl,
        out=tmp_path / "run",
        probes="attribution",
        attribute="entropy",
        dtype=dtype,
        figures=False,
        **settings,
    )
    by_block = run.table("attribution").groupby("block")["value"].sum()
    assert list(by_block.index) == list(range(-1, pair.rl.network.blocks)) and by_block.abs().min() > 0


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_on_its_own_forward_pass_a_neurons_slope_is_that_of_moving_its_weights(family):
    pair = pair_of(family, enable_moe_block=False)
    prompt = prompts_of(pair)[1]
    ids = (5, 80, 17)
    assert parts_without_slopes(pair.rl.network) == ["heads"]
    (slopes,) = PointOnPath(pair.rl, pair.base, 0.0, [1]).slopes_of_samples([Written(prompt, ids)], SAMPLING)
    neuron = int(np.abs(slopes.by_neuron[0]).argmax())
    moved = (NeuronSwap(pair.base, Site("mlp", 1), alpha, (neuron,)) for alpha in (0.05, -0.05))
    ahead, back = (score(pair.rl, [Tree(prompt, [ids])], SAMPLING, edits=[edit])[0].logprobs for edit in moved)
    assert slopes.by_neuron[0, neuron] == pytest.approx(float(ahead - back) / 0.1, rel=0.02)
