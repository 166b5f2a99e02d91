"""Copies one committed state of an index into a new folder."""

import mmap
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from hybrid_retriever.errors import StorageError
from hybrid_retriever.store.arrays import SUFFIX, SegmentFile
from hybrid_retriever.store.catalogue import FILE_NAME
from hybrid_retriever.store.folder import Folder, flush_to_disk, os_errors
from hybrid_retriever.store.locks import WriteLock
from hybrid_retriever.store.store import Store, claim_folder

DRAFT = "unfinished-save"  # the catalogue's name until the copy is whole


def save(store: Store, path: Path) -> None:
    store.check_open()
    copy, draft = Folder(path), path / DRAFT
    with os_errors(path):
        if not draft.exists():  # else these are the remains of a save that was killed
            _refuse_index(path)
            claim_folder(path)
        with WriteLock(path, store.timeout).held():
            _refuse_index(path)
            try:
                _clear(path)
                for file, content in _copy_catalogue(store, draft):
                    copy.put(file, BytesIO(content) if isinstance(content, bytes) else content)
                with draft.open("r+b") as written:
                    flush_to_disk(written.fileno())
                draft.rename(path / FILE_NAME)  # only now is it an index
            except BaseException:
                if draft.exists():
                    with suppress(OSError):
                        _clear(path)
                raise
        copy.sync()


def _copy_catalogue(store: Store, draft: Path) -> list[tuple[SegmentFile, bytes | mmap.mmap]]:
    """Also opens the segments that the copy names, which then outlast any merge."""
    with store.still() as snapshot:
        files = [(part.file, store.folder.read(part.file, verify=True)) for part in snapshot.parts]
        store.catalogue.copy_to(draft, store.journal)
        if store.snapshot() is not snapshot:  # a reader without write access cannot take the lock
            raise StorageError(f"{store.path} changed while it was being saved; save again")
    return files


def _refuse_index(path: Path) -> None:
    if (path / FILE_NAME).exists():
        raise StorageError(f"{path} already holds an index; save to a new folder")


def _clear(path: Path) -> None:
    for file in [*path.glob(f"*{SUFFIX}"), *path.glob(f"{DRAFT}*")]:
        file.unlink()
