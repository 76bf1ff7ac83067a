"""Finished runs as one DataFrame: each checkpoint's outcomes, and their differences, paired by problem."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import pandas as pd

from entrance_lens.analysis import coverage
from entrance_lens.progress import say
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, joined
from entrance_lens.stats.intervals import MIN_PROBLEMS, mean, share

BASE_OWN = "base_own"
"""The base under a prompt of its own."""
FEW_CUT_OFF = 0.02


def table_of_runs(runs: Mapping[str, Run]) -> pd.DataFrame:
    """The base and each run's last checkpoint, by the run's name. A base that the runs read alike stands once."""
    bases = {name: _outcomes(run, BASE) for name, run in runs.items()}
    first, *others = bases.values()
    is_one_base = all(other.equals(first) for other in others)
    base_of = {name: BASE if is_one_base else f"{BASE} of {name}" for name in runs}
    if not is_one_base:
        say("note: The runs differ in their prompts, dtype or length limit, so each has a row for its own base.")
    subjects = {base_of[name]: bases[name] for name in runs} | {name: _outcomes(run, RL) for name, run in runs.items()}
    return _table(subjects, [*((base_of[name], name) for name in runs), *combinations(runs, 2)])


def table_of_prompts(pair: Run, base_alone: Run) -> pd.DataFrame:
    """On the problems that both formats can solve. Coverage is of the solutions that both can write."""
    own_samples = base_alone.table("samples").assign(checkpoint=BASE_OWN)
    pair_samples = pair.table("samples")
    shared = set(own_samples["problem"]) & set(pair_samples["problem"])
    studied = pair_samples["problem"].nunique()
    if len(shared) < studied:
        say(f"note: Only the {len(shared)} of {studied} problems that both formats can solve are compared.")
    samples = joined([own_samples, pair_samples])
    tables = {"samples": samples[samples["problem"].isin(shared)].reset_index(drop=True)}
    if coverage.enumerated(pair):
        tables["solutions"] = _solutions_of_both(pair, base_alone)
    together = pair.with_tables(tables)
    subjects = {label: _outcomes(together, label) for label in (BASE_OWN, BASE, RL)}
    return _table(subjects, [(BASE_OWN, RL), (BASE, RL), (BASE_OWN, BASE)])


def _solutions_of_both(first: Run, second: Run) -> pd.DataFrame:
    """Those that both list. Where only samples make them known, those that either found."""
    solutions = first.table("solutions")
    if not coverage.has_texts(first):
        return joined([solutions, second.table("solutions")]).drop_duplicates(["problem", "family", "canonical"])
    keys = ["problem", first.manifest["study"]["unit"]]
    return solutions.merge(second.table("solutions")[keys].drop_duplicates(), on=keys)


def _outcomes(run: Run, label: str) -> pd.DataFrame:
    """[problem, outcome], from one checkpoint's samples. A count of solutions has another name than a share."""
    measures = coverage.solving_outcomes(run) | ({} if coverage.enumerated(run) else {"entropy": "entropy"})
    outcomes = {name: coverage.sampled_outcome(run, measure)[label] for name, measure in measures.items()}
    samples = run.table("samples")
    for name in (coverage.LENGTH, coverage.CUT_OFF):
        outcomes[name] = coverage.by_problem(samples, coverage.sample_values(run, name, samples))[label]
    renamed = {coverage.COVERAGE: "solutions_found"} if coverage.is_a_count(run) else {}
    return pd.DataFrame(outcomes).rename(columns=renamed).rename_axis("problem")


def _table(subjects: Mapping[str, pd.DataFrame], pairs: Sequence[tuple[str, str]]) -> pd.DataFrame:
    """By outcome: each subject's mean over problems, and then the first of each pair minus the second."""
    differences = {f"{first} minus {second}": subjects[first] - subjects[second] for first, second in pairs}
    rows = [
        {"outcome": outcome, "of": name} | vars(estimator(values[outcome]))
        for outcome in dict.fromkeys(outcome for values in subjects.values() for outcome in values)
        for estimator, group in ((share, subjects), (mean, differences))
        for name, values in group.items()
        if outcome in values
    ]
    for name, values in subjects.items():
        cut_off = values[coverage.CUT_OFF].mean()
        if cut_off > FEW_CUT_OFF:
            say(
                f"note: {cut_off:.0%} of the samples of '{name}' are cut off, and a longer limit could change its rows."
            )
    if min(map(len, subjects.values())) < MIN_PROBLEMS:
        say(f"note: With fewer than {MIN_PROBLEMS} problems, draw no conclusion from an interval.")
    return pd.DataFrame(rows).set_index(["outcome", "of"])
