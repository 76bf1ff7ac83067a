"""What the probes need from a task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from entrance_lens.tasks.format import Format
from entrance_lens.tasks.openings import Opening
from entrance_lens.tasks.parser import Reason
from entrance_lens.tasks.questions import Question
from entrance_lens.tasks.roles import Role

UNITS = ("family", "canonical", "distinct")


@runtime_checkable
class Problem(Protocol):
    @property
    def key(self) -> str:
        """Names the problem in every table, and keys its random draws."""

    @property
    def prompt(self) -> Question | None:
        """The prompt from its file, which wins over the format's."""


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
    retries: int = 0
    answer: str | None = None
    """Its final answer, right or wrong, in a form that equal answers share."""

    def cut_off(self) -> "Judgement":
        """What a truncated completion would have written next is unknown, so even a right-looking end is no answer."""
        units: dict[str, Any] = dict.fromkeys([*UNITS, "answer"])
        return replace(self, correct=False, reason=Reason.TRUNCATED.value, listed=False, **units)


@runtime_checkable
class Task(Protocol):
    """Enough to sample, verify and find entrances."""

    @property
    def format(self) -> Format: ...

    @property
    def columns(self) -> Mapping[str, Sequence[str]]:
        """What a problem file must give, each with the column names that it goes by."""

    def read(self, fields: Mapping[str, Any]) -> Problem:
        """The problem in one row of a file, whose keys are those of `columns`, `prompt`, and the whole `row`."""

    def identity(self, problem: Any) -> object:
        """Equal for two problems if one is a duplicate of the other."""

    def slots(self, problem: Any) -> Mapping[str, str]:
        """What fills the format's prompt."""

    def judge(self, problem: Any, completion: str) -> Judgement: ...

    def role(self, problem: Any, text: str) -> Role:
        """The role of the position that follows the start of a completion."""

    def openings(self, problem: Any, completion: str) -> Sequence[Opening]:
        """In free text: the entrance, then each retry's opening."""

    def entrances(self, problem: Any) -> Mapping[str, Sequence[str]]:
        """The openings known beforehand, feasible or not, with their spellings. The usual one comes first."""


@runtime_checkable
class Enumerable(Task, Protocol):
    """A task that can list a problem's solutions, so that coverage is defined."""

    verifies_every_step: bool

    def solutions(self, problem: Any) -> Sequence[Solution]: ...

    def solution_role(self, problem: Any, text: str) -> Role:
        """The role of the position that follows the start of a listed solution."""

    def stairs(self, solution: Solution) -> Mapping[str, str]:
        """Ever longer starts of a solution, by name."""

    def chance(self, problem: Any, prefix: str) -> float:
        """The probability that blind play turns the start of a solution into a correct one."""
