"""What the map of each outcome found, in plain sentences."""

from collections.abc import Iterator

from entrance_lens.analysis.maps import layer_map, outcomes, slopes, swaps
from entrance_lens.analysis.maps.against_control import share_excess
from entrance_lens.analysis.maps.groups import POSITION_NAMES, group_name
from entrance_lens.analysis.maps.layer_map import LayerMap
from entrance_lens.analysis.maps.outcomes import COVERAGE, PASS_AT_1, PASS_AT_K
from entrance_lens.analysis.measures import unknown
from entrance_lens.analysis.naming import outcome_name
from entrance_lens.analysis.statistics.intervals import mean
from entrance_lens.runs.store import Run

UNSETTLED = "These problems do not settle it"
_AGREEMENT = {
    "agree": "The mean of the two directions bears the map out",
    "disagree": "The mean of the two directions differs from the map: trust the swaps",
    "unclear": "The swaps neither confirm nor contradict the map",
}


def layer_findings(run: Run) -> Iterator[str]:
    maps, sampled = layer_map.maps(run), layer_map.is_sampled(run)
    for outcome, found in maps.items():
        is_told_by_role = not sampled and outcome == COVERAGE  # Beside the checks of the exact map.
        if not is_told_by_role and (found.is_established or outcome in outcomes.of_solving(run)):
            yield _where(found, f"The {'sampled' if sampled else 'exact'} gap in {outcome_name(run, outcome)}")
    diversity = COVERAGE if COVERAGE in maps else PASS_AT_K
    if all(outcome in maps and maps[outcome].is_established for outcome in (diversity, PASS_AT_1)):
        yield same_layers(maps[diversity], maps[PASS_AT_1], outcome_name(run, diversity))
    for outcome in outcomes.of_solving(run) if swaps.TABLE in run.tables else ():
        if maps[outcome].is_established:
            yield of_swaps(run, outcome)
    if slopes.TABLE in run.tables and (cut_off := unknown.flags(run.table(slopes.TABLE)).mean()):
        yield f"Of the samples behind the map, {cut_off:.1%} are cut off or not graded, and get no credit."


def _where(found: LayerMap, subject: str) -> str:
    sentence = f"{subject}, base minus RL, is {found.total:+.3f}."
    if not found.adds_up:
        return f"{sentence} The slopes do not add up to it, so no share of it is given."
    if not found.is_established:
        return f"{sentence} It is not established, so no share of it is given."
    if (leader := found.clear_leader) is None:
        sentence += " No layer clearly leads it."
    else:
        sentence += (
            f" Its largest part, {found.share(leader):.0%}, is in {group_name(leader)}, clearly ahead of the rest."
        )
    shares = [f"{POSITION_NAMES[span]}, {found.share(positions=span):.0%}" for span in found.by_positions]
    return f"{sentence} By position: {'; '.join(shares)}." if len(shares) > 1 else sentence


def of_swaps(run: Run, outcome: str) -> str:
    found = swaps.swapped(run, outcome)
    return (
        f"On a third of the problems the map chose {group_name(found.blocks)}. On the other {len(found.gap)}, where "
        f"the gap in {outcome_name(run, outcome)} is {mean(found.gap):+.2f}, it gives them "
        f"{mean(found.by_the_map):+.2f}. Really swapping them makes {mean(found.in_rl):+.2f} of that gap in RL and "
        f"{mean(found.in_base):+.2f} in the base, and swapping all else {mean(found.gap - found.in_base):+.2f} and "
        f"{mean(found.gap - found.in_rl):+.2f}. {_AGREEMENT[found.agreement]}."
    )


def same_layers(lost: LayerMap, accuracy: LayerMap, name: str) -> str:
    """Judged on a group that clearly leads the loss, or else the gain. One that leads by chance would mislead."""
    question = f"Are the layers that lost {name} those that gained accuracy?"
    if not (lost.is_established and accuracy.is_established and lost.gap.mean() > 0 > accuracy.gap.mean()):
        return f"{question} That cannot be said here: it takes both a clear loss and a clear gain."
    leaders = (lost.clear_leader, accuracy.clear_leader)
    if (group := next((leader for leader in leaders if leader is not None), None)) is None:
        return f"{question} {UNSETTLED}: no group clearly leads either."
    excess = share_excess(lost.by_group[group], lost.gap, accuracy.by_group[group], accuracy.gap)
    of_loss, of_gain = lost.share(group), accuracy.share(group)
    if leaders == (group, group):
        answer = "Yes, one group leads both"
    elif excess.excludes_zero:
        answer = "Only in part" if min(of_loss.low, of_gain.low) > 0 else "No"
    else:
        answer = UNSETTLED
    return (
        f"{question} {answer}: {of_loss:.0%} of the loss is in {group_name(group)}, and {of_gain:.0%} of the gain, a "
        f"difference of {excess:+.0%}."
    )
