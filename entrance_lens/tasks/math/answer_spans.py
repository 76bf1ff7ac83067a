"""Which span of a completion is its answer. math-verify only compares that span with the gold answer.

The reply after `</think>` is read first, and the whole completion only if the reply states nothing. Answer tags narrow
the text to what they hold. In it the answer is the last box, or else the last `####` line, or else what follows the
last "Answer:", or else the last formula.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from entrance_lens.tasks.math import notation
from entrance_lens.tasks.text.answers import ANSWER_PHRASE, CLOSING_TAG, boxed, line_end, tagged
from entrance_lens.tasks.text.openings import NUMBER

_DELIMITED = (
    r"\$\$[^$]+\$\$|\\\[.+?\\\]|\\\(.+?\\\)"
    r"|(?<![\\0-9])\$(?:\\\$|[^$\n]){1,300}?(?<![-+*/=\\])(?<![-+*/=] )\$(?![0-9<])"  # Not from one price to the next.
)
_AMOUNT = (
    rf"(?:[0-9]+ [0-9]+/[0-9]+|[0-9]{{1,3}}(?:[ \u00a0\u202f][0-9]{{3}})+(?![0-9])|{NUMBER})"
    r"(?:[:,][0-9]+|[eE][-+]?[0-9]+| (?:thousand|million|billion|percent)\b)?"
)
_BRACES = r"\{(?:[^{}]|\{[^{}]*\})*+\}"
_COMMAND = rf"\\(?!times|cdot|div)[A-Za-z]+(?:{_BRACES})*+"
_LETTER = r"(?<![A-Za-z'’])[A-Za-z](?![A-Za-z'’])"
_OPERAND = rf"\(*+[-−–]?(?:\\?[$€£¥₹])?(?:{_AMOUNT}|{_COMMAND}|{_LETTER}|[√π]|(?<=\^){_BRACES})++(?:\\?%|°|\))*+"
_SIGN = r"[-−–+*/×·÷^=]|\\times|\\cdot|\\div"
_OPERATOR_WORDS = {"plus": "+", "minus": "-", "times": "*", "x": "*", "multiplied by": "*", "divided by": "/"}
_OPERATOR_WORD = rf"(?<=[0-9)]) ({'|'.join(_OPERATOR_WORDS)}) (?=[0-9($])"
_PLAIN = rf"(?<![\w^]){_OPERAND}(?:(?: ?(?:{_SIGN}) ?|(?=\()){_OPERAND})*+(?: ?[-+*/×÷](?= *$))?"
_FORMULA = re.compile(rf"(?P<delimited>{_DELIMITED})|{_PLAIN}", re.DOTALL)
_EMPHASIS = re.compile(r"(?<![0-9])\*\*|\*\*(?![0-9])|__|`|(?<!\S)[*_](?=[^\s{])|(?<=\S)[*_](?=[.,!]?(?:\s|$))")
_DELIMITERS = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]")
_FILLER_AT_THE_END = re.compile(r"(?: |~|(?<!\\),|(?<!\.)(?<!\\right)\.|(?<!\\)\\(?:[,;:! ]|q?quad|$)){1,8}$")
_WORDS = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{2,}[:,]? [A-Za-z0-9$(\\]|[.!?] | \([A-Za-z0-9][^()]* [A-Za-z]{2,}")
_OPTION = re.compile(r"(?<![\w\\])(?!(?:A|I) (?!is\b|because\b)[a-z]|I['’])[A-J](?!\w)")
MAX_ANSWER_CHARACTERS = 10_000
UNMARKED_CHARACTERS = 2_000
"""Sentences are searched for a formula only in so many of their last characters."""
_BOLD = re.compile(r"\s*\*\*([^*]+)\*\*")
_A_STEP = re.compile(r"[0-9)] ?=")


class Formula(NamedTuple):
    latex: str
    opens_the_text: bool


def formulas_in(text: str, *, commas_join: bool) -> list[Formula]:
    """In order. Values of one thing with only "and" or "or" between them are one list, or a comma if `commas_join`.

    >>> [formula.latex for formula in formulas_in("Pay $5 plus $6 for 3 2/5 m^2, or $x$ or 9.", commas_join=False)]
    ['5 + 6', '3 2/5', 'x, 9']
    """
    text = re.sub(_OPERATOR_WORD, lambda word: f" {_OPERATOR_WORDS[word[1]]} ", without_emphasis(text))
    joiner = re.compile(r",? (?:and|or) |, ?" if commas_join else r",? (?:and|or) ")
    formulas: list[Formula] = []
    end = 0
    for found in _FORMULA.finditer(text):
        if not found["delimited"] and not re.search(r"(?<![\^0-9])[0-9]|\\[A-Za-z]|π", found[0]):
            continue  # A word of one letter, or a unit.
        latex = as_latex(found[0])
        if formulas and joiner.fullmatch(text, end, found.start()) and _subject(formulas[-1].latex) == _subject(latex):
            formulas[-1] = formulas[-1]._replace(latex=f"{formulas[-1].latex}, {latex}")
        else:
            formulas.append(Formula(latex, not text[: found.start()].strip()))
        end = found.end()
    return [formula._replace(latex=_without_stray_brackets(formula.latex)) for formula in formulas]


def options_in(text: str) -> list[Formula]:
    """The letters that name options of a multiple choice.

    >>> [option.latex for option in options_in("A line is wrong, so I pick (C).")]
    ['C']
    """
    text = without_emphasis(text)
    return [Formula(found[0], not text[: found.start()].strip(" ($")) for found in _OPTION.finditer(text)]


def has_words(text: str) -> bool:
    """Whether it is a sentence, and no formula with a unit."""
    return bool(_WORDS.search(re.sub(r"\\text\{[^{}]*\}", "", text)))


def without_emphasis(text: str) -> str:
    """Without Markdown's marks for bold, italics and code."""
    return _EMPHASIS.sub("", text)


def as_latex(formula: str) -> str:
    """Without math delimiters, and without filler at the end, after which math-verify finds no unit or digit group."""
    words = " ".join(_DELIMITERS.sub("", formula).split())
    return _FILLER_AT_THE_END.sub("", words)


def _subject(latex: str) -> str:
    """What an equation is about, which `x_1` and `x_2` share. A bare value is about nothing."""
    left_side, equals, _ = latex.partition("=")
    return left_side.partition("_")[0].strip() if equals else ""


def _without_stray_brackets(latex: str) -> str:
    """Those of the sentence around it. A half-open interval has as many that open as that close."""
    surplus = len(re.findall(r"[(\[]", latex)) - len(re.findall(r"[)\]]", latex))
    if surplus > 0:
        return latex.removeprefix("(")
    return latex.removesuffix(")") if surplus < 0 else latex


def gold_answer(answer: str) -> str:
    """Benchmarks give bare LaTeX, LaTeX between dollar signs, or a worked solution that ends in a box."""
    boxes = boxed(answer)
    latex = boxes[-1].text if boxes else answer
    from_numpy = re.sub(r"(?<=[0-9])\.(?=/)", "", latex).replace("np.", "\\")  # Minerva has some in its notation.
    return as_latex(from_numpy)


@dataclass(frozen=True)
class AnswerReader:
    """For one problem. The gold answer says only what kind of thing is sought: a number, an option or a formula."""

    gold: str
    question: str

    def stated_in(self, completion: str) -> str | None:
        """The answer as LaTeX, or None if the completion states none."""
        reply = completion.rpartition("</think>")[2]
        reopens_the_tags = tagged(reply) and CLOSING_TAG not in reply.lower() and CLOSING_TAG in completion.lower()
        answer = self._in_text(completion if reopens_the_tags else reply)
        if answer or tagged(reply) or boxed(reply) or ANSWER_PHRASE.search(reply):
            return answer
        in_the_thought = self._in_text(completion) if reply != completion else None
        return in_the_thought or self._as_one_word(reply)

    @cached_property
    def _seeks_a_number(self) -> bool:
        return notation.is_number(self.gold)

    def _as_one_word(self, reply: str) -> str | None:
        """A reply such as "Yes." needs no mark."""
        word = without_emphasis(reply).strip().rstrip(".!")
        return word if word.isalpha() and not self._seeks_a_number else None

    def _in_text(self, text: str) -> str | None:
        inside_tags = "".join(tag.text.strip() for tag in tagged(text)[-1:])
        text = inside_tags or text
        if boxes := boxed(text):
            return self._as_marked(as_latex(boxes[-1].text))
        if hash_lines := notation.HASH_LINE.findall(text):
            return self._after_a_mark(hash_lines[-1])
        if phrases := list(ANSWER_PHRASE.finditer(text)):
            return self._after_the_phrase(text, phrases[-1])
        if inside_tags and self._stands_alone(text):
            return self._after_a_mark(text)
        return self._last_formula(text)

    def _after_the_phrase(self, text: str, phrase: re.Match[str]) -> str | None:
        """The answer is on its line. At the very start, "Answer:" may only open a worked solution."""
        end = line_end(text, phrase)
        line = text[phrase.end() : end]
        rest = text[end:].strip()
        if rest and not text[: phrase.start()].strip():
            is_an_answer = self._stands_alone(line) or self._opening_formula(line)
            if _A_STEP.search(line) or not is_an_answer:
                return self._last_formula(text[phrase.end() :])
        return self._after_a_mark(line) or self._last_formula(rest)

    def _after_a_mark(self, line: str) -> str | None:
        """The line, if it is no sentence. Or else the formula that it starts with, or else its last."""
        bold = _BOLD.match(line)
        if bold and self._stands_alone(bold[1]):
            line = bold[1]
        if not self._stands_alone(line):
            return self._opening_formula(line) or self._last_formula(line)
        formula = without_emphasis(line).strip().strip("*")
        if "!" not in self.gold:  # Outside LaTeX, it ends the sentence.
            formula = formula.rstrip("!")
        return self._as_marked(as_latex(formula))

    def _stands_alone(self, line: str) -> bool:
        bare = without_emphasis(line).strip()
        is_an_option = re.match(r"\(?[A-J][).:] ", bare) and notation.labelled_option(bare)
        return bool(bare.strip("$\\[]*.: ")) and bool(is_an_option or not has_words(bare))

    def _opening_formula(self, line: str) -> str | None:
        formulas = self._formulas(line[:UNMARKED_CHARACTERS])
        return self._as_unmarked(formulas[0].latex) if formulas and formulas[0].opens_the_text else None

    def _last_formula(self, text: str) -> str | None:
        ending = text[-UNMARKED_CHARACTERS:]
        if ending != text:
            ending = ending.partition("\n")[2].strip() or ending
        formulas = self._formulas(ending)
        return self._as_unmarked(formulas[-1].latex) if formulas else None

    def _formulas(self, text: str) -> list[Formula]:
        """Where a number is sought, a bare symbol is none, and arithmetic in brackets is an aside."""
        option = notation.labelled_option(self.gold)
        if option and not option[1]:
            return options_in(text)
        formulas = formulas_in(text, commas_join=not self._seeks_a_number)
        if not self._seeks_a_number:
            return formulas
        with_digits = [formula for formula in formulas if re.search(r"(?<!_)[0-9]", formula.latex)]
        return [formula for formula in with_digits if not _is_an_aside(formula.latex)]

    def _as_marked(self, formula: str) -> str | None:
        """A marked answer may be any form of the value, such as a power, but no arithmetic that is still to do."""
        if len(formula) > MAX_ANSWER_CHARACTERS:
            return formula  # The grader refuses it unread.
        if "=" not in self.gold:
            formula = notation.result_of(formula, self.question)
        is_unfinished = self._seeks_a_number and notation.is_arithmetic(formula)
        return None if is_unfinished or not formula else formula

    def _as_unmarked(self, formula: str) -> str | None:
        """In a sentence, a power or a division may as well be the question again."""
        answer = self._as_marked(formula)
        return None if answer and self._seeks_a_number and notation.is_calculation(answer) else answer


def _is_an_aside(formula: str) -> bool:
    return bool(re.fullmatch(r"\([^()]*\)", formula)) and notation.is_arithmetic(formula)
