"""The formulas that stand in sentences: between math delimiters, or as plain numbers with what joins them."""

import re
from typing import NamedTuple

from entrance_lens.tasks.text.notation import NUMBER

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
