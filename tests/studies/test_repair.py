import json

import pandas as pd
import pytest
import torch
import transformers

from entrance_lens import Countdown, InputError, Puzzle, load_format
from entrance_lens.analysis.coverage import coverage_curves
from entrance_lens.models.layouts import ORGANISM
from entrance_lens.studies import repair_search
from entrance_lens.studies.repair import repair
from entrance_lens.studies.study import Study

pytestmark = pytest.mark.usefixtures("few_strengths")


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    monkeypatch.setitem(repair_search.STRENGTHS_TRIED, True, 2)


def study(out, base="organism:base", **settings):
    return Study(
        base=base, rl=("organism:rl",), out=str(out), device="cpu", **{"problems": 60, "samples": 32} | settings
    )


def test_plain_generate_reproduces_a_saved_repair(tmp_path):
    result = repair(study(out := tmp_path / "repaired", margin=0.08))
    assert result.confirmed
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    base, rl = (transformers.AutoModelForCausalLM.from_pretrained(ORGANISM / name) for name in ("base", "rl"))
    saved, start, end = (m.model.layers[5].mlp.up_proj.weight for m in (model, rl, base))
    torch.testing.assert_close(saved, start + result.alphas["block 5"] * (end - start))

    keys, task = json.loads((out / "repair.json").read_text())["confirmed_on"], Countdown(load_format("steps"))
    assert len(keys) == 40
    samples, solutions = [], []
    torch.manual_seed(0)
    for key in keys:
        *numbers, _, target = key.split()
        problem = Puzzle(tuple(map(int, numbers)), int(target))
        prompt = tokenizer(task.prompt(problem), return_tensors="pt")
        written = model.generate(**prompt, num_return_sequences=32)[:, prompt["input_ids"].shape[1] :]
        texts = tokenizer.batch_decode(written, skip_special_tokens=True)
        samples += [{"checkpoint": "", "problem": key} | vars(task.judge(problem, text)) for text in texts]
        solutions += [{"problem": key} | vars(solution) for solution in task.solutions(problem)]
    found = coverage_curves(pd.DataFrame(samples), pd.DataFrame(solutions)).query("k == 32")["distinct"].mean()
    reported = result.rows["repair"].coverage
    assert result.rows["RL"].coverage.estimate < found
    assert reported.low < found < reported.high


def test_a_removal_that_beats_the_blend_is_the_repair(tmp_path, monkeypatch):
    little = classmethod(lambda cls, chosen, alpha: cls((0.01,) * len(chosen)))
    monkeypatch.setattr(repair_search.Blend, "of", little)
    result = repair(study(out := tmp_path / "repaired", problems=30, samples=16, margin=1.0))
    assert result.removal == (1, 1.0) and "top 1 singular direction removed" in result.card
    assert result.rows["the best blend"].repair_leads_by.low > 0
    saved, rl = (transformers.AutoModelForCausalLM.from_pretrained(own) for own in (out, ORGANISM / "rl"))
    change = saved.model.layers[5].mlp.up_proj.weight - rl.model.layers[5].mlp.up_proj.weight
    assert torch.linalg.matrix_rank(change, rtol=1e-3) == 1


def test_nothing_is_saved_when_nothing_is_confirmed(tmp_path):
    result = repair(study(tmp_path / "repaired", base="organism:rl", problems=30, samples=4))
    assert not result.confirmed
    assert "Not confirmed" in result.card
    assert list(tmp_path.iterdir()) == []


def test_a_repair_refuses_a_used_folder_and_too_few_problems(tmp_path):
    with pytest.raises(InputError, match="Give 30 or more"):
        repair(study(tmp_path, problems=12))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InputError, match="holds other files"):
        repair(study(tmp_path))
