"""The map in whole studies: when there is none, on which problems, and in runs stored with retired methods."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny

from entrance_lens import InputError, Run, compare, open_run
from entrance_lens.figures import figure_table
from entrance_lens.probes.layer_map import map_steps
from entrance_lens.report import writing
from entrance_lens.runs import store
from entrance_lens.studies import api, resolve
from entrance_lens.studies.study import Study

pytestmark = pytest.mark.usefixtures("few_strengths")
STORED = Path(__file__).parents[1] / "fixtures" / "run-v1-free"
THINK = ("organism:think-base", "organism:think-rl")
AS_STORED = {"problems": 3, "samples": 6, "traces": 3, "attribute": "coverage", "unit": "family", "device": "cpu"}
AS_STORED["probes"] = "attribution,blends"


def resolved(**settings):
    return resolve.resolve(Study.parse({"base": THINK[0], "rl": THINK[1]} | settings, "test"))


def test_the_chosen_groups_and_the_blocks_add_up_to_the_sampled_gaps(tmp_path, no_figures):
    settings = {"format": "steps-free", "problems": 4, "samples": 8, "top_p": 0.9, "device": "cpu"}
    run = compare("organism:base", "organism:rl", out=tmp_path, probes="map", groups="4", **settings)
    base, rl = (entry["measures"] for entry in run.summary["checkpoints"])
    measures = {"coverage": "distinct_coverage", "pass_at_1": "pass_at_1", "pass_at_k": "pass_at_n"}
    assert list(run.summary["map"]) == [*measures, "length", "cut_off"]
    for outcome, name in measures.items():
        found = run.summary["map"][outcome]
        assert found["total"] == pytest.approx(base[name]["estimate"] - rl[name]["estimate"])
        assert sum(cell["estimate"] for cell in found["cells"]) == pytest.approx(found["total"], abs=1e-6)
        groups = {tuple(group["blocks"]): group["estimate"] for group in found["intervals"]["groups"]}
        assert list(groups) == [(0, 1, 2, 3, 5), (4,), ()]
        blocks = [block["estimate"] for block in found["blocks"]]
        assert (blocks[4], sum(blocks) + groups[()]) == pytest.approx((groups[4,], found["total"]), abs=1e-6)
        assert list(found["intervals"]["positions"])[:3] == ["prompt", "entrance", "first_attempt"]


def test_a_gap_too_small_to_attribute_gets_a_message_and_no_sampling(tmp_path, no_figures):
    run = compare(THINK[1], THINK[1], out=tmp_path, problems=2, samples=4, probes="attribution", device="cpu")
    findings = " ".join(run.summary["findings"])
    assert "So no map is drawn" in findings
    assert run.summary["map"] == {} and "path_samples" not in run.tables


def test_checkpoints_that_write_no_entrance_get_a_message_and_no_integration(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "save_figure", tiny.unsaved)
    run = compare(
        *THINK, out=tmp_path, problems=2, samples=4, max_new_tokens=1, probes="attribution,shapley", groups="thirds"
    )
    assert "No sample of the base or the RL checkpoint has an entrance" in " ".join(run.summary["findings"])
    assert run.summary["attribution"] is None
    assert {cell["positions"] for cell in run.summary["map"]["pass_at_1"]["cells"]} == {"prompt", "preamble"}


def test_the_think_organism_is_studied_on_problems_with_several_distinct_solutions():
    def fewest(study, unit="distinct"):
        return min(len({getattr(one, unit) for one in study.task.solutions(problem)}) for problem in study.problems)

    assert [fewest(resolved(**given)) for given in ({}, {"min_solutions": 1}, {"problems": 200})] == [2, 1, 1]
    by_spellings = resolved(unit="canonical", min_solutions=3)
    assert (fewest(by_spellings, "canonical"), fewest(by_spellings)) == (3, 1)
    with pytest.raises(InputError, match="Only 97 solvable held-out problems with 2 or more distinct solutions"):
        resolved(problems=200, min_solutions=2)


def test_groups_that_the_model_lacks_are_refused_before_any_work():
    with pytest.raises(InputError, match="blocks, which are 0 to 5"):
        resolved(groups="0-9")


def test_a_study_file_that_asked_for_finer_groups_gets_the_map_by_block(tmp_path):
    (tmp_path / "old.toml").write_text('base = "a"\nrl = "b"\nsplit = 2\nprobes = ["blends", "trace_attribution"]')
    assert api.study_from_file(tmp_path / "old.toml", None).probes == ("blends", "map")


def test_a_finished_run_with_retired_tables_opens_whole_with_notes(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "save_figure", tiny.unsaved)
    folder = shutil.copytree(STORED, tmp_path / "run")
    store.finish(Run(folder, store.read_manifest(folder)))
    before = {path: path.read_bytes() for path in folder.glob("tables/*")}
    run = api.rebuild_report(folder)
    assert {"attribution", "cell_swaps", "trace_attribution", "screen"} <= run.retired.keys()
    assert "access-only" in open_run(folder).table("attribution").attrs["note"]
    assert not run.table("samples").attrs
    assert all(note in run.summary["findings"] for note in run.retired.values())
    assert "retired" in run.summary["attribution"]["note"]
    assert all("retired" in figure_table(run, name)["panel"][0] for name in ("attribution", "trace_attribution"))
    assert run.summary["map"] == {} and "--min-solutions 1" in writing.command(run)
    assert compare(*THINK, out=folder, **AS_STORED).retired == run.retired
    assert before == {path: path.read_bytes() for path in folder.glob("tables/*")}


def test_an_unfinished_run_keeps_its_samples_and_makes_its_maps_again(tmp_path, no_figures, monkeypatch):
    folder = shutil.copytree(STORED, tmp_path / "run")
    for path in folder.glob("parts/*/samples.parquet"):  # As if an older grader had read them otherwise.
        pd.read_parquet(path).assign(correct=False).to_parquet(path)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(map_steps, "path_samples", None)
        compare(*THINK, out=folder, **AS_STORED)
    run, stored = compare(*THINK, out=folder, **AS_STORED), Run(STORED, store.read_manifest(STORED))
    for name in ("samples", "forced_samples"):
        assert run.table(name)["completion"].tolist() == stored.table(name)["completion"].tolist()
    assert run.table("samples")["correct"].tolist() == stored.table("samples")["correct"].tolist()
    assert not run.retired and "screen" not in run.tables
    assert run.summary["attribution"] is None
    assert len(run.summary["map"]["coverage"]["blocks"]) == 6
    assert not run.table("arms").duplicated(["kind", "window", "value", "problem"]).any()
