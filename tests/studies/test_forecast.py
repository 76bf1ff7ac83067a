"""What --dry-run foresees. No test here depends on the machine's speed."""

import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tiny import byte_tokenizer

import entrance_lens
from entrance_lens.cli import main
from entrance_lens.probes.layer_map import map_steps
from entrance_lens.studies import forecast

MATH_500 = Path(__file__).parents[2] / "studies/paper/math-math500.toml"
SIZES_7B = {"hidden_size": 3584, "intermediate_size": 18_944, "num_attention_heads": 28, "num_key_value_heads": 4}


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


@pytest.fixture
def plan_math_500(tmp_path, monkeypatch, capsys):
    """The paper's study file, with folders that have Qwen2.5-7B's shape and none of its weights."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    (tmp_path / "problems.jsonl").write_text(json.dumps({"problem": "What is 1 + 1?", "answer": "2"}))

    def plan(*flags, blocks=28, sizes=SIZES_7B, status=0, **keys):
        config = transformers.Qwen2Config(**sizes, num_hidden_layers=blocks, vocab_size=152_064, dtype="bfloat16")
        for name in ("base", "rl"):
            config.save_pretrained(tmp_path / name)
            tokenizer.save_pretrained(tmp_path / name)
            save_file({name: torch.ones(1)}, tmp_path / name / "model.safetensors")
        keys |= {"extends": str(MATH_500), "base": "base", "rl": "rl", "problems": "problems.jsonl", "device": "cpu"}
        (tmp_path / "study.toml").write_text("".join(f"{key} = {json.dumps(own)}\n" for key, own in keys.items()))
        with pytest.raises(SystemExit) as stop:
            main(["run", str(tmp_path / "study.toml"), "--dry-run", *flags])
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.out + printed.err

    return plan


def rows_on_a_card(plan):
    return int(re.search(r"80 GiB GPU they would be ([0-9]+) of 2,000 tokens", plan)[1])


def test_a_7b_pair_has_250_rows_of_2000_tokens_beside_a_whole_blend(plan_math_500):
    """(78 GiB - 3 x 15.23 GB) x 0.8 is 30.4 GB. A row takes 57 kB a token, and 2.4 MB for its logits."""
    plan = plan_math_500()
    assert "model: 7,615,616,512 parameters" in plan and "for the time, ask on the GPU" in plan
    assert rows_on_a_card(plan) == 257
    assert rows_on_a_card(plan_math_500("--memory", "12")) == 101


def test_a_14b_pair_fits_one_card(plan_math_500):
    sizes = {"hidden_size": 5120, "intermediate_size": 13_824, "num_attention_heads": 40, "num_key_value_heads": 8}
    plan = plan_math_500(blocks=48, sizes=sizes)
    assert "model: 14,770,033,664 parameters" in plan and rows_on_a_card(plan) == 43


def test_a_study_that_fits_nowhere_is_refused(plan_math_500):
    sizes = SIZES_7B | {"intermediate_size": 3_000_000}
    assert "This study does not fit" in plan_math_500(sizes=sizes, status=2)
