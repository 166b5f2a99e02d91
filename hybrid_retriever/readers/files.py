"""A file to read, and the options for reading it."""

import codecs
import functools
import inspect
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO, TypeAlias, TypedDict, cast

from xxhash import xxh3_64_hexdigest

from hybrid_retriever import limits
from hybrid_retriever.documents import Array, Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.keys import OWN, root_key
from hybrid_retriever.origin import Origin, folders_of, web_address, whole_url

MODIFIED = "modified"  # the metadata key of a file's time of change
DETECTED_BYTES = 100_000_000  # the whole of nearly any file: its first accent may come late
UNICODE = ("utf-8", "utf-16", "utf-32")  # no other encoding can be told for certain
# With this error handler a byte that cannot be decoded spoils its own line, and no other.
KEEP_BAD_BYTES = "surrogateescape"
BAD_BYTE = re.compile("[\udc80-\udcff]")


class Note(NamedTuple):
    """A remark on a file that is no failure. Whoever shows it adds the file's name."""

    text: str


class Decoding(NamedTuple):
    encoding: str
    guess: Note | None = None
    is_mostly_utf8: bool = False


class Scan(NamedTuple):
    """What OCR found on a page. Each box is a list, so that it can be stored as JSON."""

    texts: list[tuple[str, list[float]]]
    rules: list[list[float]]


# It is given a function that draws a page, and returns None to leave the page for later.
Recogniser: TypeAlias = Callable[[Callable[[], Array]], Scan | None]


class BadRecord(InputError):
    """With the record's `id`, sync can tell it from those that were deleted."""

    def __init__(self, message: str, id: str | None = None) -> None:
        super().__init__(message)
        self.id = id


# A reader yields the error of a bad record and goes on. It raises when the rest is lost too.
Items: TypeAlias = Iterator[Document | Note | InputError]
Converter: TypeAlias = Callable[[Path], str]  # a user's own reader, which gives Markdown


class ReadOptions(TypedDict, total=False):
    id_column: str | None  # None numbers the records instead
    id_prefix: str | None  # put before each id
    title_column: str | None
    text_columns: str | Sequence[str]
    keep_as_text: str | Sequence[str]  # a table's columns that get no type
    notation: Literal["us", "uk", "eu"]  # settles a table's 01/02/2025 and 1.500
    encoding: str
    exclude: str | Sequence[str]  # patterns, as in .gitignore
    gitignore: bool
    converters: Mapping[str, Converter | None]  # by ending; None brings back the usual reader


class BinaryFile(InputError):
    """Its name promises text, as that of a video in a .ts file does."""


@dataclass
class File:
    path: Path
    name: str  # the source's name, then the path within it
    options: ReadOptions
    status: os.stat_result | None = None  # as it was listed
    is_source: bool = False  # named by the user, not found in a folder
    ignores_case: bool = False  # its file system does
    converter: Converter | None = None  # `options` holds only its name
    sheet: str = ""  # of a workbook, while that one is read
    labels: dict[str, Any] = field(default_factory=dict)  # the metadata that its sync gives it
    url: str = ""  # likewise
    recognise: Recogniser | None = None  # its sync's way to run OCR
    ahead: "Callable[[File], Items | None] | None" = None  # its items, if it was read ahead
    renamed: dict[str, str] = field(default_factory=dict)  # its own keys that had to give way
    columns: set[str] = field(default_factory=set)  # of the records that were read, folded
    open_end: set[str] = field(default_factory=set)  # a table's last id, if the row may go on
    guess: Note | None = field(default=None, init=False)  # from opening, if it had to guess

    @property
    def size(self) -> int:
        return self.status.st_size if self.status else 0

    def open(self, errors: str = "strict") -> TextIO:
        """The file as text, with line feeds for line ends."""
        self.guess = self._decoding.guess
        return self.path.open(encoding=self._decoding.encoding, errors=errors)

    def open_records(self) -> TextIO:
        """One record's stray byte must not change the others' text, and so how they filter."""
        if self._decoding.is_mostly_utf8:
            return self.path.open(encoding="utf-8-sig", errors=KEEP_BAD_BYTES)
        return self.open(KEEP_BAD_BYTES)

    @functools.cached_property
    def _decoding(self) -> Decoding:
        with self.path.open("rb") as stream:
            data = stream.read(min(os.fstat(stream.fileno()).st_size, DETECTED_BYTES))
        found = encoding_of(data)
        if not found and b"\0" in data:  # a coloured log has control codes too, but not this one
            raise BinaryFile("it seems to be a binary file")
        encoding = self.options.get("encoding") or found or "utf-8"
        if self.options.get("encoding") or encoding.startswith(UNICODE):
            return Decoding("utf-8-sig" if encoding == "utf-8" else encoding)
        return _guessed(data, encoding)

    def text(self) -> str:
        with self.open(KEEP_BAD_BYTES) as stream:
            text = stream.read(limits.DOCUMENT_CHARACTERS + 1)
        if len(text) > limits.DOCUMENT_CHARACTERS:
            raise InputError(
                f"it has over {limits.DOCUMENT_CHARACTERS:,} characters; "
                "split it, or save it as JSON Lines"
            )
        if bad := BAD_BYTE.search(text):
            line = text.count("\n", 0, bad.start()) + 1
            raise InputError(f"line {line}: {undecodable(bad[0])}")
        return text

    def document(
        self,
        text: str,
        format: str,
        title: str = "",
        markup: bool = True,
        own: Mapping[str, Any] | None = None,
    ) -> Items:
        """The whole file as one document, unless it is blank."""
        if text.strip():
            title = title.strip()[: limits.TITLE_CHARACTERS] or self.name.split("/")[-1]
            document = Document(text, self.name, title, dict(own or {}), markup=markup)
            yield self.with_time(self.describe(document, format))

    def with_time(self, document: Document) -> Document:
        """Not for records: one more row in a file would then change all the others."""
        if self.status and MODIFIED not in map(root_key, document.metadata):
            with suppress(ValueError, OverflowError, OSError):  # a time out of range
                document.metadata[MODIFIED] = datetime.fromtimestamp(int(self.status.st_mtime), UTC)
        return document

    def describe(self, document: Document, format: str, searched: Sequence[str] = ()) -> Document:
        """`document` with its origin and its source's metadata, which its own keys give way to."""
        metadata: dict[str, Any] = {
            "source": self.name,
            "format": format,
            "folder": folders_of(self.name),
        }
        metadata |= {"sheet": self.sheet} if self.sheet else {}
        taken = {*metadata, *map(root_key, self.labels)}
        for key, value in document.metadata.items():
            name = key
            while root_key(name) in taken or (name != key and name in document.metadata):
                name = self.renamed[key] = OWN + name
            metadata[name] = value
        if self.url:
            metadata["url"] = whole_url(self.url, metadata.get("url"))
        url = web_address(document.metadata.get("source")) or self.url
        columns = tuple(self.renamed.get(key, key) for key in searched)
        origin = Origin(self.name, format, url, self.sheet, self.ignores_case, columns)
        text, id, title, markup = document.text, document.id, document.title, document.markup
        return Document(text, id, title, metadata | self.labels, None, markup, origin)


def encoding_of(data: bytes) -> str | None:
    import chardet

    return chardet.detect(
        data,
        max_bytes=DETECTED_BYTES,
        prefer_superset=True,
        compat_names=False,
        exclude_encodings=["utf-7"],  # plain text such as "C+DMA" would pass for it
    )["encoding"]


def undecodable(bad_byte: str) -> str:
    byte = bad_byte.encode(errors=KEEP_BAD_BYTES).hex()
    return (
        f"the byte 0x{byte} does not fit the file's encoding; "
        "mend it, or name the encoding with --encoding"
    )


def _guessed(data: bytes, encoding: str) -> Decoding:
    """Says why the file is not UTF-8: one stray byte is enough, and garbles all the rest."""
    as_utf8 = data.decode("utf-8", KEEP_BAD_BYTES)
    if as_utf8 == data.decode(encoding, "replace") and len(data) < DETECTED_BYTES:
        return Decoding(encoding)  # plain ASCII
    guess = f"it was read as {encoding}; if that is wrong, give its --encoding"
    if not (bad := BAD_BYTE.search(as_utf8)):
        return Decoding(encoding, Note(guess))
    line = as_utf8.count("\n", 0, bad.start()) + 1
    readable = data.decode("utf-8", "ignore")
    strays = len(as_utf8) - len(readable)
    accents = len(readable) - len(readable.encode("ascii", "ignore"))
    return Decoding(encoding, Note(f"line {line} is not UTF-8, so {guess}"), accents >= strays)


def converters_in(options: Mapping[str, Any]) -> dict[str, Converter | None]:
    """By ending, in lower case and without the dot."""
    given = options.get("converters") or {}
    if not isinstance(given, Mapping) or not all(
        re.fullmatch(r"\.?[\w+-]+", str(ending)) and (each is None or callable(each))
        for ending, each in given.items()
    ):
        raise InputError('converters must map single endings to functions, as {".pdf": convert}')
    return {str(ending).lstrip(".").lower(): each for ending, each in given.items()}


def _name_of(converter: Converter | None) -> str | None:
    """With a hash of its source, so that its files are read again after an edit."""
    if converter is None:
        return None
    function = converter.func if isinstance(converter, functools.partial) else converter
    named: Any = function if hasattr(function, "__name__") else type(function)
    with suppress(OSError, TypeError):  # it is built in, or was typed at a prompt
        return f"{named.__name__} {xxh3_64_hexdigest(inspect.getsource(named).encode())}"
    return str(named.__name__)


def merged_options(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """A converter stays until its own ending is given another, or None."""
    converters = {**old.get("converters", {}), **new.get("converters", {})}
    return {**old, **new, "converters": converters} if converters else {**old, **new}


def checked_options(options: Mapping[str, Any]) -> ReadOptions:
    """The same options, in a form that JSON keeps."""
    limits.refuse_unknown(options, ReadOptions.__annotations__)
    checked = dict(options)
    for name, value in options.items():
        if name in ("text_columns", "keep_as_text", "exclude"):
            checked[name] = [each for each in limits.texts(name, value) if each.strip()]
        elif name == "converters":
            checked[name] = {end: _name_of(each) for end, each in converters_in(options).items()}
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
