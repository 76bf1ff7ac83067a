"""After an edit to the user's code or to a checkpoint, a run gives a fresh run's results or refuses to go on."""

import hashlib
import json
import os
import random
import shutil
import subprocess
import sys

import pytest

import entrance_lens as el
from entrance_lens import InputError
from entrance_lens.fingerprints import code_fingerprint
from entrance_lens.user_code import defined_in_file

SMALL = {"problems": 2, "samples": 4, "probes": "samples", "max_new_tokens": 24, "figures": False}
TASK = """
import os, pathlib, grader
class Mine:
    entrance = r"\\d+ ([-+*/])"
    _SHORTEST = 0
    def generate(self, rng):
        return {"problem": f"use 1 2 3 {rng.randint(4, 9)} make {rng.randint(1, 30)} :"}
    def correct(self, row, completion):
        limit = int(pathlib.Path(__file__).with_name("limit.txt").read_text())
        return grader.check(completion) and limit > len(completion) >= self._SHORTEST and "STRICT" not in os.environ
"""


def study(out, base="organism:base", rl="organism:rl", **settings):
    return el.compare(base, rl, out=out, **SMALL | settings)


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(autouse=True)
def imports_restored(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("begun")
    (folder / "task.py").write_text(TASK)
    (folder / "grader.py").write_text("def check(completion): return 1 > 0")
    (folder / "limit.txt").write_text("999")
    assert study(folder / "run", task=f"{folder}/task.py:Mine").table("samples")["correct"].any()
    return folder


@pytest.fixture
def project(begun, tmp_path):
    """A run with the files of its task, moved to another place."""
    return shutil.copytree(begun, tmp_path / "project")


def grow(project):
    return study(project / "run", task=f"{project}/task.py:Mine", problems=3)


@pytest.mark.parametrize(
    ("file", "old", "new"), [("task.py", "T = 0", "T = 999"), ("grader.py", ">", "<"), ("limit.txt", "999", "1")]
)
def test_a_run_does_not_grow_after_an_edit_to_its_task(project, file, old, new):
    el.load_task(f"{project}/task.py:Mine")  # So that this process has seen the earlier text.
    replace_in(project / file, old, new)
    with pytest.raises(InputError, match="holds another study"):
        grow(project)


def test_a_change_that_no_file_shows_is_found_by_judging_stored_samples_again(project, monkeypatch):
    monkeypatch.setenv("STRICT", "1")
    with pytest.raises(InputError, match="its task judged the completion"):
        grow(project)


def test_a_run_grows_after_an_edit_that_its_task_does_not_read(project):
    replace_in(project / "task.py", "class Mine", "UNRELATED = 1\nclass Mine")
    assert len(grow(project).table("problems")) == 3


def test_a_task_that_failed_can_be_mended_and_run_again(project):
    shutil.rmtree(project / "run")
    replace_in(project / "grader.py", "1 > 0", "1 / 0")
    with pytest.raises(InputError, match=r"ZeroDivisionError.*grader\.py, line 1"):
        grow(project)
    replace_in(project / "grader.py", "1 / 0", "1 > 0")
    assert grow(project).table("samples")["correct"].any()


def test_a_run_of_the_first_releases_grows_unless_its_task_now_judges_otherwise(project, monkeypatch):
    """Those recorded the weights' fingerprint alone, the checksum of the task's one file, and a shorter `task_code`."""
    stored = el.open_run(project / "run").manifest["study"]
    checksum = hashlib.sha256(TASK.encode()).hexdigest()[:12]
    replace_in(project / "run" / "manifest.json", stored["task"], f"Mine ({checksum})")
    replace_in(project / "run" / "manifest.json", stored["task_code"], "0" * 12)
    for fingerprint in stored["weights"].values():
        replace_in(project / "run" / "manifest.json", fingerprint, fingerprint[:64])
        replace_in(project / "run" / "work.json", fingerprint, fingerprint[:64])
    with monkeypatch.context() as patch, pytest.raises(InputError, match="its task judged the completion"):
        patch.setenv("STRICT", "1")
        grow(project)
    grown = grow(project)
    assert len(grown.table("problems")) == 3
    assert not (project / "run" / "parts").exists()  # Work that was not taken up would be left there.
    assert all(entry["settings"] for entry in grown.manifest["checkpoints"])


class Remembering:
    entrance = r"\d+ ([-+*/])"

    def __init__(self, shortest, doubt=0.0):
        self._shortest, self._doubt, self._seen = shortest, doubt, {}

    def generate(self, rng):
        self._seen[len(self._seen)] = None
        return {"problem": f"use 1 2 3 {rng.randint(4, 9)} make {rng.randint(1, 30)} :"}

    def correct(self, row, completion):
        self._seen[completion] = None
        return len(completion) >= self._shortest and random.random() >= self._doubt


def test_an_object_may_fill_a_cache_and_doubt_its_verdicts_but_not_be_changed(tmp_path):
    random.seed(0)
    task = Remembering(0, doubt=0.5)
    study(tmp_path, task=task)
    assert len(study(tmp_path, task=task, problems=3).table("problems")) == 3
    task._shortest = 1
    with pytest.raises(InputError, match="holds another study"):
        study(tmp_path, task=task, problems=4)


def test_a_probe_is_measured_again_after_an_edit_to_a_librarys_object_that_it_reads(tmp_path):
    (tmp_path / "cold.py").write_text(
        "import entrance_lens as el\nSAMPLING = el.hooks.Sampling(temperature=0.1)\n"
        "P = el.Probe('mine', lambda batch: [{'problem': c.key, 't': SAMPLING.temperature} for c in batch.cases])"
    )
    study(tmp_path / "run", probes=f"{tmp_path}/cold.py:P")
    replace_in(tmp_path / "cold.py", "0.1", "2.0")
    assert set(study(tmp_path / "run", probes=f"{tmp_path}/cold.py:P").table("mine")["t"]) == {2.0}


READERS = {
    "fraction": "from fractions import Fraction\nX = Fraction(1, @)\ndef f(): return X",
    "private": "class T:\n    def __init__(self, n): self._n = n\nf = T(@)",
    "slots": "class T:\n    __slots__ = ('n',)\nf = T()\nf.n = @",
    "closure": "def make(n): return lambda: n\nf = make([{'a', 'b', 'c', @}])",
    "tensor": "import torch\nX = torch.ones(2000).bfloat16()\nX[999] = @\ndef f(): return X",
    "table": "import pandas\nX = pandas.DataFrame({'a': ['x', '@']})\ndef f(): return X",
    "cached": "import functools\ng = functools.cache(lambda: @)\ndef f(): return g()",
    "decorated": "import torch\nf = torch.no_grad()(lambda: @)",
    "property": "class T:\n    p = property(lambda self: @)\nf = T()",
    "enum": "import enum\nclass E(enum.Enum):\n    A = @\ndef f(): return E.A",
    "pydantic": "import pydantic\nclass M(pydantic.BaseModel):\n    n: int = @\ndef f(): return M()",
    "kept hash": "import types\nf = types.SimpleNamespace(n=@, _hash=hash('text'))",
    "by name": "X = @\ndef f(): return globals()['X']",
    "beside a lock": "import threading, types\nf = types.SimpleNamespace(lock=threading.Lock(), n=@)",
    "imported": "from helper import g\ndef f(): return g()",
    "imported late": "def f():\n    import helper\n    return helper.g()",
    "opened": "import pathlib\ndef f(): return pathlib.Path(__file__).with_name('data.txt').read_text()",
}


def written(folder, code, number):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(code.replace("@", str(number)))
    (folder / "helper.py").write_text("import deeper\ndef g(): return deeper.N")
    (folder / "deeper.py").write_text(f"N = {number}")
    (folder / "data.txt").write_text(str(number))
    return f"{folder}/mine.py:f"


@pytest.mark.parametrize("kind", READERS)
def test_a_fingerprint_changes_with_whatever_the_code_reads_and_not_with_its_place(tmp_path, kind):
    first, moved, edited = (
        code_fingerprint(defined_in_file(written(tmp_path / place, READERS[kind], number)))
        for place, number in (("here", 2), ("there", 2), ("there", 3))
    )
    assert first == moved != edited


def test_a_fingerprint_is_the_same_in_another_process(tmp_path):
    kinds = [kind for kind, code in READERS.items() if "torch" not in code]  # Importing it takes seconds.
    names = [written(tmp_path / kind, READERS[kind], 2) for kind in kinds]
    code = (
        "import sys; from entrance_lens import fingerprints, user_code; "
        "print(*(fingerprints.code_fingerprint(user_code.defined_in_file(n)) for n in sys.argv[1:]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, *names], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert printed.decode().split() == [code_fingerprint(defined_in_file(name)) for name in names]


def test_a_file_that_fails_as_it_runs_is_named(tmp_path):
    (tmp_path / "task.py").write_text("\nimport no_such_module")
    with pytest.raises(InputError, match=r"task.py raised ModuleNotFoundError.*line 2"):
        el.load_task(f"{tmp_path}/task.py:Mine")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("file", "change"), [("config.json", {"rms_norm_eps": 0.5}), ("generation_config.json", {"eos_token_id": [0, 7]})]
)
def test_a_run_does_not_grow_after_an_edit_to_what_defines_a_checkpoint(llama, tmp_path, file, change):
    rl = shutil.copytree(llama.rl.name, tmp_path / "rl")
    study(tmp_path / "run", llama.base.name, rl, max_new_tokens=2)
    edit_json(rl / "config.json", transformers_version="5.0.0", use_cache=False)
    study(tmp_path / "run", llama.base.name, rl, max_new_tokens=2)
    edit_json(rl / file, **change)
    with pytest.raises(InputError, match=r"under another config\.json"):
        study(tmp_path / "run", llama.base.name, rl, max_new_tokens=2, problems=3)


def test_checkpoints_that_differ_in_their_config_alone_are_each_sampled(llama, tmp_path):
    rl = shutil.copytree(llama.base.name, tmp_path / "rl")
    edit_json(rl / "config.json", rms_norm_eps=5.0)
    samples = study(tmp_path / "run", llama.base.name, rl, max_new_tokens=4).table("samples")
    by_checkpoint = samples.groupby("checkpoint")["completion"].agg(list)
    assert by_checkpoint["base"] != by_checkpoint["rl"]
