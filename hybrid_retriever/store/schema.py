"""The catalogue's tables, and the hashes that are stored in them. docs/storage.md explains each."""

import json
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from xxhash import xxh3_64_intdigest

from hybrid_retriever.documents import Array, Document
from hybrid_retriever.metadata.encoding import encode_metadata

FORMAT = 3
APPLICATION = 0x48795265  # "HyRe"
TABLES = [
    "state (generation INTEGER NOT NULL, settings TEXT NOT NULL)",
    "documents (id TEXT PRIMARY KEY, digest BLOB NOT NULL) WITHOUT ROWID",
    """document_files (name TEXT PRIMARY KEY, size INTEGER NOT NULL, checksum TEXT NOT NULL,
       stamp TEXT NOT NULL, layout TEXT NOT NULL, content BLOB)""",
    """segments (name TEXT PRIMARY KEY, size INTEGER NOT NULL, checksum TEXT NOT NULL,
       stamp TEXT NOT NULL, layout TEXT NOT NULL, masked INTEGER NOT NULL DEFAULT 0)""",
    "deletions (segment TEXT NOT NULL, generation INTEGER NOT NULL, documents BLOB NOT NULL)",
    """vectors (owner TEXT NOT NULL, fingerprint BLOB NOT NULL, generation INTEGER, expires REAL,
       checksum BLOB NOT NULL, content BLOB NOT NULL, PRIMARY KEY (owner, fingerprint))""",
    # Paths are bytes, as on disk. `home` is where the index was when it last saw the source.
    """sources (name TEXT PRIMARY KEY, root BLOB NOT NULL, home BLOB NOT NULL,
       options TEXT NOT NULL, path BLOB)""",
    "source_files (name TEXT PRIMARY KEY, stamp TEXT, columns TEXT, open_end TEXT) WITHOUT ROWID",
    "source_ids (id TEXT PRIMARY KEY, file TEXT NOT NULL, run INTEGER NOT NULL) WITHOUT ROWID",
    """source_fingerprints (file TEXT NOT NULL, labels TEXT NOT NULL, is_current INTEGER NOT NULL,
       hashes BLOB NOT NULL)""",
    # What OCR found on each page of a file, by the digest of the page's pixels.
    "source_scans (digest TEXT, file TEXT, scan TEXT NOT NULL, PRIMARY KEY (digest, file))",
]
INDEXES = [
    "deletions_by_segment ON deletions (segment, generation)",
    "vectors_by_generation ON vectors (owner, generation)",
    "vectors_by_expiry ON vectors (expires) WHERE expires IS NOT NULL",
    "source_ids_by_file ON source_ids (file)",
    "source_fingerprints_by_file ON source_fingerprints (file)",
]
STATEMENTS = [
    *(f"CREATE TABLE IF NOT EXISTS {table}" for table in TABLES),
    *(f"CREATE INDEX IF NOT EXISTS {index}" for index in INDEXES),
    f"PRAGMA application_id = {APPLICATION}",
    f"PRAGMA user_version = {FORMAT}",
]


class Label(NamedTuple):
    """A key of the metadata that a sync gave to a file."""

    source: str  # that gave it
    value: int | None  # its hash, or None if any value will do


Labels: TypeAlias = dict[str, Label]  # by key


def encode_labels(labels: Labels) -> str:
    return json.dumps(labels, sort_keys=True)


def decode_labels(stored: str) -> Labels:
    return {key: Label(*label) for key, label in json.loads(stored).items()}


def value_hash(value: Any) -> int:
    return xxh3_64_intdigest(encode_metadata({"": value}).encode())


def fingerprints(document: Document, file: str) -> list[int]:
    """The hashes by which a synced document is recognised in another file.

    A record with an id of its own never goes by its text alone, as different records often have
    equal texts. Under another `id_prefix`, it is the same record only if the text is too.
    """
    id, text = document.own_id, document.text.strip()
    has_own_id = id != file and not id.startswith(f"{file}#")
    marks = [document.id, f"{id}\0{text}"] if has_own_id else [id, text]
    return [xxh3_64_intdigest(mark.encode(), seed) for seed, mark in enumerate(marks)]


def whole_file_column(format: str) -> str:
    """What `source_files.columns` holds for a file that has no records."""
    return f".{format}"


def deletions_checksum(documents: Array) -> int:
    """It adds up over commits. Without it, a lost row would bring a deleted document back."""
    return int(documents.sum(dtype=np.int64)) + len(documents)
