"""Embeds the passages that were committed without vectors, in steps that each commit."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.settings import Recipe
from hybrid_retriever.store.late import late_type
from hybrid_retriever.store.segment import Embedded, Segment
from hybrid_retriever.store.snapshot import Part, Snapshot
from hybrid_retriever.store.store import Store
from hybrid_retriever.write import merging
from hybrid_retriever.write.preparing import Preparer, known_vectors

STEP_SECONDS = 2.0  # what an interruption may lose; a commit takes a hundredth of that
FIRST_STEP, LARGEST_STEP = 8_000, 8_000_000  # characters
HOSTED_STEP = 1_000_000  # fills all requests at once; an interruption loses none of it
PASSAGE_OVERHEAD = 100  # characters: its title, and what an encoder spends on any text
FASTEST_GROWTH = 4


def catch_up(
    store: Store,
    embedder_for: Callable[[Recipe], Embedder],
    ids: Sequence[str] | None = None,
) -> Iterator[int]:
    """Embed all that is pending, or that of `ids`. Yields how many passages each step finished.

    Processes take turns, so that nothing is embedded twice, and they count each other's work. With
    `ids`, an add is waiting, which must not queue behind the whole index.
    """
    store.check_writable()
    size = FIRST_STEP
    while left := _count(store.snapshot(), ids):
        with store.embedding_turn(STEP_SECONDS) if ids is None else nullcontext(True) as is_mine:
            if is_mine:
                size = step(store, embedder_for, ids, size)
        yield max(0, left - _count(store.snapshot(), ids))


def step(
    store: Store, embedder_for: Callable[[Recipe], Embedder], ids: Sequence[str] | None, size: int
) -> int:
    """Embed about `size` characters, outside the write lock. Returns the size of the next step."""
    before = store.snapshot()
    # One segment after another, so that few vectors wait in the catalogue; the newest text first.
    part = next((part for part in reversed(before.parts) if len(_rows(part, ids))), None)
    if part is None:
        return size
    embedder = embedder_for(before.settings.recipe)
    size = HOSTED_STEP if embedder.is_hosted else size
    rows = _rows(part, ids)
    starts, ends = part.segment.spans[rows, :2].T
    characters = np.cumsum(ends - starts + PASSAGE_OVERHEAD)
    rows = rows[: characters.searchsorted(size) + 1]

    known = partial(known_vectors, before)
    preparer = Preparer(embedder, before.settings.space, known, paid=store.paid)
    inputs = _encoder_inputs(embedder, part.segment, rows)
    started = time.monotonic()
    made = preparer.embed(inputs)
    speed = characters[len(rows) - 1] / max(time.monotonic() - started, 1e-6)
    _commit(store, before, preparer, made)
    # Vectors that were known took no time, and tell nothing of the encoder's speed.
    growth = FASTEST_GROWTH if preparer.has_seen_model else 1
    return int(min(speed * STEP_SECONDS, growth * size, LARGEST_STEP))


def _commit(
    store: Store, before: Snapshot, preparer: Preparer, made: dict[bytes, Embedded]
) -> None:
    """Passages are found again by their fingerprints, as other writers may have moved them."""
    with store.writing() as now:
        if now.settings.recipe != before.settings.recipe:
            return
        if before.settings.space.probe not in (None, now.settings.space.probe):
            return
        settings = preparer.settle(now.settings)
        with store.committing() as changes:
            for part in now.parts:
                if part.pending and len(late := _late_vectors(part.segment, made)):
                    changes.put_late_vectors(part.file.name, late)
            if settings is not now.settings:
                changes.put_settings(settings)
        merging.fill_in(store)
    preparer.release()


def _late_vectors(segment: Segment, made: dict[bytes, Embedded]) -> Array:
    found = [
        (row, each.foreign, each.vector)
        for each, rows in zip(made.values(), segment.pending_rows_of([*made]), strict=True)
        for row in rows
    ]
    return np.array(found, late_type(np.size(next(iter(made.values())).vector)))  # type: ignore[arg-type]


def _encoder_inputs(embedder: Embedder, segment: Segment, rows: Array) -> dict[bytes, str]:
    chunker, fingerprints = embedder.chunker(), segment.arrays["fingerprints"]
    return {
        bytes(fingerprints[row]): chunker.encoder_input_of(segment.title(row), *segment.read(row))
        for row in rows.tolist()
    }


def _count(snapshot: Snapshot, ids: Sequence[str] | None) -> int:
    return sum(len(_rows(part, ids)) for part in snapshot.parts)


def _rows(part: Part, ids: Sequence[str] | None) -> Array:
    """Those that are pending."""
    if not part.pending:
        return np.empty(0, np.int64)
    if ids is None:
        return np.flatnonzero(part.allowed_of(part.segment.is_pending))
    rows = part.segment.rows(part.find(ids).tolist())
    pending: Array = rows[part.segment.is_pending[rows]]
    return pending
