"""The answer that leads a report: what changed, where, whether the paper's claim holds, and what may confound it.

It is for a reader who has seen nothing else, so each term is defined where it first appears.
"""

from collections.abc import Iterator

from entrance_lens.analysis.claims.claims import verdicts
from entrance_lens.analysis.claims.questions import QUESTIONS, window_names
from entrance_lens.analysis.maps import groups, layer_map, stored_chain, swaps
from entrance_lens.analysis.maps.layer_map import LayerMap
from entrance_lens.analysis.maps.outcomes import COVERAGE, PASS_AT_1, PASS_AT_K
from entrance_lens.analysis.measures import arms, coverage, judgement
from entrance_lens.analysis.naming import (
    budget_of,
    diversity_name,
    entrance_in_words,
    metric_name,
    outcome_name,
    unit_name,
)
from entrance_lens.analysis.statistics.intervals import ratio, share
from entrance_lens.report.findings.confounds import confounds, mostly_unanswered
from entrance_lens.report.findings.overview import other_units
from entrance_lens.report.findings.pass_curve import pass_curve_findings
from entrance_lens.report.findings.where import of_swaps
from entrance_lens.runs.store import BASE, Run, is_alone, kind_of
from entrance_lens.tasks.roles import Role

PAPER = '"Locked at the Entrance, Open Inside" (arXiv 2608.29188)'
SMALL = 0.05
"""A smaller effect gets a third decimal."""
_THE_TEST = {"supported": "Here they do", "contradicted": "Here they do not", "inconclusive": "Here that is unclear"}
_PLACES = {
    groups.RETRY: "at the openings of retries",
    Role.RETRY_OR_STOP.value: "at the choice to retry or stop",
    groups.AFTER: "after the entrance",
}
"""The positions whose shares the answer always gives beside the entrance's, where the text has them."""


def answer(run: Run) -> dict[str, str]:
    """By heading."""
    parts = {"Most samples give no answer": mostly_unanswered(run)}
    if is_alone(run):
        levels = (f"{name} is {share(coverage.judged(run, measure)[BASE]):.2f}." for name, measure in _measures(run))
        parts["What it does"] = _within_the_budget(run, " ".join(levels) or "The task has no verifier.")
        parts["Caveat"] = "There is one checkpoint, so nothing is compared."
    elif not len(coverage.paired(coverage.sampled(run, "pass", 1))):
        parts["What changed"] = "The two checkpoints have no problem in common, so nothing can be compared."
    else:
        parts |= {"What changed": _within_the_budget(run, _what_changed(run)), "Where": _where(run)}
        parts |= {"The paper's claim": _late_layers(run), "Caveats": " ".join(confounds(run))}
    return {heading: text for heading, text in parts.items() if text}


def _within_the_budget(run: Run, text: str) -> str:
    return f"All of this is within {budget_of(run)} tokens. {text}" if budget_of(run) else text


def _measures(run: Run) -> Iterator[tuple[str, str]]:
    """Each with its definition."""
    unit, count = run.manifest["study"]["unit"], run.manifest["study"]["samples"]
    if coverage.verified(run):
        yield "Accuracy (pass@1, the share of samples that are correct)", PASS_AT_1
    if coverage.is_a_count(run):
        yield f"The number of {unit_name(run, unit)} that {count} samples of a problem find", unit
    elif coverage.enumerated(run):
        yield f"Coverage (the share of a problem's {unit_name(run, unit)} that {count} samples find)", unit
    elif coverage.verified(run) and count > 1:
        yield _solved(run)


def _solved(run: Run) -> tuple[str, str]:
    count = run.manifest["study"]["samples"]
    return f"The share of problems that {count} samples solve (pass@{count})", PASS_AT_K


def _what_changed(run: Run) -> str:
    first, *others = list(_measures(run)) or [("The variety of first steps (their entropy, in nats)", "entropy")]
    told = [_change(run, *first, is_first=True)]
    if run.manifest["study"]["samples"] == 1:
        return f"{told[0]} One sample a problem cannot show whether solutions were lost."
    loss = judgement.loss(run, arms.diversity_measure(run))
    if loss.status == "barely_solved":
        told += [_change(run, *_solved(run))]
        told += ["Too few samples are correct to say whether a solved problem also has fewer solutions."]
    else:
        told += [_change(run, *measure) for measure in others]
        told += [loss.doubt] if loss.doubt and loss.status != "unknown" else []
        beside = [(unit_name(run, unit), judgement.change(run, unit)) for unit in other_units(run)]
        parts = [f"of {name} {found.verb} from {_levels(found)}" for name, found in beside]
        told += [f"Coverage {', and '.join(parts)}."] if parts else []
    if kind_of(run) == "scored":
        told += pass_curve_findings(run)
    return " ".join(told)


def _levels(found: judgement.Change, ends: tuple[str, str] = ("", "")) -> str:
    before, after = found.levels.mean()
    return f"{before:.2f}{ends[0]} to {after:.2f}{ends[1]}"


def _change(run: Run, name: str, measure: str, *, is_first: bool = False) -> str:
    """The first sentence names the two checkpoints, and says what the gap and the brackets are."""
    found = judgement.change(run, measure)
    if not found.gap.n:
        return f"{name} has no value in both checkpoints."
    base, *_, rl = (entry["name"] for entry in run.manifest["checkpoints"])
    ends = (f" in '{base}'", f" in '{rl}'") if kind_of(run) == "scored" else (" before RL", " after it")
    meaning = f" (base minus RL; 95% interval, {found.gap.n} problems)" if is_first else ""
    told = f"{name} {found.verb} from {_levels(found, ends) if is_first else _levels(found)}"
    told += f", a gap of {found.gap:+.2f}{meaning}"
    if found.doubt:
        return f"{told}, but whether it changed cannot be told from these samples. {found.doubt}"
    return f"{told}{'' if found.direction else ', which is no clear change'}."


def _where(run: Run) -> str:
    if kind_of(run) == "scored":
        return ""
    outcome, skipped = layer_map.leading_outcome(run), run.manifest.get("skipped", {})
    if not outcome and "attribution" in run.tables and "map" not in skipped:
        return f"The map below is of {metric_name(run)}, and does not say where solutions were lost."
    if not outcome:
        return skipped.get("map", "This run has no map of these outcomes. The probe 'attribution' draws one.")
    found, name = layer_map.of_outcome(run, outcome), outcome if outcome == COVERAGE else outcome_name(run, outcome)
    if not found.adds_up:
        return f"The slopes do not add up to the gap in {name}, so the map cannot be trusted. The blends still can."
    if not found.is_established:
        return f"These {len(found.gap)} problems establish no change in {name}, so the map below explains none."
    change = f"the {'lost' if found.gap.mean() > 0 else 'gained'} {name}"
    if (leader := found.clear_leader) is None:
        layers = f"No single {'group of layers' if max(map(len, found.by_group)) > 1 else 'block'} clearly leads."
    else:
        last = run.manifest["model"]["blocks"] - 1
        layers = (
            f"By layer, the largest part, {found.share(leader):.0%}, is in {groups.group_name(leader)} (the blocks "
            f"are 0 to {last}), clearly ahead of the rest."
        )
    swapped = [of_swaps(run, outcome)] if outcome in swaps.judged_outcomes(run) else []
    return " ".join([_by_position(run, found, change), layers, *swapped])


def _by_position(run: Run, found: LayerMap, change: str) -> str:
    if groups.ENTRANCE not in found.by_positions:
        return f"The samples have no entrance, so {change} is divided by layer alone."
    at = "at or on the way to" if stored_chain.CHAIN in run.tables else "at"
    places = {groups.ENTRANCE: f"{at} the entrance"} | _PLACES
    if (leader := found.leading_positions) and leader not in places:
        places[leader] = f"in {groups.POSITION_NAMES[leader]}"
    shares = {span: f"{found.share(positions=span):.0%}" for span in places if span in found.by_positions}
    others = "".join(f", {part} {places[span]}" for span, part in shares.items() if span != groups.ENTRANCE)
    elsewhere = sum(values for span, values in found.by_positions.items() if span not in places)
    others += f", and {ratio(elsewhere, found.gap):.0%} elsewhere"
    told = (
        f"Of {change}, {shares[groups.ENTRANCE]} arises {places[groups.ENTRANCE]} ({entrance_in_words(run)}){others}."
    )
    told += f" Clearly the largest part arises {places[leader]}." if leader else " No kind of position clearly leads."
    if layer_map.leading_outcome(run) == COVERAGE and run.manifest["study"]["unit"] == "family":
        told += " The entrance's share is partly built in, since this coverage counts ways to begin."
    return told


def _late_layers(run: Run) -> str:
    if kind_of(run) == "scored":
        return ""
    verdict = verdicts(run)["late_layers"]
    claim = f"{PAPER} says that blending the late layers with the earlier checkpoint undoes the loss."
    if not verdict.contrasts:
        return "" if verdict.verdict == "not_applicable" else f"{claim} That is not judged here. {verdict.reason}"
    late, middle, early, *_ = QUESTIONS["late_layers"].effects(run).values()
    from_late, from_middle, from_early = (
        format(own, "+.3f" if abs(late.estimate) < SMALL else "+.2f") for own in (late, middle, early)
    )
    measure = arms.diversity_measure(run)
    whole, guard = arms.change(run, measure)[BASE, "", 0.0].mean(), " and keep accuracy" * (measure == PASS_AT_K)
    return (
        f"{claim} The test asks less: whether they restore more than other layers{guard}. "
        f"{_THE_TEST[verdict.verdict]}. Of a gap of {whole:.2f} in {diversity_name(run, measure)}, moving the last "
        f"third ({window_names(run)['late']}) {run.manifest['study']['alpha']:.0%} of the way back gives {from_late}, "
        f"the middle third {from_middle} and the first {from_early}."
    )
