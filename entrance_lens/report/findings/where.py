"""What the map of each outcome found, in plain sentences."""

from collections.abc import Iterator

from entrance_lens.analysis.maps import attribution, layer_map, outcomes, slopes, swaps
from entrance_lens.analysis.maps.against_control import share_excess
from entrance_lens.analysis.maps.groups import POSITION_NAMES, group_name
from entrance_lens.analysis.maps.layer_map import LayerMap
from entrance_lens.analysis.maps.outcomes import COVERAGE, PASS_AT_1, PASS_AT_K
from entrance_lens.analysis.measures import arms, unknown
from entrance_lens.analysis.naming import layer_name, metric_name, outcome_name, role_name
from entrance_lens.analysis.statistics.contrasts import clear_leader
from entrance_lens.analysis.statistics.intervals import mean, ratio
from entrance_lens.runs.store import Run

HEADS_NAMED = 3
UNSETTLED = "These problems do not settle it"
_AGREEMENT = {
    "agree": "The mean of the two directions bears the map out",
    "disagree": "The mean of the two directions differs from the map: trust the swaps",
    "unclear": "The swaps neither confirm nor contradict the map",
}


def layer_findings(run: Run) -> Iterator[str]:
    maps, kind = layer_map.maps(run), "sampled" if layer_map.is_sampled(run) else "exact"
    for outcome, found in maps.items():
        if found.is_established or outcome in outcomes.of_solving(run):
            yield _where(found, f"The {kind} gap in {outcome_name(run, outcome)}")
    if attribution.MAP in run.tables and attribution.MAP not in run.retired:
        if run.manifest["metric"] != COVERAGE:
            yield _where(layer_map.of_table(run, attribution.MAP), f"The gap in {metric_name(run)}")
        yield from _checks_on_the_exact_map(run)
    diversity = COVERAGE if COVERAGE in maps else PASS_AT_K
    if all(outcome in maps and maps[outcome].is_established for outcome in (diversity, PASS_AT_1)):
        yield same_layers(maps[diversity], maps[PASS_AT_1], outcome_name(run, diversity))
    for outcome in swaps.judged_outcomes(run):
        if maps[outcome].is_established:
            yield of_swaps(run, outcome)
    if "heads_of" in run.manifest and maps[run.manifest["heads_of"]].is_established:
        yield _leading_heads(run, run.manifest["heads_of"])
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


def _checks_on_the_exact_map(run: Run) -> Iterator[str]:
    whole = attribution.completeness(run)
    if whole.too_small:
        yield f"The gap in {metric_name(run)} is too small to attribute."
        return
    if not whole.converged:
        yield (
            f"Warning: after {whole.most_steps} integration steps the cells still miss the gap by "
            f"{whole.relative_error:.1%} per problem. Treat the map as rough."
            + ("" if run.manifest["study"]["dtype"] == "float32" else " Rounding may be why: try --dtype float32.")
        )
    yield from _largest_cell(run)
    if "weights" in run.tables and (factor := attribution.sharpening(run)):
        yield f"This is sharpening in the unembedding: its weights are the base's, rescaled by {factor:.2f}."
    if "shapley" in run.tables:
        table = attribution.shapley_check(run)
        differences = [
            f"{row.group} ({row.estimate:+.3f} against the map's {row.estimate_map:+.3f})"
            for row in table[table["disagree"]].itertuples()
        ]
        yield (
            f"Exact Shapley values disagree with the map on {', '.join(differences)}."
            if differences
            else f"Exact Shapley values over {len(table)} groups of layers show no clear disagreement with the map."
        )


def _largest_cell(run: Run) -> Iterator[str]:
    cells = attribution.cells(run).set_index("problem").groupby(["layer", "role"])["value"]
    if (leader := clear_leader(dict(iter(cells)))) is None:
        return
    layer, role = leader
    told = f"The largest cell ({layer_name(layer)}, {role_name(run, role)}) is {mean(cells.get_group(leader)):+.3f}."
    if "cell_swaps" in run.tables:
        swapped = run.table("cell_swaps").query("layer == @layer and role == @role").set_index("problem")["effect"]
        told += f" Swapping that cell alone gives {mean(swapped):+.3f}." * bool(len(swapped))
    yield told


def _leading_heads(run: Run, outcome: str) -> str:
    gap = layer_map.of_outcome(run, outcome).gap
    chosen_on, judged_on = arms.split(
        run, run.table("heads").pivot(index="problem", columns=["block", "head"], values="effect")
    )
    leaders = (chosen_on.mean() * gap.mean()).nlargest(HEADS_NAMED).index
    part = ratio(judged_on[leaders].sum(axis=1), gap.reindex(judged_on.index))
    return (
        f"On a third of the problems, the heads that lead the gap in {outcome_name(run, outcome)} are "
        f"{', '.join(f'{block}.{head}' for block, head in leaders)} (block.head). "
        f"On the others they have {part:.0%} of it."
    )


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
