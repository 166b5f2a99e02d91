"""Gives a table's columns the types that filters compare: numbers, dates and booleans."""

import functools
import re
from collections.abc import Callable
from datetime import date, datetime
from typing import Any, TypeAlias

Notation: TypeAlias = Callable[[str], Any]  # raises ValueError for a cell in any other

GAPS = {"", "-", "n/a", "na", "nan", "none", "null", "#n/a", "#div/0!", "#ref!", "#value!"}
PATIENCE = 20  # cells of plain text, after which a column is known to be no more than that
UNITS = ("", "$", "€", "£", "¥", "%")  # one of which may stand in every cell of a column
BOOLEANS = {"true": True, "false": False}
DAYS = "%d/%m/%Y|%m/%d/%Y|%d.%m.%Y|%d-%m-%Y|%m-%d-%Y|%Y/%m/%d|%d/%m/%y|%m/%d/%y|%d.%m.%y"
NAMED_MONTHS = "%d %b %Y|%d %B %Y|%d-%b-%Y|%d-%b-%y|%b %d, %Y|%B %d, %Y"
TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


class ColumnType:
    """A column has a type if one notation reads every cell, or all that do so agree."""

    def __init__(self, delimiter: str) -> None:
        # Where commas separate the cells, they do not mark decimals.
        self._notations = [*NOTATIONS, *(() if delimiter == "," else DECIMAL_COMMA)]
        self._disputes: dict[tuple[Notation, Notation], str] = {}
        self._typed = self._strays = 0
        self._first_stray = ""

    def see(self, cell: str, line: int) -> None:
        if cell.lower() in GAPS or self._strays > self._typed + PATIENCE:
            return
        values = {}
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

    @functools.cached_property
    def doubt(self) -> str:
        """Once every cell is seen: why a column that looks typed stays text."""
        if self._strays:
            return f"{self._first_stray} is unlike the rest" if self._strays < self._typed else ""
        left = set(self._notations)
        why = next((why for pair, why in self._disputes.items() if left.issuperset(pair)), "")
        return why and f"{why}; write dates as 2024-12-31 and numbers as 1234.50"

    def value(self, cell: str) -> Any:
        if self._strays or self.doubt:
            return cell or None
        return None if cell.lower() in GAPS else self._notations[0](cell)


def _boolean(cell: str) -> bool:
    if cell.lower() not in BOOLEANS:
        raise ValueError(cell)
    return BOOLEANS[cell.lower()]


def _number(point: str, grouping: str, unit: str) -> Notation:
    """A leading zero or plus marks a code, such as a postcode or a telephone number."""
    whole = rf"0|[1-9]\d{{0,17}}|[1-9]\d{{0,2}}(?:[{grouping}'’\s]\d{{3}}){{1,5}}"
    pattern = re.compile(rf"([-−]?)({whole})(?:[{point}](\d+))?([eE][-+]\d\d?)?")

    def read(cell: str) -> int | float:
        if unit not in cell or not (match := pattern.fullmatch(cell.replace(unit, "").strip())):
            raise ValueError(cell)
        sign, digits, fraction, exponent = match.groups("")
        written = (sign and "-") + re.sub(r"\D", "", digits)
        return float(f"{written}.{fraction}{exponent}") if fraction or exponent else int(written)

    return read


def _iso_date(cell: str) -> date:
    if not cell[4:5] == cell[7:8] == "-":
        raise ValueError(cell)
    return date.fromisoformat(cell) if len(cell) == 10 else datetime.fromisoformat(cell)


def _date(day: str, time: str) -> Notation:
    def read(cell: str) -> date:
        if time and ":" in cell:
            return datetime.strptime(cell, day + time)
        return datetime.strptime(cell, day).date()

    return read


DECIMAL_COMMA = [_number(",", ".", unit) for unit in UNITS]
NOTATIONS = [
    _boolean,
    *(_number(".", ",", unit) for unit in UNITS),
    _iso_date,
    *(_date(day, time) for day in f"{DAYS}|{NAMED_MONTHS}".split("|") for time in TIMES),
]
