"""Vectors that are paid for but not committed, so that a failed write's retry does not pay again.

They are in a file of their own, which no search reads and no backup copies. It holds no text. A
vector leaves it with the commit that stores it, or else after a week, or with `compact`.
"""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_digest

from hybrid_retriever.documents import Array
from hybrid_retriever.models.base import INT8_NOISE, distance
from hybrid_retriever.store.database import Connection
from hybrid_retriever.store.folder import os_errors

FILE_NAME = "paid.sqlite"
LIFETIME = 7 * 24 * 3600  # seconds
SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS models (id INTEGER PRIMARY KEY, name TEXT, probe BLOB);
    CREATE TABLE IF NOT EXISTS vectors (
        model INTEGER, fingerprint BLOB, paid_at REAL, checksum BLOB, vector BLOB,
        PRIMARY KEY (model, fingerprint)
    );
    CREATE INDEX IF NOT EXISTS by_age ON vectors (paid_at);
"""


class PaidVectors:
    def __init__(self, folder: Path | None, timeout: float) -> None:
        self._path = folder / FILE_NAME if folder else None
        self._connection = Connection(self._path, timeout)
        self._is_used = False

    def model(self, name: str, probe: Sequence[float]) -> int:
        """The number under which a model's vectors are kept. One name may stand for several."""
        with self._writing() as database:
            select = "SELECT id, probe FROM models WHERE name = ?"
            for id, known in database.execute(select, [name]).fetchall():
                if distance(np.frombuffer(known), probe) <= INT8_NOISE:
                    return int(id)
            insert = "INSERT INTO models (name, probe) VALUES (?, ?)"
            return database.execute(insert, [name, np.array(probe).tobytes()]).lastrowid or 0

    def put(self, model: int, fingerprints: Sequence[bytes], vectors: Array) -> None:
        rows = [
            (model, key, time.time(), xxh3_64_digest(key + vector), vector)
            for key, vector in zip(fingerprints, map(np.ndarray.tobytes, vectors), strict=True)
        ]
        with self._writing() as database:
            database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?, ?, ?)", rows)

    def get(self, model: int, fingerprints: Sequence[bytes]) -> dict[bytes, Array]:
        select = "SELECT checksum, vector FROM vectors WHERE model = ? AND fingerprint = ?"
        with self._writing() as database:
            return {
                key: np.frombuffer(vector, np.float32)
                for key in fingerprints
                for checksum, vector in database.execute(select, [model, key])
                if checksum == xxh3_64_digest(key + vector)
            }

    def remove(self, model: int, fingerprints: Sequence[bytes]) -> None:
        delete = "DELETE FROM vectors WHERE model = ? AND fingerprint = ?"
        with self._writing() as database:
            database.executemany(delete, ((model, key) for key in fingerprints))

    def expire(self, seconds: float = LIFETIME) -> None:
        """Remove what is older than that."""
        if self._path.exists() if self._path else self._is_used:
            with self._writing() as database:
                database.execute("DELETE FROM vectors WHERE paid_at <= ?", [time.time() - seconds])

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        self._is_used = True
        if self._path and not self._path.exists():
            with os_errors(self._path):
                self._path.touch()
        with self._connection as database:
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'by_age'").fetchall():
                database.executescript(SCHEMA)
            database.execute("PRAGMA secure_delete = ON")
            database.execute("BEGIN IMMEDIATE")
            yield database
            database.commit()
