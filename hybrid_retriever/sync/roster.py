"""The sources of an index: where each is now, its name, and whose each file is."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from hybrid_retriever.origin import folders_of
from hybrid_retriever.readers.files import ReadOptions
from hybrid_retriever.readers.folders import locate, readable_name
from hybrid_retriever.sync.labels import NO_METADATA, SourceLabels
from hybrid_retriever.sync.ledger import SyncedSource

log = logging.getLogger(__name__)

Stamps: TypeAlias = dict[str, str | None]  # by the name of the file


class Roster:
    def __init__(self, sources: Iterable[SyncedSource]) -> None:
        self.sources: dict[str, SyncedSource] = {}
        for source in sorted(sources):  # by name, so the outer ones come first
            self.sources[source.name] = self._where_it_is(source)
        # Where a link has come to lead to another source, that one keeps its files.
        links_first = sorted(self.sources.values(), key=lambda each: each.path in (None, each.root))
        self.owners = {source.root: source.name for source in links_first}

    def find(self, path: Path) -> SyncedSource | None:
        """The source that was named by this path, or is where it leads."""
        named = (source for source in self.sources.values() if source.path == path)
        return next(named, None) or self._at(locate(path))

    def enrol(self, path: Path) -> SyncedSource:
        """The source at `path`, a new one if need be."""
        source = self.find(path) or self._new(path)
        # The first spelling stays: an alias that is used once cannot lead a source astray.
        source = source._replace(path=source.path or path)
        self.sources[source.name] = source
        self.owners.setdefault(source.root, source.name)
        return source

    def add_options(self, names: Iterable[str], options: ReadOptions) -> None:
        for name in names:
            source = self.sources[name]
            self.sources[name] = source._replace(options=source.options | options)

    def add_labels(self, names: Iterable[str], given: dict[str, str]) -> None:
        for name in names:
            source = self.sources[name]
            self.sources[name] = source._replace(labels=source.labels.updated(given))

    def layers(self, source: SyncedSource) -> list[tuple[Path, SourceLabels]]:
        """The labels of the sources around it, outermost first, and its own."""
        around = filter(None, map(self._at, reversed(source.root.parents)))
        return [(each.root, each.labels) for each in (*around, source)]

    def restricts_a_part(self, source: SyncedSource) -> bool:
        """If it were forgotten, the source around it would read its files without its metadata."""
        return source.labels.metadata != NO_METADATA and self.around(source.root) is not None

    def within(self, names: set[str]) -> list[SyncedSource]:
        """These sources, and those inside them."""
        roots = {root for root, name in self.owners.items() if name in names}
        return [
            source
            for source in self.sources.values()
            if not names.isdisjoint([source.name, *folders_of(source.name)])
            or not roots.isdisjoint(source.root.parents)
        ]

    def around(self, root: Path) -> SyncedSource | None:
        return next(filter(None, map(self._at, root.parents)), None)

    def name_inside(self, root: Path) -> str | None:
        """What the source around `root` calls it."""
        outer = self.around(root)
        return readable_name(f"{outer.name}/{root.relative_to(outer.root)}") if outer else None

    def former_targets(self, link: SyncedSource) -> list[SyncedSource]:
        """Sources stored without their path, one step aside from where `link` leads."""
        if link.path in (None, link.root):
            return []
        return [
            source
            for source in self.sources.values()
            if source.path is None and _differ_in_one_part(source.root, link.root)
        ]

    def stamps_by_source(self, stamps: Stamps) -> dict[str, Stamps]:
        """Of the sources around a file, the innermost owns it."""
        files: dict[str, Stamps] = defaultdict(dict)
        for name, stamp in stamps.items():
            owner = name
            while owner and owner not in self.sources:
                owner = owner.rpartition("/")[0]
            files[owner][name] = stamp
        return files

    def _at(self, root: Path) -> SyncedSource | None:
        return self.sources[self.owners[root]] if root in self.owners else None

    def _new(self, path: Path) -> SyncedSource:
        root = locate(path)
        outer, name = self.around(root), self.name_inside(root)
        if outer and name:  # it takes over these files, under the names that they have
            return SyncedSource(name, root, outer.options, root)
        return SyncedSource(self._free_name(path), root, {}, path)

    def _where_it_is(self, source: SyncedSource) -> SyncedSource:
        if outer := next(filter(None, map(self.sources.get, folders_of(source.name))), None):
            depth = source.name.count("/") - outer.name.count("/")
            root = outer.root.joinpath(*source.root.parts[-depth:])  # they move together
            return source._replace(root=root, path=root)
        # A link that leads nowhere leaves the source where it was last seen.
        path = source.path if source.path and os.path.exists(source.path) else source.root
        return source._replace(root=locate(path))

    def _free_name(self, path: Path) -> str:
        """The shortest end of the path that neither begins another name, nor begins with one."""
        folders = {folder for name in self.sources for folder in folders_of(name)}
        for length in range(1, len(path.parts) + 1):
            name = readable_name(str(Path(*path.parts[-length:])))
            if name not in folders and self.sources.keys().isdisjoint([name, *folders_of(name)]):
                break
        if length > 1:
            log.info("%s is indexed as %s: another source has the shorter name", path, name)
        return name


def _differ_in_one_part(one: Path, other: Path) -> bool:
    if len(one.parts) != len(other.parts):
        return False
    return sum(a != b for a, b in zip(one.parts, other.parts, strict=True)) == 1
