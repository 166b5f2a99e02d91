"""`HybridRetriever`'s calls, over shards. Like it, this wires parts and holds no algorithm."""

import functools
import logging
import os
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack, cast

import ray

from hybrid_retriever import limits
from hybrid_retriever.base import Retriever
from hybrid_retriever.cluster import ingest
from hybrid_retriever.cluster.corpus import ShardedCorpus
from hybrid_retriever.cluster.layout import (
    MOST_SHARDS,
    Layout,
    ShardStore,
    by_shard,
    creating,
    shard_of,
)
from hybrid_retriever.cluster.link import Link, check_connected, results
from hybrid_retriever.cluster.owner import placement
from hybrid_retriever.cluster.reading import ShardedSearchable
from hybrid_retriever.documents import AddResult, Document, DocumentLike
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.models.encoders import Embedder, describe
from hybrid_retriever.options import (
    TIMEOUT,
    IndexOptions,
    index_folder,
    matching_embedder,
    split_options,
    with_undecided_given,
)
from hybrid_retriever.parallel import cached_property
from hybrid_retriever.settings import Recipe, Settings
from hybrid_retriever.store.records import Record, check_id
from hybrid_retriever.write import writing
from hybrid_retriever.write.choosing import Chooser
from hybrid_retriever.write.replacing import Replace

log = logging.getLogger(__name__)


class ClusterRetriever(ShardedSearchable, Retriever):
    """An index in `shards` parts, on the Ray cluster that the program is connected to.

    It ranks as a single index does. `path` is a folder that every node sees at that same path.
    `shards` is needed only to create it. A call waits `timeout` seconds for a shard that is away.
    `actor_options` go to Ray for each shard, as in {"num_gpus": 0.5}. The other options are
    `HybridRetriever`'s.
    """

    _cure_for_misfit = "build a new cluster"

    def __init__(
        self,
        path: str | os.PathLike[str],
        shards: int | None = None,
        *,
        timeout: float = TIMEOUT,
        actor_options: Mapping[str, Any] | None = None,
        **options: Unpack[IndexOptions],
    ) -> None:
        building, ranking, settings = split_options(options)
        folder = index_folder(path).resolve()
        self._timeout = limits.number("timeout", timeout)
        self._actor_options = dict(actor_options or {})
        store = ShardStore(folder, options.get("analyzer"), self._timeout)  # it opens no file
        store.analyzer_for(settings.recipe)  # refuses a bad language before any folder is made
        check_connected()

        self._overrides = ranking
        if shards is not None:
            with creating(folder, _shard_count(shards), settings, self._timeout) as created:
                self._overrides = {} if created else ranking
        if not (layout := Layout.read(folder)):
            raise StorageError(f"there is no cluster at {folder}; check the path, or pass shards=")
        if shards not in (None, layout.shards):
            raise InputError(
                f"{folder} has {layout.shards} shards, not {shards}; leave shards= out, "
                f"or copy it with reshard(new_path, {shards})"
            )
        self._layout = layout
        store.analyzer_for(layout.recipe)  # a custom one must be given, before any shard starts
        self._analyzer_for = store.analyzer_for
        self._chooser = Chooser()
        self._custom_analyzer = store.custom_analyzer
        self._finished: deque[bytes] = deque()
        self._links = self._attach(layout)
        try:
            stored = self._corpus().settings
            if (wanted := with_undecided_given(stored, building)) != stored:
                matching_embedder(wanted, building)  # options that are refused change nothing
                stored = self._links[0].write("claim", wanted, None, None, False).result()
            self._embedder = matching_embedder(stored, building)
            self._keep_gpus()
        except BaseException:
            self.close()
            raise

    def add(
        self,
        documents: DocumentLike | Iterable[DocumentLike] | Any,  # Any: a Ray Dataset
        *,
        replace: Replace = None,
        wait: bool = True,
        progress: writing.Progress | None = None,
    ) -> AddResult:
        """Upsert by id, on all shards at once. Durable on return.

        Only a shard's batch is all or nothing. After a failure, run the same call again: it
        neither repeats nor embeds what is stored. `progress` gets the size of each stored batch.
        `replace` removes nothing until all documents are stored.
        """
        replacement = self._replacement(replace)
        result = ingest.add(
            self._links, self._model, self._chooser, documents, progress, wait, replacement
        )
        self._review(result)
        return result

    def catch_up(self, *, progress: writing.Progress | None = None) -> int:
        """Embed what `add(wait=False)` left pending, on all shards at once."""
        return ingest.catch_up(self._links, self._model, progress)

    def get(self, id: str) -> Document | None:
        """The document as it was added."""
        link = self._links[shard_of(check_id(id), self._layout.shards)]
        return cast(Document | None, link.read("get", id).result())

    def info(self) -> dict[str, Any]:
        """Counts and settings."""
        corpus = self._corpus()
        return {
            "path": str(self._layout.path),
            "shards": self._layout.shards,
            "documents": corpus.documents,
            "passages": corpus.passages,
            "passages_by_shard": [shard.passages for shard in corpus.shards],
            **self._describe(corpus),
        }

    def compact(self) -> None:
        """Merge segments, and remove deleted text from the shards' files."""
        self._write_all("compact")

    def reshard(
        self, path: str | os.PathLike[str], shards: int, *, progress: writing.Progress | None = None
    ) -> None:
        """Copy the cluster into a new folder, which opens only once whole. Nothing is embedded.

        Searches go on. A write meanwhile fails the copy, which might lack it.
        """
        folder, stored = index_folder(path).resolve(), self._corpus().settings
        settings = Settings(stored.recipe, stored.ranking, choice=stored.choice)
        with creating(folder, _shard_count(shards), settings, self._timeout) as layout:
            if not layout:
                raise StorageError(f"{folder} already holds a cluster; reshard to a new folder")
            targets = self._attach(layout, num_gpus=0)
            try:
                ingest.copy(self._links, targets, progress)
            finally:
                for target in targets:  # or one might go on writing into a second attempt
                    target.stop()

    def close(self) -> None:
        """Ray stops the actors that this object started. Other drivers then start their own."""
        for link in self._links:
            link.handles.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        """A Ray task or actor gets its own driver for the same shards."""
        options = {
            **self._overrides,
            "timeout": self._timeout,
            "actor_options": self._actor_options,
        }
        if self._embedder.recipe.custom_model and self._embedder.source:
            options["model"] = self._embedder.source
        if self._custom_analyzer:
            options["analyzer"] = self._custom_analyzer
        return functools.partial(type(self), self._layout.path, **options), ()

    @cached_property
    def _model(self) -> Any:
        """The model as shards get it: a name to load, or else an object in Ray's store."""
        source = self._embedder.source
        if (
            source is None
            or isinstance(source, str | os.PathLike)
            or hasattr(source, "library_class")
        ):
            return describe(source)["model"]
        check_connected()
        try:
            return ray.put(source)
        except TypeError as error:
            raise InputError(
                "the model cannot be sent to the shards, as it cannot be pickled; "
                "let it make its connections and locks on first use"
            ) from error

    def _attach(self, layout: Layout, **forced: Any) -> list[Link]:
        options, cores = placement(layout, self._actor_options | forced)
        return [
            Link(layout, number, self._custom_analyzer, options, cores, self._timeout)
            for number in range(layout.shards)
        ]

    def _keep_gpus(self) -> None:
        """Should this driver take over shards that another started, they get what they have now."""
        if not ray.cluster_resources().get("GPU") or "num_gpus" in self._actor_options:
            return
        held = results([link.read("gpus") for link in self._links])
        for link, gpus in zip(self._links, held, strict=True):
            link.options = {**link.options, "num_gpus": gpus}
        if self._layout.recipe.model and not self._layout.recipe.custom_model and not any(held):
            log.warning(
                'The shards found no free GPU; actor_options={"num_gpus": ...} waits for one'
            )

    def _configure(self, options: Mapping[str, Any]) -> None:
        self._links[0].write("configure", **options).result()

    def _delete(self, ids: Sequence[str], filter: Filter | None) -> int:
        """All or nothing on each shard."""
        if filter:
            return sum(self._write_all("_delete", ids=[], filter=filter))
        groups = by_shard(ids, self._layout.shards, str)
        calls = [self._links[shard].write("_delete", ids, None) for shard, ids in groups.items()]
        return sum(results(calls))

    def _stored_sample(self, most: int) -> list[Record]:
        links = self._links[:most]
        calls = [link.read("_stored_sample", most // len(links)) for link in links]
        return [record for records in results(calls) for record in records]

    def _mark_outgrown(self) -> None:
        self._links[0].write("_mark_outgrown").result()

    def _write_all(self, method: str, **options: Any) -> list[Any]:
        return results([link.write(method, **options) for link in self._links])

    def _corpus(self, filter: Filter | None = None, phrases: Sequence[str] = ()) -> ShardedCorpus:
        return ShardedCorpus(self._links, self._analyzer_for, filter, phrases, self._finished)

    def _embedder_for(self, recipe: Recipe) -> Embedder:
        if recipe != self._embedder.recipe:  # the cluster has chosen since
            self._embedder = Embedder(recipe, self._embedder.source)
        return self._embedder


def _shard_count(shards: int) -> int:
    return limits.whole_number("shards", shards, most=MOST_SHARDS)
