"""What a formula states. math-verify would work out `418 + 487`, and take any equation for its right side."""

import re

from entrance_lens.tasks.math import notation

_DIGITS = r"(?:[0-9][0-9,]*(?:\.[0-9]*)?|\.[0-9]+)"
_FRACTION = rf"{_DIGITS}/{_DIGITS}|\\frac(?:\{{-?{_DIGITS}\}}|[0-9])(?:\{{{_DIGITS}\}}|[0-9])"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}|{_FRACTION})")
_QUOTIENT = re.compile(r"-?(?:\\frac\{)?([0-9]{1,30})(?:/|\}\{)([0-9]{1,30})\}?")
_ORNAMENT = re.compile(
    rf"{notation.TEXT}\{{[^{{}}]*\}}(?:\^\{{?[0-9]\}}?)?|\^\{{?\\circ\}}?|\\?%|\\left|\\right|\\[ ,;!]|\{{,\}}|[ ~]"
)
_OPERATOR = r"[-+*×·÷]|\\times|\\cdot|\\div"
_ONLY_ARITHMETIC = re.compile(rf"(?:[0-9.,/(){{}}]|\\frac|{_OPERATOR})+")
_OPERATION = re.compile(rf"[0-9)}}](?:{_OPERATOR})|[0-9)]\(")
_INNERMOST_BRACKETS = re.compile(r"[(\[{][^()\[\]{}]*[)\]}]")
_EQUALS = re.compile(r"(?<![<>!])=")
_COMBINES_UNKNOWNS = re.compile(r"^[0-9]|(?<![({,])-|[+*/^]|\\(?:[dt]?frac|sqrt|cdot|times)")
MOST_NESTED_BRACKETS = 20


def is_number(formula: str) -> bool:
    r"""Whether it is a plain number or fraction, with any unit.

    >>> is_number(r"1 1/4 \text{ cups}"), is_number("2^{10}")
    (True, False)
    """
    return bool(_NUMBER.fullmatch(_figures(formula)))


def is_arithmetic(formula: str) -> bool:
    r"""Whether it is plain numbers that are still to be added, subtracted, multiplied or divided.

    >>> is_arithmetic(r"\frac{418 + 487}{5}"), is_arithmetic(r"-\frac{3}{5}"), is_arithmetic("2^{10} - 1")
    (True, False, False)
    """
    figures = _figures(formula)
    return bool(_ONLY_ARITHMETIC.fullmatch(figures) and _OPERATION.search(figures))


def is_calculation(formula: str) -> bool:
    r"""Whether anything is left to work out in a formula with no variables.

    >>> is_calculation("2^{10}"), is_calculation("84/4"), is_calculation("3/4"), is_calculation("2x")
    (True, True, False, False)
    """
    figures = _figures(formula)
    if quotient := _QUOTIENT.fullmatch(figures):
        return int(quotient[2]) > 0 and int(quotient[1]) % int(quotient[2]) == 0
    is_a_list = "," in _outside_brackets(figures) or not re.search(rf"[\^!/:\\]|{_OPERATOR}|[0-9)]\(", figures)
    return not (_NUMBER.fullmatch(figures) or notation.has_variables(figures) or is_a_list)


def result_of(formula: str, question: str) -> str:
    r"""The right side of an equation that gives a result. Any other formula is returned whole.

    An equation gives one if its left side is a name, a calculation, or what the question asks for.

    >>> result_of("x = 2 + 3 = 5", ""), result_of("a + b = 5", "Find $a+b$."), result_of("x + y = 1", "How many?")
    ('5', '5', 'x + y = 1')
    """
    *left_sides, right_side = sides(formula)
    if notation.has_variables(_figures(right_side)) or any(_has_one_value(side, question) for side in left_sides):
        return right_side
    return formula


def sides(formula: str) -> list[str]:
    """Of an equation, or a chain of them. Any other formula, such as a list of equations, has one."""
    outline = _outside_brackets(formula)
    if re.search(r"(?<!\\)[,;](?!\\!|[0-9]{3}\b)|\b(?:and|or)\b", outline) or re.search(r"\{ ?(?:and|or) ?\}", formula):
        return [formula]
    signs = [sign.start() for sign in _EQUALS.finditer(outline)]
    starts = [0, *(sign + 1 for sign in signs)]
    ends = [*signs, len(formula)]
    return [formula[start:end].strip() for start, end in zip(starts, ends, strict=True)]


def _has_one_value(side: str, question: str) -> bool:
    figures = _ORNAMENT.sub("", side)
    if not notation.has_variables(figures) or not _COMBINES_UNKNOWNS.search(figures):
        return True
    asked = re.sub(r"[{}]", "", _ORNAMENT.sub("", question))
    wanted = re.escape(re.sub(r"[{}]", "", figures))
    return bool(re.search(rf"(?<![-+*/^0-9]){wanted}(?![-+*/^=<>0-9])", asked))


def _figures(formula: str) -> str:
    """Without spaces and units."""
    return _ORNAMENT.sub("", notation.readings(formula, question="")[0])


def _outside_brackets(formula: str) -> str:
    """Of the same length, with all that brackets hold blanked out."""
    for _ in range(MOST_NESTED_BRACKETS):
        formula = _INNERMOST_BRACKETS.sub(lambda brackets: "_" * len(brackets[0]), formula)
    return formula
