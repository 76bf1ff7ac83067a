"""What the first screen says under default settings."""

import json
import math
import re
import shutil

import pandas as pd
import pytest

import entrance_lens as el
from entrance_lens import figures
from entrance_lens.measuring import completions as sampling
from entrance_lens.models import layouts
from entrance_lens.models.pair import FORMAT_FILE
from entrance_lens.studies.resolve import PATIENCE, Length
from entrance_lens.tasks.judging import verdict

THINK = ("organism:think-base", "organism:think-rl")
SMALL = {"problems": 4, "samples": 8, "probes": "samples", "figures": False, "device": "cpu"}
TASK = el.load_task("countdown", "ramble")


def scored(tmp_path, of_base, of_rl):
    """Each function gives one problem's completions, from the spellings of each of its distinct solutions."""
    rows = []
    for problem in el.load_problems(TASK, 24, min_solutions=2):
        spellings = {}
        for solution in TASK.solutions(problem):
            spellings.setdefault(solution.distinct, {})[f"<answer> {solution.canonical} </answer>"] = None
        for checkpoint, write in (("base", of_base), ("rl", of_rl)):
            written = write([list(texts) for texts in spellings.values()])
            keys = {"numbers": problem.numbers, "target": problem.target, "checkpoint": checkpoint}
            rows += [keys | {"completion": text, "truncated": cut} for text, cut in written]
    (path := tmp_path / "samples.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return el.score_files(path).summary


def in_turn(spellings, spelling=lambda turn: turn):
    """Twelve samples that go through the solutions in turn."""
    chosen = [(spellings[number % len(spellings)], number // len(spellings)) for number in range(12)]
    return [(texts[spelling(turn) % len(texts)], False) for texts, turn in chosen]


def test_respelling_is_no_loss_of_solutions(tmp_path):
    summary = scored(tmp_path, in_turn, lambda spellings: in_turn(spellings, lambda _: 0))
    found = summary["claims"]["coverage_falls"]
    assert (found["verdict"], found["estimate"]) == ("inconclusive", 0)
    assert "of spellings falls" in summary["answer"]["What changed"]


def test_a_wordier_model_cannot_be_told_to_be_worse_and_the_first_screen_says_why(tmp_path):
    def terse(spellings):
        return [*in_turn(spellings)[:11], ("<answer>1</answer>", False)]

    summary = scored(tmp_path, terse, lambda spellings: in_turn(spellings)[:1] + [("Hmm. Hmm.", True)] * 11)
    (heading, first), *_ = summary["answer"].items()
    assert heading == "Most samples give no answer" and "'rl' wrote \"Hmm. Hmm.\"" in first and "'base' wrote" in first
    told = " ".join([*summary["answer"].values(), *summary["findings"]])
    assert "cannot be told" in told and "cut off" in told and not re.search(r"\b(falls|rises)\b", told)
    assert summary["claims"]["coverage_falls"]["verdict"] == "inconclusive"


def test_an_answer_survives_text_that_runs_on(tmp_path):
    summary = scored(tmp_path, lambda own: [(f"{text} And <answer> 1 +", True) for text, _ in in_turn(own)], in_turn)
    base, rl = (entry["measures"] for entry in summary["checkpoints"])
    assert base["pass_at_1"]["estimate"] == 1 and base["distinct_coverage"] == rl["distinct_coverage"]


def test_a_verdict_that_depends_on_which_answer_counts_is_unclear(tmp_path):
    summary = scored(tmp_path, in_turn, lambda own: [(f"{text} {own[0][0]}", False) for text, _ in in_turn(own)])
    found = summary["claims"]["coverage_falls"]
    assert found["low"] > 0 and found["verdict"] == "inconclusive" and "by the first one" in found["reason"]


@pytest.mark.parametrize(
    ("text", "in_a_thought", "reason"),
    [
        (r"So \boxed{4}. Next question: \boxed{", False, None),
        ("The answer is 4.\n\nQ: and what", False, None),
        ("The answer is 4", False, "truncated"),
        (r"<think> maybe \boxed{4}. Wait", False, "truncated"),
        (r"maybe \boxed{4}. Wait", True, "truncated"),
        (r"maybe \boxed{4}. </think> So it is", True, "truncated"),
        (r"Hmm. </think> \boxed{5}. Also", True, "wrong_value"),
    ],
)
def test_only_a_whole_answer_outside_a_thought_survives(text, in_a_thought, reason):
    task = el.load_task("math")
    (problem,) = el.load_problems(task, [{"problem": "2 + 2?", "answer": "4"}])
    assert verdict(task, problem, text, True, in_a_thought).reason == reason


def test_a_pool_of_found_solutions_is_counted(tmp_path):
    class Many:
        def correct(self, row, completion):
            return True

        def solution_of(self, row, completion):
            return completion

    rows = [
        {"problem": f"p{n}", "checkpoint": c, "completion": f"{c} {s}"}
        for n in range(20)
        for c in ("base", "rl")
        for s in range(8)
    ]
    (path := tmp_path / "many.jsonl").write_text("\n".join(map(json.dumps, rows)))
    summary = el.score_files(path, task=Many).summary
    assert [entry["measures"]["distinct_coverage"]["estimate"] for entry in summary["checkpoints"]] == pytest.approx(
        [8, 8]
    )
    assert (
        "The number of distinct solutions that 8 samples of a problem find goes from 8.00"
        in summary["answer"]["What changed"]
    )


def lengths(limit, ended_early, ended_lately, cut_off):
    tokens = [1] * ended_early + [limit] * (ended_lately + cut_off)
    truncated = [False] * (ended_early + ended_lately) + [True] * cut_off
    return pd.DataFrame({"tokens": tokens, "truncated": truncated, "reason": ["truncated" * cut for cut in truncated]})


@pytest.mark.parametrize(
    ("limit", "counts", "room", "higher"),
    [
        (256, (70, 15, 15), None, 512),
        (256, (90, 9, 1), None, None),
        (256, (85, 0, 15), None, None),
        (256, (0, 0, 100), None, 512),
        (PATIENCE, (0, 0, 100), None, None),
        (256, (70, 15, 15), 300, 300),
        (300, (70, 15, 15), 300, None),
    ],
    ids=["pays", "few are left", "loops", "slow to answer", "never answers", "near the end", "at the end"],
)
def test_the_limit_doubles_for_as_long_as_that_can_bring_answers(limit, counts, room, higher):
    samples = {"base": lengths(limit, 100, 0, 0), "rl": lengths(limit, *counts)}
    assert (Length(False, room).next_limit(limit, samples), Length(True, room).next_limit(limit, samples)) == (
        higher,
        None,
    )


def assert_same_samples(run, fresh):
    for name in ("samples", "entropy"):
        pd.testing.assert_frame_equal(run.table(name), fresh.table(name), atol=1e-4)


def test_with_no_limit_a_study_goes_on_and_its_edited_samples_get_the_limit_that_it_reached(tmp_path):
    (format := tmp_path / "short.toml").write_text('extends = "ramble"\nfirst_limit = 24')
    limits = el.Probe("limits", lambda b: [{"problem": c.key, "tokens": b.sampling.max_new_tokens} for c in b.cases])
    run = el.compare(*THINK, out=tmp_path / "open", format=format, **SMALL | {"probes": [limits]})
    (reached,) = set(run.table("limits")["tokens"])
    assert reached > 48 and (run.table("samples")["reason"] == "truncated").mean() <= 0.02
    assert "within" not in run.summary["answer"]["What changed"] and not (run.folder / "parts").exists()
    assert_same_samples(run, el.compare(*THINK, out=tmp_path / "fresh", max_new_tokens=reached, **SMALL))


def test_raising_a_budget_goes_on_with_the_stored_samples(tmp_path, monkeypatch):
    tight = el.compare(*THINK, out=tmp_path / "run", max_new_tokens=40, **SMALL)
    assert "within 40 tokens" in tight.summary["answer"]["What changed"]
    assert el.compare(*THINK, out=tmp_path / "run", **SMALL).table("samples")["tokens"].max() == 40
    fresh = el.compare(*THINK, out=tmp_path / "fresh", max_new_tokens=80, **SMALL)
    monkeypatch.setattr(sampling, "sample", None)
    raised = el.compare(*THINK, out=tmp_path / "run", max_new_tokens=80, **SMALL)
    assert_same_samples(raised, fresh)
    curve = figures.figure_table(raised, "length_limit").query("panel == 'pass@1' and series == 'within the limit'")
    accuracy = raised.measures.xs("pass_at_1", level="measure")["estimate"]
    assert curve["x"].max() == 80 and curve["estimate"].iloc[-1] == pytest.approx(accuracy.iloc[0] - accuracy.iloc[1])
    with pytest.raises(el.InputError, match="up to 80 tokens, and these 40"):
        el.compare(*THINK, out=tmp_path / "run", max_new_tokens=40, **SMALL)


@pytest.fixture
def copy_of_rl(tmp_path):
    return shutil.copytree(layouts.fetch(THINK[1]), tmp_path / "rl")


def with_context(folder, positions):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": positions}))
    return folder


def test_a_sample_that_fills_the_context_is_wrong_and_a_prompt_past_it_is_refused(tmp_path, copy_of_rl):
    run = el.compare(with_context(copy_of_rl, 40), out=tmp_path / "run", **SMALL)
    (found,) = run.summary["checkpoints"]
    assert found["failures"]["out_of_context"] == found["counts"]["truncated"] > 0 == found["counts"]["unknown"]
    with pytest.raises(el.InputError, match="has a context of 8"):
        el.compare(with_context(copy_of_rl, 8), out=tmp_path / "other", **SMALL)


def test_a_checkpoints_folder_can_name_its_format(tmp_path, copy_of_rl):
    (copy_of_rl / FORMAT_FILE).write_text('name = "mine"\nextends = "ramble"\n[sampling]\nmax_new_tokens = 4')
    run = el.compare(copy_of_rl, out=tmp_path / "run", **SMALL)
    assert (run.manifest["study"]["format"]["name"], run.table("samples")["tokens"].max()) == ("mine", 4)


def estimates(value):
    if isinstance(value, dict) and {"low", "high"} <= value.keys():
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from estimates(inner)


def test_a_free_text_study_tells_its_roles_and_has_one_interval_for_each_quantity(tmp_path):
    run = el.compare(*THINK, out=tmp_path, **SMALL | {"probes": "map"})
    for entry in run.summary["checkpoints"]:
        assert sum(share["estimate"] for share in entry["roles"].values()) == pytest.approx(1)
        at_once, whole = (entry["measures"][f"{name}_coverage"]["estimate"] for name in ("first_attempt", "distinct"))
        assert {"entrance", "retry_or_stop", "retry", "answer"} <= entry["roles"].keys() and 0 < at_once <= whole
    assert [one for one in estimates(run.summary) if one["low"] is not None and one["low"] == one["high"]] == []
    found, drawn = run.summary["map"]["coverage"], figures.figure_table(run, "map_coverage")
    for key in ("estimate", "low", "high"):
        assert drawn.query("series == 'cell'")[key].tolist() == pytest.approx([cell[key] for cell in found["cells"]])
        assert math.isclose(found["intervals"]["total"][key], run.summary["claims"]["coverage_falls"][key])
    assert "does not apply" not in run.report.read_text() and "over 8" not in " ".join(run.summary["findings"])
