"""The zip files that Office, OpenDocument and EPUB documents are."""

import io
import posixpath
import re
import zipfile
from typing import Any, TypeAlias
from urllib.parse import unquote

from lxml import etree

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError

Element: TypeAlias = Any  # lxml has no annotations
IS_NEEDED = re.compile(
    r"(?!.*(stylesWithEffects|/theme/|fontTable|calcChain|pivotCache|customXml/))"
    r"(mimetype|.*\.(xml|rels|opf|css|x?html?))",
    re.IGNORECASE,
)


class Package:
    """Its markup, which can be edited before anydoc reads it. Pictures are never unpacked."""

    def __init__(self, data: bytes) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._bytes_left = limits.UNPACKED_BYTES
        self._trees: dict[str, Element] = {}
        names = [name for name in self._archive.namelist() if IS_NEEDED.fullmatch(name)]
        self._check_size(names)
        self._parts = {name: self._unpack(name) for name in names}

    def read(self, name: str) -> bytes:
        """A missing part is empty."""
        if name in self._parts or name not in self._archive.namelist():
            return self._parts.get(name, b"")
        self._check_size([name])
        return self._unpack(name)

    def names(self, pattern: str) -> list[str]:
        return [name for name in self._parts if re.fullmatch(pattern, name)]

    def write(self, name: str, content: bytes) -> None:
        self._parts[name] = content
        self._trees.pop(name, None)

    def tree(self, name: str) -> Element:
        """Changes to it are part of `packed`. A missing part has an empty tree."""
        if name not in self._parts:
            return etree.Element("missing")
        if name not in self._trees:
            parser = etree.XMLParser(resolve_entities=False, no_network=True, huge_tree=True)
            self._trees[name] = etree.fromstring(self._parts[name].lstrip(), parser)
        return self._trees[name]

    def links(self, name: str, kind: str) -> dict[str, str]:
        """The parts of one kind that an Office part links to, by id. The package's name is ""."""
        folder, file = posixpath.split(name)
        links = self.tree(posixpath.join(folder, "_rels", f"{file}.rels"))
        wanted = (link for link in links if link.get("Type", "").endswith(f"/{kind}"))
        targets = {link.get("Id"): resolve_link(name, link.get("Target")) for link in wanted}
        return {id: target for id, target in targets.items() if target in self._parts}

    def related(self, name: str, kind: str) -> list[str]:
        return list(self.links(name, kind).values())

    def related_trees(self, name: str, *kinds: str) -> list[Element]:
        return [self.tree(part) for kind in kinds for part in self.related(name, kind)]

    def related_tree(self, name: str, kind: str) -> Element:
        """Of a kind that a part has at most one of. It is empty if there is none."""
        return self.tree(next(iter(self.related(name, kind)), ""))

    def packed(self) -> bytes:
        parts = self._parts | {
            name: etree.tostring(tree, encoding="utf-8") for name, tree in self._trees.items()
        }
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            for name, content in parts.items():
                archive.writestr(name, content)
        return stream.getvalue()

    def _check_size(self, names: list[str]) -> None:
        self._bytes_left -= sum(self._archive.getinfo(name).file_size for name in names)
        if self._bytes_left < 0:
            raise InputError(
                f"it unpacks to over {limits.UNPACKED_BYTES // 10**6} MB without its pictures; "
                "split it, or save a large table as CSV"
            )

    def _unpack(self, name: str) -> bytes:
        with self._archive.open(name) as part:  # no more than the size that it declares
            return part.read(self._archive.getinfo(name).file_size)


def resolve_link(name: str, link: str) -> str:
    """The part that a link in another part leads to."""
    return posixpath.normpath(posixpath.join("/", posixpath.dirname(name), unquote(link)))[1:]


def attribute(element: Element | None, name: str, default: str = "") -> str:
    """In any namespace: strict and transitional Office files differ in theirs."""
    pairs = () if element is None else element.items()
    return next((value for key, value in pairs if key.rpartition("}")[2] == name), default)


def tag_like(element: Element, name: str) -> str:
    """Another name in the namespace of an element."""
    return f"{{{etree.QName(element).namespace}}}{name}"
