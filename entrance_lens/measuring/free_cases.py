"""A problem in free reasoning, made ready for probing from its own samples.

A sample is cut before an opening, and every candidate opening is scored after the cut. The cut was made where a
calculation is known to start, so the candidates' probabilities are taken given that one of them is written. Their
mean over a checkpoint's own samples is then an unbiased estimate of how often it opens with each.

The candidates are the task's own, and those seen in the even-numbered samples. The odd-numbered samples are the
ones that are cut, and those that open in any other way count as `other`.
"""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from entrance_lens.analysis.coverage import pooled_solutions
from entrance_lens.engine.tree import Passage
from entrance_lens.hooks import Role, Tree
from entrance_lens.measuring.cases import Case, Grouping, Trace, opening_roles
from entrance_lens.tasks.text.openings import STAND_IN

OTHER = "other"
MAX_SEEN_OPENINGS = 32
RETRIES_SCORED = 4
"""How many of each checkpoint's first retries the likelihood shift is measured at."""


@dataclass(frozen=True)
class Cut:
    """A sample, rewound to one of its openings."""

    stem: Passage
    lead: str
    retry: bool = False


@dataclass(frozen=True)
class Choices:
    """Every candidate opening after each of some cuts."""

    tree: Tree
    cut_of: Int[Tensor, " continuation"]
    labels: list[str]

    def given_one(self, logprobs: Float[Tensor, " continuation"]) -> Float[Tensor, " continuation"]:
        """Log-probabilities, given that some candidate follows the cut. The length limit may rule some out."""
        parts = logprobs.double().clamp(min=-1e4).split(self.cut_of.bincount().tolist())
        return torch.cat([part.log_softmax(0) for part in parts])


class FreeCase(Case):
    def __init__(self, case: Case, samples: Mapping[str, Sequence[tuple[Sequence[int], bool]]], kept: int) -> None:
        """`samples` has each checkpoint's token ids, and whether they were cut off. `kept` of them are scored."""
        self.task = case.task
        self.problem = case.problem
        self.key = case.key
        self.prompt = case.prompt
        self.room = case.room
        self.traces = {name: [Trace(self, tuple(ids), cut) for ids, cut in drawn] for name, drawn in samples.items()}
        self.kept = kept
        self._candidates = cache(self._encode_candidates)
        self.pooled: list[dict[str, Any]] = []
        """Where the task only names solutions: those that it knows, and those that the samples found."""

    @property
    def counted(self) -> list[dict[str, Any]]:
        return self.pooled or super().counted

    @cached_property
    def _spellings(self) -> dict[tuple[str, str], str]:
        """The label of each candidate, by its head and the rest."""
        seen = [span for traces in self.traces.values() for trace in traces[::2] for span in trace.spans[:2]]
        found = dict(self.task.candidates(self.problem, [(span.tail, span.label) for span in seen]))
        others = Counter(((s.operand, s.tail), s.label) for s in seen if (s.operand, s.tail) not in found)
        return found | dict(spelled for spelled, _ in others.most_common(MAX_SEEN_OPENINGS))

    def candidates(self, cut: Cut) -> dict[tuple[int, ...], tuple[Passage, str]]:
        """By ids: each opening as it would be written after the cut, and its label."""
        return self._candidates(cut.stem.ids[-1:], cut.lead, cut.retry)

    def _encode_candidates(
        self, last: tuple[int, ...], lead: str, retry: bool
    ) -> dict[tuple[int, ...], tuple[Passage, str]]:
        encoded = self._encode(last, [lead + operand + tail for operand, tail in self._spellings], self.prompt.ahead)
        labels = {
            ids: label for ids, label in zip(encoded, self._spellings.values(), strict=True) if self.writable(ids)
        }
        operands = [operand for operand, _ in self._spellings]
        return {
            ids: (Passage(ids, opening_roles(self, ids, operands, retry=retry)), label)
            for ids, label in labels.items()
            if not any(ids[:length] in labels for length in range(1, len(ids)))
        }

    def _encode(self, before: tuple[int, ...], texts: Sequence[str], ahead: str = "") -> list[tuple[int, ...]]:
        context = self.prompt.codec.decode(before[-1:]) or self.prompt.text
        return self.prompt.codec.continuations(context, texts, ahead, exact=True)

    def cut(self, trace: Trace, number: int = 0) -> Cut | None:
        """Before the entrance, or before this retry, if the trace has it and writes it as a candidate."""
        if number >= len(trace.spans):
            return None
        span = trace.spans[number]
        cut = Cut(trace.before(span.start), span.lead, number > 0)
        return cut if trace.ids[span.start : span.stop] in self.candidates(cut) else None

    def choices(self, cuts: Sequence[Cut]) -> Choices:
        rows = [(index, *candidate) for index, cut in enumerate(cuts) for candidate in self.candidates(cut).values()]
        tree = Tree(self.prompt, [passage for _, passage, _ in rows], [cuts[index].stem for index, *_ in rows])
        return Choices(tree, torch.tensor([index for index, *_ in rows]).long(), [label for *_, label in rows])

    @cached_property
    def _preambles(self) -> dict[str, list[Cut]]:
        return {name: list(filter(None, map(self.cut, traces[1::2]))) for name, traces in self.traces.items()}

    @cached_property
    def cuts(self) -> list[Cut]:
        """The distinct preambles that are scored. With none, the format's lead-in stands in, and counts for nothing."""
        if cuts := list(dict.fromkeys(cut for preambles in self._preambles.values() for cut in preambles[: self.kept])):
            return cuts
        self._spellings |= {key: label for key, label in STAND_IN.items() if key not in self._spellings}
        self._candidates.cache_clear()
        (ids,) = self.prompt.encode([self.task.format.lead_in], ahead=self.prompt.ahead)
        return [Cut(Trace(self, ids, truncated=False).before(len(ids)), " ")]

    @cached_property
    def weights(self) -> Float[Tensor, "checkpoint cut"]:
        """The share of each checkpoint's samples that a cut stands for."""
        weights = torch.zeros(len(self.traces), len(self.cuts), dtype=torch.float64)
        for row, (name, cuts) in enumerate(self._preambles.items()):
            for cut in (kept := cuts[: self.kept]):
                weights[row, self.cuts.index(cut)] += len(cuts) / len(kept) / len(self.traces[name][1::2])
        return weights

    @cached_property
    def entrance_choices(self) -> Choices:
        return self.choices(self.cuts)

    @cached_property
    def entrance_tree(self) -> Tree:
        return self.entrance_choices.tree

    @cached_property
    def entrances(self) -> Grouping:
        """Every feasible family has a label, even one that no candidate writes."""
        return Grouping.of(self.entrance_choices.labels, also=[*self.units["family"].labels, OTHER])

    @cached_property
    def shares(self) -> Float[Tensor, " continuation"]:
        pooled = self.weights.sum(0) + 1e-12
        return (pooled / pooled.sum())[self.entrance_choices.cut_of].float()

    def access(self, logprobs: Float[Tensor, " continuation"]) -> Float[Tensor, "preambles label"]:
        choices = self.entrance_choices
        rows = []
        given = choices.given_one(logprobs)
        for weights, traces in zip(self.weights, self.traces.values(), strict=True):
            access = self.entrances.probabilities(given + weights.log()[choices.cut_of])
            opened = sum(bool(trace.spans) for trace in traces[1::2]) / max(len(traces[1::2]), 1)
            rows.append(torch.cat([access[:-1], (opened - weights.sum()).clamp(min=0)[None]]))
        return torch.stack(rows)

    @cached_property
    def solution_tree(self) -> Tree:
        """Each family's step traces after a preamble, and their openings again where a sample first retries."""
        retries = [
            cut
            for traces in self.traces.values()
            for cut in list(filter(None, (self.cut(trace, 1) for trace in traces[1::2])))[:RETRIES_SCORED]
        ]
        passages = []
        stems = []
        for solution in self.enumerable.traces(self.problem):
            draw = zlib.crc32(f"{self.key} {solution.family}".encode())
            cut = self.cuts[draw % len(self.cuts)]
            (ids,) = self._encode(cut.stem.ids, [cut.lead + solution.text.lstrip()])
            passages.append(Passage(ids, self._step_roles(ids, cut.lead)))
            stems.append(cut.stem)
            if retries:
                cut = retries[draw % len(retries)]
                for passage in [p for p, label in self.candidates(cut).values() if label == solution.family][:1]:
                    passages.append(passage)
                    stems.append(cut.stem)
        return Tree(self.prompt, passages, stems)

    def _step_roles(self, ids: tuple[int, ...], lead: str) -> tuple[Role, ...]:
        texts = accumulate(map(self.prompt.codec.piece, ids[:-1]), initial="")
        return tuple(self.enumerable.solution_role(self.problem, text.removeprefix(lead)) for text in texts)


def free_cases(cases: Sequence[Case], samples: pd.DataFrame, labels: Sequence[str], kept: int) -> list[FreeCase]:
    """From a samples table that has these checkpoints."""
    rows = samples.groupby(["problem", "checkpoint"]).indices
    drawn = [
        (ids.tolist(), cut) for ids, cut in zip(map(np.asarray, samples["ids"]), samples["truncated"], strict=True)
    ]
    made = [
        FreeCase(case, {name: [drawn[row] for row in rows[case.key, name]] for name in labels}, kept) for case in cases
    ]
    for case in made if cases[0].task.traits.names_solutions else ():
        of_case = samples.iloc[np.concatenate([rows[case.key, name] for name in labels])]
        case.pooled = pooled_solutions(case.task.known_solutions(case.problem), of_case)
    return made
