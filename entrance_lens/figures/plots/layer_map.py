"""The sampled map: a heatmap for each outcome."""

from functools import partial

import numpy as np
import pandas as pd

from entrance_lens.analysis.maps import groups, layer_map, outcomes, stored_chain
from entrance_lens.analysis.maps.groups import POSITION_NAMES, group_name
from entrance_lens.analysis.naming import outcome_name, settings_line
from entrance_lens.figures.drawing.cells import COLUMN_SUM, ENTRANCE, READING, ROW_SUM
from entrance_lens.figures.panels import Plot, figure, panel
from entrance_lens.runs.store import Run


def heatmap(run: Run, outcome: str) -> pd.DataFrame:
    return heatmap_of(layer_map.of_outcome(run, outcome), outcome_name(run, outcome), settings_line(run))


def heatmap_of(found: layer_map.LayerMap, name: str, note: str) -> pd.DataFrame:
    rows = [
        {"series": "cell", "y": group_name(group), "span": POSITION_NAMES[span]} | vars(found.part(group, span))
        for group, span in found.cells
    ]
    rows += [
        {"series": COLUMN_SUM, "span": POSITION_NAMES[span]} | vars(found.part(positions=span))
        for span in found.by_positions
    ]
    rows += [{"series": ROW_SUM, "y": group_name(group)} | vars(found.part(group)) for group in found.by_group]
    title = f"Base minus RL in {name}: {found.total:+.3f}"
    table, quantity = pd.DataFrame(rows), f"{'coverage' if name.startswith('coverage') else name}, base minus RL"
    look = np.where((table["series"] == "cell") & (table["span"] == POSITION_NAMES[groups.ENTRANCE]), ENTRANCE, "")
    return figure(panel("cell", table, "span", quantity, "positions", panel=title, look=look), note=note)


def _plot(outcome: str, name: str, reading: str) -> Plot:
    caption = (
        f"Each cell is the change in {name} as those layers move to the base's weights at those positions. "
        "Attention's keys and values count at the token that is read. "
        f"{reading} The cells add up to the gap, base minus RL, and the grey bars sum rows and columns. {READING}"
    )
    title = f"The sampled map of {name}"
    notes = ((stored_chain.CHAIN, "The entrance's column includes any text before it."),)
    return Plot(f"map_{outcome}", title, caption, (f"sampled {outcome}",), partial(heatmap, outcome=outcome), notes)


PLOTS = (
    _plot(outcomes.COVERAGE, "coverage", "Orange is coverage that RL lost there."),
    _plot(outcomes.PASS_AT_1, "pass@1", "Purple is accuracy that RL gained there."),
    _plot(outcomes.PASS_AT_K, "pass@k", "Orange is what RL lost there, and purple what it gained."),
)
