"""Removes the documents that are gone from a source. A large deletion waits for a yes."""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import PurePosixPath

from hybrid_retriever.documents import Document
from hybrid_retriever.origin import folders_of
from hybrid_retriever.readers.folders import Listing
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.sync_state import FileState, SyncState
from hybrid_retriever.sync.changes import ChangedFile, SyncResult
from hybrid_retriever.sync.sources import Sources
from hybrid_retriever.write.replacement import is_large_deletion

CONFIRM = "sync with allow_deletes=True (--allow-deletes)"
REPLACED = "0"  # the stamp of a deleted file whose successor lacks most of its records


@dataclass
class Deletions:
    _retriever: HybridRetriever
    _state: SyncState
    _sources: Sources
    _result: SyncResult
    _known: Mapping[str, FileState]  # the files of the last sync
    gone: set[str] = field(default_factory=set)  # those of them that are missing
    counts: dict[str, int] = field(default_factory=dict)  # of each file's documents, until now
    _empty: dict[str, str] = field(default_factory=dict)  # places that always wait for a yes; why
    _arrived: Counter[int] = field(default_factory=Counter)  # the `_marks` of new documents

    def compare(self, listing: Listing, known: list[str]) -> None:
        missing = set(known) - {file.name for file in listing.files}
        self.gone.update(name for name in missing if not _under(name, listing.unreadable))
        self._empty |= listing.empty

    def note_arrival(self, record: Record) -> None:
        self._arrived.update(_marks(record))

    def is_deleted(self, file: str) -> bool:
        return file in self.gone and not self.is_in_empty(file)

    def is_in_empty(self, name: str) -> bool:
        return _under(name, self._empty)

    def remove_files(self, files: Collection[str]) -> None:
        """With all their documents, however many."""
        self._delete(list(chain(*self._state.ids(files).values())), files, {})

    def remove_missing(self, read: Sequence[ChangedFile], run: int, yes: bool) -> None:
        """Remove what `run` did not find in its file, or what is gone with its file."""
        whole = {each.name: each for each in read if each.is_whole or (yes and each.hashes)}
        missing = self._state.ids([*self.gone, *whole], except_run=run)
        for each in whole.values():
            if each.bad_ids:
                stored = map(self._retriever.get, missing[each.name])
                kept = {old.id for old in stored if old and old.own_id in each.bad_ids}
                missing[each.name] = [id for id in missing[each.name] if id not in kept]
            if each.doubt or not (each.hashes or each.bad_ids):
                self._empty[each.name] = each.doubt or "it is empty now"
        self._arrived.update(_marks(each)[1] for each in self._namesakes())
        moved = {id for name, ids in missing.items() for id in self._moved(name, ids)}
        lost = {name: len(set(ids) - moved) for name, ids in missing.items()}
        replaced = self._replaced(read, lost)
        held = set() if yes else self._held(lost, replaced)
        deleted = moved.union(*(missing[name] for name in missing.keys() - held))
        for each in read:
            deleted.update(self._renamed(each, run) if each.name not in whole else ())
        done = (each for each in whole.values() if missing[each.name] and each.name not in held)
        stamps = {each.name: each.stamp for each in done if not (each.failure or each.doubt)}
        stamps |= dict.fromkeys(replaced & held, REPLACED)
        self._delete([*deleted], self.gone - held, stamps)
        self.gone = set()

    def _renamed(self, broken: ChangedFile, run: int) -> Iterator[str]:
        """Those of its records that it has now under a new prefix too."""
        prefix = broken.file.options.get("id_prefix") or ""
        unseen = self._state.ids([broken.name], except_run=run)[broken.name]
        seen = set(self._state.ids([broken.name])[broken.name]).difference(unseen)
        stored = map(self._retriever.get, unseen if seen else ())
        return (old.id for old in stored if old and prefix + old.own_id in seen)

    def _namesakes(self) -> Iterator[Document]:
        """Of files that are gone, and that an earlier sync may have read under their new name."""
        names = {name.rpartition("/")[2] for name in self.gone if not self.is_in_empty(name)}
        files = [name for name in set(self._known) - self.gone if name.rpartition("/")[2] in names]
        return filter(None, map(self._retriever.get, chain(*self._state.ids(files).values())))

    def _moved(self, file: str, ids: list[str]) -> Iterator[str]:
        """Those whose text has just arrived elsewhere; from an empty place, with their own name."""
        for old in filter(None, map(self._retriever.get, ids if self._arrived else ())):
            marks = _marks(old)[self.is_in_empty(file) :]
            if any(map(self._arrived.get, marks)):
                self._arrived.subtract(filter(self._arrived.get, marks))
                yield old.id

    def _replaced(self, read: Sequence[ChangedFile], lost: dict[str, int]) -> set[str]:
        """Deleted files that seem to have a short successor, as when an export is named by date."""
        arrived, counts = Counter[tuple[str, str]](), self._state.counts() if self.gone else {}
        for each in read:
            if each.name not in self._known:
                arrived[_series(each.name)] += counts.get(each.name, 0)
        return {
            name
            for name in self.gone & lost.keys()
            if self._known[name].stamp == REPLACED
            or lost[name] < self.counts[name]  # some of its records have moved
            or is_large_deletion(lost[name] - arrived.get(_series(name), lost[name]), lost[name])
        }

    def _held(self, lost: dict[str, int], replaced: set[str]) -> set[str]:
        """The files that keep their documents. `lost` counts those that each would lose."""
        removed, totals = Counter[str](), Counter[str]()
        for name, count in self.counts.items():
            for place in (*folders_of(name), name):
                removed[place] += lost.get(name, 0)
                totals[place] += count
        held = set()
        for name in filter(lost.get, lost):
            places = [name, *reversed(folders_of(name))]
            empty = [each for each in reversed(places) if each in self._empty]
            judged = [each for each in places if each in self._sources]
            judged = [name, *judged] if name in replaced or name not in self.gone else judged
            large = [each for each in judged if is_large_deletion(removed[each], totals[each])]
            for place in (empty + large)[:1]:
                held.add(name)
                self._result.failed[place] = self._kept(place, removed[place])
        return held

    def _kept(self, place: str, documents: int) -> str:
        what = "1 document is" if documents == 1 else f"{documents:,} documents are"
        cause = self._empty.get(place, "most of it is missing")
        forget = f"forget {self._sources.path_of(place)}, or " if place in self._empty else ""
        return f"{cause}, so its {what} kept; if that was meant, {forget}{CONFIRM}"

    def _delete(self, ids: list[str], gone: Iterable[str], stamps: dict[str, str | None]) -> None:
        if ids:
            self._result.removed += self._retriever.local.delete_synced(ids)
        self._state.release(ids, gone, stamps)


def _marks(document: Document | Record) -> tuple[int, int]:
    return hash(document.text), hash((document.text, document.id.rpartition("/")[2]))


def _series(file: str) -> tuple[str, str]:
    return file.rpartition("/")[0], PurePosixPath(file).suffix


def _under(name: str, folders: Container[str]) -> bool:
    return any(folder in folders for folder in (name, *folders_of(name)))
