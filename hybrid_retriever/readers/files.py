"""A file to read, and the options for reading it."""

import codecs
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO, TypeAlias, TypedDict, cast

from hybrid_retriever import limits
from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError

SAMPLE_BYTES = 1_000_000
# What editors and Windows save. Every rarer encoding on the list would be one more wrong guess.
ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
    *("gb18030", "big5hkscs"),
]


class Note(NamedTuple):
    """A remark on a file that is no failure. Whoever shows it adds the file's name."""

    text: str


class BadRecord(InputError):
    """With the record's `id`, sync can tell it from those that were deleted."""

    def __init__(self, message: str, id: str | None = None) -> None:
        super().__init__(message)
        self.id = id


# A reader yields the error of a bad record and goes on. It raises when the rest is lost too.
Items: TypeAlias = Iterator[Document | Note | InputError]


class ReadOptions(TypedDict, total=False):
    id_column: str | None  # None numbers the records instead
    title_column: str | None
    text_columns: str | Sequence[str]
    keep_as_text: str | Sequence[str]  # a table's columns that get no type
    notation: Literal["us", "uk", "eu"]  # settles a table's 01/02/2025 and 1.500
    encoding: str
    exclude: str | Sequence[str]  # patterns, as in .gitignore
    gitignore: bool


class BinaryFile(InputError):
    """Its name promises text, as that of a video in a .ts file does."""


@dataclass
class File:
    path: Path
    name: str  # the source's name, then the path within it
    options: ReadOptions
    status: os.stat_result | None = None  # as it was listed
    is_source: bool = False  # named by the user, not found in a folder

    def open(self) -> TextIO:
        """The file as text, with line feeds for line ends."""
        import chardet

        with self.path.open("rb") as raw:
            sample = raw.read(SAMPLE_BYTES)
        encoding = self.options.get("encoding") or chardet.detect(
            sample, include_encodings=ENCODINGS, max_bytes=SAMPLE_BYTES, compat_names=False
        ).get("encoding")
        encoding = "utf-8-sig" if encoding in (None, "ascii", "utf-8") else str(encoding)
        text = sample.decode(encoding, "replace")
        if "\0" in text and text.count("\0") + text.count("\ufffd") > 1 + len(text) // 100:
            raise BinaryFile("it is a binary file, not text")
        return self.path.open(encoding=encoding)

    def text(self) -> str:
        with self.open() as stream:
            text = stream.read(limits.DOCUMENT_CHARACTERS + 1)
        if len(text) > limits.DOCUMENT_CHARACTERS:
            raise InputError(
                f"it has over {limits.DOCUMENT_CHARACTERS:,} characters; "
                "split it, or save it as JSON Lines"
            )
        return text

    def document(self, text: str, format: str, title: str = "", markup: bool = True) -> Items:
        """The whole file as one document, unless it is blank."""
        if text.strip():
            title = title.strip()[: limits.TITLE_CHARACTERS] or self.name.split("/")[-1]
            yield Document(text, self.name, title, self.metadata(format), markup=markup)

    def metadata(self, format: str) -> dict[str, Any]:
        return {"source": self.name, "format": format, "folder": folders_of(self.name)}


def folders_of(name: str) -> list[str]:
    """The names of the folders around a file, outermost first."""
    return list(accumulate(name.split("/")[:-1], "{}/{}".format))


def checked_options(options: Mapping[str, Any]) -> ReadOptions:
    """The same options, in a form that JSON keeps."""
    limits.refuse_unknown(options, ReadOptions.__annotations__)
    checked = dict(options)
    for name, value in options.items():
        if name in ("text_columns", "keep_as_text", "exclude"):
            # To the folder walker, a blank pattern would match everything.
            checked[name] = [each for each in limits.texts(name, value) if each.strip()]
        elif name == "gitignore":
            checked[name] = bool(value)
        elif name == "notation" and value is not None:
            limits.refuse_unknown([value], ("us", "uk", "eu"), "notation")
        elif value is not None:
            limits.text(name, value, limits.ID_BYTES)
    if encoding := checked.get("encoding"):
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise InputError(f"unknown encoding {encoding!r}; try utf-8 or cp1252") from None
        checked["encoding"] = codecs.lookup(encoding).name
    return cast(ReadOptions, checked)
