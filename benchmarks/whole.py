"""Sections that time the whole retriever. The peers index our passages, with our vectors."""

import functools
import random
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.collection import Collection
from benchmarks.engines import Lance, Qdrant
from benchmarks.peers import DEPTH, Glue, TunedGlue, recall_among
from benchmarks.quantised import quantised
from benchmarks.results import OURS, Row
from benchmarks.timing import Systems, in_turns
from benchmarks.vectors import encode
from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.dense.scan import COMPRESS_FROM
from hybrid_retriever.documents import Array
from hybrid_retriever.models.transformer import TransformerEncoder
from hybrid_retriever.readers import read
from hybrid_retriever.sync import sync

K = 10  # hits, of every system
ENGINES = {"qdrant-edge": Qdrant, "LanceDB": Lance}
GLUES = {"tuned glue": TunedGlue, "glue": Glue}
RECALL = 0.99  # of the dense leg, to which qdrant-edge is tuned
TURN = 25  # queries
SHARES = (0.001, 0.1, 0.9)


def build(data: Collection) -> Iterator[Row]:
    """Build the stored index anew, which the other sections then use."""
    yield Row("build, vectors ready", OURS, data.build(), "s")


def engine(data: Collection) -> Iterator[Row]:
    """A query's text and vector in, ten hits with their texts out; the median."""
    index, texts = data.index, [chunk.text for chunk in data.chunks]
    peers = {
        name: kind(texts, data.vectors, data.folder_for(name))
        for name, kind in ENGINES.items()
        if data.has(name.lower())
    }
    with HybridRetriever(index) as retriever:
        asked = retriever.embed(data.queries().values())
        rows = {(chunk.id, chunk.start): row for row, chunk in enumerate(data.chunks)}
        yield from _time_engines(data, "query with its vector", retriever, rows, peers, asked)
    if data.files:  # whole files also get the list of documents, which no peer has
        with tempfile.TemporaryDirectory() as folder, HybridRetriever(folder, model=None) as flat:
            pairs = enumerate(zip(texts, data.vectors, strict=True))
            flat.add(Document(text, str(row), embedding=vector) for row, (text, vector) in pairs)
            rows = {(str(row), 0): row for row in range(len(texts))}
            yield from _time_engines(
                data, "the same, a document a passage", flat, rows, peers, asked
            )


def _time_engines(
    data: Collection,
    case: str,
    retriever: HybridRetriever,
    rows: Mapping[tuple[str, int], int],
    peers: Mapping[str, Any],
    asked: Array,
) -> Iterator[Row]:
    """`rows` has each passage's row among the vectors, by its id and start."""
    queries, recall = data.queries(), recall_among(data.vectors, asked)
    if qdrant := peers.get("qdrant-edge"):
        while recall(map(qdrant.nearest, asked)) < RECALL and qdrant.ef < len(rows):
            qdrant.ef = round(qdrant.ef * 1.1)

    # Too few queries are asked again, with their words rotated so that no cache has them whole.
    rounds = range(data.most_queries // len(queries))
    inputs = [
        (" ".join(np.roll(text.split(), shift)), vector)
        for shift in rounds
        for text, vector in zip(queries.values(), asked, strict=True)
    ]
    systems: Systems[Any] = {OURS: lambda q: retriever.search(q[0], K, embedding=q[1])}
    systems |= {name: lambda q, peer=peer: peer.search(*q, K) for name, peer in peers.items()}
    warm_up = list(zip(data.warm_up, data.vectors, strict=False))
    timed = in_turns(systems, inputs, warm_up=warm_up, turn=TURN)

    nearest = (retriever.search("", DEPTH, mode="dense", embedding=each) for each in asked)
    recalls = {OURS: recall([rows[hit.id, hit.start] for hit in hits] for hits in nearest)}
    recalls |= {name: recall(map(peer.nearest, asked)) for name, peer in peers.items()}
    for name, times in timed.items():
        first = 1000 * statistics.median(times.seconds[: len(queries)])
        notes = [
            f"{len(rows):,} passages" if name == OURS else "",
            f"ef={qdrant.ef}" if name == "qdrant-edge" else "",
            f"recall@{DEPTH} {recalls[name]:.3f}",
            f"{first:.2f} ms in the first round" if len(rounds) > 1 else "",
            _quality(data, queries, name, times.results[: len(queries)]),
        ]
        yield Row(case, name, times.median_ms, "ms", _listed(notes))


def query(data: Collection) -> Iterator[Row]:
    """Text in, ten hits out; the median."""
    queries, index = data.queries(), data.index
    peers, recalls = dict(_glues(data)), {}
    for name, peer in peers.items():
        if isinstance(peer, TunedGlue) and len(data.chunks) >= COMPRESS_FROM:
            theirs, ours = peer.use_fast_scan(list(queries.values()))
            recalls[name] = f"fast scan at recall@{DEPTH} {theirs:.3f}, beside our {ours:.3f}"
    with HybridRetriever(index) as retriever:
        systems: Systems[str] = {OURS: functools.partial(retriever.search, k=K)}
        systems |= {name: functools.partial(peer.search, k=K) for name, peer in peers.items()}
        timed = in_turns(systems, list(queries.values()), warm_up=data.warm_up, turn=TURN)
    for name, times in timed.items():
        size = f"{len(data.chunks):,} passages" if name == OURS else ""
        notes = [size, recalls.get(name, ""), _quality(data, queries, name, times.results)]
        yield Row("whole query", name, times.median_ms, "ms", _listed(notes))


def _glues(data: Collection) -> Iterator[tuple[str, Glue]]:
    texts, sparse = [chunk.text for chunk in data.chunks], None
    for name, kind in GLUES.items():
        if data.has(name.replace(" ", "-")):
            glue = kind(texts, data.model, data.vectors, sparse)
            sparse = glue.sparse
            yield name, glue


def _quality(data: Collection, queries: Iterable[str], system: str, results: list[Any]) -> str:
    """Of the documents that the ten passages are from. It shows that a system did its work."""
    if data.is_derived:
        return ""
    found = results if system == OURS else [[data.chunks[row] for row in r] for r in results]
    return data.quality(queries, ([*dict.fromkeys(hit.id for hit in hits)] for hits in found))


def _listed(notes: Iterable[str]) -> str:
    return ", ".join(filter(None, notes))


def indexing(data: Collection) -> Iterator[Row]:
    """From files or documents to a folder. Glue is handed our passages, and stays in memory."""
    encoder = TransformerEncoder(data.model)
    sources = random.Random(0).sample(data.files or data.documents, data.size)
    chunks = []
    for source in sources:
        chunks.append(list(data.split(read(source) if data.files else [source])))
        if len(chunks) > 1 and sum(map(len, chunks)) >= data.most_indexed:
            break

    def index(batch: Sequence[int]) -> None:
        with (
            tempfile.TemporaryDirectory() as folder,
            HybridRetriever(Path(folder, "index"), model=encoder) as retriever,
        ):
            if data.files:
                Path(folder, "files").mkdir()
                for number in batch:
                    shutil.copy(sources[number], Path(folder, "files"))
                sync(retriever, Path(folder, "files"))
            else:
                retriever.add(sources[number] for number in batch)

    def glue(embed: Callable[[list[str]], Array], batch: Sequence[int]) -> None:
        texts = [chunk.text for number in batch for chunk in chunks[number]]
        Glue(texts, data.model, embed(texts))

    systems: Systems[Sequence[int]] = {OURS: index}
    with HybridRetriever(model=encoder) as rehearsal:  # loads the kernels and the graphs
        rehearsal.add(data.warm_up)
    embedders = {
        "tuned glue": lambda texts: quantised(data.model).passages(texts),
        "glue": functools.partial(encode, data.model),
    }
    for name, embed in embedders.items():
        if data.has(name.replace(" ", "-")):
            Glue(data.warm_up, data.model, embed(data.warm_up))
            systems[name] = functools.partial(glue, embed)
    count, numbers = sum(map(len, chunks)), range(len(chunks))
    for name, times in in_turns(systems, [numbers[::2], numbers[1::2]]).items():
        rate = count / sum(times.seconds)
        note = f"{rate:.0f} passages/s, from {len(chunks):,} documents, over {count:,}"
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
