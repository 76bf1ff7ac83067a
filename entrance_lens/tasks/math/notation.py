"""What a formula states, and the notation that math-verify misreads."""

import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

TEXT = r"\\(?:text|textbf|mathrm|mathbf|mbox)"
HASH_LINE = re.compile(
    r"(?<!#)#### *(?![*_]*[0-9]+[.):] +\S)(?=[*_$\\({]*(?:[-−.]?[0-9]|\\[a-z]|[A-J]\)?\.?$))(.+)", re.M
)
"""GSM8K's mark. A Markdown heading starts with a word, or with its number and then a word."""
_MANTISSA = r"(?<![\w^./])(?<![\^_]\{)(?<!/ )([0-9]{1,30}(?:\.[0-9]{1,30})?)"
_E_NOTATION = re.compile(rf"{_MANTISSA}[eE]([-+]?[0-9]{{1,3}})(?![\w.^])")
_POWERS = {"thousand": 3, "million": 6, "billion": 9}
_SPACE = r"(?:\\[ ,;]|[ ~\u00a0\u202f])"
_LABELLED_OPTION = re.compile(rf"\(?(?P<letter>[A-J])(?:[).:]|$){_SPACE}*+(?P<content>(?!.*(?<!\w)\(?[A-J](?:\)|$)).*)")
_PERCENT = re.compile(r" ?\\?%$")
_LAST_LETTERS = re.compile(
    rf"(?P<amount>.*?)(?P<space>{_SPACE}{{0,3}})(?<![A-Za-z\\])(?P<letters>[A-Za-z]{{1,2}})"
    r"(?:/[a-z]{1,2})?(?:\^\{?[23]\}?)?"
)
_SURE_UNITS = {"mm", "cm", "dm", "km", "mg", "kg", "ml", "mL", "ft", "in", "yd", "mi", "lb", "oz", "hr", "am", "pm"}
_SURE_UNITS |= {"st", "nd", "rd", "th"}
_UNITS_EVEN_IF_JOINED = set("mgshL")
_UNITS_AFTER_A_SPACE = _UNITS_EVEN_IF_JOINED | set("tldNJWVK")
_BASE = re.compile(r"[0-9A-F.]_\{?([0-9]+)\}*$")
_TIME = re.compile(r"([0-9]{1,2}:[0-9]{2})([ap]m)?")
_WHOLE = "([0-9]{1,30})"
_DIGITS = r"(?:[0-9][0-9,]*(?:\.[0-9]*)?|\.[0-9]+)"
_FRACTION = rf"{_DIGITS}/{_DIGITS}|\\frac(?:\{{-?{_DIGITS}\}}|[0-9])(?:\{{{_DIGITS}\}}|[0-9])"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}|{_FRACTION})")
_QUOTIENT = re.compile(r"-?(?:\\frac\{)?([0-9]{1,30})(?:/|\}\{)([0-9]{1,30})\}?")
_ORNAMENT = re.compile(
    rf"{TEXT}\{{[^{{}}]*\}}(?:\^\{{?[0-9]\}}?)?|\^\{{?\\circ\}}?|\\?%|\\left|\\right|\\[ ,;!]|\{{,\}}|[ ~]"
)
_OPERATOR = r"[-+*×·÷]|\\times|\\cdot|\\div"
_ONLY_ARITHMETIC = re.compile(rf"(?:[0-9.,/(){{}}]|\\frac|{_OPERATOR})+")
_OPERATION = re.compile(rf"[0-9)}}](?:{_OPERATOR})|[0-9)]\(")
_INNERMOST_BRACKETS = re.compile(r"[(\[{][^()\[\]{}]*[)\]}]")
_EQUALS = re.compile(r"(?<![<>!])=")
_COMBINES_UNKNOWNS = re.compile(r"^[0-9]|(?<![({,])-|[+*/^]|\\(?:[dt]?frac|sqrt|cdot|times)")
MOST_NESTED_BRACKETS = 20


def _written_out(number: re.Match[str]) -> str:
    exponent = number[number.lastindex or 2]
    return f"{Decimal(f'{number[1]}e{_POWERS.get(exponent, exponent)}'):f}"


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, fixed, repeating = decimal.groups()
    value = Fraction(int(f"0{whole}{fixed}{repeating}") - int(f"0{whole}{fixed}"), 10 ** len(fixed))
    value /= 10 ** len(repeating) - 1
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _as_improper_fraction(mixed: re.Match[str]) -> str:
    whole, numerator, denominator = (int(part) for part in mixed.groups() if part)
    return rf"\frac{{{whole * denominator + numerator}}}{{{denominator}}}"


_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    ("[−–]", "-"),
    ("[€£¥₹]", ""),
    ("°", r"^\\circ"),
    ("π", r"\\pi "),
    (r"√([0-9]+|\([^()]*\))", r"\\sqrt{\1}"),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\mathrm\{([ie])\}", r"\1"),
    (rf"^{TEXT}\{{([-0-9][^{{}}]*)\}}$", r"\1"),
    (rf" ?(?:{TEXT}\{{ ?(?:percent|\\?%) ?\}}|\bpercent\b)", r"\\%"),
    (
        rf"(?<![\w.^/\\]){_WHOLE}(?:{_SPACE}+{_WHOLE}/{_WHOLE}(?![\w.^])|{_SPACE}*\\frac\{{{_WHOLE}\}}\{{{_WHOLE}\}}(?!\^))",
        _as_improper_fraction,
    ),
    (rf"(?<=[0-9])(?<![\^_][0-9]){_SPACE}(?=[0-9]{{3}}(?![0-9]))", ""),
    (r"([0-9]{0,30})\.([0-9]{0,30})\\overline\{([0-9]{1,30})\}", _as_fraction),
    (rf"{_MANTISSA} ?(?:\\times|\\cdot|[×*x]) ?10\^(?:\{{ ?([-+]?[0-9]{{1,3}}) ?\}}|(-?[0-9]{{1,3}})\b)", _written_out),
    (rf"{_MANTISSA} ?(?:{TEXT}\{{ ?(thousand|million|billion) ?\}}|(thousand|million|billion)\b)", _written_out),
    (
        r"^(-?[0-9][0-9.,/]*|-?\\frac\{[0-9]+\}\{[0-9]+\})"
        r"(?: (?!pi\b|[a-cx-z]{2}\b(?<!by))[A-Za-z]{2,}){1,3}(?:\^[23])?$",
        r"\1",
    ),
    (rf"(?<=[0-9]) ?{TEXT}\{{[^{{}},]*? (?:or|and) \}}|(?<=[0-9]) ?{TEXT}\{{[^{{}}]*\}},", ","),
]


def rewritten(formula: str) -> str:
    r"""In notation that math-verify reads rightly.

    >>> rewritten(r"3.2 \times 10^{4}"), rewritten("1 1/4 cups")
    ('32000', '\\frac{5}{4}')
    """
    for pattern, replacement in _REWRITES:
        formula = re.sub(pattern, replacement, formula)
    return formula.strip()


def readings(formula: str, other: str = "", question: str | None = None) -> list[str]:
    r"""Each way to take a formula that is to be compared with the `other` one. The likeliest comes first.

    An answer comes with its `question`, and a gold answer with none.

    >>> readings("6e-3"), readings("(C) 12"), readings("4 t"), readings("4t"), readings(r"7.5\%", other="7.5")
    (['0.006', '6e-3'], ['12', 'C'], ['4', '4 t'], ['4t'], ['7.5\\%', '7.5'])
    """
    if option := labelled_option(formula):
        letter, content = option
        return [*readings(content, other, question), letter] if content else [letter]
    formula = rewritten(formula)
    ways = [_E_NOTATION.sub(_written_out, _without_unit_letters(formula, question)), formula]
    if "%" not in rewritten(other):
        ways.append(_PERCENT.sub("", formula))
    return list(dict.fromkeys(ways))


def labelled_option(formula: str) -> tuple[str, str] | None:
    r"""The letter and the content of one option of a multiple choice.

    >>> labelled_option(r"\textbf{(C)}\ 12"), labelled_option("B. a line"), labelled_option("(A) or (B)")
    (('C', '12'), ('B', 'a line'), None)
    """
    unwrapped = re.sub(rf"^{TEXT}\{{([^{{}}]*)\}}", r"\1", formula)
    option = _LABELLED_OPTION.fullmatch(unwrapped.strip())
    return (option["letter"], option["content"]) if option else None


def ends_in_letters(formula: str) -> bool:
    """math-verify would drop a last `t` or `ab` as a unit. `readings` has decided whether they are one."""
    return bool(_LAST_LETTERS.fullmatch(formula))


def _without_unit_letters(formula: str, question: str | None) -> str:
    """`12cm` ends in a unit, and `4t` and `5 - 2 m` do not. `12m` does, unless the question has a variable m.

    In a gold answer, a letter that is joined to its number is a variable.
    """
    ending = _LAST_LETTERS.fullmatch(formula)
    if not ending or not re.search(r"[0-9]", ending["amount"]):
        return formula
    amount = ending["amount"]
    letters = ending["letters"]
    if has_variables(amount):
        return formula
    if letters in _SURE_UNITS:
        return amount
    is_part_of_a_term = re.search(r"[0-9)}] ?[-+]|\\(?:sin|cos|tan|log|ln)", amount)
    as_a_variable = rf"(?<![A-Za-z\\]){letters} ?[-+=]|(?:[-+=$]|\bterms of) ?[0-9]*{letters}\b"
    is_a_variable = not ending["space"] if question is None else re.search(as_a_variable, question)
    units = _UNITS_AFTER_A_SPACE if ending["space"] else _UNITS_EVEN_IF_JOINED
    return amount if letters in units and not is_part_of_a_term and not is_a_variable else formula


def has_variables(formula: str) -> bool:
    """Whether it has letters, other than in commands and in text."""
    return bool(re.search(r"[A-Za-z]", re.sub(rf"{TEXT}\{{[^{{}}]*\}}|\\[A-Za-z]+", "", formula)))


def differ_as_written(gold: str, answer: str) -> bool:
    """math-verify drops the base from `1320_4`, reads a time as a ratio, and multiplies the letters of a word."""
    gold_base = _BASE.search(gold)
    answer_base = _BASE.search(answer)
    if gold_base and answer_base:
        return gold_base[1] != answer_base[1]
    bare_gold = _bare(gold)
    bare_answer = _bare(answer)
    gold_time = _TIME.fullmatch(bare_gold)
    answer_time = _TIME.fullmatch(bare_answer)
    if gold_time and answer_time:
        other_half_of_the_day = bool(gold_time[2] and answer_time[2]) and gold_time[2] != answer_time[2]
        return gold_time[1].lstrip("0") != answer_time[1].lstrip("0") or other_half_of_the_day
    is_product = "".join(sorted(bare_gold)) == gold
    are_words = len(bare_gold) > 2 and (bare_gold + bare_answer).isalpha() and not is_product
    return are_words and bare_gold != bare_answer


def _bare(formula: str) -> str:
    return re.sub(rf"{TEXT}|\\[ ,;!]|[\s{{}}.]", "", formula).casefold()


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
    return not (_NUMBER.fullmatch(figures) or has_variables(figures) or is_a_list)


def result_of(formula: str, question: str) -> str:
    r"""The right side of an equation that gives a result. Any other formula is returned whole.

    An equation gives one if its left side is a name, a calculation, or what the question asks for.

    >>> result_of("x = 2 + 3 = 5", ""), result_of("a + b = 5", "Find $a+b$."), result_of("x + y = 1", "How many?")
    ('5', '5', 'x + y = 1')
    """
    *left_sides, right_side = sides(formula)
    if has_variables(_figures(right_side)) or any(_has_one_value(side, question) for side in left_sides):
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
    """Whether an equation's side is a calculation, a name, or what the question asks for."""
    figures = _ORNAMENT.sub("", side)
    if not has_variables(figures) or not _COMBINES_UNKNOWNS.search(figures):
        return True
    asked = re.sub(r"[{}]", "", _ORNAMENT.sub("", question))
    wanted = re.escape(re.sub(r"[{}]", "", figures))
    return bool(re.search(rf"(?<![-+*/^0-9]){wanted}(?![-+*/^=<>0-9])", asked))


def _figures(formula: str) -> str:
    """Without spaces and units."""
    return _ORNAMENT.sub("", readings(formula, question="")[0])


def _outside_brackets(formula: str) -> str:
    """Of the same length, with all that brackets hold blanked out."""
    for _ in range(MOST_NESTED_BRACKETS):
        formula = _INNERMOST_BRACKETS.sub(lambda brackets: "_" * len(brackets[0]), formula)
    return formula
