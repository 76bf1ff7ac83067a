"""The report in a browser, from disk."""

import base64
import io
import json
import re
import shlex
import shutil
from urllib.parse import urlencode

import numpy as np
import pandas as pd
import pytest
import tiny
from playwright.sync_api import expect

from entrance_lens import Probe, Run, compare, open_run, score_files
from entrance_lens.analysis import coverage
from entrance_lens.cli import main
from entrance_lens.probes.entrance import entrance_results
from entrance_lens.probes.layer_map import map_checks
from entrance_lens.report import explorer
from entrance_lens.report.explorer import REASONS
from entrance_lens.report.writing import write_report
from entrance_lens.tasks.countdown.parser import Reason


@pytest.fixture
def page(visit, hostile_run):
    return visit(hostile_run)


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

    first = page.locator("#problem > pre span").first
    assert first.text_content() == hostile
    first.hover()
    shift = hostile_run.table("examples").query("problem == @problem")["shift"].iloc[0][0]
    expect(page.get_by_role("tooltip")).to_contain_text(
        f"{abs(shift):.2f} nats {'less' if shift > 0 else 'more'} likely"
    )


def test_a_heatmap_cell_shows_its_interval_and_a_figure_links_its_data(page, hostile_run):
    cell = map_checks.cell_means(hostile_run).query("layer == '5' and role == 'first_operator'").iloc[0]
    page.get_by_role("link", name="As a figure").click()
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
    expect(page.locator("#map")).to_be_in_viewport()
    assert page.locator("h2").all_inner_texts()[:2] == ["The map", "Questions and answers"]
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


def test_a_lost_opening_is_marked_by_a_stated_rule_and_one_that_leads_nowhere_is_not(visit, stored, tmp_path):
    run = open_run(shutil.copytree(stored, tmp_path / "run"))
    problem = run.table("problems")["problem"][0]
    openings = {"8+": (True, 0.0499, 0.0004), "2+": (False, 0.3, 0.002), "8/": (True, 0.2, 0.15)}
    rows = [
        {"problem": problem, "family": name, "feasible": feasible, "checkpoint": label, "access": p, "execution": 0.5}
        for name, (feasible, *chances) in openings.items()
        for label, p in zip(("base", "rl"), chances, strict=True)
    ]
    listed = entrance_results.openings(run.with_tables({"access": pd.DataFrame(rows)}))
    assert listed.set_index("opening")["mark"].to_dict() == {"8+": "given up", "8/": "", "2+ (leads nowhere)": ""}

    write_report(run, figures=False)
    access = run.table("access").pivot(index=["problem", "feasible", "family"], columns="checkpoint", values="access")
    lost = access.query("feasible and base >= 0.01 and rl <= base / 4").reset_index()
    page = visit(run, f"#{urlencode({'problem': lost['problem'][0]})}")
    marked = [text.removesuffix("given up") for text in page.locator("#problem td:has(mark)").all_inner_texts()]
    assert set(marked) == set(lost.loc[lost["problem"] == lost["problem"][0], "family"])
    expect(page.locator("#problem")).to_contain_text("at least 1% of the time, and RL at most 25% as often")


def test_the_address_keeps_a_problem_that_was_searched_for_through_the_top_bar(page, visit, hostile_run):
    page.get_by_role("link", name="Problem by problem").click()
    problem = page.locator("#explorer .list tbody a").all_inner_texts()[3]
    page.get_by_role("searchbox").fill(problem)
    page.keyboard.press("Enter")
    expect(visit(hostile_run, page.evaluate("location.hash")).locator("#problem h3")).to_have_text(problem)
    for name in ("Measures", "Problem by problem"):
        page.locator("nav").get_by_role("link", name=name).click()
    copied = visit(hostile_run, page.evaluate("location.hash"))
    expect(copied.locator("#problem h3")).to_have_text(problem)
    expect(copied.locator("#problem h3")).to_be_in_viewport()
    expect(copied.get_by_role("searchbox")).to_have_value(problem)


def test_on_a_phone_the_map_is_legible_a_figure_enlarges_and_no_column_is_hidden(page):
    page.set_viewport_size({"width": 390, "height": 700})
    sizes = page.locator("#grid button").evaluate_all("(all) => all.map((one) => getComputedStyle(one).fontSize)")
    assert min(float(size.removesuffix("px")) for size in sizes) >= 11
    page.get_by_role("link", name="As a figure").click()
    figure = page.locator("figure[data-name=attribution]")
    figure.get_by_role("button", name="Enlarge").click()
    assert figure.locator("img").bounding_box()["width"] > 850
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("link", name="Problem by problem").click()
    assert page.locator("#problem .scroll").evaluate("(box) => box.scrollWidth <= box.clientWidth")


def test_each_paragraph_of_the_answer_opens_with_its_verdict(visit, tmp_path, no_figures):
    run = compare("organism:base", "organism:rl", out=tmp_path, problems=24, samples=16, probes="attribution")
    changed, where, *_ = visit(run).locator("#answer dd > b:first-child").all_inner_texts()
    assert run.claims.loc["coverage_falls", "verdict"] == "supported"
    assert changed == "RL finds fewer distinct solutions."
    assert where.startswith("The lost coverage arises most in block 5, the last")


def test_the_papers_claim_opens_with_its_verdict(page, hostile_run):
    assert hostile_run.claims.loc["late_layers", "verdict"] == "inconclusive"
    expect(page.locator("#answer dd > b").nth(2)).to_contain_text("It is unclear whether the late layers")


def test_the_maps_columns_are_in_the_terms_and_its_cells_take_the_keyboard(page):
    terms = page.locator("#terms dt").all_text_contents()
    columns = page.locator("#grid thead button").all_inner_texts()
    assert columns and all(f"column “{name}”" in terms for name in columns)
    page.get_by_role("combobox", name="Layers").focus()
    page.keyboard.press("Tab")
    expect(page.locator("#grid [aria-pressed=true]")).to_be_focused()
    layers, positions = page.locator("#grid :focus").get_attribute("data-key").split()
    for key in ("ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#behind h3")).to_have_text(f"Block {int(layers) - 1}, {positions.replace('_', ' ')}")
    expect(page.get_by_role("tooltip")).to_contain_text(f"block {int(layers) - 1}")


def test_a_cell_of_an_exact_map_leads_to_its_problems_and_their_openings(page, hostile_run):
    page.get_by_role("link", name="As a figure").click()
    page.locator("i[data-tip^='block 4, first operator']").click()
    cell = map_checks.table_cells(hostile_run).query("layer == '4' and role == 'first_operator'")
    leader = cell.loc[(cell["value"] * cell["value"].mean()).idxmax(), "problem"]
    expect(page.locator("#carriers [aria-pressed=true]")).to_contain_text(leader)
    expect(page.locator("#behind .detail")).to_be_visible()


def test_unrelated_models_with_one_sample_each_are_told_apart_and_each_accuracy_has_its_reason(visit, tmp_path):
    rows = [
        {"checkpoint": name, "numbers": [1, 2, last], "target": 3 + last, "completion": f"<answer>{answer}</answer>"}
        for name, problems, right in (("alpha-3", 8, 2), ("beta", 8, 4), ("gamma-32b", 4, 4))
        for place, last in enumerate(range(4, 4 + problems))
        for answer in [f"1 + 2 + {last}" if place < right else f"1 * 2 * {last}"]
    ]
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = score_files(tmp_path / "c.jsonl", out=tmp_path / "out", base="alpha-3", rl="gamma-32b")
    text = visit(run).locator("body").text_content()
    assert "from 0.50 in 'alpha-3'" in text and "That is on the 4 problems that both have" in text
    assert "'alpha-3' has an accuracy of 0.25 on all of its 8" in text
    assert "too few samples were drawn" in text and "too few correct" not in text and "in 1 samples" not in text
    for name in ("coverage", "trajectory"):
        assert set(pd.read_csv(run.folder / "figures" / f"{name}.csv")["mark"]) == {"row"}


def test_long_samples_keep_their_start_and_their_answer_in_a_box_that_scrolls(visit, stored, tmp_path):
    run = open_run(shutil.copytree(stored, tmp_path / "run"))
    words = ["start", *[" word"] * 9000, " answer"]
    examples = run.table("examples").assign(tokens=lambda t: [words] * len(t), shift=lambda t: [np.ones(9002)] * len(t))
    write_report(Run(run.folder, run.manifest, {"examples": examples}), figures=False)
    page = visit(run, "#problems")
    sample = page.locator("#problem > pre").first
    assert re.fullmatch(r"start( word)+ … 2,336 tokens are left out … ( word)+ answer", sample.text_content())
    assert sample.bounding_box()["height"] < 320


def test_a_scored_report_explains_each_reason_with_examples(visit, tmp_path, hostile, monkeypatch):
    tiny.draw_only(monkeypatch)
    texts = {"wrong_numbers": "<answer>2 + 3</answer>", "wrong_value": f"{hostile}<answer>2 * 3 * 4</answer>"}
    rows = [{"numbers": [2, 3, 4], "target": 9, "completion": text} for text in (*texts.values(), "2 + 3 + 4")]
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, rows)))
    page = visit(score_files(tmp_path / "c.jsonl", out=tmp_path / "out"))
    page.get_by_role("link", name="Samples that count as wrong").click()
    for reason, text in texts.items():
        expect(page.locator(f"#wrong-{reason} + p")).to_have_text(REASONS[reason])
        expect(page.locator(f"#wrong-{reason} ~ pre").first).to_have_text(text)
    assert set(REASONS) == set(Reason)


def test_the_command_in_a_stored_report_asks_for_the_same_study(page, hostile, capsys, monkeypatch):
    monkeypatch.setattr("entrance_lens.studies.forecast.TRIAL_PARAMETERS", 0)  # The settings need no timed trial.
    words = shlex.split(page.locator("#command").text_content())
    with pytest.raises(SystemExit):
        main(["organism:rl" if word == hostile else word for word in (*words[1:], "--dry-run")])
    assert "problems: 6\nsamples: 16 a problem" in capsys.readouterr().out


def test_the_command_in_a_report_gives_the_same_tables(visit, tmp_path, monkeypatch, no_figures):
    monkeypatch.chdir(tmp_path)
    settings = {"problems": 2, "samples": 3, "probes": "access,likelihood", "seed": 5, "top_p": 0.9, "steps": [0, 7]}
    first = compare("organism:base", "organism:rl", out=tmp_path / "first", **settings)
    page = visit(first)
    with pytest.raises(SystemExit, match="0"):
        main(shlex.split(page.locator("#command").text_content())[1:])
    again = open_run("runs/again")
    assert again.tables == first.tables and again.summary == first.summary
    for name in first.tables:
        pd.testing.assert_frame_equal(again.table(name), first.table(name))


def test_long_examples_are_cut_to_a_budget(hostile_run, monkeypatch):
    monkeypatch.setattr(explorer, "MAX_TOKENS", 6 * 6 * 4)
    problems = explorer.problems(hostile_run, [], hostile_run.table("examples"))
    texts = [example["text"] for problem in problems for example in problem["examples"]]
    assert {(len(start + end), bool(cut)) for start, cut, end in texts} == {(4, True)}


def test_a_users_probe_adds_its_rows_to_their_problem_as_text(visit, tmp_path, hostile):
    def rows(batch):
        return [{"problem": case.key, "word": hostile, "share": 0.25, "mark": "odd"} for case in batch.cases[:1]]

    probe = Probe("words", rows, of="pair", details=lambda run: run.table("words"))
    run = compare("organism:base", "organism:rl", out=tmp_path, problems=2, samples=2, probes=[probe], figures=False)
    page = visit(run, f"#{urlencode({'problem': run.table('words')['problem'][0]})}")
    assert page.locator("#problem .detail td").all_text_contents() == [f"{hostile}odd", "0.250"]
    expect(page.locator("#problem h4").first).to_have_text("words")


def test_the_top_bar_shows_every_section_on_a_wide_screen(page):
    page.set_viewport_size({"width": 1400, "height": 900})
    assert page.locator("nav").evaluate("(nav) => nav.scrollWidth <= nav.clientWidth")
