"""Keys that a file gave its documents, and no longer gives. Any of them may be an access list.

Each loss is named. One that is no ordinary edit waits for a yes, as a large deletion does.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TypeAlias

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.keys import folded
from hybrid_retriever.parallel import cached_property
from hybrid_retriever.readers.front_matter import front_matter
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.schema import fingerprints
from hybrid_retriever.store.store import Store
from hybrid_retriever.store.sync_state import FileState, SyncState
from hybrid_retriever.sync.changes import ChangedFile
from hybrid_retriever.sync.deletions import CONFIRM
from hybrid_retriever.write.replacement import is_large_deletion

JUDGED_TOGETHER = 1000  # documents of one file
FENCE = re.compile(r"\n(?:---|\+\+\+)\n")

Versions: TypeAlias = tuple[Document, Document]  # as stored, and as read


@dataclass
class KeyCheck:
    _store: Store
    _state: SyncState
    _known: dict[str, FileState]  # the files of the last sync
    _gone: set[str]
    _allow_deletes: bool
    kept: set[str] = field(default_factory=set)  # former files of the documents that wait

    def records(self, changed: ChangedFile, had: int) -> Iterator[Record]:
        """Those to index, of a file that `had` so many."""
        read = changed.read(self._store, had, self._allow_deletes)
        while page := list(islice(read, JUDGED_TOGETHER)):
            # If the file is as it was, an option or an upgrade made the change.
            if (had or self._gone) and changed.is_edited:
                pairs = list(self._versions(changed, page, had))
                if not self._allow_deletes and (cause := self._doubt(changed, pairs, len(page))):
                    changed.fail(f"{cause}, so it waits; if that was meant, {CONFIRM}", None)
                    self.kept.update(old.origin.path for old, _ in pairs if old.origin)
                    return
                last = page[-1][0] if len(page) < JUDGED_TOGETHER else None
                changed.notes += self._notes(changed, pairs, last)
            for document, record in page:
                changed.hashes.extend(fingerprints(document, changed.name))
                yield record

    def _doubt(self, changed: ChangedFile, pairs: list[Versions], count: int) -> str:
        names = {folded(key): key for pair in pairs for key in self._lost(*pair)}
        if not names:
            return ""
        if any(new.is_whole_file and _fields(old) and _fields(new) is None for old, new in pairs):
            return "its front matter is gone, or no longer comes first"
        # Of each key, and of each of its values: few records may have the one that restricts.
        before = Counter(mark for old, _ in pairs for mark in _cells(old, self._own_keys(old)))
        after = Counter(mark for _, new in pairs for mark in _cells(new, _filled(new)))
        present = {folded(key) for _, new in pairs for key in new.metadata}
        for (key, value), had in sorted(before.items()):
            lost = min(had - after[key, value], before[key, ""] - after[key, ""])
            is_dropped = key not in changed.file.columns
            is_large = is_large_deletion(lost, had) or (is_dropped and lost > max(1, count / 2))
            if is_large and (is_dropped or key in present):  # or else it is a text or a title now
                return f"its records have lost the column {names[key]!r:.80}, or many of its values"
        return ""

    def _notes(
        self, changed: ChangedFile, pairs: list[Versions], last: Document | None
    ) -> Iterator[str]:
        losers = defaultdict(list)
        for old, new in pairs:
            # With only its number in common, it may be another record.
            if old is new or (changed.is_numbered(new.own_id) and _mark(old) != _mark(new)):
                continue
            for key in self._lost(old, new):
                losers[key].append(new.id)
            if new is last and new.metadata["format"] in ("csv", "tsv"):
                for key in self._own_keys(old)[-1:]:
                    if old.metadata[key] != new.metadata.get(key):
                        yield f"its last row has another {key!r:.80} now; check that it is whole"
        for key, (id, *others) in losers.items():
            more = f" (and {len(others):,} more)" if others else ""
            yield f"{id!r:.200}{more} no longer has a value for {key!r:.80}"

    def _versions(
        self, changed: ChangedFile, page: list[tuple[Document, Record]], had: int
    ) -> Iterator[Versions]:
        digests = self._store.catalogue.digests([record.id for _, record in page])
        for new, record in page:
            id = new.id
            if digests.get(id) == record.digest:
                yield new, new
                continue
            if not had and new.own_id.startswith(changed.name):  # then a rename changes its id
                id = (self._departed.get(_mark(new)) or [id]).pop()
            old = stored.document() if (stored := self._store.get(id)) else None
            file = old.origin.path if old and old.origin else ""
            if old and (file == changed.name or file in self._gone):
                yield old, new

    @cached_property
    def _departed(self) -> dict[int, list[str]]:
        """The documents of the files that are gone, the last first."""
        by_mark = defaultdict(list)
        files = sorted(self._state.ids(self._gone).items(), reverse=True)
        ids = (sorted(ids, key=lambda id: (len(id), id), reverse=True) for _, ids in files)
        for old in map(Record.document, filter(None, map(self._store.get, chain(*ids)))):
            by_mark[_mark(old)].append(old.id)
        return by_mark

    def _lost(self, old: Document, new: Document) -> list[str]:
        if old is new:
            return []
        filled = set(map(folded, _filled(new)))
        return [key for key in self._own_keys(old) if folded(key) not in filled]

    def _own_keys(self, old: Document) -> list[str]:
        """Those with a value, but not those that its source or its reader gave."""
        file = self._known.get(old.origin.path if old.origin else "", FileState())
        own = set(map(folded, _fields(old) or ())) if old.is_whole_file else file.columns
        return [key for key in _filled(old) if folded(key) in own]


def _filled(document: Document) -> list[str]:
    return [key for key, value in document.metadata.items() if value not in (None, "", [], {})]


def _cells(document: Document, keys: list[str]) -> list[tuple[str, str]]:
    """Each key alone, and with its value."""
    return [(folded(key), value) for key in keys for value in ("", repr(document.metadata[key]))]


def _fields(document: Document) -> list[str] | None:
    """The keys that its front matter gives it. None if it has no front matter."""
    with suppress(InputError):
        fields, end = front_matter(document.text)
        return [key for key in fields if key != "title"] if end else None
    return None


def _mark(document: Document) -> int:
    """What stays when it loses a key: a file's text under its front matter, or a first line."""
    if document.is_whole_file:
        return hash(FENCE.split(document.text)[-1].strip())
    return hash(document.text.partition("\n")[0])
