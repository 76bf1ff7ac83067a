"""One measurement over some problems."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from entrance_lens.probes.inputs.exact import Case
from entrance_lens.probes.probe import Rows
from entrance_lens.runs.work import Work


@dataclass(frozen=True)
class Job:
    title: str
    work: Work
    measure: Callable[[Sequence[Any]], Rows | Mapping[str, Rows]]
    cases: Sequence[Case]
    checkpoint: str | None = None
    """Becomes the `checkpoint` column of its tables."""
    samples: int | None = None
    """About how many it draws for a problem, so that the time left can be told before a unit is done."""
    is_provisional: bool = False
    """Whether its rows are only kept for later jobs to read or go on from, and are no part of the results."""
