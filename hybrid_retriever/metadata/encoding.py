"""Metadata as JSON text that gives back exactly what went in."""

import json
import math
from collections.abc import Mapping
from datetime import date, datetime
from typing import Any
from zoneinfo import ZoneInfo

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.cells import (
    CodeCell,
    TextCell,
    TypedCell,
    bare,
    code_cell,
    typed_cell,
)
from hybrid_retriever.origin import Origin

# Keys that mark what JSON has no type for. Users' keys may not begin with NUL.
MARK = "\0"
DATE, CELL, TEXT, CODE = (MARK + name for name in ("date", "cell", "", "code"))
ORIGIN = MARK + "origin"  # stored beside the metadata, where no key of the user's can replace it
MARK_IN_JSON = '{"\\u0000'
ORIGIN_IN_JSON = json.dumps(ORIGIN)
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def encode_metadata(metadata: Any, origin: Origin | None = None) -> str:
    if not isinstance(metadata, Mapping):
        raise InputError(f"metadata must be a mapping, not {type(metadata).__name__}")
    if not (metadata or origin):
        return "{}"
    fields = _plain(dict(metadata), "metadata", 0)
    if origin:
        fields[ORIGIN] = origin
    return limits.text("metadata", _to_json(fields), limits.METADATA_CHARACTERS)


def decode_metadata(text: str) -> tuple[dict[str, Any], Origin | None]:
    if text == "{}":
        return {}, None
    metadata = json.loads(text, object_hook=revive) if MARK_IN_JSON in text else json.loads(text)
    origin = metadata.pop(ORIGIN, None)
    return metadata, origin and Origin.from_json(origin)


def _plain(value: Any, path: str, depth: int) -> Any:
    kind = type(value)  # exactly: a subclass, such as an enum, would come back as its base
    if kind is str:
        return limits.text(path, value, limits.METADATA_CHARACTERS)
    if value is None or kind is bool or (kind is float and math.isfinite(value)):
        return value
    if kind is int and value.bit_length() <= 1024:
        return value
    if kind in (date, datetime):
        zone = getattr(value, "tzinfo", None)
        name = zone.key if isinstance(zone, ZoneInfo) else None
        return {DATE: [value.isoformat(), name, getattr(value, "fold", 0)]}
    if kind is TextCell:
        return {TEXT: limits.text(path, value, limits.METADATA_CHARACTERS)}
    if kind is CodeCell:
        return {CODE: [str(value), value.size]}
    if isinstance(value, TypedCell):
        stored = _plain(bare(value), path, depth)
        return {CELL: [stored, value.written]} if value.written else stored
    if depth > limits.NESTING:
        raise InputError(f"{path} is nested more than {limits.NESTING} deep")
    if kind is list:
        return [_plain(item, path, depth + 1) for item in value]
    if kind is dict:
        for key in value:
            if type(key) is not str or key.startswith("\0"):
                raise InputError(f"{path} has the key {key!r}; keys must be plain strings")
        return {key: _plain(item, f"{path}.{key}", depth + 1) for key, item in value.items()}
    raise InputError(
        f"{path} is {value if kind is float else f'of type {kind.__name__}'}, which cannot be "
        "stored exactly; use str, int, finite float, bool, None, date, datetime, list or dict"
    )


def revive(mapping: dict[str, Any]) -> Any:
    """The date or cell that a mapping in the JSON stands for, if it is marked as one."""
    if TEXT in mapping:
        return TextCell(mapping[TEXT])
    if CELL in mapping:
        value, written = mapping[CELL]
        return typed_cell(revive(value) if isinstance(value, dict) else value, written)
    if CODE in mapping:
        return code_cell(*mapping[CODE])
    if DATE not in mapping:
        return mapping
    written, zone, fold = mapping[DATE]
    if "T" not in written:
        return date.fromisoformat(written)
    moment = datetime.fromisoformat(written)
    return moment.replace(tzinfo=ZoneInfo(zone) if zone else moment.tzinfo, fold=fold)
