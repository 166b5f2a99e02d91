"""What a table's cell spells: a number, a date, a boolean or text. No other cell has a say."""

import re
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any, NamedTuple

from hybrid_retriever.metadata.cells import (
    BOOLEANS,
    CURRENCY,
    FloatCell,
    IntCell,
    TextCell,
    bare,
    code_cell,
    typed_cell,
)

NUMBER = re.compile(
    r"(?P<sign>[-−]?)"
    r"(?P<whole>\d{1,18}|[1-9]\d{0,2}(?P<group>[.,'’\s])\d{3}(?:(?P=group)\d{3}){0,4})"
    r"(?:(?P<mark>[.,])(?P<fraction>\d+))?(?P<exponent>[eE][-+]\d\d?)?"
)
POINT_OR_GROUP = re.compile(r"[-−]?[1-9]\d{0,2}([.,])\d{3}")
# Postcodes; versions; telephone numbers and addresses. As numbers, they would lose something.
CODE = re.compile(r"0\d.*|\d+\.\d*[1-9]0+|\d{3}([.,\s]\d{3}){2,}|\d+(\.\d{3}){3}")
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)?(Z|[-+][\d:]+)?)?")
DAY_AND_TIME = re.compile(r"(.{6,20}?)( \d\d?:\d\d(:\d\d)?( [AP]M)?)?", re.IGNORECASE)
DAYS = {  # where a shape has two formats, the day comes first in the first
    r"\d\d?/\d\d?/\d{4}": ("%d/%m/%Y", "%m/%d/%Y"),
    r"\d\d?-\d\d?-\d{4}": ("%d-%m-%Y", "%m-%d-%Y"),
    r"\d\d\.\d\d\.\d{4}": ("%d.%m.%Y",),  # with fewer digits, it may be a version
    r"\d{4}/\d\d?/\d\d?": ("%Y/%m/%d",),
    r"\d\d? \w+ \d{4}": ("%d %b %Y", "%d %B %Y"),
    r"\d\d?-\w{3}-\d{4}": ("%d-%b-%Y",),
    r"\w+ \d\d?, \d{4}": ("%b %d, %Y", "%B %d, %Y"),
}
TIMES = (" %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


class Meaning(NamedTuple):
    value: Any
    kind: str  # in words: what the other cells of its column are likely to be too
    doubt: str = ""  # its two meanings, if it has two


def read_cell(cell: str, delimiter: str = ",", notation: str | None = None) -> Meaning:
    """`delimiter` is empty in a spreadsheet, whose numbers have a point whatever the notation."""
    if cell.lower() in BOOLEANS:
        return Meaning(BOOLEANS[cell.lower()], "true or false")
    typed = _number(cell, delimiter, notation) or _date(cell, notation)
    return typed or Meaning(TextCell(cell), "text")


def read_value(text: str) -> Any:
    """Of a field that stands alone. A number that would be written otherwise stays text."""
    value = read_cell(text).value
    is_changed = isinstance(value, IntCell | FloatCell) and str(value) != text
    return code_cell(text, bare(value)) if is_changed else value


def _number(cell: str, delimiter: str, notation: str | None) -> Meaning | None:
    before, *currency = CURRENCY.split(cell, maxsplit=1)
    symbol, after = currency or ("", "")
    digits = before + after
    if (after and before.strip("-−")) or not (parts := NUMBER.fullmatch(digits)):
        return None
    sign = "-" if parts["sign"] else ""
    whole, fraction = re.sub(r"\D", "", parts["whole"]), parts["fraction"] or ""
    if parts["exponent"] and len(whole) > 1:
        return None  # a part number
    if parts["mark"] and parts["mark"] == parts["group"]:
        return None
    kind = f"amounts in {symbol}" if symbol else "numbers"
    value: float = int(sign + whole)
    if fraction or parts["exponent"]:
        exact = Decimal(f"{sign}{whole}.{fraction}{parts['exponent'] or ''}")
        if Decimal(str(value := float(exact))) != exact:
            return None  # more digits than a float keeps

    point = _decimal_mark(digits, symbol, delimiter, notation)
    if (unclear := POINT_OR_GROUP.fullmatch(digits)) and unclear[1] != point:
        thousands = int(sign + whole + fraction)
        if not point:
            return Meaning(code_cell(cell, None), kind, f"{value} or {thousands}")
        return Meaning(typed_cell(thousands, cell), kind)
    if point == "." and re.fullmatch(r"\d+,\d+", cell):
        return None if notation else Meaning(code_cell(cell, None), kind, f"{value} or a list")
    if CODE.fullmatch(cell):
        return Meaning(code_cell(cell, value), kind)
    return Meaning(typed_cell(value, cell), kind)


def _decimal_mark(digits: str, currency: str, delimiter: str, notation: str | None) -> str:
    """The one that settles 1.500 and 1,500, if it is known."""
    if notation and (delimiter or currency):
        return "," if notation == "eu" else "."
    # Where commas separate the cells they mark no decimals, but few prices have three.
    return "." if delimiter in ("", ",") and not (currency and "." in digits) else ""


def _date(cell: str, notation: str | None) -> Meaning | None:
    if ISO_DATE.fullmatch(cell):
        with suppress(ValueError):
            return Meaning((date if len(cell) == 10 else datetime).fromisoformat(cell), "dates")
    if not (moments := _moments(cell)):
        return None
    if moments[0] != moments[-1] and not notation:
        return Meaning(code_cell(cell, None), "dates", f"{moments[0]} or {moments[-1]}")
    return Meaning(typed_cell(moments[-1 if notation == "us" else 0], cell), "dates")


def _moments(cell: str) -> list[date]:
    if not re.search(r"(18|19|20|21)\d\d", cell) or not (parts := DAY_AND_TIME.fullmatch(cell)):
        return []
    days = next((days for shape, days in DAYS.items() if re.fullmatch(shape, parts[1])), ())
    moments: list[date] = []
    for day in days:
        for time in TIMES if parts[2] else ("",):
            with suppress(ValueError):
                moment = datetime.strptime(cell, day + time)
                moments.append(moment if time else moment.date())
    return moments
