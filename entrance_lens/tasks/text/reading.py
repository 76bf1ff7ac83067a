"""The roles of free text, told token by token from the text before a position, so that they can steer sampling.

Whether `36` starts a calculation shows only later. So a position belongs to an opening if one *may* be chosen there:
after a cue such as "try", after a lone space or a bracket, and after a number that no restatement of the problem
introduced. The start of a sentence, where a word is as likely as a number, belongs to the text around the opening.

Each finished sentence is read once, and only the sentence under way is read again for each token.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from entrance_lens.tasks.roles import Role, opening_role
from entrance_lens.tasks.text import openings
from entrance_lens.tasks.text.answers import ANSWER_PHRASE
from entrance_lens.tasks.text.openings import BEFORE, END_OF_REASONING, GAP, LINK, NUMBER, SECOND_THOUGHT, plain_number

LONGEST_SENTENCE = 400
"""Characters. A longer one is read in parts, so that a token's cost does not grow with a text that never pauses."""
LOOKED_BACK = 60
"""Characters in which an unfinished opening, or what leads up to it, is sought."""

_SENTENCE_END = re.compile(r"[.!?](?=\s)|(?<=\S)(?=[ \t]*\n)")
_AT_A_SENTENCE_START = re.compile(r"(?:[.!?\n]|\A)\Z")
_UNFINISHED = re.compile(rf"(?<![\w^.])(?P<number>{NUMBER})(?P<operator_written>{LINK}{GAP}{BEFORE})?{GAP}\Z")
_CALCULATION_GOES_ON = re.compile(r"(?:[-+*/×÷·=≈()$ \t]|\\[a-z]*)*\Z")
_NUMBER_MAY_FOLLOW = re.compile(r"(?:[ (\[$:]|<answer>|\b(?:try|trying|about|take|consider|first,))\Z", re.I)
_RESTATEMENT = re.compile(
    r"\b(?:need|numbers?|are|target|make|get|reach|not|given|using|of|to)\b[ :\[($]*+(?:[0-9]+(?:, and|,| and) *)*\Z",
    re.IGNORECASE,
)
_JUDGES_THE_ATTEMPT = re.compile(r"\b(?:no|not|nope|wrong|too|yes|works)\b", re.IGNORECASE)
_CUES = (openings.NEW_ATTEMPT, openings.SUMMARY, SECOND_THOUGHT, _JUDGES_THE_ATTEMPT)


@dataclass(frozen=True, eq=False)
class Rules:
    """How one problem's calculations are found."""

    question: str
    given: Sequence[int] = ()
    """The numbers that every attempt starts from, as in Countdown. Without any, a retry follows a second thought."""
    find_openings: Callable[[str, str], Sequence[openings.Opening]] = openings.find_openings
    """In a text, beside its question, where no numbers are given."""
    starts_at_once: bool = False
    """Whether the format has no room for a preamble."""


@dataclass(frozen=True)
class _Attempts:
    """What the finished sentences have shown."""

    count: int = 0
    available: tuple[str, ...] = ()
    """The numbers that the current attempt has not used up."""
    operations: int = 0
    """In the current attempt."""
    cues: str = ""
    """The words since the last calculation that tell a retry from a summary."""
    reasoning_ended: bool = False


class FreeText(NamedTuple):
    """A `Reading` of free text."""

    rules: Rules
    attempts: _Attempts = _Attempts()
    sentence: str = ""
    """The one under way."""

    def after(self, piece: str) -> "FreeText":
        attempts = self.attempts
        sentence = self.sentence + piece
        while end := _end_of_sentence(sentence):
            attempts, _ = _read(self.rules, attempts, sentence[:end])
            sentence = sentence[end:]
        return FreeText(self.rules, attempts, sentence)

    @property
    def role(self) -> Role:
        return _role(*self)

    @property
    def is_past_entrance(self) -> bool:
        return self.attempts.count > 0


def _end_of_sentence(text: str) -> int:
    """Where its first sentence ends, or 0 if that is still under way. The space after a sentence starts the next."""
    if end := _SENTENCE_END.search(text, 1, LONGEST_SENTENCE):
        return end.end()
    if len(text) <= LONGEST_SENTENCE:
        return 0
    return max(text.rfind(" ", 0, LONGEST_SENTENCE), LONGEST_SENTENCE // 2)


@lru_cache(maxsize=1 << 15)
def _role(rules: Rules, before: _Attempts, sentence: str) -> Role:
    if not sentence and (rules.starts_at_once or not rules.given):
        return Role.FIRST_OPERAND if rules.starts_at_once else Role.FIRST_TOKEN
    attempts, calculation_end = _read(rules, before, sentence)
    states_an_answer = "\\boxed" in sentence or ANSWER_PHRASE.search(sentence)
    if (attempts.count and attempts.reasoning_ended) or (states_an_answer and (attempts.count or not rules.given)):
        return Role.ANSWER
    rest = sentence[calculation_end:][-LOOKED_BACK:]
    if calculation_end and _CALCULATION_GOES_ON.match(rest):
        return _inside(attempts.count)

    unfinished = _UNFINISHED.search(rest)
    lead = rest[: unfinished.start()] if unfinished else rest
    would_open = not attempts.count or _would_retry(rules, attempts, unfinished and unfinished["number"])
    if unfinished and unfinished["operator_written"]:
        return _inside(attempts.count + would_open)
    if would_open and (unfinished or _NUMBER_MAY_FOLLOW.search(lead)) and not _RESTATEMENT.search(lead):
        return Role.RETRY if attempts.count else opening_role(rest[len(lead) :], list(map(str, rules.given)))
    if _is_between_attempts(rules, attempts, sentence):
        return Role.RETRY_OR_STOP
    return _inside(attempts.count + would_open) if attempts.count else Role.PREAMBLE


def _inside(attempt: int) -> Role:
    return Role.FIRST_ATTEMPT if attempt == 1 else Role.LATER_ATTEMPT


def _would_retry(rules: Rules, attempts: _Attempts, number: str | None) -> bool:
    """Whether a calculation that began here, with this number if one is written, would open another attempt."""
    if not rules.given:
        return bool(SECOND_THOUGHT.search(attempts.cues))
    given = list(map(str, rules.given))
    if number and not any(operand.startswith(plain_number(number)) for operand in given):
        return False
    if openings.NEW_ATTEMPT.search(attempts.cues):
        return True
    return _is_over(rules, attempts) and not openings.SUMMARY.search(attempts.cues)


def _is_over(rules: Rules, attempts: _Attempts) -> bool:
    """Whether the current attempt has used all the given numbers, or has been judged."""
    return attempts.operations >= len(rules.given) - 1 or bool(_JUDGES_THE_ATTEMPT.search(attempts.cues))


def _is_between_attempts(rules: Rules, attempts: _Attempts, sentence: str) -> bool:
    """With no given numbers an attempt has no end, so any sentence may begin with a second thought."""
    if rules.given:
        return attempts.count > 0 and (_is_over(rules, attempts) or bool(openings.NEW_ATTEMPT.search(attempts.cues)))
    return bool(SECOND_THOUGHT.search(sentence) or (attempts.count and _AT_A_SENTENCE_START.search(sentence[-1:])))


@lru_cache(maxsize=1 << 13)
def _read(rules: Rules, attempts: _Attempts, sentence: str) -> tuple[_Attempts, int]:
    """The attempts after this sentence, and where the last calculation that counted ends in it."""
    if attempts.count and attempts.reasoning_ended:
        return attempts, 0
    attempts, end = (_by_given_numbers if rules.given else _by_second_thoughts)(rules, attempts, sentence)
    said = attempts.cues + " " + sentence[end:]
    cues = " ".join(found[0] for cue in _CUES if (found := cue.search(said)))
    has_ended = attempts.reasoning_ended or bool(END_OF_REASONING.search(sentence))
    return replace(attempts, cues=cues, reasoning_ended=has_ended), end


def _by_given_numbers(rules: Rules, attempts: _Attempts, sentence: str) -> tuple[_Attempts, int]:
    fresh = Counter(map(str, rules.given))
    end = 0
    for chain in openings.chains(sentence):
        if not attempts.count and openings.is_copied(sentence, rules.question, rules.given, chain):
            continue
        between = attempts.cues + " " + sentence[end : chain.opening.start]
        available = Counter(attempts.available)
        if not attempts.count or openings.starts_again(between, Counter(chain.operands), available, fresh):
            attempts = replace(attempts, count=attempts.count + 1, operations=0)
            available = fresh
        left = tuple(sorted(chain.leaves(available).elements()))
        attempts = replace(attempts, available=left, operations=attempts.operations + len(chain.operands) - 1, cues="")
        end = chain.end
    return attempts, end


def _by_second_thoughts(rules: Rules, attempts: _Attempts, sentence: str) -> tuple[_Attempts, int]:
    start = 0
    if attempts.count and not SECOND_THOUGHT.search(attempts.cues):
        if not (second_thought := SECOND_THOUGHT.search(sentence)):
            return attempts, 0
        start = second_thought.end()
    if not (found := rules.find_openings(sentence[start:], "" if attempts.count else rules.question)):
        return attempts, 0
    return replace(attempts, count=attempts.count + len(found), cues=""), start + found[-1].end
