"""JSON and JSON Lines: a document for each record."""

import functools
import json
from collections.abc import Iterable
from typing import Any

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.columns import Columns, fold, text_names
from hybrid_retriever.readers.files import File, Items

_parse = json.JSONDecoder(parse_constant=lambda name: None, strict=False).decode  # NaN is a gap


def read_json_lines(file: File) -> Items:
    with file.open() as stream:
        is_one_list = stream.read(1) == "["
    return read_json(file) if is_one_list else _read_lines(file)


def read_json(file: File) -> Items:
    """A list of records, bare or in an object. Any other JSON, such as settings, is a document."""
    if not (text := file.text()).strip():
        return iter(())
    try:
        value = _parse(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return _read_lines(file)
        raise InputError(f"line {error.lineno}: not valid JSON ({error.msg})") from None
    if isinstance(value, list):
        return _documents(file, value, "record")
    if isinstance(value, dict):
        names = text_names(file.options)
        lists = [
            items
            for items in value.values()
            if isinstance(items, list) and items and _is_record(items[0], names)
        ]
        if len(lists) == 1:
            return _documents(file, lists[0], "record")
        if _is_record(value, names - {"description"}):  # which every package.json has
            return _documents(file, [value], "record")
    readable = json.dumps(value, ensure_ascii=False, indent=1)
    return file.document(readable, "json", file.name, markup=False)


def _read_lines(file: File) -> Items:
    with file.open() as lines:
        yield from _documents(file, map(parse_line, lines), "line")


def _documents(file: File, values: Iterable[Any], unit: str) -> Items:
    choose = functools.lru_cache(lambda names: Columns.choose(names, file.options))
    number = 0
    for place, value in enumerate(values, 1):
        if value is None or value == {}:
            continue
        number += 1
        try:
            if isinstance(value, InputError):
                raise value
            if isinstance(value, str):
                yield Columns(None, None, ["text"]).document({"text": value}, file, number)
            elif isinstance(value, dict):
                yield choose(tuple(value)).document(value, file, number)
            else:
                raise InputError("a record must be an object or a string")
        except InputError as error:
            yield InputError(f"{unit} {place}: {error}")


def parse_line(line: str) -> Any:
    line = line.lstrip("\ufeff").strip()  # joined files keep their byte-order marks
    try:
        return _parse(line) if line else None
    except json.JSONDecodeError as error:
        return InputError(f"not one whole JSON value ({error.msg} at column {error.colno})")


def _is_record(value: Any, names: set[str]) -> bool:
    return isinstance(value, dict) and any(
        fold(key) in names and isinstance(text, str) for key, text in value.items()
    )
