"""Loaded models as inputs, and TransformerLens and nnsight as independent referees."""

import nnsight
import peft
import pytest
import tiny
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import entrance_lens as el
from entrance_lens import InputError, hooks
from entrance_lens.hooks import ENTRANCE, ActivationPatch, Hook, Record, Role, Site, Tree, sample, score
from entrance_lens.models.sites import as_site

SAMPLING = tiny.SAMPLING
INPUTS = ["attn.hook_q", "attn.hook_k", "attn.hook_v", "attn.hook_rot_q", "attn.hook_rot_k", "hook_mlp_in"]


def plain(checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint.name)


def bridge(checkpoint):
    booted = TransformerBridge.boot_transformers(
        checkpoint.name, hf_model=plain(checkpoint), tokenizer=tiny.byte_tokenizer()
    )
    booted.set_use_hook_mlp_in(True)
    return booted


def envoy(checkpoint):
    return nnsight.TransformersModel(plain(checkpoint), task="text-generation", tokenizer=tiny.byte_tokenizer())


def one_solution(pair):
    prompt = pair.prompts[0]
    tree = Tree(prompt, prompt.encode([" 30 + 20 - 7"]))
    at = [node for node, role in enumerate(tree.roles) if hooks.ROLES[role] in ENTRANCE]
    return tree, torch.as_tensor(tree.ids)[None], at


def token_logprobs(logits, tree):
    return logits[0, tree.root :].log_softmax(-1).gather(1, torch.as_tensor(tree.targets).T).T.detach()


@pytest.mark.parametrize(
    "name",
    ["hook_resid_post", "hook_resid_pre", "hook_resid_mid", "hook_mlp_out", "attn.hook_z", "mlp.hook_post", *INPUTS],
)
def test_a_cross_checkpoint_patch_gives_transformer_lenss_numbers(llama, name):
    name, (tree, ids, at), base, rl = f"blocks.1.{name}", one_solution(llama), bridge(llama.base), bridge(llama.rl)
    _, cache = base.run_with_cache(ids)

    def patch(activation, hook):
        if name.endswith("hook_mlp_in"):  # The bridge hands this hook the stream itself.
            activation = activation.clone()
        activation[:, at] = cache[name][:, at]
        return activation

    expected = token_logprobs(rl.run_with_hooks(ids, fwd_hooks=[(name, patch)]), tree)
    (ours,) = score(rl, [tree], SAMPLING, edits=[ActivationPatch(base, [name], ENTRANCE)])
    torch.testing.assert_close(ours.token_logprobs, expected, atol=1e-4, rtol=0)
    assert (expected - token_logprobs(rl(ids), tree)).abs().max() > 1e-3


def test_a_cross_checkpoint_patch_gives_nnsights_numbers(llama):
    (tree, ids, at), base, rl = one_solution(llama), envoy(llama.base), envoy(llama.rl)
    with base.trace(ids):
        donated = base.model.layers[1].output.save()
    with rl.trace(ids):
        rl.model.layers[1].output[:, at] = donated[:, at]
        logits = rl.lm_head.output.save()
    (ours,) = score(rl, [tree], SAMPLING, edits=[ActivationPatch(base, [Site("residual", 1)], ENTRANCE)])
    torch.testing.assert_close(ours.token_logprobs, token_logprobs(logits, tree), atol=1e-4, rtol=0)
    assert (ours.token_logprobs - score(rl, [tree], SAMPLING)[0].token_logprobs).abs().max() > 1e-3


@pytest.mark.parametrize("family", ["llama", "gpt2", "olmo2", "gemma2"])
def test_recorded_activations_are_those_of_the_bridges_own_cache(pair_of, family):
    pair = pair_of(family)
    model, tree = bridge(pair.rl), pair.trees[0]
    inside = ("hook_resid_pre", "attn.hook_z", "hook_attn_out", "hook_resid_mid", "hook_mlp_out", "hook_resid_post")
    inside += ("attn.hook_pattern", "mlp.hook_post")
    names = [f"blocks.{block}.{name}" for block in range(tiny.BLOCKS) for name in inside] + ["ln_final.hook_out"]
    (scored,) = score(model, [tree], SAMPLING, record=Record(names))
    ours = hooks.to_activation_cache(scored, model, continuation=3)
    _, theirs = model.run_with_cache(torch.tensor([tree.prompt.ids + tree.continuations[3][:-1]]))
    assert set(names) <= set(ours.keys())
    for name, values in ours.items():
        torch.testing.assert_close(values, theirs[name], atol=1e-4, rtol=1e-4, msg=name)
    torch.testing.assert_close(ours.accumulated_resid(), theirs.accumulated_resid(), atol=1e-4, rtol=1e-4)


def test_a_hook_name_that_is_no_site_is_refused(pair_of):
    with pytest.raises(InputError, match=r"No site is called 'blocks\.0\.attn\.hook_x'"):
        as_site("blocks.0.attn.hook_x")
    with pytest.raises(InputError, match="includes the positions"):
        score(pair_of("gpt2").rl, pair_of("gpt2").trees, SAMPLING, record=Record("hook_embed"))


def state_of(model):
    return (
        {name: (w.detach().clone().tolist(), w.requires_grad, w.dtype) for name, w in model.named_parameters()},
        [(name, type(m), m.training, len(m._forward_hooks), sorted(vars(m))) for name, m in model.named_modules()],
        model.config.to_dict(),
        model.config._attn_implementation,
    )


@pytest.mark.parametrize("kind", ["transformers", "peft", "bridge", "nnsight"])
def test_a_loaded_model_gives_the_same_study_and_is_left_as_it_was(llama, tmp_path, monkeypatch, kind):
    def lora(checkpoint):
        return peft.get_peft_model(plain(checkpoint), peft.LoraConfig(r=2, target_modules=["q_proj"]))

    tiny.draw_only(monkeypatch)
    wrap = {"transformers": lambda c: plain(c).train(), "peft": lora, "bridge": bridge, "nnsight": envoy}[kind]
    given = [wrap(llama.base), wrap(llama.rl)]
    inner = [{"bridge": lambda: m.original_model, "nnsight": lambda: m._module}.get(kind, lambda: m)() for m in given]  # noqa: B023
    before = list(map(state_of, inner))
    settings = {"problems": 2, "samples": 2, "max_new_tokens": 8, "probes": "access", "device": "cpu"}
    found = el.compare(*given, out=tmp_path / "loaded", **settings)
    expected = el.compare(llama.base, llama.rl.name, out=tmp_path / "saved", **settings)
    assert found.table("access")["access"].tolist() == pytest.approx(expected.table("access")["access"].tolist())
    assert found.manifest["study"]["weights"]["base"] == expected.manifest["study"]["weights"]["base"]
    el.load_checkpoint(given[1], device="cpu", dtype="bfloat16")
    assert list(map(state_of, inner)) == before


def test_a_trained_adapter_in_memory_is_merged_into_a_copy_and_other_weights_are_shared(llama):
    model = peft.get_peft_model(plain(llama.rl), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    before, ids = state_of(model), torch.arange(9)
    ours = el.load_checkpoint(model)
    torch.testing.assert_close(ours.network.logits(ids), model(ids[None]).logits[0].detach(), atol=1e-4, rtol=0)
    assert state_of(model) == before
    assert ours.model.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()


def test_folded_weights_and_other_objects_are_refused(llama):
    (model := bridge(llama.rl)).enable_compatibility_mode(disable_warnings=True)
    with pytest.raises(InputError, match="folded or centred"):
        el.load_checkpoint(model)
    with pytest.raises(InputError, match="A Linear is no checkpoint"):
        el.load_checkpoint(torch.nn.Linear(1, 1))
    with pytest.raises(InputError, match="Pass one as `tokenizer`"):
        el.load_checkpoint(tiny.random_model("llama"))


def test_a_users_hook_acts_at_its_role_during_sampling_as_the_same_patch_would(llama):
    vector = torch.randn(32, generator=torch.Generator().manual_seed(0))

    def steer(activation, site):
        activation[:] = vector

    edits = [Hook(steer, "blocks.1.hook_mlp_out", [Role.FIRST_OPERATOR])]
    same = [ActivationPatch(vector, [Site("mlp", 1)], [Role.FIRST_OPERATOR])]
    hooked, patched, unedited = (
        [one.ids for own in sample(llama.rl, llama.prompts, 20, SAMPLING, edits=these) for one in own]
        for these in (edits, same, [])
    )
    assert hooked == patched != unedited
    with pytest.raises(InputError, match="must return None, or a tensor of the shape"):
        sample(llama.rl, llama.prompts, 1, SAMPLING, edits=[Hook(lambda x, _: x[0], "blocks.0.mlp")])


def test_a_users_hook_reaches_the_entrance_of_free_reasoning():
    model = el.load_checkpoint("organism:think-base", device="cpu")
    task, problem = el.Countdown(el.load_format("ramble")), el.Puzzle((2, 5, 9), 12)
    plus = model.codec.tokenizer.convert_tokens_to_ids(" +")

    def only_add(logits, site):
        logits[:, plus] += 100

    (samples,) = sample(model, [hooks.make_prompt(task, problem, model)], 24, task.format.sampling)
    edits = [Hook(only_add, "hook_unembed", [Role.FIRST_OPERATOR])]
    edited = el.resample(model, task, problem, samples, task.format.sampling, edits=edits)
    operators = [{task.judge(problem, one.text).entrance[-1] for one in own} for own in (samples, edited)]
    assert operators[0] > operators[1] == {"+"}


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gpt_neox"])
def test_queries_keys_and_values_are_transformer_lenss(pair_of, family):
    pair = pair_of(family)
    tree, ids, _ = one_solution(pair)
    names = [f"blocks.1.attn.hook_{letter}" for letter in "qkv"]
    _, cache = bridge(pair.rl).run_with_cache(ids)
    (ours,) = score(pair.rl, [tree], SAMPLING, record=Record(names))
    for name in names:
        torch.testing.assert_close(ours.recorded[as_site(name)], cache[name][0].flatten(1), atol=1e-4, rtol=0)
