"""Office 97 to 2003. DOC and PPT become DOCX and PPTX first, and MSG becomes a MIME message.

anydoc reads DOC and PPT itself, but with their hidden and deleted text, and 10⁵ as 105.
"""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from email.message import EmailMessage
from email.utils import format_datetime
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import doc2docx
import olefile
import oxmsg
import ppt2pptx
from doc2docx.errors import Doc2DocxError
from oxmsg.domain import constants as mapi
from ppt2pptx.errors import Ppt2PptxError

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.converters import mail, office
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.slides import from_pptx
from hybrid_retriever.readers.converters.word import from_docx
from hybrid_retriever.readers.converters.workbooks import HIDDEN_CELLS, Sheet, margin_lines

# The two libraries' warnings that text is lost. Their others are about its looks.
LOST_TEXT = re.compile(
    r"(TEXTBOX|FOOTER|NOTE|OBJECT|OLE|CHART|SMARTART)\w*_(DEFERRED|MALFORMED|OMITTED)"
)
# Records of an XLS file: where a row and a column have their flag "hidden", and its bit.
HIDDEN_FLAGS = {0x0208: (12, 0x20), 0x007D: (8, 0x01)}
SHEET, TEXT_OBJECT, HEADER, FOOTER, DIMENSIONS = 0x0085, 0x01B6, 0x0014, 0x0015, 0x0200


def from_doc(data: bytes) -> Converted:
    return _read_upgraded(data, doc2docx, "doc", from_docx)


def from_ppt(data: bytes) -> Converted:
    return _read_upgraded(data, ppt2pptx, "ppt", from_pptx)


def _read_upgraded(data: bytes, library: ModuleType, ending: str, read: mail.Convert) -> Converted:
    advice = f"save it as .{ending}x"
    with TemporaryDirectory() as folder:  # the libraries take only paths
        old, new = Path(folder, f"old.{ending}"), Path(folder, f"new.{ending}x")
        old.write_bytes(data)
        try:
            report = library.convert(old, new).report
        except (Doc2DocxError, Ppt2PptxError) as error:
            if "Encrypted" in type(error).__name__:
                raise InputError(office.ENCRYPTED) from None
            raise InputError(f"it is damaged, or older than Office 97; {advice}") from None
        converted = read(new.read_bytes())
    codes = (each["code"] if ending == "ppt" else each.code for each in report.warnings)
    note = f"some of its objects, charts or text boxes are left out; {advice}"
    notes = [note] if any(map(LOST_TEXT.search, codes)) else []
    return converted._replace(remarks=[*converted.remarks, *notes])


def unhide_xls(data: bytes) -> tuple[bytes, list[Sheet], list[str]]:
    """The file with every row and column shown, its sheets, and notes."""
    file = io.BytesIO(data)
    with olefile.OleFileIO(file, write_mode=True) as container:
        if not container.exists("Workbook"):
            raise InputError("it is older than Excel 97; save it as .xlsx")
        records = bytearray(container.openstream("Workbook").read())
        sheets, notes = [], []
        for kind, at, _ in _records(records):
            if kind in HIDDEN_FLAGS:
                offset, bit = HIDDEN_FLAGS[kind]
                notes += [HIDDEN_CELLS] if records[at + offset] & bit else []
                records[at + offset] &= ~bit
            elif kind == SHEET and not records[at + 5]:  # of cells, not a chart
                start, state, _, length = struct.unpack_from("<IBBB", records, at)
                name, is_visible = _string(records, at + 7, length), not state & 3
                sheets.append(Sheet(name, is_visible, margin_lines(_margins(records, start))))
            elif kind == TEXT_OBJECT:
                notes += ["its comments and text boxes are left out; save it as .xlsx"]
        container.write_stream("Workbook", bytes(records))
    return file.getvalue(), sheets, notes


def _margins(stream: bytearray, sheet: int) -> Iterator[str]:
    """A sheet's page header and footer, which come before its size."""
    for kind, at, size in takewhile(lambda each: each[0] != DIMENSIONS, _records(stream, sheet)):
        if kind in (HEADER, FOOTER) and size:
            yield _string(stream, at + 2, *struct.unpack_from("<H", stream, at))


def _string(stream: bytearray, at: int, length: int) -> str:
    is_wide = stream[at] & 1
    text = stream[at + 1 : at + 1 + (length << is_wide)]
    return text.decode("utf-16-le" if is_wide else "latin-1", "replace")


def _records(stream: bytearray, at: int = 0) -> Iterator[tuple[int, int, int]]:
    """The kind of each, and the start and size of its content."""
    while at + 4 <= len(stream):
        kind, size = struct.unpack_from("<HH", stream, at)
        yield kind, at + 4, size
        at += 4 + size


def from_msg(data: bytes, convert_attachment: mail.Convert) -> Converted:
    item, message = oxmsg.Message.load(data), EmailMessage(mail.POLICY)
    sent = item.sent_date or item.properties.date_prop_value(mapi.PID_MESSAGE_DELIVERY_TIME)
    sender = item.sender or ""
    if "@" not in sender:  # within Exchange, it is a path such as /O=ACME/CN=ADA
        sender += f" {item.properties.str_prop_value(mapi.PID_SENDER_SMTP_ADDRESS) or ''}"
    headers = {
        "Subject": item.subject,
        "From": sender,
        "To": item.properties.str_prop_value(mapi.PID_DISPLAY_TO),
        "Cc": item.properties.str_prop_value(mapi.PID_DISPLAY_CC),
        "Date": sent and format_datetime(sent),
    }
    for name, value in headers.items():
        if value := " ".join((value or "").replace("\0", "").split()):
            message[name] = value
    message.set_content((item.body or "").rstrip("\0"))
    with suppress(UnicodeError, LookupError):  # its code page is often wrong; the plain body is not
        if item.html_body:
            message.add_alternative(item.html_body.rstrip("\0"), subtype="html")
    notes = [] if item.body or message.is_multipart() else ["it has no body in plain text or HTML"]
    for each in item.attachments:
        is_picture = (each.mime_type or "").startswith("image/")
        name = each.file_name or each.properties.str_prop_value(mapi.PID_DISPLAY_NAME) or ""
        if not each.file_bytes:
            notes.append(f"the attachment {name!r} is left out: it is an Outlook item, or a link")
        elif not (is_picture and each.properties.str_prop_value(mapi.PID_ATTACH_CONTENT_ID)):
            message.add_attachment(each.file_bytes, "application", "octet-stream", filename=name)
    converted = mail.from_message(message, convert_attachment)
    return converted._replace(remarks=[*converted.remarks, *notes])
