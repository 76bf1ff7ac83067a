import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def test_the_first_study(example, monkeypatch):
    from entrance_lens.figures import attribution, catalogue

    monkeypatch.setattr(catalogue, "SECTIONS", {"The map": [attribution.HEATMAP]})
    assert example("first_study")["run"].claims.loc["coverage_falls", "verdict"] == "supported"
    assert Path("runs/first/attribution-column.pdf").read_bytes().startswith(b"%PDF")


def test_a_custom_intervention_beside_transformer_lens_and_nnsight(example):
    names = example("custom_intervention")
    ours, *theirs = names["found"].values()
    assert theirs == pytest.approx([ours, ours], abs=1e-4)
    assert abs(ours - names["unedited"].logprobs.item()) > 0.01


def test_a_task_of_ones_own(example, no_figures):
    samples = example("own_task")["run"].table("samples")
    assert set(samples["entrance"].dropna()) <= set("+-*/") and 0 < samples["correct"].mean() < 1
