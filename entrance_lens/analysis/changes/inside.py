"""What the linear readers of the entrance find, and the update's sparsity and rank by layer."""

import pandas as pd

from entrance_lens.analysis.maps.attribution import layers_of
from entrance_lens.analysis.statistics.intervals import Estimate, ratio
from entrance_lens.runs.store import Run

SHARES = ("changed", "changed_in_bfloat16", "beyond_rounding")
RESTORED = 0.8


def readings(run: Run, reader: str) -> dict[int, pd.DataFrame]:
    """By layer, a row for each problem."""
    return dict(list(run.table("entrance_reading").query("reader == @reader").groupby("layer")))


def explained(rows: pd.DataFrame) -> Estimate:
    """The share of the control's divergence that the reader removes."""
    return ratio(rows["control"] - rows["divergence"], rows["control"])


def update_by_layer(run: Run) -> pd.DataFrame:
    table = run.table("spectrum")
    return pd.DataFrame.from_dict(
        {layer: update_of(own) for layer, own in table.groupby(layers_of(table), sort=False)}, "index"
    )


def update_of(matrices: pd.DataFrame) -> dict[str, float]:
    """Shares of all their entries, and the medians over those that moved by more than rounding. These are counts of the
    weights, so they have no interval."""
    moved = matrices[matrices["rank_90"] > 0]
    shares = {name: float(matrices[name] @ matrices["entries"] / matrices["entries"].sum()) for name in SHARES}
    return shares | {name: float(moved[name].median()) for name in ("rank_90", "full_rank")}
