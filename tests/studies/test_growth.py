"""A finished run takes more probes, problems, samples and checkpoints, and does only what is new."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from entrance_lens import InputError, Probe, compare, open_run
from entrance_lens.measuring import completions
from entrance_lens.studies import comparison
from entrance_lens.studies.runner import Runner

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"problems": 4, "samples": 4, "probes": "access"}


def study(out, rl="organism:rl", base="organism:base", **settings):
    return compare(base, rl, out=out, figures=False, device="cpu", **settings)


@pytest.fixture
def measured(monkeypatch):
    """How many problems each job has been measured on, by its name and checkpoint."""
    counts, work = Counter(), Runner.work

    def counted(runner, unit):
        job = runner._jobs[unit.job]
        counts[job.work.job, job.checkpoint] += len(unit.cases)
        return work(runner, unit)

    monkeypatch.setattr(Runner, "work", counted)
    return counts


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return study(tmp_path_factory.mktemp("small"), **SMALL).folder


@pytest.fixture
def folder(small, tmp_path):
    return shutil.copytree(small, tmp_path / "grown")


def assert_same_tables(grown, fresh):
    assert grown.tables == fresh.tables
    for name in fresh.tables:
        pd.testing.assert_frame_equal(open_run(grown.folder).table(name), fresh.table(name), atol=1e-4, obj=name)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_from_16_problems_and_one_probe_to_24_and_three(tmp_path, measured):
    larger = {"problems": 24, "samples": 8, "probes": "access,likelihood,lens"}
    fresh = study(tmp_path / "fresh", **larger)
    in_a_fresh_run = measured.copy()
    measured.clear()
    study(tmp_path / "grown", problems=16, samples=8, probes="access")
    grown = study(tmp_path / "grown", **larger)
    assert measured == in_a_fresh_run and measured["access", "rl"] == 24
    assert_same_tables(grown, fresh)
    assert grown.summary["findings"] == fresh.summary["findings"]
    assert grown.manifest["study"] == fresh.manifest["study"]
    assert not (grown.folder / "parts").exists()


def test_more_samples_are_drawn_after_those_that_are_stored(folder, tmp_path, measured, monkeypatch):
    drawn, draw = [], completions.draw_samples

    def noted(*given, first=0):
        drawn.append((len(given[1]), first))
        return draw(*given, first=first)

    monkeypatch.setattr(comparison, "draw_samples", noted)
    larger = SMALL | {"samples": 7, "problems": 5}
    grown = study(folder, **larger)
    assert drawn == [(4, 4), (1, 0)] * 2 and measured["access", "rl"] == 1
    assert_same_tables(grown, study(tmp_path / "fresh", **larger))
    assert not (folder / "parts").exists()


def test_checkpoints_go_by_their_weights_whatever_their_labels(tmp_path, measured):
    settings = SMALL | {"probes": "access,residuals"}
    study(tmp_path / "grown", "organism:rl-150", **settings)
    measured.clear()
    trajectory = ["organism:rl-50", "organism:rl-150", "organism:rl"]
    grown = study(tmp_path / "grown", trajectory, **settings)
    assert {label for _, label in measured} == {"rl-1", "rl", None}
    assert_same_tables(grown, study(tmp_path / "fresh", trajectory, **settings))
    assert [part.name.partition("-")[0] for part in grown.folder.glob("parts/*")] == ["residuals"]


def test_free_reasoning_grows_and_what_rests_on_its_samples_is_made_again(tmp_path, measured):
    pair = {"base": "organism:think-base", "rl": "organism:think-rl", "min_solutions": 1, "max_new_tokens": 32}
    study(tmp_path / "grown", **pair, problems=2, samples=4, probes="access")
    larger = {"problems": 3, "samples": 6, "probes": "access,map", "groups": "0-5"}
    grown = study(tmp_path / "grown", **pair, **larger)
    assert measured["access", "rl"] == 2 + 3
    assert_same_tables(grown, study(tmp_path / "fresh", **pair, **larger))


def test_a_margin_changes_verdicts_and_no_table(folder, measured):
    before = files_of(folder / "tables")
    run = study(folder, margin=0.1, **SMALL)
    assert not measured and files_of(folder / "tables") == before
    assert "less than 0.1 of pass@1" in run.summary["claims"]["free_repair"]["rule"]
    assert open_run(folder).manifest["given"]["margin"] == 0.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"temperature": 0.5}, "sampling.temperature is"),
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"alpha": 0.3}, "alpha is"),
        ({"problems": 3}, "it has 4 problems, and this one 3"),
        ({"samples": 3}, "samples is 4 there and 3 here"),
        ({"probes": "lens"}, "it also has the probes access"),
        ({"rl": "organism:rl-50"}, r"weights\.rl is"),
        ({"rl": ["organism:rl"], "base": "organism:rl-50"}, r"weights\.base is"),
    ],
)
def test_a_change_that_would_spoil_or_lose_work_is_refused(folder, change, message):
    before = files_of(folder)
    with pytest.raises(InputError, match=message):
        study(folder, **SMALL | change)
    assert files_of(folder) == before


def test_new_problems_come_after_the_stored_ones(tmp_path):
    rows = ["1 2 3 4,10", "2 3 5 7,17", "1 2 3 5,11"]
    for name, own in {"first": rows[:2], "other": rows[::-1]}.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(["numbers,target", *own]))
    study(tmp_path / "run", problems=tmp_path / "first.csv", samples=2, probes="samples")
    with pytest.raises(InputError, match="new problems must come after them"):
        study(tmp_path / "run", problems=tmp_path / "other.csv", samples=2, probes="samples")


def test_a_run_stays_whole_if_growing_it_fails_and_what_was_done_is_kept(folder, measured):
    before = files_of(folder)
    with pytest.raises(ZeroDivisionError):
        study(folder, **SMALL | {"problems": 6, "probes": ["access", Probe("broken", lambda batch: 1 / 0)]})
    assert before.items() <= files_of(folder).items()
    assert len(study(folder, **SMALL).table("problems")) == 4
    measured.clear()
    assert len(study(folder, **SMALL | {"problems": 6}).table("problems")) == 6 and not measured


def test_a_released_run_grows_without_repeating_its_work(tmp_path, measured):
    folder = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    stored = open_run(folder)
    before = {name: stored.table(name) for name in stored.tables}
    given = {key: value for key, value in stored.manifest["given"].items() if key != "device"}
    count = given["problems"]
    grown = study(folder, **given | {"problems": count + 1, "probes": stored.manifest["study"]["probes"]})
    redone = {job for (job, _), problems in measured.items() if problems > 1}
    not_in_the_release = {"accuracy_attribution", "tempered", "base_fitted"}
    were_of_entropy = {"attribution", "attribution_gap", "cell_swaps", "sweeps", "heads", "shapley"}
    assert redone <= {"problems", *were_of_entropy, *not_in_the_release} and measured["samples", "rl"] == 1
    for name in before.keys() - were_of_entropy:
        now = grown.table(name)
        now = now[now["problem"].isin(before["problems"]["problem"])] if "problem" in now else now
        now = now[~now["kind"].isin(not_in_the_release)] if name == "arms" else now
        numbers = list(before[name].select_dtypes("number"))
        assert len(now) == len(before[name])
        assert now[numbers].sum().tolist() == pytest.approx(before[name][numbers].sum().tolist(), abs=1e-6)


def test_a_damaged_record_of_the_work_is_named(folder):
    (folder / "work.json").write_text(json.dumps([]))
    with pytest.raises(InputError, match=r"work\.json is damaged"):
        study(folder, **SMALL | {"problems": 5})
