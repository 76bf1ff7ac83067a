"""What the map of each outcome found, in plain sentences."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from entrance_lens.analysis import arms, coverage, groups, unknown
from entrance_lens.analysis.coverage import COVERAGE, PASS_AT_1, PASS_AT_K
from entrance_lens.analysis.groups import POSITION_NAMES, group_name
from entrance_lens.analysis.naming import entrance_in_words, layer_name, metric_name, outcome_name, role_name
from entrance_lens.probes.layer_map import cells, credit, map_checks
from entrance_lens.probes.layer_map.cells import LayerMap
from entrance_lens.runs import migrations
from entrance_lens.runs.store import Run
from entrance_lens.stats.contrasts import clear_leader
from entrance_lens.stats.intervals import Estimate, mean, ratio, statistic
from entrance_lens.tasks.roles import Role

HEADS_NAMED = 3
UNSETTLED = "These problems do not settle it"
_AGREEMENT = {
    "agree": "The mean of the two directions bears the map out",
    "disagree": "The mean of the two directions differs from the map: trust the swaps",
    "unclear": "The swaps neither confirm nor contradict the map",
}
_PLACES = {
    groups.RETRY: "at the openings of retries",
    Role.RETRY_OR_STOP.value: "at the choice to retry or stop",
    groups.AFTER: "after the entrance",
}
"""The positions whose shares the answer always gives beside the entrance's, where the text has them."""


def layer_findings(run: Run) -> Iterator[str]:
    maps = cells.maps(run)
    kind = "sampled" if cells.is_sampled(run) else "exact"
    for outcome, found in maps.items():
        if found.is_established or outcome in coverage.solving_outcomes(run):
            yield _where(found, f"The {kind} gap in {outcome_name(run, outcome)}")
    if cells.MAP in run.tables and cells.MAP not in run.retired:
        if run.manifest["metric"] != COVERAGE:
            yield _where(cells.of_table(run, cells.MAP), f"The gap in {metric_name(run)}")
        yield from _checks_on_the_exact_map(run)
    if pair := _loss_and_gain(run):
        yield same_layers(*pair, outcome_name(run, COVERAGE if COVERAGE in maps else PASS_AT_K))
    for outcome in map_checks.judged_outcomes(run):
        if maps[outcome].is_established:
            yield of_swaps(run, outcome)
    if "heads_of" in run.manifest and maps[run.manifest["heads_of"]].is_established:
        yield _leading_heads(run, run.manifest["heads_of"])
    if credit.TABLE in run.tables and (cut_off := unknown.flags(run.table(credit.TABLE)).mean()):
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
    whole = map_checks.completeness(run)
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
    if "weights" in run.tables and (factor := map_checks.rescaled_unembedding(run)):
        yield f"This is sharpening in the unembedding: its weights are the base's, rescaled by {factor:.2f}."
    if "shapley" in run.tables:
        table = map_checks.shapley_check(run)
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
    cells = map_checks.table_cells(run).set_index("problem").groupby(["layer", "role"])["value"]
    if (leader := clear_leader(dict(iter(cells)))) is None:
        return
    layer, role = leader
    told = f"The largest cell ({layer_name(layer)}, {role_name(run, role)}) is {mean(cells.get_group(leader)):+.3f}."
    if "cell_swaps" in run.tables:
        swapped = run.table("cell_swaps").query("layer == @layer and role == @role").set_index("problem")["effect"]
        told += f" Swapping that cell alone gives {mean(swapped):+.3f}." * bool(len(swapped))
    yield told


def _leading_heads(run: Run, outcome: str) -> str:
    gap = cells.of_outcome(run, outcome).gap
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
    found = map_checks.swapped(run, outcome)
    return (
        f"From a third of the problems alone, the map chose {group_name(found.blocks)} to swap. "
        f"On the other {len(found.gap)}, where the gap in {outcome_name(run, outcome)} is {mean(found.gap):+.2f}, "
        f"it gives them {mean(found.by_the_map):+.2f}. "
        f"Really swapping them makes {mean(found.in_rl):+.2f} of that gap in RL and "
        f"{mean(found.in_base):+.2f} in the base, and swapping all else {mean(found.gap - found.in_base):+.2f} and "
        f"{mean(found.gap - found.in_rl):+.2f}. {_AGREEMENT[found.agreement]}."
    )


def _loss_and_gain(run: Run) -> tuple[LayerMap, LayerMap] | None:
    """The maps of diversity and of accuracy, if both changes are established."""
    maps = cells.maps(run)
    diversity = maps.get(COVERAGE) or maps.get(PASS_AT_K)
    accuracy = maps.get(PASS_AT_1)
    return (
        (diversity, accuracy)
        if diversity and accuracy and diversity.is_established and accuracy.is_established
        else None
    )


def _excess(lost: LayerMap, accuracy: LayerMap, group: groups.Group) -> Estimate:
    return share_excess(lost.by_group[group], lost.gap, accuracy.by_group[group], accuracy.gap)


def same_layers(lost: LayerMap, accuracy: LayerMap, name: str) -> str:
    """Judged on a group that clearly leads the loss, or else the gain. One that leads by chance would mislead."""
    question = f"Are the layers that lost {name} those that gained accuracy?"
    if not (lost.is_established and accuracy.is_established and lost.gap.mean() > 0 > accuracy.gap.mean()):
        return f"{question} That cannot be said here: it takes both a clear loss and a clear gain."
    leaders = (lost.clear_leader, accuracy.clear_leader)
    if (group := next((leader for leader in leaders if leader is not None), None)) is None:
        return f"{question} {UNSETTLED}: no group clearly leads either."
    excess = _excess(lost, accuracy, group)
    of_loss = lost.share(group)
    of_gain = accuracy.share(group)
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


def where(run: Run) -> str:
    outcome = cells.leading_outcome(run)
    skipped = run.manifest.get("skipped", {})
    if not outcome and "attribution" in run.tables and "map" not in skipped:
        return f"The map below is of {metric_name(run)}, and does not say where solutions were lost."
    if not outcome:
        return skipped.get("map", "This run has no map of these outcomes. The probe 'attribution' draws one.")
    found = cells.of_outcome(run, outcome)
    name = outcome if outcome == COVERAGE else outcome_name(run, outcome)
    if not found.adds_up:
        return f"The slopes do not add up to the gap in {name}, so the map cannot be trusted. The blends still can."
    if not found.is_established:
        return f"These {len(found.gap)} problems establish no change in {name}, so there is none for a map to explain."
    change = f"the {'lost' if found.gap.mean() > 0 else 'gained'} {name}"
    leader = found.clear_leader
    layers = [] if leader is None else [f"By layer, {found.share(leader):.0%} is in {group_name(leader)}."]
    swapped = [of_swaps(run, outcome)] if outcome in map_checks.judged_outcomes(run) else []
    return " ".join([_leaders(run, found, change), _by_position(run, found), *layers, *swapped])


def _leaders(run: Run, found: LayerMap, change: str) -> str:
    """The verdict, which comes first."""
    layer = "group of layers" if max(map(len, found.by_group)) > 1 else "block"
    group = found.clear_leader
    position = found.leading_positions
    if group is None and position is None:
        return f"No single {layer} and no kind of position clearly leads {change}."
    at = _place(run, position) if position else ""
    if group is None:
        return f"{change.capitalize()} arises most {at}, and no single {layer} clearly leads."
    within = f"{change.capitalize()} arises most in {groups.with_its_depth(group, run.manifest['model']['blocks'])}"
    return f"{within}, and {at}." if at else f"{within}, and no kind of position clearly leads."


def _place(run: Run, position: str) -> str:
    if position == groups.ENTRANCE:
        return f"{'at or on the way to' if migrations.CHAIN in run.tables else 'at'} the entrance"
    return _PLACES.get(position, f"in {POSITION_NAMES[position]}")


def _named_positions(found: LayerMap) -> list[str]:
    return [span for span in (groups.ENTRANCE, *_PLACES, found.leading_positions) if span in found.by_positions]


def _share_elsewhere(found: LayerMap) -> Estimate:
    others = (values for span, values in found.by_positions.items() if span not in _named_positions(found))
    return ratio(sum(others, 0 * found.gap), found.gap)


def _by_position(run: Run, found: LayerMap) -> str:
    if groups.ENTRANCE not in found.by_positions:
        return "The samples have no entrance, so it is divided by layer alone."
    places = {span: _place(run, span) for span in _named_positions(found)}
    shares = {span: f"{found.share(positions=span):.0%}" for span in places}
    others = "".join(f", {part} {places[span]}" for span, part in shares.items() if span != groups.ENTRANCE)
    others += f", and {_share_elsewhere(found):.0%} elsewhere"
    told = f"Of it, {shares[groups.ENTRANCE]} arises {places[groups.ENTRANCE]} ({entrance_in_words(run)}){others}."
    if cells.leading_outcome(run) == COVERAGE and run.manifest["study"]["unit"] == "family":
        told += " The entrance's share is partly built in, since this coverage counts ways to begin."
    return told


def share_excess(part: pd.Series, gap: pd.Series, other_part: pd.Series, other_gap: pd.Series) -> Estimate:
    """One share minus another, paired by problem."""
    values = pd.concat([part, gap, other_part, other_gap], axis=1).dropna().to_numpy()
    with np.errstate(divide="ignore", invalid="ignore"):
        return statistic(values, lambda means: means[..., 0] / means[..., 1] - means[..., 2] / means[..., 3])


def _swaps_entry(run: Run, outcome: str) -> dict[str, Any]:
    found = map_checks.swapped(run, outcome)
    parts = {name: vars(mean(getattr(found, name))) for name in ("gap", "by_the_map", "in_rl", "in_base", "both_ways")}
    parts["all_else_in_rl"] = vars(mean(found.gap - found.in_base))
    parts["all_else_in_base"] = vars(mean(found.gap - found.in_rl))
    return {"blocks": list(found.blocks), "agreement": found.agreement, **parts}


def _shares_entry(found: LayerMap) -> dict[str, Any]:
    """Those that the sentences give."""
    shares = {span: found.share(positions=span) for span in found.by_positions}
    shares["elsewhere"] = _share_elsewhere(found)
    if (leader := found.clear_leader) is not None:
        shares[group_name(leader)] = found.share(leader)
    return {name: vars(share) for name, share in shares.items()}


def _attribution_entry(run: Run, name: str = cells.MAP) -> dict[str, Any]:
    whole = map_checks.completeness(run, name)
    layers = map_checks.by_problem(run, "layer", name)
    roles = map_checks.by_problem(run, "role", name)
    blocks = [layer for layer in layers if layer.isdigit()]
    other = layers.drop(columns=blocks).sum(axis=1)
    return {
        "metric": run.manifest["metric" if name == cells.MAP else "trace_metric"],
        "total": whole.gap.estimate,
        "blocks": layers[blocks].mean().tolist(),
        "other": float(other.mean()),
        "relative_error": whole.relative_error,
        "converged": whole.converged,
        "most_steps": whole.most_steps,
        **({"note": run.retired[name]} if name in run.retired else {}),
        "intervals": {
            "total": vars(whole.gap),
            "blocks": [vars(map_checks.part(run, layers[block], name)) for block in blocks],
            "other": vars(map_checks.part(run, other, name)),
            "roles": {role: vars(map_checks.part(run, roles[role], name)) for role in roles},
        },
    }


def summary(run: Run) -> dict[str, Any]:
    entries = {"map": cells.summary(run), "attribution": _attribution_entry(run) if cells.MAP in run.tables else None}
    entries["shares"] = {name: _shares_entry(found) for name, found in cells.maps(run).items() if found.is_established}
    if pair := _loss_and_gain(run):
        leaders = [found.clear_leader for found in pair if found.clear_leader is not None]
        entries["share_of_loss_minus_gain"] = {group_name(group): vars(_excess(*pair, group)) for group in leaders}
    if cells.TRACE_MAP in run.tables:
        entries["trace_attribution"] = _attribution_entry(run, cells.TRACE_MAP)
    if map_checks.SWAPS in run.tables:
        entries["swaps"] = {outcome: _swaps_entry(run, outcome) for outcome in map_checks.judged_outcomes(run)}
    return entries


def methods(run: Run) -> Iterator[str]:
    if credit.TABLE in run.tables:
        yield (
            "The sampled gaps were attributed to layers and positions by integrating their slopes along the straight "
            "path between the two sets of weights, with score-function estimates from samples drawn on that path."
        )
    if migrations.CHAIN in run.tables:
        yield (
            "The sampled gaps were attributed to groups of layers and positions by giving one group after another the "
            "reference's modules, in a random order for each problem, and sampling after each step."
        )
    if cells.MAP in run.tables:
        whole = map_checks.completeness(run)
        yield (
            f"The gap in {metric_name(run)} was attributed to layers and position roles by integrating its exact "
            f"slopes between the two checkpoints, {'with' if run.manifest.get('metric_has_top_p') else 'without'} "
            f"top-p, in at most {whole.most_steps} steps. The cells miss a problem's gap by "
            f"{whole.relative_error:.2%}, and the largest were checked by exact swaps."
        )
