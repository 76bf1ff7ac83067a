"""The answer that leads a report: what changed, where, whether the paper's claim holds, and the strongest caveat.

It is for a reader who has seen nothing else, so each term is defined where it first appears.
"""

from collections.abc import Iterator

import pandas as pd

from entrance_lens.analysis.claims.claims import verdicts
from entrance_lens.analysis.claims.questions import QUESTIONS, window_names
from entrance_lens.analysis.maps import groups, layer_map, sampled_map
from entrance_lens.analysis.maps.layer_map import COVERAGE, PASS_AT_1, PASS_AT_K, LayerMap
from entrance_lens.analysis.measures import arms, coverage
from entrance_lens.analysis.naming import diversity_name, entrance_in_words, metric_name, outcome_name
from entrance_lens.analysis.statistics.contrasts import tested
from entrance_lens.analysis.statistics.intervals import share
from entrance_lens.report.findings.strongest_caveat import strongest_caveat
from entrance_lens.runs.store import BASE, RL, Run, is_alone, kind_of

PAPER = '"Locked at the Entrance, Open Inside" (arXiv 2608.29188)'
UNITS = {"family": "valid ways to begin", "canonical": "solutions", "distinct": "distinct solutions"}
SMALL = 0.05
"""A smaller effect gets a third decimal."""
_THE_TEST = {"supported": "Here they do", "contradicted": "Here they do not", "inconclusive": "Here that is unclear"}


def answer(run: Run) -> dict[str, str]:
    """By heading."""
    if is_alone(run):
        levels = (f"{name} is {share(values[BASE]):.2f}." for name, values in _measures(run))
        return {
            "What it does": " ".join(levels) or "The task has no verifier.",
            "Caveat": "There is one checkpoint, so nothing is compared.",
        }
    if not len(coverage.paired(coverage.sampled(run, "pass", 1))):
        return {"What changed": "The two checkpoints have no problem in common, so nothing can be compared."}
    parts = {"What changed": _what_changed(run), "Where": _where(run), "The paper's claim": _late_layers(run)}
    return {heading: text for heading, text in parts.items() if text} | {"Main caveat": strongest_caveat(run)}


def _measures(run: Run) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each with its definition."""
    unit, count = run.manifest["study"]["unit"], run.manifest["study"]["samples"]
    if coverage.verified(run):
        yield "Accuracy (pass@1, the share of samples that are correct)", coverage.sampled(run, "pass", 1)
    if coverage.enumerated(run):
        yield (
            f"Coverage (the share of a problem's {UNITS[unit]} that {count} samples find)",
            coverage.sampled(run, unit),
        )
    elif coverage.verified(run) and count > 1:
        yield _solved(run)


def _solved(run: Run) -> tuple[str, pd.DataFrame]:
    count = run.manifest["study"]["samples"]
    return f"The share of problems that {count} samples solve (pass@{count})", coverage.sampled(run, "pass")


def _what_changed(run: Run) -> str:
    measures = list(_measures(run)) or [
        ("The variety of first steps (their entropy, in nats)", coverage.sampled(run, "entropy"))
    ]
    base, *_, rl = (entry["name"] for entry in run.manifest["checkpoints"])
    ends = (f" in '{base}'", f" in '{rl}'") if kind_of(run) == "scored" else (" before RL", " after it")
    first, others = _change(*measures[0], ends), [_change(name, values) for name, values in measures[1:]]
    if run.manifest["study"]["samples"] == 1:
        return f"{first} One sample a problem cannot show whether solutions were lost."
    if coverage.loss(run).status == "barely_solved":
        return (
            f"{first} {_change(*_solved(run))} Too few samples are correct to say whether a solved problem also has "
            "fewer solutions."
        )
    return " ".join([first, *others])


def _change(name: str, values: pd.DataFrame, ends: tuple[str, str] = ("", "")) -> str:
    """The first sentence has `ends`, which name the two checkpoints, and also says what the brackets are."""
    values = coverage.paired(values)
    test = tested(-coverage.gap(values))
    if not (change := test.estimate).n:
        return f"{name} has no value in both checkpoints."
    brackets = f" (95% interval, {change.n} problems)" if any(ends) else ""
    return (
        f"{name} {test.verb} from {values[BASE].mean():.2f}{ends[0]} to {values[RL].mean():.2f}{ends[1]}, by "
        f"{change:+.2f}{brackets}{'' if test.is_clear else ', which is no clear change'}."
    )


def leading_outcome(run: Run) -> str | None:
    """That of the map which the answer tells: the first with an established gap, or else the first."""
    maps = layer_map.maps(run) if kind_of(run) == "comparison" and not is_alone(run) else {}
    mapped = [outcome for outcome in (COVERAGE, PASS_AT_K, PASS_AT_1) if outcome in maps]
    return next((outcome for outcome in mapped if maps[outcome].is_established), next(iter(mapped), None))


def _where(run: Run) -> str:
    if kind_of(run) == "scored":
        return "Samples alone cannot say in which layers or tokens. With the weights, the command compare can."
    if (
        not (outcome := leading_outcome(run))
        and "attribution" in run.tables
        and "map" not in run.manifest.get("skipped", {})
    ):
        return f"The map below is of {metric_name(run)}, and does not say where solutions were lost."
    if not outcome:
        return run.manifest.get("skipped", {}).get(
            "map", "This run has no map of these outcomes. The probe 'attribution' draws one."
        )
    found, name = layer_map.maps(run)[outcome], outcome if outcome == COVERAGE else outcome_name(run, outcome)
    if not found.is_established:
        return f"These {len(found.gap)} problems establish no change in {name}, so the map below is only a hint."
    change, first = f"the {'lost' if found.gap.mean() > 0 else 'gained'} {name}", found.ranked[0]
    layers = (
        f"By layer, the largest part, {found.share(first):.0%}, is in {groups.group_name(first)} "
        f"(the model has {run.manifest['model']['blocks']} blocks), {'not ' * (found.clear_leader is None)}clearly "
        "ahead of the rest."
    )
    over_all = " A share can pass 100%, since other parts may be negative." * (found.share(first).estimate > 1)
    return f"{_by_position(run, found, change)} {layers}{over_all}"


def _by_position(run: Run, found: LayerMap, change: str) -> str:
    if groups.ENTRANCE not in found.by_positions:
        return f"The samples have no entrance, so {change} is divided by layer alone."
    at_entrance = "at or on the way to" if sampled_map.CHAIN in run.tables else "at"
    places = {groups.ENTRANCE: at_entrance, groups.AFTER: "after"}
    shares = {place: found.share(positions=span) for span, place in places.items()}
    more, less = sorted(shares, key=lambda place: -shares[place].estimate)
    told = (
        f"Of {change}, {shares[more]:.0%} arises {more} the entrance ({entrance_in_words(run)}), {shares[less]:.0%} "
        f"{less} it, and {found.share(positions=groups.PROMPT):.0%} in reading the prompt."
    )
    if leading_outcome(run) == COVERAGE and run.manifest["study"]["unit"] == "family":
        told += " The entrance's share is partly built in, since this coverage counts ways to begin."
    return told


def _late_layers(run: Run) -> str:
    if kind_of(run) == "scored":
        return ""
    verdict = verdicts(run)["late_layers"]
    claim = f"{PAPER} says that blending the late layers with the earlier checkpoint undoes the loss."
    if not verdict.contrasts:
        return f"{claim} That is not judged here. {verdict.reason}"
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
