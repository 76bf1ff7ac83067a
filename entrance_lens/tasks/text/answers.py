"""Where a completion ends, and where it marks an answer. Each search takes time in proportion to the text."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from entrance_lens.tasks.math.notation import HASH_LINE

AnswerRule = Literal["last", "first"]
OTHER_RULE: dict[AnswerRule, AnswerRule] = {"last": "first", "first": "last"}
CLOSING_TAG = "</answer>"
END_TOKENS = (
    *("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|return|>"),
    *("</s>", "<eos>", "<end_of_turn>", "<｜end▁of▁sentence｜>"),
)
"""As the tokenizers of the usual model families spell them."""

_TAG = re.compile(r"<(/?)answer>", re.IGNORECASE)
_BOX_OR_BRACE = re.compile(r"(\\(?:boxed|fbox) ?\{)|\\.|[{}]")
_BETWEEN_LISTED = re.compile(
    r"(?:[\s$]|\\[()\[\] ,;]|\\q?quad)*+(?:,(?: ?(?:and|or))?|and|or|\\text\{[ ,]*(?:and|or) *\})"
    r"(?:[\s$]|\\[()\[\] ,;]|\\q?quad)*+(?:\w{1,3} ?= ?)?"
)
ANSWER_PHRASE = re.compile(r"\banswer(?: is\b:?|\*{0,2}:)", re.IGNORECASE)
_ANSWER_LINE = re.compile(rf"(?:{ANSWER_PHRASE.pattern}|^####(?= *[-$0-9]))[ *]*+[^\n]{{1,200}}+(?=\n)", re.I | re.M)
_REST_OF_LINE = re.compile(r"(?:[\s*]|\\\[|\$\$)*+[^\n]*")


class Marked(NamedTuple):
    text: str
    end: int
    """Where its mark closes."""


def tagged(completion: str) -> list[Marked]:
    """What stands in each pair of answer tags. An unclosed tag counts only if no pair holds anything."""
    pairs = []
    opened = None
    for tag in _TAG.finditer(completion):
        if tag[1] and opened is not None:
            pairs.append(Marked(completion[opened : tag.start()], tag.end()))
        opened = None if tag[1] else tag.end()
    unclosed = [] if opened is None else [Marked(completion[opened:], len(completion))]
    return [pair for pair in pairs if pair.text.strip()] or unclosed or pairs


def boxed(completion: str) -> list[Marked]:
    r"""What stands in each whole box. Boxes with only a comma, "and" or "or" between them are one answer.

    >>> [box.text for box in boxed(r"\boxed{1}. No: $\boxed{2}$ and $\boxed{\frac{1}{3}}$. \boxed{4")]
    ['1', '2, \\frac{1}{3}']
    """
    answers: list[tuple[dict[str, None], int]] = []
    for start, box in _boxes(completion):
        listed = answers and _BETWEEN_LISTED.fullmatch(completion, answers[-1][1], start)
        parts = answers.pop()[0] if listed else {}
        parts[box.text.strip()] = None
        answers.append((parts, box.end))
    return [Marked(", ".join(parts), end) for parts, end in answers]


def _boxes(completion: str) -> Iterator[tuple[int, Marked]]:
    """Each innermost box that holds something, with the place where it starts."""
    box = None
    depth = 0
    for mark in _BOX_OR_BRACE.finditer(completion):
        if mark[1]:
            box = mark
            depth = 1
        elif box and not (depth := depth + (mark[0] == "{") - (mark[0] == "}")):
            if (inside := completion[box.end() : mark.start()]).strip():
                yield box.start(), Marked(inside, mark.end())
            box = None


def line_end(completion: str, phrase: re.Match[str], most: int = 10_000) -> int:
    """The end of the first line after an `ANSWER_PHRASE` that holds something, or just past its `most` characters."""
    rest = _REST_OF_LINE.match(completion, phrase.end(), phrase.end() + most + 1)
    return rest.end() if rest else len(completion)


def through_first_answer(completion: str) -> str:
    """The completion as if it had stopped there: at the first answer tags, box, `####` or `Answer:` line."""
    if marked := tagged(completion) or boxed(completion):
        return completion[: marked[0].end]
    if hash_line := HASH_LINE.search(completion):
        return completion[: hash_line.end()]
    phrase = ANSWER_PHRASE.search(completion)
    return completion[: line_end(completion, phrase)] if phrase else completion


def has_several_answers(completion: str) -> bool:
    """Whether more than one is marked, so that the first and the last may differ."""
    marked = tagged(completion) or boxed(completion) or HASH_LINE.findall(completion)
    return len(marked or ANSWER_PHRASE.findall(completion)) > 1


def through_last_whole_answer(completion: str, *, starts_in_a_thought: bool) -> str | None:
    r"""A cut-off completion as if it had stopped after its last whole answer, or None if it has none.

    A box or an answer's line inside a thought that is still open may be only a guess. Answer tags count anywhere.

    >>> through_last_whole_answer(r"So \boxed{4}. Next, \boxed{", starts_in_a_thought=False)
    'So \\boxed{4}'
    """
    closed_tags = [tag for tag in tagged(completion) if completion[: tag.end].lower().endswith(CLOSING_TAG)]
    if closed_tags:
        return completion[: closed_tags[-1].end]
    thought_end = completion.rfind("</think>")
    if is_in_a_thought(completion) or (starts_in_a_thought and thought_end < 0):
        return None
    ends = [box.end for box in boxed(completion)] or [line.end() for line in _ANSWER_LINE.finditer(completion)]
    return completion[: ends[-1]] if ends and ends[-1] > thought_end else None


def is_in_a_thought(text: str) -> bool:
    return text.rfind("<think>") > text.rfind("</think>")


def ends_a_thought_it_did_not_open(completion: str) -> bool:
    before, end, _ = completion.partition("</think>")
    return bool(end) and "<think>" not in before
