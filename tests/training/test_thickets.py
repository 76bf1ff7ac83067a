"""Thickets: their shards and budgets, and a thicket as a policy."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

from entrance_lens import InputError, compare, load_checkpoint, load_format, run_study
from entrance_lens.hooks import Site, Tree, WeightBlend, make_prompt, sample, score
from entrance_lens.measuring.cases import Case
from entrance_lens.pool import Resources
from entrance_lens.probes.votes.vote_measure import members
from entrance_lens.report import writing
from entrance_lens.studies import api
from entrance_lens.tasks.countdown.puzzles import Puzzle
from entrance_lens.tasks.countdown.sums import Sums
from entrance_lens.training.recipe import load_recipe
from entrance_lens.training.schedule import shards

TASK = Sums(load_format("sums"))
PROBLEM, SAMPLING = Puzzle((7, 12, 3, 19), 41), TASK.format.sampling


def train(out, members):
    changes = {"steps": 4, "limit": 16, "rl": {"prompts": 4, "learning_rate": 2e-3}, "thicket": {"members": members}}
    api.train(load_recipe("thicket", changes=changes), out, Resources())
    return out


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return train(tmp_path_factory.mktemp("two"), 2)


def test_sums_has_one_answer_and_fifteen_routes():
    assert len(TASK.solutions(PROBLEM)) == 132 and len({s.distinct for s in TASK.solutions(PROBLEM)}) == 15
    right = TASK.judge(PROBLEM, " 19 + 3 = 22 ; 7 + 12 = 19 ; 22 + 19 = 41")
    assert (right.correct, right.family, right.distinct, right.answer) == (True, "19+", "((12+7)+(19+3))", "41")
    lucky, wrong = (TASK.judge(PROBLEM, f" 19 + 3 = 23 ; 7 + 12 = 19 ; 23 + 19 = {n}") for n in (41, 42))
    assert (lucky.correct, lucky.distinct, lucky.family) == (True, None, None)
    assert (wrong.correct, wrong.reason, wrong.answer) == (False, "wrong_value", "42")
    assert TASK.judge(PROBLEM, " 19 + 3 =").reason == "no_answer"


@pytest.mark.parametrize("by", ["random", "Subject", "level"])
@pytest.mark.parametrize("count", [1, 4, 7])
def test_shards_are_disjoint_complete_and_of_one_size(by, count):
    rows = [
        {"subject": "aBcD"[n % 4] if n % 8 < 4 else "AbCd"[n % 4], "level": str(3 * (n % 4) + 2)} for n in range(40)
    ]
    parts = shards(rows, count, by, seed=0)
    assert sorted(np.concatenate(parts)) == list(range(40)) and np.ptp(list(map(len, parts))) <= 1
    if count == 4:
        assert ([set(part % 4) for part in parts] == [{0}, {1}, {2}, {3}]) == (by != "random")


def test_a_field_that_is_missing_is_named():
    with pytest.raises(InputError, match=r"no 'topic'.*fields are: subject"):
        shards([{"subject": "a"}], 1, "topic", 0)


def test_rollouts_are_equal_across_arms_and_recorded(two):
    budgets = pd.read_csv(two / "budgets.csv").set_index("arm")
    assert budgets["rollouts"].to_dict() == {"thicket": 128, "full budget": 128, "step-matched": 64}
    assert all((two / name).is_dir() for name in budgets["checkpoint"])
    first, second = map(set, json.loads((two / "shards.json").read_text()).values())
    assert len(first) == len(second) == 8 and not first & second


def test_a_thicket_of_one_equals_its_adapter(tmp_path):
    thicket, adapter = (load_checkpoint(train(tmp_path, 1) / name) for name in ("rl", "full/rl"))
    prompt = make_prompt(TASK, PROBLEM, thicket)
    drawn = [[one.ids for one in sample(model, [prompt], 12, SAMPLING)[0]] for model in (thicket, adapter)]
    assert drawn[0] == drawn[1]
    ours, theirs, base = (
        score(m, [Tree(prompt, drawn[0])], SAMPLING)[0].logprobs for m in (thicket, adapter, "organism:sums")
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert (ours - base).abs().max() > 0.1


def test_members_take_turns_and_the_thickets_probability_is_their_mean(two):
    thicket, each = load_checkpoint(two / "rl"), [load_checkpoint(two / "members" / n / "rl") for n in "01"]
    case = Case(TASK, PROBLEM, thicket.codec)
    mixed, *own = ([one.ids for one in sample(model, [case.prompt], 12, SAMPLING)[0]] for model in (thicket, *each))
    assert own[0] != own[1] and mixed == [own[number % 2][number] for number in range(12)]
    ours, *theirs = (score(model, [case.solution_tree], SAMPLING)[0].logprobs for model in (thicket, *each))
    torch.testing.assert_close(ours.exp(), torch.stack(theirs).exp().mean(0), atol=1e-6, rtol=1e-3)

    (row,) = members(thicket, [case], SAMPLING, "distinct", [8])["members"].itertuples()
    missed = torch.stack([1 - case.units["distinct"].probabilities(logprobs) for logprobs in theirs])
    assert (row.member, row.thicket) == pytest.approx(
        (1 - (missed**8).mean().item(), 1 - (missed**4).prod(0).mean().item()), abs=1e-4
    )
    assert row.member > 0.1 and row.divergence > 0 and row.shared_entrances != row.member


def test_layer_probes_refuse_a_thicket(two, tmp_path):
    base, thicket = load_checkpoint("organism:sums"), load_checkpoint(two / "rl")
    for model, donor in ((base, thicket), (thicket, base)):
        with pytest.raises(InputError, match="no one set of layers"):
            sample(model, [make_prompt(TASK, PROBLEM, base)], 2, SAMPLING, edits=[WeightBlend(donor, [Site("mlp", 0)])])
    with pytest.raises(InputError, match="which a thicket lacks"):
        compare("organism:sums", two, out=tmp_path, probes="attribution")
    with pytest.raises(InputError, match="Make --samples a multiple"):
        compare("organism:sums", two, out=tmp_path, samples=5)


def test_compare_takes_a_thicket_and_gives_its_votes(two, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "save_figure", tiny.unsaved)
    run = compare("organism:sums", two, out=tmp_path, problems=3, samples=8, probes="members")
    found = run.summary["votes"]["checkpoints"]["rl"]
    assert found["accuracy"]["8"]["estimate"] == pytest.approx(
        run.summary["checkpoints"][1]["measures"]["majority_vote"]["estimate"]
    )
    assert list(found["error_correlation"]) == ["all", "within", "between"]
    assert run.summary["members"]["divergence"]["estimate"] > 0


STUDIES = {
    "thickets": """
votes = [2, 8]
recipe = { extends = "adapter", limit = 8, rl = { steps = 2, prompts = 4 } }
arms = { one = { rl.save_at = [1] }, two = { thicket = { members = 2, controls = false, shards = "target" } } }
""",
    "remedies": """
samples_between = 2
recipe.limit = 8
arms.grpo = { extends = "grpo", rl = { steps = 4, prompts = 4, save_at = [2] } }
arms.sft = { extends = "sft-1", sft = { steps = 2, batch = 32, save_at = [] } }
""",
}


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_trains_its_arms_probes_them_and_resumes(name, tmp_path, monkeypatch):
    from entrance_lens.studies import experiment_jobs

    (path := tmp_path / "study.toml").write_text(
        f'out = "out"\nseeds = [0, 1]\nproblems = 3\nsamples = 8\nmapped = 2{STUDIES[name]}'
    )
    monkeypatch.setattr(writing, "save_figure", tiny.unsaved)
    measure, measured = experiment_jobs._measures, []

    def interrupted(subject, count, model, cases):
        measured.append(len(cases))
        if len(measured) == 3:
            raise KeyboardInterrupt
        return measure(subject, count, model, cases)

    monkeypatch.setattr(experiment_jobs, "_measures", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_study(path)
    run = run_study(path)
    assert len(measured) == 1 + run.table("checkpoints")["checkpoint"].nunique() == 8
    assert f"entrance-lens run {path} --out runs/again" in run.report.read_text()
    assert run.table("budgets")["completions"].tolist() == [64] * 4
    first, second = run.summary["arms"]
    found = run.measures["estimate"]
    assert found[second, "coverage against the control"] == pytest.approx(
        found[second, "coverage"] - found[first, "coverage"]
    )
    assert any("changes predicted" in finding for finding in run.summary["findings"]) == (name == "remedies")
    if name == "remedies":
        layers = found[first][found[first].index.str.startswith("gap in")]
        assert len(layers) == 7 and layers.sum() == pytest.approx(found[first, "attributed gap"])
        measured.clear()
        measured.extend([0] * 3)
        path.write_text(path.read_text().replace("problems = 3", "problems = 4").replace("[0, 1]", "[0, 1, 2]"))
        grown = run_study(path, figures=False)
        assert sorted(measured[3:]) == [1] * 7 + [4] * 3
        kept = grown.table("measures").merge(run.table("measures")[["checkpoint", "problem"]])
        pd.testing.assert_frame_equal(kept, run.table("measures"))
        path.write_text(path.read_text().replace("[0, 1, 2]", "[0, 2]"))
        with pytest.raises(InputError, match="holds another study"):
            run_study(path)
    else:
        assert {"vote against the step-matched control", "error correlation between members"} <= set(
            found[second].index
        )
