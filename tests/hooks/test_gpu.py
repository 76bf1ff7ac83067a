"""The same numbers on a GPU as on the CPU."""

import numpy as np
import pytest
import tiny
import torch
from tiny import SAMPLING

from entrance_lens import Countdown, compare, load_checkpoint, load_format
from entrance_lens.hooks import ENTRANCE, ActivationPatch, ModuleSwap, Site, Tree, WeightBlend, branches, sample, score
from entrance_lens.measuring.cases import Case
from entrance_lens.tasks.countdown.puzzles import held_out

pytestmark = pytest.mark.gpu


def edits(pair):
    return [
        WeightBlend(pair.base, branches([0]), 0.5),
        ModuleSwap(pair.base, branches([1]), ENTRANCE),
        ActivationPatch(pair.base, [Site("head", 2, 1)]),
    ]


@pytest.mark.parametrize("family", tiny.CONFIGS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.25)])
def test_gpu_samples_have_the_probabilities_that_the_cpu_gives_them(pair_of, family, dtype, tolerance):
    gpu, cpu = pair_of(family, "cuda", dtype), pair_of(family)
    for prompt, group in zip(gpu.prompts, sample(gpu.rl, gpu.prompts, 16, SAMPLING, edits=edits(gpu)), strict=True):
        tree = Tree(prompt, [one.ids for one in group])
        drawn = torch.as_tensor(np.concatenate([one.logprobs for one in group]))
        for pair in (gpu, cpu):
            (scored,) = score(pair.rl, [tree], SAMPLING, edits=edits(pair))
            torch.testing.assert_close(scored.token_logprobs[tree.written], drawn, atol=tolerance, rtol=0)


def test_a_pair_spread_over_two_devices_gives_the_same_scores(llama):
    second = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
    spread = tiny.Pair(*(load_checkpoint(c.name, device_map=f"cuda:0,{second}") for c in (llama.base, llama.rl)))
    assert len({weight.device for weight in spread.rl.model.parameters()}) == 2
    ours, theirs = (score(pair.rl, llama.trees, SAMPLING, edits=edits(pair)) for pair in (spread, llama))
    torch.testing.assert_close([s.logprobs for s in ours], [s.logprobs for s in theirs], atol=1e-3, rtol=0)
    assert len(sample(spread.rl, llama.prompts, 4, SAMPLING, edits=edits(spread))) == 4


def test_a_study_gives_the_same_attribution_on_both_devices(tmp_path):
    settings = {"problems": 24, "samples": 32, "attribute": "coverage", "save_residuals": True}
    gpu, cpu = (
        compare("organism:base", "organism:rl", out=tmp_path / device, device=device, **settings).summary["attribution"]
        for device in ("cuda", "cpu")
    )
    assert gpu["blocks"] == pytest.approx(cpu["blocks"], abs=1e-4)


def test_running_out_of_gpu_memory_halves_the_batches_and_keeps_the_scores(capsys):
    rl, task = load_checkpoint("organism:rl", device="cuda"), Countdown(load_format("steps"))
    trees = [Case(task, problem, rl.codec).solution_tree for problem in held_out(task, 200, seed=0)]
    whole = score(rl, trees, task.format.sampling)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 60e6) / total)
    try:
        halved = score(rl, trees, task.format.sampling)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "batches are halved" in capsys.readouterr().err
    torch.testing.assert_close([s.logprobs for s in halved], [s.logprobs for s in whole], atol=1e-3, rtol=0)
