"""The one thing that a reader should most know before trusting a run. The others are among its findings."""

from collections.abc import Iterator

from entrance_lens.analysis.claims.caveats import NOTABLE, caveats
from entrance_lens.analysis.claims.claims import verdicts
from entrance_lens.analysis.measures import answer_rules, arms, baselines, plausibility
from entrance_lens.analysis.statistics.intervals import MIN_PROBLEMS
from entrance_lens.runs.control import control_run
from entrance_lens.runs.store import Run, kind_of
from entrance_lens.tasks.countdown.parser import UNGRADED


def strongest_caveat(run: Run) -> str:
    return next(_caveats(run))


def _caveats(run: Run) -> Iterator[str]:
    """First what may make the numbers wrong, then what may confound them, and last what limits their meaning."""
    samples, problems = run.table("samples"), run.manifest["problems"]["studied"]
    if run.manifest.get("identical"):
        yield "The two checkpoints have identical weights."
    yield from plausibility.warnings(run)
    if problems < MIN_PROBLEMS:
        yield f"There are only {problems} problems. Nothing is concluded from fewer than {MIN_PROBLEMS}."
    if (ungraded := samples["reason"].isin(UNGRADED).mean()) >= NOTABLE:
        yield f"The grader failed on {ungraded:.0%} of the samples, and they count as not correct."
    if any(sentence.startswith(answer_rules.DEPENDS) for sentence in answer_rules.sentences(run)):
        yield "Many samples give several answers, and whether coverage falls depends on which one counts (--answer)."
    for sentence in caveats(run):
        if "cut off" in sentence:
            yield f"{sentence} With a higher length limit, the changes above could differ."
    if (truncated := samples["truncated"].mean()) >= 2 * NOTABLE:
        yield f"The length limit cuts off {truncated:.0%} of the samples, and they count as wrong."
    yield from run.retired.values()
    if kind_of(run) == "scored":
        yield (
            "The samples were drawn elsewhere. The comparison is fair only if both had the same prompt and temperature."
        )
    yield from _on_meaning(run)
    yield "This is one pair of checkpoints. The intervals allow for other problems, and not for another training run."


def _on_meaning(run: Run) -> Iterator[str]:
    judged, control = verdicts(run), control_run(run)
    if judged["beyond_sharpening"].verdict == "contradicted":
        yield (
            "RL's change at the entrance is mostly what a lower temperature gives, so it may say little about rewards."
        )
    if judged["late_layers"].verdict != "supported" or "blend" not in arms.kinds(run):
        return
    if control and verdicts(control)["late_layers"].verdict == "supported":
        yield "The claim holds as well for a control that was only made more confident, with no reward."
    for name, lead in baselines.leads(run).items():
        if lead.n >= MIN_PROBLEMS and lead.high < 0:
            yield (
                f"The late blend is not the best remedy: at the same accuracy or more, {name} restores "
                f"{-lead.estimate:.2f} more."
            )
    if not control:
        yield "Making a model more confident, with no reward at all, can give the same map. Add --control to test that."
