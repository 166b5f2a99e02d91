"""A segment file: named arrays, one after another, and then a checksum for each block of them.

Nothing is used before it is verified, and a large file is verified only where it is read.
"""

import mmap
import secrets
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import StorageError
from hybrid_retriever.jit import kernel

SUFFIX = ".segment"
ALIGNMENT = 64
BLOCK = 1 << 14  # bytes
CHECKSUMS = "block_checksums"  # the last array; damage to it fails a block, so it needs no check


class SegmentFile(NamedTuple):
    name: str
    size: int
    checksum: str  # of the whole
    stamp: str  # what made its derived arrays
    layout: dict[str, Any]  # name: [type, shape, offset]


def write_arrays(arrays: Mapping[str, Array], stamp: str, out: IO[bytes]) -> SegmentFile:
    layout: dict[str, Any] = {}
    checksum = xxh3_64()

    def write(name: str, values: Array) -> None:
        layout[name] = [values.dtype.str, values.shape, out.tell()]
        content = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        for piece in (content, bytes(-len(content) % ALIGNMENT)):
            out.write(piece)
            checksum.update(piece)

    for name, values in arrays.items():
        write(name, values)
    out.seek(0)
    blocks = iter(lambda: out.read(BLOCK), b"")
    write(CHECKSUMS, np.fromiter(map(xxh3_64_intdigest, blocks), "<u8"))
    # A name is never used twice, so a reader cannot take a new file for an old one.
    name = secrets.token_hex(12) + SUFFIX
    return SegmentFile(name, out.tell(), checksum.hexdigest(), stamp, layout)


def arrays_in(content: bytes | mmap.mmap, file: SegmentFile) -> dict[str, Array]:
    return {
        name: np.ndarray(shape, kind, content, offset)
        for name, (kind, shape, offset) in file.layout.items()
        if not np.dtype(kind).hasobject
    }


def damaged(path: object, cause: object) -> StorageError:
    return StorageError(
        f"{path} is damaged ({cause}); `hybrid-retriever check --repair` rebuilds it"
    )


class Arrays(Mapping[str, Array]):
    """Arrays that are known to be whole. `MappedArrays` gives the same calls their meaning."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.unverified = arrays

    def __getitem__(self, name: str) -> Array:
        return self.unverified[name]

    def __contains__(self, name: object) -> bool:
        return name in self.unverified

    def __iter__(self) -> Iterator[str]:
        return iter(self.unverified)

    def __len__(self) -> int:
        return len(self.unverified)

    def between(self, name: str, start: int, end: int) -> Array:
        return self.unverified[name][start:end]

    def verify(self, name: str, items: Array, bounds: Array | None = None) -> None:
        """Before `unverified[name]` is read at `items`, or from each one's bound to the next."""


class MappedArrays(Arrays):
    """Verifies each block of a file when it is first read."""

    def __init__(self, content: mmap.mmap, file: SegmentFile, path: str) -> None:
        super().__init__(arrays_in(content, file))
        self._path = path
        self._offsets = {name: offset for name, (_, _, offset) in file.layout.items()}
        self._content = memoryview(content)[: self._offsets[CHECKSUMS]]
        self._is_verified = np.zeros(len(self.unverified[CHECKSUMS]), np.bool_)
        self._whole: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._whole:
            self._whole[name] = self.between(name, 0, len(self.unverified[name]))
        return self._whole[name]

    def between(self, name: str, start: int, end: int) -> Array:
        values, offset = self.unverified[name], self._offsets[name]
        first_byte, end_byte = (offset + at * values.strides[0] for at in (start, end))
        for block in range(first_byte // BLOCK, -(-end_byte // BLOCK)):
            self._verify_block(block)
        return values[start:end]

    def verify(self, name: str, items: Array, bounds: Array | None = None) -> None:
        place = self._offsets[name], self.unverified[name].strides[0], BLOCK
        for block in _unverified(self._is_verified, place, items, bounds):
            self._verify_block(block)

    def _verify_block(self, block: int) -> None:
        if not self._is_verified[block]:
            checksum = xxh3_64_intdigest(self._content[block * BLOCK : (block + 1) * BLOCK])
            if checksum != self.unverified[CHECKSUMS].item(block):
                raise damaged(self._path, f"the checksum at byte {block * BLOCK:,} is wrong")
            self._is_verified[block] = True


@kernel
def _unverified(
    is_verified: Array, place: tuple[int, int, int], items: Array, bounds: Array | None
) -> list[int]:
    offset, stride, block_size = place
    blocks = []
    for item in items[items >= 0]:
        start, end = (item, item + 1) if bounds is None else (bounds[item], bounds[item + 1])
        first_byte, end_byte = offset + start * stride, offset + end * stride
        for block in range(first_byte // block_size, -(-end_byte // block_size)):
            if not is_verified[block]:
                blocks.append(block)
    return blocks
