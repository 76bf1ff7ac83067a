"""Tasks whose problems are text and whose solutions cannot be listed, so that entropy stands in for coverage."""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import regex

from entrance_lens.errors import InputError
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.files.columns import conversation_or
from entrance_lens.tasks.format import Format, Question, read_question, users_words
from entrance_lens.tasks.math import grading
from entrance_lens.tasks.roles import Reading, Role, opening_role
from entrance_lens.tasks.task import Judgement, Traits
from entrance_lens.tasks.text.openings import Opening, find_openings, summarise
from entrance_lens.tasks.text.reading import FreeText, Rules

QUESTION_COLUMNS = ("problem", "question", "extra_info.question", "prompt", "input")

SEARCH_STRIDE = 64
"""Characters. So often, a pattern's search gives up the text that can begin no match, but for this much of it."""


@dataclass(frozen=True)
class TextProblem:
    question: str
    answer: str = ""
    prompt: Question | None = field(default=None, compare=False)
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    twin: str = field(default="", repr=False)
    """Tells it from an earlier problem with the same question."""

    @property
    def key(self) -> str:
        words = " ".join(self.question.split())
        return f"{words[:20]}… {hashlib.sha256((words + self.twin).encode(errors='replace')).hexdigest()[:10]}"

    def contradicts(self, other: object) -> bool:
        """Whether the other one, which has the same question, has another gold answer."""
        return isinstance(other, TextProblem) and not grading.same_gold(other.answer, self.answer)


@dataclass(frozen=True, eq=False)
class _BeforeTheMatch:
    """A `Reading` by a pattern. Nothing tells where its match will start, so all before the match's end is entrance."""

    pattern: re.Pattern[str]
    ahead: str
    text: str = ""
    start: int = 0
    """No match can begin before it, however the text goes on."""

    @cached_property
    def is_past_entrance(self) -> bool:
        match = self.pattern.search(self.text + self.ahead, self.start)
        return match is not None and match.end() <= len(self.text)

    @property
    def role(self) -> Role:
        return Role.OTHER if self.is_past_entrance else Role.FIRST_OPERAND

    def after(self, piece: str) -> "_BeforeTheMatch":
        if self.is_past_entrance:
            return self
        text = self.text + piece
        start = self.start
        if len(text) // SEARCH_STRIDE > len(self.text) // SEARCH_STRIDE:
            # Only `regex` can tell where a match that the text's end cuts short would begin.
            found = regex.compile(self.pattern.pattern, self.pattern.flags).search(text, start, partial=True)
            if found is None or found.partial:
                start = max(start, (found.start() if found else len(text)) - SEARCH_STRIDE)
        return _BeforeTheMatch(self.pattern, self.ahead, text, start)


class TextTask:
    """It has no verifier. `entrance` is a regular expression whose first match is the entrance; without one, the first
    calculation is."""

    columns: Mapping[str, tuple[str, ...]] = {"problem": QUESTION_COLUMNS}
    traits = Traits("text", verifies=False)
    styles: tuple[str, ...] = ("free",)

    def __init__(self, format: Format, entrance: str | re.Pattern[str] | None = None) -> None:
        format.require_slots("problem")
        if format.style not in self.styles:
            raise InputError(f"This task needs a format of the style 'free', and '{format.name}' is not one.")
        self.format = format
        try:
            self.pattern = (
                re.compile(entrance, re.DOTALL) if isinstance(entrance, str) and entrance else entrance or None
            )
        except re.error as error:
            raise InputError(f"The entrance pattern is no regular expression: {error}.") from None
        self._judged = lru_cache(maxsize=1 << 12)(self._judge)

    def read(self, fields: Mapping[str, Any]) -> TextProblem:
        question = conversation_or(fields["problem"])
        if isinstance(question, list):  # A conversation, from a file that has only its prompts.
            question = users_words(read_question(question) or "")
        if not str(question).strip():
            raise InputError("the problem is empty.")
        return TextProblem(str(question), self._answer(fields), fields["prompt"])

    def identity(self, problem: TextProblem) -> object:
        return problem.key

    def check_repeat(self, problem: TextProblem, earlier: TextProblem) -> None:
        if problem.contradicts(earlier):
            raise InputError(f"The problem '{problem.question[:60]}' comes twice, with two gold answers. Remove one.")

    def slots(self, problem: TextProblem) -> dict[str, str]:
        return {"problem": problem.question}

    def held_out(self, wanted: int, seed: int) -> Iterator[TextProblem]:
        return iter(())

    def to_train_on(self, count: int, seed: int) -> Sequence[tuple[TextProblem, Mapping[str, Any]]]:
        return []

    def gold(self, problem: TextProblem) -> str | None:
        return None

    def known_solutions(self, problem: TextProblem) -> Collection[str]:
        return ()

    def reading(self, problem: TextProblem) -> Reading:
        if self.pattern:
            return _BeforeTheMatch(self.pattern, self.traits.ahead)
        return FreeText(Rules(problem.question, find_openings=self._calculations))

    def openings(self, problem: TextProblem, completion: str) -> list[Opening]:
        """A pattern's first group is the label, if it has one. The rest of the match is what closes the opening."""
        text = self.format.until_stop(completion)
        if not self.pattern:
            return self._calculations(text, problem.question)
        group = min(self.pattern.groups, 1)
        labelled = ((match, self._label(match[group] or "")) for match in self.pattern.finditer(text))
        return [
            Opening(m.start(group), m.end(group), m.end(), label, label) for m, label in labelled if label and m[group]
        ]

    def entrances(self, problem: TextProblem) -> dict[str, list[str]]:
        return {}

    def candidates(self, problem: TextProblem, seen: Sequence[tuple[str, str]]) -> dict[tuple[str, str], str]:
        return {}

    def opening_role(self, problem: TextProblem, text: str, heads: Sequence[str]) -> Role:
        return opening_role(text, heads)

    def judge(self, problem: TextProblem, completion: str) -> Judgement:
        return self._judged(problem, completion)

    def verify(self, problem: TextProblem, completion: str) -> Judgement:
        return self.judge(problem, completion)

    def _label(self, text: str) -> str:
        return " ".join(text.casefold().split())

    def _calculations(self, text: str, question: str) -> list[Opening]:
        return find_openings(text, question)

    def _answer(self, fields: Mapping[str, Any]) -> str:
        return ""

    def _verify(self, problem: TextProblem, text: str) -> tuple[str | None, str | None]:
        """Why it is wrong, and its answer as a vote."""
        return Reason.NOT_VERIFIED.value, None

    def _judge(self, problem: TextProblem, completion: str) -> Judgement:
        reason, answer = self._verify(problem, self.format.until_stop(completion))
        label, calculation, retries = summarise(self.openings(problem, completion))
        return Judgement(reason is None, reason, label, label, None, calculation, retries=retries, answer=answer)
