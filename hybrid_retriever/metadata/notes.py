"""What the adapters note in a chunk's metadata, which is no part of the user's own."""

import contextlib
import functools
import operator
from collections.abc import Mapping
from typing import Any

CHUNK = "_chunk"  # the metadata key that marks a chunk, and holds the adapters' notes on it


def unpack(metadata: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Take stored metadata apart: the user's own, and the notes if it is a chunk's."""
    if (notes := notes_of(metadata)) is None:
        return metadata, None
    for *way, last in notes.get("tuples", ()):
        with contextlib.suppress(LookupError, TypeError):  # edited since, through `get` and `add`
            holder = functools.reduce(operator.getitem, way, metadata)
            if isinstance(holder[last], list):
                holder[last] = tuple(holder[last])
    del metadata[CHUNK]
    return metadata, notes


def notes_of(metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    notes = metadata.get(CHUNK)
    return notes if isinstance(notes, dict) and "length" in notes else None
