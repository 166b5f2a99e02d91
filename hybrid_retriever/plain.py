"""Results as JSON's types. The command, the service and MCP give these."""

import dataclasses
import functools
from collections.abc import Iterator
from datetime import date
from typing import Any, NamedTuple, get_type_hints

from hybrid_retriever.documents import Document, Hit
from hybrid_retriever.metadata.cells import TypedCell, json_value
from hybrid_retriever.metadata.keys import CHUNK, notes_of

SCALARS = {str, int, float, bool, type(None)}  # most values; a call for each would slow a server
SEQUENCES = (list, tuple, Iterator)
PROPERTIES = ("link", "label", "matches", "snippet")  # of a result, shown beside its fields


class Lines(NamedTuple):
    first: int
    last: int


def plain(value: Any) -> Any:
    """A copy of a `Hit`, `Context`, `Document` or `Explanation`, or of what holds some.

    Named tuples become objects, and dates ISO 8601 strings.
    """
    if type(value) in SCALARS or isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {key: item if type(item) in SCALARS else plain(item) for key, item in value.items()}
    if isinstance(value, SEQUENCES):
        if names := getattr(value, "_fields", None):
            return plain(dict(zip(names, value, strict=True)))
        return [item if type(item) in SCALARS else plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        return plain(public_fields(value))
    if isinstance(value, date):
        return value.isoformat()
    return json_value(value) if isinstance(value, TypedCell) else value


def is_record(kind: Any) -> bool:
    """Whether `plain` makes an object of it, by its `field_types`."""
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


@functools.cache
def field_types(kind: Any) -> dict[str, Any]:
    """What a result shows outside Python: the fields of its class, with their types in JSON."""
    hints = get_type_hints(kind)
    for name in PROPERTIES:
        member = getattr(kind, name, None)
        if getter := getattr(member, "fget", None) or getattr(member, "func", None):
            hints[name] = get_type_hints(getter)["return"]
    if issubclass(kind, Hit):
        hints["lines"] = Lines | None
    if kind is Document:
        hints["embedding"] = list[float] | None
    return {name: hint for name, hint in hints.items() if not name.startswith("_")}


def public_fields(result: Any) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in field_types(result.__class__)}
    if isinstance(result, Hit | Document) and notes_of(result.metadata):
        fields["metadata"] = {key: item for key, item in result.metadata.items() if key != CHUNK}
    if isinstance(result, Hit) and result.lines:
        fields["lines"] = Lines(*result.lines)
    return fields
