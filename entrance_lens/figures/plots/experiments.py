"""Accuracy and coverage in a study of training methods."""

from collections.abc import Mapping

import pandas as pd

from entrance_lens.analysis.experiments import experiments
from entrance_lens.analysis.experiments.experiment_estimates import estimates
from entrance_lens.analysis.measures import calibration
from entrance_lens.analysis.naming import coverage_name, sampling_words, trained_coverage_name
from entrance_lens.figures.drawing.cells import READING
from entrance_lens.figures.panels import Plot, figure, panel
from entrance_lens.figures.plots.training import RELIABILITY_CAPTION, reliability_panel
from entrance_lens.runs.store import BASE, Run


def study_line(run: Run, samples: int | None = None) -> str:
    study, sampling = run.manifest["study"], run.manifest["experiment"]["sampling"]
    return (
        f"{len(study['seeds'])} seeds, {run.manifest['problems']['studied']} problems, "
        f"n = {samples or study['samples']}, {sampling_words(sampling)}"
    )


def by_arm(run: Run, name: str) -> pd.DataFrame:
    """A row for every arm, which is empty where the arm lacks the measure."""
    table = estimates(run)
    return table[table["measure"] == name].set_index("arm").reindex(experiments.arms(run)).reset_index()


def arm_rows(run: Run, quantities: Mapping[str, str]) -> pd.DataFrame:
    tables = {quantity: by_arm(run, name) for name, quantity in quantities.items()}
    parts = [panel("row", own, "arm", quantity) for quantity, own in tables.items() if own["estimate"].notna().any()]
    return figure(*parts, note=study_line(run))


def levels(run: Run) -> pd.DataFrame:
    names = {"pass@1": "pass@1", "coverage": trained_coverage_name(run), "entrance entropy": "entrance entropy (nats)"}
    return arm_rows(run, {f"{key} against the base": f"change in {name}" for key, name in names.items()})


def frontier(run: Run) -> pd.DataFrame:
    numbered, paths = {arm: f"{n} {arm}" for n, arm in enumerate(experiments.arms(run), 1)}, list[pd.DataFrame]()
    for arm, name in numbered.items():
        x, y = (experiments.along(run, arm, key).mean(axis=(1, 2)) for key in ("pass_at_1", experiments.unit(run)))
        if x[-1] >= 0.75 * x[0] or not paths:
            paths.append(pd.DataFrame({"x": x, "estimate": y, "series": name, "look": "numbered"}))
    starts = pd.concat([path[:1] for path in paths]).drop_duplicates("x").assign(series="base", look="ring")
    level, both = experiments.matched_level(run, next(iter(numbered))), pd.concat(paths)
    line = pd.DataFrame(
        {"x": level, "estimate": both["estimate"].agg(["min", "max"]), "series": "matched pass@1", "look": "guide"}
    )
    matched = by_arm(run, "matched coverage")
    matched["arm"] = matched["arm"].map(numbered) + matched["estimate"].isna().map({True: " (not reached)", False: ""})
    return figure(
        panel("point", pd.concat([both, starts, line]), "x", trained_coverage_name(run), "pass@1"),
        panel("row", matched, "arm", f"{trained_coverage_name(run)} at matched pass@1"),
        note=study_line(run),
    )


def layers(run: Run) -> pd.DataFrame:
    table = estimates(run)
    table = table[table["measure"].str.startswith("gap in ")]
    table = table.assign(y=table["arm"], layer=table["measure"].str.removeprefix("gap in "), scale="downward")
    of_coverage = "solutions" in run.tables and run.manifest["experiment"]["finite"]
    gap = f"predicted {coverage_name(run)}" if of_coverage else "entrance entropy"
    cells = panel("cell", table, "layer", f"{gap}, base minus the arm", "layer")
    return figure(cells, note=f"{len(run.manifest['study']['seeds'])} seeds, {table['n'].max()} problems, no top-p")


def expansion(run: Run) -> pd.DataFrame:
    kind = "families" if "solutions" in run.tables else "problems"
    return arm_rows(
        run, {f"{kind} {way} beyond chance": f"share of {kind} {way}, beyond chance" for way in ("gained", "lost")}
    )


def reliability(run: Run) -> pd.DataFrame:
    tables = {arm: own for arm in experiments.arms(run) if len(own := experiments.rows_at(run, arm, "confidence"))}
    samples = int(run.table("confidence")["sample"].max()) + 1
    bins = [calibration.reliability(own).assign(series=arm) for arm, own in tables.items()]
    of_base = experiments.rows_at(run, next(iter(tables)), "confidence", 0)
    before = calibration.reliability(of_base).assign(series="base", look=BASE)
    return figure(reliability_panel(pd.concat([before, *bins])), note=study_line(run, samples))


PLOTS = (
    Plot(
        "methods_frontier",
        "Coverage against pass@1",
        "Left: each arm's mean path through its kept checkpoints, from the base to its number. Up and to the right "
        "is better. Right: its coverage where it first makes half of its control's gain in pass@1, which for the "
        "first control is the grey line. Differences from the control are paired, and surer than these intervals. "
        "An arm that loses over a quarter of its pass@1 has no path.",
        ("matched",),
        frontier,
    ),
    Plot(
        "methods",
        "What each arm changed",
        "The last checkpoint minus the arm's own base. An interval that is "
        "clear of the zero line shows a change; to the right is more.",
        (),
        levels,
    ),
    Plot(
        "expansion",
        "Expansion or sharpening?",
        "What only the trained model finds, and what only its base finds, on half of the samples, less what two "
        "draws from the base would differ by. A method that only sharpens gains nothing, or less than nothing.",
        (),
        expansion,
    ),
    Plot(
        "methods_layers",
        "Where each arm's loss sits",
        "Each row is an attribution map summed over positions. Orange is diversity that comes back when the layer "
        f"takes the base's modules. 'Outside' is the embedding, the final norm and the unembedding. {READING}",
        ("attribution",),
        layers,
    ),
    Plot("reliability", "Stated confidence", RELIABILITY_CAPTION, ("confidence",), reliability),
)
