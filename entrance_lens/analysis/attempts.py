"""What the samples show of how they begin and retry."""

import pandas as pd

from entrance_lens.analysis import coverage
from entrance_lens.analysis.coverage import sampled
from entrance_lens.analysis.groups import POSITION_NAMES, position_of
from entrance_lens.analysis.judgement import as_it_stands, change_in_words
from entrance_lens.analysis.naming import is_free, labels_by_pattern
from entrance_lens.analysis.unknown import without_other_rule
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived
from entrance_lens.stats.estimators import label_entropies, plug_in_entropy
from entrance_lens.stats.intervals import Estimate, ratio
from entrance_lens.tasks.roles import Role

EXAMPLES_SHOWN = 3
"""Of each checkpoint's samples of a problem, in the report."""
TAKEN, GIVEN_UP = 0.05, 0.25
"""RL gave up an opening if the base gives it at least the first probability, and RL the second share of it or less."""


@derived
def exact_entropy(run: Run) -> pd.DataFrame:
    """[problem, checkpoint]: entropy over all well-formed openings, from teacher forcing without top-p."""
    return run.table("access").groupby(["problem", "checkpoint"])["access_no_top_p"].agg(plug_in_entropy).unstack()


@derived
def label_entropy(run: Run) -> pd.DataFrame:
    """Keyed by checkpoint and problem: entropy of the first calculations of all samples, and of the correct ones."""
    samples = run.table("samples")
    keys = ["checkpoint", "problem"]
    among_correct = label_entropies(samples[samples["correct"]], keys, "first_calculation")["corrected"]
    return label_entropies(samples, keys, "first_calculation").assign(among_correct=among_correct).reset_index()


def share_without(run: Run) -> pd.Series:
    """By checkpoint, the share of its samples in which no entrance is found."""
    samples = run.table("samples")
    return samples["entrance"].isna().groupby(samples["checkpoint"]).mean()


def note_on_missing(run: Run) -> str:
    """For a figure of the entrance, which leaves out the samples that have none."""
    shares = share_without(run)
    least = f"{shares.min():.0%}"
    most = f"{shares.max():.0%}"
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


@derived
def token_shares(run: Run) -> dict[str, dict[str, Estimate]]:
    """By checkpoint and kind of position. There are none for a stored run whose roles were told in hindsight."""
    if "entropy" not in run.tables or not is_free(run):
        return {}
    table = run.table("entropy")
    if (table["role"] == Role.OTHER).any() and not labels_by_pattern(run):
        return {}
    table = table.assign(position=table["role"].map(position_of))
    counts = table.pivot_table("tokens", ["checkpoint", "problem"], "position", "sum", fill_value=0)
    positions = [position for position in POSITION_NAMES if position in counts]
    return {
        label: {position: ratio(counts.loc[label, position], counts.loc[label].sum(axis=1)) for position in positions}
        for label in table["checkpoint"].unique()
    }


def has_retries(run: Run) -> bool:
    samples = run.table("samples")
    return coverage.enumerated(run) and is_free(run) and "retries" in samples and bool(samples["retries"].any())


@derived
def first_attempts(run: Run) -> Run:
    """The run if a sample that retried had stopped, and so failed."""
    samples = run.table("samples")
    at_once = samples["retries"] == 0
    kept = samples.assign(correct=samples["correct"] & at_once, reason=samples["reason"].where(at_once, "retried"))
    return run.with_tables({"samples": without_other_rule(kept)})


def entrance_unit(run: Run) -> str:
    """What the claims about the entrance count: the paper's families, unless free text is studied by its spellings."""
    return "canonical" if is_free(run) and run.manifest["study"]["unit"] == "canonical" else "family"


@derived
def habits(run: Run) -> pd.DataFrame:
    """[(checkpoint, problem), measure], from the samples.

    A correct trace has switched if its solution is not one that its entrance can write.
    """
    samples = run.table("samples")
    measures = {"preamble_tokens": samples["entrance_step"].astype(float), "retry_rate": samples["retries"] > 0}
    if "families" in run.tables:
        measures["switch_rate"] = samples["family"].isna().astype(float).where(samples["correct"])
    return pd.DataFrame(measures).groupby([samples["checkpoint"], samples["problem"]]).mean()


def entrance_change_in_words(run: Run, name: str, values: pd.DataFrame) -> str:
    """A measure of the entrance leaves out the samples that have none, so their share stands beside it."""
    missing = share_without(run)
    return (
        f"{change_in_words(name, as_it_stands(values))} No entrance is found in {missing[BASE]:.1%} of the "
        f"base's samples, and in {missing[RL]:.1%} of RL's."
    )
