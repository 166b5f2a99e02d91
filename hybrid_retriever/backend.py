"""What a retriever needs of its storage, and how one index in this process provides it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from hybrid_retriever.documents import AddResult, Array, Document
from hybrid_retriever.errors import PassagesRefused, StorageError
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.options import (
    changes_vectors,
    matching_embedder,
    recipe_with,
    split_options,
    with_undecided_given,
)
from hybrid_retriever.processes import WorkerPool
from hybrid_retriever.search import pipeline
from hybrid_retriever.search.corpus import Corpus, View
from hybrid_retriever.search.query_rewriting import Query
from hybrid_retriever.search.request import Request
from hybrid_retriever.settings import CUSTOM, Recipe, Settings
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.store import Store
from hybrid_retriever.text.language_detection import sample_evenly
from hybrid_retriever.write import embedding, segments, writing
from hybrid_retriever.write.model_selection import ModelSelector
from hybrid_retriever.write.replacement import Replacement
from hybrid_retriever.write.writing import Progress

R = TypeVar("R")


class Backend(Protocol):
    """One index, or a cluster of them. A retriever and all its scopes share one backend."""

    overrides: dict[str, Any]  # ranking settings given when it was opened, above the stored ones
    selector: ModelSelector
    embedders: dict[Recipe, Embedder]
    last_warning: str = ""  # of pending passages, so that a server does not repeat it

    def read(self, filter: Filter | None, phrases: Sequence[str], call: Callable[[Corpus], R]) -> R:
        """Run `call` on the latest committed state. It may be run again, on a later one."""

    def get(self, id: str) -> Document | None: ...

    def sample(self, most: int) -> list[Record]:
        """Stored documents, spread evenly over the index."""

    def info(self, corpus: Any) -> dict[str, Any]:
        """What only this kind of backend can tell of a corpus that its `read` gave."""

    def add(
        self, documents: Any, replacement: Replacement | None, wait: bool, progress: Progress | None
    ) -> AddResult: ...

    def delete(self, ids: Sequence[str], filter: Filter | None) -> int: ...

    def update_settings(self, change: Callable[[Settings], Settings]) -> None:
        """Store what `change` makes of the stored settings. It may run in another process."""

    def catch_up(self, progress: Progress | None) -> int: ...

    def compact(self) -> None: ...

    def close(self) -> None: ...

    def rank(self, corpus: Corpus, phrasings: Sequence[Query], request: Request) -> pipeline.Fused:
        return pipeline.rank(corpus, phrasings, request)

    def embedder_for(self, recipe: Recipe) -> Embedder:
        if embedder := self.embedders.get(recipe):
            return embedder
        # The recipe changed since opening. If its model did not, keep the user's model object.
        sources = {each.recipe.model: each.source for each in list(self.embedders.values())}
        return self.embedders.setdefault(recipe, Embedder(recipe, sources.get(recipe.model)))


class LocalBackend(Backend):
    """The index in `store`, opened with a retriever's `options`."""

    def __init__(self, store: Store, options: Mapping[str, Any], create: bool = False) -> None:
        building, ranking, settings = split_options(options)
        store.analyzer_for(settings.recipe)  # refuses a bad language before any folder is made
        if not create and not store.catalogue.exists():
            raise StorageError(
                f"there is no index at {store.path}; check the path, or build one first"
            )
        self.store = store
        self.overrides = {} if store.create(settings) else ranking
        self.selector = ModelSelector()

        def decide(stored: Settings) -> Settings:
            decided = with_undecided_given(stored, building)
            matching_embedder(decided, building)  # options that are refused change nothing
            return decided

        stored = store.snapshot().settings
        if with_undecided_given(stored, building) != stored and not store.catalogue.is_read_only:
            self.update_settings(decide)
            stored = store.snapshot().settings
        self.embedders = {stored.recipe: matching_embedder(stored, building)}

    def read(self, filter: Filter | None, phrases: Sequence[str], call: Callable[[View], R]) -> R:
        return call(View(self.store.snapshot(), filter, phrases))

    def get(self, id: str) -> Document | None:
        record = self.store.get(id)
        return record.document() if record else None

    def ids(self) -> Array:
        """All of them, as bytes, in no order."""
        return np.concatenate([np.empty(0, "S1"), *self.read(None, (), View.ids)])

    def sample(self, most: int) -> list[Record]:
        ids = self.ids()
        records = (self.store.get(ids[n].decode()) for n in sample_evenly(range(len(ids)), most))
        return [record for record in records if record]

    def info(self, corpus: View) -> dict[str, Any]:
        recipe, parts = corpus.settings.recipe, corpus.snapshot.parts
        is_undecided = "model" in corpus.settings.choice.undecided
        embedder = Embedder(Recipe(model=None)) if is_undecided else self.embedder_for(recipe)
        return {
            "path": self.store.path and str(self.store.path),
            "format": corpus.snapshot.format,
            "documents": corpus.documents,
            "passages": corpus.passages,
            "segments": len(parts),
            "compressed_segments": sum(part.segment.scanner.is_compressed for part in parts),
            **embedder.info(),
        }

    def add(
        self, documents: Any, replacement: Replacement | None, wait: bool, progress: Progress | None
    ) -> AddResult:
        return writing.add(
            self.store, self.embedder_for, self.selector, documents, progress, wait, replacement
        )

    def delete(self, ids: Sequence[str], filter: Filter | None) -> int:
        return writing.delete(self.store, ids, filter)

    def add_synced(self, documents: Any, progress: Progress, pool: WorkerPool) -> AddResult:
        """For `sync`, which alone may change its documents. It leaves their vectors pending."""
        add = partial(writing.add, self.store, self.embedder_for, self.selector)
        return self.selector.count(add(documents, progress, wait=False, by_sync=True, pool=pool))

    def delete_synced(self, ids: Sequence[str]) -> int:
        return writing.delete(self.store, ids, None, by_sync=True)

    def update_settings(self, change: Callable[[Settings], Settings]) -> None:
        with self.store.writing() as snapshot, self.store.committing() as changes:
            changes.put_settings(change(snapshot.settings))

    def catch_up(self, progress: Progress | None) -> int:
        total, refused = 0, dict[str, str]()
        for count in embedding.catch_up(self.store, self.embedder_for, None, refused):
            total += count
            if progress:
                progress(count)
        segments.finish_deferred(self.store, total)
        if refused:
            raise PassagesRefused(refused)
        return total

    def reindex(self, options: Mapping[str, Any], progress: Progress | None) -> None:
        with self.store.writing() as old:
            built = old.settings.recipe
            recipe = recipe_with(built, options)
            embedder = Embedder(recipe, options.get("model", self.embedder_for(built).source))
            if recipe != built:  # other threads' searches need it as soon as the commit lands
                self.embedders[recipe] = embedder
            same_model = not changes_vectors(options) or recipe.model is built.model is None
            analyzer, choice = options.get("analyzer"), old.settings.choice.without(options)
            writing.rebuild(self.store, old, embedder, analyzer, choice, same_model, progress)
            self.embedders[recipe] = embedder

    def compact(self) -> None:
        segments.compact(self.store)

    def close(self) -> None:
        self.store.close()

    def reopening(self) -> tuple[Path | None, dict[str, Any]]:
        """The path and the options with which another process would open this same index."""
        options = dict(self.overrides)
        recipe = self.store.snapshot().settings.recipe
        if recipe.custom_model and (model := self.embedder_for(recipe).source) is not None:
            options["model"] = model
        if recipe.analyzer == CUSTOM:
            options["analyzer"] = self.store.custom_analyzer
        return self.store.path, options

    def __reduce__(self) -> tuple[Any, ...]:
        path, options = self.reopening()
        if path is None:
            raise TypeError("an in-memory retriever cannot be pickled or copied; save() it first")
        return _reopen, (path, self.store.timeout, options)


def _reopen(path: Path, timeout: float, options: Mapping[str, Any]) -> LocalBackend:
    return LocalBackend(Store(path, options.get("analyzer"), timeout), options)
