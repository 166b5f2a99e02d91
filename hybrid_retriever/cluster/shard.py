"""One shard: a `LocalBackend`, with the few calls that a cluster needs beside."""

import dataclasses
import pickle
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ray

from hybrid_retriever.backend import LocalBackend
from hybrid_retriever.cluster.layout import ShardStore
from hybrid_retriever.documents import AddResult, Array
from hybrid_retriever.errors import StorageError
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.models.base import PROBE
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.options import TIMEOUT
from hybrid_retriever.search.corpus import View
from hybrid_retriever.settings import Recipe, Settings, Space
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.segment import Entry
from hybrid_retriever.text.analyzers import AnalyzerLike
from hybrid_retriever.write import catching_up, merging, writing
from hybrid_retriever.write.replacing import not_given
from hybrid_retriever.write.staging import Staging

R = TypeVar("R")

ABANDONED_AFTER = 600  # seconds; then a view is dropped, in case its driver has died


class ViewLost(StorageError):
    """The shard no longer has the view that a read pinned, so the read must start again."""


class ViewSummary(NamedTuple):
    """What a shard answers when a read pins its view."""

    settings: Settings | None
    documents: int
    passages: int
    foreign: int
    pending: int


def reserved(resource: str) -> float:
    """How much of it Ray has set aside for this actor."""
    context: Any = ray.get_runtime_context()
    return float(context.get_assigned_resources().get(resource, 0))


class Shard:
    def __init__(self, folder: Path, analyzer: AnalyzerLike | None) -> None:
        self._store = ShardStore(folder, analyzer, TIMEOUT)
        # Never created here: a folder that is lost or not mounted must not pass for an empty one.
        self._backend = LocalBackend(self._store, {"analyzer": analyzer} if analyzer else {})
        self._views: dict[bytes, tuple[View, float]] = {}
        self._model: Any = None
        self.publish()
        self._embedder = self._backend.embedder_for(self.settings().recipe)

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
        finished: Sequence[bytes],
        with_settings: bool,
    ) -> ViewSummary:
        """Keep the present state for the search `token`, and let go of those that are over."""
        now = time.monotonic()
        stale = [key for key, (_, at) in self._views.copy().items() if now - at > ABANDONED_AFTER]
        for key in (*finished, *stale):
            self._views.pop(key, None)
        # A message that was sent twice must not move a read to another state.
        view, _ = self._views.setdefault(token, (View(self._published, filter, phrases), now))
        settings = view.settings if with_settings else None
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

    def gpus(self) -> float:
        return reserved("GPU")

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
        return writing.add(self._store, embedder_for, self._backend.chooser, documents, None, wait)

    def not_given(self, filter: Filter | None, given: Sequence[Array]) -> tuple[list[str], int]:
        return not_given(self._store.snapshot(), filter, given)

    def catch_up_step(self, model: Any, size: int) -> tuple[int, int]:
        """One step of catching up: how many passages it finished, and the next size, or else 0."""
        store, pending = self._store, self._store.snapshot().pending
        size = catching_up.step(store, partial(self._embedder_from, model), None, size)
        if left := store.snapshot().pending:
            return pending - left, size
        merging.finish(store)
        return pending, 0

    def export(self, ids: Sequence[str]) -> list[tuple[Record | None, Entry]]:
        """Run it as a write, so that records and entries are of one state."""
        parts = self._store.snapshot().parts
        entries = [part.segment.entry(number) for part in parts for number in part.find(ids)]
        return [(self._store.catalogue.get(entry.id), entry) for entry in entries]

    def import_exported(self, exported: Sequence[tuple[Any, Entry]]) -> None:
        """Store another shard's documents, with their passages and vectors."""
        store = self._store
        here = store.catalogue.digests([entry.id for _, entry in exported])  # if this is a repeat
        if new := [(record, entry) for record, entry in exported if entry.id not in here]:
            records, entries = zip(*new, strict=True)
            with store.writing() as now, Staging(store.path, now.analyzer) as staging:
                staging.add_entries(entries)
                with store.committing(staging.seal()) as changes:
                    changes.put_documents(records)
                merging.tidy(store)

    def _embedder_from(self, model: Any, recipe: Recipe) -> Embedder:
        """Each write names its model, as the drivers that share a shard may each hold their own."""
        if model != self._model or recipe != self._embedder.recipe:
            source = ray.get(model) if isinstance(model, ray.ObjectRef) else model
            self._embedder, self._model = Embedder(recipe, source), model
        return self._embedder
