"""What the probes need from a task."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from entrance_lens.errors import InputError
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.format import Format, Question
from entrance_lens.tasks.roles import Reading, Role
from entrance_lens.tasks.text.openings import Opening

UNITS = ("family", "canonical", "distinct")
DEFAULT_UNIT = "distinct"
HELD_OUT_ONE_IN = 11


class TooManySolutions(InputError):
    """The problem is valid, and its solutions cannot be listed."""


def falls_in_held_out(identity: str) -> bool:
    """A hash puts each generated problem in the training or the held-out split for good, whatever the seed."""
    return int.from_bytes(hashlib.sha256(identity.encode()).digest()[:8]) % HELD_OUT_ONE_IN == 0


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
    solving_opening: str | None = None
    """Of a correct completion: the opening of the last attempt that could lead to its solution."""

    def cut_off(self, reason: Reason) -> "Judgement":
        """With its openings alone, since a right-looking end of an unfinished text is no answer."""
        units: dict[str, Any] = dict.fromkeys([*UNITS, "answer", "solving_opening"])
        return replace(self, correct=False, reason=reason.value, listed=False, **units)


@dataclass(frozen=True)
class Traits:
    """What a task can do. No code outside this folder asks which task it is."""

    name: str | None = None
    """A built-in task's, which a model that is trained on it from scratch records."""
    verifies: bool = True
    reads_answers: bool = False
    """Whether it finds the answer in a completion, so that answers can be chosen among and counted as votes."""
    names_solutions: bool = False
    """Whether it says which solution a correct completion is, although it cannot list them as texts to score."""
    generates: bool = False
    ahead: str = " 1"
    """Text like that which follows an entrance. It decides how the entrance's end is split into tokens."""


@runtime_checkable
class Task(Protocol):
    """Enough to sample, verify and find entrances."""

    traits: Traits
    format: Format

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

    def verify(self, problem: Any, completion: str) -> Judgement:
        """As much of a judgement as needs no list of solutions."""

    def gold(self, problem: Any) -> str | None:
        """The right answer as a completion would end with it, if the problem comes with one."""

    def check_repeat(self, problem: Any, earlier: Any) -> None:
        """Refuse a duplicate that contradicts the earlier problem."""

    def held_out(self, wanted: int, seed: int) -> Iterator[Problem]:
        """Generated problems that no recipe trains on. More of them start with the same ones."""

    def to_train_on(self, count: int, seed: int) -> Sequence[tuple[Problem, Mapping[str, Any]]]:
        """Generated problems of the other split, each with its row."""

    def known_solutions(self, problem: Any) -> Collection[str]:
        """Where it only names solutions: the names that are known before any sample is drawn."""

    def reading(self, problem: Any) -> Reading:
        """Of an empty completion. It tells each position's role as the completion grows."""

    def openings(self, problem: Any, completion: str) -> Sequence[Opening]:
        """In free text: the entrance, then each retry's opening."""

    def entrances(self, problem: Any) -> Mapping[str, Sequence[str]]:
        """The openings known beforehand, feasible or not, with their spellings. The usual one comes first."""

    def candidates(self, problem: Any, seen: Sequence[tuple[str, str]]) -> Mapping[tuple[str, str], str]:
        """In free text: the labels of the openings to score, by their head and the rest, as each is spelled.

        `seen` has the rest and the label of each opening that the samples wrote.
        """

    def opening_role(self, problem: Any, text: str, heads: Sequence[str]) -> Role:
        """In free text: the role after the start of an entrance, where openings with these heads compete."""


@runtime_checkable
class Enumerable(Task, Protocol):
    """A task that can list a problem's solutions, so that coverage is defined."""

    verifies_every_step: bool

    def solutions(self, problem: Any) -> Sequence[Solution]: ...

    def texts(self, problem: Any) -> Collection[str]:
        """Those of the solutions."""

    def units(self, problem: Any) -> set[tuple[str, str, str]]:
        """The family, canonical and distinct labels of the solutions."""

    def traces(self, problem: Any) -> Sequence[Solution]:
        """The solutions that can follow a preamble in free text."""

    def has_later_choice(self, problem: Any) -> bool:
        """Whether it has a second opening to set against the entrance."""

    def solution_role(self, problem: Any, text: str) -> Role:
        """The role of the position that follows the start of a listed solution."""

    def stairs(self, solution: Solution) -> Mapping[str, str]:
        """Ever longer starts of a solution, by name."""

    def chance(self, problem: Any, prefix: str) -> float:
        """The probability that blind play turns the start of a solution into a correct one."""
