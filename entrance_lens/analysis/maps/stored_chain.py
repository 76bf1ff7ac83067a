"""The map of a stored run that gave one cell after another the base's modules, and sampled after each step.

Its position `entrance` includes any preamble.
"""

import pandas as pd

from entrance_lens.analysis.measures import coverage
from entrance_lens.runs.store import Run, derived

CHAIN, SPLIT = "map_chain", "map_split"


@derived
def levels(run: Run) -> pd.DataFrame:
    """Each problem's outcomes after each step. Where a group was split, its smaller steps stand in for it."""
    table = run.table(CHAIN)
    if SPLIT in run.tables:
        smaller, keys = run.table(SPLIT), ["problem", "step"]
        divided = pd.MultiIndex.from_frame(table[keys]).isin(pd.MultiIndex.from_frame(smaller[keys]))
        table = pd.concat([table[~divided], smaller], ignore_index=True).sort_values(keys, kind="stable")
    return coverage.in_its_units(run, table).assign(blocks=[tuple(map(int, blocks)) for blocks in table["blocks"]])


def steps(run: Run, measure: str) -> pd.DataFrame:
    """Keyed by problem, blocks and positions: the `value` of the step. A problem with an undefined one has none."""
    table = levels(run)
    table = table.assign(value=table.groupby("problem")[measure].diff()).query("step > 0")
    whole = table["value"].notna().groupby(table["problem"]).transform("all")
    return table.loc[whole, ["problem", "blocks", "positions", "value"]]
