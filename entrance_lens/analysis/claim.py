"""What a claim is, and how its contrasts become a verdict that can say no."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

import pandas as pd
from numpy.typing import ArrayLike

from entrance_lens.analysis import unknown
from entrance_lens.errors import InputError
from entrance_lens.runs.store import Run, derived, kind_of
from entrance_lens.stats.contrasts import LEVEL, tested
from entrance_lens.stats.intervals import MIN_PROBLEMS, UNDEFINED, Z_95, Z_POWER_80, Estimate, mean
from entrance_lens.user_code import require_plain_name

Answer = Literal["supported", "contradicted", "inconclusive", "not_applicable", "not_measured"]
ANSWERS = {
    "supported": "yes",
    "contradicted": "no",
    "inconclusive": "unclear",
    "not_applicable": "does not apply",
    "not_measured": "not measured",
}
Effects = Mapping[str, Estimate]
Contrasts = dict[str, pd.Series]


@dataclass(frozen=True)
class Verdict:
    verdict: Answer
    contrast: str = ""
    """The contrast that decides it: the one least in the claim's favour."""
    effect: Estimate = UNDEFINED
    contrasts: dict[str, Estimate] = field(default_factory=dict)
    reason: str = ""
    problems_to_settle: int | None = None
    p_values: dict[str, float] = field(default_factory=dict)
    """Of each contrast's sign-flip test."""


def decide(contrasts: Mapping[str, ArrayLike], studied: int) -> Verdict:
    """Supported if every contrast is clearly above zero, and contradicted if one is clearly below.

    Each contrast has one value for each problem that judges it, out of the `studied` problems.
    """
    tests = {name: tested(values) for name, values in contrasts.items()}
    found = {name: test.estimate for name, test in tests.items()}
    judges = min(estimate.n for estimate in found.values())
    below = [name for name, test in tests.items() if test.below]
    unclear = [name for name, test in tests.items() if not test.above]
    weakest = min(below or unclear or found, key=lambda name: found[name].low)
    p_values = {name: test.p_value for name, test in tests.items()}
    verdict = Verdict("inconclusive", weakest, found[weakest], found, p_values=p_values)
    if judges >= MIN_PROBLEMS and (below or not unclear):
        return replace(verdict, verdict="contradicted" if below else "supported")

    if judges < MIN_PROBLEMS:
        reason = f"It needs {MIN_PROBLEMS} problems to judge it, and has {judges}."
    elif all(found[name].excludes_zero for name in unclear):
        chance = f"A sign-flip test gives p = {p_values[weakest]:.2g}, and it needs {LEVEL:g}"
        return replace(verdict, reason=f"{chance}: too few problems carry the effect.")
    else:
        reason = "An interval includes zero."
    needed = _problems_to_settle(list(found.values())) * studied / max(judges, 1)
    if not math.isfinite(needed):
        return replace(verdict, reason=f"{reason} No number of problems can be estimated.")
    needed = int(float(f"{needed * 1.05:.2g}"))
    reason += f" If the effects are as estimated, about {needed:,} problems would settle it."
    return replace(verdict, reason=reason, problems_to_settle=needed)


def _problems_to_settle(estimates: list[Estimate]) -> float:
    """For 80% power: one negative contrast settles a claim, and otherwise all of them must."""

    def needed(estimate: Estimate) -> float:
        if not estimate.estimate or math.isnan(estimate.low):
            return math.inf
        reach = estimate.estimate - estimate.low if estimate.estimate > 0 else estimate.high - estimate.estimate
        return estimate.n * (reach * (Z_95 + Z_POWER_80) / Z_95 / estimate.estimate) ** 2

    negative = [estimate for estimate in estimates if estimate.estimate < 0]
    return max(MIN_PROBLEMS, min(map(needed, negative)) if negative else max(map(needed, estimates)))


Words = str | Callable[[Run], str]


@dataclass(frozen=True, eq=False)
class Claim:
    """A statement that a run can support or contradict.

    `contrasts` gives, by name, one value for each problem. The claim is supported if every contrast is clearly
    above zero, by its interval and a sign-flip test, and contradicted if one is clearly below.

    Args:
        name: Letters, digits and underscores.
        contrasts: From a finished run, a dict of pandas Series that are indexed by problem.

    Example:
        def shorter(run):
            tokens = run.table("samples").groupby(["problem", "checkpoint"])["tokens"].mean().unstack()
            return {"tokens, base minus RL": tokens["base"] - tokens["rl"]}

        compare(base, rl, out="runs/mine", claims=[Claim("rl_is_shorter", "RL writes fewer tokens.", shorter)])
    """

    name: str
    rule: Words
    """The claim in words, or a function from the run to those."""
    contrasts: Callable[[Run], Mapping[str, pd.Series]]
    _: KW_ONLY
    probe: str = "samples"
    """The one whose tables it reads. Without it the claim is `not_measured`."""
    unless: Callable[[Run], str | Verdict | None] = lambda run: None
    """Why it does not apply to a run, or None if it does."""
    doubt: Callable[[Run], str | None] = lambda run: None
    """Why the contrasts might hold in this run although the claim is false. Support then becomes `inconclusive`."""
    unsure: Callable[[Run], str | None] = lambda run: None
    """Why this run can give neither a yes nor a no."""
    rests_on: tuple[str, str] | None = None
    """A table of samples, and a query for those whose success favours it. A verdict must hold however they end."""
    figure: str = ""
    """The figure that shows it. By default, its contrasts get one of their own."""
    question: Words = ""
    """The claim as the report asks it. By default, its rule."""
    effects: Callable[[Run], Effects] | None = None
    """The plain quantities that stand beside its answer, the main one first. By default, its contrasts."""
    beside: Callable[[Run], Effects] = lambda run: {}
    """Further estimates, which decide nothing."""
    caveats: Callable[[Run], Iterable[str]] = lambda run: ()
    """Sentences on what may confound it, which decide nothing."""

    def __post_init__(self) -> None:
        require_plain_name(self.name, "claim")

    def judge(self, run: Run) -> Verdict:
        return _verdict_on(run, self)


@derived
def _verdict_on(run: Run, claim: Claim) -> Verdict:
    if kind_of(run) == "scored" and claim.probe != "samples":
        return Verdict("not_applicable", reason="It needs the checkpoints' weights.")
    if excuse := claim.unless(run):
        return excuse if isinstance(excuse, Verdict) else Verdict("not_applicable", reason=excuse)
    if claim.probe not in run.manifest["study"]["probes"]:
        return Verdict("not_measured", reason=f"It needs the probe '{claim.probe}'.")
    found = decide(_checked_contrasts(run, claim), run.manifest["problems"]["studied"])
    if found.verdict == "inconclusive":
        return found
    doubt = claim.doubt(run) if found.verdict == "supported" else None
    doubt = doubt or claim.unsure(run) or _if_unknown_samples_decide(run, claim, found)
    return replace(found, verdict="inconclusive", reason=doubt) if doubt else found


def _checked_contrasts(run: Run, claim: Claim) -> Mapping[str, pd.Series]:
    """A NaN leaves its problem out. An infinity would leave no mean."""
    contrasts = claim.contrasts(run)
    if not isinstance(contrasts, Mapping) or not contrasts:
        raise InputError(f"The contrasts of the claim '{claim.name}' must be a dict of values by problem.")
    problems = run.table("samples")["problem"].unique()
    for name, values in contrasts.items():
        if not (isinstance(values, pd.Series) and values.index.is_unique and values.index.isin(problems).all()):
            raise InputError(
                f"The contrast '{name}' must be a pandas Series with one value for each problem, indexed by "
                "problem. A problem's samples are not independent, so average them first."
            )
        if values.isin([math.inf, -math.inf]).any():
            raise InputError(
                f"The contrast '{name}' of the claim '{claim.name}' is infinite for some problems. "
                "Give those a finite value, or NaN to leave them out."
            )
    return contrasts


def _if_unknown_samples_decide(run: Run, claim: Claim, found: Verdict) -> str | None:
    if not claim.rests_on:
        return None
    table, favoured = claim.rests_on
    for supposed in unknown.extremes(run, table, favoured):
        if decide(claim.contrasts(supposed), run.manifest["problems"]["studied"]).verdict != found.verdict:
            share = unknown.flags(run.table(table)).mean()
            return f"{share:.1%} of the samples behind it are cut off or not graded, and how they end could change it."
    return None


def means_of(values: Mapping[str, pd.Series]) -> Effects:
    return {name: mean(by_problem) for name, by_problem in values.items()}
