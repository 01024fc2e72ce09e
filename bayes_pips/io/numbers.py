"""Numbers as spreadsheets write them."""

import math
import re
from collections.abc import Iterable

_GROUP_MARKS = " '’\u00a0\u202f"
_EITHER_MARK = re.compile(r"[+−-]?[1-9]\d{0,2}[.,]\d{3}%?")


def is_ambiguous(text: str) -> bool:
    """Whether the mark in a number such as 1,234 could be a decimal mark or could group thousands."""
    return bool(_EITHER_MARK.fullmatch(text))


def evident_decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark of the first number that can be read in only one way."""
    for text in texts:
        if "." in text or "," in text:
            marks = [mark for mark in ".," if not math.isnan(parse_number(text, mark))]
            if len(marks) == 1:
                return marks[0]
    return None


def parse_number(text: str, decimal: str) -> float:
    """The value of a decimal, a fraction or a percentage, or NaN if `text` is none of them."""
    if text.endswith("%"):
        return _parse_decimal(text[:-1], decimal) / 100
    numerator, slash, denominator = text.partition("/")
    divisor = _parse_decimal(denominator, decimal) if slash else 1.0
    return _parse_decimal(numerator, decimal) / divisor if divisor else math.nan


def _parse_decimal(text: str, decimal: str) -> float:
    whole, mark, rest = text.strip().replace("−", "-").partition(decimal)
    group = f"[{_GROUP_MARKS}{',' if decimal == '.' else '.'}]"
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({group}\d{{3}})+", whole):
        whole = re.sub(group, "", whole)
    try:
        return math.nan if "." in whole else float(whole + "." * len(mark) + rest)
    except ValueError:
        return math.nan
