"""What the probes need from a task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from entrance_lens.tasks.format import Format
from entrance_lens.tasks.roles import Role

UNITS = ("family", "canonical", "distinct")


@runtime_checkable
class Problem(Protocol):
    @property
    def key(self) -> str:
        """Names the problem in every table, and keys its random draws."""


@dataclass(frozen=True)
class Solution:
    """One way to write a solution after the lead-in, and the units that it counts for."""

    text: str
    family: str
    canonical: str
    distinct: str


@dataclass(frozen=True)
class Judgement:
    """The reading of one completion. Openings are labelled whether or not it is correct."""

    correct: bool
    reason: str | None
    """Why it is wrong."""
    entrance: str | None
    """Whichever of the two openings defines the format's families."""
    trace_opening: str | None
    answer_opening: str | None
    first_calculation: str | None
    family: str | None = None
    """The family that it covers: its entrance, if it is correct and its solution belongs to that family."""
    canonical: str | None = None
    distinct: str | None = None
    listed: bool = False
    """Whether its text is one of the enumerated solutions."""


@runtime_checkable
class Task(Protocol):
    @property
    def format(self) -> Format: ...

    def prompt(self, problem: Any) -> str:
        """The question, before any chat template or prefill."""

    def judge(self, problem: Any, completion: str) -> Judgement: ...

    def role(self, problem: Any, text: str) -> Role:
        """The role of the position that follows the start of a completion."""

    def solutions(self, problem: Any) -> Sequence[Solution]: ...

    def entrances(self, problem: Any) -> Mapping[str, Sequence[str]]:
        """Every opening, feasible or not, with its spellings after the lead-in. The usual one comes first."""

    def stairs(self, solution: Solution) -> Mapping[str, str]:
        """Ever longer starts of a solution, by name."""

    def chance(self, problem: Any, prefix: str) -> float:
        """The probability that blind play turns the start of a solution into a correct one."""
