"""What the samples alone show, in numbers and plain sentences. Every verb is chosen from the tables."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from entrance_lens.analysis import attempts, conditions, coverage, judgement
from entrance_lens.analysis.attempts import entrance_change_in_words
from entrance_lens.analysis.conditions import implausible_samples, in_no_family
from entrance_lens.analysis.groups import POSITION_NAMES
from entrance_lens.analysis.judgement import change_in_words
from entrance_lens.analysis.naming import UNIT_NAMES, coverage_name, labels_by_pattern, unit_name
from entrance_lens.analysis.unknown import on_the_other_rule
from entrance_lens.probes.samples import expansion
from entrance_lens.probes.samples.pass_curve import pass_curve, pass_curve_findings
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived, is_alone, is_compared, kind_of, lacks_texts
from entrance_lens.stats.estimators import label_entropies
from entrance_lens.stats.intervals import MIN_PROBLEMS, Estimate, mean, ratio, share
from entrance_lens.tasks.countdown.parser import UNGRADED
from entrance_lens.tasks.task import UNITS

COVER_LEVELS = (0.2, 0.5, 0.8)
"""Cover@tau is the share of problems that are solved in at least tau of their samples."""


def findings(run: Run) -> Iterator[str]:
    if kind_of(run) == "scored":
        yield from _findings_on_scored(run)
    elif is_alone(run):
        yield from findings_alone(run)
        return
    else:
        yield from _findings_on_a_pair(run)
    yield from expansion.sentences(run)


def _findings_on_a_pair(run: Run) -> Iterator[str]:
    if run.manifest.get("identical"):
        yield "The base and the RL checkpoint have identical weights."
    yield from implausible_samples(run)
    yield from accuracy_and_coverage(run)
    yield from pass_curve_findings(run)
    yield from _doubts(run)
    if "entrance_step" in run.table("samples"):
        yield from _free_reasoning(run)
    yield from dict.fromkeys([*run.manifest.get("skipped", {}).values(), *run.retired.values()])


def _findings_on_scored(run: Run) -> Iterator[str]:
    yield from _what_was_read(run)
    if is_compared(run) and not lacks_texts(run) and shared_problems(run):
        yield from accuracy_and_coverage(run)
    yield from pass_curve_findings(run)
    yield from _doubts(run)


def _doubts(run: Run) -> list[str]:
    return [*on_the_other_rule(run), *ungraded_samples(run)]


def summary(run: Run) -> dict[str, Any]:
    if kind_of(run) == "scored":
        samples = run.table("samples")
        problems = run.manifest["problems"]
        entries = {
            "problems": problems["studied"],
            "completions": len(samples),
            "correct": int(samples["correct"].sum()),
            "samples": run.manifest["study"]["samples"],
            "left_out_of_coverage": {kind: count for kind, count in problems.items() if kind != "studied"},
            "failed_requests": run.manifest["scored"]["failed_requests"],
            "notes": [*_what_was_read(run), *_doubts(run)],
        }
    elif is_alone(run):
        return {}
    else:
        loss = judgement.loss(run)
        entries = {"coverage_loss": {"unit": run.manifest["study"]["unit"], "status": loss.status, **vars(loss.gap)}}
        entries["gaps_in_doubt"] = {
            name: vars(found.supposed) for name, found in _changes(run).items() if found.supposed
        }
        if reordered := _share_by_reordering(run):
            entries["coverage_loss"]["of_families_by_reordering"] = vars(reordered)
    return entries | {"pass_at_k_curve": pass_curve(run).to_dict("records")} | expansion.entries(run)


@derived
def _changes(run: Run) -> dict[str, judgement.Change]:
    """Those that the findings may tell."""
    measures = ["pass_at_1", "pass_at_k"] if coverage.verified(run) else []
    if not coverage.enumerated(run):
        return {measure: judgement.change(run, measure) for measure in measures}
    unit = run.manifest["study"]["unit"]
    found = {measure: judgement.change(run, measure) for measure in (*measures, unit, *other_units(run))}
    if attempts.has_retries(run):
        found["first_attempts"] = judgement.change(attempts.first_attempts(run), unit)
    if attempts.has_solving_openings(run):
        found["solving_family"] = judgement.change(attempts.by_solving_attempt(run), "family")
    return found


def _share_by_reordering(run: Run) -> Estimate | None:
    """Of a shown loss of families: the share that is still found under another opening, if any is."""
    if not coverage.has_texts(run) or judgement.loss(run, "family").status != "shown":
        return None
    lost, lost_in_any_order = (coverage.gap(coverage.sampled(run, unit)) for unit in ("family", "any_order"))
    return ratio(lost - lost_in_any_order, lost) if mean(lost).low > 0 and not lost.equals(lost_in_any_order) else None


def findings_alone(run: Run) -> list[str]:
    found = ["One checkpoint is probed alone, so no claim is judged. Add an RL checkpoint to this run to compare."]
    for k in dict.fromkeys([1, run.manifest["study"]["samples"]]) if coverage.verified(run) else ():
        found.append(f"pass@{k} is {share(coverage.sampled(run, 'pass', k)[BASE])}.")
    diversity = coverage.sampled(run, run.manifest["study"]["unit"])[BASE]
    found.append(f"Its {coverage_name(run)} is {share(diversity)}.")
    return [*conditions.implausible_samples(run), *found, *ungraded_samples(run)]


def _of_coverage(run: Run, unit: str) -> str:
    return change_in_words(
        "predicted " * coverage.has_exact_sums(run) + coverage_name(run, unit), judgement.change(run, unit)
    )


def other_units(run: Run) -> list[str]:
    """Those that count something else than the study's does, each once."""
    if not coverage.has_texts(run):
        return []
    in_the_study = unit_name(run, run.manifest["study"]["unit"])
    return [unit for unit, name in UNIT_NAMES.items() if unit_name(run, unit) == name != in_the_study]


def accuracy_and_coverage(run: Run) -> Iterator[str]:
    loss = judgement.loss(run)
    study = run.manifest["study"]
    if loss.status == "barely_solved" and study["samples"] == 1:
        yield change_in_words("pass@1 on the problems that both have", judgement.change(run, "pass_at_1"))
        yield "With one sample a problem, no claim is made about coverage."
        return
    if loss.status == "barely_solved":
        accuracy = coverage.paired(coverage.sampled(run, "pass", 1))
        why = "These checkpoints barely solve the task" if conditions.is_weak(run) else "Too few samples were drawn"
        yield (
            f"{why}: pass@1 is "
            f"{share(accuracy[BASE])} in the base and {share(accuracy[RL])} in the RL checkpoint, and neither solves "
            f"more than {loss.solved_twice} of {loss.gap.n} problems twice in {study['samples']} samples. "
            "No claim is made about coverage."
        )
        return
    if coverage.verified(run):
        yield change_in_words("pass@1", judgement.change(run, "pass_at_1"))
    if not coverage.enumerated(run):
        if coverage.verified(run) and study["samples"] > 1:
            yield change_in_words(f"pass@{study['samples']}", judgement.change(run, "pass_at_k"))
        yield entrance_change_in_words(run, coverage_name(run), coverage.sampled(run, study["unit"]))
        return
    yield _of_coverage(run, study["unit"])
    if loss.doubt and loss.status != "unknown":
        yield loss.doubt
    if loss.status == "too_few_problems":
        yield f"With fewer than {MIN_PROBLEMS} problems, no claim is made about coverage."
    if attempts.has_retries(run):
        yield change_in_words(f"{coverage_name(run)} by first attempts alone", _changes(run)["first_attempts"])
    if study.get("pooled"):
        yield from _what_the_pool_lacks(run)
        return
    yield from (_of_coverage(run, unit) for unit in other_units(run))
    if attempts.has_solving_openings(run) and (outside := in_no_family(run)):
        name = f"{coverage_name(run, 'family')}, by the opening of the attempt that succeeds,"
        yield f"{outside} {change_in_words(name, _changes(run)['solving_family'])}"
    if reordered := _share_by_reordering(run):
        yield (
            f"Reordering alone accounts for {reordered:.0%} of the lost ways to begin: "
            "the opening is no longer written, but a solution that it writes is still found under another."
        )


def _what_the_pool_lacks(run: Run) -> Iterator[str]:
    solutions = run.table("solutions")
    samples = run.table("samples")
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
    habits = attempts.habits(run)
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


def measures_by_problem(run: Run, label: str) -> dict[str, pd.Series]:
    unit = run.manifest["study"]["unit"]
    of_this_one = "checkpoint == @label"
    samples = run.table("samples").query(of_this_one)
    labels = attempts.label_entropy(run).query(of_this_one)
    measures = {
        "pass_at_1": coverage.sampled(run, "pass", 1)[label],
        "pass_at_n": coverage.sampled(run, "pass")[label],
        **{f"{name}_coverage": coverage.sampled(run, name)[label] for name in UNITS if coverage.enumerated(run)},
        "first_calculation_entropy": labels["plug_in"],
        "first_calculation_entropy_corrected": labels["corrected"],
        "first_calculation_entropy_among_correct": labels["among_correct"],
    }
    if not coverage.verified(run):
        measures = {name: values for name, values in measures.items() if "pass" not in name and "correct" not in name}
    else:
        accuracy = measures["pass_at_1"].dropna()
        measures |= {f"cover_at_{tau}": (accuracy >= tau - 1e-9).astype(float) for tau in COVER_LEVELS}
    if attempts.has_solving_openings(run):
        measures["solving_family_coverage"] = attempts.solving_family_coverage(run)[label]
    if attempts.has_retries(run):
        measures["first_attempt_coverage"] = coverage.sampled(attempts.first_attempts(run), unit)[label]
    measures["sampled_entrance_entropy"] = label_entropies(samples, ["problem"], "entrance")["corrected"]
    measures["no_entrance_rate"] = samples["entrance"].isna().groupby(samples["problem"]).mean()
    if "entrance_step" in samples:
        measures |= dict(attempts.habits(run).loc[label].items())
    if labels_by_pattern(run):
        measures = {name: values for name, values in measures.items() if not name.startswith("first_calculation")}
    if lacks_texts(run):
        measures = {name: values for name, values in measures.items() if name.startswith(("pass_at", "cover_at"))}
    return measures


def _what_was_read(run: Run) -> Iterator[str]:
    samples = run.table("samples")
    problems = run.manifest["problems"]
    n = run.manifest["study"]["samples"]
    right = f"{samples['correct'].sum():,} are correct" if coverage.verified(run) else "they are not verified"
    yield f"There are {len(samples):,} completions of {problems['studied']:,} problems, and {right}."
    if lacks_texts(run):
        yield (
            "No text of a completion was found, so the files' own labels decide, and only accuracy is measured. "
            "--columns completion=NAME names a column of text."
        )
    if failed := run.manifest["scored"]["failed_requests"]:
        yield f"{failed:,} requests failed, and gave no completion."
    if empty := run.manifest["scored"].get("empty"):
        yield f"{empty:,} completions are empty or null, and count as giving no answer."
    yield from run.manifest["scored"].get("notes", ())
    if problems.get("too_large") or problems.get("unsolvable"):
        yield (
            f"Left out of coverage alone: {problems['too_large']:,} problems with too many numbers or solutions to "
            f"list, and {problems['unsolvable']:,} with no solution."
        )
    sizes = samples.groupby(["checkpoint", "problem"]).size()
    if short := int((sizes < n).groupby("problem").any().sum()):
        yield f"{short:,} problems have under {n} completions from a checkpoint, so they have no pass@{n} there."
    if "member" in samples:
        shares = samples.groupby(["checkpoint", "problem", "member"]).size().groupby(["checkpoint", "problem"])
        if uneven := int((shares.nunique() > 1).groupby("problem").any().sum()):
            yield f"In {uneven:,} problems the members wrote unequal numbers of completions, which are pooled."
    labelled = samples["recorded"].dropna() if "recorded" in samples else samples.iloc[:0]
    if len(labelled):
        differs = labelled[labelled != samples.loc[labelled.index, "correct"]].astype(bool)
        yield (
            f"The verifier agrees with {len(labelled) - len(differs):,} of the {len(labelled):,} labels in the files."
            + (
                f" It rejects {differs.sum():,} that are labelled correct, and accepts {(~differs).sum():,} that are "
                f"not; the first is at {samples.loc[differs.index[0], 'place']}."
                if len(differs)
                else ""
            )
        )
    if is_compared(run):
        yield from _who_is_compared(run)


def shared_problems(run: Run) -> int:
    """How many problems both the base and RL have samples of."""
    return len(coverage.paired(coverage.sampled(run, "pass", 1)))


def _who_is_compared(run: Run) -> Iterator[str]:
    base, *_, rl = run.manifest["checkpoints"]
    shared = shared_problems(run)
    guessed = "" if {"base", "rl"} & run.manifest.get("given", {}).keys() else " (--base and --rl name others)"
    yield f"The base is '{base['name']}' and RL is '{rl['name']}'{guessed}. Both have {shared:,} of the problems."
    if not shared and run.manifest["scored"].get("named_by_file"):
        yield "Nothing can be compared. If the files are shards of one checkpoint, add --checkpoint NAME."
