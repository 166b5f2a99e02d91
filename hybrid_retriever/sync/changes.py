"""What a sync finds in each changed file, and in all. It takes nothing that an accident made."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError, PassagesRefused
from hybrid_retriever.readers.delimited import CUT_OFF
from hybrid_retriever.readers.files import BadRecord, BinaryFile, File, Note
from hybrid_retriever.readers.formats import documents_in, read_file
from hybrid_retriever.readers.tables import is_shortened
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.store.records import Record, to_record
from hybrid_retriever.store.schema import Labels, whole_file_column
from hybrid_retriever.store.store import Store
from hybrid_retriever.store.sync_state import FileState
from hybrid_retriever.sync.scans import ScanReader
from hybrid_retriever.write.replacement import is_large_deletion

LOOK_AHEAD = 100  # documents that show whether a file is still the same export


@dataclass
class SyncResult:
    """Counts are of documents, but `files` and `files_read` of files."""

    added: int = 0
    updated: int = 0
    removed: int = 0
    files: int = 0
    files_read: int = 0
    skipped: list[str] = field(default_factory=list)  # every file or folder that was left out
    failed: dict[str, str] = field(default_factory=dict)  # by file or folder, the cause
    notes: dict[str, list[str]] = field(default_factory=dict)  # by file, what is no failure

    def add_refused(self, retriever: HybridRetriever, refusal: PassagesRefused) -> None:
        """Under its file's name, or under the id of a document that has no file."""
        files: dict[str, dict[str, str]] = {}
        for id, cause in refusal.documents.items():
            origin = getattr(retriever.get(id), "origin", None)
            files.setdefault(origin.path if origin else id, {})[id] = cause
        for name, documents in files.items():
            causes = self.failed.get(name), str(PassagesRefused(documents))
            self.failed[name] = "; ".join(filter(None, causes))


@dataclass(eq=False)
class ChangedFile:
    """A file to read, and what its reading has shown so far."""

    file: File
    source: str
    labels: Labels
    before: FileState
    stamp: str | None
    scans: ScanReader
    bytes_reported: int = 0
    hashes: "array[int]" = field(default_factory=lambda: array("Q"))  # its documents' fingerprints
    bad_ids: set[str] = field(default_factory=set)  # without the prefix, as is `open_end`
    refused_ids: set[str] = field(default_factory=set)  # they would lose metadata
    refusal: str = ""
    notes: list[str] = field(default_factory=list)
    problems: int = 0
    first_problem: str = ""
    doubt: str = ""  # why the documents that it lacks wait for a yes
    open_end: str | None = None
    is_whole: bool = True  # every record is accounted for, if only by its id
    is_blocked: bool = False  # another file has one of its ids
    is_skipped: bool = False

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def failure(self) -> str:
        more = f" (and {self.problems - 1:,} more)" if self.problems > 1 else ""
        is_held = self.problems and not self.is_whole and _has_records(self.before.columns)
        held = "; deletions from this file are held back until that is mended" if is_held else ""
        return self.first_problem + more + held

    @property
    def is_edited(self) -> bool:
        return not self.stamp or self.stamp.split()[:2] != (self.before.stamp or "").split()[:2]

    def after(self, lacks_ids: bool) -> FileState:
        """If it `lacks_ids` that it had, it gets its stamp only when those are removed."""
        columns = frozenset(self.file.columns)
        if not self.is_whole or (lacks_ids and (self.doubt or not self.hashes)):
            return FileState(None, self.before.columns or columns, self.before.open_end)
        return FileState(
            None if lacks_ids or self.problems or self.scans.waiting else self.stamp,
            columns,
            self.open_end,
        )

    def reset(self) -> "ChangedFile":
        """To be read a second time."""
        return replace(self, before=self.after(True), notes=[], problems=0, first_problem="")

    def add_problem(self, problem: str) -> None:
        self.problems += 1
        self.first_problem = self.first_problem or problem

    def read(
        self, stored: Store, had: int, allow_deletes: bool
    ) -> Iterator[tuple[Document, Record]]:
        """The documents to index. The file `had` so many."""
        documents = self._documents()
        first = list(islice(documents, LOOK_AHEAD))
        if first and had and not allow_deletes:
            self.doubt = self._doubt(first[0], had)
        has_old_end = False
        for document in () if self.doubt else chain(first, documents):
            if had and self.scans.waiting:  # it keeps its old text until its scans are read
                continue
            has_old_end |= document.own_id == self.before.open_end
            try:
                record, _ = to_record(document)  # here, or one bad document refuses a batch
            except InputError as error:
                self.fail(f"id {document.id!r:.80}: {error}", document.own_id)
                continue
            if document.own_id in self.file.open_end:
                self.open_end = document.own_id
                if self._may_be_cut(document, record.digest, stored, has_old_end):
                    self.bad_ids.add(document.own_id)
                    self.fail(f"{CUT_OFF}; if not, add a line end, or forget it and sync", None)
                    continue
            if document.id in self.refused_ids:
                self.fail(self.refusal, document.own_id)
                continue
            yield document, record

    def _documents(self) -> Iterator[Document]:
        for item in read_file(self.file):
            if isinstance(item, Document):
                if not self.file.columns and item.origin:
                    self.file.columns.add(whole_file_column(item.origin.format))
                yield item
            elif isinstance(item, Note):
                self.notes.append(item.text)
            elif isinstance(item, BinaryFile) and not (self.file.is_source or self.before.columns):
                self.is_whole, self.is_skipped = False, True
            else:
                self.fail(str(item), item.id if isinstance(item, BadRecord) else None)

    def fail(self, problem: str, id: str | None) -> None:
        self.add_problem(problem)
        if id and not self.is_numbered(id):
            self.bad_ids.add(id)
        else:
            self.is_whole = False

    def is_numbered(self, id: str) -> bool:
        """A number is a place in the file, which another record may have had before."""
        return id.startswith(f"{self.name}#")

    def _doubt(self, first: Document, had: int) -> str:
        old, new = self.before.columns, self.file.columns
        if old and old.isdisjoint(new) and (_has_records(old) or not _has_records(new)):
            return "it holds something else now, such as an error message"
        has_grown = self.file.size >= int((self.before.stamp or "0").split()[0]) > 0
        if self.is_numbered(first.own_id) and not has_grown:  # its records would overwrite others
            found = sum(1 for _ in islice(documents_in(self.file), had // 2 + 1))
            return "most of it is missing" if is_large_deletion(had - found, had) else ""
        return ""

    def _may_be_cut(self, last: Document, digest: bytes, stored: Store, has_old_end: bool) -> bool:
        """Half a row is a row too. Some programs never end their last line, so its past decides."""
        old_end, old = self.before.open_end, stored.get(last.id)
        if self.before.columns and old_end is None:
            self.doubt = CUT_OFF
        prefix = self.file.options.get("id_prefix") or ""
        if digest in stored.catalogue.digests([last.id, prefix + (old_end or "")]).values():
            return False
        has_lost_its_end = self.doubt or (old_end and not has_old_end)
        return bool(has_lost_its_end) or is_shortened(old.document() if old else None, last)


def _has_records(columns: frozenset[str] | set[str]) -> bool:
    return any(not name.startswith(whole_file_column("")) for name in columns)
