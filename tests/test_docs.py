import re
from pathlib import Path

import pytest

import entrance_lens
from entrance_lens import hooks, load_format
from entrance_lens.figures import report
from entrance_lens.studies.study import PROBES, Study

ROOT = Path(__file__).parents[1]
USAGE = (ROOT / "docs" / "usage.md").read_text(encoding="utf-8")


def snippets(language):
    return re.findall(rf"```{language}\n(.*?)```", USAGE, flags=re.DOTALL)


@pytest.mark.parametrize("code", snippets("python"), ids=["study", "engine"])
def test_the_python_snippets_run(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "SECTIONS", {})
    exec(code, {})  # noqa: S102
    assert capsys.readouterr().out.startswith("[")


def test_the_format_snippet_loads(tmp_path):
    (path := tmp_path / "mine.toml").write_text(snippets("toml")[0])
    assert load_format(str(path)).sampling.max_new_tokens == 1024


def test_every_key_and_probe_is_documented():
    assert [name for name in (*Study.model_fields, *PROBES) if f"`{name}`" not in USAGE] == []


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize("module", [entrance_lens, hooks])
def test_every_public_name_exists(module):
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
