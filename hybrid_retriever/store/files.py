"""A segment file: named arrays, one after another. The catalogue keeps their layout."""

import mmap
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import StorageError

SUFFIX = ".segment"
ALIGNMENT = 64
READ_WHOLE_UP_TO = 32 << 20  # bytes; such a file's checksum takes milliseconds, so it is verified


class SegmentFile(NamedTuple):
    name: str
    size: int
    checksum: str
    stamp: str  # what made its derived arrays
    layout: dict[str, Any]  # name: [type, shape, offset]


def write_arrays(arrays: Mapping[str, Array], stamp: str, out: IO[bytes]) -> SegmentFile:
    layout, size, checksum = {}, 0, xxh3_64()
    for name, values in arrays.items():
        layout[name] = [values.dtype.str, values.shape, size]
        content = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        for piece in (content, bytes(-len(content) % ALIGNMENT)):
            out.write(piece)
            checksum.update(piece)
            size += len(piece)
    # A name is never used twice, so a reader cannot take a new file for an old one.
    return SegmentFile(secrets.token_hex(12) + SUFFIX, size, checksum.hexdigest(), stamp, layout)


def damaged(path: Path | str, cause: object) -> StorageError:
    return StorageError(
        f"{path} is damaged ({cause}); `hybrid-retriever check --repair` rebuilds it"
    )


@contextmanager
def os_errors(folder: Path | None) -> Iterator[None]:
    """For work on the index's own files. An encoder's or a generator's errors stay their own."""
    try:
        yield
    except OSError as error:
        where = error.filename or folder
        raise StorageError(f"cannot use {where}: {error.strerror or error}") from error


class Folder:
    """Where segment files are kept: a folder or, with no path, memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._memory: dict[str, bytes] = {}
        self._verified: set[str] = set()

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
                os.fsync(out.fileno())
        self.sync()

    def sync(self) -> None:
        if self.path and os.name == "posix":  # Windows cannot open a folder, and needs no sync
            with os_errors(self.path):
                descriptor = os.open(self.path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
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

    def verify_once(self, file: SegmentFile) -> None:
        """Before a write relies on a file that was too large to verify as it opened."""
        if file.size > READ_WHOLE_UP_TO and file.name not in self._verified:
            self.read(file, verify=True)
            self._verified.add(file.name)

    def arrays(self, file: SegmentFile, verify: bool = False) -> dict[str, Array]:
        content = self.read(file, verify)
        return {
            name: np.ndarray(shape, kind, content, offset)
            for name, (kind, shape, offset) in file.layout.items()
            if not np.dtype(kind).hasobject
        }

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
