"""The facade: it wires the parts, and holds no algorithm."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from hybrid_retriever import limits, writing
from hybrid_retriever.dense.encoders import Embedder, ModelLike, describe, other_model
from hybrid_retriever.documents import AddResult, Document, DocumentLike
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.parallel import in_thread
from hybrid_retriever.search.request import Request
from hybrid_retriever.search.searcher import Searcher
from hybrid_retriever.search.weights import leg_weights
from hybrid_retriever.settings import CUSTOM, Ranking, RankingOptions, Recipe, Settings
from hybrid_retriever.store import backup, checking, merging
from hybrid_retriever.store.catalogue import FORMAT
from hybrid_retriever.store.filters import Filter, parse_filter
from hybrid_retriever.store.records import check_id
from hybrid_retriever.store.store import Store
from hybrid_retriever.store.view import View
from hybrid_retriever.text.analyzers import AnalyzerLike

TIMEOUT = 60  # seconds


class RecipeOptions(TypedDict, total=False):
    """How an index is built. It remembers these, and only `reindex` changes them."""

    model: ModelLike | None
    language: str | None
    analyzer: AnalyzerLike
    passage_tokens: int | None
    overlap: int


class IndexOptions(RecipeOptions, RankingOptions, total=False):
    pass


class HybridRetriever(Searcher):
    """BM25 and dense search over the same passages, merged by Reciprocal Rank Fusion.

    `path` is a folder, opened or (unless `create=False`) created; with none, the index lives in
    memory. A new index stores `options`. On an existing one, ranking options apply to this object
    alone, and the others must agree with what is stored. A writer waits `timeout` seconds for
    another.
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
        progress: writing.Progress | None = None,
    ) -> AddResult:
        """Upsert by id: all or nothing, and durable on return.

        `progress` is called with the number of documents in each batch that is ready.
        """
        embedder = self._embedder_for(self._store.snapshot().settings.recipe)
        return writing.add(self._store, embedder, documents, progress)

    async def aadd(self, documents: DocumentLike | Iterable[DocumentLike]) -> AddResult:
        """`add`, in a thread."""
        return await in_thread(self.add, documents)

    def delete(
        self, ids: str | Iterable[str] | None = None, *, filter: Mapping[str, Any] | None = None
    ) -> int:
        """Remove documents by id, or by filter. Returns how many there were."""
        if (ids is None) == (filter is None) or isinstance(ids, Mapping):
            raise InputError("delete takes either ids or filter=; nothing was deleted")
        if filter is not None:
            return writing.delete(self._store, [], parse_filter(filter))
        listed = ids if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
        return writing.delete(self._store, list(set(map(check_id, listed))), None)

    def get(self, id: str) -> Document | None:
        """The document as it was added."""
        self._store.check_open()
        record = self._store.catalogue.get(check_id(id))
        return record.document() if record else None

    def __len__(self) -> int:
        return self._store.snapshot().documents

    def __bool__(self) -> bool:
        return True  # even when empty: `retriever or default` must not pick the default

    def info(self) -> dict[str, Any]:
        """Counts and settings, and which path runs the model. It loads the model to tell."""
        view = self._corpus()
        recipe, parts = view.settings.recipe, view.snapshot.parts
        runtime = "the user's Encoder" if recipe.custom_model else None
        if recipe.model and not runtime:
            runtime = self._embedder_for(recipe).encoder.runtime
        return {
            "path": self._store.path and str(self._store.path),
            "format": FORMAT,
            "documents": view.snapshot.documents,
            "passages": view.passages,
            "segments": len(parts),
            "compressed_segments": sum(part.segment.scanner.is_compressed for part in parts),
            **{name: getattr(recipe, name) for name in RecipeOptions.__annotations__},
            "runtime": runtime,
            "dimension": view.settings.space.dimension,
            "model_languages": list(view.settings.space.languages),
            "unreadable_passages": view.foreign,
            **dataclasses.asdict(self.ranking),
            "weights": leg_weights(view, "", self.ranking),
        }

    def configure(self, **options: Unpack[RankingOptions]) -> None:
        """Store ranking settings in the index, for every process. Nothing is indexed again."""
        with self._store.writing() as snapshot, self._store.committing() as changes:
            ranking = _checked(snapshot.settings.ranking.updated(options))
            changes.put_settings(dataclasses.replace(snapshot.settings, ranking=ranking))
        self._overrides = {k: v for k, v in self._overrides.items() if k not in options}

    def reindex(
        self, *, progress: writing.Progress | None = None, **options: Unpack[RecipeOptions]
    ) -> None:
        """Build everything again from the stored text, with other settings. All or nothing."""
        with self._store.writing() as old:
            built = old.settings.recipe
            recipe = _recipe(built, options)
            embedder = Embedder(recipe, options.get("model", self._embedder_for(built).source))
            if recipe != built:  # other threads' searches need it as soon as the commit lands
                self._embedders[recipe] = embedder
            same_model = "model" not in options or recipe.model is built.model is None
            writing.rebuild(
                self._store, old, embedder, options.get("analyzer"), same_model, progress
            )
            self._embedders[recipe] = embedder

    def compact(self) -> None:
        """Merge segments, and remove deleted text from the index's files."""
        merging.compact(self._store)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy into a new folder. Searches go on, and writers wait."""
        backup.save(self._store, _folder(path))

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process gets its own connection to the same folder."""
        if self._store.path is None:
            raise TypeError("an in-memory retriever cannot be pickled or copied; save() it first")
        options = {**self._overrides, "timeout": self._store.timeout}
        recipe = self._store.snapshot().settings.recipe
        if recipe.custom_model and (model := self._embedder_for(recipe).source) is not None:
            options["model"] = model
        if recipe.analyzer == CUSTOM:
            options["analyzer"] = self._store.custom_analyzer
        return functools.partial(type(self), self._store.path, create=False, **options), ()

    def _open(
        self,
        path: str | os.PathLike[str] | None,
        create: bool,
        timeout: float,
        options: Mapping[str, Any],
        faults: list[str] | None,
    ) -> None:
        building = {k: v for k, v in options.items() if k in RecipeOptions.__annotations__}
        ranking = {k: v for k, v in options.items() if k not in building}
        settings = Settings(_recipe(Recipe(), building), _checked(Ranking().updated(ranking)))
        folder = None if path is None else _folder(path)
        store = self._store = self._store_class(
            folder, building.get("analyzer"), limits.number("timeout", timeout)
        )
        store.faults = faults
        store.analyzer_for(settings.recipe)  # refuses a bad language before any folder is made
        if not create and not store.catalogue.exists():
            raise StorageError(f"there is no index at {folder}; check the path, or build one first")
        self._overrides = {} if store.create(settings) else ranking
        stored = store.snapshot().settings
        self._embedders = {stored.recipe: _matching_embedder(stored, building)}

    def _corpus(self, filter: Filter | None = None, phrases: Sequence[str] = ()) -> View:
        return View(self._store.snapshot(), self._store.verify, filter, phrases)

    def _embedder_for(self, recipe: Recipe) -> Embedder:
        if embedder := self._embedders.get(recipe):
            return embedder
        # Another process re-indexed. If it kept the model, so does this one.
        sources = {each.recipe.model: each.source for each in list(self._embedders.values())}
        return self._embedders.setdefault(recipe, Embedder(recipe, sources.get(recipe.model)))


def _folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"the path of an index must name a folder, not {path!r:.60}")
    return Path(path).expanduser().absolute()


def _recipe(base: Recipe, options: Mapping[str, Any]) -> Recipe:
    changes = dict(options)
    if unknown := changes.keys() - RecipeOptions.__annotations__.keys():
        raise InputError(f"unknown option {min(unknown)!r}")
    if "model" in changes:
        changes |= describe(changes["model"])
    if callable(changes.get("analyzer")):
        changes["analyzer"] = CUSTOM
    return dataclasses.replace(base, **changes)


def _checked(ranking: Ranking) -> Ranking:
    return Request(1, ranking).ranking  # stored weights may name the two legs only


def _matching_embedder(stored: Settings, options: Mapping[str, Any]) -> Embedder:
    """Refuses options that contradict how the index was built."""
    built, asked = stored.recipe, _recipe(stored.recipe, options)
    for name in options.keys() - {"model"}:
        if getattr(asked, name) != getattr(built, name):
            raise InputError(
                f"this index was built with {name}={getattr(built, name)!r}, not "
                f"{getattr(asked, name)!r}; leave the option out, or call reindex({name}=...)"
            )
    embedder = Embedder(built, options.get("model"))
    if (asked.model, asked.custom_model) != (built.model, built.custom_model):
        if not (asked.model and stored.space.probe):
            raise other_model(built.model, asked.model)
        embedder.check(stored.space)  # it may be the same model under another name
    return embedder
