"""The map of each outcome by group of layers and span of positions, and where it points other probes and a repair."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from entrance_lens.analysis import coverage, groups, judgement
from entrance_lens.analysis.coverage import COVERAGE, CUT_OFF, LENGTH, PASS_AT_1, PASS_AT_K, Outcome, in_its_units
from entrance_lens.analysis.groups import OUTSIDE, Group
from entrance_lens.probes.layer_map import credit
from entrance_lens.runs import migrations
from entrance_lens.runs.store import Run, derived, is_alone, kind_of
from entrance_lens.stats.contrasts import clear_leader, tested
from entrance_lens.stats.intervals import MIN_PROBLEMS, Estimate, allowing_for_unseen, mean, ratio
from entrance_lens.tasks.roles import Role

CELL_KEYS = ("block", "part", "position")
MAP, ACCURACY_MAP, TRACE_MAP = "attribution", "accuracy_attribution", "trace_attribution"
"""Tables of one layout: the map of coverage or entropy, the exact one of pass@1, and the sampled one by block."""
NEGLIGIBLE = 1e-4
LEAST_STRENGTH = 0.25


@dataclass(frozen=True)
class LayerMap:
    """One outcome's gap, base minus RL, and its parts. Each series has a value for each problem."""

    cells: dict[tuple[Group, str], pd.Series]
    """In the model's order, and then the text's."""
    gap: pd.Series
    is_established: bool = False
    """Whether the change is, so that shares of it mean something."""
    adds_up: bool = True
    """Whether the slopes' total agrees with the gap. If it does not, the cells are left as they are."""
    sampled: frozenset[Group] = frozenset()
    """In a stored chain, the groups whose values are steps between samples."""

    def part(self, group: Group | None = None, positions: str | None = None) -> Estimate:
        """The part of the gap in a group, at a span of positions, or in the cell that is both."""
        if (group, positions) not in self._parts:
            found = mean(self.values(group, positions), self._typical)
            self._parts[group, positions] = allowing_for_unseen(found, self._step_size(group))
        return self._parts[group, positions]

    @cached_property
    def _parts(self) -> dict[tuple[Group | None, str | None], Estimate]:
        """The summary, the figure and the page ask for the same ones, and each is a bootstrap."""
        return {}

    def share(self, group: Group | None = None, positions: str | None = None) -> Estimate:
        """`part`, as a share of the gap."""
        found = ratio(self.values(group, positions), self.gap)
        return allowing_for_unseen(found, self._step_size(group) / (abs(self.gap.mean()) or math.inf))

    def values(self, group: Group | None, positions: str | None) -> pd.Series:
        if group is not None and positions is not None:
            return self.cells[group, positions]
        return self.by_positions[str(positions)] if group is None else self.by_group[group]

    @cached_property
    def _typical(self) -> float:
        """The size of a problem's part in a cell."""
        return math.sqrt((pd.concat(self.cells.values()) ** 2).mean()) or 1.0

    def _step_size(self, group: Group | None) -> float:
        """How much an unseen problem may add: a whole one where none differs, or else a stored chain's usual step."""
        if not self.gap.any():
            return 1.0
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
        return mean(self.gap)

    @property
    def ranked(self) -> list[Group]:
        """The groups, from the largest part of the gap down, in the gap's own direction."""
        return sorted(self.by_group, key=lambda group: self.by_group[group].mean(), reverse=bool(self.gap.mean() >= 0))

    @cached_property
    def clear_leader(self) -> Group | None:
        return clear_leader(self.by_group, self._step_size(None))

    @cached_property
    def leading_positions(self) -> str | None:
        return clear_leader(self.by_positions, self._step_size(None))


def why_nothing_to_map(run: Run) -> str | None:
    """A trial on a few problems can establish no change, so there any difference counts."""
    measures = coverage.solving_outcomes(run).values()
    if not measures:
        return "The task has no verifier, so there is no outcome to explain."
    if run.manifest["problems"]["studied"] < MIN_PROBLEMS:
        differs = any(coverage.sampled_gap(run, measure).abs().max() > NEGLIGIBLE for measure in measures)
    else:
        differs = any(judgement.is_established(run, measure) for measure in measures)
    return None if differs else "The samples establish no gap between the checkpoints."


def is_sampled(run: Run) -> bool:
    return credit.TABLE in run.tables or migrations.CHAIN in run.tables


def mapped(run: Run) -> list[str]:
    """The outcomes that the run has a map of."""
    if kind_of(run) != "comparison" or is_alone(run):
        return []
    if is_sampled(run):
        return [*coverage.solving_outcomes(run), *((LENGTH, CUT_OFF) if credit.TABLE in run.tables else ())]
    has_coverage = run.manifest.get("metric") == "coverage" and MAP in run.tables
    return [COVERAGE] * has_coverage + [PASS_AT_1] * (ACCURACY_MAP in run.tables)


def maps(run: Run) -> dict[str, LayerMap]:
    """By outcome, in the study's groups of layers."""
    return {outcome: of_outcome(run, outcome) for outcome in mapped(run)}


def leading_outcome(run: Run) -> str | None:
    """That of the map which the answer tells: the first with an established change, or else the first."""
    told = [outcome for outcome in (COVERAGE, PASS_AT_K, PASS_AT_1) if outcome in mapped(run)]
    return next((outcome for outcome in told if of_outcome(run, outcome).is_established), next(iter(told), None))


@derived
def of_outcome(run: Run, outcome: str, grouping: str | None = None) -> LayerMap:
    measure = coverage.solving_outcomes(run).get(outcome, outcome)
    if migrations.CHAIN in run.tables:
        steps = _chain_steps(run, measure).set_index("problem").groupby(["blocks", "positions"])["value"]
        acting = frozenset(_chain_levels(run).query("acts")["blocks"])
        found = LayerMap(_in_order(dict(iter(steps))), coverage.sampled_gap(run, measure), sampled=acting)
    else:
        values, gap, adds_up = by_site(run, outcome)
        grouping = grouping or run.manifest["study"].get("groups") or groups.EACH_BLOCK
        found = LayerMap(in_groups(values, grouping), gap, adds_up=adds_up)
    is_judged = outcome in (LENGTH, CUT_OFF) or judgement.is_established(run, measure)
    return replace(found, is_established=is_judged and found.adds_up and tested(found.gap).is_clear)


@derived
def of_table(run: Run, name: str, by_role: bool = False) -> LayerMap:
    """The exact map in one of the run's tables, whatever its metric. `by_role` keeps the roles of a position apart."""
    values, gap = exact_cells(run, name)
    grouping = run.manifest["study"].get("groups") or groups.EACH_BLOCK
    found = LayerMap(in_groups(values if by_role else _by_position(values), grouping), gap)
    return replace(found, is_established=tested(gap).is_clear and len(gap) >= MIN_PROBLEMS)


def table_of(outcome: Outcome) -> str:
    """That of a finite format's map."""
    return MAP if outcome == COVERAGE else ACCURACY_MAP


def measure_of(run: Run, outcome: Outcome) -> Outcome:
    return coverage.solving_outcomes(run).get(outcome, outcome) if isinstance(outcome, str) else outcome


@derived
def by_site(run: Run, outcome: Outcome) -> tuple[pd.DataFrame, pd.Series, bool]:
    """[problem, cell], with `CELL_KEYS` for the columns; each problem's gap; and whether the cells add up to it."""
    if credit.TABLE in run.tables:
        return sampled_cells(run, measure_of(run, outcome))
    values, gap = exact_cells(run, table_of(outcome))
    return _by_position(values), gap, True


def finest(run: Run, outcome: str) -> pd.DataFrame:
    """As `by_site`, but in a finite format each role is a position of its own."""
    return by_site(run, outcome)[0] if credit.TABLE in run.tables else exact_cells(run, table_of(outcome))[0]


@derived
def exact_cells(run: Run, name: str) -> tuple[pd.DataFrame, pd.Series]:
    """The roles that no text has are left out."""
    table = run.table(name).rename(columns={"role": "position"})
    table = table[table["position"].isin([Role.PROMPT, Role.FIRST_OPERAND, *table.query("value != 0")["position"]])]
    values = table.groupby(["problem", *CELL_KEYS], sort=False)["value"].sum().unstack(list(CELL_KEYS), sort=False)
    ends = run.table(f"{name}_gap").set_index("problem").sort_index()
    return values.sort_index(), ends["base"] - ends["rl"]


def _by_position(by_role: pd.DataFrame) -> pd.DataFrame:
    named = by_role.rename(columns=groups.position_of, level="position")
    return named.T.groupby(level=list(CELL_KEYS), sort=False).sum().T


def sampled_cells(run: Run, measure: Outcome) -> tuple[pd.DataFrame, pd.Series, bool]:
    found = credit.outcome_slopes(run, measure)
    gap = coverage.sampled_gap(run, measure)
    adds_up = found.agrees_with(gap)
    cells = found.pinned(gap) if adds_up else found.cells
    keys = [(*site, position) for site in credit.sites(cells.shape[1]) for position in found.positions]
    values = pd.DataFrame(
        cells.reshape(len(cells), -1), found.problems, pd.MultiIndex.from_tuples(keys, names=CELL_KEYS)
    )
    roles = run.table("entropy")["role"].unique() if "entropy" in run.tables else ()
    written = {groups.PROMPT, *map(groups.position_of, roles)}
    written |= {position for place, position in enumerate(found.positions) if found.cells[..., place].any()}
    return values.loc[:, values.columns.get_level_values("position").isin(written)], gap, adds_up


def in_groups(by_site: pd.DataFrame, grouping: str) -> dict[tuple[Group, str], pd.Series]:
    blocks, positions = (by_site.columns.get_level_values(key) for key in ("block", "position"))
    cells = {
        (group, position): by_site.loc[:, blocks.isin(group or [-1]) & (positions == position)].sum(axis=1, min_count=1)
        for group in groups.layer_groups(grouping, blocks.max() + 1)
        for position in positions.unique()
    }
    return _in_order(cells)


def _in_order(cells: dict[tuple[Group, str], pd.Series]) -> dict[tuple[Group, str], pd.Series]:
    order = sorted(cells, key=lambda cell: (cell[0] == OUTSIDE, cell[0], groups.place_in_the_text(cell[1])))
    return {cell: cells[cell] for cell in order}


def _by_block(run: Run, outcome: str) -> list[dict[str, float]]:
    """Empty for a stored chain whose groups have several blocks."""
    found = of_outcome(run, outcome, groups.EACH_BLOCK)
    blocks = [group for group in found.by_group if group != OUTSIDE]
    return [vars(found.part(group)) for group in blocks] if all(len(group) == 1 for group in blocks) else []


def summary(run: Run) -> dict[str, Any]:
    """The entry `map` of summary.json."""
    return {
        outcome: {
            "total": float(found.gap.mean()),
            "blocks": _by_block(run, outcome),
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


@derived
def _chain_levels(run: Run) -> pd.DataFrame:
    split = run.table(migrations.SPLIT) if migrations.SPLIT in run.tables else None
    return in_its_units(run, migrations.chain_levels(run.table(migrations.CHAIN), split))


def _chain_steps(run: Run, measure: str) -> pd.DataFrame:
    """Keyed by problem, blocks and positions: the `value` of the step. A problem with an undefined one has none."""
    table = _chain_levels(run)
    table = table.assign(value=table.groupby("problem")[measure].diff()).query("step > 0")
    whole = table["value"].notna().groupby(table["problem"]).transform("all")
    return table.loc[whole, ["problem", "blocks", "positions", "value"]]


def lacks_a_map(run: Run) -> str | None:
    if leading_outcome(run):
        return None
    return "No outcome is mapped, so the probes that start from it are left out."


def leading_measure(run: Run) -> tuple[str, float]:
    """That of the map which the answer tells, and the sign of its gap."""
    outcome = str(leading_outcome(run))
    return coverage.solving_outcomes(run)[outcome], math.copysign(1, of_outcome(run, outcome).gap.mean())


def credited(run: Run, problems: Sequence[str], *keys: str) -> pd.DataFrame:
    """[problem, keys]: the map's cells on these problems, in the gap's direction, summed by these keys."""
    cells = finest(run, str(leading_outcome(run))).reindex(problems)
    return cells.T.groupby(level=list(keys)).sum(min_count=1).T * leading_measure(run)[1]


def top_blocks(run: Run, problems: Sequence[str], parts: Sequence[str], count: int) -> list[int]:
    """Those whose branches of these kinds have most."""
    cells = credited(run, problems, "block", "part").mean()
    in_parts = cells[cells.index.get_level_values("part").isin(parts)]
    return in_parts.groupby("block").sum().nlargest(count).index.tolist()


@dataclass(frozen=True)
class Trade:
    """Each layer's part of two gaps, base minus RL: what moving it to the base's weights would bring.

    A map's parts are means over the whole path, so they say where to look. Real blends say how far to go.
    """

    diversity: Float[np.ndarray, " layer"]
    accuracy: Float[np.ndarray, " layer"]
    margin: float

    @property
    def worth(self) -> Float[np.ndarray, " layer"]:
        """Diversity, less accuracy at the rate at which the whole update trades the two."""
        cost = -self.accuracy.sum()
        rate = max(self.diversity.sum(), 0) / cost if cost > self.margin else 0
        return self.diversity + rate * self.accuracy

    def helpful(self) -> Bool[np.ndarray, " layer"]:
        return (self.worth > 0) & (self.diversity > 0)

    def best_run(self) -> Bool[np.ndarray, " layer"]:
        """Of neighbouring layers, which a noisy map tells better than single ones.

        >>> Trade(np.array([0.1, -0.2, 0.3, -0.1, 0.2]), np.zeros(5), margin=0.02).best_run().nonzero()[0].tolist()
        [2, 3, 4]
        """
        before = np.append(0, self.worth.cumsum())
        last = int(np.argmax(before[1:] - np.minimum.accumulate(before[:-1])))
        first = last - int(np.argmin(before[last::-1]))
        return np.isin(np.arange(len(self.worth)), range(first, last + 1))

    def strength(self, layers: Bool[np.ndarray, " layer"]) -> float:
        """The alpha at which blending these layers would use up the margin."""
        cost = -self.accuracy[layers].sum()
        return 1.0 if cost <= self.margin else max(LEAST_STRENGTH, round(self.margin / cost, 2))


def slopes_for(run: Run, outcome: str) -> credit.Slopes:
    return credit.outcome_slopes(run, measure_of(run, outcome))
