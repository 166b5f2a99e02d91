"""Sections that time the whole retriever."""

import functools
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence

from benchmarks.collection import Collection
from benchmarks.peers import DEPTH, Glue, Lance, TunedGlue
from benchmarks.quantised import quantised
from benchmarks.results import OURS, Row
from benchmarks.timing import Systems, in_turns
from benchmarks.vectors import encode
from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.dense.scan import COMPRESS_FROM
from hybrid_retriever.documents import Array
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.settings import Recipe

K = 10  # hits, of every system
GLUES = {"tuned glue": TunedGlue, "glue": Glue}
TURN = 25  # queries
SHARES = (0.001, 0.1, 0.9)


def build(data: Collection) -> Iterator[Row]:
    """Build the stored index anew, which the other sections then use."""
    yield Row("build, vectors ready", OURS, data.build(), "s")


def query(data: Collection) -> Iterator[Row]:
    """Text in, ten hits out; the median."""
    queries = data.queries()
    peers: dict[str, Glue | Lance] = dict(_glues(data))
    recalls = {}
    for name, peer in peers.items():
        if isinstance(peer, TunedGlue) and data.size >= COMPRESS_FROM:
            theirs, ours = peer.use_fast_scan(list(queries.values()))
            recalls[name] = f"fast scan at recall@{DEPTH} {theirs:.3f}, beside our {ours:.3f}"
    if data.has("lancedb"):
        peers["LanceDB"] = Lance(data.texts, data.model, data.vectors, data.cache / "lance")
    with HybridRetriever(data.index) as retriever:
        # Documents are what the peers return, and what is judged.
        systems: Systems[str] = {OURS: functools.partial(retriever.search, k=K, unit="document")}
        systems |= {name: functools.partial(peer.search, k=K) for name, peer in peers.items()}
        timed = in_turns(systems, list(queries.values()), warm_up=data.warm_up, turn=TURN)
    for name, times in timed.items():
        found = [[h.id for h in r] if name == OURS else data.ids(r) for r in times.results]
        notes = [recalls.get(name), "" if data.is_derived else data.quality(queries, found)]
        yield Row("whole query", name, times.median_ms, "ms", ", ".join(filter(None, notes)))


def _glues(data: Collection) -> Iterator[tuple[str, Glue]]:
    """Each has vectors of its own making, unless they are derived."""
    sparse = None
    for name, kind in GLUES.items():
        if data.has(name.replace(" ", "-")):
            glue = kind(data.texts, data.model, data.vectors if data.is_derived else None, sparse)
            sparse = glue.sparse
            yield name, glue


def indexing(data: Collection) -> Iterator[Row]:
    """From documents to a folder. Glue is handed the same passages, and keeps all in memory."""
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

    def texts_of(documents: Sequence[Document]) -> list[str]:
        return [text for document in documents for text in passages[document.id]]

    def glue(embed: Callable[[list[str]], Array], documents: Sequence[Document]) -> None:
        texts = texts_of(documents)
        Glue(texts, data.model, embed(texts))

    systems: Systems[Sequence[Document]] = {OURS: index}
    if data.has("tuned-glue"):
        systems["tuned glue"] = functools.partial(glue, quantised(data.model).passages)
    if data.has("glue"):
        systems["glue"] = functools.partial(glue, functools.partial(encode, data.model))
    systems["our encoder alone"] = lambda batch: embedder.encoder.encode_documents(texts_of(batch))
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
