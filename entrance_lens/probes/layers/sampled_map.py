"""The sampled map: which layers and positions carry a gap in free text.

A cell is a group of layers at a span of positions. For each problem:

1. Put the cells in a random order of the problem's own.
2. Starting from RL, give one cell after another the base's modules, until the model is the base.
3. Sample after each step, with the random numbers that the two checkpoints were sampled with.

A step's change in an outcome belongs to its cell, and the mean over problems estimates the cell's Shapley value. The
two ends are the study's own samples, so the steps sum to the sampled gap, under top-p and the length limit. Nothing is
weighted by a trace's probability, so the noise does not grow with its length.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from entrance_lens.analysis.maps import groups
from entrance_lens.analysis.maps.groups import Group, group_name
from entrance_lens.analysis.maps.sampled_map import CHAIN, LEVELS, SPLIT
from entrance_lens.analysis.measures.coverage import at_all_samples
from entrance_lens.engine.roles import role_indices
from entrance_lens.hooks import ROLES, Gates, Role, Sampling, Site, sample
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.behaviour.samples import judge_samples
from entrance_lens.probes.inputs.exact import Case, Tables, solution_table
from entrance_lens.probes.inputs.positions import PAST_ENTRANCE, UP_TO_ENTRANCE, prompt_with_sides
from entrance_lens.runs.store import BASE, RL
from entrance_lens.tasks.judging import chunks

SAMPLES_FOR_A_BATCH = {"cpu": 128, "gpu": 256}
"""Fewer than this lose more by a small batch than they gain by running one module a site."""
SAMPLES_AT_ONCE = 4096
"""Samples are judged and dropped in batches of about this many, since a map draws a dozen times the study's."""
_ROLES_AT = {
    groups.PROMPT: [Role.PROMPT],
    groups.ENTRANCE: [UP_TO_ENTRANCE],
    groups.AFTER: [PAST_ENTRANCE],
    groups.ALL_POSITIONS: list(ROLES),
}
_SETTINGS_OF_MODULES = re.compile("rope|rotary|window|layer_types|eps|softcap|_act|activation|scal")

Level = Mapping[str, Any]
"""One problem's `LEVELS` under one model."""


class MapCell(NamedTuple):
    blocks: Group
    positions: str


@dataclass(frozen=True)
class Walk:
    """One problem's way between two models whose levels are known."""

    case: Case
    order: Sequence[MapCell]
    first: Level
    last: Level
    turned: Sequence[MapCell] = ()
    """The cells that are the base's before the first step."""


@dataclass(frozen=True)
class SampledMap:
    base: Checkpoint
    rl: Checkpoint
    samples: int
    sampling: Sampling
    seed: int

    def chain(self, cases: Sequence[Case], cells: Sequence[MapCell], drawn: pd.DataFrame) -> Tables:
        """`map_chain`, keyed by problem and step: the cell that was turned, and the levels after it. Step 0 is RL.

        `acts` says whether the checkpoints differ in the cell. `drawn` is the study's table of samples.
        """
        drawn = drawn[drawn["problem"].isin([case.key for case in cases])]
        solutions = solution_table(cases)
        at_rl, at_base = (_levels(drawn[drawn["checkpoint"] == label], solutions) for label in (RL, BASE))
        walks = [Walk(case, self._shuffled(case, cells), at_rl[case.key], at_base[case.key]) for case in cases]
        rows = []
        for walk, levels in zip(walks, self._walk(walks), strict=True):
            start = {"problem": walk.case.key, "step": 0, "group": "", "blocks": [], "positions": "", "acts": False}
            rows.append(start | dict(walk.first))
            for step, (cell, level) in enumerate(zip(walk.order, levels, strict=True), 1):
                rows.append(self._row(walk.case, step, cell) | dict(level))
        return {CHAIN: pd.DataFrame(rows)}

    def split(self, cases: Sequence[Case], chain: pd.DataFrame, group: Group, parts: int) -> Tables:
        """`map_split`: as `map_chain`, with each of this group's steps taken in several smaller ones, in row order."""
        walks, steps = [], []
        for case in cases:
            rows = chain[chain["problem"] == case.key].sort_values("step")
            cells = list(map(MapCell, (tuple(map(int, blocks)) for blocks in rows["blocks"]), rows["positions"]))
            levels = rows[list(LEVELS)].to_dict("records")
            for step in (step for step, cell in enumerate(cells) if cell.blocks == group):
                smaller = [MapCell(part, cells[step].positions) for part in groups.divided(group, parts)]
                order = self._shuffled(case, smaller, step)
                walks.append(Walk(case, order, levels[step - 1], levels[step], turned=cells[1:step]))
                steps.append(step)
        table = pd.DataFrame(
            self._row(walk.case, step, cell) | dict(level)
            for walk, step, levels in zip(walks, steps, self._walk(walks), strict=True)
            for cell, level in zip(walk.order, levels, strict=True)
        )
        return {SPLIT: table}

    def _shuffled(self, case: Case, cells: Sequence[MapCell], step: int = 0) -> list[MapCell]:
        key = int.from_bytes(hashlib.sha256(f"order of {case.key}".encode()).digest()[:16])
        return [cells[index] for index in np.random.default_rng([key, step, self.seed]).permutation(len(cells))]

    def _walk(self, walks: Sequence[Walk]) -> list[list[Level]]:
        """For each walk, the level after each step. A cell that can change nothing keeps the level before it."""
        acting = [list(filter(self._can_act, walk.order)) for walk in walks]
        between = [
            (walk.case, [*walk.turned, *cells[:count]])
            for walk, cells in zip(walks, acting, strict=True)
            for count in range(1, len(cells))
        ]
        found: dict[int, Level] = {}
        for batch in self._batches([cells for _, cells in between]):
            found.update(zip(batch, self._sample([between[place] for place in batch]), strict=True))
        sampled = (found[place] for place in range(len(between)))
        walked = []
        for walk, cells in zip(walks, acting, strict=True):
            levels = [walk.first, *(next(sampled) for _ in cells[1:]), walk.last]
            walked.append([levels[count] for count in np.cumsum([cell in cells for cell in walk.order])])
        return walked

    def _batches(self, models: Sequence[Sequence[MapCell]]) -> Iterator[Sequence[int]]:
        """Models that are the same after the entrance go together, since one module a site then serves them all."""
        alike = defaultdict(list)
        for place, cells in enumerate(models):
            alike[frozenset(c.blocks for c in cells if PAST_ENTRANCE in _ROLES_AT[c.positions])].append(place)
        enough = SAMPLES_FOR_A_BATCH["cpu" if self.rl.network.device.type == "cpu" else "gpu"]
        apart = [places for places in alike.values() if len(places) * self.samples >= enough]
        mixed = sorted(set(range(len(models))).difference(*apart))
        for places in (*apart, mixed):
            yield from chunks(places, max(1, SAMPLES_AT_ONCE // self.samples))

    def _sample(self, models: Sequence[tuple[Case, Sequence[MapCell]]]) -> list[Level]:
        """Each problem's level under RL with these cells turned to the base."""
        sites = self._differing
        gates = torch.zeros(len(models), len(sites), len(ROLES))
        for own, (_, cells) in zip(gates, models, strict=True):
            for cell in cells:
                places = torch.tensor([groups.holds(cell.blocks, site.block) for site in sites]).nonzero()
                own[places, role_indices(_ROLES_AT[cell.positions])] = 1
        cases = [case for case, _ in models]
        prompts = {case: prompt_with_sides(case) for case in dict.fromkeys(cases)}
        edits = [Gates(self.base, sites, gates.to(self.rl.network.device))]
        drawn = sample(self.rl, [prompts[c] for c in cases], self.samples, self.sampling, seed=self.seed, edits=edits)
        # One problem is here under several models, so each model's place in the list stands in for the problem's key.
        judged = judge_samples(cases, drawn).assign(problem=np.repeat(range(len(cases)), self.samples))
        listed = [row | {"problem": place} for place, case in enumerate(cases) for row in case.counted]
        return list(_levels(judged, pd.DataFrame(listed)).values())

    def _row(self, case: Case, step: int, cell: MapCell) -> dict[str, Any]:
        names = {"group": group_name(cell.blocks), "blocks": list(cell.blocks), "positions": cell.positions}
        return {"problem": case.key, "step": step, **names, "acts": self._can_act(cell)}

    def _can_act(self, cell: MapCell) -> bool:
        return any(groups.holds(cell.blocks, site.block) for site in self._differing)

    @cached_property
    def _differing(self) -> list[Site]:
        """The sites at which the checkpoints differ. A setting such as the rotary base may change any of them."""
        ours, theirs = (checkpoint.model.config.to_dict() for checkpoint in (self.rl, self.base))
        if any(ours.get(key) != theirs.get(key) for key in ours | theirs if _SETTINGS_OF_MODULES.search(key)):
            return list(self.rl.network.units)
        return [
            site
            for site, unit in self.rl.network.units.items()
            if not all(map(torch.equal, unit.parameters(), self.base.network.units[site].parameters()))
        ]


def _levels(samples: pd.DataFrame, solutions: pd.DataFrame) -> dict[Any, Level]:
    """By problem, in their order, from one model's judged samples."""
    flags = pd.DataFrame({"truncated": samples["truncated"], "no_entrance": samples["entrance"].isna()})
    table = at_all_samples(samples, solutions).join(flags.groupby(samples["problem"]).sum())
    return table[list(LEVELS)].to_dict("index")
