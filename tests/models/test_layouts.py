"""Checkpoints as trainers save them. PEFT and TRL write their own fixtures; veRL's follow its docs."""

import copy
import json
import shutil

import datasets
import peft
import pytest
import tiny
import torch
import transformers
import trl

from entrance_lens import InputError, load_checkpoint
from entrance_lens.cli import main
from entrance_lens.models import adapters
from entrance_lens.models.checkpoint import find
from entrance_lens.models.layouts import expand
from entrance_lens.models.pair import training_steps
from entrance_lens.models.source import Saved
from entrance_lens.studies import check
from entrance_lens.studies.resolve import find_sources, pair_notes
from entrance_lens.studies.study import Study
from entrance_lens.training.recipe import load_recipe

IDS = torch.arange(3, 14)


def logits(model):
    with torch.no_grad():
        return model.eval()(IDS[None]).logits[0]


def assert_loads_as(name, model):
    torch.testing.assert_close(
        load_checkpoint(name, device="cpu").network.logits(IDS), logits(model), atol=1e-4, rtol=0
    )


def with_lora(folder, *, trained=True, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=not trained, **settings)
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config)


def checked(base, rl, **settings):
    return check.check_checkpoints(Study(base=str(base), rl=(str(rl),), device="cpu", **settings))


@pytest.mark.parametrize("lora", [False, True])
def test_a_trl_run_expands_to_its_checkpoints_in_step_order(llama, tmp_path, lora):
    settings = {
        "max_steps": 10,
        "save_steps": 5,
        "learning_rate": 0.01,
        "bf16": False,
        "use_cpu": True,
        "report_to": "none",
    }
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(llama.base.name),
        args=trl.SFTConfig(str(tmp_path), loss_type="nll", per_device_train_batch_size=1, **settings),
        train_dataset=datasets.Dataset.from_dict({"text": ["With 1, 2 make 3: 1 + 2"]}),
        processing_class=tiny.byte_tokenizer(),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM") if lora else None,
    )
    trainer.train()
    first, last = (str(tmp_path / f"checkpoint-{step}") for step in (5, 10))
    assert expand(llama.base.name, [str(tmp_path)]) == (llama.base.name, [first, last])
    assert expand(str(tmp_path), [str(tmp_path)]) == (first, [last])
    assert_loads_as(last, trainer.model)
    with pytest.raises(InputError, match=r"such as .*checkpoint-10"):
        load_checkpoint(tmp_path)
    trainer.save_model()
    assert expand(llama.base.name, [str(tmp_path)])[1] == [first, last, str(tmp_path)]


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_adapter_is_merged_into_the_model_that_it_names(llama, tmp_path, settings):
    (model := with_lora(llama.base.name, **settings)).save_pretrained(tmp_path)
    assert_loads_as(tmp_path, model)
    assert Saved(str(tmp_path)).fingerprint != Saved(llama.base.name).fingerprint


def stacked(llama, folder, names="../first"):
    """Two adapters, the second trained on the model with the first merged in. Returns the whole."""
    (first := with_lora(llama.base.name)).save_pretrained(folder / "first")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    second = peft.get_peft_model(first.merge_and_unload(), config)
    second.peft_config["default"].base_model_name_or_path = names
    second.save_pretrained(folder / "second")
    return second


def test_an_adapter_goes_on_top_of_the_adapter_that_it_names_wherever_the_two_are_moved(llama, tmp_path):
    whole = stacked(llama, tmp_path / "here")
    before = Saved(str(tmp_path / "here" / "second")).fingerprint
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert_loads_as(moved / "second", whole)
    assert Saved(str(moved / "second")).fingerprint == before
    with_lora(llama.base.name, lora_alpha=1).save_pretrained(moved / "first")
    assert Saved(str(moved / "second")).fingerprint != before


def test_adapters_that_name_each_other_are_refused(llama, tmp_path):
    stacked(llama, tmp_path)
    config = json.loads((path := tmp_path / "first" / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": "../second"}))
    with pytest.raises(InputError, match="names no model that has full weights"):
        load_checkpoint(tmp_path / "second")


def verl_actor(llama, tmp_path, step=20):
    actor = tmp_path / f"global_step_{step}" / "actor"
    shutil.copytree(llama.rl.name, actor / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    (actor / "model_world_size_2_rank_0.pt").touch()
    return actor


@pytest.mark.parametrize("named", ["..", ".", "huggingface"])
def test_verls_rank_shards_give_the_merge_command_and_its_full_weights_load(llama, tmp_path, named):
    actor = verl_actor(llama, tmp_path)
    with pytest.raises(InputError) as refusal:
        load_checkpoint((actor / named).resolve())
    assert str(refusal.value).endswith(
        f"python -m verl.model_merger merge --backend fsdp --local_dir {actor} --target_dir {actor}/merged"
    )
    llama.rl.model.save_pretrained(actor / "huggingface", max_shard_size="40KB")
    assert len(list(actor.glob("huggingface/*.safetensors"))) > 1
    assert_loads_as((actor / named).resolve(), llama.rl.model)


def test_verls_adapter_goes_on_the_studys_base_when_the_one_it_names_is_gone(llama, tmp_path):
    actor = verl_actor(llama, tmp_path)
    (model := with_lora(llama.base.name)).save_pretrained(actor / "lora_adapter")
    config = json.loads((path := actor / "lora_adapter" / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": "/on/the/cluster"}))
    sources = find_sources(Study(base=llama.base.name, rl=(str(tmp_path),)))
    torch.testing.assert_close(logits(sources["rl"].model(torch.float32)), logits(model), atol=1e-4, rtol=0)
    assert "(/on/the/cluster) was not found" in " ".join(pair_notes(sources))
    with pytest.raises(InputError, match="Set base_model_name_or_path"):
        load_checkpoint(actor)


def test_tinyzeros_layout_with_a_tokenizer_in_the_parent_or_the_base_alone(llama, tmp_path):
    for step in (100, 25):
        llama.rl.model.save_pretrained(tmp_path / "actor" / f"global_step_{step}")
    sources = find_sources(Study(base=llama.base.name, rl=(str(tmp_path),)))
    assert [source.name.rpartition("_")[2] for source in sources.values()][1:] == ["25", "100"]
    assert "has no tokenizer, so that of" in pair_notes(sources)[0]
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    assert_loads_as(sources["rl"].name, llama.rl.model)


@pytest.mark.parametrize("inside", [".", "lora_adapter"])
def test_an_adapter_beside_full_weights_is_applied_once_and_said_to_be(llama, tmp_path, inside):
    folder = shutil.copytree(llama.base.name, tmp_path / "both")
    (model := with_lora(llama.base.name)).save_pretrained(folder / inside)
    assert_loads_as(folder, model)
    assert "applied on top" in Saved(str(folder)).notes[0]


def test_an_adapter_that_was_not_applied_is_flagged(llama, tmp_path):
    folder = shutil.copytree(llama.base.name, tmp_path / "stray")
    (model := with_lora(llama.base.name)).save_pretrained(folder / "mine")
    first, second = checked(llama.base.name, folder).differences[:2]
    assert first.startswith("The weights are identical")
    assert "adapter in mine/, which is not applied" in second

    with_lora(llama.base.name, trained=False).save_pretrained(tmp_path / "untrained")
    assert checked(llama.base.name, tmp_path / "untrained").differences[0].startswith("The weights are identical")
    with pytest.raises(InputError, match="with its adapter not applied"):
        load_checkpoint(tiny.save(model.base_model.model, tmp_path / "unmerged"))

    config = json.loads((path := folder / "mine" / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"target_modules": ["q_proj", "v_proj"]}))
    with pytest.raises(InputError, match=r"it lacks .*v_proj"):
        load_checkpoint(folder / "mine")


def test_check_reports_rope_special_tokens_and_chat_templates(llama, tmp_path, capsys):
    tokenizer, model = tiny.byte_tokenizer(), copy.deepcopy(llama.rl.model)
    tokenizer.chat_template, tokenizer.bos_token = "{{ messages[0].content }}", "<s>"
    model.config.rope_parameters["rope_theta"] = 500.0
    with pytest.raises(SystemExit) as stop:
        main(["check", llama.base.name, str(tiny.save(model, tmp_path, tokenizer))])
    printed = " ".join(capsys.readouterr().out.split())
    assert (stop.value.code, printed.count(" ok")) == (0, 5)
    for said in ("rope_parameters differs", "bos_token: None in the base, '<s>' in RL", "chat templates differ"):
        assert said in printed


def test_check_fails_when_the_engine_is_wrong(llama, monkeypatch):
    monkeypatch.setattr("entrance_lens.engine.forward.Pass._gate", lambda self, *_: torch.zeros(len(self.tokens.ids)))
    failed = [proof.name for proof in checked(llama.base.name, llama.rl.name).proofs if not proof.holds]
    assert failed == ["all gates open gives the base"]


def test_check_tells_idle_gates_from_a_small_update_in_bfloat16(llama, tmp_path, monkeypatch):
    model = copy.deepcopy(llama.base.model)
    with torch.no_grad():
        for weight, after in zip(model.parameters(), llama.rl.model.parameters(), strict=True):
            weight.lerp_(after, 0.05)
    near = tiny.save(model, tmp_path, tiny.byte_tokenizer())
    assert all(proof.holds for proof in checked(llama.base.name, near, dtype="bfloat16").proofs)

    monkeypatch.setattr("entrance_lens.engine.forward.Pass._gate", lambda self, *_: torch.zeros(len(self.tokens.ids)))
    (failed,) = (proof for proof in checked(llama.base.name, near, dtype="bfloat16").proofs if not proof.holds)
    assert failed.name == "all gates open gives the base"
    assert failed.error < check.LIMITS[torch.bfloat16]


def other_family(monkeypatch, tmp_path, family, **settings):
    monkeypatch.setitem(tiny.EVERY_CONFIG, family, tiny.CONFIGS["llama"] | settings)
    return [tiny.save(tiny.random_model(family, seed), tmp_path / str(seed)) for seed in (0, 1)]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 5}),
        ("phi3", {}),
        ("gemma3_text", {"head_dim": 8, "sliding_window": 5, "layer_types": tiny.CONFIGS["gemma2"]["layer_types"]}),
    ],
)
def test_a_family_outside_the_table_is_recognised_and_verified(monkeypatch, tmp_path, family, settings):
    found = checked(*other_family(monkeypatch, tmp_path, family, **settings))
    assert "recognised by its structure" in found.pair[-1]
    assert [proof.name for proof in found.proofs if not proof.holds] == []


def test_a_family_that_fits_no_entry_runs_its_own_forward_pass_and_is_verified(monkeypatch, tmp_path):
    found = checked(*other_family(monkeypatch, tmp_path, "phi"))
    assert "runs its own forward pass" in found.pair[-1]
    assert [proof.name for proof in found.proofs if not proof.holds] == []


def test_a_model_that_is_no_decoder_is_refused(monkeypatch, tmp_path):
    with pytest.raises(InputError, match="The model type 'bert' is not supported"):
        load_checkpoint(other_family(monkeypatch, tmp_path, "bert")[0])


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    ],
    ids=str,
)
def test_an_adapter_on_one_of_two_tied_layers_changes_that_one_alone(tmp_path, settings):
    base = tiny.save(tiny.random_model("qwen2"), tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "rl")
    assert_loads_as(tmp_path / "rl", model)
    load_checkpoint(tmp_path / "rl").model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(
        logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(model), atol=1e-4, rtol=0
    )


def test_check_sets_a_merged_adapter_against_peft(llama, tmp_path, monkeypatch):
    with_lora(llama.base.name).save_pretrained(tmp_path)
    assert all(proof.holds for proof in checked(llama.base.name, tmp_path).proofs)
    monkeypatch.setattr(adapters, "merged", lambda wrapped: wrapped.unload())
    failed = [proof.name for proof in checked(llama.base.name, tmp_path).proofs if not proof.holds]
    assert failed == ["RL's merged adapter against PEFT"]


def test_in_float32_an_error_in_one_unlikely_token_counts_in_full():
    true = torch.tensor([[0.0, -20.0]])
    assert check._merge_error(torch.tensor([[0.0, -21.0]]), true, torch.float32) == 1


def test_rounding_in_unlikely_tokens_does_not_fail_a_merged_adapter(llama, tmp_path):
    model = copy.deepcopy(llama.base.model)
    model.model.norm.weight.data *= 30  # The logits are then as far apart as a real model's.
    base = tiny.save(model, tmp_path / "base", tiny.byte_tokenizer())
    with_lora(base).save_pretrained(tmp_path / "rl")
    merge = checked(base, tmp_path / "rl", dtype="bfloat16").proofs[0]
    assert (merge.name, merge.holds) == ("RL's merged adapter against PEFT", True)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"target_modules": ["q_proj"]}, "does not list, such as .*up_proj"), ({"lora_alpha": 0}, "lora_alpha 0")],
)
def test_an_adapter_that_would_be_applied_in_part_or_not_at_all_is_refused(llama, tmp_path, change, message):
    with_lora(llama.base.name).save_pretrained(tmp_path)
    (path := tmp_path / "adapter_config.json").write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        load_checkpoint(tmp_path)


def test_verls_merged_folder_and_megatron_adapter_and_openrlhfs_steps(llama, tmp_path):
    actor = tmp_path / "verl" / "global_step_1" / "actor"
    shutil.copytree(llama.rl.name, actor / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    (actor / "model_world_size_2_rank_0.pt").touch()
    shutil.copytree(llama.rl.name, actor / "merged")
    for name in (*expand(llama.base.name, [str(tmp_path / "verl")])[1], actor, actor / "huggingface"):
        assert_loads_as(name, llama.rl.model)

    inside = tmp_path / "megatron" / "actor" / "model" / "huggingface"
    shutil.copytree(llama.base.name, inside, ignore=shutil.ignore_patterns("*.safetensors"))
    (adapted := with_lora(llama.base.name)).save_pretrained(inside / "adapter")
    for name in (tmp_path / "megatron", inside):
        assert_loads_as(name, adapted)

    steps = [str(shutil.copytree(llama.rl.name, tmp_path / "ckpt" / f"global_step{n}_hf")) for n in (5, 10)]
    (tmp_path / "ckpt" / "_actor" / "global_step10").mkdir(parents=True)
    assert expand(llama.base.name, [str(tmp_path / "ckpt")])[1] == steps


@pytest.mark.parametrize(("family", "text"), [("gemma3", "gemma3_text"), ("mistral3", "mistral")])
def test_a_multimodal_model_is_studied_as_its_text_model(tmp_path, family, text):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=tiny.CONFIGS["llama"] | {"model_type": text, "vocab_size": 300, "head_dim": 8},
        vision_config=vision | {"image_size": 28, "patch_size": 14, "head_dim": 8},
        mm_tokens_per_image=4,
        eos_token_id=[1, 106],
    )
    base = tiny.save(model := transformers.AutoModelForImageTextToText.from_config(config), tmp_path / "base")
    assert_loads_as(base, model)
    assert 106 in load_checkpoint(base).codec.end_ids
    loaded = load_checkpoint(model, tokenizer=tiny.byte_tokenizer())
    torch.testing.assert_close(loaded.network.logits(IDS), logits(model), atol=1e-4, rtol=0)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForImageTextToText.from_pretrained(base), settings)
    adapted.save_pretrained(tmp_path / "rl")
    assert_loads_as(tmp_path / "rl", adapted)
    assert all(proof.holds for proof in checked(base, tmp_path / "rl").proofs)


@pytest.mark.parametrize("name", ["staged", "dpo", "sft-1", "grpo", "organism"])
def test_the_last_checkpoint_of_a_recipe_has_the_steps_of_all_its_stages(llama, tmp_path, name):
    recipe = load_recipe(name)
    (tmp_path / "recipe.json").write_text(recipe.model_dump_json())
    last = find(str(shutil.copytree(llama.rl.name, tmp_path / "rl")))
    assert training_steps(None, [find(llama.base.name), last]) == [0, max(recipe.results)]
