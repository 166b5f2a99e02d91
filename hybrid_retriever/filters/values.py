"""Which stored values a filter's key names, and which of them its operand meets.

A stored value has `readings`, each of one kind. An operand is turned into what it `equals`, or
into its `bounds`, and those are compared with the readings of the same kind.

An operand that is a day is compared with a stored time's own day, and so stands for all of it.
"""

import posixpath
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta, timezone
from enum import IntEnum, auto
from typing import Any, NamedTuple, TypeAlias

from hybrid_retriever.metadata.cells import BOOLEANS, CodeCell, TextCell, TypedCell, bare
from hybrid_retriever.metadata.encoding import ORIGIN
from hybrid_retriever.metadata.keys import ORIGIN_KEYS, folded
from hybrid_retriever.origin import Origin, normal_path

PATH_KEYS = ("source", "folder")
DECIMAL = re.compile(r"-?[0-9]{1,30}(\.[0-9]+)?")
ISO_START = re.compile(r"\d{4}-\d\d-\d\d(?:[Tt ]|$)")  # Python would take 2025-04-01-12 for noon
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
# Such dates are in no order as text: 01/02/2025 would be before 2024-01-01.
YEAR_LAST = re.compile(
    r"\d\d?\.\d\d?\.\d{4}\b|\d\d\.\d\d\.\d\d\b"  # 1.2.10 is a version
    rf"|(?:\d\d?([-/])\d\d?\1|\d\d?[- ]{MONTH}[- ]|{MONTH} \d\d?, )(?:\d\d){{1,2}}\b",
    re.IGNORECASE,
)


class Kind(IntEnum):
    """Values compare only within a kind, so 1, "1" and True differ."""

    NULL = auto()
    BOOLEAN = auto()
    NUMBER = auto()
    STRING = auto()
    DATE = auto()
    ISO_STRING = auto()  # as a moment
    DAY = auto()  # of either of those, in its own zone
    CELL_NUMBER = auto()  # which 3.1 equals, and "3.10" does not
    CELL_WRITTEN = auto()  # only for equality
    CELL_SIZE = auto()  # only for ranges: the number that a cell spells
    CELL_WORDS = auto()  # only for ranges: text that no number or date is a bound of
    PATH = auto()  # of an origin, in any Unicode form
    CASELESS_PATH = auto()  # likewise, on a file system that ignores case


Value: TypeAlias = tuple[Kind, Any]


class OriginPath(NamedTuple):
    path: str
    ignores_case: bool


def readings(stored: Any) -> Iterator[Value]:
    """A list or a mapping has none: it only exists."""
    for kind, value in _readings_as_stored(stored):
        yield kind, value
        if kind in (Kind.DATE, Kind.ISO_STRING):
            yield Kind.DAY, value.toordinal()


def _readings_as_stored(stored: Any) -> Iterator[Value]:
    if isinstance(stored, TextCell):
        yield Kind.CELL_WRITTEN, str(stored)
        if not YEAR_LAST.match(stored):
            yield Kind.CELL_WORDS, str(stored)
    elif isinstance(stored, CodeCell):
        yield Kind.CELL_WRITTEN, str(stored)
        if stored.size is not None:
            yield Kind.CELL_SIZE, stored.size
    elif isinstance(stored, str):
        if moment := as_date(stored):
            yield Kind.ISO_STRING, moment
        yield Kind.CELL_WRITTEN if YEAR_LAST.match(stored) else Kind.STRING, stored
    elif isinstance(stored, TypedCell):
        kind, value = _typed(stored)
        yield Kind.CELL_WRITTEN, stored.written
        if kind == Kind.NUMBER:
            yield Kind.CELL_SIZE, value
        # $3.1 is surely a number, but 3.1 may be a version, which "3.10" must not find.
        yield Kind.CELL_NUMBER if DECIMAL.fullmatch(stored.written) else kind, value
    elif isinstance(stored, OriginPath):
        yield Kind.STRING, stored.path
        yield Kind.CASELESS_PATH if stored.ignores_case else Kind.PATH, normal_path(*stored)
    elif not isinstance(stored, list | dict):
        yield _typed(stored)


def equals(key: str, operand: Any) -> Iterator[Value]:
    yield from _as_dates(operand).items()
    if isinstance(operand, date):
        return
    if not isinstance(operand, str):
        kind, value = _typed(operand)
        yield kind, value
        if kind == Kind.NUMBER:
            yield Kind.CELL_NUMBER, value
        return
    text = str.__str__(operand)
    yield Kind.STRING, text
    yield Kind.CELL_WRITTEN, text
    if folded(key) in PATH_KEYS:
        path = posixpath.normpath(text)  # docs/hr/ is docs/hr
        yield Kind.PATH, normal_path(path)
        yield Kind.CASELESS_PATH, normal_path(path, ignores_case=True)
    if text.lower() in BOOLEANS:
        yield Kind.BOOLEAN, BOOLEANS[text.lower()]
    elif isinstance(operand, CodeCell) and isinstance(operand.size, float):
        yield Kind.NUMBER, operand.size  # 19.90, as typed in a shell


def bounds(operator: str, operand: Any) -> Iterator[Value]:
    """None and booleans are the bounds of nothing."""
    yield from (dates := _as_dates(operand)).items()
    if not isinstance(operand, str):
        if _typed(operand)[0] == Kind.NUMBER:
            yield Kind.NUMBER, operand
            yield Kind.CELL_SIZE, operand
        return
    text = str.__str__(operand)
    is_days_end = Kind.DAY in dates and operator in ("$gt", "$lte")
    yield Kind.STRING, text + chr(sys.maxunicode) if is_days_end else text
    if DECIMAL.fullmatch(text):
        yield Kind.CELL_SIZE, float(text) if "." in text else int(text)
    elif not dates:
        yield Kind.CELL_WORDS, text


def magnitudes(values: Iterable[Any]) -> list[float]:
    """The numbers, booleans and dates among `values`, on one scale."""
    found = []
    for stored in values:
        for kind, value in readings(stored):
            if kind in (Kind.DATE, Kind.ISO_STRING):
                found.append(value.timestamp())
            elif kind in (Kind.NUMBER, Kind.BOOLEAN, Kind.CELL_SIZE):
                found.append(float(value))
    return found


def as_date(text: str) -> datetime | None:
    """The moment that an ISO 8601 string names. JSON has no other way to write one."""
    try:
        return _moment(datetime.fromisoformat(text)) if ISO_START.match(text) else None
    except ValueError:
        return None


def values_at(metadata: dict[str, Any], key: str) -> list[Any]:
    """What a dotted `key` names. A list stands for each of its items, too.

    In metadata that lacks the key as it is written, any spelling that folds to the same counts.
    """
    if ORIGIN in metadata and folded(key) in PATH_KEYS:
        ignores_case = Origin(*metadata[ORIGIN]).ignores_case
        found = _walk(metadata, folded(key), folded)
        return [OriginPath(each, ignores_case) if type(each) is str else each for each in found]
    if key in ORIGIN_KEYS:
        return list(_walk(metadata, key, folded))
    if key in metadata and "." not in key and not isinstance(metadata[key], list):
        return [metadata[key]]
    return list(_walk(metadata, key, str)) or list(_walk(metadata, folded(key), folded))


def _walk(value: Any, key: str | None, spelling: Callable[[str], str]) -> Iterator[Any]:
    if key is None:
        yield value
    if isinstance(value, list):
        for item in value:
            yield from _walk(item, key, spelling)
    elif isinstance(value, dict) and key is not None:
        for name, item in zip(map(spelling, value), value.values(), strict=True):
            if name == key:
                yield from _walk(item, None, spelling)
            elif key.startswith(name) and key[len(name)] == ".":
                yield from _walk(item, key[len(name) + 1 :], spelling)


def _as_dates(operand: Any) -> dict[Kind, Any]:
    """Two strings compare as strings, unless the operand is a day, and not marked as text."""
    if isinstance(operand, datetime):
        return dict.fromkeys([Kind.DATE, Kind.ISO_STRING], _moment(bare(operand)))
    if isinstance(operand, date):
        return {Kind.DAY: operand.toordinal()}
    if not isinstance(operand, str) or not (moment := as_date(operand)):
        return {}
    is_day = len(operand) == len("2025-01-31") and not isinstance(operand, TextCell)
    return {Kind.DAY: moment.toordinal()} if is_day else {Kind.DATE: moment}


def _typed(value: Any) -> Value:
    if value is None:
        return Kind.NULL, 0
    if isinstance(value, bool):
        return Kind.BOOLEAN, value
    return (Kind.DATE, _moment(bare(value))) if isinstance(value, date) else (Kind.NUMBER, value)


def _moment(day: date) -> datetime:
    """A date is its midnight, and a naive time is UTC."""
    moment = day if isinstance(day, datetime) else datetime.combine(day, time())
    # A fixed offset: two times in one named zone would compare by their clocks alone.
    return moment.replace(tzinfo=timezone(moment.utcoffset() or timedelta()))
