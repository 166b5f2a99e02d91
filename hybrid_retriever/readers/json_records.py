"""JSON and JSON Lines: a document for each record."""

import functools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.keys import folded
from hybrid_retriever.readers.columns import TEXT_NAMES, Columns, own_id, text_names, text_of_part
from hybrid_retriever.readers.files import (
    BAD_BYTE,
    BadRecord,
    File,
    Items,
    ReadOptions,
    undecodable,
)

STRING = r'"(?:[^"\\]|\\.)*+"'
MEMBER = re.compile(rf'(?P<key>"[\w -]{{1,100}}")\s*:\s*(?:{STRING}|-?\d+)(?=\s*[,}}])')
STRING_OR_COMMENT = re.compile(rf"({STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
STRING_OR_LAST_COMMA = re.compile(rf"({STRING})|,(?=\s*[\]}}])")
OPENS_A_LIST = re.compile(r'\[[\s{"\]]')  # unlike a stray "[ERROR] timed out"
# The group passes over an escaped backslash, and a whole pair.
LONE_SURROGATE = re.compile(r"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][\da-f]{2}", re.I)
SPACE_ESCAPE, SPACES = re.compile(r"\\[\\nrt]"), {r"\n": "\n", r"\r": "", r"\t": "\t"}

_decode = json.JSONDecoder(parse_constant=lambda name: None, strict=False).decode  # NaN is a gap


def read_json_lines(file: File, format: str) -> Items:
    with file.open_records() as stream:
        is_one_list = OPENS_A_LIST.match(stream.read(2))
    return read_json(file, format) if is_one_list else _read_lines(file)


def read_json(file: File, format: str) -> Items:
    """A list of records, bare or in an object. Any other JSON, such as settings, is a document."""
    if not (text := file.text()).strip():
        return iter(())
    try:
        value = _parse(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return _read_lines(file)
        if _is_settings(text):
            return file.document(text, "json", file.name, markup=False)
        raise InputError(f"line {error.lineno}: not valid JSON ({error.msg})") from None
    if isinstance(value, dict):
        return _read_object(file, value)
    if not isinstance(value, list):
        return _whole(file, value)
    is_uniform = all(isinstance(item, dict | str | None) for item in value)
    if is_uniform or _has_records(value, text_names(file.options)):
        return _documents(file, lambda: value, "record")
    return _whole(file, value)


def parse_line(line: str) -> Any:
    """Its value, or None if it is blank, or an `InputError`."""
    line = line.lstrip("\ufeff").strip()  # joined files keep their byte-order marks
    if not line.isascii() and (bad := BAD_BYTE.search(line)):
        return InputError(undecodable(bad[0]))
    try:
        return _parse(line) if line else None
    except json.JSONDecodeError as error:
        return InputError(
            f"not one whole JSON value ({error.msg.removesuffix(' at')} at column {error.colno})"
        )
    except ValueError:
        return InputError(f"a number has over {sys.get_int_max_str_digits():,} digits")
    except RecursionError:
        return InputError("it is nested too deeply")


def _parse(text: str) -> Any:
    """Half an emoji, as is left where a program cut a text short, becomes U+FFFD."""
    if "\\ud" in text or "\\uD" in text:
        text = LONE_SURROGATE.sub(lambda escape: escape[1] or "\\ufffd", text)
    return _decode(text)


def _read_object(file: File, value: dict[str, Any]) -> Items:
    names = text_names(file.options)
    lists = {key: each for key, each in value.items() if _has_records(each, names)}
    if _is_record(value, names - {"description"}):  # which every package.json has
        records = [record for each in lists.values() for record in each]
        yield from _documents(file, lambda: [*records, value], "record")
        return
    lists = lists or _wrapped_table(value)
    if len(lists) == 1 and not lists.keys() & {"error", "errors"}:  # as a failed export has
        [records] = lists.values()
        yield from _documents(file, lambda: records, "record")
        rest = {key: each for key, each in value.items() if key not in lists}
        if _has_strings(rest):
            yield from _whole(file, rest)
    else:
        yield from _whole(file, value)


def _wrapped_table(value: dict[str, Any]) -> dict[str, Any]:
    """Its list of objects, if it has no other structure, as {"count": 2, "results": [...]}."""
    structures = {key: each for key, each in value.items() if isinstance(each, dict | list)}
    if len(structures) != 1:
        return {}
    [rows] = structures.values()
    is_table = isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)
    return structures if is_table else {}


def _whole(file: File, value: Any) -> Items:
    readable = json.dumps(value, ensure_ascii=False, indent=1) if value else ""
    # After an escape such as \n, the next word could not be found.
    readable = SPACE_ESCAPE.sub(lambda escape: SPACES.get(escape[0], escape[0]), readable)
    return file.document(readable, "json", file.name, markup=False)


def _is_settings(text: str) -> bool:
    """An object with comments or last commas, as tsconfig.json and editors' settings are."""
    bare = STRING_OR_LAST_COMMA.sub(r"\1", STRING_OR_COMMENT.sub(r"\1", text))
    return isinstance(parse_line(bare), dict)


def _read_lines(file: File) -> Items:
    def values() -> Iterator[Any]:
        with file.open_records() as lines:
            for line in lines:
                value = parse_line(line)
                if isinstance(value, InputError):
                    value = BadRecord(str(value), _id_in_broken(line, file.options))
                yield value

    first = list(islice(filter(None, values()), 2))
    is_one_object = len(first) == 1 and isinstance(first[0], dict)
    if is_one_object and not _is_record(first[0], text_names(file.options)):
        return _read_object(file, first[0])
    return _documents(file, values, "line")


def _id_in_broken(line: str, options: ReadOptions) -> str | None:
    """The id of the one record that the line holds, where that is certain."""
    if not line.endswith("\n"):  # the file was cut off, so other records are missing too
        return None
    members = [each for each in MEMBER.finditer(line) if _id_in("{" + each[0] + "}", options)]
    # With a second such key, two records may have run together.
    if len(members) != 1 or line.count(members[0]["key"]) != 1:
        return None
    return _id_in(line[: members[0].end()] + "}", options)  # so not of something nested


def _id_in(text: str, options: ReadOptions) -> str | None:
    record = parse_line(text)
    return own_id(record, options) if isinstance(record, dict) else None


def _documents(file: File, values: Callable[[], Iterable[Any]], unit: str) -> Items:
    """`values` is called twice. A bad record keeps its number, so the others keep theirs."""
    choose = functools.lru_cache(lambda names: Columns.choose(names, file.options))
    names = text_names(file.options)
    # Many records lack a description; but where others have a text, one without is broken.
    prose = names.difference(TEXT_NAMES[-1])
    needs_text = any(_is_record(value, prose) for value in values())

    def columns_of(record: dict[str, Any]) -> Columns:
        if not (needs_text or "text_columns" in file.options) and _is_nested(record, names):
            return Columns.without_prose(record, file.options)
        columns = choose(tuple(record))
        if needs_text and not columns.prose:
            raise InputError("it has no text, unlike the other records")
        return columns

    number = 0
    for place, value in enumerate(values(), 1):
        if value is None or value == {}:
            continue
        number += 1
        if isinstance(value, str):
            yield Columns(None, None, ["text"]).document({"text": value}, file, number)
        elif isinstance(value, dict):
            try:
                yield columns_of(value).document(value, file, number)
            except InputError as error:
                yield BadRecord(f"{unit} {place}: {error}", own_id(value, file.options))
        elif isinstance(value, BadRecord):
            yield BadRecord(f"{unit} {place}: {value}", value.id)
        else:
            yield BadRecord(f"{unit} {place}: a record must be an object or a string")


def _is_nested(record: dict[str, Any], names: set[str]) -> bool:
    """Whether what is named as a text is a structure."""
    structures = (key for key, each in record.items() if isinstance(each, dict | list))
    return any(folded(key) in names and not _is_text(record[key]) for key in structures)


def _has_records(value: Any, names: set[str]) -> bool:
    return isinstance(value, list) and any(_is_record(item, names) for item in value)


def _is_record(value: Any, names: set[str]) -> bool:
    return isinstance(value, dict) and any(
        folded(key) in names and _is_text(each) for key, each in value.items()
    )


def _is_text(value: Any) -> bool:
    if isinstance(value, list):
        return str in map(type, value) and None not in map(text_of_part, value)
    return isinstance(value, str)


def _has_strings(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_strings, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)
