"""An adapter loads as the weights that were trained, or is refused with the cause. The caller's model never changes."""

import json
import shutil

import peft
import pytest
import tiny
import torch
import transformers

import entrance_lens as el
from entrance_lens import InputError, load_checkpoint

IDS = torch.arange(3, 14)


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def trained(model, folder, names=None, **settings):
    """An adapter on the model, saved in the folder. It `names` another model than its own, if one is given."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings))
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    if names:
        edit(folder / "adapter_config.json", base_model_name_or_path=str(names))
    return model.eval()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("start", ["pissa", "olora", "gaussian"])
def test_a_start_that_can_be_repeated_gives_the_trained_logits(llama, tmp_path, start):
    model = trained(plain(llama.base.name), tmp_path, init_lora_weights=start)
    expected = model(IDS[None]).logits[0].detach()
    torch.testing.assert_close(load_checkpoint(tmp_path).network.logits(IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("start", ["pissa_niter_4", "lora_ga", "corda"])
def test_a_start_that_cannot_be_repeated_is_refused(llama, tmp_path, start):
    trained(plain(llama.base.name), tmp_path)
    edit(tmp_path / "adapter_config.json", init_lora_weights=start)
    with pytest.raises(InputError, match=f"'{start}'.*path_initial_model_for_weight_conversion"):
        load_checkpoint(tmp_path)


def test_fast_pissa_loads_from_memory_and_once_it_is_saved_as_the_refusal_says(llama, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa_niter_4")
    model = peft.get_peft_model(plain(llama.base.name), config).eval()
    config.init_lora_weights = True
    model.save_pretrained(tmp_path / "start")
    config.init_lora_weights = "pissa_niter_4"
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    expected = model(IDS[None]).logits[0].detach()
    from_memory = load_checkpoint(model)
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    for checkpoint in (from_memory, load_checkpoint(tmp_path / "plain")):
        torch.testing.assert_close(checkpoint.network.logits(IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "invocation tokens"),
        ({"lora_bias": True}, "PEFT cannot merge this LORA adapter"),
    ],
)
def test_an_adapter_that_no_plain_weights_stand_for_is_refused_saved_or_loaded(llama, tmp_path, settings, message):
    model = trained(plain(llama.base.name), tmp_path, **settings)
    for given in (tmp_path, model):
        with pytest.raises(InputError, match=message):
            load_checkpoint(given)


@pytest.mark.parametrize("settings", [{"init_lora_weights": "olora"}, {"target_modules": ["embed_tokens"]}], ids=str)
def test_an_adapter_that_writes_to_its_base_leaves_the_callers_model_as_it_was(llama, tmp_path, settings):
    other = llama.base if "init_lora_weights" in settings else llama.rl  # Its embedding is saved with the adapter.
    trained(plain(other.name), tmp_path / "rl", names="/cluster/base", **settings)
    base = plain(llama.base.name)
    before = {name: weight.clone() for name, weight in base.state_dict().items()}
    el.compare(base, tmp_path / "rl", out=tmp_path / "run", problems=1, samples=1, probes="samples", figures=False)
    torch.testing.assert_close(dict(base.state_dict()), before, atol=0, rtol=0)


def test_a_thickets_member_may_not_change_the_base_that_the_others_share(llama, tmp_path):
    trained(plain(llama.base.name), tmp_path / "a")
    trained(plain(llama.base.name), tmp_path / "b", init_lora_weights="olora")
    (tmp_path / "thicket.json").write_text(json.dumps({"members": ["a", "b"]}))
    with pytest.raises(InputError, match="changes its base's weights"):
        load_checkpoint(tmp_path)


def test_a_quantised_base_is_named_and_no_other_stands_in_for_it(llama, tmp_path):
    packed = shutil.copytree(llama.base.name, tmp_path / "base-4bit")
    edit(packed / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    trained(plain(llama.base.name), tmp_path / "rl", names=packed)
    with pytest.raises(InputError, match=r"base-4bit' is quantised.*base_model_name_or_path in .*adapter_config"):
        el.compare(llama.base.name, tmp_path / "rl", out=tmp_path / "run")


@pytest.mark.parametrize(
    "settings", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"target_modules": ["embed_tokens"]}], ids=str
)
def test_a_resized_vocabulary_is_named_and_the_remedy_works(llama, tmp_path, settings):
    resized = plain(llama.base.name)
    size = resized.config.vocab_size + 8
    resized.resize_token_embeddings(size, mean_resizing=False)
    resized.save_pretrained(shutil.copytree(llama.base.name, tmp_path / "resized"))
    expected = trained(resized, tmp_path / "rl", **settings)(IDS[None]).logits[0].detach()
    with pytest.raises(InputError, match=rf"resize_token_embeddings\({size}\)"):
        load_checkpoint(tmp_path / "rl")
    edit(tmp_path / "rl" / "adapter_config.json", base_model_name_or_path=str(tmp_path / "resized"))
    torch.testing.assert_close(load_checkpoint(tmp_path / "rl").network.logits(IDS), expected, atol=1e-4, rtol=0)


def test_a_weight_of_another_shape_is_named(llama, tmp_path):
    trained(plain(llama.base.name), tmp_path)
    edit(tmp_path / "adapter_config.json", r=3)
    with pytest.raises(InputError, match=r"q_proj.* has another shape"):
        load_checkpoint(tmp_path)


def test_in_bfloat16_an_adapters_small_update_is_kept_in_the_mean():
    model = tiny.random_model("llama", hidden_size=128).bfloat16()
    before = model.model.layers[0].self_attn.q_proj.weight.detach().float()
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    layer = model.model.layers[0].self_attn.q_proj
    layer.scaling["default"] *= 2e-4 * float(before.norm() / layer.get_delta_weight("default").norm())
    update = layer.get_delta_weight("default").detach().float()
    merged = load_checkpoint(wrapped, tokenizer=tiny.byte_tokenizer(), dtype="bfloat16").model
    change = merged.model.layers[0].self_attn.q_proj.weight.float() - before
    assert float((change * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.2)
