"""E-mail, and web pages that were saved as one MIME file."""

import email
import email.policy
import re
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC
from email.headerregistry import HeaderRegistry
from email.utils import parsedate_to_datetime
from typing import Any, TypeAlias

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.converters import markdown
from hybrid_retriever.readers.converters.html import decode_text, from_html
from hybrid_retriever.readers.converters.markdown import Converted

# Headers are decoded as text. Python's parsers of addresses and parameters fail on bad ones.
POLICY = email.policy.default.clone(header_factory=HeaderRegistry(use_default_map=False))
HEADERS = ("From", "To", "Cc", "Date")
ADDRESS = re.compile(r"(?<![\w.+'=-])[\w.+'=-]+@[\w.-]+")
NO_TEXT = ("image/", "audio/", "video/", "font/", "text/css")
BODY_TYPES = ("text/plain", "text/html", "multipart/")
ENCRYPTED = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")

Convert: TypeAlias = Callable[[bytes], Converted]


def from_eml(data: bytes, convert_attachment: Convert) -> Converted:
    return from_message(_parse(data), convert_attachment)


def from_message(message: Any, convert_attachment: Convert) -> Converted:
    if message.get_content_type() in ENCRYPTED:
        raise InputError("it is encrypted or sealed; save a copy as plain mail")
    parts = list(_message(message, convert_attachment))
    return Converted(
        markdown.paragraphs(*(part.text for part in parts)).replace("\f", "\n\n"),
        _header(message, "Subject") or next((part.title for part in parts if part.title), ""),
        [remark for part in parts for remark in part.remarks],
        _metadata(message),
    )


def _parse(data: bytes) -> Any:
    return email.message_from_bytes(data.removeprefix(b"\xef\xbb\xbf").lstrip(), policy=POLICY)


def _metadata(message: Any) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    if addresses := ADDRESS.findall(_header(message, "From")):
        metadata["sender"] = addresses[-1].lower()  # the name before it may look like one too
    with suppress(ValueError, OverflowError):
        sent = parsedate_to_datetime(_header(message, "Date"))
        metadata["date"] = sent if sent.tzinfo else sent.replace(tzinfo=UTC)
    return metadata


def _header(message: Any, name: str) -> str:
    text = ", ".join(message.get_all(name, ()))
    return markdown.one_line(text.encode(errors="surrogateescape").decode(errors="replace"))


def _message(message: Any, convert: Convert) -> Iterator[Converted]:
    is_web_page = message.get_content_type() == "multipart/related" and "To" not in message
    if not is_web_page:
        lines = (f"{name}: {_header(message, name)}" for name in HEADERS if name in message)
        subject = markdown.heading(_header(message, "Subject"), 1)
        yield Converted(markdown.paragraphs(subject, "\n".join(lines)))
    yield from _part(message, convert)


def _part(part: Any, convert: Convert) -> Iterator[Converted]:
    kind, name = part.get_content_type(), part.get_filename()
    if kind == "message/rfc822":
        inner = part.get_payload(0)
        if _header(part, "Content-Transfer-Encoding").lower() == "base64" and not inner.keys():
            inner = _parse(b64decode(inner.get_payload()))  # which the standard forbids
        yield from _message(inner, convert)
    elif part.is_multipart():
        yield from _multipart(part, convert)
    elif kind.startswith(NO_TEXT):
        is_in_body = "Content-ID" in part and part.get_content_disposition() != "attachment"
        if _is_attachment(part) and not is_in_body:
            yield Converted("", remarks=[f"the attachment {name or kind!r} has no text to read"])
    elif not kind.endswith(("-signature", "/pgp-keys")):
        if name:
            yield Converted(markdown.heading(f"Attachment: {name}", 2))
        try:
            yield _content(part, convert)
        except InputError as error:
            yield Converted("", remarks=[f"the attachment {name or kind!r} is left out: {error}"])


def _multipart(whole: Any, convert: Convert) -> Iterator[Converted]:
    parts = whole.get_payload()
    if whole.get_content_subtype() == "alternative":
        versions = [each for each in parts if not _is_attachment(each)]
        parts = [each for each in parts if _is_attachment(each)]
        # The last version is the richest, but it may be only a picture, or a calendar's data.
        versions.sort(key=lambda each: each.get_content_type().startswith(BODY_TYPES))
        read = (list(_part(each, convert)) for each in reversed(versions))
        yield from next((body for body in read if any(each.text for each in body)), ())
    elif whole.get_content_subtype() == "related":  # without a page's scripts and other resources
        parts[1:] = (each for each in parts[1:] if not _is_resource(each))
    for each in parts:
        yield from _part(each, convert)


def _is_attachment(part: Any) -> bool:
    return bool(part.get_filename()) or part.get_content_disposition() == "attachment"


def _is_resource(part: Any) -> bool:
    is_page = part.get_content_type() == "text/html"
    return "Content-Location" in part and not is_page and not _is_attachment(part)


def _content(part: Any, convert: Convert) -> Converted:
    data = part.get_payload(decode=True) or b""
    is_text = part.get_content_maintype() in ("text", "multipart")  # or lacks its boundaries
    if not is_text or part.get_content_subtype() in ("rtf", "xml", "vtt"):
        return convert(data)
    text = decode_text(data, part.get_content_charset()).replace("\r\n", "\n")
    if part.get_content_subtype() == "html":
        return from_html(text, anchors=False)
    if str(part.get_param("format")).lower() == "flowed":
        text = text.replace(" \n", "" if part.get_param("delsp") == "yes" else " ")
    return Converted(markdown.escaped(text.strip()))
