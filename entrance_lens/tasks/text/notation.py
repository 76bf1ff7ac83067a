"""How numbers, operators and second thoughts are written in prose and LaTeX, as regular expressions."""

import re
from functools import lru_cache

GAP = r"(?:[ \t\u00a0\u202f]|\\[,;! ]){0,12}+"
NUMBER = r"(?:[0-9]{1,3}(?:(?:,|\{,\}|\\,)[0-9]{3}){1,9}(?![0-9])|[0-9]{1,30}+(?![0-9]))(?:\.[0-9]++)?|\.[0-9]++"
_SPELLINGS = {
    "+": r"\+|plus\b",
    "-": r"[-−–]|minus\b",
    "*": r"\\?\*(?!\*)|[×·⋅]|\\times|\\cdot(?!s)|[xX](?![A-Za-z])|times\b|multiplied by\b",
    "/": r"/(?!/)|÷|\\div|divided by\b|\}\{",
}
_OPERATOR = "|".join(_SPELLINGS.values())
BEFORE = rf"(?:(?:[(\[{{$€£`]|\\\$|\\left\(|\\[dt]?frac\{{|\*\*(?=[0-9])|[-−](?=[0-9(])){GAP}){{0,8}}"
AFTER = rf"(?:{GAP}(?:[)\]%`]|\\%|\\right\)|\}}(?!\{{)|\*\*(?![0-9(])|\$(?![0-9.]))){{0,8}}"
_WORD = r"(?!(?:plus|minus|times|divided|multiplied|[xX]|is|and|or|to|so)\b)[A-Za-z][A-Za-z'’]{0,20}+"
UNIT = rf"(?:{GAP}\\text\{{[^{{}}\n]{{0,30}}\}}|(?:[ /]{_WORD}|[a-w]{{2,4}}\b){{1,4}}?(?=[^\n.=]{{0,120}}=))"
LINK = rf"{AFTER}(?P<unit>{UNIT}{AFTER})??{GAP}(?P<operator>{_OPERATOR})"

NUMBERING = re.compile(r"\b(?:step|attempt|option|case|approach|method|day|week) #?$", re.IGNORECASE)
SECOND_THOUGHT = re.compile(r"\b(?:wait|alternatively|instead|try again|another (?:way|approach)|mistake)\b", re.I)
END_OF_REASONING = re.compile(r"</think>|<answer>")


@lru_cache
def sign_of(operator: str) -> str:
    return next(sign for sign, spelled in _SPELLINGS.items() if re.fullmatch(spelled, operator))


def plain_number(number: str) -> str:
    """
    >>> plain_number("1,200.50"), plain_number(".5"), plain_number("20.00")
    ('1200.5', '0.5', '20')
    """
    if number.isdigit():
        return number
    whole, _, fraction = re.sub(r"[^0-9.]", "", number).partition(".")
    return f"{whole or 0}.{fraction.rstrip('0')}".rstrip(".")
