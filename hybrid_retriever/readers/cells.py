"""Gives a table's columns the types that filters compare: numbers, dates and booleans."""

import functools
import re
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from typing import Any, TypeAlias

Notation: TypeAlias = Callable[[str], Any]  # raises ValueError for a cell in any other

GAPS = {"", "-", "n/a", "na", "nan", "none", "null", "#n/a", "#div/0!", "#ref!", "#value!"}
PATIENCE = 20  # cells of plain text, after which a column is known to be no more than that
CURRENCIES = ("", "$", "€", "£", "¥")  # one of which may stand in every cell of a column
BOOLEANS = {"true": True, "false": False}
DAYS = "%d/%m/%Y|%m/%d/%Y|%d.%m.%Y|%d-%m-%Y|%m-%d-%Y|%Y/%m/%d"
NAMED_MONTHS = "%d %b %Y|%d %B %Y|%d-%b-%Y|%b %d, %Y|%B %d, %Y"
TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)?(Z|[-+][\d:]+)?)?")
VERSION = re.compile(r"\d\.|\d+\.\d\.")  # where a date with dots has two digits
DECIMALS = re.compile(r"[.,](\d+)\D*$")


class ColumnType:
    """A column has a type if one notation reads every cell, or all that do so agree.

    It stays text if its numbers may be codes, which converting would change.
    """

    def __init__(self, delimiter: str) -> None:
        # Where commas separate the cells, they do not mark decimals.
        self._notations = [*NOTATIONS, *(() if delimiter == "," else DECIMAL_COMMA)]
        self._disputes: dict[tuple[Notation, Notation], str] = {}
        self._typed = self._strays = 0
        self._first_stray = self._first_grouped = self._first_padded = ""
        self._decimal_places: set[int] = set()
        self._is_quantity = False

    def see(self, cell: str, line: int) -> None:
        if cell.lower() in GAPS or self._strays > self._typed + PATIENCE:
            return
        values: dict[Notation, Any] = {}
        for notation in self._notations:
            try:
                values[notation] = notation(cell)
            except ValueError:
                continue
        if not values:
            self._strays += 1
            self._first_stray = self._first_stray or f"{cell!r:.40} on line {line}"
            return
        self._typed += 1
        first, *others = self._notations = list(values)
        for other in others:
            if values[other] != values[first]:
                why = f"{cell!r} on line {line} may be {values[first]} or {values[other]}"
                self._disputes.setdefault((first, other), why)
        if type(values[first]) in (int, float):
            self._see_number(cell, values[first], f"{cell!r} on line {line}")

    def _see_number(self, cell: str, number: float, place: str) -> None:
        self._is_quantity |= isinstance(number, float) or any(map(cell.count, CURRENCIES[1:]))
        if isinstance(number, int):
            if not cell.lstrip("-−").isdigit():
                self._first_grouped = self._first_grouped or place
        elif decimals := DECIMALS.search(cell):
            self._decimal_places.add(len(decimals[1]))
            if decimals[1][1:].endswith("0"):
                self._first_padded = self._first_padded or place

    @functools.cached_property
    def doubt(self) -> str:
        """Once every cell is seen: why a column that looks typed stays text."""
        if self._strays:
            return f"{self._first_stray} is unlike the rest" if self._strays < self._typed else ""
        left = set(self._notations)
        if why := next((why for pair, why in self._disputes.items() if left.issuperset(pair)), ""):
            return f"{why}; write dates as 2024-12-31 and numbers as 1234.50"
        if self._first_grouped and not self._is_quantity:  # an address, a telephone number, a list
            return f"{self._first_grouped} may be a code; if not, write it like 1234"
        if self._first_padded and len(self._decimal_places) > 1:  # 2.9 and 2.10, unlike prices
            return f"{self._first_padded} may be a version; if not, give all equal decimals"
        return ""

    def value(self, cell: str) -> Any:
        if self._strays or self.doubt or not self._typed:
            return cell or None
        return None if cell.lower() in GAPS else self._notations[0](cell)


def _boolean(cell: str) -> bool:
    if cell.lower() not in BOOLEANS:
        raise ValueError(cell)
    return BOOLEANS[cell.lower()]


def _number(point: str, grouping: str, currency: str) -> Notation:
    """A leading zero or plus marks a code, such as a postcode or a telephone number."""
    whole = rf"0|[1-9][0-9]{{0,17}}|[1-9][0-9]{{0,2}}(?:[{grouping}'’\s][0-9]{{3}}){{1,5}}"
    unit = rf"(?:\s?{re.escape(currency)}\s?)?"
    pattern = re.compile(
        rf"{unit}([-−]?){unit}({whole})(?:[{point}]([0-9]+))?([eE][-+]\d\d?)?{unit}"
    )

    def read(cell: str) -> int | float:
        if currency not in cell or not (match := pattern.fullmatch(cell)):
            raise ValueError(cell)
        sign, digits, fraction, exponent = match.groups("")
        written = (sign and "-") + re.sub(r"\D", "", digits)
        if not (fraction or exponent):
            return int(written)
        exact = Decimal(f"{written}.{fraction}{exponent}")
        if Decimal(str(float(exact))) != exact or (exponent and len(digits) > 1):
            raise ValueError(cell)  # more digits than a float keeps, or a part number
        return float(exact)

    return read


def _iso_date(cell: str) -> date:
    if not ISO_DATE.fullmatch(cell):
        raise ValueError(cell)
    return date.fromisoformat(cell) if len(cell) == 10 else datetime.fromisoformat(cell)


def _date(day: str, time: str) -> Notation:
    def read(cell: str) -> date:
        has_time = time and ":" in cell
        moment = datetime.strptime(cell, day + time if has_time else day)
        if VERSION.match(cell) or not 1800 <= moment.year < 2200:
            raise ValueError(cell)
        return moment if has_time else moment.date()

    return read


DECIMAL_COMMA = [_number(",", ".", currency) for currency in CURRENCIES]
NOTATIONS = [
    _boolean,
    *(_number(".", ",", currency) for currency in CURRENCIES),
    _iso_date,
    *(_date(day, time) for day in f"{DAYS}|{NAMED_MONTHS}".split("|") for time in TIMES),
]
