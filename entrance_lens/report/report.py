"""summary.json, the figures, and one self-contained report.html, all from a run's tables."""

import json
from collections.abc import Sequence
from typing import Any

import joblib

from entrance_lens.analysis.claims.questions import ANSWERS
from entrance_lens.analysis.maps.layer_map import leading_outcome
from entrance_lens.analysis.naming import coverage_name
from entrance_lens.analysis.statistics.intervals import DRAWS
from entrance_lens.figures import catalogue
from entrance_lens.figures.added import added
from entrance_lens.figures.panels import Plot
from entrance_lens.progress import bar
from entrance_lens.report import explorer, methods_text
from entrance_lens.report.examples import wrong_samples
from entrance_lens.report.findings.answer import answer
from entrance_lens.report.page import Drawn, save_figure, write_page
from entrance_lens.report.summaries.comparison import summarise
from entrance_lens.report.summaries.experiment import summarise_experiment
from entrance_lens.report.summaries.scored import summarise_scored
from entrance_lens.report.terms import terms
from entrance_lens.runs import store
from entrance_lens.runs.store import Run, kind_of, lacks_texts

SUMMARIES = {"comparison": summarise, "scored": summarise_scored, "experiment": summarise_experiment}
FIGURES_FOR_A_PROCESS = 6
"""To start one takes as long as to draw three figures."""
IDLE_SECONDS = 10
"""After so long, a process with no figure to draw ends."""


def write_summary(run: Run, *, figures: bool) -> dict[str, Any]:
    summary = {"format_version": store.FORMAT_VERSION, **SUMMARIES[kind_of(run)](run)}
    if kind_of(run) != "experiment":
        summary["answer"] = answer(run)
    own = added(run)
    summary["findings"] += own["findings"]
    if own["claims"]:
        summary["claims"] |= own["claims"]
    for claim in () if figures else summary.get("claims", {}).values():
        claim["figure"] = None
    store.write_json(run.folder / "summary.json", summary)
    return summary


def _leading_figures(run: Run) -> list[str]:
    """The first of these that the run has goes under the answer."""
    outcome = leading_outcome(run)
    exact = {"coverage": ["attribution"], "pass_at_1": ["accuracy_attribution"]}
    if lacks_texts(run):
        return ["pass_at_k_difference", "coverage"]
    return [f"map_{outcome}", *exact.get(outcome or "", []), "attribution", "coverage"]


def _save_figures(run: Run, plots: Sequence[Plot]) -> dict[str, Drawn]:
    """On up to as many cores as the run had threads. Only tables go to other processes, and no code of the user's."""
    processes = max(1, min(run.manifest.get("threads", 1), joblib.cpu_count(), len(plots) // FIGURES_FOR_A_PROCESS))
    folder, drawn = run.folder.absolute() / "figures", {}
    with bar("figures", len(plots)) as advance:
        work = [joblib.delayed(save_figure)(plot.table(run), folder / plot.name) for plot in plots]
        saved = joblib.Parallel(processes, "loky", return_as="generator", idle_worker_timeout=IDLE_SECONDS)(work)
        for plot, figure in zip(plots, saved, strict=True):
            drawn[plot.name] = figure
            advance(1)
    return drawn


def write_report(run: Run, *, figures: bool = True) -> None:
    kind, summary = kind_of(run), write_summary(run, figures=figures)
    sections = catalogue.sections(run) if figures else {}
    plots = [plot for plots in sections.values() for plot in plots]
    drawn = _save_figures(run, plots)
    content = {"manifest": run.manifest, "study": run.manifest["study"], "summary": summary, "draws": DRAWS}
    content |= {"methods": methods_text.paragraph(run), "command": methods_text.command(run)}
    if kind != "experiment":
        content |= {"terms": terms(run), "wrong": wrong_samples(run), "answers": ANSWERS}
        content["lead"] = next((plot for name in _leading_figures(run) for plot in plots if plot.name == name), None)
    if kind == "comparison" and not store.is_alone(run):
        content |= {"problems": json.loads(store.as_json(explorer.problems(run))), "unit": coverage_name(run)}
    template = "experiment.html" if kind == "experiment" else "report.html"
    write_page(run.report, template, **content, sections=sections, drawn=drawn)
