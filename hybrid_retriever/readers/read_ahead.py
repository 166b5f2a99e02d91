"""Converts files on all cores, before their turn. PDFium is not thread-safe, so in processes.

Files of records are read in their turn, as streams. So are those with a user's own converter, which
may hold a GPU or a connection, and those whose pages are to go through OCR now.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, NoReturn

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.processes import ChildCrashed, WorkerPool
from hybrid_retriever.readers.files import File, Items, Note
from hybrid_retriever.readers.formats import has_converter, is_converted, read_file


class Reading(NamedTuple):
    items: list[Document | Note | InputError]
    scanned_pages: int = 0  # that were left without OCR


Read = Callable[[], Reading | None]


class _PageWanted(Exception):
    """OCR is to read a page now, which only the file's reader can draw."""


def read_ahead(files: Iterable[File], pool: WorkerPool) -> None:
    """The first `read_file` of each file, or of a copy, then gives what was read ahead."""
    tasks = [
        (file, partial(_read, replace(file, recognise=None)))
        for file in files
        if is_converted(file.path, by_content=False) and not has_converter(file)
    ]
    for file, task in tasks:
        file.ahead = partial(_items, cache(partial(_result, pool, task)))
    pool.add([task for _, task in tasks])


def _read(file: File) -> Reading | None:
    """None if it is not what its name says."""
    with suppress(Exception):  # reading it in its turn says why
        if is_converted(file.path, by_content=True):
            pages: list[object] = []
            return Reading(list(read_file(replace(file, recognise=pages.append))), len(pages))
    return None


def _result(pool: WorkerPool, task: Read) -> Reading | None:
    try:
        return pool.result(task)
    except ChildCrashed as crash:
        return Reading([InputError(f"its reader crashed, or ran out of memory: {crash}")])


def _items(read: Read, file: File) -> Items | None:
    """None if the file must be read in its turn. Its `recognise` is told of each scanned page."""
    recognise = file.recognise or (lambda _: _draw())
    if reading := read():
        with suppress(_PageWanted):
            for _ in range(reading.scanned_pages):
                recognise(_draw)
            return iter(reading.items)
    return None


def _draw() -> NoReturn:
    raise _PageWanted
