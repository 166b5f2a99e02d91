"""Keeps segments few, and mostly live. Nothing is embedded again."""

from hybrid_retriever.store.segment import stamp
from hybrid_retriever.store.snapshot import Part, Snapshot
from hybrid_retriever.store.store import Store, housekeeping
from hybrid_retriever.tiers import LARGEST_PART, parts_to_merge
from hybrid_retriever.write.staging import SEGMENT_CHARACTERS, Staging


def tidy(store: Store) -> None:
    """Merge what is due, after a commit."""
    with housekeeping("Segments were left unmerged"):
        snapshot = store.snapshot()
        parts = sorted(snapshot.parts, key=_size, reverse=True)
        due = {part for part in parts if _is_worn(part, snapshot)}
        if count := parts_to_merge(list(map(_size, parts))):
            due.update(parts[-count:])
        _merge(store, snapshot, due)


def compact(store: Store) -> None:
    with store.writing() as snapshot:
        small = [part for part in snapshot.parts if _size(part) < LARGEST_PART]
        due = {p for p in snapshot.parts if p.keywords.allowed is not None or _is_worn(p, snapshot)}
        _merge(store, snapshot, due.union(small) if len(small) > 1 else due)
        store.catalogue.scrub()


def _size(part: Part) -> int:
    """In passages, with long ones counting as several: a merge must fit into one segment."""
    return max(part.passages, part.segment.characters * LARGEST_PART // SEGMENT_CHARACTERS + 1)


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
        with store.committing(staging.seal()) as changes:
            for part in parts:
                changes.drop_segment(part.file.name)
