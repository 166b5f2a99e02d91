"""Finds the files that a sync must leave alone, as it would drop metadata that it cannot give.

Any key may be an access list. Without it, a document passes a filter that names what to deny.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.encoding import decode_metadata
from hybrid_retriever.metadata.keys import ORIGIN_KEYS
from hybrid_retriever.readers.files import File
from hybrid_retriever.readers.formats import read_file
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.sync.labels import BY_FUNCTION
from hybrid_retriever.sync.ledger import Edit, Ledger, SyncedSource

PLACE_KEYS = ORIGIN_KEYS | {"url"}  # which change with the name of the file


class Departure(NamedTuple):
    """A document that is gone from its file, and whose metadata would not follow it elsewhere."""

    file: str
    id: str
    text: int  # its hash
    metadata: dict[str, Any]
    is_certain: bool  # that the values are not just those of the file, which may change
    cure: str


class Arrival(NamedTuple):
    file: str
    metadata: dict[str, Any]


class Guard:
    """`files` are those that the sync is about to read."""

    def __init__(self, retriever: HybridRetriever, ledger: Ledger, files: list[File]) -> None:
        self._retriever = retriever
        self._ledger = ledger
        self._files = files
        self._held: dict[str, str] = {}
        self._departures: list[Departure] = []
        self._found: set[str] = set()  # ids that were checked against what is to replace them

    def watch(self, source: SyncedSource, files: list[str]) -> None:
        """A source is gone from inside another, which would read its files under a new name."""
        metadata = source.labels.metadata
        keys = None if metadata == BY_FUNCTION else decode_metadata(metadata)[0].keys()
        for file, ids in self._ledger.ids(files, except_run=0).items():
            for id in ids:
                self._depart(file, id, f"forget {source.root}", keys)

    def held_files(self, missing: Collection[str]) -> dict[str, str]:
        """With the cause for each. `missing` names the files that are no longer there."""
        edits = self._ledger.edits()
        for file in self._files:
            if file.name in edits:
                self._check_edits(file, edits[file.name])
        for name in edits.keys() & missing:
            self._check_edits_gone(name, edits[name])
        if self._departures:
            self._follow_departures()
        free = (edit for name in edits.keys() - self._held.keys() for edit in edits[name])
        if adopted := [edit for edit in free if edit.id in self._found]:
            self._ledger.adopt(adopted)
        return self._held

    def _check_edits(self, file: File, edits: list[Edit]) -> None:
        """A document that was replaced through `add` must come out of its file no poorer."""
        unseen, fault = {edit.id: edit for edit in edits}, ""
        for item in read_file(file):
            if isinstance(item, InputError):
                fault = fault or str(item)
            elif isinstance(item, Document) and (edit := unseen.pop(item.id, None)):
                self._found.add(edit.id)
                if lost := _lost(edit.metadata, item.metadata, edit.is_certain):
                    self._held[file.name] = (
                        f"{edit.id!r:.80} was replaced through add(), and a sync would drop its "
                        f"{lost}; give the same with metadata=, or delete that document"
                    )
                    return
        if unseen and fault:
            self._held[file.name] = fault
        else:
            self._check_edits_gone(file.name, [*unseen.values()])

    def _check_edits_gone(self, file: str, edits: list[Edit]) -> None:
        for edit in edits:
            self._depart(file, edit.id, f"delete {edit.id!r:.80}", is_certain=edit.is_certain)

    def _depart(
        self,
        file: str,
        id: str,
        cure: str,
        keys: Collection[str] | None = None,
        is_certain: bool = True,
    ) -> None:
        if old := self._retriever.get(id):
            keys = old.metadata.keys() - PLACE_KEYS if keys is None else keys
            had = {key: value for key, value in old.metadata.items() if key in keys}
            self._departures.append(Departure(file, id, hash(old.text), had, is_certain, cure))

    def _follow_departures(self) -> None:
        """One is known by its id or its text. If it was changed too, any new document may be it."""
        marks = {mark for each in self._departures for mark in (each.id, each.text)}
        alike: dict[object, list[Arrival]] = defaultdict(list)
        new = []
        for file in self._files:
            for document in _documents(file):
                arrival = Arrival(file.name, document.metadata)
                for mark in marks.intersection([document.id, hash(document.text)]):
                    alike[mark].append(arrival)
                if not self._ledger.claims([document.id]):
                    new.append(arrival)
        for gone in self._departures:
            if alike[gone.id]:
                self._found.add(gone.id)
            for heir in alike[gone.id] or alike[gone.text] or new:
                if {gone.file, heir.file} <= self._held.keys():
                    continue
                if lost := _lost(gone.metadata, heir.metadata, gone.is_certain):
                    cure = f"give that the same with metadata=, or {gone.cure}"
                    self._held[gone.file] = self._held[heir.file] = (
                        f"{gone.id!r:.80} is gone, and may now be in {heir.file} without its "
                        f"{lost}; {cure}"
                    )


def _documents(file: File) -> Iterator[Document]:
    return (item for item in read_file(file) if isinstance(item, Document))


def _lost(old: Mapping[str, Any], new: Mapping[str, Any], compares_values: bool) -> str:
    """The keys, in words, that `new` lacks or gives another value."""
    lost = [key for key in old if key not in new or (compares_values and new[key] != old[key])]
    return f"{', '.join(map(repr, lost)):.200}"
