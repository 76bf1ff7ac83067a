"""Figures from a stored run's tables: they fit, at any width and depth, and leave matplotlib's settings alone."""

import csv
import io
import itertools
import re
import shutil
import subprocess

import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from matplotlib.figure import Figure
from matplotlib.text import Text

from entrance_lens import InputError, open_run
from entrance_lens.analysis import coverage
from entrance_lens.drawing.layout import plot
from entrance_lens.figures import figure_names, figure_table
from entrance_lens.report import export, telling
from entrance_lens.report.export import as_csv
from entrance_lens.runs.store import Run

COLUMN = 3.3


def test_a_run_of_format_1_opens_whole_and_gives_the_results_that_it_stored(stored):
    run = open_run(stored)
    assert sorted(path.stem for path in (stored / "tables").iterdir()) == run.tables
    assert all(len(run.table(name)) for name in run.tables)
    again = telling.summary_of(run, telling.all_told(run))
    for name, claim in run.summary["claims"].items():
        assert again["claims"][name]["verdict"] == claim["verdict"]
        if claim["estimate"] is not None and name not in ("coverage_falls", "access_not_execution"):
            assert again["claims"][name]["estimate"] == pytest.approx(claim["estimate"])
    exact = coverage.gap(coverage.predicted(run, "family")).mean()  # The release judged the sampled gap.
    assert again["claims"]["coverage_falls"]["estimate"] == pytest.approx(exact)
    assert again["attribution"]["blocks"] == pytest.approx(run.summary["attribution"]["blocks"])
    assert len(figure_names(run)) >= 29 and all(plot(figure_table(run, name)) for name in figure_names(run))


def test_a_run_shows_as_a_table(stored):
    run = open_run(stored)
    assert run.claims.loc["coverage_falls", "estimate"] == run.summary["claims"]["coverage_falls"]["estimate"]
    assert run.measures.loc[("organism:rl", "pass_at_1"), "n"] == 6
    assert "<th>coverage_falls</th>" in run._repr_html_()


def with_blocks(run, count):
    """The run as if its model had this many blocks."""
    tables = {}
    for name in ("attribution", "weights", "heads"):
        table = run.table(name)
        inside = [table[table["block"] == block % 6].assign(block=block) for block in range(count)]
        tables[name] = pd.concat([table[table["block"] < 0], *inside]).sort_values("block", kind="stable")
    return Run(run.folder, run.manifest, tables)


def assert_legible(axes):
    figure = np.ravel(axes)[0].figure
    figure.draw_without_rendering()
    hidden = set()
    for axis in (axis for ax in figure.findobj(matplotlib.axes.Axes) for axis in (ax.xaxis, ax.yaxis)):
        low, high = sorted(axis.get_view_interval())
        ticks = [tick for tick in axis.majorTicks[: len(axis.get_majorticklocs())] if low <= tick.get_loc() <= high]
        hidden |= {
            label
            for tick in axis.majorTicks + axis.minorTicks
            if tick not in ticks
            for label in (tick.label1, tick.label2)
        }
        upright = [
            t.label1.get_window_extent() for t in ticks if t.label1.get_visible() and not t.label1.get_rotation()
        ]
        assert not any(a.padded(-0.5).overlaps(b.padded(-0.5)) for a, b in itertools.pairwise(upright)), (
            axis.get_ticklabels()
        )
    for text in figure.findobj(Text):
        if text.get_visible() and text.get_text() and text not in hidden:
            assert all(figure.bbox.padded(1).contains(*corner) for corner in text.get_window_extent().corners()), text


@pytest.mark.parametrize(("blocks", "width"), [(4, COLUMN), (80, COLUMN), (80, 9)])
@pytest.mark.parametrize("name", ["attribution", "branches", "heads", "weights"])
def test_labels_fit_from_4_to_80_blocks(stored, name, blocks, width):
    assert_legible(plot(figure_table(with_blocks(open_run(stored), blocks), name), width=width))


@pytest.mark.parametrize("blocks", [6, 36])
def test_the_map_fits_a_column_and_half_of_a_wide_figure(stored, blocks):
    table = figure_table(with_blocks(open_run(stored), blocks), "attribution")
    ax = plot(table, width=COLUMN)
    assert ax.figure.get_figheight() < 1.3 * COLUMN and "entrance" in [
        text.get_text() for text in ax.child_axes[0].texts
    ]
    assert blocks > 6 or any(re.search(r"\.\d\d", text.get_text()) for text in ax.texts)
    assert_legible(ax)
    assert_legible(plot(table, ax=Figure(figsize=(6.75, 2.8), layout="constrained").subplots(1, 2)[0]))


def test_each_colour_of_the_frontier_has_one_meaning(stored):
    (legend,) = plot(figure_table(open_run(stored), "frontier")).figure.legends
    colours = [handle.get_color() for handle in legend.legend_handles]
    assert len(set(colours)) == len(colours) <= 10


@pytest.mark.parametrize("name", ["coverage", "frontier", "late_layers", "shift", "sweep_windows", "blend_grid"])
def test_labels_fit_in_one_column(stored, name):
    assert_legible(plot(figure_table(open_run(stored), name), width=COLUMN))


@pytest.mark.parametrize("width", [COLUMN, 9])
@pytest.mark.parametrize("name", ["trajectory", "always_solved"])
def test_long_checkpoint_names_leave_room_for_the_plot(stored, name, width):
    run = open_run(stored)
    for entry in run.manifest["checkpoints"]:
        entry["name"] = f"org/Qwen2.5-7B-SimpleRL-Zoo-{entry['label']}"
    assert_legible(axes := plot(figure_table(run, name), width=width))
    for ax in np.ravel(axes):
        assert ax.yaxis.label.get_window_extent().height < ax.get_window_extent().height


def test_every_point_of_the_frontier_has_its_name_and_intervals_and_only_the_checkpoints_draw_them(stored):
    run = open_run(stored)
    table, arms = figure_table(run, "frontier"), run.table("arms")
    assert table[["y", "low", "high", "x_low", "x_high", "n"]].notna().all(axis=None)
    own = arms.query("kind == 'blend' and window == 'late' and value == 0.5")
    point = table[table["y"] == "blend late 0.5"].iloc[0]
    assert (point["x"], point["estimate"]) == pytest.approx((own["pass_at_1"].mean(), own["family"].mean()))
    assert sum(len(bars.get_segments()) for bars in plot(table, ax=Figure().subplots()).collections) == 4


@pytest.mark.parametrize(
    ("name", "table", "column"),
    [
        ("frontier", "arms", "family"),
        ("temperature", "arms", "pass_at_1"),
        ("staircase", "staircase", "correct"),
        ("trajectory", "samples", "correct"),
    ],
)
def test_a_share_that_is_zero_on_every_problem_is_drawn_with_the_exact_interval(stored, name, table, column):
    run = open_run(stored)
    zeroed = run.table(table).assign(**{column: False if column == "correct" else 0.0})
    marks = figure_table(Run(run.folder, run.manifest, {table: zeroed}), name).query("estimate == 0 and n > 1")
    assert len(marks)
    np.testing.assert_allclose(
        marks["high"], [scipy.stats.binomtest(0, int(n)).proportion_ci().high for n in marks["n"]]
    )


def test_a_table_is_drawn_on_given_axes_and_no_setting_changes(stored):
    table, before = figure_table(open_run(stored), "coverage"), dict(matplotlib.rcParams)
    left, right = Figure().subplots(1, 2)
    own = table[table["panel"] == "pass@k"]
    assert plot(pd.read_csv(io.StringIO(as_csv(own))), ax=left) is left
    assert left.lines[0].get_ydata() == pytest.approx(own.loc[own["series"] == "base", "estimate"].to_numpy(), abs=1e-5)
    assert len(plot(table, ax=right)) == 4 == len(left.figure.axes) - 1
    assert dict(matplotlib.rcParams) == before
    with pytest.raises(InputError, match="4 panels, and 2 axes"):
        plot(table, ax=Figure().subplots(2))
    with pytest.raises(InputError, match=r"no figure 'votes'\. It has: coverage"):
        figure_table(open_run(stored), "votes")


def test_text_stays_text_in_plots_csv_and_latex(hostile_run, hostile):
    axes = plot(figure_table(hostile_run, "coverage").replace({"series": {"RL": f"_{hostile}"}}))
    axes[0].figure.draw_without_rendering()
    assert axes[0].figure.legends[0].texts[-1].get_text().replace(r"\$", "$") == f"_{hostile}"
    for name in ("tables/samples", "measures"):
        cells = set(
            itertools.chain(*csv.reader(io.StringIO((hostile_run.folder / "export" / f"{name}.csv").read_text())))
        )
        assert f"'{hostile}" in cells and not any(cell.lstrip().startswith("=") for cell in cells)
    escaped = (
        r"=1+1 \textless{}/script\textgreater{}\textless{}img src=x\textgreater{} \$\textbackslash{}frac\{ \%\_\& \$"
    )
    assert escaped in (hostile_run.folder / "export" / "measures.tex").read_text()


def test_numbers_stay_numbers_in_exports():
    table = pd.DataFrame({"x": ["-3", -2.5, "-3+4", " @a"], "estimate": -0.5, "low": -1, "high": 0, "n": 9})
    assert pd.read_csv(io.StringIO(as_csv(table)))["x"].tolist() == ["-3", "-2.5", "'-3+4", "' @a"]
    tex = export.figure_tables(table.assign(mark="row", n=[9, 9, 9, 4]))
    assert r"-3 & $-0.500$ {\scriptsize $[-1.000, 0.000]$} \\" in tex
    assert tex.count("9 problems") == tex.count("$n = 4$") == 1


def test_a_heatmap_is_a_grid_in_latex_with_its_sums(stored):
    table = figure_table(open_run(stored), "attribution")
    lines = export.figure_tables(table).splitlines()
    rows = {cells[0]: cells for cells in (line.removesuffix(r" \\").split(" & ") for line in lines)}
    cell = table.set_index(["y", "x"])["estimate"]["block 5", "first operator"]
    assert f"${cell:.3f}$" in rows["block 5"][rows[""].index("first operator")]
    assert rows[""][-1] == "sum" and rows["sum"][1] and not rows["sum"][-1]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on the PATH")
def test_the_latex_compiles_and_fits_the_line(hostile_run, tmp_path):
    tables = "\n".join(path.read_text() for path in (hostile_run.folder / "export").glob("*.tex"))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{tables}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True)
    assert not done.returncode and r"Overfull \hbox" not in done.stdout, done.stdout


@pytest.mark.parametrize("seed", range(3))
def test_each_number_in_a_crowd_is_clear_and_belongs_to_its_point(seed):
    names = [f"{n} a-method-with-a-long-name (not reached)" for n in range(10, 30)]
    ends = np.random.default_rng(seed).normal(0.5, 0.08, (len(names), 2))
    paths = [
        pd.DataFrame({"x": [0, x], "estimate": [1, y], "series": name, "look": "numbered", "mark": "point"})
        for name, (x, y) in zip(names, ends, strict=True)
    ]
    ax, _ = plot(pd.concat([*paths, pd.DataFrame({"x": names, "estimate": 0.5, "mark": "row"})]))
    ax.figure.draw_without_rendering()
    boxes, points = [Text.get_window_extent(label) for label in ax.texts], ax.transData.transform(ends)
    assert len(boxes) == len(names)
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    for own, (label, box) in enumerate(zip(ax.texts, boxes, strict=True)):
        assert not box.padded(2).count_contains(points)
        nearest = np.linalg.norm(points - box.corners().mean(axis=0), axis=1).argmin()
        assert nearest == own or label.arrow_patch
