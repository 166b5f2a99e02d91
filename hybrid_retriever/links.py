"""Writes the link that opens a place in a document."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urljoin

URL_SYNTAX = "%/:?#[]@!$&'*+,;=~"  # brackets are encoded: in Markdown they would end the link
WEB_ADDRESS = re.compile(r"https?://", re.IGNORECASE)
SCRIPT = re.compile(r"(?:javascript|vbscript|data):", re.IGNORECASE)


def link_to(
    metadata: Mapping[str, Any], lines: tuple[int, int] | None, page: int | None, anchor: str
) -> str | None:
    if not (address := _address(metadata, is_text_file=lines is not None)):
        return None
    if metadata.get("format") in ("xlsx", "ods") and "sheet" in metadata:
        anchor = "'{}'!A1".format(str(metadata["sheet"]).replace("'", "''"))
    if anchor:
        fragment = quote(anchor, safe="/:!$&'*+,;=@")
    elif lines:
        fragment = "-".join(f"L{line}" for line in dict.fromkeys(lines))
    elif page:
        fragment = str(page) if metadata.get("format") == "pptx" else f"page={page}"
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


def _address(metadata: Mapping[str, Any], is_text_file: bool) -> str:
    """A `url`, or else a `source` that is on the web, or the file that a reader named."""
    url, source = _text(metadata, "url"), _text(metadata, "source")
    is_path_in_site = is_text_file and "://" not in url  # as front matter has it
    if url and not SCRIPT.match(url) and not is_path_in_site:
        return quote(url, safe=URL_SYNTAX)
    if WEB_ADDRESS.match(source):
        return quote(source, safe=URL_SYNTAX)
    return quote(source) if "format" in metadata else ""


def _text(metadata: Mapping[str, Any], key: str) -> str:
    value = metadata.get(key)
    return value.strip() if isinstance(value, str) else ""
