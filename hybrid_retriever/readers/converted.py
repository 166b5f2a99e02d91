"""Files that are converted to Markdown. A converter is imported only when a file needs it."""

import io
import mailbox
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from importlib import import_module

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


def read_converted(file: File, format: str) -> Items:
    content = file.text() if format in TEXTUAL else file.path.read_bytes()
    return _items(file, format, _converter(format)(content))


def read_mailbox(file: File, format: str) -> Items:
    """A document for each message."""
    with closing(mailbox.mbox(file.path, create=False)) as box:
        if not len(box) and file.path.stat().st_size:
            raise InputError("it is no mbox: no message in it starts with a line 'From ...'")
        for number, key in enumerate(box.iterkeys(), 1):
            id = f"{file.name}#{number}"
            try:
                for item in _items(file, format, _from_mail(box.get_bytes(key))):
                    yield replace(item, id=id) if isinstance(item, Document) else item
            except InputError as error:
                yield BadRecord(f"message {number}: {error}", id)


def _items(file: File, format: str, converted: Converted) -> Items:
    text, title, remarks = converted
    if format != "pdf":  # whose first heading is only a guess
        heading = opening_title(text)
        title = (title or heading) if format == "epub" else (heading or title)
    if not text.strip():
        remarks = [*remarks, "it has no text; if it holds pictures of text, run OCR on them"]
    yield from file.document(text, format, title)
    yield from map(Note, remarks)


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
    from hybrid_retriever.readers.converters.html import decoded

    format = format_by_content(io.BytesIO(data))
    if format in (None, "mbox"):
        raise InputError("its format is not one that is read")
    try:
        if format in ("xlsx", "ods"):
            return sheets.as_markdown(data, format)
        return _converter(format)(decoded(data) if format in TEXTUAL else data)
    except (InputError, ImportError):
        raise
    except Exception:  # as in read_file
        raise InputError("it is damaged") from None
