import json
from pathlib import Path

import pytest

from entrance_lens import load_format, open_run
from entrance_lens.models.adapters import base_name
from entrance_lens.models.pair import FORMAT_FILE
from entrance_lens.probes.layer_map import cells, trail
from entrance_lens.studies.api import study_from_file

STUDIES = Path(__file__).parents[2] / "studies"
PAIR = STUDIES / "real-pair"


def test_the_adapters_are_small_and_stack_in_any_clone():
    assert sum(path.stat().st_size for path in PAIR.rglob("*.safetensors")) < 25e6
    assert base_name(PAIR / "base") == "HuggingFaceTB/SmolLM2-135M"
    trained = sorted(PAIR.glob("rl*"))
    assert {"rl-20", "rl-40", "rl"} < {folder.name for folder in trained}
    for folder in (*trained, PAIR / "control"):
        assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == "../base"
        assert Path(base_name(folder)) == (PAIR / "base").resolve()


def test_the_study_file_names_the_pair_and_has_enough_problems_for_a_verdict():
    study = study_from_file(STUDIES / "real-pair.toml", None)
    assert [Path(name).resolve() for name in (study.base, *study.rl)] == [(PAIR / n).resolve() for n in ("base", "rl")]
    assert study.problems >= 30


def test_each_folder_names_the_format_that_it_was_trained_in():
    for config in PAIR.glob("*/adapter_config.json"):
        assert load_format(str(config.with_name(FORMAT_FILE))) == load_format(str(PAIR / "format.toml"))


def test_the_stored_run_is_that_of_the_study_file_and_gives_its_map():
    run, study = open_run(PAIR / "run"), study_from_file(STUDIES / "real-pair.toml", None)
    assert sum(path.stat().st_size for path in run.folder.glob("tables/*")) < 10e6
    for key in ("problems", "samples", "max_new_tokens", "min_solutions"):
        assert run.manifest["given"][key] == getattr(study, key)
    stored = [block["estimate"] for block in run.summary["map"]["coverage"]["blocks"]]
    assert run.map("coverage").by("block")["estimate"].tolist() == pytest.approx(stored) and len(stored) == 30


def test_the_page_gives_the_real_reason_why_a_clear_gap_is_not_established():
    run = open_run(PAIR / "run")
    doubts = {name: trail._doubt(run, name, cells.of_outcome(run, name)) for name in ("coverage", "pass_at_1")}
    assert "cut off" in doubts["coverage"] and "chance" not in doubts["coverage"]
    assert doubts["pass_at_1"] == ""
