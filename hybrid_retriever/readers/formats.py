"""Which reader a file gets, and what is said when it fails."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError, needs_extra
from hybrid_retriever.readers.converted import read_converted, read_mailbox, read_with_converter
from hybrid_retriever.readers.files import File, Items, Note
from hybrid_retriever.readers.json_records import read_json, read_json_lines
from hybrid_retriever.readers.prose import read_code, read_text
from hybrid_retriever.readers.sheets import read_workbook
from hybrid_retriever.readers.signatures import format_by_content
from hybrid_retriever.readers.tables import read_table
from hybrid_retriever.text.definitions import CODE_ENDINGS
from hybrid_retriever.text.outline import MARKUPS

# Besides the languages that have a grammar in `text.definitions`.
CODE = """asm astro bash bat clj cmake cs css dart el elm erl ex exs f90 fish fs gradle graphql
groovy hs jl kt kts lisp lua m ml mm nim nix php pl pm proto ps1 pyx r rb scala scm scss sh sol sql
svelte swift tex tf toml v vb vue xml yaml yml zig zsh dockerfile makefile"""
TEXT = "txt text authors changelog contributing license news readme"


class Format(NamedTuple):
    """When its revision or a library's version changes, the next sync reads its files again."""

    read: Callable[[File, str], Items]  # is given the format's name too
    endings: str
    libraries: str = ""
    revision: int = 7  # raise it when the reader's output changes


OFFICE, WEB, PDF = "firecrawl-anydoc", "html-to-markdown lxml", "pypdfium2 rapidocr"
FORMATS = {
    "text": Format(read_text, " ".join([TEXT, *MARKUPS])),
    "markdown": Format(read_text, "md markdown mdx qmd rmd"),
    "rst": Format(read_text, "rst"),
    "code": Format(read_code, " ".join([CODE, *CODE_ENDINGS])),
    "html": Format(read_converted, "html htm xhtml", WEB),
    "pdf": Format(read_converted, "pdf", PDF),
    "picture": Format(read_converted, "bmp jpeg jpg png tif tiff webp", PDF),
    "docx": Format(read_converted, "docx docm dotx", OFFICE),
    "doc": Format(read_converted, "doc", f"{OFFICE} msdoc2docx"),
    "odt": Format(read_converted, "odt", OFFICE),
    "rtf": Format(read_converted, "rtf", OFFICE),
    "pptx": Format(read_converted, "pptx pptm ppsx", OFFICE),
    "ppt": Format(read_converted, "ppt pps", f"{OFFICE} ppt2pptx"),
    "odp": Format(read_converted, "odp", OFFICE),
    "epub": Format(read_converted, "epub", WEB),
    "ipynb": Format(read_converted, "ipynb"),
    "eml": Format(read_converted, "eml mht mhtml", f"{WEB} {PDF} {OFFICE}"),
    "mbox": Format(read_mailbox, "mbox", f"{WEB} {PDF} {OFFICE}"),
    "msg": Format(read_converted, "msg", f"{WEB} {PDF} {OFFICE} python-oxmsg"),
    "vtt": Format(read_converted, "vtt", "webvtt-py"),
    "srt": Format(read_converted, "srt", "webvtt-py"),
    "xlsx": Format(read_workbook, "xlsx xlsm", OFFICE),
    "xls": Format(read_workbook, "xls", OFFICE),
    "ods": Format(read_workbook, "ods", OFFICE),
    "json": Format(read_json, "json", WEB),
    "jsonl": Format(read_json_lines, "jsonl ndjson", WEB),
    "csv": Format(read_table, "csv tsv", WEB),
}
ENDINGS = {ending: name for name, format in FORMATS.items() for ending in format.endings.split()}
# What such a file is unless its content says that it is Office's.
SHARED_ENDINGS = {"doc": "text", "msg": "text", "xls": "csv"}
# Most pictures in a folder hold no text, so only those that the user names are read.
WALKED_ENDINGS = {ending for ending, name in ENDINGS.items() if name != "picture"}


def ending(path: Path) -> str:
    """The extension, or the whole of a name that has none, such as Makefile."""
    return path.name.rpartition(".")[2].lower()


def has_converter(file: File) -> bool:
    """Whether its source was given a function for its ending, if only in an earlier sync."""
    return bool(file.options.get("converters", {}).get(ending(file.path)))


def reader_version(path: Path) -> str:
    """Changes when the same file may be read differently."""
    name = ENDINGS.get(ending(path), "text")
    versions = map(_installed_version, FORMATS[name].libraries.split())
    return " ".join([name, str(FORMATS[name].revision), *versions])


@functools.cache
def _installed_version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "none"


def _format_of(path: Path) -> str:
    named = ENDINGS.get(ending(path), "text")
    with path.open("rb") as stream:
        found = format_by_content(stream, is_code=named == "code")
    found = found or SHARED_ENDINGS.get(named, named)
    return named if (named, found) == ("eml", "mbox") else found  # one message may open as many do


def is_converted(path: Path, by_content: bool) -> bool:
    """Whether it is one document that is converted to Markdown, which is the slow kind to read."""
    name = _format_of(path) if by_content else ENDINGS.get(ending(path), "text")
    return FORMATS[name].read is read_converted


def documents_in(file: File) -> Iterator[Document]:
    return (item for item in read_file(file) if isinstance(item, Document))


def read_file(file: File) -> Items:
    """Never raises for a bad file: the error is the last item."""
    ahead, file.ahead = file.ahead, None
    if ahead and (items := ahead(file)):
        yield from items
        return
    prefix = file.options.get("id_prefix")
    for item in _read_without_prefix(file):
        if prefix and isinstance(item, Document) and item.origin:
            item = replace(item, id=prefix + item.id, origin=item.origin._replace(id_prefix=prefix))
        yield item


def _read_without_prefix(file: File) -> Items:
    try:
        if has_converter(file):
            yield from read_with_converter(file, ENDINGS.get(ending(file.path), ending(file.path)))
            return
        with needs_extra("files"):
            name = _format_of(file.path)
            yield from FORMATS[name].read(file, name)
        if file.guess:
            yield file.guess
        for key, name in file.renamed.items():
            yield Note(
                f"the key {key!r:.80} is taken, so the file's own value is stored as {name!r:.80}"
            )
    except InputError as error:
        yield error
    except OSError as error:
        yield InputError(error.strerror or str(error))
    except UnicodeError as error:
        yield InputError(
            f"it is not all {getattr(error, 'encoding', 'one encoding')}; "
            "name its encoding with --encoding"
        )
    except Exception as error:  # parsers fail on broken files in ways that none of them lists
        yield InputError(f"it is damaged, or not what its name says ({error!s:.200})")
