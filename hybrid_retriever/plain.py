"""Results as JSON's types, with a name for every field. The command and the service give these."""

import dataclasses
from datetime import date
from typing import Any

from hybrid_retriever.context.sources import Source
from hybrid_retriever.documents import Document, Hit
from hybrid_retriever.metadata.cells import TypedCell, bare
from hybrid_retriever.metadata.keys import CHUNK, notes_of

SCALARS = {str, int, float, bool, type(None)}  # most values; a call for each would slow a server


def plain(value: Any) -> Any:
    """A copy of a `Hit`, `Context`, `Document` or `Explanation`, or of what holds some.

    Named tuples become objects, and dates ISO 8601 strings.
    """
    if type(value) in SCALARS or isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {key: item if type(item) in SCALARS else plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return plain(value._asdict()) if hasattr(value, "_asdict") else list(map(plain, value))
    if dataclasses.is_dataclass(value):
        return plain(_fields(value))
    if isinstance(value, date):
        return value.isoformat()
    return bare(value) if isinstance(value, TypedCell) else value


def _fields(value: Any) -> dict[str, Any]:
    fields = {name: getattr(value, name) for name in value.__dataclass_fields__}
    if isinstance(value, Hit | Document) and notes_of(value.metadata):
        fields["metadata"] = {key: item for key, item in value.metadata.items() if key != CHUNK}
    if isinstance(value, Hit):
        fields["lines"] = value.lines and {"first": value.lines[0], "last": value.lines[1]}
        fields["link"] = value.link
    if isinstance(value, Source):
        fields["label"] = value.label
    return fields
