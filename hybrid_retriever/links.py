"""Writes the link that opens a place in a document."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

URL_SYNTAX = "%/:?#[]@!$&'*+,;=~"  # brackets are encoded: in Markdown they would end the link
WEB_ADDRESS = re.compile(r"https?://", re.IGNORECASE)
SCRIPT = re.compile(r"(?:javascript|vbscript|data):", re.IGNORECASE)


def link_to(
    metadata: Mapping[str, Any], lines: tuple[int, int] | None, page: int | None, anchor: str
) -> str | None:
    if not (address := _address(metadata)):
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


def _address(metadata: Mapping[str, Any]) -> str:
    """A `url`, or else the file that a reader named, or a `source` that is on the web."""
    url, source = metadata.get("url"), metadata.get("source")
    if isinstance(url, str) and url.strip() and not SCRIPT.match(url.strip()):
        return quote(url.strip(), safe=URL_SYNTAX)
    if not isinstance(source, str):
        return ""
    if WEB_ADDRESS.match(source):
        return quote(source, safe=URL_SYNTAX)
    return quote(source) if "format" in metadata else ""
