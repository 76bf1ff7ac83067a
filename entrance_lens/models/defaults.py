"""The task and the format that suit a checkpoint, where the user names none."""

from entrance_lens.models.sources import Source
from entrance_lens.tasks.format import Format, load_format

THINKING_PARAMETERS = 400_000_000
"""A pretrained model with fewer is given the few-shot format."""


def default_task(source: Source) -> str | None:
    return getattr(source.config, "entrance_lens_task", None)


def default_format(task: str, source: Source) -> Format:
    if task != "countdown":
        return load_format(task if task in ("math", "sums") else "plain")
    small = source.skeleton.num_parameters() < THINKING_PARAMETERS
    return load_format(getattr(source.config, "entrance_lens_format", None) or ("direct" if small else "think"))
