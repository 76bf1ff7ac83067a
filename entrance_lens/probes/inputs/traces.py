"""A completion, with its openings mapped to tokens. In free text they are found once it is finished."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from entrance_lens.engine.tree import Passage
from entrance_lens.hooks import Role
from entrance_lens.probes.inputs.exact import Case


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
        ends, text, spans = self.case.prompt.codec.offsets(self.ids), self.text, []
        for opening in self.case.task.openings(self.case.problem, text):
            start = bisect_right(ends, opening.start)
            end = ends[bisect_left(ends, opening.end)]
            lead = text[ends[start - 1] if start else 0 : opening.start]
            operand, tail = text[opening.start : opening.operand_end], text[opening.operand_end : end]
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
