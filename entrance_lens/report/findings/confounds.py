"""All that a reader should know before trusting a run."""

import json
from collections.abc import Iterator

from entrance_lens.analysis.claims.caveats import caveats
from entrance_lens.analysis.claims.claims import verdicts
from entrance_lens.analysis.measures import arms, baselines, coverage, plausibility, unknown
from entrance_lens.analysis.statistics.intervals import MIN_PROBLEMS
from entrance_lens.report.examples import WRONG_EXAMPLES, both_ends
from entrance_lens.runs.control import control_run
from entrance_lens.runs.store import BASE, RL, Run, kind_of
from entrance_lens.tasks.countdown.parser import Reason

_UNANSWERED = (Reason.NO_ANSWER, Reason.SYNTAX, Reason.TOO_LARGE, Reason.TRUNCATED, Reason.OUT_OF_CONTEXT)
CHARACTERS_SHOWN = 160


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


def confounds(run: Run) -> Iterator[str]:
    """First what may make the numbers wrong, then what may confound them, and last what limits their meaning."""
    if run.manifest.get("identical"):
        yield "The two checkpoints have identical weights."
    yield from plausibility.warnings(run)
    if (problems := run.manifest["problems"]["studied"]) < MIN_PROBLEMS:
        yield f"There are only {problems} problems. Nothing is concluded from fewer than {MIN_PROBLEMS}."
    if coverage.verified(run) and (unfinished := unknown.in_words(run)):
        yield f"{unfinished}. The numbers count them as not correct, and no conclusion rests on that."
    judged = {name for name, found in verdicts(run).items() if found.contrasts}
    yield from (sentence for sentence, claims in caveats(run).items() if judged.intersection(claims))
    yield from dict.fromkeys(run.retired.values())
    if kind_of(run) == "scored":
        yield "The samples were drawn elsewhere, and compare fairly only if they had one prompt and temperature."
    yield from _on_meaning(run)
    yield "The intervals allow for other problems, and not for another training run."


def _on_meaning(run: Run) -> Iterator[str]:
    judged, control = verdicts(run), control_run(run)
    if judged["beyond_sharpening"].verdict == "contradicted":
        yield "RL's change at the entrance is mostly a lower temperature's, so it may say little about rewards."
    if judged["late_layers"].verdict != "supported" or "blend" not in arms.kinds(run):
        return
    if control and verdicts(control)["late_layers"].verdict == "supported":
        yield "The claim holds as well for a control that was only made more confident, with no reward."
    leads = baselines.leads(run).items()
    if better := [name for name, lead in leads if lead.n >= MIN_PROBLEMS and lead.high < 0]:
        yield f"At the late blend's accuracy or more, {' and '.join(better)} can restore more than it does."
    if not control:
        yield "Making a model more confident, with no reward at all, can give the same map. Add --control to test that."
