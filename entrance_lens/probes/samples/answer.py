"""The first paragraph of a report, on what changed, and what a reader should know before trusting it.

It is for a reader who has seen nothing else, so each term is defined where it first appears.
"""

import json
from collections.abc import Iterator

from entrance_lens.analysis import arms, conditions, coverage, judgement, unknown
from entrance_lens.analysis.coverage import PASS_AT_1, PASS_AT_K
from entrance_lens.analysis.naming import budget_of, unit_name
from entrance_lens.analysis.unknown import WRONG_EXAMPLES, both_ends
from entrance_lens.probes.probe import Sentences
from entrance_lens.probes.samples.pass_curve import pass_curve_findings
from entrance_lens.probes.samples.sample_findings import other_units, shared_problems
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, is_alone, kind_of
from entrance_lens.stats.intervals import MIN_PROBLEMS, share
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.task import UNITS

_UNANSWERED = (Reason.NO_ANSWER, Reason.SYNTAX, Reason.TOO_LARGE, Reason.TRUNCATED, Reason.OUT_OF_CONTEXT)
CHARACTERS_SHOWN = 160
_VERDICTS = {
    "shown": "{rl} {less}.",
    "gain": "{rl} {more}.",
    "damage": "{rl} is less accurate, and no loss of variety is shown beyond that.",
    "not_shown": "It is not shown that {rl} {less}.",
}
_UNDECIDED = "These samples cannot tell whether {rl} {less}."


def what_changed(run: Run) -> dict[str, Sentences]:
    """By heading."""
    parts: dict[str, Sentences] = {"Most samples give no answer": mostly_unanswered(run)}
    if is_alone(run):
        levels = (f"{name} is {share(coverage.judged(run, measure)[BASE]):.2f}." for name, measure in _measures(run))
        parts["What it does"] = _within_the_budget(run, " ".join(levels) or "The task has no verifier.")
        parts["Caveat"] = "There is one checkpoint, so nothing is compared."
    elif not shared_problems(run):
        parts["What changed"] = "The two checkpoints have no problem in common, so nothing can be compared."
    else:
        parts["What changed"] = [_verdict(run), _within_the_budget(run, _changes_in_words(run))]
        parts["Caveats"] = _caveats(run)
    return parts


def _verdict(run: Run) -> str:
    """On the question of the whole report, so it comes first."""
    if run.manifest["study"]["samples"] == 1:
        return "One sample a problem cannot show whether solutions were lost."
    measure = arms.diversity_measure(run)
    if measure in UNITS:
        change = f"finds {{}} {unit_name(run, measure)}"
    else:
        change = "solves {} problems" if measure == PASS_AT_K else "begins in {} ways"
    rl = f"'{run.manifest['checkpoints'][-1]['name']}'" if kind_of(run) == "scored" else "RL"
    verdict = _VERDICTS.get(judgement.loss(run, measure).status, _UNDECIDED)
    return verdict.format(rl=rl, less=change.format("fewer"), more=change.format("more"))


def _within_the_budget(run: Run, text: str) -> str:
    return f"All of this is within {budget_of(run)} tokens. {text}" if budget_of(run) else text


def _measures(run: Run) -> Iterator[tuple[str, str]]:
    """Each with its definition."""
    unit = run.manifest["study"]["unit"]
    count = run.manifest["study"]["samples"]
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


def _changes_in_words(run: Run) -> str:
    first, *others = list(_measures(run)) or [("The variety of first steps (their entropy, in nats)", "entropy")]
    told = [_change(run, *first, is_first=True)]
    if run.manifest["study"]["samples"] == 1:
        return " ".join([*told, *_on_other_problems(run)])
    loss = judgement.loss(run, arms.diversity_measure(run))
    if loss.status == "barely_solved":
        told += [_change(run, *_solved(run))]
        told += [conditions.why_coverage_is_unmeasured(run)]
    else:
        told += [_change(run, *measure) for measure in others]
        told += [loss.doubt] if loss.doubt and loss.status != "unknown" else []
        beside = [(unit_name(run, unit), judgement.change(run, unit)) for unit in other_units(run)]
        parts = [f"of {name} {found.verb} from {_levels(found)}" for name, found in beside]
        told += [f"Coverage {', and '.join(parts)}."] if parts else []
    if kind_of(run) == "scored":
        told += [*_on_other_problems(run), *pass_curve_findings(run)]
    return " ".join(told)


def _on_other_problems(run: Run) -> Iterator[str]:
    """Tables and figures give each checkpoint's mean over all of its own problems, which may be another number."""
    if not coverage.verified(run):
        return
    accuracy = coverage.sampled(run, "pass", 1)
    shared = shared_problems(run)
    names = {entry["label"]: entry["name"] for entry in run.manifest["checkpoints"]}
    wider = [
        f"'{names[label]}' has an accuracy of {accuracy[label].mean():.2f} on all of its {accuracy[label].count()}"
        for label in (BASE, RL)
        if accuracy[label].count() > shared
    ]
    if wider:
        yield f"That is on the {shared} problems that both have. In the tables and figures, {', and '.join(wider)}."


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


def mostly_unanswered(run: Run) -> str | None:
    """If most of a checkpoint's samples give no answer: that, with one sample of each checkpoint."""
    samples = run.table("samples").query(f"checkpoint in {[BASE, RL]}")
    unanswered = samples["reason"].isin(_UNANSWERED)
    shares = unanswered.groupby(samples["checkpoint"]).mean()
    if not coverage.verified(run) or shares.max() <= 0.5:
        return None
    names = {entry["label"]: entry["name"] for entry in run.manifest["checkpoints"]}
    is_cut_off = samples.loc[unanswered, "reason"].mode()[0] == Reason.TRUNCATED
    remedy = (
        "Most are cut off, so raise the length limit." if is_cut_off else "Check the prompt, the format and the task."
    )
    how_many = " and ".join(f"{share:.0%} of those of '{names[label]}'" for label, share in shares.items())
    told = [f"{how_many} have none that can be read, so the numbers below say little about solving.", remedy]
    texts = run.table(WRONG_EXAMPLES) if WRONG_EXAMPLES in run.tables else samples
    texts = texts if "completion" in texts else texts.iloc[:0]
    texts = texts.sort_values("reason", key=lambda reasons: ~reasons.isin(_UNANSWERED), kind="stable")
    for row in texts[texts["checkpoint"].isin(shares.index)].drop_duplicates("checkpoint").sort_index().itertuples():
        start, left_out, end = both_ends(row.completion, CHARACTERS_SHOWN)
        shown = json.dumps(f"{start}{' … ' * bool(left_out)}{end}", ensure_ascii=False)
        told.append(f"'{names[row.checkpoint]}' wrote {''.join(filter(str.isprintable, shown))}.")
    return " ".join(told)


def _caveats(run: Run) -> Iterator[str]:
    """What may make the numbers wrong."""
    if run.manifest.get("identical"):
        yield "The two checkpoints have identical weights."
    yield from conditions.implausible_samples(run)
    if (problems := run.manifest["problems"]["studied"]) < MIN_PROBLEMS:
        yield f"There are only {problems} problems. Nothing is concluded from fewer than {MIN_PROBLEMS}."
    if coverage.verified(run) and (unfinished := unknown.in_words(run)):
        yield f"{unfinished}. The numbers count them as not correct, and no conclusion rests on that."
    yield from dict.fromkeys(run.retired.values())
    if kind_of(run) == "scored":
        yield "The samples were drawn elsewhere, and compare fairly only if they had one prompt and temperature."
