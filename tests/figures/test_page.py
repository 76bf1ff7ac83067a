"""The report in a browser, from disk."""

import base64
import io
import json
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
from playwright.sync_api import expect, sync_playwright

from entrance_lens import Run, compare, open_run, score_files
from entrance_lens.analysis import coverage
from entrance_lens.cli import main
from entrance_lens.probes.layer_map import map_checks
from entrance_lens.report import explorer
from entrance_lens.report.explorer import REASONS
from entrance_lens.report.writing import write_report
from entrance_lens.tasks.countdown.parser import Reason

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def page(browser, hostile_run):
    page, faults = browser.new_page(), []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on(
        "request",
        lambda request: request.url.startswith(("data:", hostile_run.report.as_uri())) or faults.append(request.url),
    )
    page.goto(hostile_run.report.as_uri())
    yield page
    assert faults == []


def test_the_explorer_sorts_by_coverage_lost_and_shows_a_problem(page, hostile_run, hostile):
    lost = coverage.gap(coverage.sampled(hostile_run, "family"))
    page.get_by_role("link", name="Problem by problem").click()
    names = page.locator("#explorer .list tbody a")
    expect(page.locator("th[aria-sort=descending]")).to_have_text("lost")
    assert lost[names.all_inner_texts()].is_monotonic_decreasing and names.count() == 6
    page.locator("#explorer").get_by_role("button", name="lost").click()
    assert lost[names.all_inner_texts()].is_monotonic_increasing
    expect(page.locator("th[aria-sort=ascending]")).to_have_text("lost")

    page.get_by_role("searchbox").fill(problem := lost.index[2])
    expect(names).to_have_count(1)
    names.click()
    expect(page.locator("#problem h3")).to_have_text(problem)
    family, *shown = page.locator("#problem tbody tr").first.locator("td").all_inner_texts()
    family = family.removesuffix("given up")
    access = (
        hostile_run.table("access").set_index(["problem", "family", "checkpoint"]).sort_index().loc[problem, family]
    )
    assert list(map(float, shown)) == pytest.approx(
        access.loc[["base", "rl"], ["access", "execution"]].T.to_numpy().ravel(), abs=1e-3
    )

    first = page.locator("#problem pre span").first
    assert first.text_content() == hostile
    first.hover()
    shift = hostile_run.table("examples").query("problem == @problem")["shift"].iloc[0][0]
    expect(page.get_by_role("tooltip")).to_contain_text(
        f"{abs(shift):.2f} nats {'less' if shift > 0 else 'more'} likely"
    )


def test_a_heatmap_cell_shows_its_interval_and_a_figure_links_its_data(page, hostile_run):
    cell = map_checks.cell_means(hostile_run).query("layer == '5' and role == 'first_operator'").iloc[0]
    page.locator("i[data-tip^='block 5, first operator']").hover()
    expect(page.get_by_role("tooltip")).to_contain_text(
        f"{cell.estimate:+.4f} [{cell.low:+.4f}, {cell.high:+.4f}], n = 6"
    )
    link = page.locator("a[download='attribution.csv']").get_attribute("href")
    table = pd.read_csv(io.BytesIO(base64.b64decode(link.partition(",")[2]))).set_index(["y", "x"])
    assert table["estimate"]["block 5", "first operator"] == pytest.approx(cell.estimate, rel=1e-4)


def test_the_answer_comes_first_and_the_rest_is_folded(page, hostile):
    page.set_viewport_size({"width": 1280, "height": 800})
    assert page.locator("#answer dt").all_inner_texts() == ["What changed", "Where", "The paper's claim", "Caveats"]
    expect(page.locator("#answer")).to_be_in_viewport(ratio=1)
    expect(page.locator("#attribution")).to_be_in_viewport()
    assert page.locator("h2").all_inner_texts()[:2] == ["By layer and position", "Questions and answers"]
    assert page.locator("h1").inner_text().endswith(hostile) and page.locator("img").count() == 3
    assert page.locator("details.part[open]").count() == 0


def test_whole_figures_fit_a_phone_and_the_navigation_follows_the_reader(page):
    page.set_viewport_size({"width": 390, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach((part) => (part.open = true))")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert all(
        0 <= (box := image.bounding_box())["x"] < box["x"] + box["width"] <= 390 for image in page.locator("img").all()
    )
    expect(page.locator("nav [aria-current]")).to_have_text("Answer")
    page.locator("#measures").evaluate("(part) => part.scrollIntoView()")
    expect(page.locator("nav [aria-current]")).to_have_text("Measures")
    expect(page.locator("nav [aria-current]")).to_be_in_viewport()


def test_a_figure_can_be_saved_as_png_and_pdf(page):
    for kind, start in (("png", b"\x89PNG"), ("pdf", b"%PDF")):
        link = page.locator(f"a[download='attribution.{kind}']").get_attribute("href")
        assert base64.b64decode(link.partition(",")[2]).startswith(start)


def test_a_problem_is_chosen_by_keyboard_and_is_still_there_after_a_reload(page):
    page.get_by_role("link", name="Problem by problem").click()
    third = page.locator("#explorer .list tbody a").all_inner_texts()[2]
    page.get_by_role("searchbox").focus()
    for key in ("ArrowDown",) * 4 + ("ArrowUp",):
        page.keyboard.press(key)
    expect(page.locator("#problem h3")).to_have_text(third)
    page.reload()
    expect(page.locator("#problem h3")).to_have_text(third)
    expect(page.locator("#problem h3")).to_be_in_viewport()


def test_a_problem_is_found_by_its_numbers_in_any_form_or_by_its_prompt(page, hostile_run):
    page.get_by_role("link", name="Problem by problem").click()
    problem = hostile_run.table("problems").iloc[3]
    numbers, names = problem["problem"].split()[:4], page.locator("#explorer .list tbody a")
    for typed in (",".join(numbers), " ".join(reversed(numbers)), problem["prompt"].upper()):
        page.get_by_role("searchbox").fill(typed)
        expect(names).to_have_text([problem["problem"]])
    page.get_by_role("searchbox").fill("1234")
    expect(page.get_by_role("status")).to_contain_text("None of these 6 problems")


def test_the_openings_that_rl_gave_up_are_marked(page, hostile_run):
    page.get_by_role("link", name="Problem by problem").click()
    access = hostile_run.table("access").pivot(index=["problem", "family"], columns="checkpoint", values="access")
    own = access.loc[page.locator("#problem h3").inner_text()].query("base >= 0.05 and rl <= base / 4")
    marked = page.locator("#problem td:has(mark)").all_inner_texts()
    assert marked and {text.removesuffix("given up").split()[0] for text in marked} == set(own.index)


def test_long_samples_keep_their_start_and_their_answer_in_a_box_that_scrolls(browser, stored, tmp_path):
    run = open_run(shutil.copytree(stored, tmp_path / "run"))
    words = ["start", *[" word"] * 9000, " answer"]
    examples = run.table("examples").assign(tokens=lambda t: [words] * len(t), shift=lambda t: [np.ones(9002)] * len(t))
    write_report(Run(run.folder, run.manifest, {"examples": examples}), figures=False)
    page = browser.new_page()
    page.goto(f"{run.report.as_uri()}#problems")
    sample = page.locator("#problem > pre").first
    assert re.fullmatch(r"start( word)+ … 2,336 tokens are left out … ( word)+ answer", sample.text_content())
    assert sample.bounding_box()["height"] < 320


def test_a_scored_report_explains_each_reason_with_examples(browser, tmp_path, hostile, monkeypatch):
    tiny.draw_only(monkeypatch)
    texts = {"wrong_numbers": "<answer>2 + 3</answer>", "wrong_value": f"{hostile}<answer>2 * 3 * 4</answer>"}
    rows = [{"numbers": [2, 3, 4], "target": 9, "completion": text} for text in (*texts.values(), "2 + 3 + 4")]
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, rows)))
    page = browser.new_page()
    page.goto(score_files(tmp_path / "c.jsonl", out=tmp_path / "out").report.as_uri())
    page.get_by_role("link", name="Samples that count as wrong").click()
    for reason, text in texts.items():
        expect(page.locator(f"#wrong-{reason} + p")).to_have_text(REASONS[reason])
        expect(page.locator(f"#wrong-{reason} ~ pre").first).to_have_text(text)
    assert set(REASONS) == set(Reason)


def test_the_command_in_a_stored_report_asks_for_the_same_study(page, hostile, capsys):
    words = shlex.split(page.locator("#command").text_content())
    with pytest.raises(SystemExit):
        main(["organism:rl" if word == hostile else word for word in (*words[1:], "--dry-run")])
    assert "problems: 6\nsamples: 16 a problem" in capsys.readouterr().out


def test_the_command_in_a_report_gives_the_same_tables(browser, tmp_path, monkeypatch, no_figures):
    monkeypatch.chdir(tmp_path)
    settings = {"problems": 2, "samples": 3, "probes": "access,likelihood", "seed": 5, "top_p": 0.9, "steps": [0, 7]}
    first, page = compare("organism:base", "organism:rl", out=tmp_path / "first", **settings), browser.new_page()
    page.goto(first.report.as_uri())
    with pytest.raises(SystemExit, match="0"):
        main(shlex.split(page.locator("#command").text_content())[1:])
    again = open_run("runs/again")
    assert again.tables == first.tables and again.summary == first.summary
    for name in first.tables:
        pd.testing.assert_frame_equal(again.table(name), first.table(name))


def test_long_examples_are_cut_to_a_budget(hostile_run, monkeypatch):
    monkeypatch.setattr(explorer, "MAX_TOKENS", 6 * 6 * 4)
    examples = [example for problem in explorer.problems(hostile_run) for example in problem["examples"]]
    assert {(len(example["start"] + example["end"]), bool(example["cut"])) for example in examples} == {(4, True)}
