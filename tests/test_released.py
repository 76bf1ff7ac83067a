"""What was released keeps working. The fixtures were written by the release of format version 1, commit 6f3303b."""

import json
import shutil
from pathlib import Path

import public_surface
import pytest

from entrance_lens import open_run
from entrance_lens.runs import store
from entrance_lens.studies import api

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = json.loads((FIXTURES / "surface-v1.json").read_text())
GONE = {"trace_attribution"}
"""CHANGELOG.md has the upgrade step."""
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
    if path[0] not in ("claims", "coverage_loss"):
        return False
    return any(str(key).startswith(("rule", "reason", *JUDGED_ANEW.get(name, ()))) for key in path)


@pytest.fixture(scope="module")
def today():
    return public_surface.surface()


def accepts_every_call(now, then):
    """Each old argument keeps its name and its place, and nothing must be given that needed not be."""

    def positional(parameters):
        return [name for name, kind, _ in parameters if "POSITIONAL" in kind]

    def required(parameters):
        return {name for name, _, needed in parameters if needed}

    return (
        positional(now)[: len(positional(then))] == positional(then)
        and {name for name, *_ in then} <= {name for name, *_ in now}
        and required(now) <= required(then)
    )


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_takes_what_it_took(today, name):
    then, now = RELEASED["names"][name], today["names"][name]
    assert accepts_every_call(now.get("parameters", []), then.get("parameters", []))
    assert set(then.get("members", [])) <= set(now.get("members", []))
    methods = then.get("methods", {}).items()
    assert [method for method, old in methods if not accepts_every_call(now["methods"][method], old)] == []


@pytest.mark.parametrize(
    "changed", [lambda b, a=1: 0, lambda a, b, c: 0, lambda a, *, b=1: 0, lambda a, b: 0, lambda a, c=1, b=1: 0]
)
def test_a_call_that_would_break_is_noticed(changed):
    released = public_surface.parameters(lambda a, b=1: 0)
    assert not accepts_every_call(public_surface.parameters(changed), released)
    assert accepts_every_call(public_surface.parameters(lambda a, b=1, c=2: 0), released)


def test_flags_keys_and_the_order_of_the_roles_stay(today):
    for kind in ("flags", "keys"):
        lost = {name: set(old) - set(today[kind][name]) - GONE for name, old in RELEASED[kind].items()}
        assert not any(lost.values()), lost
    assert today["roles"][: len(RELEASED["roles"])] == RELEASED["roles"]  # Gates and stored samples index them.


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
