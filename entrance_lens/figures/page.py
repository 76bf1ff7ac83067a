"""Writing figures, and the HTML pages that embed them."""

import base64
import warnings
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from entrance_lens import folders
from entrance_lens.analysis.intervals import Estimate
from entrance_lens.analysis.naming import words


def write_page(path: Path, template: str, **content: Any) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["words"] = words
    templates.filters["interval"] = lambda values, spec="": format(Estimate.of(values), spec)
    folders.write_text(path, templates.get_template(template).render(content))


def save_figure(figure: Figure, stem: Path) -> str:
    """Write a PNG and a vector PDF, and return the PNG in base64."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        for kind in ("png", "pdf"):
            with folders.atomic(stem.with_suffix(f".{kind}")) as partial:
                figure.savefig(partial, format=kind, dpi=150)
            figure.set_layout_engine("none")  # The first save has laid it out.
    return base64.b64encode(stem.with_suffix(".png").read_bytes()).decode()
