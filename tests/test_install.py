"""The wheel holds the whole package, and the README's commands run from it, outside the checkout and with no extra."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SMALLER = {
    "compare": "--problems 2 --samples 2 --probes access",
    "repair": "--problems 45 --samples 32 --unit family --margin 1",
}
SCRIPT = """
import json, sys
sys.modules.update(dict.fromkeys(["trl", "ray", "nnsight", "transformer_lens"]))
import entrance_lens.cli
from entrance_lens.studies import repair_search as search
search.STRENGTHS_TRIED[True], search.RANKS = 1, (1,)
assert entrance_lens.__file__.startswith(sys.argv[1])
for command in json.loads(sys.argv[2]):
    try:
        entrance_lens.cli.main(command)
    except SystemExit as stop:
        print("exit", command[0], stop.code)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(
        ROOT / "entrance_lens", folder / "source" / "entrance_lens", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", folder / "source"]
    subprocess.run(build, cwd=folder, check=True)
    return zipfile.ZipFile(next(folder.glob("*.whl")))


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = (path for path in (ROOT / "entrance_lens").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert {path.relative_to(ROOT).as_posix() for path in files} <= set(wheel.namelist())


def test_the_readmes_commands_run_from_the_wheel(wheel, tmp_path):
    wheel.extractall(site := tmp_path / "site")
    (tmp_path / "completions.jsonl").write_text('{"numbers": [2, 3, 4], "target": 9, "completion": "2+3+4"}')
    shutil.copytree(ROOT / "studies" / "real-pair" / "run", tmp_path / "studies" / "real-pair" / "run")
    lines = re.findall(r"^entrance-lens (.*)", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    commands = [shlex.split(line.replace("BASE RL", "organism:base organism:rl"), comments=True) for line in lines]
    commands = [[*words, *SMALLER.get(words[0], "").split()] for words in commands] + [["train", "grpo", "--out", "x"]]
    arguments = [sys.executable, "-c", SCRIPT, site, json.dumps(commands)]
    settings = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(arguments, cwd=tmp_path, env=settings, capture_output=True, text=True, check=True)
    codes = re.findall(r"^exit (\w+) (\d)", done.stdout, re.MULTILINE)
    assert len(codes) == len(commands) > 3, done.stderr
    assert all(code == "0" for _, code in codes[:-1]), done.stderr
    assert codes[-1] == ("train", "2") and "needs the training extra" in done.stderr
    assert (tmp_path / "repaired" / "repair.json").is_file()
    assert (tmp_path / "runs" / "mine" / "report.html").is_file()
