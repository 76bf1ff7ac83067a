"""A problem made ready for probing, tokenized once for every checkpoint and edit, and its completions."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from entrance_lens.engine.prompts import Prompt
from entrance_lens.engine.tree import Passage
from entrance_lens.errors import InputError
from entrance_lens.hooks import ROLES, Role, Tree, make_prompt
from entrance_lens.models.codec import Codec
from entrance_lens.runs.manifest import digest
from entrance_lens.tasks.format import Sampling
from entrance_lens.tasks.task import UNITS, Enumerable, Problem, Solution, Task

Tables = dict[str, pd.DataFrame]
PLAIN = Sampling()


@dataclass(frozen=True)
class Grouping:
    """Which of a tree's continuations count for which label."""

    labels: list[str]
    members: Int[Tensor, " member"]
    label_of: Int[Tensor, " member"]

    @classmethod
    def of(cls, labels: Sequence[str | None], also: Sequence[str] = ()) -> "Grouping":
        """From each continuation's label. An empty one counts for nothing. `also` adds labels with no member."""
        index = {label: place for place, label in enumerate(dict.fromkeys(filter(None, [*labels, *also])))}
        members = [row for row, label in enumerate(labels) if label]
        return cls(list(index), torch.tensor(members).long(), torch.tensor([index[x] for x in labels if x]).long())

    def probabilities(self, logprobs: Float[Tensor, " continuation"]) -> Float[Tensor, " label"]:
        """In float64, where even a very unlikely solution keeps a probability above zero."""
        total = torch.zeros(len(self.labels), dtype=torch.float64)
        return total.index_add(0, self.label_of, logprobs.double()[self.members].exp())


class Case:
    """The trees here are those of a finite format. Free reasoning makes its own from samples, in `FreeCase`."""

    def __init__(
        self, task: Task, problem: Problem, codec: Codec, instruction: str = "", room: int | None = None
    ) -> None:
        """`room` is how many tokens a completion can have in the model's context, where that is known."""
        self.task = task
        self.problem = problem
        self.key = problem.key
        self.room = room
        self.prompt: Prompt = make_prompt(task, problem, codec, instruction)

    @cached_property
    def fingerprint(self) -> str:
        """Stored work lists its problems by this."""
        return digest([repr(self.problem), row_text(self.problem), list(self.prompt.ids)])

    @cached_property
    def open_prompt(self) -> Prompt:
        """Its samples go on to state a confidence, if the format has one."""
        return replace(self.prompt, stop="") if self.task.format.confidence else self.prompt

    @property
    def enumerable(self) -> Enumerable:
        return cast(Enumerable, self.task)

    @cached_property
    def solutions(self) -> Sequence[Solution]:
        return self.enumerable.solutions(self.problem) if isinstance(self.task, Enumerable) else ()

    @property
    def counted(self) -> list[dict[str, Any]]:
        """The rows of the solutions that coverage is a share of."""
        return list(map(vars, self.solutions))

    @cached_property
    def solution_tree(self) -> Tree:
        """Every solution, as a whole completion."""
        return Tree(self.prompt, self.prompt.encode_whole([solution.text for solution in self.solutions]))

    @cached_property
    def units(self) -> dict[str, Grouping]:
        """The solutions by family, canonical solution and distinct solution."""
        return {unit: Grouping.of([getattr(solution, unit) for solution in self.solutions]) for unit in UNITS}

    def writable(self, ids: tuple[int, ...]) -> bool:
        return bool(ids) and self.prompt.codec.can_write(ids)

    @cached_property
    def _spelled(self) -> dict[tuple[int, ...], str]:
        """No entrance may be the start of another, or its probability would include the other's."""
        pairs = [(label, text) for label, texts in self.task.entrances(self.problem).items() for text in texts]
        encoded = self.prompt.encode([text for _, text in pairs], ahead=self.prompt.ahead)
        spelled = {ids: label for ids, (label, _) in zip(encoded, pairs, strict=True) if self.writable(ids)}
        for ids, label in spelled.items():
            if shorter := [spelled[ids[:end]] for end in range(1, len(ids)) if ids[:end] in spelled]:
                raise InputError(
                    f"In '{self.key}', the entrance '{shorter[0]}' is the start of '{label}'. Let the pattern match "
                    r"what closes an entrance too, with the entrance itself in a group, as in (\d+),"
                )
        return spelled

    @cached_property
    def entrance_tree(self) -> Tree:
        """Every spelling of every opening, feasible or not."""
        return Tree(self.prompt, list(self._spelled))

    @cached_property
    def entrances(self) -> Grouping:
        return Grouping.of(list(self._spelled.values()))

    @cached_property
    def shares(self) -> Float[Tensor, " continuation"]:
        """For each continuation of the entrance tree, the share of samples that have what comes before it."""
        return torch.ones(len(self._spelled))

    def access(self, logprobs: Float[Tensor, " continuation"]) -> Float[Tensor, "preambles label"]:
        """From the entrance tree's scores: a row for each checkpoint's preambles, or one row if there are none."""
        return self.entrances.probabilities(logprobs)[None]

    @property
    def feasible(self) -> list[bool]:
        """For each of `entrances.labels`."""
        return [label in self.units["family"].labels for label in self.entrances.labels]


def without_top_p(sampling: Sampling) -> Sampling:
    """And without top-k, which cuts the same tail."""
    return sampling.model_copy(update={"top_p": 1.0, "top_k": None})


def stack(cases: Sequence[Case], columns: Sequence[Any]) -> pd.DataFrame:
    """One table from each case's columns or rows, with the problem first."""
    frames = {case.key: pd.DataFrame(of_case) for case, of_case in zip(cases, columns, strict=True)}
    return pd.concat(frames, names=["problem"]).reset_index("problem").reset_index(drop=True)


def solution_table(cases: Sequence[Case]) -> pd.DataFrame:
    """Keyed by problem and text: every enumerated solution with its family, canonical and distinct labels."""
    return stack(cases, [case.counted for case in cases])


def uncapped(trees: Sequence[Tree], sampling: Sampling = PLAIN) -> Sampling:
    """With a length limit that cuts none of these continuations."""
    return sampling.model_copy(update={"max_new_tokens": max(int(tree.lengths.max()) for tree in trees)})


def by_step_and_role(steps: np.ndarray, roles: np.ndarray, values: np.ndarray) -> pd.DataFrame:
    """From an entry for each token: how many `tokens` have each step and role, and the `total` of their values."""
    cell, inverse, tokens = np.unique(steps * len(ROLES) + roles, return_inverse=True, return_counts=True)
    names = [ROLES[index].value for index in cell % len(ROLES)]
    return pd.DataFrame(
        {"step": cell // len(ROLES), "role": names, "tokens": tokens, "total": np.bincount(inverse, values)}
    )


@dataclass(frozen=True)
class Span:
    """The tokens that write an opening, from the one with its first digit to the one that ends its operator."""

    start: int
    stop: int
    label: str
    lead: str
    """What the first token has before the digit, such as a space."""
    operand: str
    tail: str
    """The rest, as it is spelled: ` +`, ` \\times`, ` eggs x`."""


@dataclass(frozen=True, eq=False)
class Trace:
    case: Case
    ids: tuple[int, ...]
    truncated: bool
    unreached: bool = False

    @cached_property
    def text(self) -> str:
        return self.case.prompt.codec.decode(self.ids)

    @cached_property
    def spans(self) -> list[Span]:
        """The entrance, then each retry's opening."""
        ends = self.case.prompt.codec.offsets(self.ids)
        text = self.text
        spans = []
        for opening in self.case.task.openings(self.case.problem, text):
            start = bisect_right(ends, opening.start)
            end = ends[bisect_left(ends, opening.end)]
            lead = text[ends[start - 1] if start else 0 : opening.start]
            operand = text[opening.start : opening.operand_end]
            tail = text[opening.operand_end : end]
            spans.append(Span(start, bisect_right(ends, end), opening.label, lead, operand, tail))
        return spans

    def before(self, step: int) -> Passage:
        """Its start, as the given text before an opening in free text.

        Only its true openings have an opening's role. The other places at which one might have begun do not, so that
        an edit or a record at the opening that follows acts there alone.
        """
        return Passage(self.ids[:step], self._roles_of_openings[:step])

    @cached_property
    def _roles_of_openings(self) -> tuple[Role, ...]:
        first = self.spans[0].start if self.spans else len(self.ids)
        roles = [Role.PREAMBLE] * first + [Role.OTHER] * (len(self.ids) - first)
        for number, span in enumerate(self.spans):
            opening = self.ids[span.start : span.stop]
            roles[span.start : span.stop] = opening_roles(self.case, opening, [span.operand], retry=number > 0)
        return tuple(roles)


def opening_roles(case: Case, ids: Sequence[int], operands: Sequence[str], *, retry: bool) -> tuple[Role, ...]:
    """The roles of an opening's tokens, where it competes with the task's own openings and these."""
    if retry:
        return (Role.RETRY,) * len(ids)
    texts = accumulate(map(case.prompt.codec.piece, ids[:-1]), initial="")
    return tuple(case.task.opening_role(case.problem, text, operands) for text in texts)


def row_text(problem: Problem) -> str:
    """The user's own task reads the whole row."""
    return repr(sorted(getattr(problem, "row", {}).items()))


def split_cases(cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
    """Every third of a study's problems, on which whatever is chosen from data is chosen, and the others."""
    return list(cases[::3]), [case for place, case in enumerate(cases) if place % 3]


def joined_tables(groups: Sequence[Tables]) -> Tables:
    """Those of several groups of problems, one under another."""
    return {name: pd.concat([group[name] for group in groups], ignore_index=True) for name in groups[0]}
