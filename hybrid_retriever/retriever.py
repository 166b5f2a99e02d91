"""`HybridRetriever`: a `Reader` with the calls that write. It holds no algorithm."""

import copy
import dataclasses
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Self, Unpack

from hybrid_retriever import limits
from hybrid_retriever.backend import Backend, LocalBackend
from hybrid_retriever.documents import AddResult, DocumentLike, Vector
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.language import parse_filter
from hybrid_retriever.models.encoders import are_from_model
from hybrid_retriever.options import TIMEOUT, IndexOptions, RecipeOptions, index_folder, storable
from hybrid_retriever.parallel import in_thread
from hybrid_retriever.reader import Reader
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.weights import weights_with_ratio
from hybrid_retriever.settings import RankingOptions, Settings
from hybrid_retriever.store.records import check_id
from hybrid_retriever.store.store import Store, warn_on_error
from hybrid_retriever.write.model_selection import (
    SAMPLE_DOCUMENTS,
    is_due_for_review,
    warn_if_unfit,
)
from hybrid_retriever.write.replacement import Replace, Replacement
from hybrid_retriever.write.writing import Progress


class HybridRetriever(Reader):
    """BM25 and dense search over the same passages, merged by Reciprocal Rank Fusion.

    `path` is a folder, opened or (unless `create=False`) created; with none, the index lives in
    memory. A new index stores `options`, and chooses a `model` or `language` that they leave out by
    its first documents. On an existing one, ranking options apply to this object alone, and the
    others must agree with what is stored. A writer waits `timeout` seconds for another.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        create: bool = True,
        timeout: float = TIMEOUT,
        **options: Unpack[IndexOptions],
    ) -> None:
        folder = None if path is None else index_folder(path)
        store = Store(folder, options.get("analyzer"), limits.number("timeout", timeout))
        super().__init__(LocalBackend(store, options, create))

    @property
    def backend(self) -> Backend:
        """For the package's own parts. A scope has no such way to the whole index."""
        return self._backend

    @property
    def local(self) -> LocalBackend:
        """The backend, for what only a single index can do."""
        if not isinstance(self.backend, LocalBackend):
            raise InputError("a cluster cannot reindex, save or sync; only a single index can")
        return self.backend

    def add(
        self,
        documents: DocumentLike | Iterable[DocumentLike],
        *,
        replace: Replace = None,
        allow_deletes: bool = False,
        wait: bool = True,
        progress: Progress | None = None,
    ) -> AddResult:
        """Upsert by id: durable on return, and on a single index all or nothing.

        With `replace`, a filter or "all", the same commit removes the documents inside it that
        were not given. To remove most of them, it needs `allow_deletes`.

        With `wait=False` it commits the text alone, which keywords find at once, and leaves the
        vectors to `catch_up`. `progress` is called with the size of each batch that is ready.
        """
        replacement = None
        if replace is not None:
            replacement = Replacement(self, documents, replace, allow_deletes)
        result = self.backend.add(documents, replacement, wait, progress)
        self._check_automatic_choice(result)
        return result

    async def aadd(
        self,
        documents: DocumentLike | Iterable[DocumentLike],
        *,
        replace: Replace = None,
        allow_deletes: bool = False,
        wait: bool = True,
    ) -> AddResult:
        """`add`, in a thread."""
        return await in_thread(
            self.add, documents, replace=replace, allow_deletes=allow_deletes, wait=wait
        )

    @contextmanager
    def loading(self, sample: Iterable[DocumentLike]) -> Iterator[None]:
        """Treat the adds inside as one load. A new index reads `sample`, and chooses by that."""
        selector = self.backend.selector
        selector.sample, selector.loaded = sample, AddResult()
        try:
            yield
        finally:
            selector.sample = None
        self._check_automatic_choice(selector.loaded)

    def catch_up(self, *, progress: Progress | None = None) -> int:
        """Embed the passages that are pending, and return how many there were.

        It commits every few seconds, and then calls `progress` with the number that were finished.
        Searches and writes go on meanwhile. If a hosted model refuses some passages, the others
        are embedded, and `PassagesRefused` then names their documents, once.
        """
        return self.backend.catch_up(progress)

    def delete(
        self, ids: str | Iterable[str] | None = None, *, filter: Mapping[str, Any] | None = None
    ) -> int:
        """Remove documents by id, or by filter. Returns how many there were."""
        if (ids is None) == (filter is None) or isinstance(ids, Mapping):
            raise InputError("delete takes either ids or filter=; nothing was deleted")
        if filter is not None:
            if unknown := self.unknown_keys(filter):
                raise InputError(
                    f"no document has the metadata key {unknown[0]!r}; check its spelling, or "
                    "pass ids instead; nothing was deleted"
                )
            return self.backend.delete([], parse_filter(filter))
        listed = ids if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
        return self.backend.delete(list(set(map(check_id, listed))), None)

    def would_embed_as(self, texts: Sequence[str], vectors: Sequence[Vector]) -> bool:
        """Whether ready vectors for `texts` are from this index's model. It embeds a few to see."""
        settings = self._settings()
        if not settings.recipe.model or "model" in settings.choice.undecided:
            return False
        embedder = self.backend.embedder_for(settings.recipe)
        return are_from_model(embedder, settings.space, texts, vectors)

    def configure(self, **options: Unpack[RankingOptions]) -> None:
        """Store ranking settings, for every process. Nothing is indexed again."""
        if building := options.keys() & RecipeOptions.__annotations__.keys():
            raise InputError(f"to change {min(building)}, call reindex({min(building)}=...)")
        backend = self.backend
        backend.update_settings(partial(_with_ranking, options))
        backend.overrides = {k: v for k, v in backend.overrides.items() if k not in options}

    def info(self) -> dict[str, Any]:
        """Counts and settings. A single index also loads its model, to tell how that is run."""

        def describe(corpus: Corpus) -> dict[str, Any]:
            recipe, space = corpus.settings.recipe, corpus.settings.space
            ranking = corpus.settings.ranking.updated(self.backend.overrides)
            readable = 1 - corpus.foreign / max(corpus.passages, 1)
            return {
                **self.backend.info(corpus),
                **{name: getattr(recipe, name) for name in RecipeOptions.__annotations__},
                "chosen": list(corpus.settings.choice.chosen),
                "undecided": list(corpus.settings.choice.undecided),
                "pending": corpus.pending,
                "dimension": space.dimension,
                "model_languages": list(space.languages),
                "unreadable_passages": corpus.foreign,
                **dataclasses.asdict(ranking),
                "weights": {**weights_with_ratio(readable), **ranking.weights},
            }

        return self._read(describe)

    def reindex(
        self, *, progress: Progress | None = None, **options: Unpack[RecipeOptions]
    ) -> None:
        """Build everything again from the stored text, with other settings. All or nothing."""
        self.local.reindex(options, progress)

    def compact(self) -> None:
        """Merge segments, and remove deleted text from the index's files."""
        self.backend.compact()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy into a new folder. Searches go on, and writers wait."""
        self.local.store.save(index_folder(path))

    @staticmethod
    def check(
        path: str | os.PathLike[str], *, repair: bool = False, **options: Unpack[RecipeOptions]
    ) -> list[str]:
        """Verify every checksum, and return the faults. `repair` rebuilds damaged segments."""
        store = Store(index_folder(path), options.get("analyzer"), TIMEOUT)
        store.faults = []
        with closing(LocalBackend(store, options)) as backend:
            if (faults := store.find_faults()) and repair:
                backend.reindex({}, None)
        return faults

    def close(self) -> None:
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # which opens it again: closing one must not close the other

    def _check_automatic_choice(self, written: AddResult) -> None:
        """Warn, once, if the documents no longer fit the model or language that the index chose."""
        backend, selector = self.backend, self.backend.selector
        if selector.sample is not None:  # a load's first part may be unlike the whole
            selector.count(written)
            return
        if not (written.added or written.updated):
            return
        with warn_on_error("The documents' language was not checked"):
            settings, documents = self._read(operator.attrgetter("settings", "documents"))
            if is_due_for_review(settings, documents, written):
                advice = "reindex" if isinstance(backend, LocalBackend) else "build a new cluster"
                if warn_if_unfit(settings, backend.sample(SAMPLE_DOCUMENTS), advice):
                    backend.update_settings(_marked_outgrown)


def _with_ranking(options: Mapping[str, Any], settings: Settings) -> Settings:
    return dataclasses.replace(settings, ranking=storable(settings.ranking.updated(options)))


def _marked_outgrown(settings: Settings) -> Settings:
    choice = dataclasses.replace(settings.choice, is_outgrown=True)
    return dataclasses.replace(settings, choice=choice)
