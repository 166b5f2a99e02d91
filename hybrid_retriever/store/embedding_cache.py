"""The catalogue's table of the vectors that no segment file holds yet, by fingerprint.

A row's owner is a segment or a hosted model. A segment's rows are the committed steps of a
`catch_up`, and searches use them. A model's rows are for the retry of a write that may fail.
"""

import logging
import secrets
import time
from collections.abc import Iterable
from sqlite3 import Connection
from typing import Any

import numpy as np
from xxhash import xxh3_64_digest

from hybrid_retriever.documents import Vector
from hybrid_retriever.models.base import INT8_NOISE, distance
from hybrid_retriever.store.segment import Embedded, fingerprint

log = logging.getLogger(__name__)

LIFETIME = 7 * 24 * 3600  # seconds, of a model's rows


def put(
    connection: Connection, owner: str, vectors: Iterable[Embedded], generation: int | None = None
) -> None:
    """A segment's rows have the `generation` of their commit. Those without one expire."""
    expires = None if generation else time.time() + LIFETIME
    for vector, key, is_foreign in vectors:
        content = bytes([is_foreign]) + np.asarray(vector, "<f4").tobytes()
        row = [owner, key, generation, expires, xxh3_64_digest(key + content), content]
        connection.execute("REPLACE INTO vectors VALUES (?, ?, ?, ?, ?, ?)", row)


def find(connection: Connection, owner: str, keys: Iterable[bytes]) -> list[Embedded]:
    condition = "owner = ? AND fingerprint = ?"
    return [each for key in keys for each in _select(connection, condition, owner, key)]


def committed_since(connection: Connection, segment: str, generation: int) -> list[Embedded]:
    return _select(connection, "owner = ? AND generation > ?", segment, generation)


def remove(connection: Connection, owner: str, keys: Iterable[bytes]) -> None:
    delete = "DELETE FROM vectors WHERE owner = ? AND fingerprint = ?"
    connection.executemany(delete, ((owner, key) for key in keys))


def expire(connection: Connection, now: float) -> None:
    connection.execute("DELETE FROM vectors WHERE expires <= ?", [now])


def register_model(connection: Connection, name: str, probe: Vector) -> str:
    """The owner of a hosted model's rows.

    A server may put several models behind one name. So each owner has a row with the fingerprint
    of that name, which holds its vector for the probe text.
    """
    key, owner = fingerprint(name), f"model {secrets.token_hex(8)}"
    query = "SELECT owner FROM vectors WHERE expires > 0 AND fingerprint = ?"
    for (known,) in connection.execute(query, [key]).fetchall():
        if any(distance(row.vector, probe) <= INT8_NOISE for row in find(connection, known, [key])):
            owner = known
    put(connection, owner, [Embedded(np.asarray(probe), key)])
    return owner


def _select(connection: Connection, condition: str, *values: Any) -> list[Embedded]:
    query = f"SELECT fingerprint, checksum, content FROM vectors WHERE {condition}"
    rows = connection.execute(query, values).fetchall()
    intact = [
        Embedded(np.frombuffer(content, "<f4", offset=1), key, bool(content[0]))
        for key, checksum, content in rows
        if type(key) is type(content) is bytes and checksum == xxh3_64_digest(key + content)
    ]
    if len(intact) < len(rows):
        log.warning("Some cached vectors are damaged, so their passages must be embedded again")
    return intact
