"""The layer-by-position map, and its checks against exact swaps and Shapley values."""

from functools import partial

import numpy as np
import pandas as pd

from entrance_lens.analysis.maps import attribution
from entrance_lens.analysis.measures import entrances
from entrance_lens.analysis.naming import layer_name, metric_name, role_name, settings_line
from entrance_lens.analysis.statistics.intervals import means_by
from entrance_lens.figures.drawing.cells import COLUMN_SUM, READING, ROW_SUM
from entrance_lens.figures.drawing.cells import ENTRANCE as AT_THE_ENTRANCE
from entrance_lens.figures.panels import VALUES, Plot, figure, panel
from entrance_lens.runs.store import Run
from entrance_lens.tasks.roles import ENTRANCE, ROLES, Role


def heatmap(run: Run, table: str = attribution.MAP) -> pd.DataFrame:
    cells = attribution.cell_means(run, table)
    used = set(cells.query("estimate != 0")["role"]) | {Role.FIRST_OPERAND}
    sampled = table == attribution.TRACE_MAP and table not in run.retired
    parts = [cells.assign(series="cell")]
    for name, series in (("role", COLUMN_SUM), ("layer", ROW_SUM)):
        sums = attribution.by_problem(run, name, table).reset_index().melt("problem")
        parts.append(means_by(sums, [name], "value", partial(attribution.part, run, name=table)).assign(series=series))
    rows = pd.concat(parts)
    rows = rows[~rows["role"].isin({role.value for role in ROLES} - used)]
    rows = rows.assign(
        role=rows["role"].map(partial(role_name, run), "ignore"), y=rows["layer"].map(layer_name, "ignore")
    )
    is_entrance = (rows["series"] == "cell") & rows["role"].isin([role_name(run, role) for role in ENTRANCE])
    title = f"Base minus RL in {metric_name(run, table)}: {attribution.completeness(run, table).gap:+.3f}"
    note = settings_line(run, top_p=sampled)
    note += entrances.note_on_missing(run) if "entropy" in metric_name(run, table) else ""
    quantity, look = f"{_in_short(metric_name(run, table))}, base minus RL", np.where(is_entrance, AT_THE_ENTRANCE, "")
    return figure(panel("cell", rows, "role", quantity, "token that is predicted", panel=title, look=look), note=note)


def _in_short(metric: str) -> str:
    return "coverage" if "coverage" in metric else "nats" if "(nats)" in metric else metric.removeprefix("predicted ")


def _against_exact(run: Run, table: pd.DataFrame, exact: str, quantity: str) -> pd.DataFrame:
    """Each `name` has an exact estimate, and the map's in columns that end in `_map`."""
    mapped = table[["name"]].assign(**{key: table[f"{key}_map"] for key in VALUES})
    parts = (panel("row", own, "name", quantity, series=name) for name, own in (("the map", mapped), (exact, table)))
    return figure(*parts, note=settings_line(run, top_p=False))


def swap_check(run: Run) -> pd.DataFrame:
    table = attribution.swap_check(run)
    table["name"] = table["layer"].map(layer_name) + ", " + table["role"].map(partial(role_name, run))
    return _against_exact(run, table, "exact swap of that cell alone", f"change in {metric_name(run)}")


def shapley(run: Run) -> pd.DataFrame:
    table = attribution.shapley_check(run)
    table["name"] = table["group"].mask(table["disagree"], table["group"] + " (disagree)")
    return _against_exact(run, table, "exact Shapley value", f"part of the gap in {metric_name(run)}")


HEATMAP = Plot(
    "attribution",
    "By layer and position",
    "Each cell is what comes back as that layer takes the base's modules at those tokens. Orange gives back what RL "
    "lost, and purple goes the other way. The cells add up to the gap, base minus RL, and the grey bars sum rows and "
    f"columns. {READING}",
    ("attribution",),
    heatmap,
    (
        (
            "by family",
            "A family is all the solutions with one entrance, so this coverage favours the entrance's columns.",
        ),
        ("free text", "The text before the entrance is held fixed here; the sampled maps show coverage and accuracy."),
    ),
)
ACCURACY_HEATMAP = Plot(
    "accuracy_attribution",
    "pass@1 by layer and position",
    "The same map for pass@1, again as base minus RL. Purple is accuracy that RL gained there.",
    (attribution.ACCURACY_MAP,),
    partial(heatmap, table=attribution.ACCURACY_MAP),
)
TRACE_HEATMAP = Plot(
    "trace_attribution",
    "By block and position, over whole traces",
    "Nothing is held fixed here, so the preamble and the retries count. Unless the title marks it as retired, it is "
    "a sampled map with a group for each block, and `entrance` runs from the first written token to its end.",
    (attribution.TRACE_MAP,),
    partial(heatmap, table=attribution.TRACE_MAP),
)
SWAP_CHECK = Plot(
    "cell_swaps",
    "The largest cells, checked by exact swaps",
    "The map moves all cells together, and a swap moves one alone. They agree unless cells interact or the metric "
    "bends between the two checkpoints. The cells were chosen on these same problems, so their sizes lean high.",
    ("cell_swaps",),
    swap_check,
)
SHAPLEY = Plot(
    "shapley",
    "The map, checked by exact Shapley values",
    "Both sum to the gap. A group is marked where the two differ by over 5% of the gap and the interval of their "
    "difference excludes zero: that group interacts with the others, and its share depends on the method.",
    ("shapley", "attribution"),
    shapley,
)
