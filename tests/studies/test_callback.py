import datasets
import pytest
import tiny
import torch
import transformers
import trl

from entrance_lens import Countdown, EntranceCallback, compare, load_format
from entrance_lens.models.layouts import ORGANISM
from entrance_lens.tasks.countdown.puzzles import held_out


def grpo(folder, model, watched):
    task = Countdown(load_format("steps"))
    data = datasets.Dataset.from_dict({"prompt": [task.prompt(problem) for problem in held_out(task, 2, seed=1)]})
    settings = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "learning_rate": 1e-3, "num_generations": 4}
    settings |= {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8, "max_completion_length": 6}
    config = trl.GRPOConfig(str(folder), bf16=False, use_cpu=True, report_to="none", save_strategy="no", **settings)

    def adds(completions, **_):
        return [float("+" in text) for text in completions]

    tokenizer = transformers.AutoTokenizer.from_pretrained(ORGANISM / model)
    network = transformers.AutoModelForCausalLM.from_pretrained(ORGANISM / model)
    trainer = trl.GRPOTrainer(network, adds, config, data, data, processing_class=tokenizer)
    if watched:
        trainer.add_callback(EntranceCallback(trainer, **watched))
    return trainer


def logged(trainer):
    return [entry for entry in trainer.state.log_history if "eval_entrance/entropy" in entry]


def test_the_callback_logs_what_a_study_measures_and_does_not_change_the_training(tmp_path, monkeypatch):
    (watched := grpo(tmp_path, "base", {"problems": 4})).train()
    (alone := grpo(tmp_path, "base", None)).train()
    assert torch.equal(watched.model.lm_head.weight, alone.model.lm_head.weight)
    first, last = logged(watched)
    assert (first["step"], last["step"], last["eval_entrance/problems"]) == (1, 2, 4)
    assert first["eval_entrance/entropy"] != last["eval_entrance/entropy"]

    tiny.draw_only(monkeypatch)
    run = compare("organism:base", watched.model, out=tmp_path / "run", problems=4, probes="access")
    measures = run.summary["checkpoints"][-1]["measures"]
    names = {
        "entropy": "entrance_entropy",
        "access": "feasible_access",
        "predicted_coverage": "predicted_distinct_coverage",
    }
    for name, theirs in names.items():
        found = [last[f"eval_entrance/{name}{end}"] for end in ("", "_low", "_high")]
        assert found == pytest.approx([measures[theirs][key] for key in ("estimate", "low", "high")], abs=1e-5)


def test_the_callback_sees_the_collapse_through_the_free_text_path(tmp_path):
    found = []
    for model in ("base", "rl"):
        trainer = grpo(tmp_path, model, {"problems": 4, "format": "steps-free", "unit": "family"})
        trainer.callback_handler.callbacks[-1].on_evaluate()
        found += logged(trainer)
    for name in ("entropy", "predicted_coverage"):
        assert found[0][f"eval_entrance/{name}"] > found[1][f"eval_entrance/{name}"] > 0
