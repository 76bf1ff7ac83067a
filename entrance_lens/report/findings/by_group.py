"""What the map of each outcome found, in plain sentences."""

from collections.abc import Iterator

from entrance_lens.analysis.maps import layer_map, sampled_map
from entrance_lens.analysis.maps.against_control import share_excess
from entrance_lens.analysis.maps.groups import POSITION_NAMES, group_name
from entrance_lens.analysis.maps.layer_map import COVERAGE, PASS_AT_1, PASS_AT_K, LayerMap
from entrance_lens.analysis.naming import outcome_name
from entrance_lens.runs.store import Run

UNSETTLED = "These problems do not settle it"


def layer_findings(run: Run) -> Iterator[str]:
    maps, sampled = layer_map.maps(run, False), sampled_map.CHAIN in run.tables
    for outcome, found in maps.items():
        if sampled or outcome != COVERAGE:  # The exact map of coverage is told by role, beside its checks.
            yield _where(found, f"The {'sampled' if sampled else 'exact'} gap in {outcome_name(run, outcome)}")
        divided = layer_map.maps(run)[outcome]
        if found.is_established and (parts := [group for group in divided.by_group if group not in found.by_group]):
            shares = ", ".join(f"{divided.share(part):.0%} in {group_name(part)}" for part in parts)
            yield f"Within {group_name(sum(parts, ()))}, that gap has {shares}."
    diversity = COVERAGE if COVERAGE in maps else PASS_AT_K
    if {diversity, PASS_AT_1} <= maps.keys():
        yield same_layers(maps[diversity], maps[PASS_AT_1], outcome_name(run, diversity))
    if sampled:
        yield _counts(run)


def _where(found: LayerMap, subject: str) -> str:
    sentence = f"{subject}, base minus RL, is {found.total:+.3f}"
    if not found.is_established:
        return f"{sentence}. These problems do not establish it, so no share of it is given."
    first, second, *_ = found.ranked
    sentence += (
        f". Its largest part, {found.share(first):.0%}, is in {group_name(first)}, "
        f"{'not clearly' if found.clear_leader is None else 'clearly'} ahead of the others. "
        f"Next, in {group_name(second)}, is {found.share(second):.0%}."
    )
    shares = [f"{POSITION_NAMES[span]}, {found.share(positions=span):.0%}" for span in found.by_positions]
    return f"{sentence} By position: {'; '.join(shares)}." if len(shares) > 1 else sentence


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


def _counts(run: Run) -> str:
    levels = sampled_map.levels(run, True)
    total = len(levels) * run.manifest["study"]["samples"]
    return (
        f"Along the sampled map's steps, {levels['truncated'].sum() / total:.1%} of the samples are cut off and count "
        f"as wrong, and {levels['no_entrance'].sum() / total:.1%} have no entrance, so all they write counts as "
        "before it."
    )
