"""Whole studies of a tiny pair, in formats that it was not made for."""

import json
from collections import Counter

import pytest
import tiny

from entrance_lens import compare, progress
from entrance_lens.analysis import arms, coverage
from entrance_lens.report import writing

pytestmark = pytest.mark.usefixtures("few_strengths")


@pytest.fixture
def drawn_by_stage(monkeypatch):
    drawn = Counter()
    monkeypatch.setattr(progress.Stage, "sampled", lambda stage, _, samples: drawn.update({stage: samples}))
    return drawn


def test_the_think_format_runs_every_probe_and_tells_the_time_left(llama, tmp_path, no_figures, drawn_by_stage):
    settings = {"problems": 2, "samples": 2, "max_new_tokens": 24, "format": "think", "probes": "all"}
    tables = {"forced_samples", "lens", "sweeps", "staircase", "direct", "forks", "when", "ranks", "neurons"}
    for attribute in ("entropy", "coverage"):
        run = compare(llama.base.name, llama.rl.name, out=tmp_path, attribute=attribute, **settings)
        assert run.manifest["study"]["unit"] == "distinct"
        if attribute == "entropy":
            assert run.summary["attribution"]["metric"] == "entropy" and run.summary["attribution"]["converged"]
    assert tables <= set(run.tables) and run.manifest["heads_of"] and len(run.table("heads")) == 2 * 3 * 4

    assert [stage.title for stage in drawn_by_stage if not stage.samples_each] == []
    of_expected = {stage.title: drawn / (stage.samples_each * stage.total) for stage, drawn in drawn_by_stage.items()}
    assert max(of_expected.values()) < 1.3, of_expected
    assert min(of_expected[name] for name in ("ranks", "neurons", "directions", "when (rl)")) > 0.9, of_expected


@pytest.mark.parametrize("style", ["expression", "free"])
def test_a_format_in_natural_language_gets_prompt_arms_and_every_figure(llama, tmp_path, monkeypatch, style):
    """The free style is pointed at the tiny model's own answers, so that its sampled arms have correct samples."""
    rows = [json.dumps({"numbers": problem.numbers, "target": problem.target}) for problem in tiny.PROBLEMS]
    (tmp_path / "p.jsonl").write_text("\n".join(rows))
    lead_in = 'lead_in = " Try:"' if style == "free" else ""
    (tmp_path / "f.toml").write_text(
        f'style = "{style}"\nprompt = "{tiny.FORMAT.prompt}"\nstop = "\\n"\n'
        f'diversity_prompts = ["Vary.", "Be odd."]\n{lead_in}'
    )
    monkeypatch.setattr(writing, "save_figure", tiny.unsaved)
    settings = {"samples": 24, "max_new_tokens": 14, "probes": "controls,prompts", "device": "cpu"}
    files = {"problems": tmp_path / "p.jsonl", "format": tmp_path / "f.toml", "out": tmp_path / "out"}
    run = compare(llama.base.name, llama.rl.name, **files, **settings)
    accuracy = arms.measured(run, "pass_at_1")
    assert not accuracy["prompt", "prompt 1", 0.0].equals(accuracy["rl", "", 0.0])
    assert run.summary["claims"]["prompting_fails"]["n"] == 2
    assert 'id="prompts"' in run.report.read_text()
    assert "base_logits" in arms.kinds(run)
    if style == "free":
        assert accuracy["rl", "", 0.0].tolist() == pytest.approx(coverage.sampled(run, "pass", 1)["rl"].tolist())
