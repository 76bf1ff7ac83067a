"""Whole studies: what they write, how they resume, and what they refuse to overwrite."""

import json
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import scipy.stats
import tiny
from filelock import FileLock

from entrance_lens import InputError, compare, open_run, run_study
from entrance_lens.analysis import arms, coverage
from entrance_lens.analysis.claim import decide
from entrance_lens.cli.printing import print_run
from entrance_lens.figures import figure_table
from entrance_lens.probes.built_in import CLAIMS
from entrance_lens.probes.entrance import entrance_results
from entrance_lens.report import writing
from entrance_lens.report.page import save_figure
from entrance_lens.runs import work
from entrance_lens.stats.intervals import mean
from entrance_lens.studies import resolve
from entrance_lens.studies.api import report_seeds

SAVED = {"attribution", *(claim.figure for claim in CLAIMS.values())} - {"prompts"}
SMALL = {"problems": 4, "samples": 4, "probes": "access,likelihood", "device": "cpu"}


@pytest.fixture(scope="module")
def organism_run(tmp_path_factory):
    """Without the two slowest probes, and with only the verdicts' figures saved."""
    probes = ["default", "staircase", "shapley", "controls"]
    settings = {"problems": 24, "samples": 32, "save_residuals": True, "probes": probes}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resolve, "SMALL_PARAMETERS", 0)
        patch.setitem(resolve.PROBLEMS_PER_UNIT, "large", 16)
        patch.setattr(
            writing, "save_figure", lambda t, stem: (save_figure if stem.name in SAVED else tiny.unsaved)(t, stem)
        )
        return compare(
            "organism:base", ["organism:rl-50", "organism:rl"], out=tmp_path_factory.mktemp("run"), **settings
        )


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_run_folder_holds_everything_and_its_attribution_adds_up(organism_run):
    folder, summary = organism_run.folder, organism_run.summary
    for name in SAVED:
        assert (folder / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (folder / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert sorted(path.stem for path in (folder / "tables").iterdir()) == organism_run.tables
    assert not (folder / "parts").exists()
    assert "majority_vote" not in summary["checkpoints"][0]["measures"]
    assert len(list(folder.glob("residuals/*/*.safetensors"))) == 3 * 24
    assert [entry["label"] for entry in organism_run.manifest["checkpoints"]] == ["base", "rl-1", "rl"]
    found = summary["attribution"]
    assert (found["metric"], len(found["blocks"])) == ("coverage", 6)
    assert sum(found["blocks"]) + found["other"] == pytest.approx(found["total"], rel=0.02)
    outside = organism_run.table("attribution").query("part in ['embedding', 'final_norm', 'unembedding']")
    assert found["other"] == pytest.approx(outside["value"].sum() / 24)
    exact = organism_run.table("unit_probabilities").query("unit == 'canonical'").groupby("checkpoint")["probability"]
    totals = {"coverage": found["total"], "pass_at_1": (exact.sum()["base"] - exact.sum()["rl"]) / 24}
    assert {outcome: own["total"] for outcome, own in summary["map"].items()} == pytest.approx(totals, abs=1e-4)
    for own in summary["map"].values():
        assert len(own["cells"]) == 7 * 3
        assert sum(cell["estimate"] for cell in own["cells"]) == pytest.approx(own["total"], abs=0.005)


def test_the_organisms_samples_agree_with_its_exact_probabilities(organism_run):
    difference = coverage.sampled(organism_run, "family") - coverage.predicted(organism_run, "family")
    for label in ("base", "rl"):
        found = mean(difference[label])
        assert abs(found.estimate) < 0.75 * (found.high - found.low)
    for entry in organism_run.summary["checkpoints"]:
        assert entry["counts"]["correct_but_not_listed"] == 0
        assert entry["counts"]["correct"] + sum(entry["failures"].values()) == 24 * 32


def test_the_report_is_rebuilt_from_tables_without_torch(organism_run, tmp_path):
    folder = shutil.copytree(
        organism_run.folder, tmp_path / "moved", ignore=shutil.ignore_patterns("figures", "*.html", "summary*")
    )
    script = (
        "import sys; sys.modules['torch'] = None; from entrance_lens.report import telling as t; every = t.sections; "
        "t.sections = lambda run: {'The map': every(run)['Where the gap sits'][:3]}; "
        "from entrance_lens.cli import main; main()"
    )
    done = subprocess.run([sys.executable, "-c", script, "report", folder], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == str(folder / "report.html")
    assert open_run(folder).summary == organism_run.summary
    page = (folder / "report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 3
    exported = pd.read_csv(folder / "export" / "tables" / "samples.csv")
    assert exported["completion"].tolist() == organism_run.table("samples")["completion"].tolist()
    assert "coverage\\_falls & supported" in (folder / "export" / "claims.tex").read_text()
    assert "http" not in page.replace("\n", " ").split("<img")[0]


def test_an_interrupted_run_resumes_to_the_same_tables(tmp_path, monkeypatch, no_figures):
    monkeypatch.setitem(resolve.PROBLEMS_PER_UNIT, "small", 2)
    whole = compare("organism:base", "organism:rl", out=tmp_path / "whole", **SMALL)
    write_part, written = work.write_part, []

    def interrupted(folder, name, tables, record):
        written.append(name)
        if len(written) == 6:
            tables = tables | {"never finished": None}
        write_part(folder, name, tables, record)

    monkeypatch.setattr(work, "write_part", interrupted)
    with pytest.raises(AttributeError):
        compare("organism:base", "organism:rl", out=tmp_path / "cut", **SMALL)
    with pytest.raises(InputError, match="not finished"):
        open_run(tmp_path / "cut")
    resumed = compare("organism:base", "organism:rl", out=tmp_path / "cut", **SMALL)
    assert len(written) == len(set(written)) + 1
    assert resumed.tables == whole.tables
    for name in whole.tables:
        pd.testing.assert_frame_equal(resumed.table(name), whole.table(name))

    monkeypatch.setattr(resolve, "load", None)
    assert compare("organism:base", "organism:rl", out=tmp_path / "cut", **SMALL).summary == whole.summary


@pytest.mark.parametrize(
    ("rl", "change", "message"),
    [("organism:rl", {"samples": 3}, "samples is 4 there and 3 here"), ("organism:rl-50", {}, r"weights\.rl is")],
)
def test_a_folder_with_another_study_is_left_alone(tmp_path, no_figures, rl, change, message):
    compare("organism:base", "organism:rl", out=tmp_path, **SMALL)
    before = files_of(tmp_path)
    with pytest.raises(InputError, match=message):
        compare("organism:base", rl, out=tmp_path, **SMALL | change)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_with_other_files_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="left as it is"):
        compare("organism:base", "organism:rl", out=tmp_path, **SMALL)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_two_runs_do_not_share_a_folder(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another run"):
        compare("organism:base", "organism:rl", out=tmp_path, **SMALL)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 99, "study": {}}))
    with pytest.raises(InputError, match="newer release"):
        open_run(tmp_path)


def test_a_study_file_reads_paths_beside_itself_and_counts_what_it_leaves_out(tmp_path, no_figures):
    (tmp_path / "mine.csv").write_text("numbers,target\n4 3 2 1,10\n1 2 3 4,10\n1 1 1 1,30\n2 3 5 7,17\n1 2 3 5,11\n")
    (tmp_path / "trained.jsonl").write_text('{"nums": [5, 1, 3, 2], "target": 11}')
    (tmp_path / "s.toml").write_text(
        'base = "organism:base"\nrl = "organism:rl"\nproblems = "mine.csv"\nprobes = ["samples"]\nout = "out"'
        '\nexclude = "trained.jsonl"'
    )
    run = run_study(tmp_path / "s.toml")
    assert run.folder == tmp_path / "out"
    assert run.manifest["problems"] == {"studied": 2, "unsolvable": 1, "duplicates": 1, "excluded": 1, "too_large": 0}
    assert "no claim is made about coverage" in " ".join(run.summary["findings"])


def test_models_that_barely_solve_get_no_map_and_names_stay_text(tmp_path):
    hostile = r"<script>$\frac{%_&$"
    base, rl = (
        tiny.save(tiny.random_model("gpt2", seed), tmp_path / name) for seed, name in enumerate(["base", hostile])
    )
    run = compare(base, rl, out=tmp_path / "out", problems=3, samples=4, max_new_tokens=8, probes="attribution")
    findings = " ".join(run.summary["findings"])
    assert "barely solve the task" in findings
    assert "No sample is correct, so no map is drawn" in findings and run.summary["attribution"] is None
    assert {claim["verdict"] for claim in run.summary["claims"].values()} == {"inconclusive", "not_applicable"}
    assert "<script>$" not in run.report.read_text()


def test_every_claim_has_a_verdict_that_follows_from_its_interval_and_a_figure(organism_run):
    claims, page = organism_run.summary["claims"], organism_run.report.read_text()
    assert list(claims) == list(CLAIMS)
    assert claims["prompting_fails"]["verdict"] == "not_applicable"
    assert (claims["free_repair"]["n"], claims["free_repair"]["verdict"]) == (16, "inconclusive")
    assert claims["free_repair"]["problems_to_settle"] >= 30
    for claim in claims.values():
        if claim["figure"]:
            assert (claim["verdict"] == "supported") == (claim["low"] > 0 and claim["n"] >= 20)
            assert (organism_run.folder / claim["figure"]).is_file()
            anchor = claim["figure"].removeprefix("figures/").removesuffix(".png")
            assert page.index(f'href="#{anchor}"') < page.index('id="findings"') < page.index(f'id="{anchor}"')


def test_the_answer_leads_one_screen_and_its_numbers_are_the_tables(organism_run, capsys):
    print_run(organism_run)
    lines, summary = capsys.readouterr().out.splitlines(), organism_run.summary
    assert len(lines) <= 35 and max(map(len, lines[:-1])) <= 120 and lines[0].startswith("What changed: RL finds")
    base, _, rl = (entry["measures"]["predicted_distinct_coverage"] for entry in summary["checkpoints"])
    assert f"falls from {base['estimate']:.2f} to {rl['estimate']:.2f}" in summary["answer"]["What changed"]
    assert "in block 5" in summary["answer"]["Where"] and "(blocks 4–5)" in summary["answer"]["The paper's claim"]
    assert f"Of a gap of {summary['attribution']['total']:.2f} in coverage" in summary["answer"]["The paper's claim"]
    shares = [int(share) for share in re.findall(r"(-?\d+)% \[", summary["answer"]["Where"])]
    assert sum(shares[:3]) == pytest.approx(100, abs=3)
    repair = summary["claims"]["free_repair"]
    _, with_margin = repair["contrasts"].values()
    assert repair["effects"]["pass@1 gained over RL"]["estimate"] == pytest.approx(with_margin["estimate"] - 0.02)


def test_one_number_has_one_label_and_one_interval(organism_run):
    rl = organism_run.summary["checkpoints"][-1]["measures"]
    rows = {
        "distinct_coverage": figure_table(organism_run, "coverage").query("panel == 'distinct solutions' and x == 32"),
        "predicted_distinct_coverage": figure_table(organism_run, "frontier"),
    }
    for name, table in rows.items():
        (drawn,) = table.query("series == 'RL'").to_dict("records")
        assert {key: drawn[key] for key in rl[name]} == pytest.approx(rl[name], abs=1e-5)
    for name in ("frontier", "temperature", "logit_mix", "splices", "pooled"):
        assert figure_table(organism_run, name)["quantity"].iloc[0] == "predicted coverage@32 of distinct solutions"
    assert "free reasoning" not in organism_run.report.read_text()


def test_a_verdict_and_its_figure_have_one_interval_where_most_problems_do_not_change(organism_run, monkeypatch):
    whole = arms.change

    def on_five_problems(run, measure):
        change = whole(run, measure).copy()
        change.iloc[5:] = 0.0
        return change

    monkeypatch.setattr(arms, "change", on_five_problems)
    restored = next(iter(CLAIMS["late_layers"].contrasts(organism_run).values()))
    judged = decide({"restored": restored}, len(restored)).contrasts["restored"]
    drawn = figure_table(organism_run, "late_layers").query("x == 'late third'").iloc[0]
    assert (drawn["low"], drawn["high"]) == pytest.approx((judged.low, judged.high), abs=1e-5)
    assert judged == mean(restored)


def test_arms_that_must_coincide_do(organism_run):
    table = arms.measured(organism_run, "family")
    assert len(set(table["blend"])) == 20
    exact = coverage.predicted(organism_run, "family")
    for arm, label in ((("rl", "", 0.0), "rl"), (("base", "", 0.0), "base"), (("blend", "all", 1.0), "base")):
        assert table[arm].tolist() == pytest.approx(exact[label].tolist(), abs=1e-4)
    assert table["splice", "", 4.0].tolist() == pytest.approx(table["blend", "late", 1.0].tolist(), abs=1e-6)
    assert entrance_results.loss_split(organism_run).sum(axis=1).tolist() == pytest.approx(
        coverage.gap(exact).tolist(), abs=1e-5
    )
    accuracy = arms.measured(organism_run, "pass_at_1")
    halfway = (accuracy["rl", "", 0.0] + accuracy["base", "", 0.0]) / 2
    assert accuracy["pooled", "", 0.5].tolist() == pytest.approx(halfway.tolist(), abs=1e-5)


def test_runs_from_several_seeds_are_shown_one_by_one_with_a_t_interval(tmp_path, no_figures):
    names = ("organism:rl-50", "organism:rl-150", "organism:rl")
    runs = [compare("organism:base", name, out=tmp_path / name[9:], **SMALL | {"samples": 16}) for name in names]
    summary = report_seeds([run.folder for run in runs], tmp_path / "seeds")
    (entry,) = summary["claims"]["coverage_falls"]["contrasts"].values()
    gaps = [run.summary["claims"]["coverage_falls"]["estimate"] for run in runs]
    assert [own["estimate"] for own in entry["runs"]] == gaps
    expected = scipy.stats.ttest_1samp(gaps, 0).confidence_interval()
    assert (entry["across_seeds"]["low"], entry["across_seeds"]["high"]) == pytest.approx(tuple(expected))
    assert "rl-150" in (tmp_path / "seeds" / "report.html").read_text()
    with pytest.raises(InputError, match="another training seed"):
        report_seeds([runs[0].folder] * 2, tmp_path / "twice")
    other = compare("organism:base", "organism:rl", out=tmp_path / "other", **SMALL)
    with pytest.raises(InputError, match="samples is 4 there and 16 here"):
        report_seeds([runs[0].folder, other.folder], tmp_path / "mixed")


def test_a_checkpoint_against_itself_is_flagged_and_nothing_is_found(tmp_path, no_figures):
    run = compare("organism:rl", "organism:rl", out=tmp_path, problems=2, samples=8, probes="attribution,shapley")
    assert run.summary["findings"][0] == "The base and the RL checkpoint have identical weights."
    assert "is too small to attribute" in " ".join(run.summary["findings"])
    assert run.summary["attribution"]["blocks"] == [0] * 6
