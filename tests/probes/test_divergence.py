"""`divergence`, against plain transformers."""

import math

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy.spatial.distance import jensenshannon
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TopPLogitsWarper

import entrance_lens as el
from entrance_lens import hooks

ORGANISMS = ("organism:base", "organism:rl")
PROMPT = "use 2 3 5 7 make 17 :"
TEXT = "With 1, 2 make 3: 1 + 2\nWith 4, 5 make 20: 4 * 5"
NUMBERS = ["divergence", "kl_rl_base", "kl_base_rl", "base_entropy", "rl_entropy", "base_logprob", "rl_logprob"]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.byte_tokenizer()


@pytest.fixture(scope="module")
def organisms():
    return [el.load_checkpoint(name) for name in ORGANISMS]


def random_pair(family, **changes):
    return [tiny.random_model(family, seed, initializer_range=0.2, **changes) for seed in (0, 1)]


@torch.no_grad()
def by_transformers(models, ids, given=1, warp=lambda logits: logits):
    """The columns `NUMBERS`, for all but the first `given` tokens."""
    logits = [model(torch.tensor([ids])).logits[0, given - 1 : -1].double() for model in models]
    base, rl = (torch.distributions.Categorical(logits=warp(of_one)) for of_one in logits)
    steps = torch.arange(len(ids) - given)
    columns = [
        jensenshannon(base.probs, rl.probs, axis=1) ** 2,
        torch.distributions.kl_divergence(rl, base),
        torch.distributions.kl_divergence(base, rl),
        base.entropy(),
        rl.entropy(),
        base.logits[steps, ids[given:]],
        rl.logits[steps, ids[given:]],
    ]
    return np.stack(columns, axis=1)


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_texts_of_all_lengths_in_one_call_agree_with_transformers(family, tokenizer):
    models = random_pair(family, max_position_embeddings=2048, **({"n_positions": 2048} if family == "gpt2" else {}))
    texts = [TEXT, "1 + 2", (TEXT + "\n") * 35, TEXT[::-1]]
    found = el.divergence(*models, texts, tokenizer=tokenizer)
    assert found.groupby("text").size().max() > 1100
    for number, text in enumerate(texts):
        ids = tokenizer(text)["input_ids"]
        rows = found[found["text"] == number]
        assert rows["id"].tolist() == ids[1:] and rows["step"].tolist() == list(range(len(ids) - 1))
        np.testing.assert_allclose(rows[NUMBERS], by_transformers(models, ids), atol=2e-4)


def test_a_completion_is_read_after_its_prompt_under_a_temperature_and_top_p(organisms):
    completion = " 2 + 3 = 5 ; 5 + 5 = 10"
    found = el.divergence(*ORGANISMS, [(PROMPT, completion)], sampling=hooks.Sampling(temperature=1.5, top_p=0.9))
    given = hooks.as_prompt(PROMPT, organisms[1]).ids
    models = [checkpoint.model for checkpoint in organisms]
    ids = [*given, *found["id"]]
    expected = by_transformers(models, ids, len(given), lambda logits: TopPLogitsWarper(0.9)(None, logits / 1.5))
    np.testing.assert_allclose(found[NUMBERS], expected, atol=1e-4)
    assert np.isinf(expected).any() and found["divergence"].between(0, math.log(2) + 1e-6).all()
    assert "".join(found["token"]) == completion
    for column, model in zip(("base_choice", "rl_choice"), models, strict=True):
        likeliest = model(torch.tensor([ids])).logits[0, len(given) - 1 : -1].argmax(-1)
        assert found[column].str.strip().tolist() == organisms[1].codec.tokenizer.convert_ids_to_tokens(likeliest)


def test_samples_keep_their_roles_and_their_log_probabilities(organisms):
    base, rl = organisms
    task = el.load_task("countdown", "steps")
    prompt = hooks.make_prompt(task, el.Puzzle((2, 3, 5, 7), 17), rl)
    (samples,) = hooks.sample(rl, [prompt], 4, task.format.sampling)
    found = el.divergence(base, rl, [(prompt, sample) for sample in samples])
    np.testing.assert_allclose(found["rl_logprob"], np.concatenate([one.logprobs for one in samples]), atol=1e-4)
    assert found["role"].tolist() == [hooks.ROLES[role].value for one in samples for role in one.roles]
    by_ids = el.divergence(base, rl, ((prompt, np.array(sample.ids)) for sample in samples))
    pd.testing.assert_frame_equal(by_ids, found)


def test_a_checkpoint_does_not_diverge_from_itself(organisms):
    found = el.divergence(organisms[1], organisms[1], PROMPT + " 2 + 3 = 5")
    assert len(found) > 5 and not found[["divergence", "kl_rl_base", "kl_base_rl"]].to_numpy().any()


def test_tokens_join_to_the_text_and_an_empty_text_keeps_its_number(tokenizer):
    text = "é → 数 <|endoftext|> and on"
    found = el.divergence(*random_pair("llama"), ["", ("1", text), ("1", ""), "1", "1 + 2"], tokenizer=tokenizer)
    assert found.groupby("text")["token"].sum().to_dict() == {1: text, 4: " + 2"}


def test_chat_messages_go_through_the_template():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}[{{ turn.content }}]{% endfor %}:"
    texts = [([{"role": "user", "content": "1 + 2"}], " 3"), ("[1 + 2]:", " 3"), ("1 + 2", " 3")]
    found = el.divergence(*random_pair("llama"), texts, tokenizer=tokenizer)
    chat, spelled, bare = found.groupby("text")["rl_logprob"].sum()
    assert chat == pytest.approx(spelled, abs=1e-5) and abs(chat - bare) > 0.01


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.values = max(self.values, result.numel())
        return result


@pytest.mark.unchecked
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_no_tensor_grows_with_the_square_of_the_length_or_with_length_times_vocabulary(family, tokenizer):
    length = 3000
    models = random_pair(family, vocab_size=length, max_position_embeddings=length)
    pair = [el.load_checkpoint(model, tokenizer=tokenizer) for model in models]
    texts = [("1", np.random.default_rng(0).integers(1, 290, length))]
    with hooks.memory_budget(0.02), LargestTensor() as largest:
        in_little_memory = el.divergence(*pair, texts)
    assert length < largest.values < length**2 / 10
    np.testing.assert_allclose(in_little_memory[NUMBERS], el.divergence(*pair, texts)[NUMBERS], atol=1e-4)


@pytest.mark.parametrize(
    ("texts", "remedy"),
    [
        ([], "Give a text of two or more tokens"),
        (None, "Give the texts as a list"),
        (pd.DataFrame({"text": [PROMPT]}), "Give the texts as a list"),
        ((PROMPT, " 2"), r"Give a list: \[\(prompt, completion\)\]"),
        ([PROMPT, math.nan], "Text 1: It is a float"),
        ([[{"role": "user", "content": "2"}, {"role": "assistant", "content": "3"}]], r"give \(messages, reply\)"),
        ([(PROMPT, [" 2", " 3"])], "Give a pair for each"),
        ([(PROMPT, [3, 10**6])], "Use this model's tokenizer"),
        ([PROMPT, " 2 +" * 3000], "Text 1: It has 6,00. tokens.*Shorten it"),
        (["use zebra"], "no token for 'zebra'"),
    ],
)
def test_bad_texts_are_refused_with_a_remedy(organisms, texts, remedy):
    with pytest.raises(el.InputError, match=remedy):
        el.divergence(*organisms, texts)


def test_two_models_and_loose_settings_are_refused(organisms):
    with pytest.raises(el.InputError, match="Use two checkpoints of one model"):
        el.divergence(organisms[0], "organism:think-rl", PROMPT)
    with pytest.raises(el.InputError, match=r"as hooks\.Sampling"):
        el.divergence(*organisms, PROMPT, sampling={"temperature": 0.7})
