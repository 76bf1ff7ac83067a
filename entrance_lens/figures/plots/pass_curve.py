"""The difference in pass@k against k, with its band."""

import numpy as np
import pandas as pd

from entrance_lens.analysis.measures.pass_curve import pass_curve
from entrance_lens.analysis.naming import settings_line
from entrance_lens.figures.panels import Plot, figure, panel
from entrance_lens.runs.store import Run

MOST_POINTS = 256


def difference_against_k(run: Run) -> pd.DataFrame:
    gain = pass_curve(run)
    curve = gain.assign(estimate=-gain["difference"], low=-gain["high"], high=-gain["low"]).drop(columns="difference")
    if len(curve) > MOST_POINTS:
        curve = curve[curve["k"].isin(np.geomspace(1, len(curve), MOST_POINTS).round())]
    difference = curve.assign(series="with a 95% band for all k at once")
    level = pd.DataFrame({"k": [1, curve["k"].max()], "estimate": 0.0, "series": "no difference", "look": "guide"})
    both = pd.concat([difference, level])
    return figure(
        panel("curve", both, "k", "pass@k, base minus RL", "k (samples)", scale="log"), note=settings_line(run)
    )


DIFFERENCE = Plot(
    "pass_at_k_difference",
    "Who is ahead in pass@k",
    "Base minus RL, on the problems that both have. The band holds for all k at once, so it may be read anywhere: "
    "the base is ahead where all of it is above zero, and RL where all of it is below. Cut-off and ungraded samples "
    "count as wrong here.",
    ("pass@k band",),
    difference_against_k,
)
