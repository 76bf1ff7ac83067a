"""What was released keeps working. The fixtures `run-v1*` were written by commit 6f3303b, and the others by ff34c66."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

from entrance_lens import open_run
from entrance_lens.cli.commands import app
from entrance_lens.figures import figure_names
from entrance_lens.runs import store
from entrance_lens.studies import api

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED_DOCS = (FIXTURES / "released-docs.md").read_text("utf-8")
PROGRAMS = re.findall(r"```python\n(.*?)```", RELEASED_DOCS, re.DOTALL)
CORRECTED = ("loss_split", "preamble_share")
"""The entries of a summary that came from a method which has been retired."""
JUDGED_ANEW = {
    "run-v1": ("coverage_loss", "coverage_falls", "access_not_execution", "late minus the ", "late minus RL "),
    "run-v1-free": ("low", "high", "verdict"),
    "run-v1-think": ("low", "high"),
    "run-v1-scored": ("low", "high"),
}
"""Keys, or their starts, under which a rule of a verdict has been corrected.

The first run has an exact gap, a part of the loss with no entrance, and baselines at other accuracies. The second has
constant contrasts, and claims that were not measured. In the last two most problems have no gap, which widens its
interval.
"""


def is_corrected(name, path):
    if path[0] in ("attribution", "trace_attribution") and path[-1] in ("low", "high") and path[2] != "total":
        return True  # The release resampled these in another order of the problems than its other measures.
    if "approaches_at_equal_correct" in path:
        return True
    if path[0] not in ("claims", "coverage_loss"):
        return False
    return any(str(key).startswith(("rule", "reason", *JUDGED_ANEW.get(name, ()))) for key in path)


@pytest.mark.parametrize("number", range(len(PROGRAMS)))
def test_a_program_in_the_released_docs_runs(number, tmp_path, monkeypatch, tables_of_figures, capsys):
    if any(PROGRAMS[number] in page.read_text("utf-8") for page in FIXTURES.parents[1].glob("docs/*.md")):
        pytest.skip("it is still in the docs, and test_docs runs it")
    monkeypatch.chdir(tmp_path)
    exec(PROGRAMS[number], {})  # noqa: S102
    assert capsys.readouterr().out.startswith("[")


def test_the_commands_in_the_released_docs_are_understood():
    commands = typer.main.get_command(app).commands
    lines = re.findall(r"^entrance-lens (.*)", RELEASED_DOCS, re.MULTILINE)
    assert len(lines) > 20
    for line in lines:
        name, *words = shlex.split(line, comments=True)
        known = {flag for option in commands[name].params for flag in (*option.opts, *option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known, line


def leaves(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else None
    if items is None:
        return {path: value}
    return {inner: leaf for key, item in items for inner, leaf in leaves(item, (*path, key)).items()}


def is_wider(path, then, now):
    """An interval now allows for unseen problems where most agree."""
    if path[-1] not in ("low", "high") or None in (then[path], now.get(path)):
        return False
    return now[path] < then[path] if path[-1] == "low" else now[path] > then[path]


@pytest.mark.parametrize("name", ["run-v1", "run-v1-think", "run-v1-free", "run-v1-scored", "run-v1-experiment"])
def test_a_stored_run_gives_every_value_of_its_summary_again(tmp_path, no_figures, monkeypatch, name):
    """The findings are sentences, and may be worded anew."""
    monkeypatch.setattr("entrance_lens.report.export.export", lambda run: None)
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    store.finish(store.Run(folder, store.read_manifest(folder)))  # One is stored as its parts.
    stored = open_run(folder).summary
    then = leaves({key: value for key, value in stored.items() if key not in ("findings", *CORRECTED)})
    now = leaves(api.rebuild_report(folder).summary)
    then = {path: value for path, value in then.items() if not is_corrected(name, path)}
    assert len(then) > 100
    changed = [path for path, value in then.items() if now.get(path, "lost") != pytest.approx(value, abs=1e-9)]
    assert [(path, then[path], now.get(path)) for path in changed if not is_wider(path, then, now)] == []


@pytest.mark.parametrize("name", ["run-ff34c66", "run-ff34c66-think"])
def test_a_run_with_a_chain_a_race_and_tokens_chosen_by_divergence_opens_whole(tmp_path, tables_of_figures, name):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    stored, tables = open_run(folder).summary, {path: path.read_bytes() for path in folder.glob("tables/*")}
    run = api.rebuild_report(folder)
    assert tables == {path: path.read_bytes() for path in folder.glob("tables/*")}
    assert {"attribution", "cross_sampling", "divergence", "neurons", "blend_grid"} <= set(figure_names(run))
    then, now = (
        leaves({key: summary[key] for key in ("map", "attribution", "changes")}) for summary in (stored, run.summary)
    )
    estimates = {path: value for path, value in then.items() if path[-1] not in ("low", "high")}
    assert len(estimates) > 100 and {path: now.get(path) for path in estimates} == pytest.approx(estimates, abs=1e-9)
