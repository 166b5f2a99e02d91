"""A `Backend` over shards. It routes each call to them, and holds no algorithm."""

import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import ray
from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from hybrid_retriever.backend import Backend, LocalBackend
from hybrid_retriever.cluster import ingest
from hybrid_retriever.cluster.corpus import ShardedCorpus
from hybrid_retriever.cluster.layout import Layout, ShardStore, by_shard, creating, shard_of
from hybrid_retriever.cluster.link import Link, check_connected, placement, results
from hybrid_retriever.cluster.shard import Shard, ViewLost
from hybrid_retriever.documents import AddResult, Document
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.models.encoders import recipe_fields
from hybrid_retriever.options import matching_embedder, split_options, with_undecided_given
from hybrid_retriever.parallel import cached_property
from hybrid_retriever.search import pipeline
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.legs import cutoff_of
from hybrid_retriever.search.query_rewriting import Query
from hybrid_retriever.search.request import Request
from hybrid_retriever.settings import Settings
from hybrid_retriever.store.files import os_errors
from hybrid_retriever.store.records import Record
from hybrid_retriever.write.model_selection import ModelSelector
from hybrid_retriever.write.replacement import Replacement
from hybrid_retriever.write.writing import Progress

log = logging.getLogger(__name__)

R = TypeVar("R")

READ_RETRIES = 2  # of a whole read, each after a shard restarted during it


class ShardedBackend(Backend):
    """The cluster in `folder`, through a `Link` to each shard. With `shards`, it may be new."""

    def __init__(
        self,
        folder: Path,
        shards: int | None,
        timeout: float,
        actor_options: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        building, self.overrides, settings = split_options(options)
        store = ShardStore(folder, options.get("analyzer"), timeout)  # it opens no file
        store.analyzer_for(settings.recipe)  # refuses a bad language before any folder is made
        check_connected()
        if shards is not None:
            with creating(folder, shards, settings, timeout) as created:
                self.overrides = {} if created else self.overrides
        if not (layout := Layout.read(folder)):
            raise StorageError(f"there is no cluster at {folder}; check the path, or pass shards=")
        if shards not in (None, layout.shards):
            raise InputError(
                f"{folder} has {layout.shards} shards, not {shards}; leave shards= out, "
                f"or copy it with reshard(new_path, {shards})"
            )
        store.analyzer_for(layout.recipe)  # a custom one must be given, before any shard starts

        self.selector = ModelSelector()
        self._store, self._layout, self._actor_options = store, layout, dict(actor_options)
        self._finished: set[bytes] = set()  # tokens of reads whose views are still pinned
        self.links = self._connect(layout)
        try:
            stored = self._settings()
            if (wanted := with_undecided_given(stored, building)) != stored:
                matching_embedder(wanted, building)  # options that are refused change nothing
                stored = self.links[0].write(Shard.decide, wanted, None, None, False).result()
            self._embedder = matching_embedder(stored, building)
            self.embedders = {stored.recipe: self._embedder}
            self._remember_gpus()
        except BaseException:
            self.close()
            raise

    def read(
        self, filter: Filter | None, phrases: Sequence[str], call: Callable[[ShardedCorpus], R]
    ) -> R:
        """If a shard restarts meanwhile, the whole call runs again, on new views."""
        for _ in range(READ_RETRIES):
            with suppress(ViewLost):
                return self._read_once(filter, phrases, call)
        return self._read_once(filter, phrases, call)

    def rank(self, corpus: Corpus, phrasings: Sequence[Query], request: Request) -> pipeline.Fused:
        """Saves the usual search a round trip. The hits are the same without it."""
        vector = phrasings[0].vector
        if request.mode == "hybrid" and vector is not None:
            cutoff = cutoff_of(request, pipeline.leg_depth(request, True))
            corpus = cast(ShardedCorpus, corpus).prefetching(vector, cutoff)
        return pipeline.rank(corpus, phrasings, request)

    def get(self, id: str) -> Document | None:
        link = self.links[shard_of(id, len(self.links))]
        return cast(Document | None, link.read(Shard.local, LocalBackend.get, id).result())

    def sample(self, most: int) -> list[Record]:
        links = self.links[:most]
        calls = [link.read(Shard.local, LocalBackend.sample, most // len(links)) for link in links]
        return [record for records in results(calls) for record in records]

    def info(self, corpus: ShardedCorpus) -> dict[str, Any]:
        return {
            "path": str(self._layout.path),
            "shards": self._layout.shards,
            "documents": corpus.documents,
            "passages": corpus.passages,
            "passages_by_shard": [shard.passages for shard in corpus.shards],
        }

    def add(
        self, documents: Any, replacement: Replacement | None, wait: bool, progress: Progress | None
    ) -> AddResult:
        links, model = self.links, self._model
        if not replacement:
            return ingest.add(links, model, self.selector, documents, progress, wait)
        path, filter = self._layout.path, replacement.filter
        # They take turns, or each would remove the other's documents.
        with FileLock(path / "replace.lock"):
            total = self.read(filter, (), lambda corpus: corpus.documents)
            # A refused attempt leaves its new documents stored. Were they counted, a repeat
            # could pass as a small deletion, so the earlier count stays until one succeeds.
            earlier = path / f"replace-{xxh3_64_hexdigest(repr(filter).encode())}.count"
            with os_errors(path):
                total = min(total, int(earlier.read_text() or 0)) if earlier.exists() else total
                earlier.write_text(str(total))
            result = ingest.add(links, model, self.selector, documents, progress, wait, replacement)
            removed = ingest.remove_others(links, replacement, total)
            earlier.unlink()
        return result.with_details(removed, result.refused)

    def delete(self, ids: Sequence[str], filter: Filter | None) -> int:
        shards = len(self.links)
        groups = {n: [] for n in range(shards)} if filter else by_shard(ids, shards, str)
        calls = [
            self.links[shard].write(Shard.local, LocalBackend.delete, group, filter)
            for shard, group in groups.items()
        ]
        return sum(results(calls))

    def update_settings(self, change: Callable[[Settings], Settings]) -> None:
        """The first shard's settings hold for all."""
        self.links[0].write(Shard.local, LocalBackend.update_settings, change).result()

    def catch_up(self, progress: Progress | None) -> int:
        return ingest.catch_up(self.links, self._model, progress)

    def compact(self) -> None:
        results([link.write(Shard.local, LocalBackend.compact) for link in self.links])

    def reshard(self, folder: Path, shards: int, progress: Progress | None) -> None:
        stored = self._settings()
        settings = Settings(stored.recipe, stored.ranking, choice=stored.choice)
        with creating(folder, shards, settings, self._store.timeout) as layout:
            if not layout:
                raise StorageError(f"{folder} already holds a cluster; reshard to a new folder")
            targets = self._connect(layout, num_gpus=0)
            try:
                ingest.copy(self.links, targets, progress)
            finally:
                for target in targets:  # or one might go on writing into a second attempt
                    target.stop()

    def close(self) -> None:
        """Ray stops the actors that this object started. Other drivers then start their own."""
        for link in self.links:
            link.handles.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        """A Ray task or actor gets its own driver for the same shards."""
        store, options = self._store, dict(self.overrides)
        if self._embedder.recipe.custom_model and self._embedder.source:
            options["model"] = self._embedder.source
        if store.custom_analyzer:
            options["analyzer"] = store.custom_analyzer
        return type(self), (store.path, None, store.timeout, self._actor_options, options)

    @cached_property
    def _model(self) -> Any:
        """The model as shards get it: a name to load, or else an object in Ray's store."""
        source = self._embedder.source
        is_name = isinstance(source, str | os.PathLike | None)
        if is_name or hasattr(source, "library_class"):  # a local model loads by its name too
            return recipe_fields(source)["model"]
        check_connected()
        try:
            return ray.put(source)
        except TypeError as error:
            raise InputError(
                "the model cannot be sent to the shards, as it cannot be pickled; "
                "let it make its connections and locks on first use"
            ) from error

    def _read_once(
        self, filter: Filter | None, phrases: Sequence[str], call: Callable[[ShardedCorpus], R]
    ) -> R:
        """Releasing the views costs no round trip: the next read's first message does it."""
        token, finished = secrets.token_bytes(12), self._finished.copy()
        self._finished -= finished
        try:
            pins = [
                link.read(Shard.pin, token, filter, phrases, finished, link.number)
                for link in self.links
            ]
            return call(ShardedCorpus(self.links, token, results(pins), self._store.analyzer_for))
        finally:
            self._finished.add(token)

    def _settings(self) -> Settings:
        return self.read(None, (), lambda corpus: corpus.settings)

    def _connect(self, layout: Layout, **forced: Any) -> list[Link]:
        options, cores = placement(layout, self._actor_options | forced)
        analyzer, timeout = self._store.custom_analyzer, self._store.timeout
        return [Link(layout, n, analyzer, options, cores, timeout) for n in range(layout.shards)]

    def _remember_gpus(self) -> None:
        """If this driver has to restart shards that another started, they keep their GPUs."""
        if not ray.cluster_resources().get("GPU") or "num_gpus" in self._actor_options:
            return
        held = results([link.read(Shard.reserved, "GPU") for link in self.links])
        for link, gpus in zip(self.links, held, strict=True):
            link.options = {**link.options, "num_gpus": gpus}
        if self._layout.recipe.model and not self._layout.recipe.custom_model and not any(held):
            log.warning(
                'The shards found no free GPU; actor_options={"num_gpus": ...} waits for one'
            )
