"""The map of an outcome, whether it is exact or sampled: a heatmap of layers by positions, with each sum's interval."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from entrance_lens.analysis.maps import attribution, groups, layer_map, outcomes, stored_chain
from entrance_lens.analysis.maps.groups import POSITION_NAMES, group_name
from entrance_lens.analysis.measures import entrances
from entrance_lens.analysis.naming import metric_line, metric_name, outcome_name, role_name, settings_line
from entrance_lens.figures.drawing.cells import COLUMN_SUM, ENTRANCE, READING, ROW_SUM
from entrance_lens.figures.panels import Plot, figure, panel
from entrance_lens.runs.store import Run


def heatmap(run: Run, outcome: str) -> pd.DataFrame:
    return heatmap_of(layer_map.of_outcome(run, outcome), outcome_name(run, outcome), settings_line(run))


def exact_heatmap(run: Run, table: str) -> pd.DataFrame:
    """A finite format has few tokens, so each role gets a column."""
    found, name = layer_map.of_table(run, table, True), metric_name(run, table)
    note = metric_line(run, table) + (entrances.note_on_missing(run) if "entropy" in name else "")
    return heatmap_of(found, name, note, partial(role_name, run))


def heatmap_of(
    found: layer_map.LayerMap, name: str, note: str, column_name: Callable[[str], str] = POSITION_NAMES.__getitem__
) -> pd.DataFrame:
    rows = [
        {"series": "cell", "y": group_name(group), "span": span} | vars(found.part(group, span))
        for group, span in found.cells
    ]
    rows += [{"series": COLUMN_SUM, "span": span} | vars(found.part(positions=span)) for span in found.by_positions]
    rows += [{"series": ROW_SUM, "y": group_name(group)} | vars(found.part(group)) for group in found.by_group]
    table, title = pd.DataFrame(rows), f"Base minus RL in {name}: {found.total:+.3f}"
    is_entrance = (table["series"] == "cell") & (table["span"].map(groups.position_of, "ignore") == groups.ENTRANCE)
    table["span"], quantity = table["span"].map(column_name, "ignore"), f"{_in_short(name)}, base minus RL"
    look = np.where(is_entrance, ENTRANCE, "")
    return figure(panel("cell", table, "span", quantity, "token that is predicted", panel=title, look=look), note=note)


def _in_short(name: str) -> str:
    return "coverage" if "coverage" in name else "nats" if "(nats)" in name else name.removeprefix("predicted ")


def _caption(name: str, colours: str) -> str:
    return (
        f"Each cell is the change in {name} as those layers move to the base's weights at those positions. {colours} "
        f"The cells add up to the gap, base minus RL, and the grey bars sum rows and columns. {READING}"
    )


def _sampled(outcome: str, name: str, colours: str) -> Plot:
    notes = ((stored_chain.CHAIN, "The entrance's column includes any text before it."),)
    title, table = f"The sampled map of {name}", partial(heatmap, outcome=outcome)
    return Plot(f"map_{outcome}", title, _caption(name, colours), (f"sampled {outcome}",), table, notes)


def _exact(table: str, title: str, caption: str, *notes: tuple[str, str]) -> Plot:
    return Plot(table, title, caption, (table,), partial(exact_heatmap, table=table), notes)


_LOST, _GAINED = "Orange is what RL lost there, and purple what it gained.", "Purple is accuracy that RL gained there."
PLOTS = (
    _sampled(outcomes.COVERAGE, "coverage", _LOST),
    _sampled(outcomes.PASS_AT_1, "pass@1", _GAINED),
    _sampled(outcomes.PASS_AT_K, "pass@k", _LOST),
    _exact(
        attribution.MAP,
        "By layer and position",
        _caption("the measure", _LOST),
        (
            "by family",
            "A family is all the solutions with one entrance, so this coverage favours the entrance's columns.",
        ),
        ("free text", "The text before the entrance is held fixed here; the sampled maps show coverage and accuracy."),
    ),
    _exact(attribution.ACCURACY_MAP, "pass@1 by layer and position", _caption("pass@1", _GAINED)),
    _exact(
        attribution.TRACE_MAP,
        "By block and position, over whole traces",
        "Nothing is held fixed here, so the preamble and the retries count. Unless the title marks it as retired, it "
        "is a sampled map with a group for each block, and `entrance` runs from the first written token to its end.",
    ),
)
