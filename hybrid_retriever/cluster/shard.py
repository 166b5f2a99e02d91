"""The Ray actor that owns a shard: a `LocalBackend`, and the calls that a cluster adds."""

import dataclasses
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ray
from filelock import FileLock, Timeout

from hybrid_retriever.backend import LocalBackend
from hybrid_retriever.cluster.layout import ShardStore
from hybrid_retriever.documents import AddResult, Array
from hybrid_retriever.errors import HybridRetrieverError, StorageError
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.models.base import PROBE
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.options import TIMEOUT
from hybrid_retriever.search.corpus import View
from hybrid_retriever.settings import Recipe, Settings, Space
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.segment import Entry
from hybrid_retriever.text.analyzers import AnalyzerLike
from hybrid_retriever.write import embedding, segments, writing
from hybrid_retriever.write.replacement import not_given

R = TypeVar("R")

READERS = 8  # threads of a shard; its one writer is beside them, so it holds up no search
ABANDONED_AFTER = 600  # seconds; then a view is dropped, in case its driver has died


class ViewLost(StorageError):
    """The shard no longer has the view that a read pinned, so the read must start again."""


class ShardLocked(StorageError):
    """Another process holds the folder. Callers retry, as it may be about to exit."""


class ViewSummary(NamedTuple):
    """What a shard answers when a read pins its view."""

    settings: Settings | None
    documents: int
    passages: int
    foreign: int
    pending: int


class Shard:
    """Drivers call only `read` and `write`, with a function to run on this object."""

    def __init__(self, folder: Path, analyzer: AnalyzerLike | None, cores: int) -> None:
        if not self.reserved("CPU"):
            os.environ["OMP_NUM_THREADS"] = str(cores)  # Ray has set it to 1
        if not self.reserved("GPU"):
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the node's GPUs are not this shard's
        self._folder, self._store = folder, ShardStore(folder, analyzer, TIMEOUT)
        self._views: dict[bytes, tuple[View, float]] = {}
        self._model: Any = None
        self._is_open, self._opening = False, threading.Lock()
        # Ray's names give one owner within a Ray cluster; the lock keeps out a second cluster.
        self._folder_lock = FileLock(folder.with_suffix(".lock"), timeout=0, thread_local=False)

    def read(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """The package's errors are returned, so that they reach the user as they were raised."""
        try:
            if not self._is_open:
                self._open()
            return function(self, *arguments)
        except HybridRetrieverError as error:
            return error

    @ray.method(concurrency_group="writer")  # type: ignore[untyped-decorator]
    def write(self, function: Callable[..., Any], arguments: tuple[Any, ...], marker: Path) -> Any:
        """If the file `marker` exists, the write's driver no longer waits for it."""
        if marker.exists():
            return None
        try:
            answer = self.read(function, arguments)
        finally:
            failure = self.read(Shard.publish, ())
        return failure or answer  # a write that searches cannot see is not acknowledged

    def local(self, method: Callable[..., R], *arguments: Any) -> R:
        """Run a method of `LocalBackend`."""
        return method(self._backend, *arguments)

    def publish(self) -> None:
        """After a write. No one else commits, so searches need never wait for SQLite's journal."""
        self._published = self._store.snapshot()

    def pin(
        self,
        token: bytes,
        filter: Filter | None,
        phrases: Sequence[str],
        finished: set[bytes],
        number: int,
    ) -> ViewSummary:
        """Keep the present state for the search `token`, and let go of those that are over.

        `number` is this shard's. Only the first sends its settings.
        """
        now = time.monotonic()
        stale = [key for key, (_, at) in self._views.copy().items() if now - at > ABANDONED_AFTER]
        for key in (*finished, *stale):
            self._views.pop(key, None)
        # A message that was sent twice must not move a read to another state.
        view, _ = self._views.setdefault(
            token, (View(self._published, filter, phrases, number), now)
        )
        settings = None if number else view.settings
        return ViewSummary(settings, view.documents, view.passages, view.foreign, view.pending)

    def read_view(self, token: bytes, call: bytes) -> Any:
        """Run a function on a pinned view."""
        if not (pinned := self._views.get(token)):
            raise ViewLost(f"{self._store.path} restarted in the middle of a search; search again")
        self._views[token] = pinned[0], time.monotonic()
        method, arguments = pickle.loads(call)
        return method(pinned[0], *arguments)

    def settings(self) -> Settings:
        return self._published.settings

    def generation(self) -> int:
        return self._published.generation

    def reserved(self, resource: str) -> float:
        """How much of it Ray has set aside for this actor."""
        context: Any = ray.get_runtime_context()
        return float(context.get_assigned_resources().get(resource, 0))

    def decide(
        self, wanted: Settings, dimension: int | None, model: Any, with_model: bool
    ) -> Settings:
        """The recipe and space for all shards. Asked of the first, so only one writer decides."""
        settings = wanted if self.settings().choice.undecided else self.settings()
        space = Space(dimension)
        if with_model:
            embedder = self._embedder_from(model, settings.recipe)
            [vector] = embedder.embed([PROBE], settings.space, queries=False)
            space = embedder.space(len(vector))
        self.adopt(dataclasses.replace(settings, space=space))
        return self.settings()

    def adopt(self, agreed: Settings) -> None:
        """Take from `agreed` what this shard has left open."""
        own = settings = self.settings()
        if own.choice.undecided:
            settings = dataclasses.replace(settings, recipe=agreed.recipe, choice=agreed.choice)
        space = agreed.space
        if (space.dimension and not own.space.dimension) or (space.probe and not own.space.probe):
            settings = dataclasses.replace(settings, space=space)
        if settings != own:
            self._backend.update_settings(lambda _: settings)
            self.publish()

    def add_batch(
        self, records: Sequence[Record], model: Any, agreed: Settings, wait: bool
    ) -> AddResult:
        self.adopt(agreed)  # from here on, the index itself refuses other vectors
        embedder_for, documents = partial(self._embedder_from, model), map(Record.document, records)
        return writing.add(self._store, embedder_for, self._backend.selector, documents, None, wait)

    def count_not_given(self, filter: Filter | None, given: Sequence[Array]) -> int:
        return len(not_given(self._published, filter, given)[0])

    def delete_not_given(self, filter: Filter | None, given: Sequence[Array]) -> int:
        """Finds the ids anew: since the count, a write may have moved one out of the filter."""
        return self._backend.delete(not_given(self._published, filter, given)[0], None)

    def catch_up_step(self, model: Any, size: int) -> tuple[int, int, dict[str, str]]:
        """How many passages a step finished, the next size or else 0, and the refused documents."""
        store, pending, refused = self._store, self._store.snapshot().pending, dict[str, str]()
        embedder_for = partial(self._embedder_from, model)
        size = embedding.catch_up_step(store, embedder_for, None, refused, size)
        if left := store.snapshot().pending:
            return pending - left, size, refused
        segments.finish_deferred(store)
        return pending, 0, refused

    def export(self, ids: Sequence[str]) -> list[tuple[Record | None, Entry]]:
        """Run it as a write, so that records and entries are of one state."""
        parts = self._store.snapshot().parts
        entries = [part.segment.entry(number) for part in parts for number in part.find(ids)]
        return [(self._store.get(entry.id), entry) for entry in entries]

    def import_exported(self, exported: Sequence[tuple[Any, Entry]]) -> None:
        """Store another shard's documents, with their passages and vectors."""
        store = self._store
        here = store.catalogue.digests([entry.id for _, entry in exported])  # if this is a repeat
        if new := [(record, entry) for record, entry in exported if entry.id not in here]:
            records, entries = zip(*new, strict=True)
            with store.writing() as now, segments.SegmentWriter(store.path, now.analyzer) as writer:
                writer.add_entries(entries)
                with store.committing(writer.flush()) as changes:
                    changes.put_documents(records)
                segments.merge_due(store)

    def _open(self) -> None:
        """Not in `__init__`, where an error would kill the actor, and could not be retried."""
        with self._opening:
            if self._is_open:
                return
            if not self._folder.is_dir():
                raise StorageError(
                    f"{self._folder} is missing on the node that runs its shard; "
                    "mount the cluster's folder at the same path on every node, or restore it"
                )
            try:
                self._folder_lock.acquire()
            except Timeout:
                raise ShardLocked(
                    "its folder is in use by another Ray cluster or a lost node"
                ) from None
            except OSError as error:
                raise StorageError(f"cannot use {self._folder}: {error}") from error
            analyzer = self._store.custom_analyzer
            self._backend = LocalBackend(self._store, {"analyzer": analyzer} if analyzer else {})
            self.publish()
            self._embedder = self._backend.embedder_for(self.settings().recipe)
            self._is_open = True

    def _embedder_from(self, model: Any, recipe: Recipe) -> Embedder:
        """Each write names its model, as the drivers that share a shard may each hold their own."""
        if model != self._model or recipe != self._embedder.recipe:
            source = ray.get(model) if isinstance(model, ray.ObjectRef) else model
            self._embedder, self._model = Embedder(recipe, source), model
        return self._embedder


# Typed loosely, as Ray's annotations lack concurrency groups.
_OPTIONS: Any = {
    "max_restarts": -1,
    "max_concurrency": READERS,
    "concurrency_groups": {"writer": 1},
}
RemoteShard: Any = ray.remote(**_OPTIONS)(Shard)
