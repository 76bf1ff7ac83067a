"""How samples divide into attempts: each role's share of the tokens, and what first attempts alone find."""

import pandas as pd

from entrance_lens.analysis.maps.groups import POSITION_NAMES, position_of
from entrance_lens.analysis.measures import coverage
from entrance_lens.analysis.measures.answer_rules import without_other_rule
from entrance_lens.analysis.naming import is_free, labels_by_pattern
from entrance_lens.analysis.statistics.intervals import Estimate, ratio
from entrance_lens.runs.store import Run, derived
from entrance_lens.tasks.roles import Role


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


def first_attempt_coverage(run: Run) -> pd.DataFrame:
    """[problem, checkpoint], in the study's unit."""
    return coverage.sampled(first_attempts(run), run.manifest["study"]["unit"])
