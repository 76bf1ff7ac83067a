"""pass@k from counts and labels, and the band for its difference."""

import json
import math

import numpy as np
import pandas as pd
import pass_band
import pytest
import tiny

from entrance_lens import InputError, compare, open_run, score_files
from entrance_lens.cli import main
from entrance_lens.figures import figure_table
from entrance_lens.probes.samples.pass_curve import simultaneous_band

SHARPENED = {"base": [4] * 100, "rl": [16] * 70 + [0] * 30}
"""Correct samples among 16."""


def jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def count_files(folder, counts, samples=16):
    return [
        jsonl(folder / f"{name}.jsonl", [{"id": problem, "n": samples, "c": c} for problem, c in enumerate(hits)])
        for name, hits in counts.items()
    ]


def curve_of(source, **settings):
    return pd.DataFrame(score_files(source, **settings).summary["pass_at_k_curve"])


def said_of_the_curve(source):
    return " ".join(finding for finding in score_files(source).summary["findings"] if "In pass@k" in finding)


def test_the_published_curves_and_band_of_deepscaler(shared_data):
    published = json.loads((shared_data / "deepscaler" / "expected.json").read_text())
    summary = score_files(shared_data / "deepscaler").summary
    curve = pd.DataFrame(summary["pass_at_k_curve"])
    assert curve["k"].tolist() == published["ks"]
    assert curve["base"].tolist() == pytest.approx(published["base_pass_at_k"], abs=1e-12)
    assert curve["rl"].tolist() == pytest.approx(published["rl_pass_at_k"], abs=1e-12)
    assert curve["low"].tolist() == pytest.approx(published["lower"], abs=0.003)
    assert curve["high"].tolist() == pytest.approx(published["upper"], abs=0.003)


def test_with_no_difference_the_band_excludes_zero_in_about_one_study_in_twenty():
    assert 0.02 <= pass_band.misses(pass_band.unchanged, "mixed", problems=60, samples=16, studies=400) / 400 <= 0.08


def test_where_no_problem_differs_the_band_still_has_width():
    band = simultaneous_band(np.zeros((30, 600)))
    assert (band.low < 0).all() and band.high[-1] > 2 / 30


def test_counts_give_the_unbiased_curve_a_sentence_and_a_figure(tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["score", *map(str, count_files(tmp_path, SHARPENED)), "--out", str(tmp_path / "run")])
    run = open_run(tmp_path / "run")
    curve = pd.DataFrame(run.summary["pass_at_k_curve"])
    assert curve["base"].tolist() == pytest.approx([1 - math.comb(12, k) / math.comb(16, k) for k in range(1, 17)])
    assert curve["difference"].tolist() == pytest.approx((0.7 - curve["base"]).tolist())
    first_loss = curve.query("high < 0")["k"].min()
    printed = " ".join(capsys.readouterr().out.split())
    assert f"the base is surely ahead from k = {first_loss} up to the 16" in printed
    assert f"RL is surely ahead at k = 1 to {curve.query('low > 0')['k'].max()}." in printed
    assert "entropy" not in printed
    drawn = figure_table(run, "pass_at_k_difference")["high"].dropna()
    assert drawn.tolist() == pytest.approx((-curve["low"]).tolist())


@pytest.mark.parametrize(
    "counts", [{"base": [4] * 50, "rl": [4] * 50}, {"base": [16] * 19, "rl": [0] * 19}, {"base": [4] * 50}]
)
def test_no_sentence_without_a_difference_or_enough_problems_or_two_checkpoints(tmp_path, counts):
    assert said_of_the_curve(count_files(tmp_path, counts)) == ""


def test_no_lead_is_sure_that_cut_off_samples_could_undo(tmp_path):
    def rows(ending):
        base = [{"checkpoint": "base", "id": n, "correct": [True] * 4} for n in range(40)]
        return base + [row | {"checkpoint": "rl", "correct": [False] * 4, "finish_reason": ending} for row in base]

    assert "the base is surely ahead at every k" in said_of_the_curve(jsonl(tmp_path / "c.jsonl", rows("stop")))
    doubtful = said_of_the_curve(jsonl(tmp_path / "c.jsonl", rows("length")))
    assert "surely" not in doubtful and "RL has 160 of them in 160" in doubtful


def test_labels_lists_tables_and_texts_give_the_curve_of_their_counts(tmp_path):
    counts = {"base": [1, 2, 0], "rl": [4, 0, 3]}
    expected = curve_of(count_files(tmp_path, counts, samples=4))
    lists = pd.DataFrame(
        {"checkpoint": name, "problem": f"Q{problem}", "correct": [sample < c for sample in range(4)]}
        for name, hits in counts.items()
        for problem, c in enumerate(hits)
    )
    labels = lists.explode("correct").assign(id=range(24))
    tables = [lists, labels, labels.assign(reward=np.where(labels["correct"], 1.0, -1.0)).drop(columns="correct")]
    tables.append(lists.explode("correct").assign(answer="1", completion=lambda rows: rows.pop("correct").astype(int)))
    tables.append(lists.assign(n=4, c=lists["correct"].map(sum)).drop(columns="correct"))
    for table in tables:
        table.to_csv(path := tmp_path / "c.csv", index=False)
        pd.testing.assert_frame_equal(curve_of(path, task="math")[["base", "rl", "n"]], expected[["base", "rl", "n"]])


def test_every_k_is_of_the_same_problems(tmp_path):
    base, rl = count_files(tmp_path, {"base": [4, 4, 4, 16], "rl": [8, 8, 8]})
    jsonl(rl, [*map(json.loads, rl.read_text().splitlines()), {"id": 3, "n": 2, "c": 0}])
    curve = curve_of([base, rl])
    assert (set(curve["n"]), curve["difference"][0]) == ({3}, 0.25)


def test_counts_have_no_order_that_could_pass_for_new_problems(tmp_path):
    base, rl = np.random.default_rng(0).binomial(16, 0.06, (2, 1000)).tolist()
    found = score_files(count_files(tmp_path, {"base": base, "rl": rl})).summary["problems_found"]
    assert all(found[name]["low"] < 0 < found[name]["high"] for name in ("gained_beyond_chance", "lost_beyond_chance"))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": 1, "n": 4, "c": 5}], "`c` is 5, and `n` only 4"),
        ([{"id": 1, "n": 0, "c": 0}], "must be from 1 to"),
        ([{"id": 1, "n": 10**12, "c": 0}], "must be from 1 to 100,000"),
        ([{"id": n, "n": 10**5, "c": 0} for n in range(60)], "line 51: the files have over 5,000,000 samples"),
        ([{"id": 1, "n": 4, "c": 0.5}], "`c` is '0.5'"),
        ([{"id": 1, "n": 4, "c": -1}], "`c` is '-1'"),
        ([{"id": 1, "n": 4, "c": None}], "a row needs `n` and `c`"),
        ([{"n": 4, "c": 1}], "needs an `id`"),
        ([{"id": 1, "n": 4, "c": 1}] * 2, "line 2: '1' has counts already"),
        ([{"id": 1, "n": 4, "correct": 1}], "--columns c=NAME"),
        ([{"id": 1, "score": 0.7}], "'0.7' is neither true nor false"),
        ([{"id": 1, "correct": None}], "neither true nor false"),
        ([{"id": 1, "correct": True}, {"id": 1, "completion": "1"}], "line 2: .*rows of one kind"),
    ],
)
def test_a_bad_count_or_label_is_named(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        score_files(jsonl(tmp_path / "c.jsonl", rows))


def test_compare_gives_the_band_that_its_counts_do(tmp_path, monkeypatch):
    tiny.draw_only(monkeypatch)
    run = compare("organism:base", "organism:rl", out=tmp_path / "run", problems=20, samples=8, probes="samples")
    counts = run.table("samples").groupby(["checkpoint", "problem"])["correct"].agg(n="size", c="sum").reset_index()
    counts.rename(columns={"problem": "id"}).to_parquet(path := tmp_path / "counts.parquet")
    pd.testing.assert_frame_equal(curve_of(path), pd.DataFrame(run.summary["pass_at_k_curve"]))
