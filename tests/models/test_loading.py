import dataclasses
import errno
import json
import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import tiny
import tokenizers
import torch
import transformers

from entrance_lens import Countdown, InputError, load_checkpoint, load_format
from entrance_lens.models import architectures, layouts
from entrance_lens.models.assembly import build_network
from entrance_lens.models.codec import Codec
from entrance_lens.models.layouts import ORGANISM
from entrance_lens.models.pair import check_pair
from entrance_lens.models.source import Saved


def test_every_family_in_the_table_has_a_tiny_model():
    assert set(architectures.ARCHITECTURES) <= {*tiny.CONFIGS, *tiny.NEWER_IN_THE_TABLE}


def test_sequential_gpt_neox_is_not_run_in_parallel():
    model, ids = tiny.random_model("gpt_neox", use_parallel_residual=False), torch.arange(9)
    torch.testing.assert_close(build_network(model).logits(ids), model(ids[None]).logits[0])


@pytest.mark.parametrize(
    ("mlp", "message"),
    [
        (architectures.BranchPaths("mlp"), "no site holds model.layers.0.post_attention_layernorm.weight"),
        (architectures.BranchPaths("mlp", after="post_attention_layernorm"), "off its own"),
        (architectures.BranchPaths("feed_forward"), "feed_forward"),
    ],
)
def test_a_wrong_table_entry_is_caught_at_load(monkeypatch, mlp, message):
    table = architectures.ARCHITECTURES
    monkeypatch.setitem(table, "llama", dataclasses.replace(table["llama"], mlp=mlp))
    with pytest.raises(InputError, match=message):
        build_network(tiny.random_model("llama"))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("olmo2", {}, "model_type is llama in the first and olmo2"),
        ("llama", {"num_hidden_layers": 2}, "num_hidden_layers is 3 in the first and 2"),
        ("llama", {"vocab_size": 310}, "vocab_size is 300 in the first and 310"),
        ("llama", {"intermediate_size": 40}, r"shape of model.layers.0.mlp.gate_proj.weight is \(48, 32\)"),
    ],
)
def test_a_mismatched_pair_names_the_difference(llama, tmp_path, family, changes, message):
    other = tiny.save(tiny.random_model(family, **changes), tmp_path)
    with pytest.raises(InputError, match=message):
        check_pair(Saved(llama.base.name), Saved(str(other)))


def test_vocabularies_of_one_size_must_still_agree(llama, tmp_path):
    other = tiny.save(tiny.random_model("llama"), tmp_path, tiny.byte_tokenizer(["quite another corpus"]))
    with pytest.raises(InputError, match="the vocabulary's id of"):
        check_pair(Saved(llama.base.name), Saved(str(other)))


def test_differences_that_allow_a_comparison_are_noted(llama, tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = "{{ messages[0].content }}", "<s>"
    model = tiny.random_model("llama", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    notes = check_pair(Saved(llama.base.name), Saved(str(tiny.save(model, tmp_path, tokenizer))))
    assert [note.split(" differ")[0] for note in notes] == [
        "rope_parameters",
        "The special tokens",
        "The chat templates",
    ]
    assert check_pair(Saved(llama.base.name), Saved(llama.rl.name)) == []


def _drop_a_tensor(folder):
    _change_weights(folder, lambda weights: weights.pop("model.norm.weight"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot load the config"),
        (
            lambda folder: (folder / "config.json").write_text(json.dumps({"model_type": "t5"})),
            "Cannot load the config",
        ),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Cannot load the weights"),
        (_drop_a_tensor, "lacks 1 of its weights, such as model.norm.weight"),
    ],
)
def test_a_damaged_checkpoint_names_what_is_wrong(llama, tmp_path, damage, message):
    damage(folder := shutil.copytree(llama.base.name, tmp_path / "copy"))
    with pytest.raises(InputError, match=message):
        load_checkpoint(folder)


def test_a_hub_name_may_carry_a_revision_and_a_subfolder(llama, tmp_path, monkeypatch):
    shutil.copytree(llama.base.name, tmp_path / "checkpoint-25")
    calls = []

    def download(repository, revision, allow_patterns):
        calls.append((repository, revision, {pattern.partition("/")[0] for pattern in allow_patterns}))
        return str(tmp_path)

    monkeypatch.setattr(layouts.huggingface_hub, "snapshot_download", download)
    assert load_checkpoint("team/model@step_2:checkpoint-25").network.blocks == tiny.BLOCKS
    assert calls == [("team/model", "step_2", {"checkpoint-25"})] * 2


def test_the_organism_is_an_ordinary_checkpoint_within_its_size():
    text = "use 1 2 3 9 make 30 : 1 + 9 = 10"
    for name in ("base", "rl-50", "rl-150", "rl"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(ORGANISM / name)
        assert tokenizer.decode(ids := tokenizer(text)["input_ids"]) == text
        assert len(ids) == len(text.split())
        config = transformers.AutoModelForCausalLM.from_pretrained(ORGANISM / name).config
        assert (config.num_hidden_layers, config.tie_word_embeddings) == (6, False)
    assert (
        sum(
            path.stat().st_size
            for path in ORGANISM.rglob("*")
            if path.is_file() and {"think", "sums", "paths"}.isdisjoint(path.parts)
        )
        < 12_000_000
    )


def test_the_think_organism_is_an_ordinary_checkpoint_with_one_token_a_digit():
    tokenizer = transformers.AutoTokenizer.from_pretrained(ORGANISM / "think" / "rl")
    text = "Make 24 from 4, 8, 14. <think> Try 14 - 8 = 6. </think> <answer> 4 * (14 - 8) </answer>"
    assert tokenizer.decode(tokenizer(text)["input_ids"]) == text
    assert tokenizer.tokenize(" 14 - 8") == [" 1", "4", " -", " 8"]
    assert sum(path.stat().st_size for path in (ORGANISM / "think").rglob("*") if path.is_file()) < 6_000_000


def _change_weights(folder, change):
    weights = {key: value.clone() for key, value in safetensors.torch.load_file(folder / "model.safetensors").items()}
    change(weights)
    safetensors.torch.save_file(weights, folder / "w")
    (folder / "w").replace(folder / "model.safetensors")


def test_faults_in_the_headers_are_found_before_any_weights_are_read(llama, tmp_path):
    folder = shutil.copytree(llama.base.name, tmp_path / "copy")
    whole = (path := folder / "model.safetensors").read_bytes()
    path.write_bytes(whole[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors is cut off"):
        Saved(str(folder))
    path.write_bytes(whole)
    _change_weights(folder, lambda weights: weights.update({"model.norm.weight": torch.zeros(0)}))
    with pytest.raises(InputError, match=r"empty tensors, such as model\.norm\.weight, as DeepSpeed's ZeRO-3"):
        Saved(str(folder))
    llama.base.model.save_pretrained(sharded := tmp_path / "sharded", max_shard_size=50_000)
    (first := min(sharded.glob("*.safetensors"))).unlink()
    with pytest.raises(InputError, match=f"lacks its file {first.name}"):
        Saved(str(sharded), Saved(llama.base.name))


def test_one_nan_names_its_checkpoint_and_tensor(llama, tmp_path):
    folder = shutil.copytree(llama.base.name, tmp_path / "diverged")
    _change_weights(folder, lambda weights: weights["model.embed_tokens.weight"][299, :1].fill_(torch.nan))
    with pytest.raises(InputError, match=r"diverged' has weights that are NaN .* in model\.embed_tokens"):
        load_checkpoint(folder)


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (OSError(errno.ENOSPC, "full"), "the disk is full"),
        (type("Refused", (Exception,), {"response": SimpleNamespace(status_code=429)})(), "rate limit"),
        (ConnectionError(), "was not found"),
    ],
)
def test_a_failed_download_names_its_cause(monkeypatch, cause, message):
    def download(*_, **__):
        raise FileNotFoundError("not in the cache") from cause

    monkeypatch.setattr(layouts.huggingface_hub, "snapshot_download", download)
    with pytest.raises(InputError, match=message):
        load_checkpoint("team/model")


def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(llama, tmp_path):
    folder = shutil.copytree(llama.base.name, tmp_path / "copy")
    config = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(config | {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}))
    text = "With 1, 2 make 3"
    assert Saved(str(folder)).tokenizer(text)["input_ids"] == llama.base.codec.tokenizer(text)["input_ids"]


def test_a_tokenizer_that_loses_text_is_refused(llama):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "")
    with pytest.raises(InputError, match=r"back as '1\+2=3'"):
        load_checkpoint(llama.base.model, tokenizer=tokenizer)


def test_a_chat_template_gets_the_same_date_on_any_day():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "Today: {{ strftime_now('%d %b %Y') }}. {{ messages[0].content }}"
    text = Codec(tokenizer).prompt_text(Countdown(load_format("think")), tiny.PROBLEMS[0])
    assert text.startswith("Today: 26 Jul 2024. ")


def test_a_family_that_older_transformers_builds_otherwise_is_refused_there(monkeypatch):
    model = tiny.random_model("olmo3")
    monkeypatch.setattr("entrance_lens.models.architectures.transformers", SimpleNamespace(__version__="5.5.3"))
    with pytest.raises(InputError, match=r"'olmo3' needs transformers 5\.17"):
        build_network(model)
