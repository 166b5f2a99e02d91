"""E-mail, and web pages that were saved as one MIME file."""

import email
import email.policy
from collections.abc import Callable, Iterator
from email.message import EmailMessage
from typing import Any, TypeAlias

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.converters import markdown
from hybrid_retriever.readers.converters.html import decoded, from_html
from hybrid_retriever.readers.converters.markdown import Converted

HEADERS = ("From", "To", "Cc", "Date")
NO_TEXT = ("image/", "audio/", "video/", "font/", "text/css", "application/pgp-signature",
           "application/pkcs7-signature", "application/x-pkcs7-signature")  # fmt: skip
ENCRYPTED = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")

Convert: TypeAlias = Callable[[bytes], Converted]


def from_mail(data: bytes, convert_attachment: Convert) -> Converted:
    message = email.message_from_bytes(
        data.removeprefix(b"\xef\xbb\xbf").lstrip(), policy=email.policy.default
    )
    if message.get_content_type() in ENCRYPTED:
        raise InputError("it is encrypted or sealed; save a copy as plain mail")
    parts = list(_message(message, convert_attachment))
    return Converted(
        markdown.paragraphs(*(part.text for part in parts)).replace("\f", "\n\n"),
        _header(message, "Subject") or next((part.title for part in parts if part.title), ""),
        [remark for part in parts for remark in part.remarks],
    )


def _header(message: EmailMessage, name: str) -> str:
    text = str(message.get(name, "")).encode(errors="surrogateescape").decode(errors="replace")
    return markdown.one_line(text)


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
        yield from _message(part.get_payload(0), convert)
    elif kind in ("multipart/alternative", "multipart/related"):
        body = part.get_body(("html", "plain"))
        inner = list(part.iter_parts())
        mixed = [each for each in inner if each.get_content_type() == "multipart/mixed"]
        for each in mixed or (inner if body is None else [body]):
            yield from _part(each, convert)
    elif part.is_multipart():
        for each in part.get_payload():
            yield from _part(each, convert)
    elif not kind.startswith(NO_TEXT):
        if name:
            yield Converted(markdown.heading(f"Attachment: {name}", 2))
        try:
            yield _content(part, convert)
        except InputError as error:
            yield Converted("", remarks=[f"the attachment {name or kind!r} is left out: {error}"])


def _content(part: Any, convert: Convert) -> Converted:
    data = part.get_payload(decode=True) or b""
    is_text = part.get_content_maintype() in ("text", "multipart")  # or lacks its boundaries
    if not is_text or part.get_content_subtype() in ("rtf", "calendar", "xml"):
        return convert(data)
    text = decoded(data, part.get_content_charset()).replace("\r\n", "\n")
    if part.get_content_subtype() == "html":
        return from_html(text, anchors=False)
    if str(part.get_param("format")).lower() == "flowed":
        text = text.replace(" \n", "" if part.get_param("delsp") == "yes" else " ")
    return Converted(markdown.escaped(text.strip()))
