"""The values of a table's cells, which remember how they were written.

A cell has no type of its own: `12` may be a quantity or a name. So it comes back as the `int`,
`float`, `date` or `str` that it spells, and a filter finds it both by that and by its text.
"""

import functools
import re
from datetime import date, datetime
from typing import Any

BOOLEANS = {"true": True, "false": False}  # in any case
CURRENCY = re.compile(r"\s?([$€£¥])\s?")


class TextCell(str):
    """Words, which lie in no range of numbers or dates."""

    __slots__ = ()


class CodeCell(str):
    """Text that converting would change, as 3.10, or that has two readings, as 01/02/2025."""

    size: float | None  # what a range compares, if there is one reading


class TypedCell:
    """A number or a date."""

    written = ""  # as it stays in a date that was computed from a cell

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (typed_cell, (bare(self), self.written)) if self.written else (bare, (bare(self),))


class IntCell(TypedCell, int):
    pass


class FloatCell(TypedCell, float):
    pass


class DateCell(TypedCell, date):
    pass


class DatetimeCell(TypedCell, datetime):
    pass


def code_cell(written: str, size: float | None) -> CodeCell:
    cell = CodeCell(written)
    cell.size = size
    return cell


@functools.lru_cache(4096, typed=True)  # a column repeats its values
def typed_cell(value: float | date, written: str) -> TypedCell:
    cell: TypedCell
    if isinstance(value, datetime):
        cell = DatetimeCell.combine(value, value.timetz())
    elif isinstance(value, date):
        cell = DateCell(value.year, value.month, value.day)
    else:
        cell = IntCell(value) if isinstance(value, int) else FloatCell(value)
    cell.written = written
    return cell


def json_value(cell: TypedCell) -> Any:
    """An amount stays as written: without its currency, it would be another fact."""
    return cell.written if CURRENCY.search(cell.written) else bare(cell)


def as_written(value: Any) -> str:
    """The words of any metadata value."""
    if isinstance(value, dict | list):
        return " ".join(map(as_written, value.values() if isinstance(value, dict) else value))
    return "" if value is None else getattr(value, "written", "") or str(value)


def bare(cell: Any) -> Any:
    """A `TypedCell`'s value, as the built-in type."""
    if isinstance(cell, datetime):
        return datetime.combine(cell, cell.timetz())
    if isinstance(cell, date):
        return date(cell.year, cell.month, cell.day)
    return int(cell) if isinstance(cell, int) else float(cell)
