"""The methods under their own recipes, against TRL's losses, and interrupted."""

import json

import pandas as pd
import pytest
import tiny
import torch
import trl
from safetensors.torch import load_file

from entrance_lens import InputError, compare, load_checkpoint
from entrance_lens.hooks import Sampling, Tree, score
from entrance_lens.models.assembly import build_network
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.training import stages
from entrance_lens.training import train as training
from entrance_lens.training.demonstrations import demonstrations
from entrance_lens.training.recipe import BUILT_IN, load_recipe
from entrance_lens.training.setting import Setting, recipe_task, training_problems

SMALL = {"steps": 2, "limit": 12}
VARIANTS = ["grpo-kl", "entrance-kl", "later-kl", "dph-rl", "dph-rl-js", "ppo", "clip-higher", "clip-cov", "kl-cov"]
VARIANTS += ["gppo", "mixed-policy", "majority-vote", "belief-shift", "shuffled-rewards", "low-rate"]


def small(name, **changes):
    recipe = load_recipe(name)
    sizes = {"rl": {"prompts": 4}, "sft": {"batch": 8}, "dpo": {"batch": 8}, "warmup": {"steps": 1}}
    sizes = {stage: size | changes.pop(stage, {}) for stage, size in sizes.items() if stage in recipe.stages}
    return load_recipe(name, changes=SMALL | sizes | changes)


def weights(folder):
    return torch.cat([x.flatten() for _, x in sorted(load_file(next(folder.glob("*.safetensors"))).items())])


def trained(recipe, out):
    training.train(recipe, out)
    return weights(out / "rl")


@pytest.fixture(scope="module")
def grpo(tmp_path_factory):
    return trained(small("grpo"), tmp_path_factory.mktemp("grpo"))


def test_every_built_in_recipe_loads_and_the_methods_have_one_budget():
    recipes = {path.stem: load_recipe(path.stem) for path in BUILT_IN.glob("*.toml")}
    assert {(r.budget, r.limit) for r in recipes.values() if r.base == "organism:base"} == {(10_240, 1280)}


def test_the_same_recipe_gives_the_same_weights(grpo, tmp_path):
    assert torch.equal(trained(small("grpo"), tmp_path), grpo)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_method_differs_from_plain_grpo_under_its_own_recipe(name, grpo, tmp_path):
    assert (trained(small(name), tmp_path) - grpo).abs().max() > 2e-5
    assert pd.read_csv(tmp_path / "metrics.csv")["completions"].tolist() == [32, 32]


def test_calibration_and_critique_differ_from_grpo_on_the_same_taught_base(tmp_path, no_figures):
    plain, *others = (trained(small(name), tmp_path / name) for name in ("reflective-grpo", "calibration", "critique"))
    assert all((own - plain).abs().max() > 2e-5 for own in others)
    assert torch.equal(weights(tmp_path / "critique" / "base"), weights(tmp_path / "calibration" / "base"))
    run = compare(
        tmp_path / "critique", tmp_path / "critique", out=tmp_path / "run", problems=2, samples=4, probes="confidence"
    )
    assert run.manifest["study"]["format"]["name"] == "steps-reflective"
    assert run.table("confidence")["correct"].tolist() == run.table("samples")["correct"].tolist()


def trainer_of(recipe, stage, folder):
    task = recipe_task(recipe)
    model, codec = training._starting_point(recipe, stage, task, [], None, folder)
    setting = Setting(recipe, task, codec, list(training_problems(recipe, task)))
    return stages.TRAINERS[stage](
        model, setting, recipe.stages[stage], **stages.arguments(recipe.stages[stage], 0, folder)
    )


def move(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn(weight.shape, generator=torch.manual_seed(0)), alpha=0.01)


@pytest.mark.parametrize("name", ["grpo", "clip-higher", "grpo-kl"])
def test_the_loss_and_its_gradient_are_trls_on_the_same_batch(name, tmp_path):
    trainer = trainer_of(recipe := small(name), "rl", tmp_path)
    trainer.model.train()
    batch = trainer._generate_and_score_completions(next(iter(trainer.get_train_dataloader())))
    ids, mask = (torch.cat([batch[f"prompt_{x}"], batch[f"completion_{x}"]], 1) for x in ("ids", "mask"))
    with torch.no_grad():
        old = trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, batch["completion_ids"].shape[1])[0]
    move(trainer.model)
    trainer.epsilon_high = recipe.rl.clip[1] - 1
    trainer.beta = recipe.rl.kl
    trainer.current_gradient_accumulation_steps = 1
    theirs = trl.GRPOTrainer.compute_loss(
        trainer, trainer.model, batch | {"old_per_token_logps": old, "ref_per_token_logps": old}
    )
    ours, parameters = trainer.compute_loss(trainer.model, batch), list(trainer.model.parameters())
    assert trainer._metrics["train"]["clip_ratio/region_mean"][-1] > 0
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, parameters) for loss in (ours, theirs)), atol=1e-5, rtol=1e-3
    )


def test_trls_dpo_loss_on_our_pairs_is_the_formula(tmp_path):
    trainer = trainer_of(small("dpo"), "dpo", tmp_path)
    reference, pair = load_checkpoint("organism:base", device="cpu"), trainer.train_dataset[0]
    move(trainer.model)
    policy = Checkpoint("policy", trainer.model, reference.codec, build_network(trainer.model))
    case = tiny.Case(
        task := recipe_task(small("dpo")),
        tiny.Puzzle((*map(int, (w := pair["prompt"].split())[1:5]),), int(w[6])),
        reference.codec,
    )
    assert tuple(pair["prompt_ids"]) == case.prompt.ids
    tree = Tree(case.prompt, [pair["chosen_ids"], pair["rejected_ids"]])
    assert [task.judge(case.problem, reference.codec.decode(ids)).correct for ids in tree.continuations] == [
        True,
        False,
    ]
    chosen, rejected = score(policy, [tree], Sampling())[0].logprobs - score(reference, [tree], Sampling())[0].logprobs
    ours = -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected))
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator([pair]))
    parameters = list(trainer.model.parameters())
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, parameters) for loss in (ours, theirs)), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("shown", [1, 2, 4, 8])
def test_sft_shows_so_many_solutions_of_a_problem(shown):
    task, problem = recipe_task(load_recipe("sft")), tiny.Puzzle((2, 3, 5, 7), 17)
    texts = {one.completion for one in demonstrations(task, [problem], 200, 0, shown)}
    assert len(texts) == shown and all(task.judge(problem, text).correct for text in texts)


def test_distillation_moves_the_base_toward_its_teacher(tmp_path):
    base, teacher = (weights(BUILT_IN.parents[1] / "models" / "organism" / name) for name in ("base", "rl"))
    moved = trained(small("distillation", sft={"batch": 48}), tmp_path) - base
    assert torch.cosine_similarity(moved, teacher - base, dim=0) > 0.01


@pytest.mark.parametrize(
    ("name", "changes"), [("ppo", {"rl": {"micro_batches": 2}}), ("staged", {"lora": {"rank": 2}})]
)
def test_an_interrupted_recipe_resumes_to_the_same_weights(name, changes, tmp_path, monkeypatch):
    recipe, run, steps = small(name, steps=4, **changes), stages.run, []
    whole = trained(recipe, tmp_path / "whole")

    def interrupted(trainer, title, on_step):
        def count(step):
            steps.append((title, step))
            if step == 3 and steps.count((title, 3)) == 1:
                raise KeyboardInterrupt
            on_step(step)

        return run(trainer, title, count)

    monkeypatch.setattr(stages, "run", interrupted)
    for _ in recipe.stages:
        with pytest.raises(KeyboardInterrupt):
            training.train(recipe, tmp_path / "cut")
    torch.testing.assert_close(trained(recipe, tmp_path / "cut"), whole, atol=1e-6, rtol=0)
    assert [step for title, step in steps if title == "rl"] == [1, 2, 3, 3, 4]
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / run / "metrics.csv") for run in ("cut", "whole")), atol=1e-4)
    assert {path.name for path in (tmp_path / "cut").iterdir()} >= {"rl", "metrics.csv", "recipe.json"}
    assert not list((tmp_path / "cut").glob(".rl"))


def test_a_loss_that_is_not_finite_stops_the_run_before_anything_is_saved(tmp_path):
    with pytest.raises(InputError, match="not finite at step"):
        training.train(small("sft", steps=6, sft={"learning_rate": 1e30}), tmp_path)
    assert not (tmp_path / "rl").exists()


def test_a_model_that_never_earns_a_reward_is_stopped(tmp_path):
    with pytest.raises(InputError, match=r"No rollout earned a reward in 1 batches.*\(truncated\)"):
        training.train(small("grpo", max_new_tokens=3), tmp_path)


def test_a_recipe_can_be_changed_only_until_it_has_made_something(grpo, tmp_path):
    with pytest.raises(InputError, match="No rollout"):
        training.train(small("grpo", max_new_tokens=3), tmp_path)
    assert torch.equal(trained(small("grpo"), tmp_path), grpo)
    with pytest.raises(InputError, match=r"holds another recipe \(seed is 0 there and 1 here"):
        training.train(small("grpo", seed=1), tmp_path)


@pytest.mark.parametrize(("family", "name"), [("gpt2", "grpo-kl"), ("gemma2", "belief-shift")])
def test_lora_trains_another_family_on_math_and_compare_reads_the_adapter(family, name, pair_of, tmp_path, no_figures):
    base = pair_of(family).base
    rows = [{"problem": tiny.TASK.prompt(p), "answer": str(p.numbers[0])} for p in tiny.PROBLEMS]
    (problems := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (format := tmp_path / "f.toml").write_text(
        'extends = "plain"\nsampling.max_new_tokens = 16\nstop = [" +", " *", " -"]'
    )
    settings = {"task": "math", "format": str(format), "problems": str(problems)}
    training.train(small(name, base=base.name, lora={"rank": 2}, **settings), tmp_path / "out")
    assert json.loads((tmp_path / "out/rl/adapter_config.json").read_text())["base_model_name_or_path"] == base.name
    run = compare(base.name, tmp_path / "out", out=tmp_path / "run", samples=2, probes="weights", **settings)
    change = run.table("weights").set_index("tensor")["relative_change"]
    assert change.max() > 0 and not change[change.index.str.contains("norm|ln_|wte|embed")].any()


def test_an_adapter_trains_on_top_of_an_adapter(tmp_path):
    training.train(small("grpo", lora={"rank": 2}, rl={"learning_rate": 0.01}), first := tmp_path / "first")
    training.train(small("grpo", base=str(first / "rl"), lora={"rank": 2}), second := tmp_path / "second")
    names = ("organism:base", first / "rl", second / "rl")
    base, under, over = (load_checkpoint(name, device="cpu").model.model.layers[0].mlp.up_proj.weight for name in names)
    assert torch.linalg.matrix_rank(over - under, atol=1e-6) == 2
    assert torch.linalg.matrix_rank(over - base, atol=1e-6) == 4
