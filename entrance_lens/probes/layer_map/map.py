"""The map as a value: to sum, to plot, to split into heads and tokens, and to turn into edits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from entrance_lens.analysis import coverage, groups
from entrance_lens.analysis.conditions import without_slopes
from entrance_lens.analysis.coverage import Outcome
from entrance_lens.analysis.naming import outcome_name, settings_line
from entrance_lens.drawing import inline
from entrance_lens.drawing.layout import WIDTH, plot
from entrance_lens.errors import InputError
from entrance_lens.probes.layer_map import cells, credit, token_parts
from entrance_lens.probes.layer_map.cells import CELL_KEYS, LayerMap
from entrance_lens.probes.layer_map.map_plots import heatmap_of
from entrance_lens.runs import migrations
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run
from entrance_lens.stats.intervals import Estimate, allowing_for_unseen, mean
from entrance_lens.tasks.roles import ROLES
from entrance_lens.tasks.task import UNITS

T_TOLERANCE = 0.006


@dataclass(frozen=True, repr=False)
class CreditedSample:
    """One sample behind a map. A notebook shows it with each token coloured by its part."""

    tokens: pd.DataFrame
    """Its rows of `Map.tokens`. `base` and `rl` have each one's likeliest tokens there, if the run kept them."""
    caption: str

    def __repr__(self) -> str:
        return f"{self.caption}\n{''.join(self.tokens['token'])}"

    def _repr_html_(self) -> str:
        tips = (
            f"{row.part:+.4f}, at {groups.POSITION_NAMES[row.position]}"
            + (f"\nbase: {row.base}\nRL: {row.rl}" if row.base else "")
            for row in self.tokens.itertuples()
        )
        reading = (
            "Orange is a token's part of what RL lost, and purple of what it gained, over all layers. Hover for more. "
            "One sample's credit is noisy, so trust what recurs."
        )
        return inline.coloured_text(self.tokens["token"], self.tokens["part"], tips, f"{self.caption} {reading}")


@dataclass(frozen=True, repr=False)
class Map:
    """One outcome's gap, base minus RL, divided among the sites and the kinds of position.

    Get one from `attribute` or `Run.map`, and not by making one.

    Args:
        outcome: Its name.
        values: A row for each problem, and a column for each `block`, `part` and `position`. The parts outside the
            blocks have the block -1.
        gap: Each problem's.
        adds_up: False if the slopes missed the gap. The map then cannot be trusted.
        base: The checkpoint that `edit` takes modules from, or its name.
        note: The settings, for the plot.
        source: The run, and what is measured in it.

    Example:
        found = attribute("organism:think-base", "organism:think-rl", problems=24, samples=8)
        found.by("position")
    """

    outcome: str
    values: pd.DataFrame
    gap: pd.Series
    adds_up: bool
    base: Any
    note: str
    source: tuple[Run, Any]

    def __repr__(self) -> str:
        return f"Map of {self.outcome}, base minus RL: {self.total:+.3f} on {self.total.n} problems"

    def _repr_html_(self) -> str:
        reading = "A number is bold if its interval excludes zero. Hover for the interval."
        doubt = "" if self.adds_up else " The slopes do not add up to the gap, so the map cannot be trusted."
        return inline.heat_table(self._heatmap, f"{self!r}. {reading}{doubt}")

    @cached_property
    def _heatmap(self) -> pd.DataFrame:
        by_block = LayerMap(cells.in_groups(self.values, groups.EACH_BLOCK), self.gap)
        return heatmap_of(by_block, self.outcome, self.note)

    @property
    def total(self) -> Estimate:
        """The gap, with its interval."""
        return mean(self.gap)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each cell: its `block`, `part` and `position`, `estimate`, `low`, `high` and `n`."""
        return self._summed(list(CELL_KEYS)).reset_index()

    def by(self, *keys: str) -> pd.DataFrame:
        """The cells summed, with intervals. By `block`, the parts outside the blocks are left out.

        Args:
            keys: One or more of `block`, `part` and `position`.
        """
        if not keys or not set(keys) <= set(CELL_KEYS):
            raise InputError(f"A map is summed by one or more of: {', '.join(CELL_KEYS)}.")
        sums = self._summed(list(keys))
        return sums[sums.index.get_level_values("block") >= 0] if "block" in keys else sums

    def _summed(self, keys: list[str]) -> pd.DataFrame:
        return self._with_intervals(self.values.T.groupby(level=keys, sort=False).sum(min_count=1).T)

    def _with_intervals(self, sums: pd.DataFrame) -> pd.DataFrame:
        typical = math.sqrt((self.values**2).mean(axis=None)) or 1.0
        unseen = 0.0 if self.gap.any() else 1.0
        parts = (allowing_for_unseen(mean(values, typical), unseen) for _, values in sums.items())
        return pd.DataFrame(list(map(vars, parts)), sums.columns)

    def heads(self) -> pd.DataFrame:
        """In free text: each attention head's part, with its interval, by `block` and `head`."""
        return self._with_intervals(by_head(*self._sampled()))

    def tokens(self, problem: str | None = None) -> pd.DataFrame:
        """In free text: a row for each token of the samples behind the map, with its `part` of its problem's gap.

        A sample is named by `problem`, `t` and `sample`. The prompt's tokens have a negative `step`. One token's part
        is noisy, so sum over what recurs.

        Args:
            problem: A key. By default, all.
        """
        self._require_known(problem)
        return token_parts.by_token(*self._sampled(), problem)

    def trace(self, problem: str | None = None, sample: int | None = None, t: float | None = None) -> CreditedSample:
        """In free text: one sample, which a notebook shows with its `tokens` coloured by their parts.

        Of those that fit the arguments, it is the one with the largest part of the gap.

        Args:
            problem: A key.
            sample: Its number, as in `tokens`.
            t: How far its weights were from RL's toward the base's, as in `tokens`. Two decimals are enough.
        """
        self._require_known(problem)
        run, measure = self._sampled()
        slopes = credit.outcome_slopes(run, measure)
        path = token_parts.path_with_tokens(run).assign(part=slopes.credits * slopes.totals)
        path = path if problem is None else path[path["problem"] == problem]
        fitting = path if sample is None else path[path["sample"] == sample]
        fitting = fitting if t is None else fitting[(fitting["t"] - t).abs() < T_TOLERANCE]
        if fitting.empty:
            points = ", ".join(f"{point:.2f}" for point in sorted(path["t"].unique()))
            raise InputError(f"No such sample. Here `sample` is 0 to {path['sample'].max()}, and `t` one of {points}.")
        along = fitting["part"] * math.copysign(1, self.gap.mean())
        chosen = next(fitting.loc[[along.idxmax()]].itertuples())
        tokens = token_parts.by_token(run, measure, chosen.problem)
        tokens = tokens[(tokens["t"] == chosen.t) & (tokens["sample"] == chosen.sample)].reset_index(drop=True)
        choices = token_parts.choices_at(run, chosen, tokens["step"].tolist()) or [None] * len(tokens)
        for place, label in enumerate((BASE, RL)):
            tokens[label] = [_listed(at_step[place][1]) if at_step else "" for at_step in choices]
        return CreditedSample(
            tokens,
            f"{chosen.problem}, sample {chosen.sample} at t = {chosen.t:.2f}: {token_parts.verdict_of(chosen)}. "
            f"Its part of its problem's gap in {self.outcome} is {chosen.part:+.3f}.",
        )

    def _require_known(self, problem: str | None) -> None:
        if problem is not None and problem not in self.gap.index:
            raise InputError(f"The map has no problem {problem!r}. Its first is {self.gap.index[0]!r}.")

    def _sampled(self) -> tuple[Run, Any]:
        if not cells.is_sampled(self.source[0]):
            raise InputError("An exact map has no samples. For a finite format's heads, run the probe 'heads'.")
        return self.source

    def plot(self, ax: Any = None, width: float = WIDTH) -> Any:
        """The heatmap of blocks by positions, with each sum's interval. Returns its axes.

        Args:
            ax: Matplotlib axes to draw into.
            width: Of a new figure, in inches.
        """
        return plot(self._heatmap, ax=ax, width=width)

    def edit(
        self,
        blocks: int | Sequence[int] | None = None,
        parts: str | Sequence[str] | None = None,
        positions: str | Sequence[str] | None = None,
    ) -> list[Any]:
        """The edits that give RL the base's modules in these cells, for `hooks.sample` or `hooks.score`.

        Args:
            blocks: By default all, and the parts outside them.
            parts: Such as `attention` or `mlp`. By default, all.
            positions: Such as `entrance` or `retry`. By default, all.
        """
        hooks = import_module("entrance_lens.hooks")  # Only this much of a map needs torch.
        cells = self.values.columns.to_frame(index=False)
        for key, wanted in zip(CELL_KEYS, (blocks, parts, positions), strict=True):
            if wanted is not None:
                named: set[object] = {wanted} if isinstance(wanted, int | str) else set(wanted)
                if not named or not named <= set(cells[key]):
                    raise InputError(f"Here a {key} is one of: {', '.join(map(str, cells[key].unique()))}.")
                cells = cells[cells[key].isin(named)]
        chosen = cells[["part", "block"]].drop_duplicates().itertuples(index=False)
        sites = [hooks.Site(part, None if block < 0 else block) for part, block in chosen]
        roles = [role for role in ROLES if positions is None or groups.position_of(role) in set(cells["position"])]
        return [hooks.ModuleSwap(self.base, sites, roles)]


def _listed(likeliest: Sequence[tuple[str, float]]) -> str:
    return ", ".join(f"{token!r} {chance:.0%}" for token, chance in likeliest)


def map_of(run: Run, outcome: str | Callable[[Any, str], float] | None = None) -> Map:
    mapped = cells.mapped(run)
    if not mapped or migrations.CHAIN in run.tables:
        raise InputError("This run has no map by block. Run it again with the probe 'attribution', or 'map'.")
    outcome = outcome or cells.leading_outcome(run) or mapped[0]
    if cells.is_sampled(run):
        mapped += UNITS if coverage.COVERAGE in mapped else ()
    if outcome not in mapped and not (callable(outcome) and cells.is_sampled(run)):
        others = "or a function of a problem and a text" if cells.is_sampled(run) else "and in free text more"
        raise InputError(f"This run has no map of {outcome!r}. It has: {', '.join(mapped)}; {others}.")
    name = getattr(outcome, "__name__", "the outcome") if callable(outcome) else outcome_name(run, outcome)
    values, gap, adds_up = cells.by_site(run, outcome)
    return Map(
        name,
        values,
        gap,
        adds_up,
        run.manifest["checkpoints"][0]["name"],
        settings_line(run),
        (run, cells.measure_of(run, outcome)),
    )


def by_head(run: Run, measure: Outcome) -> pd.DataFrame:
    """[problem, (block, head)]. With their norms and biases, a block's heads make up its attention."""
    if reason := without_slopes("heads", run):
        raise InputError(reason)
    scores = np.stack(run.table(credit.TABLE)[credit.HEAD_SCORES])
    parts = credit.outcome_slopes(run, measure).finer(scores, coverage.sampled_gap(run, measure))
    blocks = run.manifest["model"]["blocks"]
    heads = pd.MultiIndex.from_product([range(blocks), range(scores.shape[1] // blocks)], names=["block", "head"])
    return parts.set_axis(heads, axis=1)
