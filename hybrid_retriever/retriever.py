"""The facade: it wires the parts, and holds no algorithm."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.base import Retriever
from hybrid_retriever.documents import AddResult, Array, Document, DocumentLike
from hybrid_retriever.errors import StorageError
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.options import (
    TIMEOUT,
    IndexOptions,
    RecipeOptions,
    changes_vectors,
    index_folder,
    matching_embedder,
    recipe_with,
    split_options,
    storable,
    with_undecided_given,
)
from hybrid_retriever.search.view import View
from hybrid_retriever.settings import CUSTOM, Recipe
from hybrid_retriever.store import backup, checking
from hybrid_retriever.store.catalogue import Catalogue
from hybrid_retriever.store.records import Record, check_id
from hybrid_retriever.store.store import Store
from hybrid_retriever.text.language_detection import spread
from hybrid_retriever.write import catching_up, merging, writing
from hybrid_retriever.write.choosing import Chooser
from hybrid_retriever.write.replacing import Replace


class HybridRetriever(Retriever):
    """BM25 and dense search over the same passages, merged by Reciprocal Rank Fusion.

    `path` is a folder, opened or (unless `create=False`) created; with none, the index lives in
    memory. A new index stores `options`, and chooses a `model` or `language` that they leave out by
    its first documents. On an existing one, ranking options apply to this object alone, and the
    others must agree with what is stored. A writer waits `timeout` seconds for another.
    """

    _store_class = Store

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        create: bool = True,
        timeout: float = TIMEOUT,
        **options: Unpack[IndexOptions],
    ) -> None:
        self._open(path, create, timeout, options, faults=None)

    def add(
        self,
        documents: DocumentLike | Iterable[DocumentLike],
        *,
        replace: Replace = None,
        wait: bool = True,
        progress: writing.Progress | None = None,
    ) -> AddResult:
        """Upsert by id: all or nothing, and durable on return.

        With `replace`, a filter or "all", the same commit removes the documents inside it that
        were not given. With `wait=False` it commits the text alone, which keywords find at once,
        and leaves the vectors to `catch_up`. `progress` is called with the number of documents in
        each batch that is ready.
        """
        replacement = self._replacement(replace)
        result = writing.add(
            self._store, self._embedder_for, self._chooser, documents, progress, wait, replacement
        )
        self._review(result)
        return result

    def catch_up(self, *, progress: writing.Progress | None = None) -> int:
        """Embed the passages that are pending, and return how many there were.

        It commits every few seconds, and then calls `progress` with the number that were finished.
        Searches and writes go on meanwhile.
        """
        total = 0
        for count in catching_up.catch_up(self._store, self._embedder_for):
            total += count
            if progress:
                progress(count)
        merging.finish(self._store)
        return total

    def get(self, id: str) -> Document | None:
        """The document as it was added."""
        self._store.check_open()
        record = self._store.catalogue.get(check_id(id))
        return record.document() if record else None

    def info(self) -> dict[str, Any]:
        """Counts and settings, and which path runs the model. It loads the model to tell."""
        view = self._corpus()
        recipe, parts = view.settings.recipe, view.snapshot.parts
        runtime = "the user's Encoder" if recipe.custom_model else None
        if recipe.model and not runtime and "model" not in view.settings.choice.undecided:
            runtime = self._embedder_for(recipe).encoder.runtime
        return {
            "path": self._store.path and str(self._store.path),
            "format": view.snapshot.format,
            "documents": view.snapshot.documents,
            "passages": view.passages,
            "segments": len(parts),
            "compressed_segments": sum(part.segment.scanner.is_compressed for part in parts),
            **self._describe(view),
            "runtime": runtime,
        }

    def reindex(
        self, *, progress: writing.Progress | None = None, **options: Unpack[RecipeOptions]
    ) -> None:
        """Build everything again from the stored text, with other settings. All or nothing."""
        with self._store.writing() as old:
            built = old.settings.recipe
            recipe = recipe_with(built, options)
            embedder = Embedder(recipe, options.get("model", self._embedder_for(built).source))
            if recipe != built:  # other threads' searches need it as soon as the commit lands
                self._embedders[recipe] = embedder
            same_model = not changes_vectors(options) or recipe.model is built.model is None
            analyzer, choice = options.get("analyzer"), old.settings.choice.without(options)
            writing.rebuild(self._store, old, embedder, analyzer, choice, same_model, progress)
            self._embedders[recipe] = embedder

    def compact(self) -> None:
        """Merge segments, and remove deleted text from the index's files."""
        merging.compact(self._store)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy into a new folder. Searches go on, and writers wait."""
        backup.save(self._store, index_folder(path))

    @classmethod
    def check(
        cls, path: str | os.PathLike[str], *, repair: bool = False, **options: Unpack[RecipeOptions]
    ) -> list[str]:
        """Verify every checksum, and return the faults. `repair` rebuilds damaged segments."""
        self = cls.__new__(cls)
        self._open(path, False, TIMEOUT, options, faults=[])
        with self:
            if (faults := checking.faults_of(self._store)) and repair:
                self.reindex()
        return faults

    def close(self) -> None:
        self._store.close()

    def catalogue(self, *, writable: bool = False) -> Catalogue:
        """For bookkeeping that must live beside the documents, as that of `sync` does."""
        if writable:
            self._store.check_writable()
        return self._store.catalogue

    def reopening(self) -> tuple[Path | None, dict[str, Any]]:
        """The path and the options with which another process would get this same retriever."""
        options = {**self._overrides, "timeout": self._store.timeout}
        recipe = self._store.snapshot().settings.recipe
        if recipe.custom_model and (model := self._embedder_for(recipe).source) is not None:
            options["model"] = model
        if recipe.analyzer == CUSTOM:
            options["analyzer"] = self._store.custom_analyzer
        return self._store.path, options

    def __reduce__(self) -> tuple[Any, ...]:
        path, options = self.reopening()
        if path is None:
            raise TypeError("an in-memory retriever cannot be pickled or copied; save() it first")
        return functools.partial(type(self), path, create=False, **options), ()

    def _open(
        self,
        path: str | os.PathLike[str] | None,
        create: bool,
        timeout: float,
        options: Mapping[str, Any],
        faults: list[str] | None,
    ) -> None:
        building, ranking, settings = split_options(options)
        folder = None if path is None else index_folder(path)
        store = self._store = self._store_class(
            folder, building.get("analyzer"), limits.number("timeout", timeout)
        )
        store.faults = faults
        store.analyzer_for(settings.recipe)  # refuses a bad language before any folder is made
        if not create and not store.catalogue.exists():
            raise StorageError(f"there is no index at {folder}; check the path, or build one first")
        self._overrides = {} if store.create(settings) else ranking
        self._chooser = Chooser()
        stored = store.snapshot().settings
        if with_undecided_given(stored, building) != stored and not store.catalogue.is_read_only:
            with store.writing() as now, store.committing() as changes:
                stored = with_undecided_given(now.settings, building)
                matching_embedder(stored, building)  # options that are refused change nothing
                changes.put_settings(stored)
        self._embedders = {stored.recipe: matching_embedder(stored, building)}

    def _configure(self, options: Mapping[str, Any]) -> None:
        with self._store.writing() as snapshot, self._store.committing() as changes:
            ranking = storable(snapshot.settings.ranking.updated(options))
            changes.put_settings(dataclasses.replace(snapshot.settings, ranking=ranking))

    def _ids(self) -> Array:
        runs = View(self._store.snapshot(), None, ()).ids()
        return np.concatenate([np.empty(0, "S1"), *runs])

    def _stored_sample(self, most: int) -> list[Record]:
        ids = self._ids()
        records = (
            self._store.catalogue.get(ids[n].decode()) for n in spread(range(len(ids)), most)
        )
        return [record for record in records if record]

    def _mark_outgrown(self) -> None:
        with self._store.writing() as snapshot, self._store.committing() as changes:
            choice = dataclasses.replace(snapshot.settings.choice, is_outgrown=True)
            changes.put_settings(dataclasses.replace(snapshot.settings, choice=choice))

    def _delete(self, ids: Sequence[str], filter: Filter | None) -> int:
        return writing.delete(self._store, ids, filter)

    def _corpus(self, filter: Filter | None = None, phrases: Sequence[str] = ()) -> View:
        return View(self._store.snapshot(), filter, phrases)

    def _embedder_for(self, recipe: Recipe) -> Embedder:
        if embedder := self._embedders.get(recipe):
            return embedder
        # The index has chosen, or another process re-indexed. A model that it kept is kept here.
        sources = {each.recipe.model: each.source for each in list(self._embedders.values())}
        return self._embedders.setdefault(recipe, Embedder(recipe, sources.get(recipe.model)))
