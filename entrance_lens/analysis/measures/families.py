"""Access against execution: which of them carries the loss, and what is left inside the families that RL avoids."""

import pandas as pd

from entrance_lens.analysis.measures import coverage
from entrance_lens.analysis.naming import is_free
from entrance_lens.analysis.statistics.estimators import predicted_found
from entrance_lens.runs.store import BASE, RL, Run, derived

LOW_ACCESS = 0.05
RATE_NAMES = {
    "rl_free": "RL, not forced",
    "rl_forced": "RL, forced",
    "base_forced": "base, forced",
    "rl_frequent": "RL, forced into its frequent families",
    "chance": "chance",
}


def entrance_unit(run: Run) -> str:
    """What the claims about the entrance count: the paper's families, unless free text is studied by its spellings."""
    return "canonical" if is_free(run) and run.manifest["study"]["unit"] == "canonical" else "family"


@derived
def feasible(run: Run) -> pd.DataFrame:
    """[(problem, family), (measure, checkpoint)]."""
    table = run.table("access")
    columns = ["access", "access_no_top_p", "execution"]
    return table[table["feasible"]].pivot(index=["problem", "family"], columns="checkpoint", values=columns).fillna(0)


@derived
def loss_split(run: Run) -> pd.DataFrame:
    """[problem, part]: the gap in coverage, with a two-factor Shapley split into `access` and `execution`.

    A finite format gives predicted family coverage. Free reasoning gives sampled coverage in the `entrance_unit`, from
    each checkpoint's samples up to the end of the entrance, finished by either checkpoint. A sample with no entrance
    belongs to neither factor. So the split is made at equal numbers of samples with one, and the rest of the gap is
    the part `no entrance`.
    """
    if "crossed_samples" in run.tables:
        covered, gap = _sampled, coverage.gap(coverage.sampled(run, entrance_unit(run)))
    else:
        covered, gap = _predicted, _predicted(run, BASE, BASE, equal=False) - _predicted(run, RL, RL, equal=False)
    whole = covered(run, BASE, BASE) - covered(run, RL, RL)
    crossed = covered(run, BASE, RL) - covered(run, RL, BASE)
    parts = pd.DataFrame({"access": (whole + crossed) / 2, "execution": (whole - crossed) / 2})
    parts = parts.reindex(gap.index, fill_value=0.0)
    return parts.assign(**{"no entrance": gap - parts["access"] - parts["execution"]})


def _predicted(run: Run, access: str, execution: str, *, equal: bool = True) -> pd.Series:
    chance = feasible(run)["access", access] * feasible(run)["execution", execution]
    if equal:
        opens = run.table("access").pivot_table("access", "problem", "checkpoint", "sum")[[BASE, RL]]
        chance = chance.mul((opens.min(axis=1) / opens[access]).fillna(0), level="problem")
    return predicted_found(chance, run.manifest["study"]["samples"]).groupby("problem").mean()


def _sampled(run: Run, access: str, execution: str) -> pd.Series:
    """A problem in which one checkpoint writes no entrance at all has no value."""
    opened = run.table("samples").dropna(subset="entrance")
    counts = opened.groupby(["problem", "checkpoint"]).size().unstack().reindex(columns=[BASE, RL]).fillna(0)
    samples = run.table("samples" if access == execution else "crossed_samples").query("checkpoint == @execution")
    samples = samples.merge(opened.loc[opened["checkpoint"] == access, ["problem", "sample"]])
    if samples.empty:
        return pd.Series(dtype=float)
    curves = coverage.coverage_curves(samples, run.table("solutions"))
    at_the_fewer = curves[curves["k"] == curves["problem"].map(counts.min(axis=1))]
    return at_the_fewer.set_index("problem")[entrance_unit(run)]


@derived
def low_access(run: Run) -> pd.DataFrame:
    """For each problem that has any, means over the families with under 5% of RL's access to feasible ones.

    Access comes from teacher forcing, so choosing by it borrows no noise from the execution that is then judged.
    `rl_frequent` is RL's execution in the problem's other families. Chance is that of one attempt, so in free reasoning
    a forced sample counts only if it succeeds with no retry.
    """
    table = feasible(run)
    access, execution = table["access_no_top_p", RL], _first_attempts(run)
    low = access < LOW_ACCESS * access.groupby("problem").transform("sum")
    rates = {
        "rl_free": table["access", RL] * execution[RL],
        "rl_forced": execution[RL],
        "base_forced": execution[BASE],
        "chance": run.table("families").set_index(["problem", "family"])["chance"].reindex(table.index),
    }
    means = pd.DataFrame(rates)[low].groupby("problem").mean()
    return means.assign(rl_frequent=execution.loc[~low, RL].groupby("problem").mean().reindex(means.index))


def _first_attempts(run: Run) -> pd.DataFrame:
    """[(problem, family), checkpoint]: execution, without the successes that took a retry."""
    if "forced_samples" not in run.tables:
        return feasible(run)["execution"]
    forced = run.table("forced_samples")
    at_once = (forced["family"] == forced["forced"]).fillna(False).astype(bool) & (forced["retries"] == 0)
    rates = at_once.groupby([forced["problem"], forced["forced"].rename("family"), forced["checkpoint"]]).mean()
    return rates.unstack().reindex(feasible(run).index).fillna(0)
