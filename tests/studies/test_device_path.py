"""Every probe on a stand-in accelerator, which refuses what CUDA refuses. It needs a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from entrance_lens.probes.built_in import PROBE_NAMES

PROGRAM = """
import json, sys
from pathlib import Path

import standin
import peft
import tiny
import pytest

import entrance_lens as el
from conftest import use_few_strengths
from entrance_lens.engine import plan
from entrance_lens.engine.slopes import PointOnPath, Written
from entrance_lens.probes.tokens import token_measure

folder = sys.argv[1]
patch = pytest.MonkeyPatch()
use_few_strengths(patch)
patch.setitem(token_measure.DOSES, True, token_measure.DOSES[False])
tiny.draw_only(patch)
common = {"device": "standin", "dtype": "bfloat16", "samples": 4}
exact = {"problems": 2, "probes": "all", "save_residuals": True}
exact = el.compare("organism:base", "organism:rl", out=f"{folder}/exact", **common | exact)
patch.setattr(plan, "free_bytes", lambda device: 0)
free = {"problems": 3, "samples": 8, "max_new_tokens": 36, "traces": 2, "probes": "default,map,windows,heads"}
free = el.compare("organism:think-base", "organism:think-rl", out=f"{folder}/free", **common | free)


for number in range(2):
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(el.load_checkpoint("organism:base").model, lora).save_pretrained(f"{folder}/thicket/{number}")
Path(f"{folder}/thicket/thicket.json").write_text('{"members": ["0", "1"]}')
Path(f"{folder}/sure.toml").write_text('extends = "steps"\\nconfidence = true\\nstop = " ;"')
of_votes = {"problems": 1, "probes": "members,confidence", "format": f"{folder}/sure.toml"}
votes = el.compare("organism:base", f"{folder}/thicket", out=f"{folder}/votes", **of_votes, **common)


def drawn_and_slopes(family, **place):
    models = (tiny.random_model(family, seed, enable_moe_block=False) for seed in (0, 1))
    base, rl = (el.load_checkpoint(model, tokenizer=tiny.byte_tokenizer(), **place) for model in models)
    sampling = el.hooks.Sampling(max_new_tokens=4)
    halved = el.hooks.Hook(lambda values, _: values / 2, el.hooks.Site("neurons", rl.network.blocks - 1))
    point = PointOnPath(rl, base, 0.5)
    prompts = [el.hooks.as_prompt(text, rl) for text in ("1 + 2", "3")]
    drawn = el.hooks.sample(rl, prompts, 2, sampling, edits=[*point.edits(2), halved])
    (slopes,) = point.slopes_of_samples([Written(prompts[0], drawn[0][0].ids)], sampling)
    return [*drawn[1][1].logprobs.tolist(), *slopes.by_role.sum(axis=1).tolist()]


places = ({"device": "cpu"}, {"device_map": "standin:0,standin:1"})
families = ("llama", "qwen3_5_text", "gemma4_text")
spread = [[drawn_and_slopes(family, **place) for place in places] for family in families]

vocabulary = el.load_checkpoint("organism:rl").model.config.vocab_size
found = {
    "probes": [name for run in (exact, free, votes) for name in run.manifest["study"]["probes"]],
    "skipped": {**exact.manifest.get("skipped", {}), **free.manifest.get("skipped", {})},
    "spread": spread,
    "wide": sorted(place for width, place in standin.WIDTHS if width == vocabulary),
}
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    command = [sys.executable, "-c", PROGRAM, str(tmp_path_factory.mktemp("stand-in"))]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_every_probe_runs_on_the_device(found):
    assert set(PROBE_NAMES) - set(found["probes"]) == set()
    assert found["skipped"] == {}


def test_nothing_as_wide_as_the_vocabulary_goes_to_the_host(found):
    assert found["wide"] == []


def test_a_model_over_two_devices_samples_and_maps_as_on_the_cpu_also_on_its_own_forward_pass(found):
    for on_the_cpu, spread in found["spread"]:
        assert spread == pytest.approx(on_the_cpu, abs=1e-3)
