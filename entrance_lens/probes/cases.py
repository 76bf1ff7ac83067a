"""A problem made ready for probing: tokenized once, for every checkpoint and every edit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from entrance_lens.hooks import ForcedPrefix, Tree, make_prompt
from entrance_lens.hooks.prompts import Prompt
from entrance_lens.models.codec import Codec
from entrance_lens.tasks.format import Sampling
from entrance_lens.tasks.task import Problem, Solution, Task

Tables = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class Grouping:
    """Which of a tree's continuations count for which label."""

    labels: list[str]
    members: Int[Tensor, " member"]
    label_of: Int[Tensor, " member"]

    @classmethod
    def of(cls, labels: Sequence[str]) -> "Grouping":
        """From each continuation's label. An empty one counts for nothing."""
        index = {label: place for place, label in enumerate(dict.fromkeys(filter(None, labels)))}
        members = [row for row, label in enumerate(labels) if label]
        return cls(list(index), torch.tensor(members).long(), torch.tensor([index[labels[m]] for m in members]).long())

    def probabilities(self, logprobs: Float[Tensor, " continuation"]) -> Float[Tensor, " label"]:
        """In float64, where even a very unlikely solution keeps a probability above zero."""
        total = torch.zeros(len(self.labels), dtype=torch.float64)
        return total.index_add(0, self.label_of, logprobs.double()[self.members].exp())


class Case:
    def __init__(self, task: Task, problem: Problem, codec: Codec, instruction: str = "") -> None:
        self.task, self.problem, self.key = task, problem, problem.key
        self.prompt: Prompt = make_prompt(task, problem, codec, instruction)

    @cached_property
    def solutions(self) -> Sequence[Solution]:
        return self.task.solutions(self.problem)

    @cached_property
    def solution_tree(self) -> Tree:
        """Whole completions in a finite format. In free reasoning, the steps after the lead-in."""
        texts = [self.task.format.lead_in + solution.text for solution in self.solutions]
        return Tree(self.prompt, (self.prompt.encode_whole if self.task.format.finite else self.prompt.encode)(texts))

    @cached_property
    def units(self) -> dict[str, Grouping]:
        """The solution tree's continuations by family, canonical solution and distinct solution."""
        return {
            "family": Grouping.of([solution.family for solution in self.solutions]),
            "canonical": Grouping.of([solution.canonical for solution in self.solutions]),
            "distinct": Grouping.of([solution.distinct for solution in self.solutions]),
        }

    @cached_property
    def _spelled(self) -> dict[tuple[int, ...], str]:
        """An entrance ends with its operator, so `4` is never counted as the start of `45`."""
        pairs = [(label, text) for label, texts in self.task.entrances(self.problem).items() for text in texts]
        encoded = self.prompt.encode([self.task.format.lead_in + text for _, text in pairs], ahead=" 1")
        unknown = self.prompt.codec.tokenizer.unk_token_id
        writable = (unknown not in ids or unknown in self.prompt.codec.end_ids for ids in encoded)
        return {ids: label for ids, (label, _), ok in zip(encoded, pairs, writable, strict=True) if ok}

    @cached_property
    def entrance_tree(self) -> Tree:
        """Every spelling of every opening, feasible or not."""
        return Tree(self.prompt, list(self._spelled))

    @cached_property
    def entrances(self) -> Grouping:
        return Grouping.of(list(self._spelled.values()))

    @cached_property
    def lead_in_steps(self) -> int:
        return len(self.prompt.encode([self.task.format.lead_in], ahead=" 1")[0])

    @property
    def feasible(self) -> list[bool]:
        """For each of `entrances.labels`."""
        return [label in self.units["family"].labels for label in self.entrances.labels]


def lead_in(cases: Sequence[Case]) -> list[ForcedPrefix]:
    """The edit that takes the format's lead-in as given, so that its tokens are no part of any probability."""
    return [ForcedPrefix(text)] if (text := cases[0].task.format.lead_in) else []


def without_top_p(sampling: Sampling) -> Sampling:
    return sampling.model_copy(update={"top_p": 1.0})


def stack(cases: Sequence[Case], columns: Sequence[Any]) -> pd.DataFrame:
    """One table from each case's columns or rows, with the problem first."""
    frames = {case.key: pd.DataFrame(own) for case, own in zip(cases, columns, strict=True)}
    return pd.concat(frames, names=["problem"]).reset_index("problem").reset_index(drop=True)


def solution_table(cases: Sequence[Case]) -> pd.DataFrame:
    """Keyed by problem and text: every enumerated solution with its family, canonical and distinct labels."""
    return stack(cases, [list(map(vars, case.solutions)) for case in cases])
