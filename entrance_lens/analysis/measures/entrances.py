"""Per-problem measures of the entrance: its entropy, where its probability goes, and the likelihood shift."""

import pandas as pd

from entrance_lens.analysis.measures.answer_rules import without_other_rule
from entrance_lens.analysis.measures.coverage import sampled
from entrance_lens.analysis.statistics.estimators import label_entropies, plug_in_entropy
from entrance_lens.analysis.statistics.intervals import Estimate, ratio
from entrance_lens.runs.store import BASE, RL, Run, derived
from entrance_lens.tasks.roles import ENTRANCE, LATER_CHOICES, Role


@derived
def exact_entropy(run: Run) -> pd.DataFrame:
    """[problem, checkpoint]: entropy over all well-formed openings, from teacher forcing without top-p."""
    return run.table("access").groupby(["problem", "checkpoint"])["access_no_top_p"].agg(plug_in_entropy).unstack()


@derived
def label_entropy(run: Run) -> pd.DataFrame:
    """Keyed by checkpoint and problem: entropy of the first calculations of all samples, and of the correct ones."""
    samples, keys = run.table("samples"), ["checkpoint", "problem"]
    among_correct = label_entropies(samples[samples["correct"]], keys, "first_calculation")["corrected"]
    return label_entropies(samples, keys, "first_calculation").assign(among_correct=among_correct).reset_index()


def entrance_mass(run: Run) -> pd.DataFrame:
    """Keyed by checkpoint and problem: the probability of a feasible opening, an infeasible one, or other text."""
    mass = run.table("access").pivot_table("access", ["checkpoint", "problem"], "feasible", "sum", fill_value=0)
    mass = mass.reindex(columns=[True, False], fill_value=0).set_axis(["feasible", "infeasible"], axis=1)
    return mass.assign(other_text=(1 - mass.sum(axis=1)).clip(lower=0)).reset_index()


@derived
def shift(run: Run) -> pd.DataFrame:
    """Keyed by problem, step and role: tokens per solution, and RL minus base NLL summed over them."""
    table = run.table("likelihood").set_index(["checkpoint", "problem", "step", "role"]).sort_index()
    return table.loc[RL].assign(shift=table.loc[RL, "nll"] - table.loc[BASE, "nll"]).drop(columns="nll").reset_index()


def shift_by_group(run: Run) -> pd.DataFrame:
    """[problem, (`shift` or `per_token`, group)] for the entrance and for sets of later tokens."""
    table = shift(run)
    groups = {
        "entrance": table["role"].isin(ENTRANCE),
        "later_choices": table["role"].isin(LATER_CHOICES),
        "second_opening": table["role"] == Role.SECOND_OPENING,
        "first_retry": table["role"] == Role.RETRY,
        "all_later": ~table["role"].isin([*ENTRANCE, Role.RETRY]),
    }
    columns = pd.MultiIndex.from_product([["shift", "per_token"], list(groups)])
    sums = pd.concat({name: table[rows].groupby("problem")[["shift", "tokens"]].sum() for name, rows in groups.items()})
    return sums.assign(per_token=sums["shift"] / sums["tokens"]).unstack(0).reindex(columns=columns)


def shift_ratios(run: Run) -> dict[str, Estimate]:
    table = shift_by_group(run)
    per_token, summed = table["per_token"], table["shift"]
    retry = ratio(per_token["entrance"], per_token["first_retry"])
    return {
        "per_token_against_all_later": ratio(per_token["entrance"], per_token["all_later"]),
        "summed_against_all_later": ratio(summed["entrance"], summed["all_later"]),
        "per_token_against_later_choices": ratio(per_token["entrance"], per_token["later_choices"]),
        "per_token_against_second_opening": ratio(per_token["entrance"], per_token["second_opening"]),
    } | ({"per_token_against_first_retry": retry} if retry.n else {})


def share_without(run: Run) -> pd.Series:
    """By checkpoint, the share of its samples in which no entrance is found."""
    samples = run.table("samples")
    return samples["entrance"].isna().groupby(samples["checkpoint"]).mean()


def note_on_missing(run: Run) -> str:
    """For a figure of the entrance, which leaves out the samples that have none."""
    shares = share_without(run)
    least, most = f"{shares.min():.0%}", f"{shares.max():.0%}"
    return f"; no entrance in {least if least == most else f'{least} to {most}'} of a checkpoint's samples"


def has_solving_openings(run: Run) -> bool:
    samples = run.table("samples")
    return "solutions" in run.tables and "solving_opening" in samples and bool(samples["solving_opening"].notna().any())


@derived
def by_solving_attempt(run: Run) -> Run:
    """The run with each sample's family taken from the opening of the attempt that succeeds, and not of the first."""
    samples = run.table("samples").assign(family=lambda table: table["solving_opening"])
    return run.with_tables({"samples": without_other_rule(samples)})


def solving_family_coverage(run: Run) -> pd.DataFrame:
    """[problem, checkpoint]."""
    return sampled(by_solving_attempt(run), "family")
