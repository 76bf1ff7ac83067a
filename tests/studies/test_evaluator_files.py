"""What evaluators and trainers write is read as it comes."""

import json
import shutil
import zipfile
from pathlib import Path

import pyarrow
import pytest

from entrance_lens import InputError, score_files
from entrance_lens.tasks.files import json_layouts

FILES = Path(__file__).parents[1] / "fixtures" / "evaluators"
RIGHT, WRONG = r"\boxed{42}", r"\boxed{1}"
LOG_NAME = "2026-01-02T03-04-05+00-00_sums_{}.eval"


def jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def scored(source, **settings):
    return score_files(source, task="math", **settings).summary


def by_checkpoint(summary):
    """The number of samples, and pass@1."""
    return {
        entry["name"]: (entry["counts"]["samples"], round(entry["measures"]["pass_at_1"]["estimate"], 3))
        for entry in summary["checkpoints"]
    }


@pytest.mark.parametrize(
    ("name", "expected"), [("nemo-seeds", (6, 0.667)), ("qwen-eval", (4, 0.5)), ("evalchemy.json", (4, 0.5))]
)
def test_seeds_and_shards_are_one_checkpoint(name, expected):
    path = FILES / name
    as_a_shell_lists_it = sorted(path.iterdir()) if path.is_dir() else path
    for source in (path, as_a_shell_lists_it):
        assert by_checkpoint(scored(source)) == {path.stem: expected}


def test_nemo_skills_folders_of_two_models_and_two_benchmarks(tmp_path):
    for model, reply in (("qwen", WRONG), ("qwen-grpo", RIGHT)):
        for benchmark in ("aime24", "my-own"):
            row = {"problem": benchmark, "expected_answer": "42", "symbolic_correct": reply == RIGHT}
            row |= {"generation": reply, "_full_generation": f"<think>6 * 7 = 42</think>{reply}"}
            for name in ("output-rs0", "output-rs1_chunk_7"):
                jsonl(tmp_path / model / "eval-results" / benchmark / f"{name}.jsonl", [row])
        (tmp_path / model / "eval-results" / "metrics.json").write_text('{"aime24": {"pass@1": {}}, "my-own": {}}')
    run = score_files(tmp_path, task="math")
    assert by_checkpoint(run.summary) == {"qwen": (4, 0), "qwen-grpo": (4, 1)}
    assert set(run.table("samples")["entrance"]) == {"6*"}
    assert "agrees with 8 of the 8 labels" in " ".join(run.summary["notes"])


def test_a_later_shard_of_qwens_repeats_the_earlier_and_another_seed_does_not(tmp_path):
    rows = [{"idx": n, "question": f"Q{n}", "gt": "C", "answer": 2, "code": ["So (C).", "So (A)."]} for n in range(2)]
    folder = tmp_path / "model" / "mmlu_stem"
    jsonl(folder / "test_cot_-1_seed0_t0.6_s0_e1.jsonl", rows[:1])
    jsonl(folder / "test_cot_-1_seed0_t0.6_s1_e-1.jsonl", rows)
    jsonl(folder / "test_cot_-1_seed1_t0.6_s0_e-1.jsonl", rows)
    summary = scored(tmp_path)
    assert by_checkpoint(summary) == {"model": (8, 0.5)}
    assert "1 rows are in several shards" in " ".join(summary["notes"])
    jsonl(folder / "test_cot_-1_seed0_t1.0_s0_e-1.jsonl", rows)
    with pytest.raises(InputError, match="do not say which is the base"):
        scored(tmp_path)


def test_evalchemys_folders_and_benchmarks(tmp_path):
    for model, reply in (("org__m-base", WRONG), ("org__m", RIGHT)):
        results = {
            "AIME24": {"examples": [{"problem": "A", "expected_answer": "42", "model_outputs": [reply] * 2}]},
            "MATH500": {"examples": [{"problem": "B", "answer": "42", "model_output": reply}]},
            "MMLUPro": {"examples": [{"question": "C", "answer": "42", "model_outputs": reply}]},
        }
        jsonl(tmp_path / model / "results_2026-01-02T03-04-05.678901.json", [{"results": results, "date": 1}])
    assert list(by_checkpoint(scored(tmp_path)).items()) == [("org__m-base", (4, 0)), ("org__m", (4, 1))]


def test_the_columns_rollouts_and_gold(tmp_path):
    row = {"question": "Q", "gold": "42", "rollouts": [RIGHT, WRONG]}
    assert by_checkpoint(scored(jsonl(tmp_path / "c.jsonl", [row]))) == {"c": (2, 0.5)}
    with pytest.raises(InputError, match="`answer` and `gold` differ"):
        scored(jsonl(tmp_path / "c.jsonl", [row | {"answer": "1"}]))


def test_settings_beside_the_samples_are_passed_over_and_named(tmp_path):
    for name in ("config", "args"):
        jsonl(tmp_path / f"{name}.json", [{"temperature": 0.6, "n": 2}])
    with pytest.raises(InputError, match="None of the files"):
        scored(tmp_path)
    shutil.copy(FILES / "evalchemy.json", tmp_path)
    assert "config.json" in " ".join(scored(tmp_path)["notes"])


def test_a_long_training_log_is_pooled_into_stretches(tmp_path):
    log = FILES / "trl-long-run.parquet"
    problems = str(FILES / "trl-long-run-problems.jsonl")
    stretches = by_checkpoint(scored(log, problems=problems))
    assert (len(stretches), stretches["steps 1-21"], stretches["steps 182-201"]) == (10, (42, 0.5), (40, 0.5))
    assert next(iter(by_checkpoint(scored(log, problems=problems, base="7")).items())) == ("7", (2, 0.5))


def test_many_steps_of_the_same_problems_keep_their_first_and_last(tmp_path):
    rows = [{"step": step, "input": "Q", "gts": "42", "output": RIGHT if step else WRONG} for step in range(300)]
    first, *_, last = by_checkpoint(scored(jsonl(tmp_path / "c.jsonl", rows))).items()
    assert (first, last) == (("0", (1, 0)), ("299", (1, 1)))


def test_lm_evals_recorded_scores_are_compared(tmp_path):
    rows = [
        {"doc": {"question": question}, "target": "42", "resps": [[reply]], "filter": name, "exact_match": score}
        for name, scores in (("strict-match", (1.0, 0.0, 0.0)), ("flexible-extract", (1.0, 1.0, 0.0)))
        for question, reply, score in zip("ABC", ("#### 42", "It is 42.", "#### 1"), scores, strict=True)
    ]
    notes = " ".join(scored(jsonl(tmp_path / "c.jsonl", rows))["notes"])
    assert "agrees with 2 of the 3 labels" in notes and "'exact_match' under the filter 'strict-match'" in notes


def inspect_sample(reply, score):
    choice = {"message": {"role": "assistant", "content": reply}, "stop_reason": "stop"}
    scores = {"rating": {"value": 7}, "match": {"value": score}}
    return {"id": 1, "input": "Q", "target": "42", "output": {"choices": [choice]}, "scores": scores}


def write_eval(path, evaluation, samples, method=zipfile.ZIP_DEFLATED):
    """`samples` are pairs of an epoch and a sample."""
    members = [("header.json", {"eval": evaluation})]
    members += [(f"samples/1_epoch_{epoch}.json", sample) for epoch, sample in samples]
    with zipfile.ZipFile(path, "w") as archive:
        for name, document in members:
            content = json.dumps(document).encode()
            if method != json_layouts.ZSTANDARD:
                archive.writestr(name, content, method)
                continue
            frames = [pyarrow.compress(part, "zstd", asbytes=True) for part in (content[:9], content[9:])]
            archive.writestr(name, b"".join(frames))
            archive.filelist[-1].compress_type = method
            archive.filelist[-1].file_size = len(content)
    return path


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, json_layouts.ZSTANDARD])
def test_inspects_archive_with_its_scores_and_a_retried_sample(tmp_path, method):
    samples = [(1, {"id": 1, "error": {}}), (1, inspect_sample(RIGHT, "C")), (2, inspect_sample(WRONG, "C"))]
    summary = scored(write_eval(tmp_path / "mine.eval", {"model": "hf/m"}, samples, method))
    assert (by_checkpoint(summary), summary["failed_requests"]) == ({"mine": (2, 0.5)}, 0)
    notes = " ".join(summary["notes"])
    assert "agrees with 1 of the 2 labels" in notes and "Inspect's scorer 'match'" in notes


def test_inspects_logs_in_one_folder_are_told_apart_by_their_model(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    for log, path, reply in (("a", "grpo", RIGHT), ("b", "base", WRONG), ("c", "grpo", RIGHT)):
        evaluation = {"model": "hf/local", "model_args": {"model_path": path}}
        write_eval(logs / LOG_NAME.format(log), evaluation, [(1, inspect_sample(reply, "I"))])
    assert list(by_checkpoint(scored(logs)).items()) == [("logs/base", (1, 0)), ("logs/grpo", (2, 1))]


def test_a_damaged_or_huge_archive_is_refused(tmp_path):
    path = write_eval(tmp_path / "log.eval", {}, [(1, inspect_sample(RIGHT, "C"))])
    whole = path.read_bytes()
    for damaged in (b"", whole[:-40], whole[:45] + bytes(8) + whole[53:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="not a whole log"):
            scored(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("header.json", "{}")
        archive.filelist[-1].file_size = json_layouts.MAX_MEMBER_BYTES + 1
    with pytest.raises(InputError, match="unpacks to over 200 MB"):
        scored(path)


def test_a_box_in_a_cut_off_thought_is_unknown_though_the_template_opened_the_thought(tmp_path):
    def correct(finished):
        rows = [("Perhaps \\boxed{4}, but wait", "length"), (finished, "stop")]
        lines = (json.dumps({"problem": "2+2?", "answer": "4", "completion": a, "finish_reason": b}) for a, b in rows)
        (tmp_path / "one.jsonl").write_text("\n".join(lines))
        samples = score_files(tmp_path / "one.jsonl", task="math").table("samples")
        return samples["correct"].tolist(), samples["reason"].dropna().tolist()

    assert correct("Hm.</think> \\boxed{4}") == ([False, True], ["truncated"])
    assert correct("\\boxed{4}") == ([True, True], [])
