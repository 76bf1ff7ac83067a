"""Several RL runs from one base, and the base under a prompt of its own."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import tiny

import entrance_lens as el
from entrance_lens import hooks
from entrance_lens.measuring import completions
from entrance_lens.models.layouts import fetch

BASE = "organism:base"
RUNS = {"early": "organism:rl-50", "late": "organism:rl"}
THINK = ("organism:think-base", "organism:think-rl")
SMALL = {"problems": 6, "samples": 8}
MEASURES = {"pass_at_1": "pass_at_1", "pass_at_k": "pass_at_n", "coverage": "distinct_coverage"}


@pytest.fixture
def drawn(monkeypatch):
    """By checkpoint, how many samples were begun."""
    counts = Counter()

    def counting(checkpoint, *arguments, **keywords):
        groups = hooks.sample(checkpoint, *arguments, **keywords)
        counts[checkpoint.name] += sum(map(len, groups))
        return groups

    monkeypatch.setattr(completions, "sample", counting)
    return counts


def separately(base, rl, out, **settings):
    return el.compare(base, rl, out=out, figures=False, **({"probes": "samples"} | settings))


def assert_same_tables(first, second):
    assert first.tables == second.tables
    for name in first.tables:
        pd.testing.assert_frame_equal(first.table(name), second.table(name))


def test_the_base_is_sampled_once_and_each_run_is_the_one_that_compare_gives(tmp_path, drawn):
    settings = SMALL | {"probes": "access"}
    table = el.compare_runs(BASE, RUNS, out=tmp_path / "both", **settings)
    assert drawn == {BASE: 48, RUNS["early"]: 48, RUNS["late"]: 48}
    assert table.loc["coverage"].index.tolist() == [
        *("base", "early", "late"),
        *("base minus early", "base minus late", "early minus late"),
    ]
    alone = {name: separately(BASE, rl, tmp_path / name, **settings) for name, rl in RUNS.items()}
    for name, run in alone.items():
        assert_same_tables(el.open_run(tmp_path / "both" / name), run)
        for outcome, measure in MEASURES.items():
            for of, checkpoint in (("base", BASE), (name, RUNS[name])):
                expected = run.measures.loc[checkpoint].loc[measure]
                assert table.loc[outcome].loc[of].to_dict() == pytest.approx(expected.to_dict())
    difference = el.diff_runs(alone["late"], alone["early"])["measures"]["pass at 1, rl"]["difference"]
    assert table.loc["pass_at_1"].loc["early minus late"].to_dict() == pytest.approx(difference)


def test_a_kept_folder_takes_another_run_and_more_samples_and_draws_only_those(tmp_path, drawn):
    el.compare_runs(BASE, {"early": RUNS["early"]}, out=tmp_path, **SMALL)
    drawn.clear()
    table = el.compare_runs(BASE, RUNS, out=tmp_path, **SMALL)
    pd.testing.assert_frame_equal(el.compare_runs(BASE, RUNS, out=tmp_path, **SMALL), table)
    assert drawn == {RUNS["late"]: 48}
    drawn.clear()
    grown = el.compare_runs(BASE, RUNS, out=tmp_path, problems=6, samples=12)
    assert drawn == {BASE: 24, RUNS["early"]: 24, RUNS["late"]: 24}
    pd.testing.assert_frame_equal(grown, el.compare_runs(BASE, RUNS, problems=6, samples=12))


def test_work_of_other_settings_or_damaged_work_is_never_lent(tmp_path, drawn):
    el.compare_runs(BASE, {"first": RUNS["late"]}, out=tmp_path, **SMALL)
    el.compare_runs(BASE, {"colder": RUNS["late"]}, out=tmp_path, temperature=0.5, **SMALL)
    assert drawn[BASE] == 2 * 48
    for path in tmp_path.glob(".base-work/*/parts/*/samples.parquet"):
        path.write_bytes(b"cut short")
    el.compare_runs(BASE, {"again": RUNS["late"]}, out=tmp_path, **SMALL)
    assert drawn[BASE] == 3 * 48
    assert_same_tables(el.open_run(tmp_path / "again"), el.open_run(tmp_path / "first"))


def test_the_base_is_also_sampled_once_where_the_length_limit_has_to_rise(tmp_path, drawn):
    (short := tmp_path / "short.toml").write_text('extends = "ramble"\nfirst_limit = 24\n')
    settings = {"problems": 3, "samples": 4, "format": short}
    el.compare_runs(THINK[0], {"first": THINK[1], "second": THINK[1]}, out=tmp_path / "both", **settings)
    assert drawn == {THINK[0]: 12, THINK[1]: 24}
    second = el.open_run(tmp_path / "both" / "second")
    assert len(second.manifest["length"]["limits"]) > 1
    assert_same_tables(second, separately(*THINK, tmp_path / "alone", **settings))


def test_samples_from_elsewhere_go_by_the_runs_names_and_the_bases_are_not_taken_for_a_runs(tmp_path, drawn):
    settings = {"problems": 12, "samples": 16, "traces": 16}
    expected = el.compare_runs(BASE, RUNS, out=tmp_path / "drawn", **settings)
    run = el.open_run(tmp_path / "drawn" / "late")
    samples = run.table("samples").merge(run.table("problems")[["problem", "numbers", "target"]])
    for label, rows in samples.groupby("checkpoint"):
        rows[["numbers", "target", "completion"]].to_json(tmp_path / f"{label}.jsonl", orient="records", lines=True)
    settings["max_new_tokens"] = run.manifest["study"]["sampling"]["max_new_tokens"]
    drawn.clear()
    given = el.compare_runs(BASE, RUNS, samples_from={"late": tmp_path / "rl.jsonl"}, **settings)
    assert drawn == {BASE: 192, RUNS["early"]: 192}
    pd.testing.assert_frame_equal(given.loc["coverage"], expected.loc["coverage"])
    with pytest.raises(el.InputError, match="base"):
        el.compare_runs(BASE, RUNS, samples_from={"late": tmp_path / "base.jsonl"}, **settings)


def test_a_task_that_only_names_its_solutions_counts_those_found(tmp_path):
    task = f"{Path(__file__).parents[2] / 'examples' / 'own_task.py'}:Operators"
    table = el.compare_prompts(
        BASE, "organism:rl", base_format="plain", task=task, out=tmp_path, max_new_tokens=24, **SMALL
    )
    found = el.open_run(tmp_path / "pair").table("samples").query("checkpoint == 'rl' and correct")
    by_hand = found.groupby("problem")["canonical"].nunique().sum() / 6
    assert "coverage" not in table.index and table.loc["solutions_found"].loc["base_own minus base", "estimate"] == 0
    assert table.loc["solutions_found"].loc["rl", "estimate"] == pytest.approx(by_hand) and by_hand > 0


@pytest.fixture
def chat_models(tmp_path):
    """A base with no chat template, and two checkpoints that each have another."""
    folders = []
    for seed, template in enumerate([None, "[{{ messages[0].content }}]", "({{ messages[0].content }})"]):
        tokenizer = tiny.byte_tokenizer()
        tokenizer.chat_template = template
        folders.append(tiny.save(tiny.random_model("llama", seed), tmp_path / f"model-{seed}", tokenizer))
    return folders


def math_settings(folder, **columns):
    rows = [{"problem": f"What is {number} + 1?", "answer": str(number + 1), **columns} for number in range(3)]
    (path := folder / "math.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"task": "math", "problems": path, "samples": 4, "max_new_tokens": 40, "temperature": 0.01}


def test_runs_with_different_chat_templates_each_get_their_own_base(chat_models, tmp_path, drawn):
    base, square, round = chat_models
    el.compare_runs(base, {"square": square, "round": round}, out=tmp_path / "out", **math_settings(tmp_path))
    assert drawn[str(base)] == 2 * 12
    alone = separately(base, round, tmp_path / "alone", **math_settings(tmp_path))
    assert_same_tables(el.open_run(tmp_path / "out" / "round"), alone)


@pytest.mark.parametrize(
    ("runs", "settings", "remedy"),
    [
        ("organism:rl", {}, "Give the runs by name"),
        ({}, {}, "Give the runs by name"),
        ({"base": "organism:rl"}, {}, "a name of its own"),
        ({"a b": "organism:rl", "A/B": "organism:rl-50"}, {}, "a name of its own"),
        ({"good": "organism:rl", "none": []}, {}, "Give it one"),
        ({"good": "organism:rl", "misspelt": "organism:rl-5"}, {}, "No built-in checkpoint"),
        ({"good": "organism:rl", "other": "organism:think-rl"}, {}, "two checkpoints of one model"),
        (RUNS, {"sample": 4}, "Did you mean 'samples'"),
        (RUNS, {"samples_from": {"rl": "rl.jsonl"}}, "under any of: base, early, late"),
    ],
)
def test_bad_runs_are_refused_before_any_is_sampled(runs, settings, remedy, drawn):
    with pytest.raises(el.InputError, match=remedy):
        el.compare_runs(BASE, runs, **SMALL, **settings)
    assert not drawn


def test_runs_that_bring_different_formats_are_refused_until_one_is_chosen(tmp_path):
    other = shutil.copytree(fetch("organism:rl"), tmp_path / "other")
    (other / "entrance_lens_format.toml").write_text('extends = "steps"\n[sampling]\ntemperature = 0.5\n')
    with pytest.raises(el.InputError, match=r"temperature.*with format="):
        el.compare_runs(BASE, ["organism:rl", other], **SMALL)
    table = el.compare_runs(BASE, ["organism:rl", other], format="steps", **SMALL)
    assert not table.xs(f"organism:rl minus {other}", level="of")["estimate"].any()


def test_under_rls_own_format_the_baseline_is_the_comparison(tmp_path):
    table = el.compare_prompts(BASE, "organism:rl", base_format="steps", **SMALL)
    assert not table.xs("base_own minus base", level="of")["estimate"].any()
    run = separately(BASE, "organism:rl", tmp_path, **SMALL)
    for outcome, measure in MEASURES.items():
        for of, checkpoint in (("base_own", BASE), ("rl", "organism:rl")):
            expected = run.measures.loc[checkpoint].loc[measure]
            assert table.loc[outcome].loc[of].to_dict() == pytest.approx(expected.to_dict())


def test_the_bases_format_changes_the_prompt_and_not_the_problems_or_the_temperature(tmp_path, drawn):
    prompt = "Be creative.\nMake {target} from {numbers}."
    own = {"extends": "ramble", "prompt": prompt, "sampling": {"temperature": 0.1}, "problems": {"sizes": [4]}}
    settings = {"problems": 5, "samples": 6, "max_new_tokens": 100, "out": tmp_path}
    table = el.compare_prompts(*THINK, base_format=own, **settings)

    ramble = el.load_format("ramble")
    task = el.load_task("countdown", ramble.model_copy(update={"prompt": prompt}))
    problems = el.load_problems(el.load_task("countdown", ramble), 5)
    base = el.load_checkpoint(THINK[0])
    prompts = [hooks.make_prompt(task, problem, base) for problem in problems]
    groups = hooks.sample(base, prompts, 6, hooks.Sampling(max_new_tokens=100))
    by_hand = pd.Series(
        {
            problem.key: sum(task.judge(problem, one.text).correct for one in samples) / 6
            for problem, samples in zip(problems, groups, strict=True)
        }
    ).sort_index()
    of_rl = el.open_run(tmp_path / "pair").table("samples").query("checkpoint == 'rl'").groupby("problem")["correct"]
    expected = el.paired_difference(by_hand, of_rl.mean())
    assert by_hand.any()
    assert table.loc["pass_at_1"].loc["base_own minus rl"].to_dict() == pytest.approx(vars(expected))

    drawn.clear()
    el.compare_prompts(*THINK, base_format="ramble", **settings)
    assert drawn == {THINK[0]: 30}


def test_coverage_is_of_the_solutions_that_both_formats_can_write():
    """The narrower format has the same prompt, and so the same samples. Only its list of solutions is shorter."""
    narrower = {"extends": "steps", "whole_intermediates": [1, 20]}
    table = el.compare_prompts(BASE, "organism:rl", base_format=narrower, problems=12, samples=16)
    coverage = table.loc["coverage"]
    assert coverage.loc["base_own", "estimate"] == coverage.loc["base", "estimate"] > 0
    assert table["n"].nunique() == 1 and 0 < table["n"].iloc[0] < 12


def test_rl_keeps_its_template_and_the_rows_prompt_and_the_base_gets_worked_examples(chat_models, tmp_path):
    base, rl, _ = chat_models
    settings = math_settings(tmp_path, prompt=[{"role": "user", "content": "As in training."}])
    few_shot = {"style": "free", "prompt": 'Q: "1 + 1" → ?\nA: \\boxed{2}\nQ: {problem}\nA:', "stop": ["\nQ:"]}
    table = el.compare_prompts(base, rl, base_format=few_shot, out=tmp_path / "out", **settings)
    (own,) = (tmp_path / "out").glob("base-*")
    assert el.open_run(own).table("problems")["prompt"][0] == 'Q: "1 + 1" → ?\nA: \\boxed{2}\nQ: What is 0 + 1?\nA:'
    assert el.open_run(tmp_path / "out" / "pair").table("problems")["prompt"][0] == "[As in training.]"
    assert table.loc["pass_at_1", "n"].tolist() == [3] * 6


@pytest.mark.parametrize(
    ("base_format", "remedy"),
    [
        (None, "Give `base_format` as a name"),
        ("stepz", "Give a TOML file or one of"),
        ({"extends": "steps", "promt": "{numbers}"}, "^base_format: unknown key 'promt'. Did you mean 'prompt'"),
        ({"extends": "steps", "prompt": "use {numbers} :"}, r"needs \{numbers\} and \{target\}"),
        ({"extends": "steps", "stop": None}, "Give text, numbers"),
        ({"extends": "steps", "sampling": {"top_k": 5}}, "give both one with top_k="),
    ],
)
def test_a_bad_format_is_refused_before_any_sampling(base_format, remedy, drawn):
    with pytest.raises(el.InputError, match=remedy):
        el.compare_prompts(BASE, "organism:rl", base_format=base_format, **SMALL)
    assert not drawn
