"""The rows of a file of labels, by role, whatever its columns are called."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.files import File
from hybrid_retriever.readers.headers import Header, find_header
from hybrid_retriever.readers.json_records import parse_line

PathLike: TypeAlias = str | os.PathLike[str]
Roles: TypeAlias = Mapping[str, str]  # each role's usual names, folded, the likeliest first
Rows: TypeAlias = Iterator[tuple[int, dict[str, Any]]]  # with their line numbers

# What a spreadsheet would run as a formula, or rewrite as a number or date, like 007 or 3.10.
UNSAFE_CELL = re.compile(r"'*(?:[-=+@－＝＋＠\s]|(?![1-9]\d{0,10}\Z|0\Z)\d[\d.,:/eE-]*\Z)")


def guarded(cell: str) -> str:
    """`cell`, as text that a spreadsheet leaves alone."""
    return "'" + cell if UNSAFE_CELL.match(cell) else cell


def unguarded(cell: str) -> str:
    return cell.removeprefix("'") if UNSAFE_CELL.match(cell) else cell


@contextmanager
def reading(path: PathLike) -> Iterator[File]:
    """Whatever goes wrong inside becomes an error that names the file."""
    path = Path(path).expanduser()
    try:
        yield File(path, path.name, {})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: its encoding is mixed; save it as UTF-8") from None


def lines(file: File) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    with file.open() as stream:
        for number, line in enumerate(stream, 1):
            if line := line.lstrip("\ufeff").strip():  # joined files keep their byte-order marks
                yield number, line


def json_rows(file: File, roles: Roles) -> Rows:
    for number, line in lines(file):
        if not isinstance(record := parse_line(line), dict):
            cause = record if isinstance(record, InputError) else "not a JSON object"
            raise InputError(f"line {number}: {cause}; write one object on each line")
        values = list(record.values())
        yield number, {role: values[place] for role, place in _places(record, roles).items()}


def table_rows(file: File, roles: Roles, required: int) -> Rows | None:
    """The rows under a header that names the first `required` roles, or None if there is none."""
    needed = set(islice(roles, required))

    def recognise(cells: Iterable[str]) -> int:
        return required if needed <= _places(cells, roles).keys() else 0

    if (header := find_header(file, recognise)) and recognise(header.names):
        return rows_under(file, header, _places(header.names, roles))
    return None


def rows_under(file: File, header: Header, places: Mapping[str, int]) -> Rows:
    width = len(header.names) or len(places)
    for row in header.rows(file):
        line, cells = row.line, row.used
        if row.fault:
            raise InputError(f"line {line}: {row.fault}")
        if len(cells) > width:
            raise InputError(
                f"line {line}: {len(cells)} cells, not {width}; write one value in each column, "
                f"with quotes around any that holds {header.delimiter!r}"
            )
        yield line, {role: cells[at] if at < len(cells) else "" for role, at in places.items()}


def _places(names: Iterable[str], roles: Roles) -> dict[str, int]:
    folded = [re.sub(r"[\W_]", "", name).casefold() for name in names]
    if folded[:1] == ["id"] and "id" not in roles:
        folded[0] = ""  # it numbers the rows, and names no document
    places: dict[str, int] = {}
    for role, usual in roles.items():
        found = (folded.index(name) for name in usual.split() if name in folded)
        if free := [place for place in found if place not in places.values()]:
            places[role] = free[0]
    return places
