"""Runs that are killed, run out of disk, lose a worker or meet another run end with the same tables."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

from entrance_lens import InputError, compare, open_run
from entrance_lens.models.codec import Codec
from entrance_lens.runs.work import SoFar, remove_damaged
from entrance_lens.studies import api, resolve
from entrance_lens.studies.study import Study

SETTINGS = {"problems": 6, "samples": 4, "probes": "access,likelihood", "device": "cpu", "threads": 1}


def run(out, **changes):
    study = Study.parse({"base": "organism:base", "rl": "organism:rl", "out": out} | SETTINGS | changes, "test")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("entrance_lens.report.writing.write_report", lambda *_, **__: None)  # Only tables are compared.
        return api.execute(study, figures=False)


def started(out):
    """A forked process has everything imported."""
    (child := multiprocessing.get_context("fork").Process(target=run, args=(out,), daemon=True)).start()
    return child


@pytest.fixture(scope="module", autouse=True)
def small_units():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(resolve.PROBLEMS_PER_UNIT, "small", 1)
        yield


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, small_units):
    return run(tmp_path_factory.mktemp("whole"))


def assert_same(folder, undisturbed):
    found = open_run(folder)
    assert found.tables == undisturbed.tables and found.manifest["threads"] == 1
    for name in found.tables:
        pd.testing.assert_frame_equal(found.table(name), undisturbed.table(name), check_exact=True)


def entries(folder):
    return sum(len(files) for _, _, files in os.walk(folder))


def parts(folder):
    return len(list(folder.glob("parts/[!.]*")))


def test_twenty_kills_at_random_moments(tmp_path, undisturbed):
    """Each comes a few milliseconds after something new appears, in one of the phases of a run."""
    rng, kills, folders = random.Random(0), 0, 0
    while kills < 20:
        out = tmp_path / str(folders)
        child, seen = started(out), entries(out)
        seen += rng.choice([0, 0, 3, 8, 20, 30])
        while child.is_alive() and entries(out) <= seen and not (out / "tables").exists():
            time.sleep(0.002)
        time.sleep(rng.random() * 0.03)
        child.kill()
        child.join()
        kills += child.exitcode == -signal.SIGKILL
        if (out / "tables").exists() or kills == 20:
            run(out)
            assert_same(out, undisturbed)
            folders += 1


def test_a_full_disk(tmp_path, undisturbed, monkeypatch):
    """A limit on the size of files makes writes fail halfway, as a full disk does."""
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # under the limit, Python would keep a truncated .pyc
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
    try:
        with pytest.raises(InputError, match="What was finished is kept"):
            run(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert parts(tmp_path) > 0
    run(tmp_path)
    assert_same(tmp_path, undisturbed)


def test_a_second_run_is_kept_out_of_a_folder_in_use(tmp_path, undisturbed):
    child = started(tmp_path)
    while not parts(tmp_path):
        time.sleep(0.005)
    os.kill(child.pid, signal.SIGSTOP)
    try:
        with pytest.raises(InputError, match="Another run is writing"):
            run(tmp_path)
    finally:
        os.kill(child.pid, signal.SIGCONT)
    child.join()
    assert_same(tmp_path, undisturbed)


def test_two_workers_of_which_one_is_killed(tmp_path, undisturbed, capfd):
    killed, over = [], threading.Event()

    def kill_one():
        while not killed and not over.wait(0.01):
            if parts(tmp_path) >= 8:
                for process in psutil.Process().children(recursive=True):
                    if not killed and "_Worker.call" in " ".join(process.cmdline()):
                        killed.append(process.kill())

    (killer := threading.Thread(target=kill_one)).start()
    try:
        run(tmp_path, workers=2, threads=None)
    finally:
        over.set()
        killer.join()
    said = "".join(capfd.readouterr())
    assert killed and "tokens/s" in said and "constructor arguments" not in said
    assert_same(tmp_path, undisturbed)


def test_workers_cannot_take_a_loaded_model(tmp_path, llama):
    with pytest.raises(InputError, match="Each worker loads saved checkpoints"):
        compare(llama.base.name, llama.rl.model, out=tmp_path, workers=1)


@pytest.mark.parametrize("damage", ["lost", "cut off", "lost, with no checksums"])
def test_a_damaged_part_is_done_again(tmp_path, undisturbed, monkeypatch, damage):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(SoFar, "finish", lambda _: 1 / 0)
        run(tmp_path)
    table = sorted(tmp_path.glob("parts/*/samples.parquet"))[3]
    table.write_bytes(table.read_bytes()[:100]) if damage == "cut off" else table.unlink()
    for checksums in tmp_path.glob("parts/*/checksums.json") if "checksums" in damage else ():
        checksums.unlink()
    run(tmp_path)
    assert_same(tmp_path, undisturbed)


def test_a_run_does_not_go_on_under_other_prompts(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(SoFar, "finish", lambda _: 1 / 0)
        run(tmp_path, probes="samples")
    rendered = Codec.prompt_text
    monkeypatch.setattr(Codec, "prompt_text", lambda *arguments: f"use {rendered(*arguments)}")
    with pytest.raises(InputError, match="begun with other prompts"):
        run(tmp_path, probes="samples")
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["prompts"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    for part in tmp_path.glob("parts/problems-*"):  # As released, a part has no record of its work.
        (part / "work.json").unlink()
    with pytest.raises(InputError, match="begun with other prompts"):
        run(tmp_path, probes="samples")


@pytest.mark.parametrize("path", ["checkpoints", "problems", "study.unit", "study.samples"])
def test_a_manifest_that_lost_a_key_is_named(tmp_path, undisturbed, path):
    folder = shutil.copytree(undisturbed.folder, tmp_path / "run")
    manifest = json.loads((folder / "manifest.json").read_text())
    outer, _, key = path.rpartition(".")
    del (manifest[outer] if outer else manifest)[key]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=f"manifest.json lacks the key '{key}'"):
        api.rebuild_report(folder)


def test_a_released_part_that_lost_a_table_is_found(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run-v1-free", tmp_path / "run")
    part = next(folder.glob("parts/*/samples.parquet")).parent
    twin = shutil.copytree(part, part.with_name(part.name[:-1] + "9"))
    (twin / "samples.parquet").unlink()
    assert remove_damaged(folder) == 1 and part.exists() and not twin.exists()
