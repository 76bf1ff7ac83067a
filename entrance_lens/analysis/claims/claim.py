"""What a claim is. The built-in ones and the user's are values of the same class."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace

import pandas as pd

from entrance_lens.analysis.claims.verdicts import Verdict, decide
from entrance_lens.errors import InputError
from entrance_lens.runs.store import Run, kind_of
from entrance_lens.user_code import require_plain_name


@dataclass(frozen=True)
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
    rule: str
    """The claim in words."""
    contrasts: Callable[[Run], Mapping[str, pd.Series]]
    _: KW_ONLY
    probe: str = "samples"
    """The one whose tables it reads. Without it the claim is `not_measured`."""
    unless: Callable[[Run], str | Verdict | None] = lambda run: None
    """Why it does not apply to a run, or None if it does."""
    doubt: Callable[[Run], str | None] = lambda run: None
    """Why the contrasts might hold in this run although the claim is false. Support then becomes `inconclusive`."""
    figure: str = ""
    """The figure that shows it. By default, its contrasts get one of their own."""

    def __post_init__(self) -> None:
        require_plain_name(self.name, "claim")

    def judge(self, run: Run) -> Verdict:
        if kind_of(run) == "scored" and self.probe != "samples":
            return Verdict("not_applicable", reason="It needs the checkpoints' weights.")
        if excuse := self.unless(run):
            return excuse if isinstance(excuse, Verdict) else Verdict("not_applicable", reason=excuse)
        if self.probe not in run.manifest["study"]["probes"]:
            return Verdict("not_measured", reason=f"It needs the probe '{self.probe}'.")
        contrasts = self.contrasts(run)
        if not isinstance(contrasts, Mapping) or not contrasts:
            raise InputError(f"The contrasts of the claim '{self.name}' must be a dict of values by problem.")
        problems = run.table("samples")["problem"].unique()
        for name, values in contrasts.items():
            if not (isinstance(values, pd.Series) and values.index.is_unique and values.index.isin(problems).all()):
                raise InputError(
                    f"The contrast '{name}' must be a pandas Series with one value for each problem, indexed by "
                    "problem. A problem's samples are not independent, so average them first."
                )
        found = decide(contrasts, run.manifest["problems"]["studied"])
        doubt = self.doubt(run) if found.verdict == "supported" else None
        return replace(found, verdict="inconclusive", reason=doubt) if doubt else found
