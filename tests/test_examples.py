import json
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import tiny

import entrance_lens
from entrance_lens import open_run
from entrance_lens.figures import figure_table
from entrance_lens.studies.api import rebuild_report

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def test_the_first_study(example, monkeypatch, coverage_map_alone):
    from entrance_lens.probes.layer_map import map_plots

    tiny.draw_only(monkeypatch, *(plot.name for plot in map_plots.PLOTS))
    assert example("first_study")["run"].claims.loc["coverage_falls", "verdict"] == "supported"
    assert Path("runs/first/attribution-column.pdf").read_bytes().startswith(b"%PDF")


def test_the_notebook_is_stored_without_outputs_and_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = json.loads((EXAMPLES / "map_to_samples.ipynb").read_text(encoding="utf-8"))["cells"]
    names = {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        assert cell["outputs"] == [] and cell["execution_count"] is None
        code = "".join(cell["source"])
        assert "from entrance_lens." not in code
        exec(compile(code, cell["id"], "exec"), names)  # noqa: S102
    plt.close("all")

    assert names["found"].adds_up and names["found"].total.high < 0
    assert names["shifts"]["by_the_head"].abs().max() > 1e-4
    assert set(names["accuracy"].index).isdisjoint(names["found"].gap.index)
    assert names["against_rl"]["swapped there"].estimate < 0
    assert 0 < len(names["changed"]) < len(names["pairs"]) / 2


def test_a_custom_intervention_beside_transformer_lens_and_nnsight(example):
    names = example("custom_intervention")
    ours, *theirs = names["found"].values()
    assert theirs == pytest.approx([ours, ours], abs=1e-4)
    assert abs(ours - names["unedited"].logprobs.item()) > 0.01


@pytest.mark.parametrize(("name", "most"), [("own_probe", 30), ("own_task", 40), ("own_claim", 15)])
def test_an_addition_is_short_and_uses_public_names_alone(name, most):
    text = (EXAMPLES / f"{name}.py").read_text()
    assert len(text.splitlines()) <= most
    assert set(re.findall(r"\bel\.(\w+)", text)) <= set(entrance_lens.__all__)
    assert set(re.findall(r"\bhooks\.(\w+)", text)) <= set(entrance_lens.hooks.__all__)
    assert "from entrance_lens." not in text


def test_a_task_of_ones_own(example, no_figures):
    run = example("own_task")["run"]
    samples = run.table("samples")
    assert set(samples["entrance"].dropna()) <= set("+-*/") and 0 < samples["correct"].mean() < 1
    found = samples.dropna(subset="canonical").groupby("problem")
    by_hand = found.apply(lambda own: own.query("checkpoint == 'rl'")["canonical"].nunique())
    assert run.measures.loc[("organism:rl", "canonical_coverage"), "estimate"] == pytest.approx(by_hand.sum() / 24)
    assert "distinct solutions found by 16 samples" in run.report.read_text().lower()
    assert "which count as zero in coverage" in " ".join(run.summary["findings"])


def test_a_probe_of_ones_own_shows_in_the_report_which_is_made_again_without_its_code(example, no_figures):
    run = example("own_probe")["run"]
    assert len(run.table("stream_norm")) == 2 * 20 * 6
    page = run.report.read_text()
    assert 'id="stream_norm"' in page and "norm at the entrance changes by" in page
    drawn = figure_table(open_run(run.folder), "stream_norm").query("series == 'RL' and x == 5")
    by_hand = run.table("stream_norm").query("checkpoint == 'rl' and block == 5")["norm"].mean()
    assert drawn[["estimate", "n"]].to_numpy().tolist() == [[pytest.approx(by_hand), 20]]
    assert rebuild_report(run.folder).report.read_text() == page


def test_a_claim_of_ones_own_shows_in_the_report(example, no_figures):
    run = example("own_claim")["run"]
    assert run.claims.loc["rl_repeats_itself", ["verdict", "n"]].tolist() == ["supported", 20]
    page = run.report.read_text()
    assert 'href="#rl_repeats_itself"' in page and 'id="rl_repeats_itself"' in page
