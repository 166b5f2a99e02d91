"""Files that are converted to Markdown. A converter is imported only when a file needs it."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import chain, pairwise

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import sheets
from hybrid_retriever.readers.converters.markdown import Converted, escaped
from hybrid_retriever.readers.files import BadRecord, File, Items, Note, encoding_of
from hybrid_retriever.readers.prose import opening_title
from hybrid_retriever.readers.signatures import format_by_content
from hybrid_retriever.text.outline import VERBATIM_FORMATS

# Each has a function from_<format>.
MODULES = {
    "doc": "legacy_office",
    "docx": "word",
    "eml": "mail",
    "epub": "epub",
    "html": "html",
    "ipynb": "notebooks",
    "msg": "legacy_office",
    "odp": "opendocument",
    "odt": "opendocument",
    "pdf": "pdf",
    "picture": "pdf",
    "ppt": "legacy_office",
    "pptx": "slides",
    "rtf": "rtf",
    "srt": "transcripts",
    "vtt": "transcripts",
}
TEXTUAL = ("html", "ipynb", "srt", "vtt")  # their converters take text, and the others bytes
LONGEST_PATH = 260
SAVED_AS = re.compile(
    r"(?:Microsoft \w+ - )?(?:.*[\\/])?(?P<stem>.*)"
    r"\.(?:docx?|rtf|od[tp]|pptx?|xlsx?|dvi|indd|qx[dp])"
    r"|Microsoft (?:Word|PowerPoint) - (?P<printed>.*)",
    re.IGNORECASE,
)
# An ending, a serial number, or a default name of a program or a scanner.
PLACEHOLDER = re.compile(
    r"\.[a-z]{2,5}$|(?=[a-f-]{0,7}\d)[\da-f-]{8,}|(?<![^\W\d_])(?:untitled|anonymous|unknown|title"
    r"|new|no|do[ck](?:ument[oe]?)?|file|page|slide|layout|(?:powerpoint )?presentation|image|img"
    r"|scan(?:ned)?|sans titre|unbenannt|sin título|без названия|无标题|無題)(?![^\W\d_])",
    re.IGNORECASE,
)
SAYS_SOMETHING = re.compile(r"[^\W\d_]|(?<!\d)[1-9]\d{3}(?!\d)")  # a letter, or a year
# A line of a body may start with "From " too. The line that starts a message has one of:
MESSAGE_START = re.compile(
    rb"(?:\xef\xbb\xbf)?From (?:"
    rb".* \d\d?:\d\d:\d\d (?:\S+ )?\d{4}(?: \S+)?\s*\n"  # a whole time and a year at its end
    rb"|(?:\S+@\S+|-|MAILER-DAEMON)(?: .*)?\r?\n[\w-]+:"  # a sender, and any header after it
    rb"|\S+(?: +(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b.*)?\r?\n"  # a name, and a usual header after it
    rb"(?:From|To|Date|Subject|Received|(?:Message|Return|Delivered|MIME|X)-[\w-]+):)"
)
ESCAPED_FROM = re.compile(rb">+From ")


def read_converted(file: File, format: str) -> Items:
    content = file.text() if format in TEXTUAL else file.path.read_bytes()
    return _items(file, format, _converter(format, file)(content))


def read_with_converter(file: File, format: str) -> Items:
    if file.converter is None:
        raise InputError(
            "files with this ending were read by your own function; pass that again in "
            "converters=, or pass None in its place to use the usual reader"
        )
    try:
        text = file.converter(file.path)
    except Exception as error:
        raise InputError(f"its converter failed: {error!r:.300}") from None
    if not isinstance(text, str):
        raise InputError(f"its converter must return a string, not {type(text).__name__}")
    # A hit in a verbatim format has line numbers, which would not be the file's.
    return _items(file, "converted" if format in VERBATIM_FORMATS else format, Converted(text))


def read_mailbox(file: File, format: str) -> Items:
    """A document for each message."""
    file = replace(file, status=None)  # without its time of change, which is that of the last one
    for number, message in enumerate(_split_mailbox(file), 1):
        id = f"{file.name}#{number}"
        try:
            for item in _items(file, format, _convert(message, "eml", file)):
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
            if MESSAGE_START.match(line + following) or (not lines and line.startswith(b"From ")):
                if lines:
                    yield b"".join(lines)
                lines = [b"\n"]
            elif lines:
                lines.append(line[1:] if ESCAPED_FROM.match(line) else line)
            elif line.strip():
                raise InputError("it is not an mbox file: it does not start with a line 'From ...'")
    if lines:
        yield b"".join(lines)


def _items(file: File, format: str, converted: Converted) -> Items:
    text, title, remarks, metadata = converted
    title = _best_title(file.name.split("/")[-1], format, title, opening_title(text))
    if not text.strip():
        remarks = [*remarks, "it has no text; if it holds pictures of text, run OCR on them"]
    yield from file.document(text, format, title, own=metadata)
    yield from map(Note, dict.fromkeys(remarks))


def _best_title(name: str, format: str, own: str, heading: str) -> str:
    """The first that says something. A file's `own` title is often a program's or an archive's."""
    if format in ("eml", "msg"):
        return heading or own
    if format in ("srt", "vtt"):  # their headings are times
        return own
    former = ""
    if own.endswith((f"| {heading}", f"- {heading}")):  # then the heading names the whole site
        heading = ""
    # The name of the file that this one was made from counts for less than its present name.
    if saved_as := SAVED_AS.fullmatch(own.strip()[:LONGEST_PATH]):
        own, former = "", saved_as["stem"] or saved_as["printed"] or ""
    titles = (own, heading, name, former) if format == "epub" else (heading, own, name, former)
    if format in ("pdf", "picture"):  # their headings are only guessed
        titles = (own, name, former, heading)
    said = (each for each in titles if SAYS_SOMETHING.search(PLACEHOLDER.sub(" ", each)))
    return next(said, name)


def _converter(format: str, file: File) -> Callable[..., Converted]:
    module = import_module(f"hybrid_retriever.readers.converters.{MODULES[format]}")
    converter: Callable[..., Converted] = getattr(module, f"from_{format}")
    if format in ("eml", "msg"):
        return partial(converter, convert_attachment=partial(_from_attachment, file=file))
    return partial(converter, recognise=file.recognise) if MODULES[format] == "pdf" else converter


def _from_attachment(data: bytes, file: File) -> Converted:
    """By its content: mail programs label a CSV file as octet-stream, or as Excel's."""
    format = format_by_content(io.BytesIO(data))
    if format and format != "mbox":
        return _convert(data, format, file)
    if not (encoding := encoding_of(data)) or "\0" in (text := data.decode(encoding, "replace")):
        raise InputError("its format is not one that is read")
    return Converted(escaped(text.replace("\r\n", "\n").strip()))


def _convert(data: bytes, format: str, file: File) -> Converted:
    """For one of many in a file: whatever a parser raises becomes an error of this one alone."""
    from hybrid_retriever.readers.converters.html import decode_text

    try:
        if format in ("xlsx", "xls", "ods"):
            return sheets.as_markdown(data, format)
        return _converter(format, file)(decode_text(data) if format in TEXTUAL else data)
    except (InputError, ImportError):
        raise
    except Exception:
        raise InputError("it is damaged") from None
