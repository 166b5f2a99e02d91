"""Reads a source, with no index."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing
from typing import Unpack

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.processes import WorkerPool
from hybrid_retriever.readers.files import (
    BinaryFile,
    Converter,
    File,
    Note,
    ReadOptions,
    checked_options,
    converters_in,
)
from hybrid_retriever.readers.folders import as_named, list_files, locate
from hybrid_retriever.readers.formats import ending, read_file
from hybrid_retriever.readers.read_ahead import read_ahead

log = logging.getLogger(__name__)


class SourceReader(Iterator[Document]):
    """As it goes, it notes what a mirror of its documents must not take for a change."""

    def __init__(self, source: str | os.PathLike[str], options: ReadOptions) -> None:
        self.failed: dict[str, str] = {}  # by file or folder, why it could not be read whole
        self.empty: set[str] = set()  # files and folders that gave no documents
        self.open_ends: list[Document] = []  # tables' last rows that may be cut off
        self._documents = self._read(source, options)

    def __next__(self) -> Document:
        return next(self._documents)

    def _read(self, source: str | os.PathLike[str], options: ReadOptions) -> Iterator[Document]:
        path = as_named(source)
        listing = list_files(locate(path), path.name, checked_options(options))
        self.failed |= listing.unreadable
        self.empty.update(listing.empty, (file.name for file in listing.files))
        for name, remark in (listing.unreadable | listing.notes).items():
            log.warning("%s: %s", name, remark)
        if listing.skipped:
            log.info("Left out %s", ", ".join(listing.skipped))
        with closing(WorkerPool()) as pool:
            read_ahead(listing.files, pool)
            yield from self._read_files(listing.files, converters_in(options))

    def _read_files(
        self, files: list[File], converters: dict[str, Converter | None]
    ) -> Iterator[Document]:
        for file in files:
            file.converter = converters.get(ending(file.path))
            for item in read_file(file):
                if isinstance(item, Document):
                    self.empty.discard(file.name)
                    if item.id in file.open_end:
                        self.open_ends.append(item)
                    yield item
                    continue
                is_raised = file.is_source and not self.failed and not isinstance(item, Note)
                if not is_raised:
                    log.warning("%s: %s", file.name, item.text if isinstance(item, Note) else item)
                if is_raised or not isinstance(item, Note | BinaryFile):
                    self.failed.setdefault(file.name, str(item))
            if file.is_source and self.failed:
                raise InputError(f"{file.name}: {self.failed[file.name]}")


def read(source: str | os.PathLike[str], **options: Unpack[ReadOptions]) -> Iterator[Document]:
    """The documents of a file, or of a folder's files. Ids begin with the source's own name.

    What cannot be read is logged as a warning, and the rest go on. If the source is one file, its
    first fault is raised instead, as an `InputError`, after its last good record.
    """
    return SourceReader(source, options)
