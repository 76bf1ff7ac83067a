"""Completions that were sampled elsewhere."""

import json
import math
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny
from scipy.stats import binomtest

from entrance_lens import Countdown, InputError, Puzzle, compare, load_format, open_run, run_study, score_files
from entrance_lens.cli import main
from entrance_lens.report import writing
from entrance_lens.studies import scoring
from entrance_lens.tasks.countdown.puzzles import held_out

EXAMPLE = Path(__file__).parents[2] / "examples" / "search_agent"
PROBLEM = {"numbers": [30, 20, 7], "target": 43}
TEXTS = ["30 + 20 = 50, 50 - 7 = 43\nAnswer: 30 + 20 - 7", "<answer>20 - 7 + 30</answer>", "20+30+7", "7 + 20 + 30"]


def jsonl(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return path


def estimates(summary, place=0):
    return {name: value["estimate"] for name, value in summary["checkpoints"][place]["measures"].items()}


def batch_row(texts, reason="stop"):
    choices = [{"message": {"role": "assistant", "content": text}, "finish_reason": reason} for text in texts]
    return {
        "id": "batch_req_1",
        "custom_id": "a",
        "response": {"status_code": 200, "body": {"choices": choices}},
        "error": None,
    }


LAYOUTS = {
    "one a row": [PROBLEM | {"completion": text} for text in TEXTS],
    "another order": [
        {"nums": numbers, "target": 43, "Response": t}
        for t, numbers in zip(TEXTS, ["7 20 30", [30, 7, 20]] * 2, strict=True)
    ],
    "a list a row": [PROBLEM | {"completions": TEXTS}],
    "one name": [
        PROBLEM | {"checkpoint": name, "completions": TEXTS[i::2]} for i, name in enumerate(["Base.", "base"])
    ],
    "conversations": [PROBLEM | {"completion": [{"role": "assistant", "content": text}]} for text in TEXTS],
    "vllm": [PROBLEM | {"outputs": [{"text": text, "finish_reason": "stop"} for text in TEXTS]}],
    "verl": [{"input": "...", "gts": PROBLEM, "output": text, "step": 5} for text in TEXTS],
    "batch": [batch_row(TEXTS[:1]), batch_row(TEXTS[1:])],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_worked_values(tmp_path, layout):
    problems = str(jsonl(tmp_path / "p.jsonl", [PROBLEM | {"custom_id": "a"}])) if layout == "batch" else None
    summary = score_files(jsonl(tmp_path / "c.jsonl", LAYOUTS[layout]), problems=problems).summary
    assert [summary[key] for key in ("problems", "completions", "correct")] == [1, 4, 2]
    assert summary["checkpoints"][0]["failures"] == {"wrong_value": 2}
    expected = {"pass_at_1": 0.5, "pass_at_n": 1, "canonical_coverage": 2 / 5, "family_coverage": 2 / 5}
    expected |= {"distinct_coverage": 1, "majority_vote": 0, "sampled_entrance_entropy": math.log(4) + 3 / 8}
    assert {name: estimates(summary)[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_tables_give_the_same_as_json_lines(tmp_path, suffix):
    table = pd.DataFrame(LAYOUTS["one a row"])
    getattr(table, f"to_{suffix}")(path := tmp_path / f"c.{suffix}")
    assert estimates(score_files(path).summary) == estimates(
        score_files(jsonl(tmp_path / "c.jsonl", LAYOUTS["one a row"])).summary
    )


def test_a_tied_vote_is_split_and_abstentions_cast_none(tmp_path):
    rows = [PROBLEM | {"completions": ["30+20-7", "30*20*7", "30-20-7", "Answer: None", "NO_SOLUTION"]}]
    assert estimates(score_files(jsonl(tmp_path / "c.jsonl", rows)).summary)["majority_vote"] == pytest.approx(1 / 3)
    rows = [{"problem": "q", "answer": "1/2", "completions": [r"\boxed{0.5}", r"$\frac{1}{2}$", "3", "3.0", "4"]}]
    assert estimates(score_files(jsonl(tmp_path / "m.jsonl", rows), task="math").summary)["majority_vote"] == 0.5


def test_solving_all_problems_or_none_leaves_an_exact_binomial_interval(tmp_path):
    rows = [
        {"checkpoint": name, "numbers": [1, number], "target": 1 + number, "completions": [f"{number} {sign} 1"] * 2}
        for number in range(2, 12)
        for name, sign in (("base", "+"), ("rl", "-"))
    ]
    summary = score_files(jsonl(tmp_path / "c.jsonl", rows)).summary
    always, never = (own["measures"]["pass_at_1"] for own in summary["checkpoints"])
    for found, hits in ((always, 10), (never, 0), (summary["problems_found"]["gained"], 0)):
        assert (found["low"], found["high"]) == pytest.approx(tuple(binomtest(hits, 10).proportion_ci()))


def test_nothing_is_dropped_silently(tmp_path):
    problems = [PROBLEM | {"id": "a"}, {"id": "b", "numbers": list(range(1, 10)), "target": 45}]
    problems.append({"id": "c", "numbers": [1, 1], "target": 9})
    rows = [batch_row(TEXTS[:2]), batch_row(TEXTS[:1], "length"), {"custom_id": "a", "response": None, "error": {}}]
    rows += [batch_row(["1+2+3+4+5+6+7+8+9"] * 3) | {"custom_id": "b"}, batch_row(["1+1"]) | {"custom_id": "c"}]
    summary = score_files(
        jsonl(tmp_path / "c.jsonl", rows), problems=str(jsonl(tmp_path / "p.jsonl", problems))
    ).summary
    assert [summary[key] for key in ("problems", "completions", "correct", "failed_requests")] == [3, 7, 5, 1]
    assert summary["left_out_of_coverage"] == {"too_large": 1, "unsolvable": 1}
    (entry,) = summary["checkpoints"]
    assert [entry["measures"][name]["n"] for name in ("pass_at_1", "pass_at_n", "family_coverage")] == [3, 2, 1]
    assert entry["failures"] == {"truncated": 1, "wrong_value": 1}


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([PROBLEM | {"completion": "1"}, PROBLEM], {}, r"c\.jsonl, line 2: a row needs `completion`"),
        ([{"problem": "q", "answer": "1", "completion": "1"}], {}, "line 1: a row needs `numbers`.*another --task"),
        ([PROBLEM | {"completions": [1.5]}], {}, "line 1: a completion must be text"),
        ([PROBLEM | {"completions": ["a"], "correct": [True, False]}], {}, "1 completions and 2 values"),
        ([batch_row(TEXTS)], {}, "Add --problems FILE"),
        ([], {}, "holds no completions"),
        (LAYOUTS["a list a row"], {"samples": 5}, "the most is 4"),
        (LAYOUTS["verl"], {"base": "0"}, "No checkpoint is called '0'. They are: 5"),
        (LAYOUTS["verl"], {"entrance": "("}, "no regular expression"),
    ],
)
def test_a_bad_row_or_option_is_named(tmp_path, rows, settings, message):
    with pytest.raises(InputError, match=message):
        score_files(jsonl(tmp_path / "c.jsonl", rows), **settings)


def test_scoring_a_studys_samples_gives_its_measures_with_workers_and_no_torch(tmp_path, monkeypatch):
    tiny.draw_only(monkeypatch)
    study = compare(
        "organism:think-base", "organism:think-rl", out=tmp_path / "study", problems=20, samples=8, probes="samples"
    )
    samples = study.table("samples").merge(study.table("problems"), on="problem")
    samples["finish_reason"] = samples["truncated"].map({True: "length", False: "stop"})
    for label, step in (("base", 25), ("rl", 100)):
        samples[samples["checkpoint"] == label][["numbers", "target", "completion", "finish_reason"]].to_parquet(
            tmp_path / f"step_{step}.parquet"
        )
    script = (
        "import sys; sys.modules['torch'] = None; from entrance_lens.studies import scoring; "
        "scoring.LISTED_CHUNK = 50; from entrance_lens.cli import main; main()"
    )
    files = [tmp_path / "step_100.parquet", tmp_path / "step_25.parquet"]
    options = ["--format", "ramble", "--workers", "2", "--json", "--out", tmp_path / "scored"]
    done = subprocess.run([sys.executable, "-c", script, "score", *files, *options], capture_output=True, check=True)
    summary = json.loads(done.stdout)
    assert [entry["name"] for entry in summary["checkpoints"]] == ["step_25", "step_100"]
    for place in (0, 1):
        ours, theirs = estimates(summary, place), estimates(study.summary, place)
        assert ours == pytest.approx({name: theirs[name] for name in ours})
    assert summary["claims"]["coverage_falls"]["contrasts"] == study.summary["claims"]["coverage_falls"]["contrasts"]
    assert summary["claims"]["late_layers"]["reason"] == "It needs the checkpoints' weights."
    assert open_run(tmp_path / "scored").summary == summary
    assert 'id="coverage"' in (tmp_path / "scored" / "report.html").read_text()
    with pytest.raises(InputError, match="already holds a run"):
        scoring.score_files(files, out=tmp_path / "study")


def test_units_without_texts_are_those_of_the_written_solutions():
    task = Countdown(load_format("think"))
    for problem in [*held_out(task, 12, seed=0), Puzzle((2, 2, 2, 3), 9)]:
        assert task.units(problem) == {(s.family, s.canonical, s.distinct) for s in task.solutions(problem)}


def test_the_search_agent_example_by_its_class_and_by_a_pattern_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "save_figure", tiny.unsaved)
    by_class = score_files(EXAMPLE / "logs.jsonl", task=f"{EXAMPLE / 'task.py'}:SearchAgent", out=tmp_path / "class")
    by_pattern = score_files(EXAMPLE / "logs.jsonl", entrance="<search>(.*?)</search>", out=tmp_path / "pattern")
    labels = [set(run.table("samples").query("checkpoint == 'rl'")["entrance"]) for run in (by_class, by_pattern)]
    assert "capital peru" in labels[0] and "peru capital" in labels[1] - labels[0]
    assert by_class.summary["correct"] == 240 - (EXAMPLE / "logs.jsonl").read_text().count("unknown")
    assert "pass_at_1" not in estimates(by_pattern.summary)
    assert "Sampled entrance entropy (nats) falls" in " ".join(by_class.summary["findings"])
    _, *arguments = shlex.split(writing.command(by_pattern))
    with pytest.raises(SystemExit, match="0"):
        main([*arguments[:-1], str(tmp_path / "again")])
    assert open_run(tmp_path / "again").summary == by_pattern.summary


def test_a_task_of_ones_own_is_probed_from_a_study_file(tmp_path, monkeypatch):
    tiny.draw_only(monkeypatch)
    (tmp_path / "mine.py").write_text(
        "class Verdicts:\n    entrance = r'\\. (Yes|No|Not|Wrong)'\n"
        "    def correct(self, row, completion):\n        return f'= {row[\"goal\"]}.' in completion\n"
    )
    jsonl(tmp_path / "p.jsonl", [{"question": f"Make {goal} from 2, 5, 9. <think>", "goal": goal} for goal in (12, 16)])
    (tmp_path / "s.toml").write_text(
        'base = "organism:think-base"\nrl = "organism:think-rl"\ntask = "mine.py:Verdicts"\nproblems = "p.jsonl"\n'
        'samples = 8\nmax_new_tokens = 36\nprobes = ["access", "attribution"]\nout = "out"'
    )
    run = run_study(tmp_path / "s.toml")
    assert set(run.table("samples")["entrance"].dropna()) <= {"yes", "no", "not", "wrong"}
    assert run.table("access").query("family == 'yes'")["access"].min() > 0
    assert run.table("samples")["correct"].any()
    (tmp_path / "mine.py").write_text(code := (tmp_path / "mine.py").read_text() + "# A remark changes nothing.")
    assert run_study(tmp_path / "s.toml").summary == run.summary
    (tmp_path / "mine.py").write_text(code.replace(" in completion", " not in completion"))
    with pytest.raises(InputError, match="holds another study"):
        run_study(tmp_path / "s.toml")


def test_real_game_of_24_completions_agree_with_their_labels(shared_data):
    summary = score_files(shared_data / "game24" / "gpt4-completions.jsonl").summary
    assert [summary[key] for key in ("problems", "completions", "correct")] == [50, 10_000, 519]
    assert "agrees with 10,000 of the 10,000" in " ".join(summary["findings"])


def test_a_member_column_gives_stratified_estimates_and_errors_within_and_between(tmp_path):
    right, wrong = "1 + 2 = 3 ; 3 + 3 = 6", "1 + 2 = 4 ; 4 + 3 = 7"
    rows = [f"1 2 3,{member},{text}" for member, text in (("a", right), ("A", right), ("b", wrong), ("b", wrong))]
    (path := tmp_path / "thicket.csv").write_text("\n".join(["numbers,member,completion", *rows]))
    summary = score_files(path, task="sums", samples=2).summary
    assert summary["checkpoints"][0]["measures"]["pass_at_n"]["estimate"] == 1
    assert summary["votes"]["checkpoints"]["base"]["accuracy"]["2"]["estimate"] == 0.5
    path.write_text("\n".join(["numbers,member,completion", *rows[:3]]))
    assert "which are pooled" in " ".join(score_files(path, task="sums").summary["findings"])
