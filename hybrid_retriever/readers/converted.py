"""Files that are converted to Markdown. A converter is imported only when a file needs it."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from itertools import chain, pairwise

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import sheets
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.files import BadRecord, File, Items, Note
from hybrid_retriever.readers.prose import opening_title
from hybrid_retriever.readers.signatures import format_by_content

# Each has a function from_<format>.
MODULES = {
    "docx": "word",
    "epub": "epub",
    "html": "html",
    "ipynb": "notebooks",
    "odp": "opendocument",
    "odt": "opendocument",
    "pdf": "pdf",
    "pptx": "slides",
    "rtf": "rtf",
}
TEXTUAL = ("html", "ipynb")  # their converters take text, and the others bytes
# A line of a body may start with "From " too. The line that starts a message ends in a whole
# time and a year, or else it names a sender and a header follows it.
MESSAGE_START = re.compile(
    rb"(?:\xef\xbb\xbf)?From (?:.* \d\d?:\d\d:\d\d (?:\S+ )?\d{4}(?: \S+)?\s*\n"
    rb"|(?:\S+@\S+|-|MAILER-DAEMON|.* \d\d:\d\d .*\d{4})(?: .*)?\r?\n[\w-]+:)"
)
ESCAPED_FROM = re.compile(rb">+From ")


def read_converted(file: File, format: str) -> Items:
    content = file.text() if format in TEXTUAL else file.path.read_bytes()
    return _items(file, format, _converter(format)(content))


def read_mailbox(file: File, format: str) -> Items:
    """A document for each message."""
    for number, message in enumerate(_split_mailbox(file), 1):
        id = f"{file.name}#{number}"
        try:
            for item in _items(file, format, _convert(message, "eml")):
                if isinstance(item, Note):
                    item = Note(f"message {number}: {item.text}")
                yield replace(item, id=id) if isinstance(item, Document) else item
        except InputError as error:
            yield BadRecord(f"message {number}: {error}", id)


def _split_mailbox(file: File) -> Iterator[bytes]:
    """Python's `mailbox` starts a message at every line that begins with "From "."""
    lines: list[bytes] = []
    with file.path.open("rb") as stream:
        for line, following in pairwise(chain(stream, [b""])):
            if MESSAGE_START.match(line + following):
                if lines:
                    yield b"".join(lines)
                lines = [b"\n"]
            elif lines:
                lines.append(line[1:] if ESCAPED_FROM.match(line) else line)
            elif line.strip():
                raise InputError("it is no mbox: it does not start with a line 'From ...'")
    if lines:
        yield b"".join(lines)


def _items(file: File, format: str, converted: Converted) -> Items:
    text, title, remarks = converted
    if format != "pdf":  # a PDF's headings are only guessed
        heading = opening_title(text)
        title = (title or heading) if format == "epub" else (heading or title)
    if not text.strip():
        remarks = [*remarks, "it has no text; if it holds pictures of text, run OCR on them"]
    yield from file.document(text, format, title)
    yield from map(Note, dict.fromkeys(remarks))


def _converter(format: str) -> Callable[..., Converted]:
    if format == "eml":
        return _from_mail
    module = import_module(f"hybrid_retriever.readers.converters.{MODULES[format]}")
    converter: Callable[..., Converted] = getattr(module, f"from_{format}")
    return converter


def _from_mail(data: bytes) -> Converted:
    from hybrid_retriever.readers.converters.mail import from_mail

    return from_mail(data, _from_attachment)


def _from_attachment(data: bytes) -> Converted:
    format = format_by_content(io.BytesIO(data))
    if format in (None, "mbox"):
        raise InputError("its format is not one that is read")
    return _convert(data, format)


def _convert(data: bytes, format: str) -> Converted:
    """For one of many in a file: whatever a parser raises becomes an error of this one alone."""
    from hybrid_retriever.readers.converters.html import decode_text

    try:
        if format in ("xlsx", "ods"):
            return sheets.as_markdown(data, format)
        return _converter(format)(decode_text(data) if format in TEXTUAL else data)
    except (InputError, ImportError):
        raise
    except Exception:
        raise InputError("it is damaged") from None
