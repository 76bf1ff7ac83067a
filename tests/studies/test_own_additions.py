"""The user's own probes, metrics, claims and tasks, one checkpoint alone, and the difference between two runs."""

import json
import pydoc

import pandas as pd
import pytest

import entrance_lens as el
from entrance_lens import Claim, InputError, Metric, Plot, Probe
from entrance_lens.cli.commands import app
from entrance_lens.models.checkpoint import find
from entrance_lens.models.pair import default_task
from entrance_lens.tasks.paths import Paths

pytestmark = pytest.mark.usefixtures("few_strengths")
PATHS = ("organism:paths-base", "organism:paths-rl")
OWN = """
import entrance_lens as el
SCALE = {scale}
def lengths(batch):
    return [{{"problem": case.key, "tokens": SCALE * len(case.prompt.ids)}} for case in batch.cases]
LENGTHS = el.Probe("lengths", lengths, finding=lambda run: "{said}")
SAME = el.Claim("same", "<b>Text</b>", lambda run: {{"n": run.table("lengths").groupby("problem")["tokens"].mean()}})
"""


def study(out, base="organism:base", rl="organism:rl", **settings):
    return el.compare(
        base, rl, out=out, **{"problems": 3, "samples": 4, "probes": "samples", "figures": False} | settings
    )


def command(*words):
    app([str(word) for word in words], standalone_mode=False)


def test_a_probe_in_a_file_is_done_again_only_when_what_it_runs_changes(tmp_path):
    (tmp_path / "s.toml").write_text(
        'base = "organism:base"\nrl = "organism:rl"\nproblems = 2\nsamples = 2\nout = "out"\n'
        'probes = ["mine.py:LENGTHS"]\nclaims = "mine.py:SAME"'
    )

    def run(scale, said):
        (tmp_path / "mine.py").write_text(OWN.format(scale=scale, said=said))
        command("run", tmp_path / "s.toml", "--no-figures")
        return el.open_run(tmp_path / "out"), (tmp_path / "out" / "work.json").stat().st_mtime_ns

    first, written = run(1, "First.")
    assert first.table("lengths")["tokens"].tolist() == [8] * 4 and "&lt;b&gt;Text" in first.report.read_text()
    reworded, still = run(1, "Second.")
    assert still == written and reworded.summary["findings"][-1] == "Second."
    assert run(2, "Second.")[0].table("lengths")["tokens"].tolist() == [16] * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"probes": [Probe("mine", lambda batch: [{"value": 1}])]}, "lacks the column 'problem'"),
        ({"probes": [Probe("mine", lambda batch: [{"problem": 0}])]}, "the `key` of its case"),
        ({"probes": [Probe("mine", lambda batch: None)]}, "returned nothing"),
        ({"probes": [Probe("mine", lambda batch: {"other": []})]}, "declares mine"),
        ({"probes": [Probe("mine", lambda batch: batch.rl)]}, "give it of='pair'"),
        ({"probes": [Probe("lens", list)]}, "Another probe or table is called 'lens'"),
        (
            {"probes": [Probe("mine", list, plots=[Plot.of_means("logit_lens", "a", "b", "")])]},
            "Another figure is called",
        ),
        ({"probes": [Probe("mine", list)], "workers": 1}, "Give it as FILE.py:NAME"),
        ({"probes": "missing.py:MINE"}, "was not found"),
        ({"claims": [Claim("mine", "", lambda run: {"n": run.table("samples")["tokens"]})]}, "average them first"),
        ({"attribute": Metric(list, list)}, "No probe here attributes your metric"),
    ],
)
def test_a_mistake_in_an_addition_is_named(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        study(tmp_path, problems=1, samples=2, **settings)


def test_a_metric_of_ones_own_is_attributed(tmp_path):
    metric = Metric(
        lambda case: case.entrance_tree, lambda _, scored: scored.logprobs.exp().square().sum(), "collision"
    )
    run = study(tmp_path, probes="attribution", attribute=metric, problems=2)
    task, ends = el.load_task("countdown", "steps"), []
    for name in ("organism:base", "organism:rl"):
        model, sums = el.load_checkpoint(name), []
        for problem in el.load_problems(task, 2):
            texts = [spellings[0] for spellings in task.entrances(problem).values()]
            (scored,) = el.hooks.score(
                model, [(el.hooks.make_prompt(task, problem, model), texts)], el.hooks.Sampling()
            )
            sums.append(scored.logprobs.exp().square().sum().item())
        ends.append(sums)
    found = run.summary["attribution"]
    assert found["total"] == pytest.approx(el.paired_difference(*ends).estimate, abs=1e-4)
    assert sum(found["blocks"]) + found["other"] == pytest.approx(found["total"], rel=0.02)
    assert "The gap in collision" in " ".join(run.summary["findings"])


def test_paths_get_every_exact_probe_and_samples_agree_with_exact_sums(tmp_path, tables_of_figures):
    probes = "default,staircase"
    run = study(tmp_path, *PATHS, problems=6, samples=200, probes=probes, attribute="coverage", figures=True)
    assert {"attribution", "arms", "staircase", "likelihood", "lens"} <= set(run.tables)
    exact = run.table("unit_probabilities").query("unit == 'canonical'").groupby(["checkpoint", "problem"])
    drawn = run.table("samples").groupby(["checkpoint", "problem"])["correct"].mean()
    assert drawn.tolist() == pytest.approx(exact["probability"].sum().tolist(), abs=0.1)
    assert set(run.table("access")["family"]) <= set("abcd") and not run.table("access")["feasible"].all()
    assert {"first_operand", "second_opening", "later_choice"} <= set(run.table("likelihood")["role"])
    assert run.summary["attribution"]["converged"]


def test_paths_and_their_chances_by_hand():
    row = {"problem": "sa sb ae af bg ei fj it"}
    assert Paths().solutions(row) == ["a e i t"] and Paths().entrances(row) == ["a", "b"]
    assert [Paths().chance(row, start) for start in ("", " a", " b", " a e i t")] == [0.25, 0.5, 0, 1]
    task = el.load_task("paths")
    studied, trained = el.load_problems(task, 30), task.to_train_on(300, seed=0)
    assert not {problem.key for problem in studied} & {problem.key for problem, _ in trained}
    assert el.load_problems(task, 10) == studied[:10]


class InFreeText:
    """The same task, with its solutions listed, read as free text."""

    entrance = Paths.entrance
    generate, correct, solutions = Paths.generate, Paths.correct, Paths.solutions
    format = {"prompt": "{problem} :", "sampling": {"max_new_tokens": 6}}  # noqa: RUF012


def test_listed_solutions_give_the_same_coverage_in_free_text_and_in_score(tmp_path, tables_of_figures):
    settings = {"problems": 20, "samples": 8}
    exact = study(tmp_path / "exact", *PATHS, **settings)
    free = study(
        tmp_path / "free", *PATHS, **settings, task=InFreeText, probes="default", groups="0-2,3-5", figures=True
    )
    covered = exact.measures.xs("canonical_coverage", level="measure")["estimate"].tolist()
    assert free.measures.xs("canonical_coverage", level="measure")["estimate"].tolist() == pytest.approx(covered)
    assert free.summary["map"]["coverage"]["total"] == pytest.approx(covered[0] - covered[1])
    assert free.claims.loc["open_inside", "verdict"] == "not_applicable"

    questions = exact.table("problems").set_index("problem")["question"]
    samples = exact.table("samples")[["checkpoint", "problem", "completion"]]
    samples.assign(problem=samples["problem"].map(questions)).to_json(
        tmp_path / "s.jsonl", orient="records", lines=True
    )
    for task in (InFreeText(), "paths"):
        scored = el.score_files(tmp_path / "s.jsonl", task=task)
        assert scored.measures.xs("canonical_coverage", level="measure")["estimate"].tolist() == pytest.approx(covered)


def test_a_listed_solution_that_the_verifier_rejects_is_named(tmp_path):
    class Wrong(Paths):
        def correct(self, row, completion):
            return False

    with pytest.raises(InputError, match=r"and correct\(\) rejects it"):
        study(tmp_path, *PATHS, task=Wrong)


def test_a_checkpoint_cannot_name_code_to_run(monkeypatch):
    source = find("organism:base")
    monkeypatch.setattr(source.config, "entrance_lens_task", "anything.py:Task", raising=False)
    with pytest.raises(InputError, match="Name it with --task"):
        default_task(source)


def test_reasoning_gym_tasks_are_generated_and_verified(tmp_path, llama):
    pytest.importorskip("reasoning_gym")
    task = el.load_task("reasoning-gym:chain_sum:min_terms=3,max_terms=3")
    for problem in el.load_problems(task, 3):
        answers = (problem.row["answer"], problem.row["answer"] + "0000 or so")
        assert [task.judge(problem, f"<answer>{own}</answer>").correct for own in answers] == [True, False]
        assert problem.row["metadata"]["num_terms"] == 3
    run = study(tmp_path, llama.base.name, llama.rl.name, task="reasoning-gym:leg_counting", max_new_tokens=4)
    assert run.table("problems")["prompt"].str.contains("legs").all()
    with pytest.raises(InputError, match="cannot make 'no_such_task'"):
        el.load_task("reasoning-gym:no_such_task")


def test_one_checkpoint_is_probed_alone_and_grows_into_a_comparison(tmp_path, tables_of_figures):
    alone = study(tmp_path, rl=[], probes="default", figures=True)
    assert {"access", "lens", "likelihood"} <= set(alone.tables) and "attribution" not in alone.tables
    assert alone.claims.empty and 'id="logit_lens"' in alone.report.read_text()
    lens = alone.table("lens")
    both = study(tmp_path, probes=alone.manifest["study"]["probes"])
    pd.testing.assert_frame_equal(both.table("lens").query("checkpoint == 'base'"), lens)
    with pytest.raises(InputError, match="needs two checkpoints"):
        study(tmp_path / "other", rl=[], probes="attribution")


def test_two_runs_are_paired_by_problem(tmp_path, capsys):
    first = study(tmp_path / "first", rl="organism:rl-50", problems=6)
    second = study(tmp_path / "second", problems=4, temperature=0.5)
    command("diff", first.folder, second.folder, "--out", tmp_path / "diff")
    found = json.loads((tmp_path / "diff" / "diff.json").read_text())
    accuracy = [
        run.table("samples").query("checkpoint == 'rl'").groupby("problem")["correct"].mean() for run in (first, second)
    ]
    expected = el.paired_difference(accuracy[1], accuracy[0][accuracy[1].index])
    assert found["measures"]["pass at 1, rl"]["difference"] == pytest.approx(vars(expected))
    assert found["problems"] == {"shared": 4, "first_only": 2, "second_only": 0}
    assert "sampling.temperature is 1.0 in the first run, and 0.5" in capsys.readouterr().out
    assert "pass at 1, rl" in (tmp_path / "diff" / "report.html").read_text()
    assert {entry["difference"]["estimate"] for entry in el.diff_runs(first, first)["measures"].values()} == {0}
    with pytest.raises(InputError, match="samples 4 and 2"):
        el.diff_runs(first, study(tmp_path / "other", samples=2))


def test_help_shows_every_public_name():
    shown = pydoc.render_doc(el, renderer=pydoc.plaintext)
    assert [name for name in el.__all__ if name not in el.__doc__ or f"{name}(" not in shown] == []
    assert {name for name in dir(el) if not name.startswith("_")} == {*el.__all__, "hooks"}


def test_a_recipe_trains_a_model_on_paths_from_scratch(tmp_path):
    smaller = "limit = 64\nmodel.blocks = 1\nsft.steps = 80\nrl.steps = 2"
    (tmp_path / "r.toml").write_text(f'extends = "paths-organism"\n{smaller}')
    command("train", tmp_path / "r.toml", "--out", tmp_path / "pair")
    assert set(pd.read_csv(tmp_path / "pair" / "metrics.csv")["stage"]) == {"sft", "rl"}
    assert (
        study(tmp_path / "run", tmp_path / "pair" / "base", tmp_path / "pair" / "rl").manifest["study"]["task"]
        == "paths"
    )
