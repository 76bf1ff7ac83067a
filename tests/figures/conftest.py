import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny
from playwright.sync_api import sync_playwright

from entrance_lens.studies.api import rebuild_report

STORED = Path(__file__).parents[1] / "fixtures" / "run-v1"
HOSTILE = r"=1+1 </script><img src=x> $\frac{ %_& $"
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a run's report. The test fails if the page has an error, or asks for anything but itself."""
    faults, pages = [], []

    def opened(run, address=""):
        pages.append(page := browser.new_page())
        itself = ("data:", "blob:", run.report.as_uri())
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("request", lambda request: request.url.startswith(itself) or faults.append(request.url))
        page.goto(run.report.as_uri() + address)
        page.wait_for_selector("body[data-ready]")
        return page

    yield opened
    for page in pages:
        page.close()
    assert faults == []


@pytest.fixture(scope="session")
def stored():
    return STORED


@pytest.fixture(scope="session")
def hostile():
    return HOSTILE


@pytest.fixture(scope="session")
def hostile_run(tmp_path_factory):
    """The stored run, with that text as a checkpoint's name and in its completions."""
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("hostile") / "run")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["checkpoints"][1]["name"] = HOSTILE.replace("</", "<")
    manifest["checkpoints"][-1]["name"] = manifest["given"]["rl"][-1] = HOSTILE
    (folder / "manifest.json").write_text(json.dumps(manifest))
    samples, examples = (pd.read_parquet(folder / "tables" / f"{name}.parquet") for name in ("samples", "examples"))
    samples.assign(completion=HOSTILE).to_parquet(folder / "tables" / "samples.parquet")
    examples["tokens"] = [[HOSTILE, *tokens[1:]] for tokens in examples["tokens"]]
    examples.to_parquet(folder / "tables" / "examples.parquet")
    wanted = ("attribution", "coverage", "trajectory")
    with pytest.MonkeyPatch.context() as patch:
        tiny.draw_only(patch, *wanted)
        return rebuild_report(folder)
