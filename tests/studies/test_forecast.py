"""What --dry-run foresees. No test here depends on the machine's speed."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tiny import byte_tokenizer

import entrance_lens
from entrance_lens.cli import main
from entrance_lens.engine.budget import Costs, default_bytes
from entrance_lens.probes.layers import metrics, shapley, sweeps
from entrance_lens.studies.planning import forecast
from entrance_lens.studies.planning.timing import Seconds, Trial
from entrance_lens.studies.resolve import resolve
from entrance_lens.studies.study import Study

MATH_500 = Path(__file__).parents[2] / "studies/paper/math-math500.toml"


def test_a_few_long_samples_raise_the_forecast_of_the_same_tokens(monkeypatch):
    """A step takes a second, whatever its rows. 64 samples of 50 tokens on average need 100 steps, or 800."""
    monkeypatch.setattr(forecast, "time_a_token", lambda _, __, rows: Seconds(1 / rows, 0))
    seconds, pair = [], ("organism:think-base", "organism:think-rl")
    for longest in (100, 800):
        monkeypatch.setattr(forecast, "try_samples", lambda *_, longest=longest: Trial(50, longest))
        found = entrance_lens.forecast(*pair, problems=8, samples=8, probes="samples", max_new_tokens=800)
        seconds.append(found.by_probe["samples"])
    assert seconds == pytest.approx([2 * 100, 2 * 800], rel=0.05)


def test_the_layer_probes_are_forecast_by_the_tokens_that_they_compute(monkeypatch):
    monkeypatch.setattr(forecast, "time_a_token", lambda *_: Seconds(sampled=0, scored=1))
    probes = ("sweeps", "heads", "shapley")
    resolved = resolve(Study(base="organism:base", rl=("organism:rl",), problems=2, probes=probes))
    foreseen, pair = forecast.forecast(resolved), [resolved.load(label) for label in resolved.sources]

    products, linear = [], torch.nn.Linear.forward
    each = sum(own.weight.numel() for own in pair[0].model.modules() if isinstance(own, torch.nn.Linear))
    monkeypatch.setattr(
        torch.nn.Linear, "forward", lambda self, x: products.append(x.numel() * self.out_features) or linear(self, x)
    )
    given = (*pair, resolved.cases(), metrics.PASS_AT_1, resolved.sampling)
    for name, probe, more in [
        ("sweeps", sweeps.sweep, [sweeps.interventions(0.5)]),
        ("heads", sweeps.sweep_heads, []),
        ("shapley", shapley.shapley, []),
    ]:
        products.clear()
        probe(*given, *more)
        assert sum(products) / each == pytest.approx(foreseen.by_probe[name], rel=0.15), name


def test_an_80_gib_card_holds_200_rows_of_1000_tokens_beside_a_7b_pair(monkeypatch):
    """On the GPU itself, where the budget comes from what the driver reports as free."""
    shape = {"hidden_size": 3584, "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
    costs, card = Costs(transformers.Qwen2Config(**shape, vocab_size=152_064), itemsize=2), torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (79 * 2**30, 80 * 2**30))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    room = forecast._sampling_room(costs, card, default_bytes(card, 2 * 2 * 7.62e9), 16_000)
    assert (room.rows_of(1000), room.rows_of(16_000)) == (222, 14)


@pytest.fixture
def plan_math_500(tmp_path, monkeypatch, capsys):
    """The paper's study file, with folders that have Qwen2.5-7B's shape and none of its weights."""
    monkeypatch.setattr(forecast, "time_a_token", lambda *_: Seconds(1e-3, 1e-3))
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
    assert "model: 7,615,616,512 parameters" in plan
    assert "on an idle 80 GiB GPU they would be 217 of 1,000 tokens, 14 of 16,000 tokens" in plan
    assert "they would be 654 of 1,000 tokens" in plan_math_500("--memory", "40")
    assert "they would be 47 of 1,000 tokens" in plan_math_500(dtype="float32")


def test_a_plan_says_when_a_pair_exceeds_the_gpu(plan_math_500):
    assert "they would be none, since" in plan_math_500(blocks=100)
    assert "they would be none, since" in plan_math_500("--memory", "60")
