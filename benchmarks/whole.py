"""Sections that time the whole retriever."""

import dataclasses
import functools
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence

from benchmarks.collection import Collection
from benchmarks.peers import Glue, Lance
from benchmarks.results import OURS, Row
from benchmarks.timing import Systems, in_turns
from benchmarks.vectors import MINILM, encode
from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.dense.encoders import Embedder
from hybrid_retriever.settings import Recipe

TURN = 25  # queries
SHARES = (0.001, 0.1, 0.9)


def build(data: Collection) -> Iterator[Row]:
    """Build the stored index anew, which the other sections then use."""
    yield Row("build, vectors ready", OURS, data.build(), "s")


def query(data: Collection) -> Iterator[Row]:
    """Text in, ten hits out; the median."""
    peers: Systems[str] = {}
    if data.has("glue"):
        peers["glue"] = Glue(data.texts, data.model, data.vectors).search
        if data.model != MINILM:
            vectors = dataclasses.replace(data, model=MINILM).vectors
            peers["glue on MiniLM"] = Glue(data.texts, MINILM, vectors).search
    if data.has("lancedb"):
        peers["LanceDB"] = Lance(data.texts, data.model, data.vectors, data.cache / "lance").search
    queries = data.queries()
    with HybridRetriever(data.index) as retriever:
        # Documents are what the peers return, and what is judged.
        systems: Systems[str] = {OURS: functools.partial(retriever.search, unit="document")}
        systems |= peers
        timed = in_turns(systems, list(queries.values()), warm_up=data.warm_up, turn=TURN)
    for name, times in timed.items():
        found = [[h.id for h in r] if name == OURS else data.ids(r) for r in times.results]
        note = "" if data.is_derived else data.quality(queries, found)
        yield Row("whole query", name, times.median_ms, "ms", note)


def indexing(data: Collection) -> Iterator[Row]:
    """The whole job, to a folder, against only embedding the same passages. Nothing is cached."""
    embedder = Embedder(Recipe(data.model))
    chunker = embedder.chunker()
    sample = random.Random(0).sample(data.documents, min(data.size, data.most_indexed))
    passages = {d.id: [chunker.encoder_input(d, p) for p in chunker.split(d)] for d in sample}

    def index(documents: Sequence[Document]) -> None:
        with (
            tempfile.TemporaryDirectory() as folder,
            HybridRetriever(folder, model=embedder.encoder) as retriever,
        ):
            retriever.add(documents)

    def embed(function: Callable[[list[str]], object], documents: Sequence[Document]) -> None:
        function([text for document in documents for text in passages[document.id]])

    systems: Systems[Sequence[Document]] = {OURS: index}
    systems["encode alone"] = functools.partial(embed, functools.partial(encode, data.model))
    systems["our encoder alone"] = functools.partial(embed, embedder.encoder.encode_documents)
    if data.model != MINILM:
        systems["encode alone on MiniLM"] = functools.partial(
            embed, functools.partial(encode, MINILM)
        )
    count = sum(map(len, passages.values()))
    for name, times in in_turns(systems, [sample[::2], sample[1::2]], warm_up=[sample[:2]]).items():
        rate = count / sum(times.seconds)
        note = f"{rate:.0f} passages/s, over {count:,}"
        yield Row("whole indexing job", name, 1000 / rate, "ms a passage", note)


def filters(data: Collection) -> Iterator[Row]:
    """A whole query under a range filter, new each time or seen before; the median."""
    rng = random.Random(0)
    with HybridRetriever(data.index) as retriever:

        def search(share: float, is_new: bool, text: str) -> None:
            least = rng.uniform(0, 1 - share) if is_new else 0
            retriever.search(text, filter={"draw": {"$gte": least, "$lt": least + share}})

        systems: Systems[str] = {"no filter": retriever.search}
        for share in SHARES:
            systems[f"a known filter keeps {share:.1%}"] = functools.partial(search, share, False)
            systems[f"a new filter keeps {share:.1%}"] = functools.partial(search, share, True)
        timed = in_turns(systems, list(data.queries().values()), warm_up=data.warm_up, turn=TURN)
    unfiltered = timed.pop("no filter").median_ms
    for case, times in timed.items():
        slowdown = f"{times.median_ms / unfiltered:.2f}x the time"
        yield Row(case, OURS, times.median_ms, "ms", slowdown)
        yield Row(case, "no filter", unfiltered, "ms")
