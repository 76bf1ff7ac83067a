"""summary.json, the figures, and one self-contained report.html, all from a run's tables."""

import base64
import warnings
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from entrance_lens import folders
from entrance_lens.analysis import store
from entrance_lens.analysis.intervals import DRAWS, Estimate
from entrance_lens.analysis.naming import words
from entrance_lens.analysis.store import Run
from entrance_lens.analysis.summary import summarise
from entrance_lens.figures import attribution, coverage, depth, entrances, positions, sweeps
from entrance_lens.figures.style import house_style
from entrance_lens.progress import bar

PLOTS = (
    attribution.HEATMAP,
    attribution.SWAP_CHECK,
    sweeps.BY_BLOCK,
    sweeps.BY_WINDOW,
    coverage.AGAINST_K,
    coverage.TRAJECTORY,
    entrances.DISTRIBUTIONS,
    entrances.ACCESS_AND_EXECUTION,
    positions.SHIFT,
    positions.ENTROPY,
    depth.LENS,
    depth.RESIDUALS,
)


def write_report(run: Run) -> None:
    summary = summarise(run)
    store.write_json(run.folder / "summary.json", summary)
    plots = [plot for plot in PLOTS if set(plot.tables) <= set(run.tables)]
    images = {}
    with house_style(), bar("figures", len(plots)) as advance:
        for plot in plots:
            images[plot.name] = _save(plot.draw(run), run.folder / "figures" / plot.name)
            advance(1)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters |= {"words": words, "interval": _interval}
    page = templates.get_template("report.html").render(
        manifest=run.manifest, study=run.manifest["study"], summary=summary, plots=plots, images=images, draws=DRAWS
    )
    folders.write_text(run.report, page)


def _interval(values: dict[str, Any], spec: str = "") -> str:
    return format(Estimate(values["estimate"], values["low"], values["high"], values["n"]), spec)


def _save(figure: Figure, stem: Path) -> str:
    """Write a PNG and a vector PDF, and return the PNG in base64."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        for kind in ("png", "pdf"):
            with folders.atomic(stem.with_suffix(f".{kind}")) as partial:
                figure.savefig(partial, format=kind, dpi=150)
            figure.set_layout_engine("none")  # The first save has laid it out.
    return base64.b64encode(stem.with_suffix(".png").read_bytes()).decode()
