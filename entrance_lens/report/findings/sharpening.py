"""What mere sharpening would give, in plain sentences."""

from collections.abc import Iterator

from entrance_lens.analysis.claims.claims import verdicts, wording
from entrance_lens.analysis.maps import against_control
from entrance_lens.analysis.maps.outcomes import COVERAGE, PASS_AT_K
from entrance_lens.analysis.measures import arms, baselines, judgement, sharpening
from entrance_lens.analysis.naming import outcome_name
from entrance_lens.analysis.statistics.intervals import MIN_PROBLEMS, Estimate
from entrance_lens.runs.control import control_run
from entrance_lens.runs.store import Run


def sharpening_findings(run: Run) -> Iterator[str]:
    if sharpening.is_measured(run) and verdicts(run)["beyond_sharpening"].contrasts:
        yield _of_temperature(run)
    if control := control_run(run):
        yield from _of_control(run, control)
    if "blend" in arms.kinds(run) and verdicts(run)["late_layers"].contrasts:
        yield from better_remedies(run)


def _of_temperature(run: Run) -> str:
    found, best = sharpening.explained(run), sharpening.best_temperature(run)
    at_an_end = ", the last that was tried" if sharpening.is_at_an_end(run) else ""
    told = (
        f"The base fits RL's entrance best at temperature {best:.2g}{at_an_end}. That explains "
        f"{found['entrance_explained']:.0%} of the change there"
    )
    if "loss_explained" in found and found["loss_explained"].low <= found["loss_explained"].high:
        told += f", and {found['loss_explained']:.0%} of the lost {wording(run)['measure']}"
    return f"{told}. RL's favourite opening differs from the base's in {found['new_favourite']:.0%} of the problems."


def _of_control(run: Run, control: Run) -> Iterator[str]:
    maps = against_control.maps(run)
    if outcome := next((name for name in (COVERAGE, PASS_AT_K) if name in maps), None):
        found = maps[outcome]
        told = (
            f"The gap in {outcome_name(run, outcome)}, base minus each, is {found.gap.control:+.3f} for the reward-free control, and "
            f"{found.gap.rl:+.3f} for RL."
        )
        differing = [
            f"{name}, {own.rl.estimate:.0%} for RL against {own.control.estimate:.0%} ({own.difference:+.0%})"
            for name, own in found.shares.items()
            if own.difference.excludes_zero
        ]
        if not found.shares:
            yield f"{told} They are not both established, so their shares are not compared."
        elif differing:
            yield f"{told} Its share differs between them in: {'; '.join(differing)}."
        else:
            yield f"{told} No group of layers or span of positions has a clearly different share of it."
    else:
        yield f"The reward-free control has a gap of {judgement.loss(control).gap:+.3f}. There is no map to compare."
    theirs = verdicts(control)
    shared = [name for name, own in verdicts(run).items() if own.verdict == theirs[name].verdict == "supported"]
    if shared:
        yield f"These claims are supported for the control too, so they need no reward: {', '.join(shared)}."


def better_remedies(run: Run) -> Iterator[str]:
    """A supported `late_layers` says that late blocks beat other blocks. Something simpler may beat them all."""
    for name, lead in baselines.leads(run).items():
        if lead.n >= MIN_PROBLEMS and lead.high < 0:
            ahead = Estimate(-lead.estimate, -lead.high, -lead.low, lead.n)
            yield f"At the late blend's pass@1 or above, {name} has more {wording(run)['measure']}: {ahead:+.3f}."
