"""The writing calls that one index and a cluster of them have in common."""

import dataclasses
import operator
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, Unpack

from hybrid_retriever.documents import AddResult, DocumentLike, Vector
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.language import Filter, parse_filter
from hybrid_retriever.models.encoders import are_by_model
from hybrid_retriever.options import RecipeOptions
from hybrid_retriever.parallel import in_thread
from hybrid_retriever.scope import Searchable
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.weights import weights_with_ratio
from hybrid_retriever.settings import RankingOptions
from hybrid_retriever.store.records import Record, check_id
from hybrid_retriever.store.store import housekeeping
from hybrid_retriever.write.choosing import (
    SAMPLE_DOCUMENTS,
    Chooser,
    is_due_for_review,
    report_misfit,
)
from hybrid_retriever.write.replacing import Replace, Replacement
from hybrid_retriever.write.writing import Progress


class Retriever(Searchable):
    _chooser: Chooser
    _cure_for_misfit = "reindex"

    @abstractmethod
    def add(
        self,
        documents: DocumentLike | Iterable[DocumentLike],
        *,
        replace: Replace = None,
        wait: bool = True,
        progress: Progress | None = None,
    ) -> AddResult: ...

    @abstractmethod
    def catch_up(self, *, progress: Progress | None = None) -> int: ...

    async def aadd(
        self,
        documents: DocumentLike | Iterable[DocumentLike],
        *,
        replace: Replace = None,
        wait: bool = True,
    ) -> AddResult:
        """`add`, in a thread."""
        return await in_thread(self.add, documents, replace=replace, wait=wait)

    @contextmanager
    def loading(self, sample: Iterable[DocumentLike]) -> Iterator[None]:
        """Treat the adds inside as one load. A new index reads `sample`, and chooses by that."""
        self._chooser.sample, self._chooser.loaded = sample, AddResult()
        try:
            yield
        finally:
            self._chooser.sample = None
        self._review(self._chooser.loaded)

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
            return self._delete([], parse_filter(filter))
        listed = ids if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
        return self._delete(list(set(map(check_id, listed))), None)

    def would_embed_as(self, texts: Sequence[str], vectors: Sequence[Vector]) -> bool:
        """Whether ready vectors for `texts` are from this index's model. It embeds a few to see."""
        settings = self._corpus().settings
        if not settings.recipe.model or "model" in settings.choice.undecided:
            return False
        embedder = self._embedder_for(settings.recipe)
        return are_by_model(embedder, settings.space, texts, vectors)

    def configure(self, **options: Unpack[RankingOptions]) -> None:
        """Store ranking settings, for every process. Nothing is indexed again."""
        if building := options.keys() & RecipeOptions.__annotations__.keys():
            raise InputError(f"to change {min(building)}, call reindex({min(building)}=...)")
        self._configure(options)
        self._overrides = {k: v for k, v in self._overrides.items() if k not in options}

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @abstractmethod
    def _delete(self, ids: Sequence[str], filter: Filter | None) -> int: ...

    @abstractmethod
    def _configure(self, options: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def _stored_sample(self, most: int) -> list[Record]: ...

    @abstractmethod
    def _mark_outgrown(self) -> None: ...

    def _replacement(self, replace: Replace) -> Replacement | None:
        return None if replace is None else Replacement(replace, self.unknown_keys)

    def _note_given_vectors(self) -> None:
        self._chooser.has_given_vectors = True

    def _review(self, written: AddResult) -> None:
        """Say so, once, if the documents no longer fit what the index chose."""
        chooser = self._chooser
        if chooser.sample is not None:  # a load's first part may be unlike the whole
            chooser.loaded = AddResult(*map(operator.add, chooser.loaded, written))
            return
        if not (written.added or written.updated):
            return
        with housekeeping("The documents' language was not checked"):
            corpus = self._corpus()
            if is_due_for_review(corpus.settings, corpus.documents, written):
                sample = self._stored_sample(SAMPLE_DOCUMENTS)
                if report_misfit(corpus.settings, sample, self._cure_for_misfit):
                    self._mark_outgrown()

    def _describe(self, corpus: Corpus) -> dict[str, Any]:
        """The settings, for `info`."""
        recipe, space = corpus.settings.recipe, corpus.settings.space
        ranking = corpus.settings.ranking.updated(self._overrides)
        readable = 1 - corpus.foreign / max(corpus.passages, 1)
        return {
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
