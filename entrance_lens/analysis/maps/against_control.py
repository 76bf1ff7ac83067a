"""RL's map beside that of its sharpening control. The two gaps may differ in size, so shares are compared too."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from entrance_lens.analysis.maps import layer_map, outcomes
from entrance_lens.analysis.maps.groups import POSITION_NAMES, Group, group_name
from entrance_lens.analysis.statistics.intervals import Estimate, mean, statistic
from entrance_lens.runs.control import control_run
from entrance_lens.runs.store import Run, derived


@dataclass(frozen=True)
class Paired:
    rl: Estimate
    control: Estimate
    difference: Estimate
    """RL minus the control, on the same problems."""


@dataclass(frozen=True)
class BesideControl:
    gap: Paired
    parts: dict[str, Paired]
    """By group of layers, and then by span of positions."""
    shares: dict[str, Paired]
    """The parts as shares of each one's own gap. There are none unless both gaps are established."""


@derived
def maps(run: Run) -> dict[str, BesideControl]:
    """By outcome."""
    control = control_run(run)
    ours, theirs = (layer_map.maps(run), layer_map.maps(control)) if control else ({}, {})
    return {
        name: _beside(ours[name], theirs[name]) for name in outcomes.of_solving(run) if name in ours and name in theirs
    }


def _beside(rl: layer_map.LayerMap, control: layer_map.LayerMap) -> BesideControl:
    parts, shares = {}, {}
    places: list[tuple[str, Group | None, str | None]] = [
        (group_name(group), group, None) for group in rl.by_group if group in control.by_group
    ]
    places += [(POSITION_NAMES[span], None, span) for span in rl.by_positions if span in control.by_positions]
    for name, group, span in places:
        ours, theirs = rl.values(group, span), control.values(group, span)
        parts[name] = Paired(rl.part(group, span), control.part(group, span), mean(ours - theirs))
        if rl.is_established and control.is_established:
            excess = share_excess(ours, rl.gap, theirs, control.gap)
            shares[name] = Paired(rl.share(group, span), control.share(group, span), excess)
    return BesideControl(Paired(mean(rl.gap), mean(control.gap), mean(rl.gap - control.gap)), parts, shares)


def share_excess(part: pd.Series, gap: pd.Series, other_part: pd.Series, other_gap: pd.Series) -> Estimate:
    """One share minus another, paired by problem."""
    values = pd.concat([part, gap, other_part, other_gap], axis=1).dropna().to_numpy()
    with np.errstate(divide="ignore", invalid="ignore"):
        return statistic(values, lambda means: means[..., 0] / means[..., 1] - means[..., 2] / means[..., 3])
