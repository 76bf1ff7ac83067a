"""The gap against the length limit, from the lengths of the samples that were drawn."""

import numpy as np
import pandas as pd

from entrance_lens.analysis.maps import outcomes
from entrance_lens.analysis.measures import coverage, unknown
from entrance_lens.analysis.naming import outcome_name, settings_line
from entrance_lens.analysis.statistics.intervals import mean, share
from entrance_lens.figures.panels import PAIR_NAMES, Plot, figure, panel
from entrance_lens.runs.store import BASE, RL, Run
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.text.answers import through_last_whole_answer

LIMITS_SHOWN = 7
_ENDINGS = {"if the base's cut-off samples end well": BASE, "if RL's cut-off samples end well": RL}


def _within(run: Run, limit: int) -> Run:
    """The run under a lower limit. A sample that ran on after its answer needed only the tokens up to there."""
    samples = run.table("samples")
    needed = samples["tokens"].astype(float)
    for row in samples[samples["truncated"] & samples["correct"]].itertuples():
        answered = through_last_whole_answer(row.completion, starts_in_a_thought=False) or row.completion
        needed[row.Index] *= len(answered) / len(row.completion)
    cut = needed > limit
    reasons = samples["reason"].mask(cut, Reason.TRUNCATED.value)
    return run.with_tables({"samples": samples.assign(correct=samples["correct"] & ~cut, reason=reasons)})


def against_the_limit(run: Run) -> pd.DataFrame:
    lengths = run.table("samples")["tokens"]
    limits = np.unique(np.geomspace(max(1, lengths.quantile(0.1)), lengths.max(), LIMITS_SHOWN).round().astype(int))
    measures = {name: measure for name, measure in outcomes.of_solving(run).items() if name != outcomes.PASS_AT_K}
    measures = measures if len(measures) > 1 else outcomes.of_solving(run)
    rows = []
    for limit in limits.tolist():
        within = _within(run, limit)
        for outcome, measure in measures.items():
            keys = {"limit": limit, "panel": outcome_name(run, outcome), "y_axis": "gap, base minus RL"}
            gap = mean(outcomes.sampled_gap(within, measure))
            rows.append(keys | {"series": "within the limit", "look": "muted"} | vars(gap))
            for series, label in _ENDINGS.items():
                gap = mean(outcomes.sampled_gap(unknown.at_best(within, label), measure))
                rows.append(keys | {"series": series, "look": label, "estimate": gap.estimate, "n": gap.n})
        samples = within.table("samples")
        cut_off = coverage.by_problem(samples, unknown.flags(samples))
        keys = {"limit": limit, "panel": "cut off", "y_axis": "share of the samples"}
        rows += [
            keys | {"series": name, "look": label} | vars(share(cut_off[label])) for label, name in PAIR_NAMES.items()
        ]
    panels = pd.DataFrame(rows).groupby(["panel", "y_axis"], sort=False)
    curves = (
        panel("curve", table, "limit", y_axis, "length limit (tokens)", scale="log") for (_, y_axis), table in panels
    )
    return figure(*curves, note=settings_line(run))


AGAINST_THE_LIMIT = Plot(
    "length_limit",
    "The gap against the length limit",
    "What the same samples give under lower limits. The two thin curves bound the gap: they let one checkpoint's "
    "cut-off samples end in its rarest solutions. Where they lie on both sides of zero, the limit decides the result.",
    ("lengths",),
    against_the_limit,
)
