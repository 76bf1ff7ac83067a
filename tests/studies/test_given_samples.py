"""Studies on samples that another engine drew. The kit's own sampler stands in for the server."""

import json
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pandas as pd
import pytest

from entrance_lens import InputError, compare, run_study
from entrance_lens.cli import main
from entrance_lens.report.writing import command
from entrance_lens.studies.study import study_values

pytestmark = pytest.mark.usefixtures("few_strengths")
pytestmark = pytest.mark.usefixtures("no_figures")
PAIR = ("organism:think-base", "organism:think-rl")
STUDY = {"problems": 3, "samples": 8, "max_new_tokens": 48, "top_p": 0.95, "device": "cpu"}
FLAGS = [word for key, value in STUDY.items() for word in (f"--{key.replace('_', '-')}", str(value))]
PROBES = "access,map"


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return compare(*PAIR, out=tmp_path_factory.mktemp("own"), probes=PROBES, groups="0-5", figures=False, **STUDY)


def drawn(run, label):
    """Each problem's row, and its samples as a server's choices."""
    samples = run.table("samples").query("checkpoint == @label")
    for problem in run.table("problems").itertuples():
        yield (
            problem,
            [
                {
                    "text": one.completion,
                    "token_ids": one.ids.tolist(),
                    "finish_reason": "length" if one.truncated else "stop",
                }
                for one in samples[samples["problem"] == problem.problem].itertuples()
            ],
        )


def evaluation(run, label, path, change=lambda choice: choice):
    """A file with each problem's own columns."""
    rows = [
        {"numbers": problem.numbers.tolist(), "target": problem.target, "choices": list(map(change, choices))}
        for problem, choices in drawn(run, label)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def read(out, files, **changes):
    return compare(*PAIR, out=out, samples_from=files, **STUDY | {"probes": "samples"} | changes)


def served(requests, replies, monkeypatch, capsys):
    """What the example script prints for these requests, from a server on this machine that gives these replies."""

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200 if self.path == "/v1/completions" else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": replies[tuple(body["prompt"])]}).encode())

    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(sys, "argv", ["", str(requests), f"http://127.0.0.1:{server.server_port}"])
        capsys.readouterr()
        runpy.run_path(Path(__file__).parents[2] / "examples" / "send_requests.py")
        server.shutdown()
    return capsys.readouterr().out


def test_prompts_go_out_and_their_samples_give_the_tables_of_a_study_that_drew_them(own, tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["compare", *PAIR, *FLAGS, "--write-prompts", str(tmp_path / "prompts")])
    for label, name in zip(("base", "rl"), PAIR, strict=True):
        requests = tmp_path / "prompts" / f"{label}.jsonl"
        bodies = [json.loads(line)["body"] for line in requests.read_text().splitlines()]
        wanted = {"model": name, "n": 8, "max_tokens": 48, "temperature": 1.0, "top_p": 0.95, "top_k": -1}
        assert all(wanted.items() <= body.items() for body in bodies)
        replies = {tuple(body["prompt"]): own for body, (_, own) in zip(bodies, drawn(own, label), strict=True)}
        (tmp_path / f"{label}.jsonl").write_text(served(requests, replies, monkeypatch, capsys))

    files = f"base={tmp_path / 'base.jsonl'}, RL={tmp_path / 'rl.jsonl'}"
    run = read(tmp_path / "run", files, probes=PROBES, groups="0-5")
    assert run.tables == sorted([*own.tables, "plausibility"])
    for name in own.tables:
        pd.testing.assert_frame_equal(run.table(name), own.table(name), check_dtype=False, atol=1e-4)
    assert "unlikely" not in " ".join(run.summary["findings"])
    assert "--samples-from base=" in command(run) and "read from rl.jsonl" in run.report.read_text()
    with pytest.raises(InputError, match=r"fewer than 8 samples of 3 of the 3 problems.*3 rows of other problems"):
        read(tmp_path / "other", files, seed=1)


def test_bare_texts_without_their_stop_are_judged_as_they_were_drawn(own, tmp_path):
    """As a trainer logs them: with the prompt alone, and beside other problems."""
    rows = [
        {
            "prompt": problem.prompt,
            "completion": one["text"].removesuffix("</answer>"),
            "finish_reason": one["finish_reason"],
        }
        for problem, choices in drawn(own, "rl")
        for one in [*choices, choices[0]]
    ]
    other = {"prompt": "Make 3 from 1, 1, 1. <think>", "completion": "No."}
    pd.DataFrame([other, *rows]).to_csv(tmp_path / "log.csv", index=False)
    study = "\n".join(
        f"{key} = {json.dumps(value)}" for key, value in (STUDY | {"base": PAIR[0], "rl": PAIR[1]}).items()
    )
    (tmp_path / "s.toml").write_text(f'{study}\nprobes = "samples"\nout = "run"\nsamples_from = {{rl = "log.csv"}}')
    run = run_study(tmp_path / "s.toml")
    columns = ["checkpoint", "completion", "truncated", "correct", "entrance", "canonical"]
    pd.testing.assert_frame_equal(run.table("samples")[columns], own.table("samples")[columns])
    assert "3 beyond the study's number of samples, 1 rows of other problems" in run.manifest["notes"][0]


def test_exchanged_files_are_refused_and_the_folder_then_takes_the_right_ones(own, tmp_path):
    files = {label: evaluation(own, label, tmp_path / f"{label}.jsonl") for label in ("base", "rl")}
    for label, other in (("base", "rl"), ("rl", "base")):
        with pytest.raises(InputError, match=f"given for '{label}' are likelier under '{other}'.*exchanged"):
            read(tmp_path / "run", {label: files[other]})
    read(tmp_path / "run", {"rl": files["rl"]})
    with pytest.raises(InputError, match="samples_from"):
        read(tmp_path / "run", {"rl": evaluation(own, "base", files["rl"])})


def test_a_response_that_a_file_has_twice_is_refused(own, tmp_path):
    rows = [
        {"numbers": problem.numbers.tolist(), "target": problem.target, "id": problem.problem}
        | {"choices": [choice | {"index": index} for index, choice in enumerate(choices[:4])]}
        for problem, choices in drawn(own, "rl")
    ]
    (tmp_path / "rl.jsonl").write_text("\n".join(map(json.dumps, rows * 2)))
    with pytest.raises(InputError, match=r"line 4: sample 0 .* is repeated from .*line 1"):
        read(tmp_path / "run", {"rl": tmp_path / "rl.jsonl"})


def test_without_a_budget_the_limit_is_the_one_that_the_file_was_drawn_with(own, tmp_path):
    run = read(tmp_path / "run", {"rl": evaluation(own, "rl", tmp_path / "rl.jsonl")}, max_new_tokens=None)
    assert run.table("samples")["tokens"].equals(own.table("samples")["tokens"])


def test_samples_that_were_drawn_colder_get_a_warning(own, tmp_path):
    run = read(tmp_path / "run", {"base": evaluation(own, "base", tmp_path / "base.jsonl")}, temperature=2.5)
    assert "a token is -" in run.summary["findings"][0]


def test_a_longer_sample_is_cut_at_the_studys_limit(own, tmp_path):
    run = read(tmp_path / "run", {"rl": evaluation(own, "rl", tmp_path / "rl.jsonl")}, max_new_tokens=30)
    ours, whole = (one.table("samples").query("checkpoint == 'rl'") for one in (run, own))
    assert [ids.tolist() for ids in ours["ids"]] == [ids[:30].tolist() for ids in whole["ids"]]
    assert ours["truncated"].tolist() == (whole["tokens"] > 30).tolist()


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda one: one | {"token_ids": [7, 7, 7]}, {}, "from another tokenizer"),
        (lambda one: {"text": " I need", "finish_reason": "length"}, {}, "cut off at .* as --max-new-tokens"),
        (lambda one: one, {"samples": 9}, "fewer than 9 samples of 3 of the 3"),
    ],
)
def test_samples_that_do_not_fit_the_study_are_refused_before_any_work(own, tmp_path, change, settings, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "run", {"rl": evaluation(own, "rl", tmp_path / "rl.jsonl", change)}, **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("a.jsonl", "base=FILE"),
        ("rl=a,rl=b", "each checkpoint once"),
        ("sft=a", "are: base, rl"),
        ("base=a,rl=./a", "its own"),
    ],
)
def test_the_files_must_each_name_a_checkpoint(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "run", files)


def test_files_of_samples_are_found_from_the_study_file_that_names_them(tmp_path):
    (tmp_path / "parent").mkdir()
    (tmp_path / "parent" / "first.toml").write_text('samples_from = { base = "base-*.jsonl" }')
    (tmp_path / "second.toml").write_text('extends = "parent/first.toml"')
    assert study_values(tmp_path / "second.toml")["samples_from"] == {"base": str(tmp_path / "parent" / "base-*.jsonl")}
