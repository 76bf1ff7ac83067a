"""From a cell to its text, in a pair whose last block was taught to open every retry with a plus."""

import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import tiny
from playwright.sync_api import expect

import entrance_lens as el
from entrance_lens import hooks
from entrance_lens.models.checkpoint import load_checkpoint, save
from entrance_lens.probes.layer_map import credit, rereading, token_parts, trail
from entrance_lens.report.writing import write_report
from entrance_lens.stats.intervals import mean
from entrance_lens.studies.api import rebuild_report
from entrance_lens.training import plants

BASE, BLOCK, PLANTED = "organism:think-base", 5, "+"
NUMBER = r"[-+]?\d+(?:\.\d+)?%?"
INTERVAL = re.compile(rf"({NUMBER}) \[({NUMBER}), ({NUMBER})\]")
VALUES = ["estimate", "low", "high"]
SIGNS = {"more": 1, "less": -1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("planted"), load_checkpoint(BASE, device="cpu")
    traces = plants.draw_traces(el.load_task("countdown", "ramble"), base.codec, 128, seed=0)
    planted = plants.plant(base, traces, BLOCK, [hooks.Role.RETRY], plants.favour(base.codec, PLANTED), 3.0, 40, 0)
    save(planted, base.codec.tokenizer, folder / "rl")
    settings = {"problems": 32, "samples": 8, "probes": "map", "format": "ramble", "device": "cpu"}
    el.compare(BASE, folder / "rl", out=folder / "run", figures=False, **settings)
    with pytest.MonkeyPatch.context() as patch:
        tiny.draw_only(patch, "map_coverage", "map_pass_at_1", "pass_at_k_difference")
        return rebuild_report(folder / "run")


@pytest.fixture
def page(visit, run):
    return visit(run, "#map&outcome=pass_at_1")


def rounds_to(values, shown):
    """Whether each row of values gives the three numbers of an interval in the text."""
    scales = np.array([100 if text.endswith("%") else 1 for text in shown])
    numbers = [text.removesuffix("%") for text in shown]
    half_a_digit = [0.501 * 10.0 ** -len(text.partition(".")[2]) for text in numbers]
    return (np.abs(np.asarray(values, float) * scales - np.array(numbers, float)) <= half_a_digit).all(axis=-1)


def rewritten(run, folder, monkeypatch, tables, without=()):
    copy = el.open_run(shutil.copytree(run.folder, folder / "run"))
    tiny.draw_only(monkeypatch, "map_coverage", "map_pass_at_1")
    monkeypatch.setattr("entrance_lens.report.writing.save_figure", tiny.unsaved)
    write_report(copy.with_tables(tables, without))
    return copy


def test_the_planted_token_leads_the_largest_cell_and_one_click_shows_both_choices(page):
    expect(page.locator("#behind h3")).to_have_text(f"Block {BLOCK}, a retry's opening")
    leader = page.locator("#recurring tbody tr").first
    expect(leader.locator("code")).to_have_text(PLANTED)
    expect(leader).to_contain_text("RL makes it more likely")
    leader.get_by_role("button").click()
    expect(page.locator(".trace [aria-current]").first).to_have_text(PLANTED)
    box = page.locator(".choices").first
    expect(box).to_be_in_viewport()
    in_base, in_rl = map(int, re.findall(r"\+ (\d+)%", box.text_content()))
    assert in_rl > in_base


def test_no_example_contradicts_what_is_said_of_its_token(page):
    quoted = []
    for outcome in ("coverage", "pass_at_1", "length"):
        for position in token_parts.POSITIONS:
            page.evaluate(
                "(view) => address.change('map', view)", {"outcome": outcome, "layers": "all", "positions": position}
            )
            for text in page.locator("#recurring tbody tr").all_text_contents():
                quoted += re.findall(r"makes it (more|less) likely.*base (\d+)%, RL (\d+)%", text, re.DOTALL)
    assert len(quoted) > 10
    assert [(said, base, rl) for said, base, rl in quoted if (int(rl) - int(base)) * SIGNS[said] < 0] == []


def test_a_problems_samples_share_one_scale_and_no_cell_reads_as_zero(page):
    weakest = []
    for carrier in page.locator("#carriers button").all():
        carrier.click()
        strongest = page.locator(".trace").evaluate_all(
            """(traces) => traces.map((trace) => Math.max(0, ...[...trace.querySelectorAll(".inside")].map(
                (token) => parseFloat(token.style.backgroundColor.split(",")[3]))))"""
        )
        assert max(strongest) == pytest.approx(0.85, abs=0.01)
        weakest.append(min(strongest))
    assert min(weakest) < 0.8  # On scales of their own, each sample would reach the full colour.
    for outcome in ("coverage", "length"):
        page.get_by_label("Outcome").select_option(outcome)
        shown = [text for text in page.locator("#grid td button").all_text_contents() if text]
        assert shown and all(map(float, shown))


def test_a_recurring_token_has_the_part_that_the_maps_tokens_sum_to(page, run):
    found = run.map("pass_at_1")
    tokens = found.tokens().query("position == 'retry'")
    listed = token_parts.recurring_tokens(run).query("outcome == 'pass_at_1' and position == 'retry'")["token"]
    assert len(listed) > 1
    for token, shown in zip(listed, page.locator("#recurring .number").all_inner_texts(), strict=True):
        parts = tokens[tokens["token"] == token].groupby("problem")["part"].sum()
        summed = mean(parts.reindex(found.gap.index, fill_value=0))
        assert rounds_to([summed.estimate, summed.low, summed.high], INTERVAL.search(shown).groups())


def test_a_leading_samples_scores_by_site_sum_to_its_scores_by_token_and_by_site(run):
    path = token_parts.path_with_tokens(run)
    of_samples = credit.scores_of(run.table("path_samples")).sum(axis=-1)
    stored = {row.Index: found for row in path.itertuples() if (found := token_parts.site_scores(run, row))}
    assert len(stored) == len(run.table("path_sites")) > 20
    for row, (scale, scores) in stored.items():
        np.testing.assert_allclose(scale * scores.sum(axis=1), path["scores"][row], atol=2 * scale + 0.01)
        np.testing.assert_allclose(scale * scores.sum(axis=0), of_samples[row], atol=8 * scale + 0.01)


def test_a_token_is_coloured_by_its_part_in_the_chosen_layers(page):
    def parts(branch):
        page.get_by_role("combobox", name="Layers").select_option(branch)
        page.evaluate("(token) => address.change('map', {token})", token)
        box = page.locator(f"#trace-{token.partition('_')[0]} .choices")
        return float(re.search(rf"has ({NUMBER})", box.text_content())[1]), box.text_content()

    page.locator(".trace [aria-current]").first.click()
    token = page.evaluate("address.view.token")
    (whole, _), (of_attention, _), (of_mlp, said) = map(parts, ("all", "attention", "mlp"))
    assert f"in block {BLOCK} (MLP)" in said and whole != of_mlp != 0
    assert of_attention + of_mlp == pytest.approx(whole, abs=0.002)
    page.evaluate("address.change('map', {layers: '0'})")
    assert parts("all")[0] == 0  # Nothing was planted there.


def test_a_problem_shows_its_own_samples_its_lost_solutions_and_the_swap(page, run):
    found, samples = run.map("coverage"), run.table("samples")
    page.get_by_label("Outcome").select_option("coverage")
    page.locator(f"#grid [data-key='{BLOCK} retry']").click()
    page.locator("#carriers button").nth(1).click()
    problem, part = page.locator("#carriers [aria-pressed=true]").inner_text().rsplit(": ", 1)
    in_cell = found.values.loc[problem].xs((BLOCK, "retry"), level=["block", "position"]).sum()
    assert float(part) == pytest.approx(in_cell, abs=0.006)

    written = page.locator(".trace").first.locator("> span:not(.prompt, .choices)").all_text_contents()
    assert "".join(written) in set(run.table("path_samples").query("problem == @problem")["completion"])

    right = samples.query("correct and problem == @problem")
    lost = right[~right["distinct"].isin(right.query("checkpoint == 'rl'")["distinct"])]
    shown = page.locator("#behind .lost pre").all_text_contents()
    assert len(shown) == lost["distinct"].nunique() and set(shown) <= set(lost["completion"])

    before, after = page.locator("#swap pre").all_text_contents()
    pairs = samples.query("checkpoint == 'rl'").merge(
        run.table("swap_samples").query("kind == 'leading'"), on=["problem", "sample"]
    )
    assert before != after and (before, after) in set(zip(pairs["completion_x"], pairs["completion_y"], strict=True))


def test_every_lost_solution_comes_with_a_base_sample_that_found_it(visit, run):
    right = run.table("samples").query("correct")
    found = right.groupby(["problem", "distinct"])["checkpoint"].agg(set)
    lost = found[found == {"base"}].reset_index()
    problem = lost["problem"].mode()[0]
    page = visit(run)
    page.get_by_role("link", name="Problem by problem").click()
    page.locator("#explorer").get_by_role("link", name=problem).first.click()
    solution_of = right.query("checkpoint == 'base' and problem == @problem").set_index("completion")["distinct"]
    shown = solution_of[page.locator("#problem .lost pre").all_text_contents()]
    assert set(shown) == set(lost.query("problem == @problem")["distinct"])


def test_the_address_holds_the_whole_view_and_back_undoes_a_choice(page, visit, run):
    page.get_by_label("Outcome").select_option("length")
    page.get_by_role("combobox", name="Layers").select_option("mlp")
    page.locator("#grid").get_by_role("button", name=f"block {BLOCK}", exact=True).click()
    page.locator("#carriers button").nth(2).click()
    page.locator(".trace").first.focus()
    page.keyboard.press("ArrowLeft")
    page.locator("nav").get_by_role("link", name="Terms").click()
    expect(page.locator("#behind h3")).to_have_text(f"Block {BLOCK} (MLP), all positions")
    copied = visit(run, page.evaluate("location.hash"))
    assert "token=" in copied.url and copied.locator("#follow").inner_text() == page.locator("#follow").inner_text()
    page.locator("#grid thead").get_by_role("button", name="entrance").click()
    expect(page.locator("#behind h3")).to_have_text("All layers (MLP), the entrance")
    page.go_back()
    expect(page.locator("#behind h3")).to_have_text(f"Block {BLOCK} (MLP), all positions")
    odd = visit(run, "#map&outcome=none&branch=constructor&layers=99&carrier=x&token=1e9_z")
    expect(odd.locator("#behind h3")).to_have_text(f"Block {BLOCK}, a retry's opening")


@pytest.mark.parametrize("branch", ["attention", "mlp"])
def test_the_map_of_a_branch_has_that_branchs_cells(page, run, branch):
    page.get_by_role("combobox", name="Layers").select_option(branch)
    cells = run.map("pass_at_1").table.query("part == @branch and block == @BLOCK")
    for cell in cells.itertuples():
        tip = page.locator(f"#grid [data-key='{BLOCK} {cell.position}']").get_attribute("data-tip")
        assert float(INTERVAL.search(tip)[1]) == pytest.approx(cell.estimate, abs=6e-4)
    assert cells["estimate"].abs().max() > 0.01


def test_each_interval_in_the_text_is_that_of_its_csv(page, run):
    for outcome in ("coverage", "pass_at_1"):
        page.get_by_label("Outcome").select_option(outcome)
        table = pd.read_csv(run.folder / "figures" / f"map_{outcome}.csv")
        table.index = table["y"].fillna("all layers") + ", " + table["x"].fillna("all positions")
        tips = page.locator("#grid td button").evaluate_all("(cells) => cells.map((cell) => cell.dataset.tip)")
        shown = {tip.partition(":")[0]: INTERVAL.search(tip).groups() for tip in tips}
        assert set(shown) == set(table.index)
        assert all(rounds_to(table.loc[name, VALUES], interval) for name, interval in shown.items())

    band = pd.read_csv(run.folder / "figures" / "pass_at_k_difference.csv").assign(path="band")
    exported = pd.concat([pd.read_csv(run.folder / "export" / "intervals.csv"), band])
    parts = {
        "#answer": "map|shares|swaps|gaps",
        "#total": "map/pass_at_1/intervals/total",
        "#part": "map/pass_at_1/cells",
        ".verdicts": "claims",
        "#measures": "checkpoints",
        "#findings": ".",
    }
    for selector, paths in parts.items():
        rows = exported[exported["path"].str.match(f"{paths}|claims" if selector == "#answer" else paths)]
        intervals = INTERVAL.findall(page.locator(selector).text_content())
        assert intervals and [one for one in intervals if not rounds_to(rows[VALUES], one).any()] == []


def test_the_text_behind_a_cell_comes_into_view_on_a_phone_and_fits(page):
    page.set_viewport_size({"width": 390, "height": 500})
    page.locator(f"#grid [data-key='{BLOCK} entrance']").click()
    expect(page.locator("#behind h3")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_run_from_before_choices_and_swapped_samples_says_so_and_tokens_stay_text(
    visit, run, tmp_path, monkeypatch, hostile
):
    tokens = run.table("path_tokens")
    tokens["text"] = [hostile * len(widths) for widths in tokens["widths"]]
    tokens["widths"] = [np.full(len(widths), len(hostile)) for widths in tokens["widths"]]
    older = rewritten(
        run, tmp_path, monkeypatch, {"path_tokens": tokens}, ["path_choices", "path_sites", "swap_samples"]
    )
    page = visit(older)
    assert page.locator(".trace [aria-current]").first.text_content() == hostile
    expect(page.locator(".choices").first).to_contain_text("has not kept the choices")
    expect(page.locator("#behind")).to_contain_text("kept no samples of a swap")
    assert page.locator("#follow img").count() == 0

    shown = older.with_tables({"path_tokens": tokens}).map().trace()._repr_html_()
    assert "<img" not in shown and hostile in text_of(shown)


def test_a_small_page_keeps_the_leading_tokens_and_says_what_it_leaves_out(visit, run, tmp_path, monkeypatch):
    monkeypatch.setattr(trail, "MOST_TOKENS", 500)
    monkeypatch.setattr(trail, "SHORTEST_EXCERPT", 50)
    held = trail.for_the_page(run)["samples"]
    assert len(held) == 10 and sum(len(sample["tokens"]) for sample in held.values()) <= 500
    tokens = token_parts.path_with_tokens(run)
    for row, sample in held.items():
        places = np.cumsum(np.add(sample["skipped"], 1)) - 1
        assert np.abs(tokens["scores"][row]).argmax() in places
        assert sample["tokens"] == [token_parts.pieces(tokens.iloc[row])[place] for place in places]
    page = visit(rewritten(run, tmp_path, monkeypatch, {}), f"#map&outcome=length&layers={BLOCK}&positions=entrance")
    page.locator("#carriers button").last.click()
    expect(page.locator("#samples")).to_contain_text('map("length").trace(')


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_the_choices_are_the_plain_models(top_p):
    model, task = load_checkpoint(BASE, device="cpu"), el.load_task("countdown", "ramble")
    prompts = [hooks.make_prompt(task, el.Puzzle((2, 5, 9), target), model) for target in (12, 16)]
    sampling = hooks.Sampling(temperature=0.7, top_p=top_p, max_new_tokens=30)
    groups = hooks.sample(model, prompts, 2, sampling)
    trees = [hooks.Tree(prompt, [one.ids]) for prompt, group in zip(prompts, groups, strict=True) for one in group]
    for tree, row in zip(trees, rereading.likeliest_tokens(model, trees, sampling).itertuples(), strict=True):
        (ids,) = tree.continuations
        chances, order = (tiny.plain_logits(model.model, tree.prompt, ids) / 0.7).softmax(-1).sort(descending=True)
        chances = chances * (chances.cumsum(-1) - chances < top_p)
        chances /= chances.sum(-1, keepdim=True)
        np.testing.assert_allclose(row.chances, chances[:, :3].ravel(), atol=2e-3)
        np.testing.assert_allclose(row.written, chances.numpy()[order.numpy() == np.array(ids)[:, None]], atol=2e-3)
        assert row.tokens[::3] == [model.codec.piece(token) for token in order[:, 0].tolist()]


def text_of(html):
    pieces, parser = [], HTMLParser()
    parser.handle_data = pieces.append
    parser.feed(html)
    return "".join(pieces)


def test_a_notebook_shows_a_trace_a_map_and_a_run(run):
    found = run.map("pass_at_1")
    by_sample = found.tokens().groupby(["problem", "t", "sample"])["part"].sum()
    problem, t, sample = by_sample.idxmax()
    trace = found.trace()
    pd.testing.assert_frame_equal(trace.tokens, found.trace(problem, sample, round(t, 2)).tokens)
    assert trace.tokens["part"].sum() == pytest.approx(by_sample.max())
    assert text_of(trace._repr_html_()).endswith("".join(trace.tokens["token"]))
    leader = trace.tokens.loc[trace.tokens["part"].idxmax()]
    assert re.match(r"' ?\+' \d+%", leader["rl"]) and leader["base"] != leader["rl"]
    with pytest.raises(el.InputError, match="`sample` is 0 to 7"):
        found.trace(problem, sample=8)

    cell = found.by("block", "position").loc[BLOCK, "retry"]
    assert f">{cell['estimate']:+.3f}<" in found._repr_html_()
    shown = text_of(run._repr_html_())
    assert run.summary["answer"]["Where"] in shown and repr(run.map()) in shown and "coverage_falls" in shown
