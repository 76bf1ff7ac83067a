"""The search for a repair: the map says which layers to blend, and a few real blends say how far.

It is the same for exact and sampled outcomes, and sees the selection problems alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from entrance_lens.analysis import groups
from entrance_lens.hooks import LowRankBlend, Site, WeightBlend, branches
from entrance_lens.measuring.cases import split_cases
from entrance_lens.measuring.interventions import Arm, arm_outcomes
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.sites import EMBEDDING, FINAL_NORM, UNEMBEDDING
from entrance_lens.probes.layer_map.cells import Trade
from entrance_lens.probes.layer_map.integration import maps_of
from entrance_lens.progress import bar
from entrance_lens.stats.contrasts import projected_low
from entrance_lens.studies.resolve import Resolved

STRENGTHS_TRIED = {True: 5, False: 2}
"""Of each kind of repair: in a finite format, and in free text, where each must be sampled."""
RANKS = (1, 4)
FIRST_REMOVAL = 0.5


def layers(rl: Checkpoint) -> dict[str, Sequence[Site]]:
    """What gets an alpha of its own. Tied embeddings share one."""
    blocks = {f"block {block}": branches([block]) for block in range(rl.network.blocks)}
    if rl.model.get_input_embeddings().weight is rl.model.get_output_embeddings().weight:
        return blocks | {"embeddings and final norm": (EMBEDDING, FINAL_NORM, UNEMBEDDING)}
    return {"embedding": (EMBEDDING,)} | blocks | {"final norm and unembedding": (FINAL_NORM, UNEMBEDDING)}


class Blend(NamedTuple):
    alphas: tuple[float, ...]
    """One for each of the `layers`."""

    @classmethod
    def of(cls, chosen: np.ndarray, alpha: float) -> "Blend":
        return cls(tuple((alpha * chosen).tolist()))

    def arm(self, name: str, base: Checkpoint, rl: Checkpoint) -> Arm:
        by_alpha: dict[float, list[Site]] = {}
        for sites, alpha in zip(layers(rl).values(), self.alphas, strict=True):
            by_alpha.setdefault(alpha, []).extend(sites)
        return Arm.named(name, rl, [WeightBlend(base, sites, alpha) for alpha, sites in by_alpha.items() if alpha])


class Removal(NamedTuple):
    """The rival to a blend: taking the update's top singular directions out of every matrix."""

    rank: int
    alpha: float
    """The share of each direction that is taken out."""

    def __str__(self) -> str:
        return f"the top {self.rank} singular direction{'s' * (self.rank > 1)} removed (alpha {self.alpha:g})"

    def arm(self, name: str, base: Checkpoint, rl: Checkpoint) -> Arm:
        return Arm.named(name, rl, [LowRankBlend(base, tuple(rl.network.units), self.alpha, self.rank)])


@dataclass(frozen=True)
class Trial:
    recipe: Any
    """A `Blend` or a `Removal`."""
    gain: float
    room: float
    """What is left of the margin, after the mean change in pass@1."""
    doubt: float
    """How much room it takes for that to be confirmed, four times in five."""

    @property
    def standing(self) -> tuple[bool, bool, float]:
        """The higher the better: first those likely to be confirmed, then those that seem to be inside the margin."""
        return self.room > self.doubt, self.room > 0, self.gain if self.room > 0 else self.room


class Found(NamedTuple):
    uniform: Blend
    blend: Blend
    removal: Removal
    removal_wins: bool


class Search:
    def __init__(self, base: Checkpoint, rl: Checkpoint, resolved: Resolved, measure: str) -> None:
        """`measure` is what a repair is to raise: a unit of coverage, or `pass_at_k`."""
        self.base = base
        self.rl = rl
        self.resolved = resolved
        self.measures = [measure, "pass_at_1"]
        self.cases, self.judges = split_cases(resolved.cases())
        self.settings = resolved.study.samples, resolved.sampling, resolved.study.seed
        with bar("the map", 1) as advance:
            self.maps = maps_of(base, rl, self.cases, self.measures, *self.settings)
            advance(1)

    def best(self) -> Found:
        members = self._members()
        diversity, accuracy = (members @ self._by_layer(tables["attribution"]) for tables in self.maps)
        trade = Trade(diversity, accuracy, self.resolved.study.margin)
        shapes = [np.ones(len(members), dtype=bool), trade.helpful(), trade.best_run()]
        distinct = {tuple(shape): shape for shape in shapes if shape.any()}.values()
        kinds: list[tuple[Callable[[float], Any], float]]
        kinds = [(partial(Blend.of, shape @ members), trade.strength(shape)) for shape in distinct]
        kinds += [(partial(Removal, rank), FIRST_REMOVAL) for rank in RANKS]

        trials = []
        with bar("trying repairs", len(kinds)) as advance:
            for at_strength, first in kinds:
                trials.append(self._best_strength(at_strength, first))
                advance(1)
        blend = _best(trials[: len(distinct)])
        removal = _best(trials[len(distinct) :])
        return Found(trials[0].recipe, blend.recipe, removal.recipe, removal.standing > blend.standing)

    def _members(self) -> np.ndarray:
        """[group, layer]. Without `groups`, each layer is its own."""
        sites = list(layers(self.rl).values())
        setting = self.resolved.study.groups
        if not setting:
            return np.eye(len(sites))
        chosen = groups.layer_groups(setting, self.rl.network.blocks)
        return np.array([[groups.holds(group, of_layer[0].block) for of_layer in sites] for group in chosen], float)

    def _by_layer(self, cells: pd.DataFrame) -> np.ndarray:
        by_site = cells.groupby(["part", "block"])["value"].sum() / len(self.cases)
        return np.array([sum(by_site[s.part, s.table_block] for s in sites) for sites in layers(self.rl).values()])

    def _best_strength(self, at_strength: Callable[[float], Blend | Removal], strength: float) -> Trial:
        """It doubles until the cost is too high, and is then bisected."""
        affordable = 0.0
        too_costly = None
        trials = []
        for _ in range(STRENGTHS_TRIED[self.resolved.is_exact]):
            trial = self._tried(at_strength(round(strength, 4)))
            trials.append(trial)
            could_be_confirmed = trial.doubt < self.resolved.study.margin
            if trial.room > (trial.doubt if could_be_confirmed else 0):
                affordable = strength
            else:
                too_costly = strength
            if affordable == 1:
                break
            strength = min(1.0, 2 * strength) if too_costly is None else (affordable + too_costly) / 2
        return _best(trials)

    def _tried(self, recipe: Blend | Removal) -> Trial:
        arm = recipe.arm("", self.base, self.rl)
        edited = arm_outcomes([arm], self.cases, *self.settings)["arms"].set_index("problem")
        gains, costs = (
            (edited[measure] - tables["attribution_gap"].set_index("problem")["rl"]).dropna()
            for measure, tables in zip(self.measures, self.maps, strict=True)
        )
        doubt = costs.mean() - projected_low(costs.to_numpy(), len(self.judges))
        return Trial(recipe, gains.mean(), costs.mean() + self.resolved.study.margin, doubt)


def _best(trials: Sequence[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial.standing)
