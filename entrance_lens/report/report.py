"""summary.json, the figures, and one self-contained report.html, all from a run's tables."""

import json
from typing import Any

from entrance_lens.analysis.claims.questions import ANSWERS
from entrance_lens.analysis.naming import coverage_name
from entrance_lens.analysis.statistics.intervals import DRAWS
from entrance_lens.figures import catalogue
from entrance_lens.figures.added import added
from entrance_lens.progress import bar
from entrance_lens.report import explorer, methods_text
from entrance_lens.report.examples import wrong_samples
from entrance_lens.report.findings.answer import answer, leading_outcome
from entrance_lens.report.page import save_figure, write_page
from entrance_lens.report.summaries.comparison import summarise
from entrance_lens.report.summaries.experiment import summarise_experiment
from entrance_lens.report.summaries.scored import summarise_scored
from entrance_lens.report.terms import terms
from entrance_lens.runs import store
from entrance_lens.runs.store import Run, kind_of

SUMMARIES = {"comparison": summarise, "scored": summarise_scored, "experiment": summarise_experiment}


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
    return [f"map_{outcome}", *exact.get(outcome or "", []), "attribution", "coverage"]


def write_report(run: Run, *, figures: bool = True) -> None:
    kind, summary = kind_of(run), write_summary(run, figures=figures)
    sections, drawn = catalogue.sections(run) if figures else {}, {}
    plots = [plot for plots in sections.values() for plot in plots]
    with bar("figures", len(plots)) as advance:
        for plot in plots:
            drawn[plot.name] = save_figure(plot.table(run), run.folder / "figures" / plot.name)
            advance(1)
    content = {"manifest": run.manifest, "study": run.manifest["study"], "summary": summary, "draws": DRAWS}
    content |= {"methods": methods_text.paragraph(run), "command": methods_text.command(run)}
    if kind != "experiment":
        content |= {"terms": terms(run), "wrong": wrong_samples(run), "answers": ANSWERS}
        content["lead"] = next((plot for name in _leading_figures(run) for plot in plots if plot.name == name), None)
    if kind == "comparison" and not store.is_alone(run):
        content |= {"problems": json.loads(store.as_json(explorer.problems(run))), "unit": coverage_name(run)}
    template = "experiment.html" if kind == "experiment" else "report.html"
    write_page(run.report, template, **content, sections=sections, drawn=drawn)
