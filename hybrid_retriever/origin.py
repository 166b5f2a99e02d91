"""Where a document came from, and the link that opens a place in it."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import accumulate, islice, product
from typing import Any, NamedTuple, Self
from urllib.parse import quote, urljoin

URL_SYNTAX = "%/:?#[]@!$&'*+,;=~"  # brackets are encoded: in Markdown they would end the link
WEB_ADDRESS = re.compile(r"https?://", re.IGNORECASE)
SCRIPT = re.compile(r"(?:javascript|vbscript|data):", re.IGNORECASE)
MOST_SPELLINGS = 16


class Origin(NamedTuple):
    """The file that a reader took a document from. No column or field of the file can change it."""

    path: str  # the source's name, then the path within it
    format: str
    url: str = ""  # where it is on the web
    sheet: str = ""  # of a workbook
    ignores_case: bool = False  # whether its file system does
    columns: tuple[str, ...] = ()  # keys of a record's metadata that the keyword leg reads too
    id_prefix: str = ""  # what its source puts before each id

    def own_id(self, id: str) -> str:
        """A document's id, as the file gives it."""
        return id.removeprefix(self.id_prefix)

    @classmethod
    def from_json(cls, fields: Sequence[Any] | Mapping[str, Any]) -> Self:
        origin = cls(**fields) if isinstance(fields, Mapping) else cls(*fields)
        return origin._replace(columns=tuple(origin.columns))


def folders_of(path: str) -> list[str]:
    """The folders around a file, outermost first."""
    return list(accumulate(path.split("/")[:-1], "{}/{}".format))


def normal_path(path: str, ignores_case: bool = False) -> str:
    """One spelling for paths that look the same. A Mac stores é as two characters."""
    return unicodedata.normalize("NFC", path.lower() if ignores_case else path)


def spellings(path: str) -> list[str]:
    """`path` first, then with its names in either Unicode form: each may have been typed apart."""
    if path.isascii():
        return [path]
    composed, decomposed = normal_path(path), unicodedata.normalize("NFD", path)
    names = zip(composed.split("/"), decomposed.split("/"), strict=True)
    mixed = map("/".join, islice(product(*map(dict.fromkeys, names)), MOST_SPELLINGS))
    return list(dict.fromkeys([path, *mixed, decomposed]))


def link_to(
    origin: Origin | None,
    metadata: Mapping[str, Any],
    lines: tuple[int, int] | None,
    page: int | None,
    anchor: str,
) -> str | None:
    if not (address := _address(origin, metadata, is_text_file=lines is not None)):
        return None
    if origin and origin.sheet:
        anchor = "'{}'!A1".format(origin.sheet.replace("'", "''"))
    if anchor:
        fragment = quote(anchor, safe="/:!$&'*+,;=@")
    elif lines:
        fragment = "-".join(f"L{line}" for line in dict.fromkeys(lines))
    elif page:
        fragment = str(page) if origin and origin.format == "pptx" else f"page={page}"
    else:
        return address
    return f"{address.partition('#')[0]}#{fragment}"


def whole_url(file_url: str, own_url: object) -> str:
    """A document's own address, which may be relative to that of its file; or else the file's."""
    if not isinstance(own_url, str) or SCRIPT.match(own_url.strip()):
        return file_url
    try:
        return urljoin(file_url, str(own_url).strip())
    except ValueError:
        return file_url


def web_address(value: object) -> str:
    """`value` if it is an address on the web, and otherwise nothing."""
    return value.strip() if isinstance(value, str) and WEB_ADDRESS.match(value.strip()) else ""


def _address(origin: Origin | None, metadata: Mapping[str, Any], is_text_file: bool) -> str:
    """The `url` that the user gave, or else an address on the web, or else the file."""
    url = given.strip() if isinstance(given := metadata.get("url"), str) else ""
    is_path_in_site = is_text_file and "://" not in url  # as front matter has it
    if not url or SCRIPT.match(url) or is_path_in_site:
        url = web_address(origin.url if origin else metadata.get("source"))
    if url or not origin:
        return quote(url, safe=URL_SYNTAX)
    return quote(origin.path)
