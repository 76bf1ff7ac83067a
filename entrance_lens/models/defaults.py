"""The task and the format that suit a checkpoint, where the user names none."""

from contextlib import suppress

from entrance_lens.errors import InputError
from entrance_lens.models.sources.source import Saved, Source
from entrance_lens.tasks.catalogue import BUILT_IN, TaskChoice
from entrance_lens.tasks.format import Format, load_format

FORMAT_FILE = "entrance_lens_format.toml"
SMALL_PARAMETERS = 20_000_000
"""A model with fewer is cheap enough for every probe, and to be trained whole."""


def default_task(source: Source) -> str | None:
    """Only a built-in one: a checkpoint never names code to run."""
    name = getattr(source.config, "entrance_lens_task", None)
    if name is not None and name not in BUILT_IN:
        raise InputError(f"'{source.name}' was trained on a task that is not built in. Name it with --task.")
    return name


def default_format(choice: TaskChoice, source: Source) -> Format:
    """The one in the checkpoint's folder, if it has one that is for this task."""
    if isinstance(source, Saved) and (path := source.root / FORMAT_FILE).is_file():
        format = load_format(str(path))
        with suppress(InputError):
            choice.make(format)
            return format
    return choice.default_format(source.skeleton.num_parameters(), getattr(source.config, "entrance_lens_format", None))
