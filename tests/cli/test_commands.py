import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import entrance_lens
from entrance_lens.cli import main
from entrance_lens.studies import forecast

ON_THE_HUB = ("smollm2", "real-pair")
STUDIES = sorted((Path(__file__).parents[2] / "studies").glob("*.toml"))


def call(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, *capsys.readouterr()


def test_solve_prints_json_without_loading_torch_or_pandas():
    script = "import sys; sys.modules.update(torch=None, pandas=None); from entrance_lens.cli import main; main()"
    arguments = ["solve", "30", "20", "7", "--target", "43", "--json"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == {"families": ["20+", "20-", "30+", "30-"], "solutions": 5, "distinct": 1}


@pytest.mark.parametrize("own", [{}, {"OMP_WAIT_POLICY": "ACTIVE"}])
def test_threads_spin_briefly_unless_the_user_has_a_policy(capsys, monkeypatch, own):
    monkeypatch.setattr(os, "environ", dict(own))
    assert call(capsys, "--help")[0] == 0
    assert os.environ == (own or {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"})


def test_a_dry_run_prints_the_plan_and_writes_nothing(capsys, tmp_path):
    arguments = ["organism:base", "organism:rl", "--top-p", "0.8", "--problems", "2", "--probes", "Sweeps"]
    code, out, _ = call(capsys, "compare", *arguments, "--dry-run", "--out", tmp_path / "out")
    assert code == 0
    assert "format: steps (the default" in out
    assert "top-p 0.8" in out
    assert "probes: samples, access, sweeps" in out
    assert re.search(r"forecast: about [0-9,]+ tokens and [0-9.]+ min; peak memory at most 1.[0-9]+ GB", out)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("study", [path for path in STUDIES if path.stem not in ON_THE_HUB], ids=lambda p: p.name)
def test_the_shipped_study_files_resolve(capsys, study, monkeypatch):
    monkeypatch.setattr(forecast, "TRIAL_PARAMETERS", 0)
    assert call(capsys, "run", study, "--dry-run")[0] == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare {tmp}/absent organism:rl --out {tmp}/out", "was not found"),
        ("compare organism:bass organism:rl --out {tmp}/out", "They are: organism:base"),
        ("compare organism:base {llama} --out {tmp}/out", "cannot be compared: num_hidden_layers is 6"),
        ("run {tmp}/typo.toml --out {tmp}/out", "unknown key 'sampels'. Did you mean 'samples'?"),
        ("run {tmp}/absent.toml", "Cannot read"),
        ("compare {pair} --problems {tmp}/hard.jsonl --out {tmp}/out", "and 1 have no solution"),
        ("compare {pair} --out {tmp}/typo.toml/out", "Cannot write to"),
        ("compare {pair}", "Add --out"),
        ("compare {pair} --samples 0 --out {tmp}/out", "'samples' cannot be 0"),
        ("compare {pair} --temperature nan --out {tmp}/out", "'temperature' cannot be nan"),
        ("compare {pair} --probes lense --out {tmp}/out", "The probes are"),
        ("compare {pair} --format {tmp}/few.toml --out {tmp}/out", "solvable held-out problems were found"),
        ("compare {pair} --format think --out {tmp}/out", "has no token for"),
        ("compare {pair} --format stops --out {tmp}/out", "No format is called 'stops'"),
        ("compare {pair} --device abacus --out {tmp}/out", "The device 'abacus' is not available"),
        ("compare {pair} --task math --out {tmp}/out", "This task generates no problems"),
        ("compare {pair} --probes map --out {tmp}/out", "needs free reasoning"),
        ("validate --pairs retry --out {tmp}/out", "No pair is called 'retry'"),
        ("report {tmp}", "not a run folder"),
        ("solve 1 2 3 4 5 6 7 8 9 10 11 12 --target 5", "2 to 6 numbers"),
        ("compare {pair} --device cpu --device-map auto --out {tmp}/out", "and not both"),
        ("compare {pair} --memory 0 --out {tmp}/out", "'memory' cannot be 0"),
        ("train grpo --steps 3 --out {tmp}/out", "multiple of reuse"),
        ("train thicket --steps 6 --out {tmp}/out", "so that the budgets are equal"),
        ("train calibration --format steps --out {tmp}/out", "has neither"),
        ("train sft --task math --out {tmp}/out", "Name a `teacher`"),
        ("train organsim --out {tmp}/out", "No recipe is called"),
    ],
)
def test_a_mistake_gives_one_message_and_exit_2(capsys, tmp_path, llama, command, message):
    (tmp_path / "typo.toml").write_text('base = "organism:base"\nrl = "organism:rl"\nsampels = 3')
    (tmp_path / "hard.jsonl").write_text('{"numbers": [1, 1, 1, 1], "target": 30}')
    (tmp_path / "few.toml").write_text('extends = "steps"\n[problems]\nnumbers = [1, 2]')
    capsys.readouterr()
    line = command.format(tmp=tmp_path, llama=llama.rl.name, pair="organism:base organism:rl")
    code, out, error = call(capsys, *line.split())
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not (tmp_path / "out").exists()


def test_the_version_and_the_public_names_can_be_asked_for(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"entrance-lens {metadata.version('entrance-lens')}\n"
    assert set(entrance_lens.__all__) <= set(dir(entrance_lens))
