"""Files of completions as samplers, trainers and harnesses write them give what a clean one does."""

import gzip
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import psutil
import pyarrow
import pytest

from entrance_lens import InputError, score_files
from entrance_lens.cli import main
from entrance_lens.tasks.math import grading

FILES = Path(__file__).parents[1] / "fixtures" / "completions"
CLEAN = pd.read_json(FILES / "clean.jsonl", lines=True)
MATH = [
    ("What is 3 + 4?", "7", [r"3 + 4 = \boxed{7}", r"\boxed{8}"]),
    ("What is 3 + 4 + 5?", "12", [r"\boxed{12}"] * 2),
]


def jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def counts(source, **settings):
    summary = score_files(source, **settings).summary
    return [len(summary["checkpoints"]), *(summary[key] for key in ("problems", "completions", "correct"))]


def findings(source, **settings):
    return " ".join(score_files(source, **settings).summary["findings"])


def assert_as_clean(source, **settings):
    samples = score_files(source, **settings).table("samples")
    assert (samples["checkpoint"].nunique(), samples["problem"].nunique(), len(samples)) == (1, 3, 12)
    assert sorted(samples.query("correct")["entrance"]) == ["1*", "1*", "2*", "2*", "2+", "2+"]


@pytest.mark.parametrize("path", sorted(FILES.iterdir()), ids=lambda path: path.name)
def test_stored_layouts(path):
    assert_as_clean(path)


@pytest.mark.parametrize("orient", ["records", "split", "index", "table"])
def test_each_json_that_pandas_writes(tmp_path, orient):
    CLEAN.to_json(path := tmp_path / "c.json", orient=orient, indent=1)
    assert_as_clean(path)


def test_zstd_patterns_saved_data_sets_and_standard_input(tmp_path, monkeypatch):
    with pyarrow.output_stream(tmp_path / "c.jsonl.zst") as file:
        file.write((FILES / "clean.jsonl").read_bytes())
    datasets.Dataset.from_pandas(CLEAN).save_to_disk(tmp_path / "saved", num_shards=2)
    for source in (tmp_path / "c.jsonl.zst", tmp_path / "saved", [FILES / "shards" / "*.jsonl", FILES / "shards"]):
        assert_as_clean(source)
    for text in (CLEAN.to_json(orient="records", lines=True), CLEAN.to_csv()):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        assert_as_clean("-")


def test_numpy_arrays_in_a_cell(tmp_path):
    grouped = CLEAN.groupby("target").agg({"numbers": "first", "completion": list}).reset_index()
    grouped["completion"] = [np.array(texts, dtype=object) for texts in grouped["completion"]]
    grouped["gts"] = [
        {"numbers": np.array(row.numbers), "target": np.int64(row.target)} for row in grouped.itertuples()
    ]
    grouped[["gts", "completion"]].to_csv(path := tmp_path / "c.csv")
    assert_as_clean(path)


def test_a_named_column_wins_over_every_list(tmp_path):
    rows = CLEAN.rename(columns={"completion": "mine"}).assign(outputs=[["a"]] * 12).to_dict("records")
    assert_as_clean(jsonl(tmp_path / "c.jsonl", rows), columns="completion=mine")


def test_a_repeated_prompt_is_dropped_with_its_special_tokens_or_without(tmp_path):
    prompt = "<|im_start|>user\nAnswer as in <answer>8 - 1</answer><|im_end|>\n<|im_start|>assistant\n"
    bare = prompt.replace("<|im_start|>", "").replace("<|im_end|>", "")
    for start, column in ((prompt, "prompt"), (bare, "prompt"), (prompt, "unread")):
        rows = CLEAN.assign(completion=start + CLEAN["completion"], **{column: prompt}).to_dict("records")
        assert_as_clean(jsonl(tmp_path / "c.jsonl", rows))


def test_shards_that_are_missing_or_not_named_as_such_are_pointed_out(tmp_path):
    shards = sorted((FILES / "shards").iterdir())
    assert "Only 2 of the 3 shards of 'shards'" in findings(shards[:2])
    unnamed = [shutil.copy(shard, tmp_path / f"out{number}.jsonl") for number, shard in enumerate(shards)]
    with pytest.raises(InputError, match="add --checkpoint NAME"):
        score_files(unnamed)
    assert_as_clean(unnamed, checkpoint="rl")


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
def test_a_file_cut_off_by_a_killed_sampler(tmp_path, suffix):
    whole = (FILES / "clean.jsonl").read_bytes() * 300
    (path := tmp_path / f"c{suffix}").write_bytes((gzip.compress(whole) if "gz" in suffix else whole)[:-30])
    with pytest.raises(InputError, match=r"line \d+: the file is cut off here.*--partial"):
        score_files(path)
    summary = score_files(path, partial=True).summary
    assert 1_000 < summary["completions"] < 3_600 and "is cut off at" in " ".join(summary["findings"])


@pytest.mark.parametrize(
    "names", [["epoch_0.25", "epoch_0.5", "epoch_0.75"], ["sft", "step_5", "step_10", "step_100", "final"]]
)
def test_checkpoints_are_put_in_training_order(tmp_path, names):
    rows = [CLEAN.iloc[0].to_dict() | {"checkpoint": name} for name in sorted(names, reverse=True)]
    assert [entry["name"] for entry in score_files(jsonl(tmp_path / "c.jsonl", rows)).summary["checkpoints"]] == names


def test_a_reward_for_the_format_alone_is_no_label_of_correct(tmp_path):
    rows = CLEAN.assign(correct=[1.0, 0.1] * 6).to_dict("records")
    run = score_files(jsonl(tmp_path / "c.jsonl", rows))
    assert run.table("samples")["recorded"].tolist() == [True, False] * 6
    assert_as_clean(jsonl(tmp_path / "d.jsonl", CLEAN.assign(score="n/a").to_dict("records")))


def test_the_other_answer_rule_is_reported_where_it_changes_the_verdict(tmp_path):
    """RL's first answers are the base's. It mostly goes on, to its favourite solution or to a wrong one."""
    rows = []
    for n in range(2, 24):
        times, over = f"<answer>{n} * 1</answer>", f"<answer>{n} / 1</answer>"
        of_base = [times, over, times]
        of_rl = [times, over + times, times + "<answer>0</answer>"] if n % 4 else of_base
        problem = {"numbers": [1, n], "target": n}
        rows += [
            problem | {"checkpoint": "base", "completions": of_base},
            problem | {"checkpoint": "rl", "completions": of_rl},
        ]
    text = findings(path := jsonl(tmp_path / "c.jsonl", rows))
    assert "With --answer first, 17 completions would be judged the other way" in text
    claim = score_files(path, unit="canonical").summary["claims"]["coverage_falls"]
    assert claim["verdict"] == "inconclusive" and "by the first one the gap would be +0.00" in claim["reason"]
    assert counts(path, answer="first") == [2, 22, 132, 132]


def test_one_question_with_two_golds_is_two_problems(tmp_path):
    golds = [("4", 4), ("4.0", 4), ("9", 9), ("9", 9)]
    rows = [{"input": "Find x.", "output": rf"\boxed{{{given}}}", "gts": gold} for gold, given in golds]
    assert counts(jsonl(tmp_path / "c.jsonl", rows), task="math") == [1, 2, 4, 4]
    (tmp_path / "own.py").write_text(
        "class Own:\n    def correct(self, row, text):\n        return row['gts'][0] in text"
    )
    assert counts(tmp_path / "c.jsonl", task=f"{tmp_path / 'own.py'}:Own")[-1] == 4


def test_samples_that_the_grader_failed_on_are_not_called_wrong(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(grading, "verify", lambda gold, text, _: ("timeout", None) if text == "?" else (None, gold))
    path = jsonl(tmp_path / "c.jsonl", [{"problem": "Slow?", "answer": "1", "completions": ["?", "a", "b", "c"]}])
    with pytest.raises(SystemExit, match="0"):
        main(["score", str(path), "--task", "math"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "pass@1 may be up to 0.25 too low" in printed and "not graded: timeout 1" in printed


def test_lm_evaluation_harness(tmp_path):
    rows = [
        {
            "doc": {"question": question, "choices": ["a"]},
            "target": f"So.\n#### {gold}",
            "resps": [texts],
            "filter": name,
        }
        for name in ("strict-match", "flexible-extract")
        for question, gold, texts in MATH
    ]
    for model in ("base", "rl"):
        (tmp_path / model).mkdir()
        jsonl(tmp_path / model / "samples_gsm8k_2026-01-02T03-04-05.678901.jsonl", rows)
        (tmp_path / model / "results_2026-01-02T03-04-05.678901.json").write_text("{}")
    assert counts(tmp_path, task="math") == [2, 2, 8, 6]
    with pytest.raises(InputError, match="log-likelihoods"):
        score_files(jsonl(tmp_path / "l.jsonl", [rows[0] | {"resps": [[["-1.5", "False"]]]}]), task="math")


@pytest.mark.parametrize("as_messages", [False, True])
def test_trls_completions_are_joined_to_their_problems_on_the_prompt(tmp_path, as_messages):
    def logged(question):
        shown = f"Example: {MATH[0][0]} 7.\n{question}"
        return [{"role": "user", "content": shown}] if as_messages else f"system\nHelp.\nuser\n{shown}\nassistant\n"

    rows = [
        {"step": 10, "prompt": logged(question), "completion": text, "advantage": 0.5}
        for question, _, texts in MATH
        for text in texts
    ]
    pd.DataFrame(rows).to_parquet(path := tmp_path / "completions_00010.parquet")
    problems = jsonl(tmp_path / "p.jsonl", [{"problem": question, "answer": gold} for question, gold, _ in MATH])
    assert counts(path, task="math", problems=str(problems)) == [1, 2, 4, 3]
    with pytest.raises(InputError, match="needs --problems FILE"):
        score_files(path, task="math")
    with pytest.raises(InputError, match="no row of the problem file has this prompt"):
        score_files(path, task="math", problems=str(jsonl(problems, [{"problem": "Other?", "answer": "1"}])))


def test_inspects_log(tmp_path):
    def sample(question, gold, text, stop="stop"):
        content = [{"type": "reasoning", "reasoning": "First 2 * 9."}, {"type": "text", "text": "attachment://a"}]
        output = {"choices": [{"message": {"role": "assistant", "content": content}, "stop_reason": stop}]}
        return {"id": gold, "input": question, "target": ["none", gold], "output": output, "attachments": {"a": text}}

    samples = [sample(question, gold, text) for question, gold, texts in MATH for text in texts]
    samples += [sample(*MATH[0][:2], r"\boxed{7", "max_tokens"), {"id": 1, "output": {"choices": []}, "error": {}}]
    (path := tmp_path / "log.json").write_text(json.dumps({"eval": {}, "samples": samples}, indent=2))
    run = score_files(path, task="math")
    assert [run.summary[key] for key in ("problems", "completions", "correct", "failed_requests")] == [2, 5, 3, 1]
    assert set(run.table("samples")["entrance"]) == {"2*"}


def test_half_an_emoji_and_a_name_that_the_console_cannot_print(tmp_path, monkeypatch):
    path = jsonl(tmp_path / "c.jsonl", [CLEAN.iloc[0].to_dict() | {"checkpoint": "基础\ud83d"}])
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    with pytest.raises(SystemExit, match="0"):
        main(["score", str(path)])
    assert rb"\u57fa\u7840?" in console.buffer.getvalue()


def test_workers_end_with_a_parent_that_is_killed():
    script = (
        "import time; from entrance_lens.tasks.judging import Workers\n"
        "for done, _ in enumerate(Workers(2).map(time.sleep, [0] * 4 + [600] * 8)):\n    print(done, flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        assert [parent.stdout.readline() for _ in range(4)][-1] == b"3\n"
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.terminate()
        parent.stdout.read()  # It ends once no worker holds the pipe open.
    assert len(children) >= 2
    assert not [c for c in psutil.wait_procs(children, timeout=5)[1] if c.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    "names",
    [
        ("base/samples", "adapter_rl/samples"),
        ("qwen_base", "grpo_step100"),
        ("Q-7B", "Q-7B-GRPO"),
        ("before", "after"),
        ("sft", "model"),
        ("qwen-checkpoint-50", "qwen-checkpoint-400"),
        ("qwen", "a_final"),
    ],
)
def test_the_base_is_told_from_rl_in_a_folder(tmp_path, names):
    for name, rows in zip(names, (CLEAN[:1], CLEAN[:2]), strict=True):
        (path := tmp_path / f"{name}.jsonl").parent.mkdir(exist_ok=True)
        jsonl(path, rows.to_dict("records"))
    assert [entry["counts"]["samples"] for entry in score_files(tmp_path).summary["checkpoints"]] == [1, 2]


@pytest.mark.parametrize(
    "names", [("deepscaler", "r1-distill"), ("l_rank8", "l_rank64"), ("rl_seed0", "rl_seed1"), ("7b_rl", "14b_rl")]
)
def test_where_names_do_not_say_which_is_the_base_it_is_asked(tmp_path, names):
    files = [jsonl(tmp_path / f"{name}.jsonl", CLEAN.to_dict("records")) for name in names]
    for source in (tmp_path, files):
        with pytest.raises(InputError, match=r"do not say which is the base\. Name it with --base"):
            score_files(source)
    for choice in ({"base": names[1]}, {"rl": names[0]}):
        assert [entry["name"] for entry in score_files(files, **choice).summary["checkpoints"]] == [*names[::-1]]


def test_files_that_are_pooled_by_their_step_are_named(tmp_path):
    files = [jsonl(tmp_path / f"{name}.jsonl", CLEAN.assign(step=100).to_dict("records")) for name in ("grpo", "dapo")]
    assert "'100' is pooled from 2 files" in findings(files)


REPLY = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": r"\boxed{5}"}]}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"outputs": [{"text": "So 5", "meta_info": {"finish_reason": {"type": "length"}}}]}, [1, 0]),
        ({"output": [{"type": "reasoning", "summary": []}, REPLY]}, [1, 1]),
        ({"custom_id": "a", "response": {"body": {"output": [REPLY]}}, "error": None}, [1, 1]),
        ({"responses": [{"role": "assistant", "content": text} for text in "554"]}, [3, 2]),
        ({"ground_truth": "4", "response": "4"}, "`answer` and `ground_truth` differ"),
        ({"completion": "4", "generations": ["5", "5"]}, "a `completion` and a list of others"),
    ],
)
def test_servers_replies_and_columns_that_compete(tmp_path, fields, expected):
    path = jsonl(tmp_path / "c.jsonl", [{"question": "2 + 3?", "answer": "5"} | fields])
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            score_files(path, task="math")
    else:
        assert counts(path, task="math")[2:] == expected
