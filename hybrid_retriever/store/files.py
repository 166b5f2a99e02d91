"""A segment file: named arrays, one after another. The catalogue keeps their layout."""

import mmap
import os
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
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


class Folder:
    """Where segment files are kept: a folder or, with no path, memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._memory: dict[str, bytes] = {}

    def put(self, file: SegmentFile, content: IO[bytes]) -> None:
        """Store a file durably, so that a transaction may name it."""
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
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def read(self, file: SegmentFile, verify: bool = False) -> bytes | mmap.mmap:
        if self.path is None:
            return self._memory[file.name]
        path = self.path / file.name
        try:
            with path.open("rb") as opened:
                if (size := os.fstat(opened.fileno()).st_size) != file.size:
                    raise damaged(path, f"it has {size:,} bytes, not {file.size:,}")
                small = size <= READ_WHOLE_UP_TO
                content = (
                    opened.read()
                    if small
                    else mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
                )
        except FileNotFoundError:
            raise damaged(path, "it is missing") from None
        if (small or verify) and xxh3_64_hexdigest(content) != file.checksum:
            raise damaged(path, "its checksum is wrong")
        return content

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
        for name in os.listdir(self.path) if self.path else ():
            if self.path and name.endswith(SUFFIX) and name not in names:
                with suppress(OSError):  # Windows keeps a mapped file; a later write removes it
                    os.unlink(self.path / name)
