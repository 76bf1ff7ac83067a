import re
from pathlib import Path

import make_api
import pytest

import entrance_lens
from entrance_lens import Countdown, Puzzle, figures, hooks, load_format
from entrance_lens.probes.built_in import PROBE_NAMES
from entrance_lens.report import writing
from entrance_lens.report.page import Drawn
from entrance_lens.studies.api import study_from_file
from entrance_lens.studies.study import Experiment, Study
from entrance_lens.tasks.format import Format
from entrance_lens.training import recipe
from entrance_lens.training.recipe import Dpo, Rl, Sft

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md")}


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], flags=re.DOTALL)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page}-{number}")
        for page in ("report", "extending")
        for number, code in enumerate(snippets(page, "python"))
    ],
)
def test_the_python_snippets_run(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(writing, "save_figure", lambda *_: Drawn("", "", []))
    exec(code, {})  # noqa: S102
    assert capsys.readouterr().out.startswith("[")


def test_the_python_page_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(writing, "save_figure", lambda *_: Drawn("", "", []))
    names = {}
    for code in snippets("python", "python"):
        exec(code, names)  # noqa: S102
    assert names["runs"].loc["coverage"].loc["early minus late", "n"] == 20
    assert names["gain"].estimate > 0 and names["gain"].estimate > names["by_chance"].estimate


def test_the_format_snippet_loads(tmp_path):
    (path := tmp_path / "mine.toml").write_text(snippets("inputs", "toml")[0])
    assert "[1, 2]" in Countdown(load_format(str(path))).prompt(Puzzle((1, 2), 3))


def test_the_training_snippets_load(tmp_path):
    own, study = snippets("training", "toml")
    (tmp_path / "mine.toml").write_text(own)
    (tmp_path / "study.toml").write_text(study)
    assert study_from_file(tmp_path / "study.toml", None).arms["mine"].lora.rank == 16


def test_every_recipe_and_its_keys_are_documented():
    kinds = (recipe.Recipe, Sft, Dpo, Rl, recipe.Lora, recipe.Members, recipe.Shape, Experiment)
    names = [
        *(key for kind in kinds for key in kind.model_fields),
        *(path.stem for path in recipe.BUILT_IN.glob("*.toml")),
    ]
    assert [name for name in names if not re.search(rf"`\[?{name}\]?`", PAGES["training"])] == []


def test_every_key_and_probe_is_documented():
    assert [name for name in (*Study.model_fields, *PROBE_NAMES) if f"`{name}`" not in PAGES["usage"]] == []
    assert [name for name in Format.model_fields if f"`{name}`" not in PAGES["inputs"]] == ["name"]


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("studies/*/*.md")):
        for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize("module", [entrance_lens, hooks, figures])
def test_every_public_name_exists(module):
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_the_api_reference_describes_every_argument_and_is_current():
    things = {name: thing for name, thing in make_api.public() if callable(thing)}
    missing = {
        name: {p.name for p in make_api.parameters(own)} - make_api.described(own).keys()
        for name, own in things.items()
    }
    assert {name: own for name, own in missing.items() if own} == {}
    assert PAGES["api"] == make_api.page(), "run python docs/make_api.py"


def test_the_readmes_python_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), flags=re.DOTALL)
    names = {}
    exec(code.replace("problems=20", "problems=3"), names)  # noqa: S102
    assert names["swap"] and "estimate" in capsys.readouterr().out
