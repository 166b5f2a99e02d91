"""Where an index's segment files are kept: a folder, or memory."""

import mmap
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from xxhash import xxh3_64_hexdigest

from hybrid_retriever.errors import StorageError
from hybrid_retriever.store.arrays import (
    SUFFIX,
    Arrays,
    MappedArrays,
    SegmentFile,
    arrays_in,
    damaged,
)

READ_WHOLE_UP_TO = 32 << 20  # bytes; such a file's checksum takes milliseconds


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


class Folder:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._memory: dict[str, bytes] = {}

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
        if verify or isinstance(content, bytes):
            return Arrays(arrays_in(content, file))
        return MappedArrays(content, file, self.describe(file))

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
