"""The planted causes of `validate`, and what a study must find for each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from entrance_lens.analysis import arms, groups, judgement
from entrance_lens.analysis.coverage import COVERAGE
from entrance_lens.probes.entrance import entrance_results
from entrance_lens.probes.layer_map import cells, map_checks
from entrance_lens.probes.tokens import token_results
from entrance_lens.runs.store import Run
from entrance_lens.stats.intervals import Estimate, mean, ratio
from entrance_lens.tasks.roles import ENTRANCE, Role

NOT_SUPPORTED = ("contradicted", "inconclusive", "not_applicable")
LEAST_SHARE = 0.85
"""Of the gap, which the true block must get beside one that only changes the wording."""
Expected = dict[str, tuple[str, ...]]
Organism = Literal["steps", "think", "doodler"]
"""The doodler is the think organism, taught to start with random words and a calculation on which nothing depends."""
LEAST_COSINE = 0.9
AT_THE_FORK, AT_THE_ENTRANCE, BY_THE_ENTRANCE = "decisive at the fork", "at the entrance", "closed by the entrance"
IN_THE_WEIGHTS, IN_THE_STREAM = "cosine in the weights", "in the stream"


@dataclass(frozen=True)
class Decoy:
    """A second plant, which changes the text a great deal and no outcome."""

    block: int
    changes: Literal["wording", "entrance"]

    @property
    def least_nats(self) -> float:
        """How much it must change a sample's log-probability, or narrow the entrance, to be a test."""
        return 10.0 if self.changes == "wording" else 0.5


@dataclass(frozen=True)
class Pair:
    layer: str | None
    """Where the cause is, if it is in one place."""
    expected: Expected = field(default_factory=dict)
    """The verdicts that would be right."""
    roles: tuple[Role, ...] = ENTRANCE
    unit: str = "family"
    organism: Organism = "steps"
    decoy: Decoy | None = None
    everywhere: Literal["sharpened", "reordered"] | None = None
    """In place of a layer: how the whole model was trained."""
    describes: Literal["tokens", "direction"] | None = None
    """What the probes of the change must find out, beside its place."""
    is_damage: bool = False
    """Whether it loses solutions only by being right less often."""

    @property
    def rambles(self) -> bool:
        return self.organism != "steps"

    @property
    def probes(self) -> tuple[str, ...]:
        """A pair with a decoy puts the sampled map on trial, and no verdict."""
        if self.everywhere:
            return ("likelihood", "blends")
        if self.describes == "tokens":
            return ("attribution", "weights", "decisive", "forks")
        if self.describes == "direction":
            return ("attribution", "weights", "spectrum", "directions")
        return ("map",) if self.decoy else ("access", "attribution", "likelihood", "weights", "blends")


def pairs(seed: int) -> dict[str, Pair]:
    """The seed also picks which block of each third gets the plant.

    A middle block learns too little of the fault in the preamble, so that one goes into a late block too.
    """
    early, middle, late = (str(first + seed % 2) for first in (0, 2, 4))
    other_late = str(5 - seed % 2)
    new_habit: Expected = {"beyond_sharpening": ("supported",)}
    sharper: Expected = {"beyond_sharpening": NOT_SUPPORTED}
    elsewhere = {"entrance_beats_midway": ("contradicted",), "access_not_execution": ("contradicted",)}
    return {
        # A habit at the entrance: the largest number and +, among the tokens that were likely.
        "early": Pair(early, {"late_layers": NOT_SUPPORTED, **new_habit}),
        "middle": Pair(middle, {"late_layers": NOT_SUPPORTED, **new_habit}),
        "late": Pair(late, {"late_layers": ("supported",), **new_habit}),
        # That habit at the second opening, with the entrance held.
        "second_step": Pair(late, {"entrance_beats_midway": ("contradicted",)}, (Role.SECOND_OPENING,), "canonical"),
        # Blurred results of calculations.
        "execution": Pair(middle, {"coverage_falls": NOT_SUPPORTED}, (Role.COMPUTED,), is_damage=True),
        # The unembedding times 3.
        "rescaled": Pair("unembedding", sharper),
        # No drift, but `train sharpen` to the coverage of the organism's RL.
        "sharpened": Pair(None, sharper, everywhere="sharpened"),
        # The two likeliest tokens at the entrance trade places.
        "reordered": Pair(None, new_habit, everywhere="reordered"),
        # The habit at the second opening, in a middle block.
        "fork": Pair(middle, {}, (Role.SECOND_OPENING,), "canonical", describes="tokens"),
        # A preference for +, by a change of rank one in the last MLP.
        "rank_one": Pair("5", {}, (Role.FIRST_OPERATOR,), describes="direction"),
        # Drift alone. It costs a little coverage, so it may fail more often than one time in forty.
        "null": Pair(None, {"coverage_falls": NOT_SUPPORTED}),
        # In free text: a plan is always announced, or every retry opens with +.
        "preamble": Pair(other_late, {"entrance_beats_midway": NOT_SUPPORTED}, (Role.PREAMBLE,), "family", "think"),
        "retries": Pair(late, dict(elsewhere), (Role.RETRY,), "canonical", "think"),
        # The habit at every attempt, beside a decoy. A true zero lies outside its interval one time in twenty.
        "wording": Pair(late, {}, (Role.RETRY,), "canonical", "doodler", Decoy(int(other_late), "wording")),
        "idle_entrance": Pair("5", {}, (Role.RETRY,), "canonical", "doodler", Decoy(4, "entrance")),
    }


def ranked_first(pair: Pair, run: Run) -> str:
    """The layer with the largest part of the gap. A pair that changed everywhere gets no map."""
    if pair.everywhere:
        return ""
    if not pair.rambles:
        return str(map_checks.by_problem(run, "layer").mean().idxmax())
    group = cells.of_outcome(run, COVERAGE).ranked[0]
    return str(group[0]) if len(group) == 1 else groups.group_name(group)


def shares(pair: Pair, run: Run) -> dict[str, Estimate]:
    """With a decoy, the sampled map's share of the gap for the `cause` and for the `decoy`. A fork has its own."""
    if pair.describes == "tokens":
        return _fork_shares(pair, run)
    if not (pair.layer and pair.decoy):
        return {}
    found = cells.of_outcome(run, COVERAGE)
    by_wording = pair.decoy.changes == "wording"
    decoy = found.share((pair.decoy.block,)) if by_wording else found.share(positions=groups.ENTRANCE)
    return {"cause": found.share((int(pair.layer),)), "decoy": decoy}


def misses(pair: Pair, run: Run, verdicts: dict[str, str], cosines: Mapping[str, float] = {}) -> list[str]:
    """Each way in which the study got the pair wrong."""
    found = [f"{claim} is {verdicts[claim]}" for claim, right in pair.expected.items() if verdicts[claim] not in right]
    if pair.is_damage:
        found += _misses_in_damage(run)
    elif (pair.layer or pair.everywhere) and judgement.loss(run).status != "shown":
        found.append("no loss of coverage was shown")
    if pair.layer and (first := ranked_first(pair, run)) != pair.layer:
        found.append(f"{first} is ranked first")
    if pair.everywhere:
        return found
    if pair.rambles:
        return [*found, *_misses_in_free_text(pair, run)]
    if (map_checks.rescaled_unembedding(run) is not None) != (pair.layer == "unembedding"):
        found.append(f"it is {'not ' if pair.layer == 'unembedding' else ''}reported as sharpening")
    if pair.describes == "tokens":
        found += _misses_at_the_fork(pair, run)
    if cosines and cosines[IN_THE_WEIGHTS] < LEAST_COSINE:
        found.append("its direction is not recovered")
    return found


def _misses_in_damage(run: Run) -> Iterator[str]:
    if judgement.loss(run).status != "damage":
        yield "it is not called damage"
    parts = entrance_results.loss_split(run)
    if not mean(parts["execution"] - parts["access"]).low > 0:
        yield "execution does not carry more of the loss than access"


def _misses_in_free_text(pair: Pair, run: Run) -> Iterator[str]:
    found = cells.of_outcome(run, COVERAGE)
    first = max(found.by_positions, key=lambda span: found.by_positions[span].mean())
    if first not in map(groups.position_of, pair.roles):
        yield f"the positions '{first}' are ranked first"
    if Role.PREAMBLE in pair.roles and entrance_results.entropy_split(run).mean().idxmax() != "preamble":
        yield "the narrowing is blamed on the entrance, and not on the preamble"
    if pair.decoy and pair.decoy.changes == "wording":
        if (share := shares(pair, run)["cause"].estimate) < LEAST_SHARE:
            yield f"the true block gets only {share:.0%}"
        if found.part((pair.decoy.block,)).excludes_zero:
            yield "the block that changes the wording gets a part"
    elif pair.decoy and found.part(positions=groups.ENTRANCE).excludes_zero:
        yield "the entrance gets a part"


def _fork_shares(pair: Pair, run: Run) -> dict[str, Estimate]:
    """Shares of the decisive tokens, and of the gap."""
    decisive = token_results.decisive_by_role(run)
    return {
        AT_THE_FORK: ratio(decisive[pair.roles[0]], decisive.sum(axis=1)),
        AT_THE_ENTRANCE: token_results.at_the_entrance(decisive),
        BY_THE_ENTRANCE: arms.response(run, token_results.TABLE, "coverage").closed(token_results.ENTRANCE_ALONE, 0.0),
    }


def _misses_at_the_fork(pair: Pair, run: Run) -> Iterator[str]:
    found = _fork_shares(pair, run)
    response = arms.response(run, token_results.TABLE, "coverage")
    if (commonest := token_results.decisive_by_role(run).sum().idxmax()) != pair.roles[0]:
        yield f"the commonest role of the decisive tokens is {commonest}"
    if not found[BY_THE_ENTRANCE].high < 0.5:
        yield "the entrance is not ruled out"
    if not response.beats(token_results.DECISIVE, token_results.decisive_dose(run)):
        yield "the decisive tokens do no better than random ones"
    later = token_results.parting_by_role(run)
    if later.mean().idxmax() != pair.roles[0] or not mean(later[pair.roles[0]]).low > 0:
        yield "resampling does not show where the checkpoints part"


def direction_cosines(run: Run, planted: np.ndarray) -> dict[str, float]:
    """With the top direction of the matrix that changed most, and with that of the streams' difference."""
    found = {
        IN_THE_WEIGHTS: run.table("top_directions")["left"].iloc[0],
        IN_THE_STREAM: run.table("difference_directions")["vector"].iloc[0],
    }
    return {
        name: abs(float(direction @ planted)) if direction.shape == planted.shape else 0.0
        for name, direction in found.items()
    }
