"""Which of the scored checkpoints is the base and which is RL, and how a long training log is divided into some."""

from collections.abc import Sequence

import pandas as pd

from entrance_lens.errors import InputError
from entrance_lens.runs.store import labels_for
from entrance_lens.tasks.files.completion_files import CompletionFiles
from entrance_lens.tasks.files.file_lists import base_by_name, in_stretches, in_training_order, step_of

MAX_CHECKPOINTS = 200
MOST_LOGGED_STEPS = 20
"""A log with more, whose steps have other problems, is pooled into stretches."""
STRETCHES = 10
NAMES_SHOWN = 12


def assign_checkpoints(
    samples: pd.DataFrame, source: CompletionFiles, base: str | None, rl: str | None
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The samples, numbered and with labels for their checkpoints' names; and by name the labels, in training order."""
    names = in_training_order(list(samples["checkpoint"].unique()))
    stretch_of = _stretches(samples, names, chosen=[name for name in (base, rl) if name])
    if stretch_of:
        samples = samples.assign(checkpoint=samples["checkpoint"].map(stretch_of))
        names = list(dict.fromkeys(stretch_of.values()))
        source.notes.append(f"The {len(stretch_of):,} steps are pooled into {len(names)} stretches of training.")
    _check_names(names, base, rl)
    are_told_by_their_files = len({tuple(files) for files in source.files_by_checkpoint.values()}) > 1
    if are_told_by_their_files and not base and not stretch_of:
        base = _base_among([name for name in names if name != rl])
    names.sort(key=lambda name: (name == rl, name != base))
    labels = dict(zip(names, labels_for(len(names)), strict=True))
    samples = samples.assign(checkpoint=samples["checkpoint"].map(labels).astype("str"))
    samples.insert(2, "sample", samples.groupby(["checkpoint", "problem"], sort=False).cumcount())
    return samples, labels


def _stretches(samples: pd.DataFrame, names: Sequence[str], chosen: Sequence[str]) -> dict[str, str]:
    """By step, its stretch; or nothing, if the steps stay apart. A step that the user chose always does."""
    if len(names) <= MOST_LOGGED_STEPS or None in map(step_of, names):
        return {}
    first, last = (set(samples.loc[samples["checkpoint"] == name, "problem"]) for name in (names[0], names[-1]))
    if 2 * len(first & last) < min(len(first), len(last)):
        return in_stretches(names, STRETCHES, chosen)
    return in_stretches(names, STRETCHES, [names[0], names[-1], *chosen]) if len(names) > MAX_CHECKPOINTS else {}


def _check_names(names: Sequence[str], base: str | None, rl: str | None) -> None:
    if len(names) > MAX_CHECKPOINTS:
        raise InputError(
            f"There are {len(names)} checkpoints, and at most {MAX_CHECKPOINTS} can be compared. Give fewer, or take "
            "them as one with --checkpoint NAME."
        )
    for name in filter(None, (base, rl)):
        if name not in names:
            raise InputError(f"No checkpoint is called '{name}'. They are: {', '.join(names)}.")
    if base and base == rl:
        raise InputError(f"--base and --rl both name '{base}'. Name two checkpoints.")


def _base_among(names: Sequence[str]) -> str:
    if base := base_by_name(names):
        return base
    listed = ", ".join(f"'{name}'" for name in names[:NAMES_SHOWN]) + ", ..." * (len(names) > NAMES_SHOWN)
    raise InputError(
        f"The names {listed} do not say which is the base. Name it with --base NAME. If the files are shards or "
        "seeds of one checkpoint, add --checkpoint NAME."
    )
