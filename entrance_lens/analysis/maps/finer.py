"""Finer than a cell: the parts of single heads and of single tokens, from the same scores as the map of free text."""

import numpy as np
import pandas as pd

from entrance_lens.analysis.maps import groups, outcomes, slopes
from entrance_lens.analysis.maps.outcomes import Outcome
from entrance_lens.runs.store import Run
from entrance_lens.tasks.roles import ROLES


def by_head(run: Run, measure: Outcome) -> pd.DataFrame:
    """[problem, (block, head)]. With their norms and biases, a block's heads make up its attention."""
    scores = np.stack(run.table(slopes.TABLE)[slopes.HEAD_SCORES])
    parts = outcomes.slopes_of(run, measure).finer(scores, outcomes.sampled_gap(run, measure))
    blocks = run.manifest["model"]["blocks"]
    heads = pd.MultiIndex.from_product([range(blocks), range(scores.shape[1] // blocks)], names=["block", "head"])
    return parts.set_axis(heads, axis=1)


def by_token(run: Run, measure: Outcome, problem: str | None = None) -> pd.DataFrame:
    """A row for each token of each sample on the path, with the `part` of its problem's gap that arises there.

    That is its sample's credit times the slope at the position that predicts it, before any pinning.
    """
    keys = ["problem", "t", "sample"]
    samples = outcomes.credited_tokens(run, measure)
    samples = samples[samples["problem"] == problem] if problem else samples
    counts, positions = samples["scores"].map(len), np.array(list(map(groups.position_of, ROLES)))
    steps: list[int] = []
    texts: list[str] = []
    for row in samples.itertuples():
        ends = np.cumsum(row.widths).tolist()
        texts += [row.text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        steps += range(len(row.ids) - len(ends), len(row.ids))
    return (
        samples.loc[samples.index.repeat(counts), keys]
        .reset_index(drop=True)
        .assign(
            step=steps,
            token=texts,
            position=positions[np.concatenate(samples["roles"].tolist())],
            part=np.concatenate(samples["scores"].tolist()) * np.repeat(samples["credit"].to_numpy(), counts),
        )
    )
