"""One question, one folder: what a newcomer to the package may rely on."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import grimp
import pandas as pd
import pytest
import tiny

import entrance_lens as el
from entrance_lens.figures import figure_table
from entrance_lens.probes.built_in import QUESTIONS
from entrance_lens.studies.api import rebuild_report

PACKAGE = Path(el.__file__).parent
FIXTURES = Path(__file__).parent / "fixtures"
BUILT_ON = {"samples", "layer_map"}
"""Every study draws samples, and other questions start from the map."""


@pytest.fixture(scope="module")
def imports():
    """With those inside functions, and those that are only for types."""
    graph = grimp.build_graph("entrance_lens", cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def test_no_imports_go_in_a_circle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_two_files_share_a_name():
    names = Counter(path.name for path in PACKAGE.rglob("*.py") if path.name != "__init__.py")
    assert [name for name, count in names.items() if count > 1] == []


def test_the_report_imports_no_question_and_a_question_imports_only_the_map(imports):
    def question_of(module):
        return next((name for name in QUESTIONS if module.startswith(f"entrance_lens.probes.{name}")), None)

    for module, imported in imports.items():
        used = set(map(question_of, imported)) - {None, question_of(module)}
        if module.startswith("entrance_lens.report"):
            assert used == set()
        elif question_of(module):
            assert used <= {"layer_map"}


def test_questions_are_removed_with_their_folders_and_lines_and_reports_need_no_torch(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "entrance_lens")
    listing = package / "probes" / "built_in.py"
    for question in set(QUESTIONS) - BUILT_ON:
        shutil.rmtree(package / "probes" / question)
        listing.write_text(listing.read_text().replace(f'    "{question}",\n', ""))
    shutil.copytree(FIXTURES / "run-ff34c66", tmp_path / "stored")
    program = """
import sys
import entrance_lens as el
from entrance_lens.report.writing import write_report
write_report(el.open_run("stored"), figures=False)
print("torch" in sys.modules)
el.compare("organism:base", "organism:rl", out="new", problems=2, samples=4, figures=False)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout == "False\n" and done.returncode == 0, done.stderr[-2000:]
    for run in (el.open_run(tmp_path / name) for name in ("stored", "new")):
        assert list(run.summary["claims"]) == ["coverage_falls"] and run.summary["attribution"]["blocks"]


def copied_into_one_file(question, renamed):
    """Its folder's files end to end, the measuring first, with each of these quoted names changed."""
    paths = sorted((PACKAGE / "probes" / question).glob("*.py"), reverse=True)
    text = "\n".join(ast.unparse(ast.parse(path.read_text())) for path in paths).replace("MEASURE.", "")
    return re.sub(rf"'({'|'.join(renamed)})'", r"'my_\1'", text)


def test_a_built_in_probe_runs_from_a_file_of_the_users_with_its_figure_finding_and_claim(tmp_path, monkeypatch):
    text = copied_into_one_file("likelihood", ["likelihood", "entrance_shift"])
    text = text.replace("Plot('shift'", "Plot('my_shift'").replace("figure='shift'", "figure='my_shift'")
    (tmp_path / "mine.py").write_text(text)
    tiny.draw_only(monkeypatch, "shift")
    probes = f"access,likelihood,{tmp_path / 'mine.py'}:LIKELIHOOD"
    run = el.compare("organism:base", "organism:rl", out=tmp_path / "run", problems=24, samples=16, probes=probes)
    (tmp_path / "mine.py").unlink()
    monkeypatch.setattr("entrance_lens.report.export.export", lambda run: None)
    run = rebuild_report(run.folder)
    pd.testing.assert_frame_equal(run.table("my_likelihood"), run.table("likelihood"))
    mine, built_in = (figure_table(run, name)[["estimate", "low", "high"]] for name in ("my_shift", "shift"))
    pd.testing.assert_frame_equal(mine, built_in)
    assert (run.folder / "figures" / "my_shift.png").exists()
    claims = run.summary["claims"]
    assert claims["my_entrance_shift"] == claims["entrance_shift"] | {"figure": "figures/my_shift.png"}
    assert claims["my_entrance_shift"]["verdict"] == "supported"
    assert sum(finding.startswith("The log-probability of the listed") for finding in run.summary["findings"]) == 2


def test_a_users_probe_chooses_its_next_step_from_the_last(tmp_path):
    def accuracy(block, batch):
        swapped = batch.outcomes(batch.rl, [el.hooks.ModuleSwap(batch.base, el.hooks.branches([block]))])
        return swapped.assign(block=block)

    def steps(batch):
        selection, judges = batch.split()
        for block in (0, 5):
            yield el.Step("swap", lambda some, b=block: accuracy(b, some), depends={"block": block}, cases=selection)
        best = int(batch.results.table("best_swap").groupby("block")["distinct"].mean().idxmax())
        yield el.Step("swap", lambda some: accuracy(best, some), depends={"block": best}, cases=judges)

    probe = el.Probe("best_swap", steps=steps, of="pair", answer=lambda run: {"My answer": "The last block."})
    run = el.compare("organism:base", "organism:rl", out=tmp_path, problems=6, samples=4, probes=[probe], figures=False)
    assert run.table("best_swap")["block"].value_counts().to_dict() == {5: 6, 0: 2}
    assert list(run.summary["answer"])[-2:] == ["My answer", "Caveats"]
