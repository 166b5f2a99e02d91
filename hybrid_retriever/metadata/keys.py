"""Metadata's keys: when two spellings name the same one, and those that the library keeps."""

import contextlib
import functools
import operator
from collections.abc import Mapping
from typing import Any

CHUNK = "_chunk"  # the metadata key that marks a chunk, and holds the adapters' notes on it
ORIGIN_KEYS = {"source", "format", "folder"}  # by which filters reach a document's origin
OWN = "own_"  # begins the key of a column, or a field of front matter, whose name was taken


@functools.lru_cache(1024)
def folded(key: str) -> str:
    """`Tenant ID`, `tenant-id` and `tenant_id` are one."""
    return "_".join(key.casefold().replace("-", " ").split())


@functools.lru_cache(1024)
def root_key(key: str) -> str:
    """Filters can take one key for another if this is the same: `Owner.id` and `owner`."""
    return folded(key).partition(".")[0]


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
