"""Keeps segments few, mostly live, and whole. Nothing is embedded again."""

import numpy as np

from hybrid_retriever.merge_policy import LARGEST_PART, parts_to_merge
from hybrid_retriever.store.segment import stamp
from hybrid_retriever.store.snapshot import Part, Snapshot
from hybrid_retriever.store.store import Store, housekeeping
from hybrid_retriever.write.staging import SEGMENT_CHARACTERS, Staging

# A write merges at most so many passages, or so many times its own, and leaves the rest to a
# larger one. Only when too many segments are waiting does a small write merge them all the same.
SMALL_MERGE = 3072
MERGE_PER_WRITE = 16
MOST_WAITING = 16


def tidy(store: Store, written: int = LARGEST_PART) -> None:
    """Merge what is due, after a commit that added so many passages, or removed so many ids."""
    with housekeeping("Segments were left unmerged"):
        snapshot = store.snapshot()
        due = _due(snapshot, LARGEST_PART)
        if len(due) < MOST_WAITING:
            due = _due(snapshot, min(max(SMALL_MERGE, MERGE_PER_WRITE * written), LARGEST_PART))
        _merge(store, snapshot, due)


def fill_in(store: Store) -> None:
    """Store again each segment whose last vector has come. No text is analysed."""
    with housekeeping("Vectors were left in the catalogue"):
        snapshot = store.snapshot()
        for part in filter(_is_ready, snapshot.parts):
            with Staging(store.path, snapshot.analyzer) as staging:
                staging.add_arrays(part.segment.finished_arrays())
                [(file, _)] = staged = staging.seal()
                with store.committing(staged) as changes:
                    changes.drop_segment(part.file.name)
                    if len(deleted := np.flatnonzero(~part.live)):
                        changes.mask(file.name, deleted)


def finish(store: Store) -> None:
    """Do all that small or interrupted writes have left."""
    snapshot = store.snapshot()
    if any(map(_is_ready, snapshot.parts)) or _due(snapshot, LARGEST_PART):
        with store.writing():
            tidy(store)
            fill_in(store)


def compact(store: Store) -> None:
    with store.writing() as snapshot:
        small = [part for part in snapshot.parts if _size(part) < LARGEST_PART]
        due = {
            p for p in snapshot.parts if p.keywords.allowed is not None or _is_stale(p, snapshot)
        }
        _merge(store, snapshot, due.union(small) if len(small) > 1 else due)
        fill_in(store)
        store.catalogue.scrub()
        store.paid.expire(0)


def _due(snapshot: Snapshot, most: int) -> set[Part]:
    """The parts to merge, if no merge is to be larger than `most`."""
    parts = sorted(snapshot.parts, key=_size, reverse=True)
    count = parts_to_merge(list(map(_size, parts)), most)
    due = set(parts[len(parts) - count :])
    room = most - sum(map(_size, due)) if most < LARGEST_PART else np.inf
    for part in reversed(parts[: len(parts) - count]):
        is_worn = 2 * part.passages < part.keywords.size
        if _is_stale(part, snapshot) or not part.documents or (is_worn and _size(part) <= room):
            due.add(part)
            room -= _size(part)
    return due


def _size(part: Part) -> int:
    """In passages, with long ones counting as several: a merge must fit into one segment."""
    characters = part.segment.characters * part.passages // part.keywords.size
    return max(part.passages, characters * LARGEST_PART // SEGMENT_CHARACTERS + 1)


def _is_stale(part: Part, snapshot: Snapshot) -> bool:
    return part.file.stamp != stamp(snapshot.analyzer)


def _is_ready(part: Part) -> bool:
    return part.segment.is_unfinished and not part.pending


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
