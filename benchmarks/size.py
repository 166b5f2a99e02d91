"""An index's size on disk: python -m benchmarks.size FOLDER [--passages 1000000]

The folder's files are indexed whole, and then their passages one by one. The vectors are random,
which takes as much room as real ones. With --passages, it repeats the passages up to that number,
and times the first query after opening that index instead.
"""

import argparse
import tempfile
import time
import zlib
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.readers import read

DIMENSION = 384
QUERIES = 21


class RandomEncoder:
    name = "random"

    def __init__(self):
        self.vectors = np.random.default_rng(0).standard_normal((1 << 16, DIMENSION), np.float32)
        self.vectors /= np.linalg.norm(self.vectors, axis=1, keepdims=True)

    def encode_documents(self, texts):
        return self.vectors[[zlib.crc32(text.encode()) % len(self.vectors) for text in texts]]

    encode_queries = encode_documents


def passages_of(files):
    with HybridRetriever(model=None, language="english") as retriever:
        retriever.add(files)
        for part in retriever.local.store.snapshot().parts:
            for entry in map(part.segment.entry, range(part.documents)):
                for start, end, _, page, *_ in entry.passages:
                    metadata = {"file": entry.id, "page": page}
                    yield Document(entry.text[start:end], f"{entry.id}#{start}", metadata=metadata)


def with_vectors(documents, vectors):
    for number, (each, vector) in enumerate(zip(documents, cycle(vectors))):
        yield Document(each.text, f"{number} {each.id}", "", each.metadata, vector)


def report_size(case, documents, model):
    with tempfile.TemporaryDirectory() as folder:
        with HybridRetriever(folder, model=model, language="english") as retriever:
            retriever.add(documents)
            passages = retriever.info()["passages"]
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
    text, vectors = sum(len(each.text.encode()) for each in documents), 4 * DIMENSION * passages
    print(
        f"{case}: {passages:,} passages, {text / 1e6:.1f} MB of text and {vectors / 1e6:.1f} of "
        f"vectors take {size / 1e6:.1f} MB, {size / (text + vectors):.2f}x"
    )


def report_first_query(passages, count, vectors):
    """The kernels are loaded first, by a small index, and the files are in the system's cache."""
    with tempfile.TemporaryDirectory() as scratch:
        for size in (min(count, 30_000), count):
            path = Path(scratch, str(size))
            with HybridRetriever(path, model=None, language="english") as retriever:
                retriever.add(with_vectors(islice(cycle(passages), size), vectors))
            times = [time.process_time()]
            with HybridRetriever(path) as retriever:
                times.append(time.process_time())
                for each, vector in islice(zip(cycle(passages[::97]), vectors), QUERIES):
                    retriever.search(" ".join(each.text.split()[:15]), embedding=vector)
                    times.append(time.process_time())
    opening, first, *later = 1000 * np.diff(times)
    print(
        f"{count:,} passages, in ms of CPU: opening {opening:.0f}, the first query {first:.0f}, "
        f"a later one {median(later):.1f}"
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--passages", type=int)
    options = parser.parse_args(arguments)
    files, encoder = list(read(options.folder)), RandomEncoder()
    passages = list(passages_of(files))
    if options.passages:
        report_first_query(passages, options.passages, encoder.vectors)
        return
    report_size("Files, embedded", files, encoder)
    report_size("Passages, embedded", passages, encoder)
    for case, length in {"unit vectors": 1, "vectors of another length": 7.3}.items():
        given = list(with_vectors(passages, encoder.vectors * np.float32(length)))
        report_size(f"Passages, with {case} given", given, None)


if __name__ == "__main__":
    main()
