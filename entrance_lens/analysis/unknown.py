"""Samples whose verdict is open: those that were cut off or not graded, and those that give several answers.

A conclusion must hold however they would have ended, and whichever answer counts.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from entrance_lens.analysis import coverage
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived
from entrance_lens.tasks.countdown.parser import UNGRADED, UNKNOWN
from entrance_lens.tasks.task import UNITS
from entrance_lens.tasks.text.answers import OTHER_RULE, AnswerRule

WHO = {BASE: "the base's", RL: "RL's"}
_PREFIX = "other_"
EACH_REASON, CHARACTERS = 3, 3000
WRONG_EXAMPLES = "wrong_examples"
"""A scored run's samples have no text, so it keeps these in a table of their own."""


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
    problems = samples["problem"].to_numpy()
    is_open_ended = coverage.is_a_count(run)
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
    """The run if those of this table's unknown samples that the query selects ended well, and if the rest did."""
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


def by_other_rule(samples: pd.DataFrame) -> pd.DataFrame:
    """The samples, with each column that has an `other_` twin replaced by it."""
    return samples.assign(**{name.removeprefix(_PREFIX): samples[name] for name in samples if name.startswith(_PREFIX)})


def without_other_rule(samples: pd.DataFrame) -> pd.DataFrame:
    """For samples that have been changed, which their verdicts under the other rule no longer fit."""
    return samples.drop(columns=[name for name in samples if name.startswith(_PREFIX)])


def other_rule(run: Run) -> AnswerRule:
    return OTHER_RULE[run.manifest.get("scored", {}).get("answer", "last")]


@derived
def under_other_rule(run: Run) -> Run | None:
    """None if that would change no sample."""
    samples = run.table("samples")
    if "other_correct" not in samples:
        return None
    other = by_other_rule(samples)
    is_same = all(other[column].equals(samples[column]) for column in ("correct", "canonical"))
    return None if is_same else run.with_tables({"samples": other})


def on_the_other_rule(run: Run) -> Iterator[str]:
    other = under_other_rule(run)
    if other and (changed := int((run.table("samples")["correct"] != other.table("samples")["correct"]).sum())):
        ours, theirs = (coverage.sampled(one, "pass", 1).mean() for one in (run, other))
        shifts = (
            f"from {ours[entry['label']]:.3f} to {theirs[entry['label']]:.3f} for '{entry['name']}'"
            for entry in run.manifest["checkpoints"]
            if ours[entry["label"]] != theirs[entry["label"]]
        )
        moves = f"go {', and '.join(shifts)}" if not ours.equals(theirs) else "stay as it is"
        yield (
            f"The {OTHER_RULE[other_rule(run)]} answer counts. With --answer {other_rule(run)}, {changed:,} "
            f"completions would be judged the other way, and pass@1 would {moves}."
        )


def both_ends(items: Sequence[Any], limit: int) -> tuple[Sequence[Any], int, Sequence[Any]]:
    """The start, how many items are left out, and the end.

    >>> both_ends("abcdefg", 4), both_ends("abc", 4)
    (('ab', 3, 'fg'), ('abc', 0, ''))
    """
    if len(items) <= limit:
        return items, 0, items[:0]
    return items[: limit // 2], len(items) - limit, items[len(items) - (limit - limit // 2) :]
