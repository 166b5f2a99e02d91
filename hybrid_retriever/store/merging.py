"""Keeps segments few, and mostly live. Nothing is embedded again."""

import logging

from hybrid_retriever.errors import StorageError
from hybrid_retriever.store.segment import stamp
from hybrid_retriever.store.snapshot import Part, Snapshot
from hybrid_retriever.store.staging import Staging
from hybrid_retriever.store.store import Store
from hybrid_retriever.tiers import LARGEST_PART, parts_to_merge

log = logging.getLogger(__name__)


def tidy(store: Store) -> None:
    """Merge what is due, after a commit. That commit stands even if there is no room to merge."""
    snapshot = store.snapshot()
    due = {part for part in snapshot.parts if _is_worn(part, snapshot)}
    if count := parts_to_merge([part.passages for part in snapshot.parts]):
        due.update(snapshot.parts[-count:])
    try:
        _merge(store, snapshot, due)
    except (OSError, StorageError) as error:
        log.warning("Segments were left unmerged: %s", error)


def compact(store: Store) -> None:
    with store.writing() as snapshot:
        small = [part for part in snapshot.parts if part.passages < LARGEST_PART]
        due = {p for p in snapshot.parts if p.live_rows is not None or _is_worn(p, snapshot)}
        _merge(store, snapshot, due.union(small) if len(small) > 1 else due)
        store.catalogue.scrub()


def _is_worn(part: Part, snapshot: Snapshot) -> bool:
    return 2 * part.passages < part.keywords.size or part.file.stamp != stamp(snapshot.analyzer)


def _merge(store: Store, snapshot: Snapshot, parts: set[Part]) -> None:
    if not parts:
        return
    with Staging(store.path, snapshot.analyzer) as staging:
        for part in filter(parts.__contains__, snapshot.parts):
            if part.documents:
                # Damage must not be copied into a file with a fresh checksum.
                store.verify(part)
                staging.add_entries(part.entries())
        with store.committing(staging) as changes:
            for part in parts:
                changes.drop_segment(part.file.name)
