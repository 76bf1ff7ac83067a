"""Samples that were cut off or not graded are unknown. A conclusion must hold however they would have ended."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from entrance_lens.analysis.measures import coverage
from entrance_lens.runs.store import BASE, RL, Run, derived
from entrance_lens.tasks.countdown.parser import UNGRADED, UNKNOWN
from entrance_lens.tasks.task import UNITS

WHO = {BASE: "the base's", RL: "RL's"}


def flags(samples: pd.DataFrame) -> pd.Series:
    return samples["reason"].isin(UNKNOWN)


def in_words(run: Run) -> str | None:
    """Such as "3% of the base's samples and 25% of RL's are cut off", if there are any."""
    samples = run.table("samples").query(f"checkpoint in {list(WHO)}")
    if not (is_unknown := flags(samples)).any():
        return None
    ungraded = samples["reason"].isin(UNGRADED)
    fates = [fate for fate, found in (("cut off", is_unknown & ~ungraded), ("not graded", ungraded)) if found.any()]
    shares = is_unknown.groupby(samples["checkpoint"]).mean()
    parts = [f"{shares[label]:.1%} of {whose} samples" for label, whose in WHO.items() if shares.get(label)]
    return f"{' and '.join(parts)} are {' or '.join(fates)}"


def ending_correctly(run: Run, samples: pd.DataFrame, chosen: pd.Series, *, rarest: bool = True) -> pd.DataFrame:
    """The samples, with each chosen unknown one ending in the solution that its model has found least, or most."""
    ends_well = (chosen & flags(samples)).to_numpy()
    samples = samples.assign(correct=samples["correct"] | ends_well, reason=samples["reason"].mask(ends_well))
    if not coverage.enumerated(run):
        return samples
    models = [column for column in ("checkpoint", "kind", "window", "value") if column in samples]
    groups = [rows for rows in samples.groupby([*models, "problem"]).indices.values() if ends_well[rows].any()]
    problems, is_open_ended = samples["problem"].to_numpy(), coverage.is_a_count(run)
    for unit in UNITS:
        listed = run.table("solutions").query(f"{unit} != ''").groupby("problem")[unit].unique()
        labels = samples[unit].fillna("").to_numpy(object, copy=True)
        for rows in groups:
            hits = Counter(labels[rows])
            for row in rows[ends_well[rows]]:
                known = [*listed.get(problems[row], ()), *[f"a new one, {row}"] * is_open_ended]
                labels[row] = (min if rarest else max)(known, key=hits.__getitem__, default="")
                hits[labels[row]] += 1
        samples[unit] = pd.Series(labels, samples.index, "string").replace("", pd.NA)
    return samples


@derived
def at_best(run: Run, label: str, rarest: bool = True) -> Run:
    """The run if this checkpoint's unknown samples all ended correctly, and the other's did not."""
    samples = run.table("samples")
    chosen = samples["checkpoint"] == label
    if not (chosen & flags(samples)).any():
        return run
    ended = ending_correctly(run, samples, chosen, rarest=rarest)
    return run.with_tables({"samples": ended}, without=["unit_probabilities"])


def extremes(run: Run, table: str, favoured: str) -> Iterator[Run]:
    """The run if the unknown samples of this table that the query `favoured` selects ended well, and if the rest did."""
    if table not in run.tables or not flags(samples := run.table(table)).any():
        return
    selected = pd.Series(samples.index.isin(samples.query(favoured).index), samples.index)
    for chosen in (selected, ~selected):
        tables = {table: ending_correctly(run, samples, chosen)}
        if table == "arm_samples":
            tables["arms"] = _measured_again(run, tables[table], changed=chosen & flags(samples))
        if table == "forced_samples":
            tables[table] = tables[table].assign(
                family=samples["family"].mask(chosen & flags(samples), samples["forced"])
            )
        yield run.with_tables(tables)


def _measured_again(run: Run, samples: pd.DataFrame, changed: pd.Series) -> pd.DataFrame:
    keys = ["kind", "window", "value"]
    in_changed_arms = samples[changed.groupby([samples[key] for key in keys]).transform("any")]
    again = [
        coverage.at_all_samples(of_arm, coverage.solutions(run))
        .reset_index()
        .assign(**dict(zip(keys, arm, strict=True)))
        for arm, of_arm in in_changed_arms.groupby(keys)
    ]
    return pd.concat([*again, run.table("arms")], ignore_index=True).drop_duplicates([*keys, "problem"])
