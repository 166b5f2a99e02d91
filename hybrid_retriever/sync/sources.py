"""The sources of an index: where each is now, its name, and the metadata that it gives."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import quote

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.encoding import decode_metadata, encode_metadata
from hybrid_retriever.metadata.keys import ORIGIN_KEYS, root_key
from hybrid_retriever.origin import WEB_ADDRESS, folders_of
from hybrid_retriever.readers.files import File
from hybrid_retriever.readers.folders import locate, readable_name, spelled_as_on_disk
from hybrid_retriever.store.schema import Label, Labels, value_hash
from hybrid_retriever.store.sync_state import SourceMetadata, SyncedSource

log = logging.getLogger(__name__)

MetadataFunction: TypeAlias = Callable[[Path], Mapping[str, Any]]
Metadata: TypeAlias = Mapping[str, Any] | MetadataFunction


class Sources(dict[str, SyncedSource]):
    """By name."""

    def __init__(self, stored: Iterable[SyncedSource]) -> None:
        for source in sorted(stored):  # so the outer ones come first
            self[source.name] = self._relocated(source)
        # Where a link has come to lead to another source, that one keeps its files.
        links_first = sorted(self.values(), key=lambda each: each.path in (None, each.root))
        self.owners = {source.root: source.name for source in links_first}
        self.functions: dict[str, MetadataFunction] = {}  # that this sync was given

    def find(self, path: Path) -> SyncedSource | None:
        """The source that was named by this path, or is where it leads."""
        named = (source for source in self.values() if source.path == path)
        return next(named, None) or self.get(self.owners.get(locate(path), ""))

    def locate(self, path: Path) -> Path:
        """Where `path` leads. A link that leads out of a source stays in it, for its metadata."""
        for folder in () if self.around(locate(path)) else path.parents:
            if outer := self.find(folder):
                return outer.root / path.relative_to(folder)
        return locate(path)

    def register(self, path: Path) -> str:
        """The name of the source at `path`, a new one if need be."""
        source = self.find(path) or self._new(path)
        # The first spelling stays: an alias that is used once cannot lead a source astray.
        self[source.name] = source._replace(path=source.path or path)
        self.owners.setdefault(source.root, source.name)
        return source.name

    def give(
        self, names: set[str], given: Metadata | None, url: str | None, in_use: set[tuple[str, str]]
    ) -> None:
        """Only {} removes a key: any may be an access list. `in_use` has (key, source) pairs."""
        for name in names:
            mapping, base_url, has_function = self[name].metadata
            if callable(given):
                self.functions[name], has_function = given, True
            elif given is not None:
                merged = given and overlaid(decode_metadata(mapping)[0], given)
                lacking = (key for key, giver in in_use if giver == name and key not in merged)
                has_function &= bool(given) and any(lacking)
                mapping = encode_metadata(merged)
            metadata = SourceMetadata(mapping, base_url if url is None else url, has_function)
            self[name] = self[name]._replace(metadata=metadata)

    def around(self, root: Path) -> list[SyncedSource]:
        """The sources that hold `root`, innermost first."""
        return [self[self.owners[folder]] for folder in root.parents if folder in self.owners]

    def encloses(self, outer: str, name: str) -> bool:
        if outer in self and name in self and self[outer].root in self[name].root.parents:
            return True
        return name.startswith(f"{outer}/")

    def within(self, names: set[str]) -> list[SyncedSource]:
        """These sources, and those inside them."""
        return [
            source
            for source in self.values()
            if not names.isdisjoint([source.name, *folders_of(source.name)])
            or any(outer.name in names for outer in self.around(source.root))
        ]

    def restricts_a_part(self, source: SyncedSource) -> bool:
        """If it were forgotten, the source around it would read its files without its metadata."""
        return source.metadata.gives_keys and bool(self.around(source.root))

    def name_inside(self, root: Path) -> str | None:
        """What the source around `root` calls it."""
        for outer in self.around(root):
            return readable_name(f"{outer.name}/{root.relative_to(outer.root)}")
        return None

    def group(self, files: Iterable[str]) -> dict[str, list[str]]:
        """By source."""
        groups = defaultdict(list)
        for name in files:
            groups[self._owner(name)].append(name)
        return groups

    def path_of(self, name: str) -> Path:
        owner = self._owner(name)
        return self[owner].root / name.removeprefix(owner).lstrip("/")

    def labeller(self, source: SyncedSource) -> Callable[[File], Labels]:
        """A function that gives a file of `source` its metadata and its address, outermost first.

        Either raises `InputError` where a function of the user's is missing, or has no answer.
        """
        layers = [*reversed(self.around(source.root)), source]
        # A sync is given one function, so the innermost stands for those around it.
        asked = next((each for each in reversed(layers) if each.metadata.has_function), None)
        if asked and asked.name not in self.functions:
            raise InputError(
                f"a function gave the metadata of {asked.root}, and this sync lacks it, so nothing "
                "was changed; sync that source from Python with metadata= again, or give it a "
                "mapping with all the same keys"
            )
        mappings = [decode_metadata(each.metadata.mapping)[0] for each in layers]

        def label(file: File) -> Labels:
            labels: Labels = {}
            for layer, given in zip(layers, mappings, strict=True):
                if asked and layer.name == asked.name:
                    given = overlaid(given, _answer(self.functions[layer.name], file.path))
                file.labels = overlaid(file.labels, given)
                labels |= {key: Label(layer.name, value_hash(given[key])) for key in given}
                if layer.metadata.base_url:
                    file.url = _url(layer.metadata.base_url, file.path, layer.root)
            return {key: labels[key] for key in file.labels}

        return label

    def _owner(self, name: str) -> str:
        """Of the sources around a file, the innermost owns it."""
        while name and name not in self:
            name = name.rpartition("/")[0]
        return name

    def _new(self, path: Path) -> SyncedSource:
        root = self.locate(path)
        if name := self.name_inside(root):  # it takes over these files, under their names
            return SyncedSource(name, root, self.around(root)[0].options, root)
        return SyncedSource(self._free_name(path), root, {}, path)

    def _relocated(self, source: SyncedSource) -> SyncedSource:
        if outer := next(filter(None, map(self.get, folders_of(source.name))), None):
            depth = source.name.count("/") - outer.name.count("/")  # they move together
            root = spelled_as_on_disk(outer.root.joinpath(*source.root.parts[-depth:]))
            return source._replace(root=root, path=root)
        # A link that leads nowhere leaves the source where it was last seen.
        path = source.path if source.path and os.path.exists(source.path) else source.root
        return source._replace(root=locate(path))

    def _free_name(self, path: Path) -> str:
        """The shortest end of the path that neither begins another name, nor begins with one."""
        folders = {folder for name in self for folder in folders_of(name)}
        for length in range(1, len(path.parts) + 1):
            name = readable_name(str(Path(*path.parts[-length:])))
            if name not in folders and self.keys().isdisjoint([name, *folders_of(name)]):
                break
        if length > 1:
            log.info("%s is indexed as %s: another source has the shorter name", path, name)
        return name


def check_metadata(metadata: Metadata | None, base_url: str | None) -> None:
    if metadata is not None and not callable(metadata):
        encode_metadata(metadata)
        for key in metadata:
            if root_key(key) in ORIGIN_KEYS:
                raise InputError(
                    f"metadata cannot have the key {key!r}, which is reserved for the file's origin"
                )
    url = "" if base_url is None else limits.text("base_url", base_url, limits.TITLE_CHARACTERS)
    if url and (not WEB_ADDRESS.match(url) or "#" in url):
        raise InputError(
            f"base_url must begin with https:// or http:// and have no #, not {url!r:.80}"
        )


def overlaid(metadata: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` takes the place of the keys that a filter could take for its own."""
    taken = set(map(root_key, given))
    kept = {key: metadata[key] for key in metadata if key in given or root_key(key) not in taken}
    return kept | dict(given)


def _answer(function: MetadataFunction, path: Path) -> Mapping[str, Any]:
    try:
        answer = decode_metadata(encode_metadata(function(path)))[0]  # a copy, which stays as it is
        check_metadata(answer, None)
    except Exception as error:  # the user's code, which may raise anything
        cause = error if isinstance(error, InputError) else repr(error)
        raise InputError(f"the function gave no metadata for it: {cause!s:.300}") from error
    return answer


def _url(base_url: str, path: Path, root: Path) -> str:
    within = path.name if path == root else path.relative_to(root).as_posix()
    slash = "" if base_url.endswith(("/", "=")) else "/"
    return base_url + slash + quote(os.fsencode(within))
