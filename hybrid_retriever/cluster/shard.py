"""One shard: an ordinary index, with the few calls that a cluster needs beside."""

import dataclasses
import pickle
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from hybrid_retriever.cluster.layout import ShardStore
from hybrid_retriever.documents import AddResult, Array
from hybrid_retriever.errors import StorageError
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.models.signature import PROBE
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.search.view import View
from hybrid_retriever.settings import Recipe, Settings, Space
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.segment import Entry
from hybrid_retriever.text.analyzers import AnalyzerLike
from hybrid_retriever.write import catching_up, merging, writing
from hybrid_retriever.write.replacing import not_given
from hybrid_retriever.write.staging import Staging

if TYPE_CHECKING:
    from hybrid_retriever.cluster.link import Link

ABANDONED_AFTER = 600  # seconds; then a view is dropped, in case its driver has died


class ViewLost(StorageError):
    """The rows that a search has found so far no longer mean anything."""


class Pinned(NamedTuple):
    """What a search knows of a shard from the start."""

    settings: Settings | None
    documents: int
    passages: int
    foreign: int
    pending: int


def reserved(resource: str) -> float:
    """How much of it Ray has set aside for this actor."""
    context: Any = ray.get_runtime_context()
    return float(context.get_assigned_resources().get(resource, 0))


class Shard(HybridRetriever):
    _store_class = ShardStore

    def __init__(self, folder: Path, analyzer: AnalyzerLike | None) -> None:
        # Never created here: a folder that is lost or not mounted must not pass for an empty one.
        options: dict[str, Any] = {"analyzer": analyzer} if analyzer else {}
        super().__init__(folder, create=False, **options)
        self._views: dict[bytes, tuple[View, float]] = {}
        self._model: Any = None
        self.publish()
        self._embedder = self._embedder_for(self.settings().recipe)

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
    ) -> Pinned:
        """Keep the present state for the search `token`, and let go of those that are over."""
        now = time.monotonic()
        stale = [key for key, (_, at) in self._views.copy().items() if now - at > ABANDONED_AFTER]
        for key in (*finished, *stale):
            self._views.pop(key, None)
        view = self._corpus(filter, phrases)
        self._views[token] = view, now
        settings = view.settings if with_settings else None
        return Pinned(settings, view.documents, view.passages, view.foreign, view.pending)

    def look(self, token: bytes, call: bytes) -> Any:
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

    def claim(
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
            with self._store.writing(), self._store.committing() as changes:
                changes.put_settings(settings)
            self.publish()

    def add_batch(
        self, records: Sequence[Record], model: Any, agreed: Settings, wait: bool
    ) -> AddResult:
        self.adopt(agreed)  # from here on, the index itself refuses other vectors
        embedder_for, documents = partial(self._embedder_from, model), map(Record.document, records)
        return writing.add(self._store, embedder_for, self._chooser, documents, None, wait)

    def remove_others(self, filter: Filter | None, given: Sequence[Array]) -> int:
        return self._delete(not_given(self._store.snapshot(), filter, given), None)

    def embed_some(self, model: Any, size: int) -> tuple[int, int]:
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

    def copy_from(self, source: "Link", ids: Sequence[str]) -> int:
        """Take documents from another cluster's shard, with their passages and vectors."""
        here = self._store.catalogue.digests(ids)  # the call may be a repeat
        if exported := source.write("export", [id for id in ids if id not in here]).result():
            records, entries = zip(*exported, strict=True)
            store = self._store
            with store.writing() as now, Staging(store.path, now.analyzer) as staging:
                staging.add_entries(entries)
                with store.committing(staging.seal()) as changes:
                    changes.put_documents(records)
                merging.tidy(store)
        return len(ids)

    def _corpus(self, filter: Filter | None = None, phrases: Sequence[str] = ()) -> View:
        return View(self._published, filter, phrases)

    def _embedder_from(self, model: Any, recipe: Recipe) -> Embedder:
        """Each write names its model, as the drivers that share a shard may each hold their own."""
        if model != self._model or recipe != self._embedder.recipe:
            source = ray.get(model) if isinstance(model, ray.ObjectRef) else model
            self._embedder, self._model = Embedder(recipe, source), model
        return self._embedder
