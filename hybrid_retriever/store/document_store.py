"""The one stored copy of a segment's documents, compressed. Everything else is made from it."""

import functools
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate

import numpy as np
from zstandard import ZstdCompressor, ZstdDecompressor, ZstdError

from hybrid_retriever.documents import Array
from hybrid_retriever.parallel import cached_property
from hybrid_retriever.store.files import Arrays
from hybrid_retriever.store.records import Record

COLUMNS = ("record_ids", "titles", "metadata", "texts", "embeddings")
TEXT_BLOCK = 4096  # bytes that are compressed together; one takes 6 microseconds to read
CACHED_BLOCKS = 1024  # of each column
EMBEDDING_HEADER = struct.Struct("<cd")  # the numbers' type, and the vector's length


class _Zstd(threading.local):
    """A compressor or decompressor serves one thread at a time."""

    def __init__(self) -> None:
        self.compress = ZstdCompressor(write_content_size=False).compress
        self.decompress = ZstdDecompressor().decompress


_zstd = _Zstd()


def compress_column(name: str, values: Iterable[bytes]) -> dict[str, Array]:
    """The values are joined, and compressed in blocks, so that any range is quick to read."""
    listed = list(values)
    joined, compress = b"".join(listed), _zstd.compress
    blocks = [compress(joined[at : at + TEXT_BLOCK]) for at in range(0, len(joined), TEXT_BLOCK)]
    content = np.frombuffer(b"".join(blocks), np.uint8)
    return {name: content, f"{name}_blocks": _offsets(blocks), f"{name}_at": _offsets(listed)}


class CompressedColumn:
    """Reads what `compress_column` made."""

    def __init__(self, arrays: Arrays, name: str) -> None:
        self._arrays = arrays
        self._name = name
        read_block = functools.partial(_read_block, arrays, name, f"{name}_blocks")
        self._block = functools.lru_cache(CACHED_BLOCKS)(read_block)

    @cached_property
    def offsets(self) -> memoryview:
        """Where each value begins among the joined values, and then their end."""
        return self._arrays[f"{self._name}_at"].data

    @cached_property
    def joined(self) -> Array:
        """All values, decompressed once and kept, for calls that scan them again and again."""
        return np.frombuffer(self.between(0, self.offsets[-1]), np.uint8)

    def __getitem__(self, number: int) -> bytes:
        start, end = self.offsets[number], self.offsets[number + 1]
        return self.between(start, end) if start < end else b""

    def between(self, start: int, end: int) -> bytes:
        first, skipped = divmod(start, TEXT_BLOCK)
        stop = skipped + end - start
        if skipped < stop <= TEXT_BLOCK:  # the usual case, and the quickest
            return self._block(first)[skipped:stop]
        return b"".join(map(self._block, range(first, -(-end // TEXT_BLOCK))))[skipped:stop]


class DocumentStore:
    """It reads only the arrays that `document_arrays` names."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        columns = (CompressedColumn(arrays, name) for name in COLUMNS)
        self.ids, self.titles, self.metadata, self.texts, self.embeddings = columns

    def fields(self, number: int) -> tuple[str, str, str, str]:
        """A document's id, title, stored metadata and text."""
        id, title, metadata = self.ids[number], self.titles[number], self.metadata[number]
        return id.decode(), title.decode(), metadata[:-1].decode(), self.texts[number].decode()

    def record(self, number: int) -> Record:
        id, title, metadata, text = self.fields(number)
        embedding = None
        if residual := self.embeddings[number]:
            row = self.arrays["first_rows"].item(number)
            kind, length = EMBEDDING_HEADER.unpack_from(residual)
            [unit] = self.arrays.between("vectors", row, row + 1)
            planes = np.frombuffer(residual, np.uint8, offset=EMBEDDING_HEADER.size)
            given = _scaled_bytes(unit, kind, length) ^ planes.reshape(-1, len(unit)).T
            embedding = kind + given.tobytes()
        return Record.of(id, self.arrays["markup"].item(number), embedding, title, metadata, text)

    def readable_records(self) -> Iterator[Record]:
        """For arrays that were not verified. The caller must check each record's digest."""
        for number in range(len(self.arrays["markup"])):
            with suppress(ZstdError, ValueError, LookupError, TypeError, struct.error):
                yield self.record(number)


def document_arrays(arrays: Mapping[str, Array]) -> set[str]:
    """The names of those of a segment's arrays that cannot be made again."""
    names = {"markup", *(name + end for name in COLUMNS for end in ("", "_blocks", "_at"))}
    return names | {"vectors", "first_rows"} if len(arrays["embeddings"]) else names


def embedding_residual(record: Record, unit: Array) -> bytes:
    """What restores a user's own embedding, bit for bit, from the unit vector that is searched.

    The unit vector times the length is the embedding, but for rounding. So the bits in which the
    two differ are nearly all zero, and compress to little.
    """
    given = record.vector()
    kind, length = given.dtype.char.encode(), float(np.linalg.norm(given.astype(np.float64)))
    differences = _scaled_bytes(unit, kind, length) ^ given.view(np.uint8).reshape(len(unit), -1)
    planes: bytes = differences.T.tobytes()  # lowest bytes first
    return EMBEDDING_HEADER.pack(kind, length) + planes


def _scaled_bytes(unit: Array, kind: bytes, length: float) -> Array:
    """A row for each number."""
    with np.errstate(all="ignore"):
        scaled = (unit * np.float64(length)).astype("<" + kind.decode())
    return scaled.view(np.uint8).reshape(len(unit), -1)


def _offsets(values: list[bytes]) -> Array:
    offsets = list(accumulate(map(len, values), initial=0))
    return np.array(offsets, np.min_scalar_type(offsets[-1]))


def _read_block(arrays: Arrays, name: str, offsets_name: str, number: int) -> bytes:
    offsets = arrays[offsets_name]
    compressed = arrays.between(name, offsets.item(number), offsets.item(number + 1))
    block: bytes = _zstd.decompress(compressed.data, TEXT_BLOCK)
    return block
