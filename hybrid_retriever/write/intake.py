"""Checks a stream of documents as it arrives, in bounded memory."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.store.records import Record, to_record

IDS_IN_MEMORY = 200_000


def checked_records(items: Any, consequence: str = "") -> Iterator[Record]:
    """Refuses a bad item, or a repeated id, by its position. Equal items without ids collapse."""
    if hasattr(items, "columns"):  # iterating over it would give the columns
        raise InputError(
            'pass a table as its rows, as in ({"id": row.id, "text": row.text, "metadata": '
            '{"year": int(row.year)}} for row in frame.itertuples())'
        )
    if isinstance(items, str | bytes | Mapping | Document) or not isinstance(items, Iterable):
        items = [items]
    with closing(SeenIds()) as seen:
        for position, item in enumerate(items):
            try:
                record, has_id = to_record(item)
                if seen.is_new(record.id):
                    yield record
                elif has_id:
                    raise InputError("its id came earlier in the same call")
            except InputError as error:
                id = item.get("id") if isinstance(item, Mapping) else getattr(item, "id", None)
                name = f"item {position} (id {id!r:.80})" if id else f"item {position}"
                raise InputError(f"{name}: {error}{consequence}") from None


class SeenIds:
    """A set that spills to a temporary database, so that a stream's memory stays bounded."""

    def __init__(self) -> None:
        self._recent: set[str] = set()
        self._spilled: sqlite3.Connection | None = None

    def is_new(self, id: str) -> bool:
        if id in self._recent:
            return False
        if len(self._recent) < IDS_IN_MEMORY:
            self._recent.add(id)
            return True
        try:
            self._spilled = self._spilled or _temporary_table()
            return self._spilled.execute("INSERT OR IGNORE INTO seen VALUES (?)", [id]).rowcount > 0
        except sqlite3.Error as error:
            raise StorageError(f"cannot use the system's temporary folder: {error}") from error

    def close(self) -> None:
        if self._spilled:
            self._spilled.close()


def _temporary_table() -> sqlite3.Connection:
    connection = sqlite3.connect("", check_same_thread=False)
    connection.execute("CREATE TABLE seen (id TEXT PRIMARY KEY) WITHOUT ROWID")
    return connection
