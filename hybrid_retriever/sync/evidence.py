"""Tells a deletion from an accident. What is merely not there has not been shown to be gone."""

import os
from collections import defaultdict
from dataclasses import dataclass, field

from hybrid_retriever.origin import folders_of
from hybrid_retriever.readers.files import File
from hybrid_retriever.readers.folders import Listing
from hybrid_retriever.readers.formats import ending
from hybrid_retriever.sync.roster import Stamps


@dataclass
class FileReading:
    """How far a changed file has got, and what it has shown."""

    file: File
    stamp: str | None
    bytes_left: int  # for progress
    is_whole: bool = True  # every record is accounted for, if only by its id
    is_blocked: bool = False  # another file has one of its ids
    has_text: bool = False
    records: int = 0
    has_own_ids: bool = False
    has_line_end: bool | None = None  # known of tables only
    had_line_end: bool = False
    bad_ids: set[str] = field(default_factory=set)
    problems: int = 0
    first_problem: str = ""

    def saw(self, id: str) -> None:
        self.has_text = True
        self.records += id != self.file.name
        self.has_own_ids |= self._is_own(id)

    def complain(self, problem: str) -> None:
        self.problems += 1
        self.first_problem = self.first_problem or problem

    def fail(self, problem: str, id: str | None) -> None:
        self.complain(problem)
        # A number is a place in the file, which another record may have had before.
        if id and not self._is_number(id):
            self.saw(id)
            self.bad_ids.add(id)
        else:
            self.is_whole = False

    def judge(self, unseen: list[str]) -> tuple[list[str] | None, str]:
        """Which of the ids that it lacks are deleted, if that can be told; and any failure."""
        more = f" (and {self.problems - 1:,} more)" if self.problems > 1 else ""
        failure = self.first_problem + more
        missing = [id for id in unseen if id not in self.bad_ids]
        had_records = any(id != self.file.name for id in missing)
        if not self.is_whole:
            if had_records:
                failure += "; deletions from this file are held back until that is mended"
            return None, failure
        if missing and not self.has_text:
            return None, kept("it is empty now", len(missing), self.file.path)
        if had_records and not self.records:  # as when an export saved its error message
            return None, kept("it holds no records now", len(missing), self.file.path)
        if self._lost_its_ids(missing):
            return None, kept("its records have no ids now", len(missing), self.file.path)
        if missing and self.had_line_end and not self.has_line_end:
            return None, (
                "it seems to be cut off, so deletions from it are held back; "
                "if it is whole, add a line end after its last row"
            )
        return missing, failure

    def _lost_its_ids(self, missing: list[str]) -> bool:
        """An error message can pass for a record or two, but not for those that were there."""
        if self.has_own_ids or "id_column" in self.file.options:
            return False
        return sum(map(self._is_own, missing)) > self.records

    def _is_own(self, id: str) -> bool:
        return id != self.file.name and not self._is_number(id)

    def _is_number(self, id: str) -> bool:
        return id.startswith(f"{self.file.name}#")


def table_has_line_end(file: File) -> bool | None:
    """A table has no other sign of its end: half a row is a row too."""
    if ending(file.path) not in ("csv", "tsv"):
        return None
    try:
        with file.path.open("rb") as stream:
            stream.seek(-4, os.SEEK_END)  # one character, in the widest encoding
            return stream.read().rstrip(b"\0").endswith((b"\n", b"\r"))
    except OSError:  # its reader will say so
        return None


def kept(cause: str, documents: int, path: object) -> str:
    what = "1 document is" if documents == 1 else f"{documents:,} documents are"
    return f"{cause}, so its {what} kept; if that was meant, forget {path}"


def missing_files(listing: Listing, stamps: Stamps) -> tuple[list[str], dict[str, list[str]]]:
    """The recorded files that are gone; and, by empty folder, those that may not be."""
    arrivals = {
        _likeness(file.name, f"{file.status.st_size} {file.status.st_mtime_ns}")
        for file in listing.files
        if file.status and file.name not in stamps
    }
    gone, doubtful = [], defaultdict(list)
    for name in stamps.keys() - {file.name for file in listing.files}:
        folders = [*folders_of(name), name]
        if any(folder in listing.unreadable for folder in folders):
            continue
        empty = next((folder for folder in folders if folder in listing.empty), None)
        has_moved = _likeness(name, stamps[name] or "") in arrivals
        if empty and not has_moved:
            doubtful[empty].append(name)
        else:
            gone.append(name)
    return gone, doubtful


def _likeness(name: str, stamp: str) -> tuple[str, ...]:
    """What a file keeps when it is moved: its own name, its size and its time."""
    return name.rpartition("/")[2], *stamp.split()[:2]
