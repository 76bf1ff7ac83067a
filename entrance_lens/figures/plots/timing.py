"""The map over training: steps by layers."""

import pandas as pd

from entrance_lens.analysis.changes import doses, timing
from entrance_lens.analysis.naming import as_measured, is_free, outcome_name, settings_line
from entrance_lens.analysis.statistics.intervals import mean
from entrance_lens.figures.drawing.cells import READING
from entrance_lens.figures.panels import Plot, figure, panel
from entrance_lens.runs.store import Run


def when(run: Run) -> pd.DataFrame:
    curves, maps, over = [], [], timing.axis_name(run)
    for measure, outcome, (verb, sign) in zip(
        timing.MEASURES, doses.outcomes(run), (("lost", 1), ("gained", -1)), strict=True
    ):
        name = f"{as_measured(run, outcome_name(run, outcome))} {verb}"
        curves += [
            {"x": step, "series": name} | vars(mean(sign * own)) for step, own in timing.totals(run, measure).items()
        ]
        cells = [
            {"x": step, "y": group} | vars(mean(sign * own))
            for (step, group), own in timing.cells(run, measure).items()
        ]
        maps.append(
            panel(
                "cell",
                pd.DataFrame(cells),
                "x",
                verb,
                over,
                panel=name,
                scale="steps",
                x_low=min(timing.steps(run).values()),
            )
        )
    whole = panel("curve", pd.DataFrame(curves), "x", "change since the base", over, panel="All layers together")
    return figure(whole, *maps, note=settings_line(run, top_p=is_free(run)))


WHEN = Plot(
    "when",
    "When it happened, and in which layers",
    "Each checkpoint is set against the base, and its gap is divided among the layers as in the main map. A column "
    "ends "
    "at its checkpoint's step and begins at the one before. " + READING,
    ("when",),
    when,
)
