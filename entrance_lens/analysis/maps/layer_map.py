"""The map of each outcome by group of layers and span of positions, whether it is exact or sampled."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from entrance_lens.analysis.maps import attribution, groups, sampled_map
from entrance_lens.analysis.maps.groups import OUTSIDE, Group
from entrance_lens.analysis.measures import coverage
from entrance_lens.analysis.statistics.contrasts import paired_change, tested
from entrance_lens.analysis.statistics.intervals import MIN_PROBLEMS, Estimate, allowing_for_unseen, mean, ratio
from entrance_lens.runs.store import Run, derived
from entrance_lens.tasks.roles import ENTRANCE, Role

COVERAGE, PASS_AT_1, PASS_AT_K = "coverage", "pass_at_1", "pass_at_k"
_POSITIONS_OF_ROLE = {Role.PROMPT: groups.PROMPT} | dict.fromkeys((Role.PREAMBLE, *ENTRANCE), groups.ENTRANCE)


@dataclass(frozen=True)
class LayerMap:
    """One outcome's gap, base minus RL, and its parts. Each series has a value for each problem."""

    cells: dict[tuple[Group, str], pd.Series]
    """In the model's order, and then the text's."""
    gap: pd.Series
    sampled: frozenset[Group] = frozenset()
    """The groups whose values are steps between samples. Any other is exact, or has equal weights."""

    def part(self, group: Group | None = None, positions: str | None = None) -> Estimate:
        """The part of the gap in a group, at a span of positions, or in the cell that is both."""
        return allowing_for_unseen(mean(self.values(group, positions)), self._step_size(group))

    def share(self, group: Group | None = None, positions: str | None = None) -> Estimate:
        """`part`, as a share of the gap."""
        found = ratio(self.values(group, positions), self.gap)
        return allowing_for_unseen(found, self._step_size(group) / (abs(self.gap.mean()) or math.inf))

    def values(self, group: Group | None, positions: str | None) -> pd.Series:
        return sum(v for (g, p), v in self.cells.items() if group in (None, g) and positions in (None, p))

    def _step_size(self, group: Group | None) -> float:
        """The root mean square of the steps that changed anything, anywhere in the map."""
        if not (self.sampled if group is None else group in self.sampled):
            return 0.0
        squares = pd.concat(self.cells.values()).loc[lambda steps: steps != 0] ** 2
        return math.sqrt(squares.mean()) if len(squares) else 0.0

    @cached_property
    def by_group(self) -> dict[Group, pd.Series]:
        return self._summed(0)

    @cached_property
    def by_positions(self) -> dict[str, pd.Series]:
        return self._summed(1)

    def _summed(self, axis: int) -> dict[Any, pd.Series]:
        sums: dict[Any, pd.Series] = {}
        for key, values in self.cells.items():
            sums[key[axis]] = sums.get(key[axis], 0) + values
        return sums

    @property
    def total(self) -> Estimate:
        """The gap, with the interval that the answer and the verdicts give it."""
        return paired_change(self.gap)

    @property
    def is_established(self) -> bool:
        """Whether the gap is, so that shares of it mean something."""
        return tested(self.gap).is_clear

    @property
    def ranked(self) -> list[Group]:
        """The groups, from the largest part of the gap down, in the gap's own direction."""
        return sorted(self.by_group, key=lambda group: self.by_group[group].mean(), reverse=bool(self.gap.mean() >= 0))

    @property
    def clear_leader(self) -> Group | None:
        """The first group, if the interval of its lead over each of the others excludes zero."""
        first, *others = self.ranked
        leads = (mean(self.by_group[first] - self.by_group[other]) for other in others)
        size = self._step_size(None)
        return first if all(allowing_for_unseen(lead, size).excludes_zero for lead in leads) else None


def sampled_outcomes(run: Run) -> dict[str, str]:
    """The outcomes that samples of this task have, with the measure of each."""
    covered = {COVERAGE: run.manifest["study"]["unit"]} if coverage.enumerated(run) else {}
    return covered | ({PASS_AT_1: PASS_AT_1, PASS_AT_K: PASS_AT_K} if coverage.verified(run) else {})


def sampled_gaps(run: Run) -> dict[str, pd.Series]:
    """By outcome, from the two checkpoints' samples alone."""
    measures = {COVERAGE: (run.manifest["study"]["unit"],), PASS_AT_1: ("pass", 1), PASS_AT_K: ("pass",)}
    return {outcome: coverage.gap(coverage.sampled(run, *measures[outcome])) for outcome in sampled_outcomes(run)}


def is_worth_attributing(gap: pd.Series) -> bool:
    """A trial on a few problems can establish no gap, so there any difference counts."""
    return mean(gap).excludes_zero if len(gap) >= MIN_PROBLEMS else bool(gap.abs().max() > attribution.NEGLIGIBLE)


@derived
def maps(run: Run, split: bool = True) -> dict[str, LayerMap]:
    """By outcome, for those that the run has mapped. With `split`, a group that was divided is given by its parts."""
    if sampled_map.CHAIN in run.tables:
        gaps, acting = sampled_gaps(run), frozenset(sampled_map.levels(run, split).query("acts")["blocks"])
        return {
            outcome: replace(_from_rows(sampled_map.steps(run, measure, split=split), gaps[outcome]), sampled=acting)
            for outcome, measure in sampled_outcomes(run).items()
        }
    tables = {COVERAGE: attribution.MAP} if run.manifest.get("metric") == "coverage" else {}
    tables[PASS_AT_1] = attribution.ACCURACY_MAP
    return {outcome: _exact(run, name) for outcome, name in tables.items() if name in run.tables}


def _exact(run: Run, name: str) -> LayerMap:
    table, ends = run.table(name), run.table(f"{name}_gap").set_index("problem").sort_index()
    chosen = groups.layer_groups(run.manifest["study"].get("groups") or groups.EACH_BLOCK, table["block"].max() + 1)
    group_of = {block: group for group in chosen for block in group}
    rows = table.assign(
        blocks=[group_of.get(block, OUTSIDE) for block in table["block"]],
        positions=table["role"].map(_POSITIONS_OF_ROLE).fillna(groups.AFTER),
    )
    return _from_rows(rows, ends["base"] - ends["rl"])


def _from_rows(rows: pd.DataFrame, gap: pd.Series) -> LayerMap:
    cells = {key: own.groupby("problem")["value"].sum() for key, own in rows.groupby(["blocks", "positions"])}
    spans = list(groups.POSITION_NAMES)
    order = sorted(cells, key=lambda cell: (cell[0] == OUTSIDE, cell[0], spans.index(cell[1])))
    return LayerMap({cell: cells[cell] for cell in order}, gap)


def summary(run: Run) -> dict[str, Any]:
    """The entry `map` of summary.json."""
    return {
        outcome: {
            "total": float(found.gap.mean()),
            "cells": [
                {"blocks": list(group), "positions": positions, **vars(found.part(group, positions))}
                for group, positions in found.cells
            ],
            "intervals": {
                "total": vars(found.total),
                "groups": [{"blocks": list(group), **vars(found.part(group))} for group in found.by_group],
                "positions": {span: vars(found.part(positions=span)) for span in found.by_positions},
            },
        }
        for outcome, found in maps(run).items()
    }
