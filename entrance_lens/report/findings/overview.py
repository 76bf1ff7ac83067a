"""What a run found, in plain sentences. Every number and every verb is chosen from the tables."""

from collections.abc import Iterator

import pandas as pd

from entrance_lens.analysis.claims.caveats import in_no_family
from entrance_lens.analysis.maps.groups import POSITION_NAMES
from entrance_lens.analysis.measures import (
    answer_rules,
    attempts,
    coverage,
    entrances,
    first_tokens,
    judgement,
    plausibility,
    preambles,
    training_probes,
)
from entrance_lens.analysis.measures.judgement import Change, as_it_stands
from entrance_lens.analysis.naming import UNIT_NAMES, coverage_name, unit_name
from entrance_lens.analysis.statistics.contrasts import tested
from entrance_lens.analysis.statistics.intervals import MIN_PROBLEMS, mean, ratio, share
from entrance_lens.report.findings.changes import change_findings
from entrance_lens.report.findings.pass_curve import pass_curve_findings
from entrance_lens.report.findings.sharpening import sharpening_findings
from entrance_lens.report.findings.where import layer_findings
from entrance_lens.runs.store import BASE, RL, Run
from entrance_lens.tasks.countdown.parser import UNGRADED


def findings(run: Run) -> list[str]:
    found = ["The base and the RL checkpoint have identical weights."] if run.manifest.get("identical") else []
    found += [
        *plausibility.warnings(run),
        *accuracy_and_coverage(run),
        *pass_curve_findings(run),
        *answer_rules.sentences(run),
        *ungraded_samples(run),
    ]
    if "access" in run.tables:
        found.append(_of_entrances(run, "Entrance entropy (nats)", entrances.exact_entropy(run)))
    if first_tokens.are_compared(run):
        found.append(_of_first_tokens(run))
    if "entrance_step" in run.table("samples"):
        found += _free_reasoning(run)
    found += [*run.manifest.get("skipped", {}).values(), *dict.fromkeys(run.retired.values())]
    found += layer_findings(run)
    if "likelihood" in run.tables:
        found.append(_shift(run))
    return [*found, *change_findings(run), *sharpening_findings(run), *training_probes.sentences(run)]


def findings_alone(run: Run) -> list[str]:
    found = ["One checkpoint is probed alone, so no claim is judged. Add an RL checkpoint to this run to compare."]
    for k in dict.fromkeys([1, run.manifest["study"]["samples"]]) if coverage.verified(run) else ():
        found.append(f"pass@{k} is {share(coverage.sampled(run, 'pass', k)[BASE])}.")
    diversity = coverage.sampled(run, run.manifest["study"]["unit"])[BASE]
    found.append(f"Its {coverage_name(run)} is {share(diversity)}.")
    return [*plausibility.warnings(run), *found, *ungraded_samples(run)]


def _told(name: str, found: Change) -> str:
    name = name if name.startswith("pass@") else name[0].upper() + name[1:]
    if not found.gap.n:
        return f"{name} is not defined: no problem has a value in both checkpoints."
    before, after = found.levels.mean()
    values = f"from {before:.3f} in the base to {after:.3f} after RL, a gap (base minus RL) of {found.gap:+.3f}"
    if found.doubt:
        return f"{name} goes {values}, but whether it changed cannot be told. {found.doubt}"
    return f"{name} {found.verb} {values}{'' if found.direction else ', which these problems do not establish'}."


def _of_coverage(run: Run, unit: str) -> str:
    return _told("predicted " * coverage.is_exact(run) + coverage_name(run, unit), judgement.change(run, unit))


def other_units(run: Run) -> list[str]:
    """Those that count something else than the study's does, each once."""
    if not coverage.has_texts(run):
        return []
    own = unit_name(run, run.manifest["study"]["unit"])
    return [unit for unit, name in UNIT_NAMES.items() if unit_name(run, unit) == name != own]


def accuracy_and_coverage(run: Run) -> Iterator[str]:
    loss, study = judgement.loss(run), run.manifest["study"]
    accuracy = coverage.sampled(run, "pass", 1)
    if loss.status == "barely_solved":
        weak = accuracy[[BASE, RL]].mean().max() < 0.25
        yield (
            f"{'These checkpoints barely solve the task' if weak else 'Too few samples were drawn'}: pass@1 is "
            f"{share(accuracy[BASE])} in the base and {share(accuracy[RL])} in the RL checkpoint, and neither solves "
            f"more than {loss.solved_twice} of {loss.gap.n} problems twice in {study['samples']} samples. "
            "No claim is made about coverage."
        )
        return
    if coverage.verified(run):
        yield _told("pass@1", judgement.change(run, "pass_at_1"))
    if not coverage.enumerated(run):
        if coverage.verified(run) and study["samples"] > 1:
            yield _told(f"pass@{study['samples']}", judgement.change(run, "pass_at_k"))
        yield _of_entrances(run, coverage_name(run), coverage.sampled(run, study["unit"]))
        return
    yield _of_coverage(run, study["unit"])
    if loss.doubt and loss.status != "unknown":
        yield loss.doubt
    if loss.status == "too_few_problems":
        yield f"With fewer than {MIN_PROBLEMS} problems, no claim is made about coverage."
    if attempts.has_retries(run):
        at_once = judgement.change(attempts.first_attempts(run), study["unit"])
        yield _told(f"{coverage_name(run)} by first attempts alone", at_once)
    if study.get("pooled"):
        yield from _pool(run)
        return
    yield from (_of_coverage(run, unit) for unit in other_units(run))
    if entrances.has_solving_openings(run) and (outside := in_no_family(run)):
        name = f"{coverage_name(run, 'family')}, by the opening of the attempt that succeeds,"
        yield f"{outside} {_told(name, judgement.change(entrances.by_solving_attempt(run), 'family'))}"
    lost, lost_in_any_order = (coverage.gap(coverage.sampled(run, unit)) for unit in ("family", "any_order"))
    if judgement.loss(run, "family").status == "shown" and mean(lost).low > 0 and not lost.equals(lost_in_any_order):
        yield (
            f"Reordering alone accounts for {ratio(lost - lost_in_any_order, lost):.0%} of the lost ways to begin: "
            "the opening is no longer written, but a solution that it writes is still found under another."
        )


def _of_first_tokens(run: Run) -> str:
    name = "at the entrance's first token, the favourite's lead in logits over the runner-up"
    kept = share(first_tokens.keeps_the_favourite(run))
    told = _told(name, as_it_stands(first_tokens.leads(run)))
    return f"{told} RL has the base's favourite in {kept:.0%} of {kept.n} problems."


def _pool(run: Run) -> Iterator[str]:
    solutions, samples = run.table("solutions"), run.table("samples")
    if empty := run.manifest["problems"]["studied"] - solutions["problem"].nunique():
        fate = "count as zero in" if coverage.is_a_count(run) else "are left out of"
        yield f"No solution is known of {empty} problems, which {fate} coverage."
    if unnamed := int((samples["correct"] & samples["canonical"].isna()).sum()):
        yield f"The task names no solution for {unnamed:,} correct samples, so they cover none."


def ungraded_samples(run: Run) -> Iterator[str]:
    """The samples on which the grader failed."""
    samples = run.table("samples")
    if (ungraded := samples["reason"].isin(UNGRADED)).any():
        most = ungraded.groupby([samples["checkpoint"], samples["problem"]]).mean().groupby("checkpoint").mean().max()
        yield (
            f"The grader timed out or failed on {ungraded.sum():,} samples, which are not known to be wrong. They are "
            f"not counted as correct, so a checkpoint's pass@1 may be up to {most:.2g} too low."
        )


def _of_entrances(run: Run, name: str, values: pd.DataFrame) -> str:
    """A measure of the entrance leaves out the samples that have none, so their share stands beside it."""
    missing = entrances.share_without(run)
    return (
        f"{_told(name, as_it_stands(values))} No entrance is found in {missing[BASE]:.1%} of the base's samples, "
        f"and in {missing[RL]:.1%} of RL's."
    )


def role_shares(run: Run) -> str | None:
    if not (shares := attempts.token_shares(run)):
        return None
    labels = [label for label in (BASE, RL) if label in shares]
    whose = " (base / RL)" * (len(labels) > 1)
    parts = (
        f"{POSITION_NAMES[position]} {' / '.join(f'{shares[label][position].estimate:.0%}' for label in labels)}"
        for position in shares[BASE]
    )
    return f"Each role's share of the written tokens{whose}: {', '.join(parts)}."


def _free_reasoning(run: Run) -> Iterator[str]:
    yield from filter(None, [role_shares(run)])
    habits = preambles.habits(run)
    if habits["retry_rate"].any():
        yield (
            f"The base retries in {share(habits.loc[BASE, 'retry_rate']):.0%} of its samples, and RL in "
            f"{share(habits.loc[RL, 'retry_rate']):.0%}."
        )
    if "switch_rate" in habits and habits["switch_rate"].any() and judgement.loss(run).status != "barely_solved":
        yield (
            f"Of the correct samples, {share(habits.loc[BASE, 'switch_rate']):.0%} in the base and "
            f"{share(habits.loc[RL, 'switch_rate']):.0%} after RL end in a solution that their entrance cannot write."
        )
    if "crossed_access" in run.tables and len(parts := preambles.entropy_split(run)):
        total = parts.sum(axis=1)
        clear = tested(total).is_clear
        told = [f"{ratio(parts[name], total):.0%}" if clear else f"{mean(parts[name]):+.3f}" for name in parts]
        yield (
            f"Crossing both models with both sets of preambles gives a gap in entrance entropy, base minus RL, "
            f"of {mean(total):+.3f} nats. The preamble carries {told[0]} of it, and the choice of entrance "
            f"{told[1]}."
        )


def _shift(run: Run) -> str:
    per_token = entrances.shift_by_group(run)["per_token"]
    retry = mean(per_token["first_retry"])
    return (
        f"The log-probability of the listed solutions, base minus RL, is "
        f"{mean(per_token['entrance']):+.2f} nats a token at the entrance, {mean(per_token['later_choices']):+.2f} at "
        f"later choices, and {mean(per_token['all_later']):+.2f} over all later tokens."
        + (f" At the first retry's opening it is {retry:+.2f}." if retry.n else "")
    )
