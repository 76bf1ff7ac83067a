"""What the probes of the change must say about a planted fork, and about a planted change of rank one."""

from collections.abc import Iterator

import numpy as np

from entrance_lens.analysis.changes import doses, names, tokens
from entrance_lens.analysis.statistics.intervals import Estimate, mean, ratio
from entrance_lens.runs.store import Run
from entrance_lens.studies.validation.known_answers import Pair

PROBES = {
    "tokens": ("attribution", "weights", "decisive", "forks"),
    "direction": ("attribution", "weights", "spectrum", "directions"),
}
LEAST_COSINE = 0.9
AT_THE_FORK, AT_THE_ENTRANCE, BY_THE_ENTRANCE = "decisive at the fork", "at the entrance", "closed by the entrance"
IN_THE_WEIGHTS, IN_THE_STREAM = "cosine in the weights", "in the stream"


def fork_shares(pair: Pair, run: Run) -> dict[str, Estimate]:
    """Shares of the decisive tokens, and of the gap."""
    decisive = tokens.decisive_by_role(run)
    return {
        AT_THE_FORK: ratio(decisive[pair.roles[0]], decisive.sum(axis=1)),
        AT_THE_ENTRANCE: tokens.at_the_entrance(decisive),
        BY_THE_ENTRANCE: doses.response(run, tokens.TABLE, "coverage").closed(names.ENTRANCE_ALONE, 0.0),
    }


def fork_misses(pair: Pair, run: Run) -> Iterator[str]:
    found, response = fork_shares(pair, run), doses.response(run, tokens.TABLE, "coverage")
    if (commonest := tokens.decisive_by_role(run).sum().idxmax()) != pair.roles[0]:
        yield f"the commonest role of the decisive tokens is {commonest}"
    if not found[BY_THE_ENTRANCE].high < 0.5:
        yield "the entrance is not ruled out"
    if not response.beats(names.DECISIVE, tokens.decisive_dose(run)):
        yield "the decisive tokens do no better than random ones"
    later = tokens.parting_by_role(run)
    if later.mean().idxmax() != pair.roles[0] or not mean(later[pair.roles[0]]).low > 0:
        yield "resampling does not show where the checkpoints part"


def cosines(run: Run, planted: np.ndarray) -> dict[str, float]:
    """With the top direction of the matrix that changed most, and with that of the streams' difference."""
    found = {
        IN_THE_WEIGHTS: run.table("top_directions")["left"].iloc[0],
        IN_THE_STREAM: run.table("difference_directions")["vector"].iloc[0],
    }
    return {name: abs(float(own @ planted)) if own.shape == planted.shape else 0.0 for name, own in found.items()}
