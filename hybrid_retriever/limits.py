"""Bounds on input, all well above real use. Past them, input is refused before any work."""

import difflib
import operator
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any, cast

from hybrid_retriever.errors import InputError

DOCUMENT_CHARACTERS = 100_000_000
UNPACKED_BYTES = 50_000_000  # of a zipped document without its pictures, or a stream of a PDF
LEGACY_OFFICE_BYTES = 200_000_000  # of a DOC, XLS, PPT or MSG file, which is read into memory
PICTURE_PIXELS = 80_000_000  # of a picture for OCR; A3 at 600 dpi has 70 million
TITLE_CHARACTERS = 10_000
ID_BYTES = 1_024
METADATA_CHARACTERS = 10_000_000
KEY_CHARACTERS = 1_024  # in a filter
QUERY_CHARACTERS = 1_000_000
HITS = 1_000_000
NESTING = 32  # of filters and of metadata


def whole_number(name: str, value: Any, least: int = 1, most: int = HITS) -> int:
    """Return `value` as an int, or refuse it by `name`."""
    is_whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not is_whole or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return operator.index(value)


def text(name: str, value: Any, most: int) -> str:
    """Return `value` if it is a string that UTF-8 can hold, or refuse it by `name`."""
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {type(value).__name__}")
    if len(value) > most:
        raise InputError(f"{name} has {len(value):,} characters; the limit is {most:,}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{name} has a lone surrogate at character {error.start}; "
                "decode its source with the right encoding"
            ) from None
    return value if type(value) is str else str.__str__(value)  # such as NumPy's, or an enum


def number(name: str, value: Any, least: float = 0, most: float = 1e6) -> float:
    """Return `value` as a float, or refuse it by `name`. NaN is refused too."""
    if not isinstance(value, Real) or not least <= cast(float, value) <= most:
        raise InputError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")
    return float(value)


def texts(name: str, values: Any) -> list[str]:
    """Return query-sized strings as a list. A lone string is one item, never its characters."""
    if not isinstance(values, Iterable):
        raise InputError(f"{name} must be strings, not {type(values).__name__}")
    items = [values] if isinstance(values, str | bytes) else values
    return [text(f"each of {name}", item, QUERY_CHARACTERS) for item in items]


def refuse_unknown(names: Iterable[Any], known: Collection[str], what: str = "option") -> None:
    """Refuse the first of `names` that is not `known`, with the nearest one that is."""
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(str(name).lower(), list(known), 1, cutoff=0.7)
            hint = f"did you mean {near[0]!r}?" if near else f"use {', '.join(sorted(known))}"
            raise InputError(f"unknown {what} {name!r}; {hint}")
