"""An index's folder, its locks, and its segment files.

A segment file holds named arrays, one after another, and then a checksum for each block of them.
Nothing is used before it is verified, and a large file is verified only where it is read.
"""

import mmap
import os
import secrets
import shutil
import sys
from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import StorageError
from hybrid_retriever.jit import kernel
from hybrid_retriever.parallel import ThreadLock

SUFFIX = ".segment"
ALIGNMENT = 64
BLOCK = 1 << 14  # bytes
CHECKSUMS = "block_checksums"  # the last array; damage to it fails a block, so it needs no check
READ_WHOLE_UP_TO = 32 << 20  # bytes; such a file's checksum takes milliseconds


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


def damaged(path: object, cause: object) -> StorageError:
    return StorageError(
        f"{path} is damaged ({cause}); `hybrid-retriever check --repair` rebuilds it"
    )


class Arrays(UserDict[str, Array]):
    """Arrays that need no more verification."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        super().__init__(arrays)
        self.unverified = self.data

    def between(self, name: str, start: int, end: int) -> Array:
        return self.unverified[name][start:end]

    def verify(self, name: str, items: Array, bounds: Array | None = None) -> None:
        """Before `unverified[name]` is read at `items`, or from each one's bound to the next."""


class MappedArrays(Arrays):
    """Verifies each block of a file when it is first read."""

    def __init__(
        self, arrays: Mapping[str, Array], content: mmap.mmap, file: SegmentFile, path: str
    ) -> None:
        super().__init__(arrays)
        self._path = path
        self._offsets = {name: offset for name, (_, _, offset) in file.layout.items()}
        _, [blocks], end = file.layout[CHECKSUMS]
        self._content = memoryview(content)[:end]
        self._checksums = np.frombuffer(content, "<u8", blocks, end)
        self._is_verified = np.zeros(blocks, np.bool_)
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
        for block in _unverified_blocks(self._is_verified, place, items, bounds):
            self._verify_block(block)

    def _verify_block(self, block: int) -> None:
        if not self._is_verified[block]:
            checksum = xxh3_64_intdigest(self._content[block * BLOCK : (block + 1) * BLOCK])
            if checksum != self._checksums.item(block):
                raise damaged(self._path, f"the checksum at byte {block * BLOCK:,} is wrong")
            self._is_verified[block] = True


@kernel
def _unverified_blocks(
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


class Folder:
    """Without a path, its files are kept in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._memory: dict[str, bytes] = {}
        self._thread_locks: dict[str, ThreadLock] = {}

    @contextmanager
    def try_lock(self, name: str, timeout: float) -> Iterator[bool]:
        """Whether this thread got the lock. The system releases it if the holder dies."""
        with ExitStack() as stack:
            if self.path is None:
                lock = self._thread_locks.setdefault(name, ThreadLock())()
                if is_held := lock.acquire(timeout=timeout):
                    stack.callback(lock.release)
            else:
                file = FileLock(self.path / name)
                stack.callback(file.release)
                with os_errors(self.path), suppress(Timeout):
                    file.acquire(timeout, poll_interval=0.005)
                is_held = file.is_locked
            yield is_held

    def describe(self, file: SegmentFile) -> str:
        return str(self.path / file.name) if self.path else file.name

    def put(self, file: SegmentFile, content: IO[bytes] | mmap.mmap) -> None:
        """Store a file durably, so that a transaction may name it."""
        with os_errors(self.path):
            content.seek(0)
            if self.path is None:
                self._memory[file.name] = content.read()
                return
            with (self.path / file.name).open("xb") as out:
                shutil.copyfileobj(content, out, 1 << 20)
                out.flush()
                flush_to_disk(out.fileno())
        self.sync()

    def sync(self) -> None:
        if self.path and os.name == "posix":  # Windows cannot open a folder, and needs no sync
            with os_errors(self.path):
                descriptor = os.open(self.path, os.O_RDONLY)
                try:
                    flush_to_disk(descriptor)
                finally:
                    os.close(descriptor)

    def read(self, file: SegmentFile, verify: bool = False) -> bytes | mmap.mmap:
        """A small file's bytes, verified, or a large one mapped, and verified on request."""
        with os_errors(self.path):
            try:
                content = self._load(file)
            except (FileNotFoundError, KeyError):
                raise damaged(self.describe(file), "it is missing") from None
        if (verify or isinstance(content, bytes)) and xxh3_64_hexdigest(content) != file.checksum:
            raise damaged(self.describe(file), "its checksum is wrong")
        return content

    def arrays(self, file: SegmentFile, verify: bool = False) -> Arrays:
        content = self.read(file, verify)
        arrays = {
            name: np.ndarray(shape, kind, content, offset)
            for name, (kind, shape, offset) in file.layout.items()
            if name != CHECKSUMS and not np.dtype(kind).hasobject
        }
        if verify or isinstance(content, bytes):
            return Arrays(arrays)
        return MappedArrays(arrays, content, file, self.describe(file))

    def keep_only(self, names: set[str]) -> None:
        """Remove merged files, and those of writes that never committed."""
        self._memory = {name: self._memory[name] for name in names & self._memory.keys()}
        if self.path:
            with os_errors(self.path):
                unused = {name for name in os.listdir(self.path) if name.endswith(SUFFIX)} - names
            for name in unused:
                with suppress(OSError):  # Windows keeps a mapped file; a later write removes it
                    os.unlink(self.path / name)

    def _load(self, file: SegmentFile) -> bytes | mmap.mmap:
        if self.path is None:
            return self._memory[file.name]
        with (self.path / file.name).open("rb") as opened:
            if (size := os.fstat(opened.fileno()).st_size) != file.size:
                raise damaged(self.describe(file), f"it has {size:,} bytes, not {file.size:,}")
            if size <= READ_WHOLE_UP_TO:
                return opened.read()
            return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)


def flush_to_disk(descriptor: int) -> None:
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):  # which some file systems cannot flush
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    os.fsync(descriptor)


@contextmanager
def os_errors(folder: Path | None) -> Iterator[None]:
    """For work on the index's own files. An encoder's or a generator's errors stay their own."""
    try:
        yield
    except OSError as error:
        where = error.filename or folder
        raise StorageError(f"cannot use {where}: {error.strerror or error}") from error
