"""What the samples would give if the first answer counted in place of the last, or the other way round."""

from collections.abc import Iterator

import pandas as pd

from entrance_lens.analysis.measures import coverage
from entrance_lens.runs.store import Run, derived
from entrance_lens.tasks.text.answers import OTHER_RULE, AnswerRule

_PREFIX = "other_"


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


def sentences(run: Run) -> Iterator[str]:
    other = under_other_rule(run)
    if other and (changed := int((run.table("samples")["correct"] != other.table("samples")["correct"]).sum())):
        ours, theirs = (coverage.sampled(one, "pass", 1).mean() for one in (run, other))
        shifts = (
            f"from {ours[entry['label']]:.3f} to {theirs[entry['label']]:.3f} for '{entry['name']}'"
            for entry in run.manifest["checkpoints"]
        )
        yield (
            f"The {OTHER_RULE[other_rule(run)]} answer counts. With --answer {other_rule(run)}, {changed:,} "
            f"completions would be judged the other way, and pass@1 would go {', and '.join(shifts)}."
        )
