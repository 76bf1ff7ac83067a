"""What the user's code returns is read if it can mean one thing, and is otherwise refused by name."""

import asyncio
import json
import shutil
import sys

import numpy as np
import pytest
import torch

import entrance_lens as el
from entrance_lens import Claim, InputError, Metric, Plot, Probe

SMALL = {"problems": 2, "samples": 2, "probes": "samples", "figures": False}
NAN, INFINITY = float("nan"), float("inf")


def study(out, **settings):
    return el.compare("organism:base", "organism:rl", out=out, **SMALL | settings)


def judged(tmp_path, **methods):
    """The samples of one right and one wrong completion, under a task with these methods."""
    rows = [{"problem": "2+2", "gold": "4", "completion": completion} for completion in "45"]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    members = {"entrance": r"\d", "correct": lambda row, text: text == row["gold"]} | methods
    members = {name: staticmethod(member) if callable(member) else member for name, member in members.items()}
    return el.score_files(tmp_path / "rows.jsonl", task=type("Mine", (), members)).table("samples")


async def later(value):
    await asyncio.sleep(0)
    return value


@pytest.mark.parametrize(
    "stated",
    [
        lambda right: 1 if right else -1,
        lambda right: {"score": float(right)},
        lambda right: {"score": 0.7 if right else -1.0, "acc": right, "pred": "4"},
        lambda right: (right, "why"),
        lambda right: [float(right)],
        lambda right: later([1.0 if right else -1.0]),
        np.bool_,
        lambda right: torch.tensor([float(right)]),
    ],
)
def test_a_reward_that_can_mean_one_thing_is_read(tmp_path, stated):
    samples = judged(tmp_path, correct=lambda row, text: stated(text == row["gold"]))
    assert samples["correct"].tolist() == [True, False]


def test_an_async_verifier_runs_inside_a_notebooks_event_loop(tmp_path):
    async def cell():
        return judged(tmp_path, correct=lambda row, text: later(text == row["gold"]))

    assert asyncio.run(cell())["correct"].tolist() == [True, False]


@pytest.mark.parametrize(
    "value", [None, [None], 0.5, 2, NAN, "False", {"ok": False}, [0, 1], (), np.zeros(2)], ids=repr
)
def test_any_other_verdict_is_refused_by_name(tmp_path, value):
    with pytest.raises(InputError, match=r"correct\(row, completion\) returned") as refusal:
        judged(tmp_path, correct=lambda row, text: value)
    assert repr(value) in str(refusal.value)


async def exits(row, text):
    sys.exit(0)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"correct": lambda row, text: row["lost"]}, r"Mine.correct\(\) raised KeyError: 'lost' \(test_own_returns.py"),
        ({"correct": lambda row, text: sys.exit(0)}, "raised SystemExit"),
        ({"correct": exits}, "SystemExit"),
        ({"solution_of": lambda row, text: NAN}, r"solution_of\(row, completion\) returned nan"),
        ({"label": lambda text: object()}, r"label\(text\) returned <object"),
    ],
)
def test_a_method_that_fails_is_named(tmp_path, methods, message):
    with pytest.raises(InputError, match=message):
        judged(tmp_path, **methods)


def test_a_label_may_be_any_plain_value(tmp_path):
    assert judged(tmp_path, label=lambda text: int(text) % 2)["entrance"].tolist() == ["0", "1"]
    assert judged(tmp_path, label=lambda text: (text, 1))["entrance"].tolist() == ["('4', 1)", "('5', 1)"]


def giving(value, **more):
    """A probe with one value for each problem, from the checkpoint's label and the problem's place."""

    def rows(batch):
        return [{"problem": c.key, "block": 0, "v": value(batch.checkpoint, i)} for i, c in enumerate(batch.cases)]

    return Probe("mine", rows, **more)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return study(tmp_path_factory.mktemp("finished")).folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def shown_files(folder):
    """All but the parts, which keep the work of a study that failed."""
    paths = (path for path in folder.rglob("*") if path.is_file() and "parts" not in path.relative_to(folder).parts)
    return {path: path.read_bytes() for path in paths}


def test_tensors_and_arrays_are_stored_as_their_numbers(folder):
    def rows(batch):
        return [{"problem": c.key, "one": torch.ones((), requires_grad=True), "grid": np.eye(2)} for c in batch.cases]

    table = study(folder, probes=[Probe("mine", rows)]).table("mine")
    assert table["one"].tolist() == [1.0] * 4
    assert np.stack(table["grid"][0]).tolist() == [[1, 0], [0, 1]]


def by_problem(run):
    return run.table("samples").groupby("problem")["tokens"].mean()


def metric(value):
    return {"probes": "attribution", "attribute": Metric(lambda case: case.entrance_tree, value, "mine")}


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ({"probes": [Probe("mine", lambda batch: 0.5)]}, "probe 'mine' returned 0.5"),
        ({"probes": [giving(lambda label, place: "n/a" if place else 1.0)]}, "'v' of the probe 'mine'.*float and str"),
        ({"probes": [giving(lambda label, place: "n/a" if label == "rl" else 1.0)]}, "'v' of the probe 'mine'"),
        ({"probes": [giving(lambda *_: 1.0, finding=lambda run: 1 / 0)]}, "finding of the probe 'mine' raised Zero"),
        ({"probes": [giving(lambda *_: 1.0, finding=lambda run: run.summary)]}, "summary is written after"),
        ({"probes": [giving(lambda *_: INFINITY, plots=[Plot.of_means("mine", "v", "block", "")])]}, "'mine' has inf"),
        ({"claims": [Claim("mine", "", lambda run: {"c": by_problem(run) / 0})], "samples": 3}, "'mine' is infinite"),
        (metric(lambda case, scored: scored.logprobs.max() * NAN), "metric 'mine' returned nan"),
        (metric(lambda case, scored: scored.logprobs.max().item()), "metric 'mine' has no gradient"),
        (metric(lambda case, scored: scored.logprobs), r"metric 'mine' returned \d+ numbers"),
        (metric(lambda case, scored: (0 * scored.logprobs.max()).sqrt()), "gradient that is not finite"),
    ],
)
def test_an_addition_that_fails_is_named_and_the_finished_run_stays_as_it_was(folder, addition, message):
    before = shown_files(folder)
    with pytest.raises(InputError, match=message):
        study(folder, **addition)
    assert shown_files(folder) == before


def test_a_report_that_cannot_be_drawn_leaves_the_old_one_with_its_tables(folder):
    undrawable = Plot.of_means("mine", "v", "block", "", mark="no such mark")
    before = shown_files(folder)
    with pytest.raises(InputError, match="mark 'no such mark'"):
        study(folder, probes=[giving(lambda *_: 1.0, plots=[undrawable])], figures=True)
    assert shown_files(folder) == before


def test_an_interrupted_report_leaves_the_old_one_and_the_new_work(folder, monkeypatch):
    def interrupt(*given, **named):
        raise KeyboardInterrupt

    before = shown_files(folder)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("jinja2.Template.render", interrupt)
        study(folder, problems=3)
    assert shown_files(folder) == before and any(folder.glob("parts/samples-*"))
    assert len(study(folder, problems=3).table("problems")) == 3 and not (folder / "parts").exists()


def test_a_first_run_can_go_on_without_a_probe_whose_finding_fails(tmp_path):
    with pytest.raises(InputError, match="finding of the probe"):
        study(tmp_path, probes=[giving(lambda *_: 1.0, finding=lambda run: 1 / 0)])
    assert study(tmp_path).report.exists()


def test_a_control_goes_with_the_steps_of_a_trajectory(tmp_path):
    trajectory = ("organism:base", ["organism:rl-50", "organism:rl"])
    run = el.compare(*trajectory, out=tmp_path, **SMALL, steps=[0, 50, 300], control="organism:rl-150")
    assert run.manifest["steps"] == [0, 50, 300] and "control" in run.summary

    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    other = shutil.copytree(el.load_checkpoint("organism:rl-150").model.name_or_path, tmp_path.parent / "other")
    (other / "config.json").write_text((other / "config.json").read_text().replace("{", '{"changed": 1,', 1))
    with pytest.raises(InputError, match="control was begun with"):
        el.compare(*trajectory, out=tmp_path, **SMALL | {"problems": 3}, control=other)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_control_that_cannot_load_is_refused_before_anything_is_sampled(tmp_path):
    checkpoint = el.load_checkpoint("organism:rl-150")
    checkpoint.model.get_input_embeddings().weight[0] = NAN
    checkpoint.model.save_pretrained(tmp_path / "diverged")
    with pytest.raises(InputError, match="NaN or infinite"):
        study(tmp_path / "run", control=tmp_path / "diverged")
    assert not (tmp_path / "run" / "manifest.json").exists()
