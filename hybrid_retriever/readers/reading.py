"""Reads a source, with no index."""

import logging
import os
from collections.abc import Iterator
from typing import Unpack

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.files import Note, ReadOptions, checked_options
from hybrid_retriever.readers.folders import as_named, list_files, locate
from hybrid_retriever.readers.formats import read_file

log = logging.getLogger(__name__)


def read(source: str | os.PathLike[str], **options: Unpack[ReadOptions]) -> Iterator[Document]:
    """The documents of a file, or of a folder's files. Ids begin with the source's own name.

    What cannot be read is logged as a warning, and the rest go on. If the source is one file, its
    first fault is raised instead, as an `InputError`, after its last good record.
    """
    path = as_named(source)
    listing = list_files(locate(path), path.name, checked_options(options))
    for folder, cause in listing.unreadable.items():
        log.warning("%s: %s", folder, cause)
    fault = None
    for file in listing.files:
        for item in read_file(file):
            if isinstance(item, Document):
                yield item
            elif isinstance(item, Note):
                log.warning("%s: %s", file.name, item.text)
            elif file.is_source and not fault:
                fault = InputError(f"{file.name}: {item}")
            else:
                log.warning("%s: %s", file.name, item)
    if fault:
        raise fault
