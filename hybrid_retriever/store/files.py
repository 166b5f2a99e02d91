"""An index's folder, its locks, and its segment files.

A segment has two files: its documents, and what can be made again from them. Each holds named
arrays, one after another, and then a checksum for each block of them.
Nothing is used before it is verified, and a large file is verified only where it is read.
"""

import mmap
import os
import shutil
import sys
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping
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

SUFFIXES = SEGMENT, DOCUMENTS = ".segment", ".documents"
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
    content: bytes | None = None  # of a small documents file, which the catalogue holds


def documents_name(segment_name: str) -> str:
    return segment_name.removesuffix(SEGMENT) + DOCUMENTS


def write_arrays(name: str, arrays: Mapping[str, Array], stamp: str, out: IO[bytes]) -> SegmentFile:
    layout: dict[str, Any] = {}
    size = 0
    for key, values in arrays.items():
        layout[key] = [values.dtype.str, values.shape, size]
        size += out.write(np.ascontiguousarray(values).data)
        size += out.write(bytes(-size % ALIGNMENT))
    out.seek(0)
    whole, blocks = xxh3_64(), []
    while block := out.read(BLOCK):
        whole.update(block)
        blocks.append(xxh3_64_intdigest(block))
    layout[CHECKSUMS] = ["<u8", [len(blocks)], size]
    whole.update(checksums := np.array(blocks, "<u8").tobytes())
    return SegmentFile(name, size + out.write(checksums), whole.hexdigest(), stamp, layout)


def damaged(path: object, cause: object) -> StorageError:
    return StorageError(f"{path} is damaged ({cause}); run `hybrid-retriever check --repair`")


class BlockChecksums:
    """Verifies each block of a file when it is first read."""

    def __init__(self, content: bytes | mmap.mmap, file: SegmentFile, path: str) -> None:
        self._path = path
        self._layout = file.layout
        _, [blocks], end = file.layout[CHECKSUMS]
        self._content = memoryview(content)[:end]
        self._checksums = np.frombuffer(content, "<u8", blocks, end)
        self.is_verified = np.zeros(blocks, np.bool_)

    def verify_range(self, name: str, first_byte: int, end_byte: int) -> None:
        offset = self._layout[name][2]
        for block in range((offset + first_byte) // BLOCK, -(-(offset + end_byte) // BLOCK)):
            if not self.is_verified[block]:
                self._verify(block)

    def verify_items(self, name: str, stride: int, items: Array, bounds: Array | None) -> None:
        place = self._layout[name][2], stride, BLOCK
        for block in set(_unverified_blocks(self.is_verified, place, items, bounds)):
            self._verify(block)

    def _verify(self, block: int) -> None:
        checksum = xxh3_64_intdigest(self._content[block * BLOCK : (block + 1) * BLOCK])
        if checksum != self._checksums.item(block):
            raise damaged(self._path, f"the checksum at byte {block * BLOCK:,} is wrong")
        self.is_verified[block] = True


class Arrays(UserDict[str, Array]):
    """Those that have an entry in `checksums` are verified as they are read."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.unverified = self.data = dict(arrays)
        self.checksums: dict[str, BlockChecksums] = {}

    def __getitem__(self, name: str) -> Array:
        if name in self.checksums:
            self.between(name, 0, len(self.unverified[name]))
            self.checksums.pop(name, None)
        return self.unverified[name]

    def between(self, name: str, start: int, end: int) -> Array:
        values = self.unverified[name]
        if checksums := self.checksums.get(name):
            checksums.verify_range(name, start * values.strides[0], end * values.strides[0])
        return values[start:end]

    def verify(self, name: str, items: Array, bounds: Array | None = None) -> None:
        """Before `unverified[name]` is read at `items`, or from each one's bound to the next."""
        if checksums := self.checksums.get(name):
            checksums.verify_items(name, self.unverified[name].strides[0], items, bounds)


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
        if self.path and file.content:
            return f"{file.name}, in the catalogue of {self.path},"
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

    def read(self, file: SegmentFile) -> bytes | mmap.mmap:
        """Its content, verified whole."""
        if xxh3_64_hexdigest(content := self._load(file)) != file.checksum:
            raise damaged(self.describe(file), "its checksum is wrong")
        return content

    def arrays(self, files: Iterable[SegmentFile], verify: bool = False) -> Arrays:
        """A small file is verified now. A large one is mapped, and verified now only on request."""
        arrays = Arrays({})
        for file in files:
            content = self.read(file) if verify else self._load(file)
            layout = {name: place for name, place in file.layout.items() if name != CHECKSUMS}
            for name, (kind, shape, offset) in layout.items():
                if not np.dtype(kind).hasobject:
                    arrays[name] = np.ndarray(shape, kind, content, offset)
            is_small = isinstance(content, bytes)
            if verify or (is_small and xxh3_64_hexdigest(content) == file.checksum):
                continue
            # Damaged documents must not stop the index from opening, or they could not be deleted.
            if is_small and file.name.endswith(SEGMENT):
                raise damaged(self.describe(file), "its checksum is wrong")
            checksums = BlockChecksums(content, file, self.describe(file))
            arrays.checksums |= dict.fromkeys(layout, checksums)
        return arrays

    def keep_only(self, segments: set[str]) -> None:
        """Remove merged files, and those of writes that never committed."""
        names = {*segments, *map(documents_name, segments)}
        self._memory = {name: self._memory[name] for name in names & self._memory.keys()}
        if self.path:
            with os_errors(self.path):
                unused = {name for name in os.listdir(self.path) if name.endswith(SUFFIXES)} - names
            for name in unused:
                with suppress(OSError):  # Windows keeps a mapped file; a later write removes it
                    os.unlink(self.path / name)

    def _load(self, file: SegmentFile) -> bytes | mmap.mmap:
        with os_errors(self.path):
            try:
                content = self._open(file) if file.content is None else file.content
                if len(content) == file.size:
                    return content
                cause = f"it has {len(content):,} bytes, not {file.size:,}"
            except (FileNotFoundError, KeyError):
                cause = "it is missing"
        if file.name.endswith(DOCUMENTS):
            raise StorageError(f"{self.describe(file)} is damaged ({cause}); restore a backup")
        raise damaged(self.describe(file), cause)

    def _open(self, file: SegmentFile) -> bytes | mmap.mmap:
        if self.path is None:
            return self._memory[file.name]
        with (self.path / file.name).open("rb") as opened:
            if os.fstat(opened.fileno()).st_size <= READ_WHOLE_UP_TO:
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
