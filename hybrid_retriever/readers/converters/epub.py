"""EPUB: its chapters in reading order, without the table of contents."""

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.converters import markdown
from hybrid_retriever.readers.converters.html import decode_text, from_html
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.packages import Package, resolve_link


def from_epub(data: bytes) -> Converted:
    package = Package(data)
    main = package.tree("META-INF/container.xml").find(".//{*}rootfile").get("full-path")
    book = package.tree(main)
    items = {item.get("id"): item for item in book.iter("{*}item")}
    spine = [items[each.get("idref")] for each in book.iter("{*}itemref")]
    names = [
        resolve_link(main, item.get("href")) for item in spine if "html" in item.get("media-type")
    ]
    if missing := [name for name in names if not package.read(name)]:
        raise InputError(f"it is damaged: its chapter {missing[0]!r} is missing")
    ciphers = package.tree("META-INF/encryption.xml").iter("{*}CipherReference")
    if {resolve_link("", each.get("URI")) for each in ciphers} & set(names):
        raise InputError("it is encrypted; get a copy with no DRM")
    sheets = (item.get("href") for item in items.values() if item.get("media-type") == "text/css")
    css = b"".join(package.read(resolve_link(main, href)) for href in sheets)
    pages = (decode_text(package.read(name)) for name in dict.fromkeys(names))
    styles = css.decode(errors="replace")
    chapters = (from_html(page, anchors=False, css=styles).text for page in pages)
    return Converted(markdown.paragraphs(*chapters), book.findtext(".//{*}title") or "")
