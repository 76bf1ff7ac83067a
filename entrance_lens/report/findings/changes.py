"""Which tokens decide, when it happened and what changed, in plain sentences."""

import math
from collections.abc import Iterator

import pandas as pd

from entrance_lens.analysis.changes import doses, inside, names, timing, tokens
from entrance_lens.analysis.changes.doses import Response
from entrance_lens.analysis.maps.groups import group_name
from entrance_lens.analysis.naming import as_measured, outcome_name, role_name
from entrance_lens.analysis.statistics.contrasts import clear_leader
from entrance_lens.analysis.statistics.intervals import as_bounded, mean, ratio, share
from entrance_lens.runs.store import BASE, RL, Run

WHO = {BASE: "the base", RL: "RL"}


def change_findings(run: Run) -> Iterator[str]:
    by_table = {
        tokens.TABLE: _decisive,
        "forks": _forks,
        "when": _when,
        "entrance_reading": _readers,
        "directions": _directions,
        "spectrum": _spectrum,
        "ranks": _ranks,
        "neurons": _neurons,
    }
    for table, sentences in by_table.items():
        if table in run.tables and len(run.table(table)):
            yield from sentences(run)


def _unsettled(found: Response, name: str) -> str:
    return (
        f"On these {len(found.gap)} problems the gap in {name}, base minus RL, of {mean(found.gap):+.3f} is not "
        "established, so no share of it is given."
    )


def _decisive(run: Run) -> Iterator[str]:
    dose, method = tokens.decisive_dose(run), tokens.method(run)
    for writer, other in ((RL, BASE), (BASE, RL)):
        sizes = tokens.handed(run, writer, method)
        for outcome in doses.outcomes(run):
            found, name = doses.response(run, tokens.TABLE, outcome, writer), outcome_name(run, outcome)
            if not found.is_established:
                yield from [f"Decisive tokens: {_unsettled(found, name)}"] if writer == RL else []
                continue
            needed = as_bounded(tokens.share_needed(run, outcome, writer), sizes[max(sizes)].estimate, ".1%")
            controls = (
                f"{words} ({tokens.handed(run, writer, kind)[size].estimate:.1%}), {found.closed(kind, size):.0%}"
                for words, kind, size in (
                    ("those of high entropy", names.HIGH_ENTROPY, dose),
                    ("random ones", names.RANDOM, dose),
                    ("the entrance alone", names.ENTRANCE_ALONE, 0.0),
                )
            )
            yield (
                f"When {WHO[writer]} writes and {WHO[other]} draws the decisive tokens, {sizes[dose].estimate:.1%} of "
                f"all, that closes {found.closed(method, dose):.0%} of the gap in {name} ({len(found.gap)} problems). "
                f"The controls close: {'; '.join(controls)}."
                + f" To close 90% takes {needed} of the tokens."
                * (len(sizes) > 1)
            )
    decisive = tokens.decisive_by_role(run)
    if decisive.to_numpy().any():
        commonest = decisive.sum().idxmax()
        yield (
            f"In RL's samples the entrance has {tokens.at_the_entrance(decisive):.0%} of the decisive tokens, and "
            f"{tokens.at_the_entrance(tokens.along_samples(run, RL, 'tokens')):.0%} of all "
            f"tokens. Their commonest role is '{role_name(run, commonest)}', with "
            f"{ratio(decisive[commonest], decisive.sum(axis=1)):.0%}."
        )


def _forks(run: Run) -> Iterator[str]:
    for label, who in WHO.items():
        rises = tokens.decided_by_role(run, label, label)
        largest = rises.mean().idxmax()
        yield (
            f"Sampled again from the start, {who} ends as its first trace did in {share(1 - rises.sum(axis=1)):.0%} "
            f"of the tries. Of the way from there to certainty, {tokens.at_the_entrance(rises):.0%} is made at the "
            f"entrance. The role that decides most is '{role_name(run, largest)}', with "
            f"{ratio(rises[largest], rises.sum(axis=1)):.0%}."
        )
    if role := clear_leader(dict(tokens.parting_by_role(run).items())):
        yield f"The two checkpoints' outcomes part most at the role '{role_name(run, role)}'."


def _when(run: Run) -> Iterator[str]:
    name, axis = outcome_name(run, doses.diversity(run)), timing.axis_name(run)
    if not (found := timing.halfway(run)):
        yield (
            f"To say whether {name} changes before pass@1 takes a checkpoint between the two ends, and a clear change "
            "in both."
        )
        return
    order = "before" if found.lag.high < 0 else "after" if found.lag.low > 0 else "neither clearly before nor after"
    yield (
        f"Half of the change in {name} has come by {axis} {found.diversity:.3g}, and half of that in pass@1 by "
        f"{found.pass_at_1:.3g}. So it comes {order} the change in accuracy, by {found.lag:+.3g}. Both are "
        "interpolated between checkpoints." + ("" if run.manifest.get("steps") else " Give --steps for real steps.")
    )
    _, first, *_, last = timing.steps(run).values()
    lost, gained = (timing.cells(run, measure) for measure in timing.MEASURES)
    for step in (first, last):
        yield f"At {axis} {step}, {_leader(lost[step], name)}, and {_leader(gained[step], 'pass@1')}."


def _leader(by_group: pd.DataFrame, name: str) -> str:
    total = by_group.sum(axis=1)
    if not mean(total).excludes_zero:
        return f"no change in {name} is established"
    if (first := clear_leader(dict(by_group.items()))) is None:
        return f"no layer clearly leads the change in {name}"
    return f"the largest part of the change in {name} is in {first}, {ratio(by_group[first], total):.0%}"


def _readers(run: Run) -> Iterator[str]:
    *_, rows = inside.readings(run, names.BASE_FROM_RL).values()
    *_, own = inside.readings(run, next(iter(names.READERS))).values()
    yield (
        f"After the last block, a linear probe explains {inside.explained(rows):.0%} of the base's choice of entrance "
        f"from RL's stream, and {inside.explained(own):.0%} from the base's own ({len(rows)} problems). It gives the "
        f"openings that RL gave up a probability of {share(rows['given_up']):.2f}, beside "
        f"{share(rows['given_up_control']):.2f} for a probe with no stream, {share(rows['given_up_base']):.2f} in the "
        f"base and {share(rows['given_up_rl']):.2f} in RL."
    )


def _restoring(run: Run, table: str, method: str, doing: str, control: str = names.RANDOM) -> str:
    """A middling dose beside its control, and the dose that closes 80% of the gap. `doing` has a slot for the dose."""
    outcome = doses.diversity(run)
    found, name = doses.response(run, table, outcome), as_measured(run, outcome_name(run, outcome))
    if not found.is_established:
        return _unsettled(found, name)
    tried, most = found.doses(control), max(found.doses(method))
    middle, needed = tried[len(tried) // 2], found.dose_for(method, inside.RESTORED)
    clearly = "clearly" if found.beats(method, middle, control) else "not clearly"
    enough = f"The least number tried that closes 80% is {as_bounded(needed, most, '.0f')}."
    if math.isinf(needed.estimate):
        enough = f"The most that were tried, {most:.0f}, close {found.closed(method, most):.0%}."
    return (
        f"{doing.format(f'{middle:.0f}')} closes {found.closed(method, middle):.0%} of the gap in {name}, {clearly} "
        f"more than a random control's {found.closed(control, middle):.0%} ({len(found.gap)} problems). {enough}"
    )


def _directions(run: Run) -> Iterator[str]:
    first = run.table("difference_directions").iloc[0]
    if math.isnan(first["share"]):
        return
    held = share(run.table("difference_shares").query("rank == 1")["share"])
    yield (
        f"After block {first['block']}, one direction holds {held:.0%} of the squared difference between the streams. "
        f"Toward the base, it raises the tokens {first['raises']} and lowers {first['lowers']}. "
        + _restoring(run, "directions", names.PATCHED, "Patching the top {} directions")
    )
    if doses.response(run, "directions", doses.diversity(run)).is_established:
        yield _restoring(run, "directions", names.STEERED, "Steering in the top {}", names.STEERED_AT_RANDOM)


def _spectrum(run: Run) -> Iterator[str]:
    found = inside.update_of(run.table("spectrum"))
    rank = (
        f"In the median matrix, {found['rank_90']:.0f} of {found['full_rank']:.0f} singular directions hold 90% of "
        "the change."
    )
    rank = "No matrix changed by more than rounding." if math.isnan(found["rank_90"]) else rank
    yield (
        f"Of the weight matrices' entries, {found['changed']:.1%} differ between the checkpoints, "
        f"{found['changed_in_bfloat16']:.1%} differ in bfloat16, and {found['beyond_rounding']:.1%} by more than one "
        f"step of it. {rank}"
    )


def _ranks(run: Run) -> Iterator[str]:
    yield "Ranks: " + _restoring(
        run, "ranks", names.TOP, "Removing the update's top {} singular directions from every matrix"
    )


def _neurons(run: Run) -> Iterator[str]:
    ranking = run.table("neuron_ranking")
    blocks = group_name(tuple(sorted(ranking["block"].unique().tolist())))
    subject = f"The {len(ranking):,} neurons of {blocks} are ranked. "
    yield subject + _restoring(run, "neurons", names.TOP, "Swapping the top {} for the base's")
