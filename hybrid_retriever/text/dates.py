"""Gives each date one keyword term, such as 20250409, however a passage or a query writes it."""

from collections.abc import Iterator, Sequence
from typing import Any

import regex

MONTH_NAMES = """
january february march april may june july august september october november december
jan feb mar apr may jun jul aug sep|sept oct nov dec
januar februar märz april mai juni juli august september oktober november dezember
janvier février mars avril mai juin juillet août septembre octobre novembre décembre
enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre
"""
MONTHS = {
    name: number
    for line in MONTH_NAMES.splitlines()
    for number, names in enumerate(line.split(), 1)
    for name in names.split("|")
}
YEARS = range(1970, 2070)  # that a query's date without a year may be in

YEAR, MONTH = r"(?P<year>[12][089][0-9][0-9])", r"(?P<month>0?[1-9]|1[0-2])"
DAY = r"(?P<day>0?[1-9]|[12][0-9]|3[01])(?:st|nd|rd|th|er)?"
NAME = r"(?P<name>\p{L}{3,10})\.?"
IN_WORDS = rf"(?:{DAY}(?:\.?\s|\s(?:of|de)\s|-){NAME}|{NAME}\s(?:the\s)?{DAY})"
# With dots, the day is always first. Otherwise 04/09 is two dates, and only a day over 12 tells.
LATE_DAY = r"(?P<day>1[3-9]|2[0-9]|3[01])"
IN_FIGURES = rf"(?:{DAY}\.{MONTH}\.|{LATE_DAY}[-/]{MONTH}[-/]|{MONTH}[-/]{LATE_DAY}[-/])"
# It starts at the year, which is quick to scan for, and looks ahead or behind from there.
DATE = regex.compile(
    rf"{YEAR}(?<![0-9]{{5}})(?:[-/._年]{MONTH}[-/._月]{DAY}(?![0-9])|(?![0-9])"
    rf"(?<=(?<![0-9]|[0-9]\.)(?:{IN_FIGURES}|{IN_WORDS}(?:,?\s|,|\sde\s|-))....))"
)
WITHOUT_YEAR = regex.compile(rf"\b{IN_WORDS}\b")
WITHOUT_DAY = regex.compile(rf"\b{NAME},? (?:of |de )?{YEAR}\b")


def with_date_terms(text: str) -> str:
    """What the keyword leg indexes of `text`."""
    return " ".join([text, *dict.fromkeys(date_terms(text))])


def date_terms(text: str) -> Iterator[str]:
    """One for each full date."""
    for date in DATE.finditer(text):
        yield from _terms(date, [date["year"]], [date["day"]])


def terms_without_year(text: str) -> Iterator[str]:
    """Those of every day that "May 3rd" may mean."""
    for date in WITHOUT_YEAR.finditer(text, overlapped=True):
        yield from _terms(date, YEARS, [date["day"]])


def terms_without_day(text: str) -> Iterator[str]:
    """Those of every day in "May 2025"."""
    for date in WITHOUT_DAY.finditer(text):
        yield from _terms(date, [date["year"]], range(1, 32))


def _terms(date: regex.Match, years: Sequence[Any], days: Sequence[Any]) -> list[str]:
    month = MONTHS.get(date["name"].lower()) if date["name"] else int(date["month"])
    return [f"{year}{month:02}{int(day):02}" for year in years for day in days] if month else []
