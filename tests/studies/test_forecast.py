"""What --dry-run foresees. No test here depends on the machine's speed."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tiny import byte_tokenizer

import entrance_lens
from entrance_lens.cli import main
from entrance_lens.engine.budget import default_bytes
from entrance_lens.probes.layer_map import map_steps
from entrance_lens.studies import forecast

MATH_500 = Path(__file__).parents[2] / "studies/paper/math-math500.toml"


@pytest.fixture
def a_second_a_unit(monkeypatch):
    monkeypatch.setattr(forecast, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setitem(forecast.TRIAL_ROWS, "small", 16)


def test_a_trial_of_every_probe_is_scaled_by_the_problems(a_second_a_unit):
    mine = entrance_lens.Probe("mine", lambda batch: [{"problem": case.key} for case in batch.cases], of="pair")
    found = entrance_lens.forecast("organism:base", "organism:rl", problems=40, samples=4, probes=["weights", mine])
    assert found.by_probe == {"samples": 3 * 10, "mine": 10, "weights": 1}  # Listing the problems is a unit too.
    assert list(found.details())[1] == "to save 15% of it, leave mine out of --probes; they can be added later"
    assert 40 * 2 * 4 * 10 < found.tokens < 40 * 2 * 4 * 32


def test_in_free_text_the_steps_that_sample_are_counted_and_not_run(a_second_a_unit, monkeypatch):
    monkeypatch.setattr(map_steps, "path_samples", None)
    settings = {"problems": 40, "samples": 4, "max_new_tokens": 100, "probes": "map,ranks"}
    found = entrance_lens.forecast("organism:think-base", "organism:think-rl", **settings)
    one_draw = found.by_probe["samples"] / 2
    assert found.by_probe["map"] == pytest.approx(4 * one_draw)
    assert found.by_probe["ranks"] == pytest.approx(12 * one_draw)


def test_on_the_gpu_itself_the_budget_comes_from_what_the_driver_reports_as_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (79 * 2**30, 80 * 2**30))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    assert default_bytes(torch.device("cuda"), 2 * 2 * 7.62e9) == pytest.approx(13.6e9, rel=0.01)


@pytest.fixture
def plan_math_500(tmp_path, monkeypatch, capsys):
    """The paper's study file, with folders that have Qwen2.5-7B's shape and none of its weights."""
    shape = {"hidden_size": 3584, "intermediate_size": 18_944, "num_attention_heads": 28, "num_key_value_heads": 4}
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    (tmp_path / "problems.jsonl").write_text(json.dumps({"problem": "What is 1 + 1?", "answer": "2"}))

    def plan(*flags, blocks=28, **keys):
        config = transformers.Qwen2Config(**shape, num_hidden_layers=blocks, vocab_size=152_064, dtype="bfloat16")
        for name in ("base", "rl"):
            config.save_pretrained(tmp_path / name)
            tokenizer.save_pretrained(tmp_path / name)
            save_file({name: torch.ones(1)}, tmp_path / name / "model.safetensors")
        keys |= {"extends": str(MATH_500), "base": "base", "rl": "rl", "problems": "problems.jsonl", "device": "cpu"}
        (tmp_path / "study.toml").write_text("".join(f"{key} = {json.dumps(own)}\n" for key, own in keys.items()))
        with pytest.raises(SystemExit) as stop:
            main(["run", str(tmp_path / "study.toml"), "--dry-run", *flags])
        printed = capsys.readouterr()
        assert stop.value.code == 0, printed.err
        return printed.out

    return plan


def test_a_plan_on_a_cpu_says_how_many_samples_a_gpu_would_hold(plan_math_500):
    """(78 GiB - 2 x 15.23 GB) / 4 is 13.3 GB. A row takes 57 kB a token, and 2.4 MB for its logits."""
    plan = plan_math_500()
    assert "model: 7,615,616,512 parameters" in plan and "for the time, ask on the GPU" in plan
    assert "on an idle 80 GiB GPU they would be 217 of 1,000 tokens, 14 of 16,000 tokens" in plan
    assert "they would be 654 of 1,000 tokens" in plan_math_500("--memory", "40")
    assert "they would be 47 of 1,000 tokens" in plan_math_500(dtype="float32")


def test_a_plan_says_when_a_pair_exceeds_the_gpu(plan_math_500):
    assert "they would be none, since" in plan_math_500(blocks=100)
    assert "they would be none, since" in plan_math_500("--memory", "60")
